"""Rewrite the table of arguments in docs/reference.md from the declarations in envfactory/config/options.py."""

import inspect
import json
from pathlib import Path

from envfactory import vectorized
from envfactory.config.options import OPTION_SPECS

REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "reference.md"
START_MARKER = "<!-- options: start -->\n"
END_MARKER = "<!-- options: end -->\n"


def format_default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return "required"
    text = json.dumps(parameter.default) if isinstance(parameter.default, str) else repr(parameter.default)
    return f"`{text}`"


def build_reference() -> str:
    """Return the text of the reference with a current table between its markers."""
    lines = ["| Argument | Default | Meaning |\n", "|---|---|---|\n"]
    for name, parameter in inspect.signature(vectorized).parameters.items():
        spec = OPTION_SPECS[name]
        link = f" See [{spec.page.removesuffix('.md')}]({spec.page})." if spec.page else ""
        lines.append(f"| `{name}` | {format_default(parameter)} | {spec.help}{link} |\n")
    before, _, remainder = REFERENCE_PATH.read_text().partition(START_MARKER)
    after = remainder.partition(END_MARKER)[2]
    return "".join([before, START_MARKER, *lines, END_MARKER, after])


if __name__ == "__main__":
    REFERENCE_PATH.write_text(build_reference())
