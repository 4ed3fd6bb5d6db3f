"""The metadata of an argument of `vectorized`. The declarations themselves are the fields of `Options`."""

import dataclasses
import enum
from typing import Any

from envfactory.config.validation import Validator


class MustMatch(enum.Enum):
    """The types of saved data that load only into an env with the same value of an option."""

    STATE = enum.auto()
    """The option changes what one env does, so it must match for `set_state` and for `restore`."""
    CHECKPOINT = enum.auto()
    """The option changes the vector env as a whole, so it must match for `restore` only."""
    NOT_REQUIRED = enum.auto()


@dataclasses.dataclass(frozen=True)
class OptionSpec:
    """The declaration of one argument. Every list of arguments elsewhere is derived from these."""

    validate: Validator
    help: str
    """For `help(vectorized)` and for the reference."""
    must_match: MustMatch
    """It has no default, since an incorrect value would let `restore` accept a checkpoint that does not replay."""
    page: str | None = None
    """The page in docs/ that explains it."""
    synonyms: tuple[str, ...] = ()
    """Its names in other libraries. They are rejected, with this option as the suggestion."""
    applies_to_single_env: bool = True
    """Whether `call_to_run` accepts it."""
    is_main_process_only: bool = False
    """Whether it is replaced by None in the options that simulators get, so that it need not be picklable."""
    is_stored_if_unset: bool = False
    """Whether signatures list it even if it is None, 0 or empty. Only the options of checkpoint format 1 are."""
    is_zero_set: bool = False
    """Whether 0 is a setting that differs from None, so that signatures list it."""


def declare_option(validate: Validator, help: str, must_match: MustMatch, **details: Any) -> Any:
    """Return a dataclass field that has an `OptionSpec`."""
    return dataclasses.field(metadata={"spec": OptionSpec(validate, help, must_match, **details)})
