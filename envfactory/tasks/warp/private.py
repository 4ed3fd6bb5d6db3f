"""The private names of Warp and MuJoCo Warp that envfactory uses."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

COMPILER_MODULE = "warp._src.build"
COMPILER_FUNCTIONS = ("build_cpu", "build_cuda")


@contextlib.contextmanager
def watch_compilation(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` whenever Warp starts to compile a module. Warp's logger reports a module only afterwards."""

    def compile_module(compile_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callback()
        return compile_fn(*args, **kwargs)

    compiler = importlib.import_module(COMPILER_MODULE)
    originals = {name: getattr(compiler, name) for name in COMPILER_FUNCTIONS}
    for name, compile_fn in originals.items():
        setattr(compiler, name, functools.partial(compile_module, compile_fn))
    try:
        yield
    finally:
        for name, compile_fn in originals.items():
            setattr(compiler, name, compile_fn)
