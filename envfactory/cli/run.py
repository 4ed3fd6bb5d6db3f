"""Run a scenario with random actions, and report its throughput and returns.

  envfactory run Atari_Pong --seconds 30 --log-dir runs/pong --visdom
  envfactory run dm_cheetah.run --sensors rgb --size 84x84 --fast --repeat 4 --frame-stack 3
  envfactory run Gym_Hopper-v5 Gym_Hopper-v4 --log-dir runs --tensorboard --log-info x_position=max
  envfactory run Gym_Pendulum-v1 --rescale-actions --frame-stack 3 --frame-stack-axis 0
  envfactory run Gym_FrozenLake-v1 --steps 10000 --set is_slippery=False

Ctrl-C stops the run and prints its summary.
"""

import argparse
import ast
import math
import re
import shlex
import time
from typing import Any

from envfactory.cli.run_summary import RunSummary
from envfactory.config.options import OPTION_SPECS
from envfactory.config.sensors import get_canonical_name
from envfactory.config.validation import check_int, check_number
from envfactory.core.errors import OptionError
from envfactory.core.legal_actions import replace_illegal_actions
from envfactory.factory import vectorized
from envfactory.vector.env import FactoryVectorEnv

DEFAULT_SECONDS = 10
DEFAULT_NUM_ENVS = 8
_PROGRESS_BAR_TICKS = 1000
_SENSORS_BY_FLAG = {"size": ("rgb", "depth", "segmentation"), "fast": ("rgb",)}
"""The sensors that --size and --fast apply to."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env_id", nargs="+", metavar="ID", help="such as Atari_Pong; the envs are divided equally among several IDs")
    add("--seconds", type=float, metavar="S", help=f"time limit (default: {DEFAULT_SECONDS}, or none with --steps)")
    add("--steps", type=int, metavar="N", help="step limit, counted over all envs")

    add = parser.add_argument_group("envs").add_argument
    add("-n", "--num-envs", type=int, metavar="N", help=f"number of envs (default: about {DEFAULT_NUM_ENVS})")
    add("--num-val", dest="num_val_processes", type=int, metavar="N", help="number of those envs used for validation")
    add("--seed", type=int, help="seed of the envs and the actions (default: random)")
    add("--repeat", type=int, default=1, metavar="N", help="apply each action N times (default: %(default)s)")
    add("--max-episode-steps", type=int, metavar="N", help="override the simulator's time limit")
    add("--rescale-actions", action="store_true", help="map actions from [-1, 1] to the bounds of each task")
    add_simulator_arguments(parser)
    add("--engine", choices=["mujoco", "warp"], help="the physics of a batched MuJoCo task (default: mujoco)")
    add("--device", metavar="DEVICE", help="where --engine warp runs, such as cuda:1 or cpu (default: cuda)")
    add("--backend", choices=["auto", "inline", "process", "ray"], help="where the envs run (default: auto)")
    add("--num-workers", type=int, metavar="N", help="number of shards stepped in parallel (default: the usable cores)")

    add = parser.add_argument_group("observations").add_argument
    add("--sensors", action="append", metavar="A,B", help="such as rgb,depth; `envfactory list ID` lists them")
    add("--size", type=_parse_size, metavar="HxW", help="size of the rgb, depth and segmentation images, such as 84x84")
    add("--fast", action="store_true", help="render MuJoCo's rgb sensor without shadows and multisampling")
    add("--frame-stack", type=int, metavar="N", help="stack the last N frames")
    add("--frame-stack-axis", type=int, metavar="AXIS", help="concatenate them along this axis (default: a new one)")

    add = parser.add_argument_group("logs and videos").add_argument
    add("--log-dir", metavar="DIR", help="write the episode log and videos to DIR/NAME (default: write nothing)")
    add(
        "--name",
        dest="visdom_name",
        metavar="NAME",
        help="name of the run directory and dashboard page (default: main)",
    )
    add("--vis-interval", type=int, metavar="N", help="record a video every N episodes; 0 disables (default: 20)")
    add(
        "--log-info",
        action="append",
        metavar="A,B",
        help="also log these info entries; A=max aggregates one over the episode, as do last, min, sum and mean",
    )
    add("--tensorboard", action="store_true", help="write curves and videos as TensorBoard events; requires --log-dir")
    add("--visdom", action="store_true", help="show videos and curves live; start `envfactory dashboard` first")
    add("--visdom-server", metavar="HOST", help="host of the dashboard (default: localhost)")
    add("--visdom-port", type=int, metavar="PORT", help="port of the dashboard (default: 8097)")


def add_simulator_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --set and --python, which several subcommands share."""
    parser.add_argument(
        "--set",
        type=_parse_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an entry of env_specific_kwargs, as a Python literal or a string; may be repeated",
    )
    parser.add_argument("--python", metavar="PATH", help="run the envs in this interpreter")


def main(arguments: argparse.Namespace) -> int:
    max_steps = math.inf
    max_seconds: float = DEFAULT_SECONDS
    if arguments.steps is not None:
        max_steps = check_int("--steps", arguments.steps, 1)
        max_seconds = math.inf
    if arguments.seconds is not None:
        max_seconds = check_number("--seconds", arguments.seconds, 0.001, math.inf)
    _check_recording_flags(arguments)
    with vectorized(**_build_env_arguments(arguments)) as envs:
        _print_header(envs)
        summary = RunSummary()
        try:
            _step_randomly(envs, max_steps, max_seconds, summary)
        finally:
            if summary.step_count:
                print(summary.format_text(envs.is_validation, envs.tasks), flush=True)
    return 0


def _check_recording_flags(arguments: argparse.Namespace) -> None:
    if (arguments.visdom_server or arguments.visdom_port) and not arguments.visdom:
        raise OptionError("--visdom-server and --visdom-port only set the dashboard's address. Add --visdom.")
    if arguments.vis_interval and not (arguments.log_dir or arguments.visdom):
        raise OptionError("--vis-interval needs a destination for the videos. Add --log-dir or --visdom.")
    if arguments.tensorboard and not arguments.log_dir:
        raise OptionError("--tensorboard writes to the run directory. Add --log-dir.")


def _build_env_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """Convert the command-line arguments to keyword arguments of `vectorized`."""
    env_ids = [env_id for argument in arguments.env_id for env_id in _split_ids(argument)] or arguments.env_id
    kwargs = {name: value for name, value in vars(arguments).items() if name in OPTION_SPECS and value is not None}
    kwargs.setdefault("num_envs", math.ceil(DEFAULT_NUM_ENVS / len(env_ids)) * len(env_ids))
    kwargs.update(
        env_id=env_ids if len(env_ids) > 1 else env_ids[0],
        log_info=dict(map(_parse_logged_entry, _split_names(arguments.log_info))),
        sensors=_build_sensor_specs(arguments),
        addl_repeat_count=check_int("--repeat", arguments.repeat, 1) - 1,
        env_specific_kwargs=dict(arguments.set),
    )
    return kwargs


def _print_header(envs: FactoryVectorEnv) -> None:
    from envfactory.recording.dashboard import get_page_url

    options = envs.options
    print(f"{options.env_id}: {envs.num_envs} envs, seed {envs.seed}")
    if options.visdom_url:
        print(f"  dashboard   {get_page_url(options.visdom_url, options.visdom_name)}")
    if options.log_dir:
        print(f"  logs        {options.log_dir / options.visdom_name}")
    if options.log_dir and options.tensorboard:
        print(f"  view        tensorboard --logdir {shlex.quote(str(options.log_dir))}")


def _step_randomly(envs: FactoryVectorEnv, max_steps: float, max_seconds: float, summary: RunSummary) -> None:
    """Step with random actions until either limit is reached, and record the results in `summary`."""
    from tqdm import tqdm

    _, info = envs.reset()
    start_time = time.monotonic()
    progress = 0.0
    bar_format = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    # With disable=None, tqdm shows the bar only on a terminal.
    with tqdm(total=_PROGRESS_BAR_TICKS, bar_format=bar_format, leave=False, disable=None) as bar:
        while progress < 1:
            actions = replace_illegal_actions(
                envs.agent_layout, envs.single_action_space, envs.action_space.sample(), info
            )
            step_start_time = time.monotonic()
            info = envs.step(actions)[4]
            now = time.monotonic()
            summary.step_seconds += now - step_start_time
            summary.step_count += envs.num_envs
            if "episode" in info:
                summary.add_episodes(info)
            progress = min(max(summary.step_count / max_steps, (now - start_time) / max_seconds), 1)
            tick = int(progress * _PROGRESS_BAR_TICKS)
            if not bar.disable and tick > bar.n:
                bar.set_postfix_str(f"{summary.steps_per_second:,.0f} steps/s", refresh=False)
                bar.update(tick - bar.n)


def _split_ids(argument: str) -> list[str]:
    """Split `argument` at commas, unless it is a path such as Doom_custom.cfg."""
    if argument.lower().endswith(".cfg"):
        return [argument]
    return [env_id.strip() for env_id in argument.split(",") if env_id.strip()]


def _split_names(flag_values: list[str] | None) -> list[str]:
    """Split the values of a repeatable flag at commas and whitespace."""
    return " ".join(flag_values or ()).replace(",", " ").split()


def _parse_logged_entry(text: str) -> tuple[str, str | None]:
    """Return the key and the aggregate of KEY=AGGREGATE. A key alone has the aggregate None."""
    key, separator, aggregate = text.rpartition("=")
    return (key, aggregate) if separator else (text, None)


def _build_sensor_specs(arguments: argparse.Namespace) -> dict[str, dict[str, Any]] | None:
    specs: dict[str, dict[str, Any]] = {name: {} for name in _split_names(arguments.sensors)}
    for flag, supported_sensors in _SENSORS_BY_FLAG.items():
        value = getattr(arguments, flag)
        if not value:
            continue
        matching_names = [name for name in specs if get_canonical_name(name) in supported_sensors]
        if not matching_names:
            raise OptionError(f"--{flag} applies to {', '.join(supported_sensors)}. Add --sensors rgb.")
        for name in matching_names:
            specs[name][flag] = value
    return specs or None


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*(?:[xX,]\s*(\d+)\s*)?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH, such as 84x84, but got {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _parse_setting(text: str) -> tuple[str, Any]:
    key, separator, value = (token.strip() for token in text.partition("="))
    if not key or not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, but got {text!r}")
    if value.lower() in ("true", "false", "none"):
        value = value.capitalize()  # Otherwise "false" would stay a string, which is truthy.
    try:
        return key, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return key, value
