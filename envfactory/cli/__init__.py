"""The `envfactory` command. Each subcommand is a module with `add_arguments(parser)` and `main(arguments)`."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from envfactory.core.errors import EnvError

COMMANDS = ("list", "run", "bench", "check", "dashboard", "plot")
INTERRUPTED_EXIT_CODE = 130
FLAGS_BY_ARGUMENT = {"env_specific_kwargs": "--set KEY=VALUE", "python=": "--python PATH"}
"""The command-line flag for each Python argument that a simulator's error message may name."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv`, and return the exit code."""
    arguments = _build_parser().parse_args(argv)
    try:
        return arguments.main(arguments) or 0
    except BrokenPipeError:  # For example, in `envfactory list | head`.
        sys.stderr.close()
        return 0
    except (EnvError, ImportError, OSError, TypeError, ValueError) as error:
        message = str(error)
        if hasattr(arguments, "set"):  # The subcommand has --set and --python.
            message += _format_flag_hints(message)
        print(f"envfactory: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_CODE


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="envfactory", description="Fast, correct vector envs for many simulators.")
    parser.add_argument("--version", action="version", version=f"envfactory {importlib.metadata.version('envfactory')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        description = (module.__doc__ or "").strip()
        subparser = subparsers.add_parser(
            name,
            help=description.splitlines()[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    return parser


def _format_flag_hints(message: str) -> str:
    return "".join(
        f" On the command line, {argument} is {flag}."
        for argument, flag in FLAGS_BY_ARGUMENT.items()
        if argument in message
    )
