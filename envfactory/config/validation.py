"""Validators for arguments. Each takes the argument's name and value, and returns the value in normalized form."""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from gymnasium.vector import AutoresetMode

from envfactory.core.errors import OptionError
from envfactory.utils.containers import is_sequence
from envfactory.utils.names import normalize_name
from envfactory.utils.trees import deep_copy_value

Validator = Callable[[str, Any], Any]

DEFAULT_VISDOM_PORT = 8097
MAX_RUN_NAME_BYTES = 200
LOG_COLUMNS = ("r", "l", "t", "rank", "truncated", "restarted", "task")
AGGREGATES = ("last", "max", "min", "sum", "mean")


def allow_none(validator: Validator, replacement: Any = None) -> Validator:
    """Return a validator that also accepts None, and treats it as `replacement` if there is one."""

    def check_optional(name: str, value: Any) -> Any:
        if value is None:
            value = replacement
        return None if value is None else validator(name, value)

    return check_optional


def check_int(name: str, value: Any, low: int = 0, high: float = math.inf) -> int:
    """Accept an integer from `low` to `high`, both included."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    check_number(name, value, low, high)
    return int(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    """Accept a real number from `low` to `high`, both included."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not low <= float(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise OptionError(f"{name} must be {limits}, not {value}.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    """Accept a boolean, 0 or 1."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Iterable[str]) -> str:
    """Accept one of `choices`, in any letter case and with any separators."""
    for choice in choices:
        if isinstance(value, str) and normalize_name(value) == normalize_name(choice):
            return choice
    raise OptionError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def check_callable(name: str, value: Any) -> Any:
    """Accept a function or another callable."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}.")
    return value


def check_dict(name: str, value: Any) -> dict[str, Any]:
    """Accept any mapping, and return a deep copy as a dict."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {value!r}.")
    return deep_copy_value(dict(value))


def check_dict_or_callable(name: str, value: Any) -> Any:
    """Accept a mapping for all ranks, or a function from a rank to its mapping."""
    return value if callable(value) else check_dict(name, value)


def check_function_dict(name: str, value: Any) -> dict[str, Any]:
    """Accept a mapping from dotted attribute names to functions."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise TypeError(f"{name} must be a dict from attribute names to functions, not {value!r}.")
    return {key: check_callable(f"{name}[{key!r}]", function) for key, function in value.items()}


def check_path(name: str, value: Any) -> Path:
    """Accept a path, and make it absolute so that a later change of directory does not affect it."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise TypeError(f"{name} must be a path, not {value!r}.")
    return Path(value).expanduser().absolute()


def check_command(name: str, value: Any) -> Path:
    """Accept a path or a command name. A name without a separator that is not a file stays relative, for PATH."""
    path = check_path(name, value)
    is_command_name = os.fspath(value) == path.name and not path.exists()
    return Path(value) if is_command_name else path


def check_autoreset_mode(name: str, value: Any) -> AutoresetMode:
    """Accept a member of `AutoresetMode`, or its name."""
    if isinstance(value, AutoresetMode):
        return value
    return AutoresetMode[check_choice(name, value, ("same_step", "next_step", "disabled")).upper()]


def check_engine(name: str, value: Any) -> str | None:
    """Accept "warp" or "mujoco". The latter is the default, and becomes None."""
    engine = check_choice(name, value, ("mujoco", "warp"))
    return None if engine == "mujoco" else engine


def check_device(name: str, value: Any) -> str:
    """Accept a device name, the index of a GPU or a `torch.device`, and return "cpu", "cuda" or "cuda:N"."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return f"cuda:{check_int(name, value)}"
    message = f"{name} must be 'cuda', 'cuda:N', the index of a GPU, 'cpu' or a torch.device, not {value!r}."
    is_torch_device = (type(value).__module__, type(value).__name__) == ("torch", "device")
    if not isinstance(value, str) and not is_torch_device:
        raise TypeError(message)
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]+))?", str(value).strip().lower())
    if match is None:
        raise OptionError(message)
    device_type, index = match.groups()
    return device_type if index is None or device_type == "cpu" else f"cuda:{int(index)}"


def check_log_info(name: str, value: Any) -> dict[str, str | None]:
    """Accept info keys, or a mapping from key to aggregate. A key without an aggregate gets None."""
    keys = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(key, str) and key.strip() for key in keys):
        raise TypeError(f"{name} must be a list of info keys, such as ['is_success'], not {value!r}.")
    for key in keys:
        if not key.isprintable():
            raise OptionError(f"{name} cannot have {key!r}, which is not a valid column name. Rename it in your env.")
        if key in LOG_COLUMNS or key.startswith("_"):
            reason = "keys that start with _ are masks" if key.startswith("_") else "the log has such a column"
            raise OptionError(f"{name} cannot have {key!r}, because {reason}. Rename it in your env.")
    if isinstance(value, Mapping):
        check_aggregate = allow_none(partial(check_choice, choices=AGGREGATES))
        return {key: check_aggregate(f"{name}[{key!r}]", value[key]) for key in keys}
    return dict.fromkeys(sorted(keys) if isinstance(value, set | frozenset) else keys)


def check_normalize(name: str, value: Any) -> tuple[str, ...]:
    """Accept one name or several, and return them sorted, since their order has no effect."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    if not all(isinstance(entry, str) for entry in names):
        raise TypeError(
            f"{name} must be a list of 'reward', 'observation' and keys of a Dict observation, not {value!r}. "
            "gae_gamma turns normalization on and off."
        )
    if not names:
        raise OptionError(f"{name} is empty. For raw observations and rewards, omit it and gae_gamma.")
    return tuple(sorted(set(names)))


def check_wrappers(name: str, value: Any) -> tuple[Any, ...]:
    """Accept functions `fn(env, rank) -> env`."""
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of functions fn(env, rank) -> env.")
    return tuple(map(_check_wrapper, value))


def _check_wrapper(wrapper: Any) -> Any:
    """Reject a bare wrapper class, which would take the rank as a setting, such as ClipReward's lower bound."""
    check_callable("Each of wrappers", wrapper)
    target = getattr(wrapper, "func", wrapper)  # This unwraps a functools.partial.
    try:
        signature = inspect.signature(wrapper, follow_wrapped=False)
        rank_parameter = signature.parameters[list(signature.bind(None, 0).arguments)[-1]]
    except ValueError:  # Native functions have no signature.
        return wrapper
    except TypeError:
        pass
    else:
        if not isinstance(target, type) or rank_parameter.name == "rank":
            return wrapper
        if rank_parameter.default is rank_parameter.empty and not target.__module__.startswith("gymnasium."):
            return wrapper
    class_name = target.__name__ if isinstance(target, type) else "Wrapper"
    raise TypeError(f"Each of wrappers is called as fn(env, rank). Write lambda env, rank: {class_name}(env).")


def check_run_name(name: str, value: Any) -> str:
    """Return one path component that Visdom leaves unchanged. Visdom itself turns slashes into underscores."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    run_name = re.sub(r"[/\\\x00-\x1f]", "_", value.strip())
    if not run_name.strip(".") or len(run_name.encode()) > MAX_RUN_NAME_BYTES:
        raise OptionError(
            f"{name} names the run's directory: use 1 to {MAX_RUN_NAME_BYTES} bytes, not only dots. Got {value!r}."
        )
    return run_name


def check_port(name: str, value: Any) -> int:
    """Accept a TCP port as an integer or as a string of digits."""
    if isinstance(value, str) and value.strip().isdigit():
        value = int(value)
    return check_int(name, value, 1, 65535)


def check_server(name: str, value: Any) -> str:
    """Accept a host name or an http(s) URL, and return the URL."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    url = urlsplit(value.strip() if "://" in value else f"http://{value.strip()}")
    if url.scheme not in ("http", "https") or not url.hostname or url.username:
        raise OptionError(f"{name} must be a host name or an http(s) URL with no login, not {value!r}.")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"


def build_visdom_url(server_url: str, port: int) -> str:
    """Combine the results of `check_server` and `check_port`. The URL may already include a port."""
    url = urlsplit(server_url)
    if url.port and port not in (url.port, DEFAULT_VISDOM_PORT):
        raise OptionError(f"visdom_server says port {url.port} and visdom_port says {port}. Specify the port once.")
    return server_url if url.port else url._replace(netloc=f"{url.netloc}:{port}").geturl()


def list_env_ids(env_id: Any) -> list[Any]:
    """Return the entries of the argument `env_id`, which is one ID or function, or a sequence of them."""
    entries = list(env_id) if is_sequence(env_id) else [env_id]
    if not entries:
        raise OptionError("env_id is an empty list. Pass one ID, or a list of several.")
    return entries


def get_display_name(env_id: Any) -> str:
    """Return the display name of one entry of `env_id`."""
    return env_id.strip() if isinstance(env_id, str) else getattr(env_id, "__name__", type(env_id).__name__)


def get_task_names(env_id: Any) -> tuple[str, ...]:
    """Return a name for each entry of `env_id`.

    Results are grouped by name, so different functions of one name, such as lambdas, get their index as a suffix.
    """
    entries = list_env_ids(env_id)
    names = [get_display_name(entry) for entry in entries]
    first_indices = [
        names.index(name) if isinstance(entry, str) else entries.index(entry)
        for name, entry in zip(names, entries, strict=True)
    ]
    indexed_names = list(zip(names, first_indices, strict=True))
    ambiguous_names = {name for name, index in indexed_names if index != names.index(name)}
    return tuple(f"{name}[{index}]" if name in ambiguous_names else name for name, index in indexed_names)
