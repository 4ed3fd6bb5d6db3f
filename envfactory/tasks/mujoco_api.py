"""ctypes bindings to the public C API that `mujoco.batch` wraps.

The Python class cannot run `mj_rnePostConstraint`, which Gymnasium's contact forces need.
"""

import ctypes
import functools
import importlib
import re
from pathlib import Path
from typing import Any

import mujoco

from envfactory.tasks.task import NotBatchableError

CALLBACK_NAMES = ("passive", "control", "contactfilter", "sensor", "act_dyn", "act_gain", "act_bias")
"""MuJoCo's global callbacks that affect the simulation, without the prefix `mjcb_`."""

_PACKAGE_DIRECTORY = Path(mujoco.__file__).parent
_SIGNATURES = {
    "mjb_defaultConfig": "void (mjBatchConfig*)",
    "mjb_makeBatch": "mjBatch* (const mjModel*, int, const mjBatchConfig*, char*, int)",
    "mjb_deleteBatch": "void (mjBatch*)",
    "mjb_state": "mjtNum* (mjBatch*)",
    "mjb_stateComponent": "mjtNum* (mjBatch*, int, int*)",
    "mjb_warning": "mjWarningStat* (mjBatch*)",
    "mjb_output": "void* (mjBatch*, const char*, int*, int*)",
    "mjb_expand": "void* (mjBatch*, const char*, int*, int*)",
    "mjb_expanded": "const void* (mjBatch*, const char*, int*, int*)",
    "mjb_setConst": "int (mjBatch*, const int*, int)",
    "mjb_step": "int (mjBatch*, const int*, int, int, int)",
    "mjb_forward": "int (mjBatch*, const int*, int, int)",
    "mjb_reset": "int (mjBatch*, const int*, int, const int*, int)",
    "mjb_apply": "int (mjBatch*, const int*, int, mjfBatchFunc, void*, int)",
    "mjb_error": "const char* (const mjBatch*, int)",
}
_NON_POINTER_TYPES = {"void": None, "int": ctypes.c_int, "const char*": ctypes.c_char_p}
"""The C types that are not passed as `c_void_p`."""
_BYPASSED_FUNCTIONS = ("mj_step", "mj_step1", "mj_step2", "mj_forward", "mj_resetData", "mj_rnePostConstraint")
"""The functions of the `mujoco` module that Python envs call and a batch does not."""


class BatchConfig(ctypes.Structure):
    """`mjBatchConfig`, padded for fields that later MuJoCo versions may add."""

    _fields_ = (("nthread", ctypes.c_int), ("persistent", ctypes.c_bool), ("padding", ctypes.c_char * 256))


def check_available() -> None:
    """Raise `NotBatchableError` unless a batch would compute the same results as a Python env."""
    try:
        importlib.import_module("mujoco.batch")
        header = (_PACKAGE_DIRECTORY / "include/mujoco/mjbatch.h").read_text()
    except (ImportError, OSError):
        raise NotBatchableError(f"MuJoCo {mujoco.__version__} has no mujoco.batch") from None
    declared_signatures = _parse_signatures(header)
    for name, signature in _SIGNATURES.items():
        if declared_signatures.get(name) != signature:  # A call with the wrong arguments would crash the process.
            raise NotBatchableError(f"the signature of {name} has changed in MuJoCo {mujoco.__version__}")
    for name in CALLBACK_NAMES:
        if get_callback_pointer(name):
            raise NotBatchableError(f"the callback mjcb_{name} is installed")
    for name in _BYPASSED_FUNCTIONS:
        if type(getattr(mujoco, name)) is not type(mujoco.mj_version):
            raise NotBatchableError(f"mujoco.{name} has been patched")


def _parse_signatures(header: str) -> dict[str, str]:
    """Return the signature of each function in a C header, in the format of `_SIGNATURES`."""
    signatures = {}
    for return_type, name, parameters in re.findall(r"MJAPI (.+) (\w+)\(([^)]*)\);", header):
        parameter_types = [parameter.strip().rpartition(" ")[0] for parameter in parameters.split(",")]
        signatures[name] = f"{return_type} ({', '.join(parameter_types)})"
    return signatures


def get_callback_pointer(name: str) -> ctypes.c_void_p:
    """Return a writable reference to MuJoCo's global function pointer `mjcb_<name>`."""
    return ctypes.c_void_p.in_dll(load_library(), f"mjcb_{name}")


@functools.cache
def load_library() -> ctypes.CDLL:
    """Load MuJoCo's shared library, and declare the argument and return types of the batch functions."""
    library = ctypes.CDLL(str(next(_PACKAGE_DIRECTORY.glob("libmujoco.*"))))
    for name, signature in _SIGNATURES.items():
        return_type, parameter_types = signature.removesuffix(")").split("(")
        function = getattr(library, name)
        function.restype = _get_ctype(return_type)
        function.argtypes = [_get_ctype(type_name) for type_name in parameter_types.split(",")]
    return library


def _get_ctype(type_name: str) -> Any:
    return _NON_POINTER_TYPES.get(type_name.strip(), ctypes.c_void_p)
