"""Matches user-supplied names, ignoring letter case and separators, and suggests corrections."""

import difflib
import re
from collections.abc import Collection, Iterable

from envfactory.core.errors import OptionError


def normalize_name(name: str) -> str:
    """Return `name` in lower case and without separators."""
    return re.sub(r"[\W_]", "", name).casefold()


def format_suggestion(name: str, known_names: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" with the closest of `known_names`, each after `prefix`, or "" if none is close."""
    candidates = {normalize_name(known_name): known_name for known_name in known_names}
    matches = difflib.get_close_matches(normalize_name(name), candidates, n=3)
    if not matches:
        return ""
    return f" Did you mean {' or '.join(prefix + candidates[match] for match in matches)}?"


def match_scenario(name: str, scenarios: Collection[str], simulator: str) -> str:
    """Return the one entry of `scenarios` that equals `name`, ignoring letter case and separators."""
    if name in scenarios:
        return name
    matches = [scenario for scenario in scenarios if normalize_name(scenario) == normalize_name(name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise OptionError(f"{name!r} is ambiguous in {simulator}: use one of {', '.join(matches)}.")
    hint = format_suggestion(name, scenarios, f"{simulator}_")
    raise OptionError(f"{simulator} has no scenario {name!r}.{hint} `envfactory list {simulator}` shows them all.")


def check_keys(keys: Iterable[str], known_keys: Collection[str], label: str) -> None:
    """Raise OptionError for any of `keys` that is not in `known_keys`. `label` names the dict in the message."""
    for key in keys:
        if key not in known_keys:
            hint = format_suggestion(str(key), known_keys)
            choices = ", ".join(sorted(known_keys)) or "none"
            raise OptionError(f"Unknown key {key!r} in {label}.{hint} Known keys: {choices}.")
