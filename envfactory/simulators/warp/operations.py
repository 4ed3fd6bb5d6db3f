"""The host's part of a reset and a step: it launches graphs, downloads their results, and repeats after an overflow.

Each env's next episode start is computed in advance, just before a step. So the one download after that step also
has the infos of the resets that the step causes, and shows whether a buffer has overflowed. A reset then only copies
those starts into the envs, and waits for nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from envfactory.core.batch import Step
from envfactory.simulators.warp import checks
from envfactory.simulators.warp.programs import Programs, StartOutputs, StepOutputs
from envfactory.simulators.warp.task_graphs import TaskGraphs
from envfactory.tasks.warp.device import Device
from envfactory.tasks.warp.model import BufferSizes
from envfactory.tasks.warp.task_arrays import Constants
from envfactory.utils import tensors, trees
from envfactory.utils.trees import Tree


class _Starts(NamedTuple):
    """`outputs`, and its arrays on the host, for all envs."""

    outputs: StartOutputs
    info: dict[str, Any]
    checksums: np.ndarray
    overflow_flags: np.ndarray


class _PendingStep(NamedTuple):
    rows: np.ndarray
    has_new_starts: bool
    outputs: StepOutputs


class Operations:
    """Runs `programs` on any subset of the envs. `rows` are ascending indices.

    Args:
        programs: The functions to run.
        device: The device of all tensors.
        constants: Those of the task's namespace.
        prepares_starts: Whether steps compute the next starts. That is useless if each reset changes the model first.

    Attributes:
        obs: The observations after the latest operation. Only the rows of its envs are valid.
        version: It increases whenever a state or a model value changes.
        layout_version: It increases whenever an array is replaced, which invalidates the graphs.
    """

    def __init__(self, programs: Programs, device: Device, constants: Constants, prepares_starts: bool) -> None:
        self.programs = programs
        self.runner = programs.runner
        self.graphs = TaskGraphs(programs, device, constants)
        self.obs: Tree = None
        self.version = 0
        self.layout_version = 0
        self._physics = programs.runner.physics
        self._device = device
        self._prepares_starts = prepares_starts
        self._row_count = self._physics.world_count
        self._needs_trial = True
        self._needs_constants = False
        self._is_written = np.zeros(self._row_count, bool)
        """Whether each env has been written since its derived fields were computed."""
        self._has_start = np.zeros(self._row_count, bool)
        self._starts: Any = None
        self._pending_step: _PendingStep | None = None

    # Changes between operations.

    def record_write(self, rows: np.ndarray) -> None:
        self.version += 1
        self._is_written[rows] = True

    def record_model_change(self, needs_constants: bool) -> None:
        self.version += 1
        self._needs_constants |= needs_constants
        self._has_start[:] = False

    def record_layout_change(self) -> None:
        """Record that the task, or the set of its arrays, has changed."""
        self._discard_graphs()
        self._needs_trial = True
        self._has_start[:] = False

    def _discard_graphs(self) -> None:
        self.graphs.discard()
        self.layout_version += 1

    def seed_rows(self, rows: np.ndarray, rng_states: np.ndarray) -> None:
        tensors.assign_items(self.runner.rng_states, rows, rng_states.view(np.int64))
        self._has_start[rows] = False

    def resize_buffers(self, sizes: BufferSizes) -> None:
        self._discard_graphs()
        with self.graphs.activate():
            self._physics.resize_buffers(sizes)

    def complete_constants(self) -> None:
        """Run `mj_setConst` if the model has been written since its last run."""
        if self._needs_constants:
            self._needs_constants = False
            self.version += 1
            self.graphs.run(self._physics.update_constants)

    def complete_changes(self) -> None:
        """Do what the recorded changes have made necessary."""
        self._device.join_current_stream()
        self.complete_constants()
        if self._needs_trial:
            self.graphs.run_trial()
            self._needs_trial = False

    def _select_envs(self, rows: np.ndarray) -> None:
        mask = np.zeros(self._row_count, bool)
        mask[rows] = True
        self.programs.mask.copy_(torch.from_numpy(mask), non_blocking=True)

    def _handle_overflows(self, overflow_flags: np.ndarray) -> bool:
        """Clear the flags on the device. Return whether a buffer has overflowed, in which case it is now larger."""
        combined_flags = checks.combine_flags(overflow_flags)
        if not combined_flags:
            return False
        self._physics.overflow_flags.zero_()
        sizes = self._physics.buffer_sizes.grow(combined_flags)
        has_grown = sizes != self._physics.buffer_sizes
        if has_grown:
            self.resize_buffers(sizes)
        return has_grown

    # Resets.

    def reset(self, rows: np.ndarray) -> dict[str, Any]:
        """Start new episodes, and return their info on the host."""
        self.complete_changes()
        if not self._has_start[rows].all():
            self._starts = self._run_start_program(self.programs.compute_starts)
            self._has_start[:] = True
        self._select_envs(rows)
        self.graphs.run(self.programs.load_starts)
        self._has_start[rows] = False
        return self._finish_start(rows, self._starts)

    def refresh_starts(self, rows: np.ndarray) -> dict[str, Any]:
        """Recompute the observations and the info of a reset, after its state has been written."""
        self.complete_changes()
        self._select_envs(rows)
        return self._finish_start(rows, self._run_start_program(self.programs.refresh_starts))

    def _run_start_program(self, program: Callable[[], StartOutputs]) -> _Starts:
        while True:
            outputs = self.graphs.run(program, is_capturable=self.graphs.is_reset_capturable)
            arrays = trees.download_tree((outputs.info, outputs.checksums, self._physics.overflow_flags))
            starts = _Starts(outputs, *arrays)
            if not self._handle_overflows(starts.overflow_flags):
                return starts

    def _finish_start(self, rows: np.ndarray, starts: _Starts) -> dict[str, Any]:
        self.version += 1
        self._is_written[rows] = False
        self.obs = starts.outputs.obs
        self._check_rows(rows, starts.outputs, starts.checksums, starts.overflow_flags)
        return trees.take_rows(starts.info, rows)

    def _check_rows(self, rows: np.ndarray, outputs: StartOutputs, checksums: np.ndarray, flags: np.ndarray) -> None:
        row = checks.find_invalid_row(rows, checksums, flags)
        if row is not None:
            checks.raise_row_error(row, flags.item(row), self.programs.name_checked_tensors(outputs))

    # Steps.

    def launch_step(self, rows: np.ndarray, actions: Tree) -> Step:
        """Queue a step. Its results are tensors, and count only once `finish_step` has accepted them."""
        self.complete_changes()
        is_masked = len(rows) < self._row_count
        if is_masked:
            trees.put_rows(self.programs.actions, rows, actions)
            self._select_envs(rows)
        else:
            trees.map_leaves(torch.Tensor.copy_, self.programs.actions, actions)
        outputs = self._launch_step_graph(rows)
        results = (outputs.reward, outputs.terminated, outputs.truncated, outputs.info)
        return Step(None, *(trees.take_rows(results, rows) if is_masked else results))

    def _launch_step_graph(self, rows: np.ndarray) -> StepOutputs:
        graphs = self.graphs
        is_masked = len(rows) < self._row_count
        computes_starts = self._prepares_starts and graphs.is_reset_capturable and 0 in self._has_start.tobytes()
        if computes_starts:  # A variant of the step's graph would double the physics' scratch memory, of several GB.
            graphs.run(self.programs.compute_starts)
        outputs = graphs.run(self.programs.step_envs, is_masked, is_capturable=graphs.is_step_capturable)
        self._pending_step = _PendingStep(rows, computes_starts, outputs)
        self._is_written[rows] = False
        self.obs = outputs.obs
        self.version += 1
        return outputs

    def finish_step(self, step: Step) -> bool:
        """Wait for the step, and replace all tensors of `step` but its observations by arrays.

        Returns:
            False if a buffer has overflowed. The step is then undone, and has to be launched again.

        Raises:
            RowError: That env's state, action or result is not finite, or a buffer that cannot grow has overflowed.
        """
        assert self._pending_step is not None
        rows, has_new_starts, outputs = self._pending_step
        self._pending_step = None
        starts = self.programs.start_outputs
        rewards = (step.reward,) if step.score is step.reward else (step.reward, step.score)
        start_results = (starts.info, starts.checksums) if has_new_starts else ()
        results = (rewards, step.terminated, step.truncated, step.info, outputs.checksums, start_results)
        flags, *results = trees.download_tree((self._physics.overflow_flags, *results))
        rewards, step.terminated, step.truncated, step.info, checksums, start_results = results
        if checks.combine_flags(flags) or 0 in np.isfinite(checksums).tobytes():
            if self._handle_overflows(flags):
                self.runner.load_state(outputs.previous_state)
                return False
            self._check_rows(rows, outputs, checksums, flags)
        if has_new_starts:
            start_info, start_checksums = start_results
            self._starts = _Starts(starts, start_info, start_checksums, flags & ~checks.UNSTABLE_FLAG)
            self._has_start[:] = True
        step.reward = rewards[0].astype(np.float64)
        step.score = rewards[-1].astype(np.float64)
        return True

    # Derived fields.

    def get_derived_field(self, name: str) -> torch.Tensor:
        """Return a derived field of all envs. From its first read on, each operation keeps it."""
        runner = self.runner
        if name not in runner.derived_fields:
            self._add_derived_field(name)
        elif runner.follows_writes and not self._pending_step and trees.any_true(self._is_written):
            self.complete_changes()
            self._repeat_until_no_overflow(lambda: self.graphs.run(runner.update_derived_fields))
            self._is_written[:] = False
            self.version += 1
        return runner.derived_fields[name]

    def _add_derived_field(self, name: str) -> None:
        def compute_field() -> None:
            with self.graphs.activate():
                self.runner.add_derived_field(name)

        self.complete_changes()
        pending_step = self._pending_step
        self._repeat_until_no_overflow(compute_field)
        self.record_layout_change()
        if pending_step:  # A hook needs the value of this step, which only the step itself computes.
            self.runner.load_state(pending_step.outputs.previous_state)
            self.complete_changes()
            self._launch_step_graph(pending_step.rows)

    def _repeat_until_no_overflow(self, function: Callable[[], None]) -> None:
        function()
        # The flags of a pending step are for `finish_step`, which repeats that step.
        while not self._pending_step and self._handle_overflows(tensors.download_array(self._physics.overflow_flags)):
            function()
