"""The device of `engine="warp"`. All code that runs only with CUDA is in `CudaDevice`."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from envfactory.config.options import check_memory
from envfactory.core.errors import MissingDependency, OptionError, require_module
from envfactory.tasks.warp.runtime import import_warp

torch = require_module("torch", "warp")
wp, _ = import_warp()

_SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"
_OUT_OF_MEMORY_TEXTS = ("out of memory", "Failed to allocate")
_MEMORY_HINT = "Lower num_envs, or the size of the images."
_CPU_HINT = 'Pass device="cpu" to debug without a GPU, or omit engine.'
Launcher = Callable[[], Any]
"""Repeats the device operations of a captured function, and returns the result of the captured call."""


class Device:
    """Warp's CPU device. Its graphs can hold Warp's operations, but not PyTorch's.

    Attributes:
        name: The name of the device in both PyTorch and Warp, such as "cuda:0".
        is_capturing: Whether operations are being recorded into a graph, instead of being run.
    """

    can_capture_tensors = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_capturing = False

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Run Warp's and PyTorch's operations on this device, in program order, whatever the caller's modes are."""
        no_autocast = torch.autocast(torch.device(self.name).type, enabled=False)
        with wp.ScopedDevice(self.name), torch.inference_mode(False), torch.no_grad(), no_autocast:
            yield

    def capture(self, function: Callable[[], Any]) -> Launcher:
        """Record the device operations of `function`, without running them."""
        with self.activate(), wp.ScopedCapture() as capture:
            result = self._record(function)

        def launch_graph() -> Any:
            wp.capture_launch(capture.graph)
            return result

        return launch_graph

    def _record(self, function: Callable[[], Any]) -> Any:
        self.is_capturing = True
        try:
            return function()
        finally:
            self.is_capturing = False

    def join_current_stream(self) -> None:
        """Order the operations that follow on PyTorch's current stream after all previous ones of this object."""

    def waits_for_device(self, function: Callable[[], Any]) -> bool:
        """Call `function`, and return whether it made the host wait for a tensor, which a graph cannot do."""
        function()
        return False

    def wait_until_idle(self) -> None:
        """Wait for all queued operations, as is necessary before Warp frees memory that they use."""

    def check_free_memory(self, byte_count: int, subject: str) -> None:
        """Raise OptionError if `byte_count` more bytes do not fit."""
        check_memory(byte_count, subject)


class CudaDevice(Device):
    """A GPU. Each operation is ordered with PyTorch's current stream at the time of its call."""

    can_capture_tensors = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._index = torch.device(name).index
        self._stream = torch.cuda.Stream(name)  # The default stream cannot be captured.
        self._latest_stream = torch.cuda.current_stream(name)

    def _switch_stream(self, stream: Any) -> None:
        """Order the next operations, which use `stream`, after the previous ones."""
        if stream != self._latest_stream:
            stream.wait_stream(self._latest_stream)
            self._latest_stream = stream

    def join_current_stream(self) -> None:
        self._switch_stream(torch.cuda.current_stream(self._index))

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        caller_stream = torch.cuda.current_stream(self._index)
        self._switch_stream(caller_stream)
        self._switch_stream(self._stream)
        warp_scope = wp.ScopedStream(_get_warp_stream(self._stream), sync_enter=False)
        try:
            with super().activate(), torch.cuda.stream(self._stream), warp_scope:
                yield
        except RuntimeError as error:
            if not any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS):
                raise
            raise OptionError(f"The envs do not fit the memory of {self.name}. {_MEMORY_HINT}") from error
        finally:
            self._switch_stream(caller_stream)

    def capture(self, function: Callable[[], Any]) -> Launcher:
        # Warp owns the capture, because it interrupts it for the solver's loop. PyTorch allocates from a pool that
        # nothing else uses, so the addresses in the graph stay valid. Its allocator needs the relaxed mode.
        with _pause_garbage_collection(), self.activate():
            pool = torch.cuda.MemPool()
            with torch.cuda.use_mem_pool(pool), wp.ScopedCapture(capture_mode=wp.CaptureMode.RELAXED) as capture:
                result = self._record(function)

        def launch_graph(pool: Any = pool) -> Any:
            with torch.cuda.device(self._index):  # The default stream has the same handle on every GPU.
                stream = torch.cuda.current_stream(self._index)
                self._switch_stream(stream)
                wp.capture_launch(capture.graph, _get_warp_stream(stream))
            return result

        return launch_graph

    def waits_for_device(self, function: Callable[[], Any]) -> bool:
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as records:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        return any(_SYNCHRONIZATION_WARNING in str(record.message) for record in records)

    def wait_until_idle(self) -> None:
        self._latest_stream.synchronize()

    def check_free_memory(self, byte_count: int, subject: str) -> None:
        torch.cuda.empty_cache()  # Warp cannot use what PyTorch has cached.
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.name)
        if byte_count > free_bytes:
            raise OptionError(
                f"{subject} need about {byte_count / 1e9:,.1f} GB on {self.name}, which has {free_bytes / 1e9:,.1f} GB "
                f"free of {total_bytes / 1e9:,.1f} GB. {_MEMORY_HINT}"
            )


@functools.cache
def _get_warp_stream(stream: Any) -> Any:
    """PyTorch reuses its streams, and Warp forgets one when any wrapper of it is deleted. So none is."""
    return wp.stream_from_torch(stream)


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Keep the finalizers of older graphs and memory pools, which free device memory, out of a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graph:
    """A function without arguments, which is captured at its first call and replayed from then on.

    Inside another graph's capture it becomes a part of that graph.

    Args:
        device: The device that `function` uses.
        function: It must read its inputs from arrays that stay in place. Each call overwrites its previous result.
        is_captured: If False, `function` is simply called each time.
    """

    def __init__(self, device: Device, function: Callable[[], Any], is_captured: bool = True) -> None:
        self._device = device
        self._function = function
        self._is_captured = is_captured
        self._launch: Launcher | None = None

    def __call__(self) -> Any:
        if self._device.is_capturing:
            return self._function()
        if not self._is_captured:
            with self._device.activate():
                return self._function()
        if self._launch is None:
            self._launch = self._device.capture(self._function)
            with self._device.activate():  # The first launch allocates the graph's memory.
                return self._launch()
        return self._launch()


def resolve_device(name: str) -> str:
    """Return "cpu" or "cuda:N" for a value of the option `device`. "cuda" is PyTorch's current GPU.

    Raises:
        MissingDependency: PyTorch or Warp cannot use a GPU.
        OptionError: There is no GPU with that index.
    """
    if name == "cpu":
        return name
    problem = find_cuda_problem()
    if problem:
        raise MissingDependency(f"engine='warp' cannot use device={name!r}, because {problem}. {_CPU_HINT}")
    index = torch.device(name).index
    if index is None:
        index = torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise OptionError(
            f"device={name!r} does not exist. The last visible GPU is cuda:{torch.cuda.device_count() - 1}."
        )
    return f"cuda:{index}"


def find_cuda_problem() -> str | None:
    """Return why no GPU can be used, as the end of a sentence, or None if one can."""
    if wp.get_cuda_driver_version() is None:
        return "no NVIDIA driver is installed"
    if not wp.is_cuda_available():
        return "Warp finds no GPU that the NVIDIA driver and CUDA_VISIBLE_DEVICES allow"
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} finds no GPU: install a CUDA build that fits the driver"
    return None


def open_device(name: str) -> Device:
    """Return the device for a result of `resolve_device`."""
    return Device(name) if name == "cpu" else CudaDevice(name)
