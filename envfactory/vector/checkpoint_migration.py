"""The migration of checkpoints and pickled states from format 1 to format 2.

Format 1 describes settings in less detail, and has neither infos nor the generators inside Sequence, Graph and OneOf
spaces. Both formats hold the same names of classes and attributes: see `serialization/stored_names.py`.
"""

import dis
import enum
import functools
import hashlib
import os
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.config.options import Options
from envfactory.serialization.stored_names import get_stored_name
from envfactory.utils import trees
from envfactory.vector.signature import Signature, create_run_signature

_MAX_HASHED_SIZE = 10_000_000
_LITERAL_OPCODES = ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT")


def migrate_checkpoint(
    content: dict[str, Any], options: Options, ranks: range, migrate_task: Callable[[Signature, int], Signature]
) -> dict[str, Any]:
    """Return the content of a format-1 checkpoint in format 2.

    Args:
        content: The decoded checkpoint.
        options: The options of the vector env that restores it.
        ranks: The ranks of that vector env.
        migrate_task: Converts the signature that was saved for an env, given its ID.
    """
    format_1_arguments = {
        "num_envs": str(options.num_envs),
        "num_val_processes": str(options.num_val_processes),
        "first rank": str(ranks.start),
        "last rank": str(ranks[-1]),
        "gae_gamma": str(options.gae_gamma),
        "autoreset_mode": options.autoreset_mode.name.lower(),
    }
    signatures = [
        [migrate_task(signature, int(env_ids[0])), env_ids]
        for signature, env_ids in content["signatures"]
        if env_ids[0] < len(ranks)  # Otherwise num_envs differs, which the arguments report.
    ]
    return content | {
        "arguments": migrate_signature(content["arguments"], format_1_arguments, create_run_signature(options, ranks)),
        "signatures": signatures,
        "subspace_rngs": {},
    }


def migrate_signature(saved: Signature, format_1: Signature, format_2: Signature) -> Signature:
    """Convert each entry of `saved` that matches the restoring env. The others stay, and are rejected later.

    A description cannot be converted without the value, so the restoring env provides its own in both formats.
    """
    return {
        name: description if saved.get(name) == format_1.get(name) else saved.get(name, "unset")
        for name, description in format_2.items()
    }


def describe_in_format_1(value: Any) -> str:
    """Return the text that format 1 has for the value of an option, or for an observation or action space."""
    return _describe_nested(trees.space_to_tree(value), ())


def _describe_nested(value: Any, ancestor_ids: tuple[int, ...]) -> str:
    if id(value) in ancestor_ids:
        return "itself"
    describe = functools.partial(_describe_nested, ancestor_ids=(*ancestor_ids, id(value)))
    match value:
        case enum.Enum():
            return f"{type(value).__name__}.{value.name}"
        case np.generic():
            return repr(value.item())
        case str() | bytes() | int() | float() | range() | None:
            return repr(value)
        case os.PathLike():
            return repr(os.fspath(value))
        case np.ndarray() if value.size > 100 and not value.dtype.hasobject:
            sample = value.flat[:: 1 + value.size // _MAX_HASHED_SIZE]
            return f"an array with the hash {hashlib.sha256(sample.tobytes()).hexdigest()[:12]}"
        case np.ndarray():
            return describe(value.tolist())
        case spaces.Discrete():
            return f"Discrete({value.n})"
        case spaces.Space():
            return f"{type(value).__name__}({value.shape}, {value.dtype})"
        case Mapping():
            return "{" + ", ".join(sorted(f"{describe(key)}: {describe(item)}" for key, item in value.items())) + "}"
        case set() | frozenset():
            return "{" + ", ".join(sorted(map(describe, value))) + "}"
        case list() | tuple():
            return f"[{', '.join(map(describe, value))}]"
        case functools.partial():
            return f"{describe(value.func)} with {describe([*value.args, value.keywords])}"
        case types.FunctionType(__name__="<lambda>"):
            constants = [
                instruction.argval
                for instruction in dis.get_instructions(value)
                if instruction.opname in _LITERAL_OPCODES
            ]
            literals = [repr(constant) for constant in constants if isinstance(constant, str | int | float)]
            parts = [*sorted(value.__code__.co_names), *literals, *map(describe, value.__defaults__ or ())]
            return f"a lambda that uses {', '.join(parts) or 'nothing'}"
    return get_stored_name(value if hasattr(value, "__name__") else type(value))
