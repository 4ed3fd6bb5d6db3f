"""Calls Python functions with side effects from JAX programs, in program order."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from envfactory.utils.trees import Tree

_ORDER_TYPE = jax.ShapeDtypeStruct((), jnp.int32)


class HostCaller:
    """Orders the calls that belong to one env."""

    def __init__(self) -> None:
        self._is_on_cpu = jax.default_backend() == "cpu"
        # Each compiled call reads and writes this value, so XLA cannot reorder calls with independent arguments.
        self._order = jax.new_ref(jnp.zeros((), jnp.int32))
        self._has_failed = False

    def call_function(self, function: Callable[..., Tree], result_types: Tree, *arguments: Any) -> Tree:
        """Return `function(*arguments)` as JAX arrays. No gradient flows through it.

        Args:
            function: Takes and returns NumPy arrays. Outside a transformation such as `jit`, it is called directly.
            result_types: The result of `get_types` for its results.
            *arguments: Trees of arrays, and of constants.
        """
        leaves, structure = jax.tree.flatten(arguments)
        # Inside `jit` or `scan`, even an operation on constants is traced.
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in (jax.lax.neg(0), *leaves)):
            self.wait_for_calls()
            return jax.device_put(function(*structure.unflatten(map(_download_leaf, leaves))))

        self._recover_from_failure()
        leaf_types, result_structure = jax.tree.flatten(result_types)
        array_indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        arrays = jax.lax.stop_gradient([leaves[index] for index in array_indices])
        constants = [None if index in array_indices else leaf for index, leaf in enumerate(leaves)]

        def compute_leaves(inputs: Any) -> list[np.ndarray]:
            values = constants.copy()
            for index, array in zip(array_indices, inputs, strict=True):
                values[index] = np.asarray(array).copy()  # XLA reuses its buffer.
            try:
                return result_structure.flatten_up_to(function(*structure.unflatten(values)))
            except BaseException:
                self._has_failed = True
                raise

        call = _call_with_buffers if self._is_on_cpu else _call_with_copies
        self._order[...], *results = call(compute_leaves, leaf_types, self._order[...], arrays)
        return result_structure.unflatten(results)

    def wait_for_calls(self) -> None:
        """Block until the calls that JAX has dispatched have run."""
        with contextlib.suppress(RuntimeError):  # The results of a call that has failed raise its exception.
            jax.block_until_ready(self._order[...])
        self._recover_from_failure()

    def _recover_from_failure(self) -> None:
        """Replace the ordering value, which a failed program has invalidated, and the programs that refer to it."""
        if self._has_failed:
            self._has_failed = False
            with jax.ensure_compile_time_eval():
                self._order = jax.new_ref(jnp.zeros((), jnp.int32))
            jax.clear_caches()


def get_types(tree: Tree) -> Tree:
    """Return the shapes and dtypes of `tree` in JAX, which has 64-bit types only with `jax_enable_x64`."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), tree)


def _download_leaf(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf


def _call_with_buffers(compute_leaves: Callable[[Any], Any], leaf_types: list[Any], order: Any, arrays: Any) -> Any:
    """Write into XLA's buffers, which adds a third of the time that `io_callback` does. They must be on the CPU."""

    def write_outputs(context: Any, outputs: list[Any], order_buffer: Any, *inputs: Any) -> None:
        for output, values in zip(outputs[1:], compute_leaves(inputs), strict=True):
            np.asarray(output)[...] = values

    output_types = [_ORDER_TYPE, *leaf_types]
    return buffer_callback(write_outputs, output_types, has_side_effect=True, input_output_aliases={0: 0})(
        order, *arrays
    )


def _call_with_copies(compute_leaves: Callable[[Any], Any], leaf_types: list[Any], order: Any, arrays: Any) -> Any:
    def compute_outputs(order_value: Any, *inputs: Any) -> list[Any]:
        results = zip(compute_leaves(inputs), leaf_types, strict=True)
        return [order_value, *(np.asarray(values, leaf_type.dtype) for values, leaf_type in results)]

    return io_callback(compute_outputs, [_ORDER_TYPE, *leaf_types], order, *arrays)
