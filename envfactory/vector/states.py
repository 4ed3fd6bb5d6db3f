"""Implements `get_state` and `set_state`: saving envs, and loading the states into any compatible envs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envfactory.config.sensors import TASK_ID_SENSOR_NAME
from envfactory.core.errors import NoSavedStates
from envfactory.execution.env_requests.states import GetState
from envfactory.execution.executor import Executor
from envfactory.run import Run
from envfactory.serialization.checkpoint_format import FORMAT_VERSION
from envfactory.serialization.describe import describe_value
from envfactory.utils import trees
from envfactory.utils.trees import Tree
from envfactory.vector.checkpoint_migration import describe_in_format_1, migrate_signature
from envfactory.vector.checkpoint_requests import CheckStates
from envfactory.vector.results import ResultBuilder
from envfactory.vector.signature import Signature, check_signature, create_task_signature


@dataclass(frozen=True, eq=False, repr=False)
class EnvState:
    """A snapshot of one env, from `get_state`. It can be pickled, and loaded any number of times.

    Users' pickles refer to this class and its fields by name, so they cannot be renamed or moved.
    """

    signature: Signature
    task: str
    env: dict[str, Any]
    """The state of the simulator and the wrappers."""
    running: dict[str, Any]
    """The main process's counters for the current episode, from `ResultBuilder.get_state`."""
    format_version: int = 1
    """A state that was pickled in format 1 has no such attribute, and gets this default."""

    def __repr__(self) -> str:
        return f"<state of {self.signature['env_id']} after {self.running['length']} steps>"


class StateManager:
    """Saves and loads the states of one vector env, which passes validated, ascending IDs of idle envs.

    Attributes:
        signatures: The signature of each env. The envs of one group share the same object.
    """

    def __init__(self, run: Run, ranks: range, executor: Executor, results: ResultBuilder) -> None:
        options = run.options
        self._run = run
        self._options = options
        self._ranks = ranks
        self._executor = executor
        self._results = results
        self.signatures = self._create_signatures(describe_value)
        self._group_count = len(list(run.slice_groups(ranks)))
        self._tasks = np.full(len(ranks), None)
        for group_ranks, _ in run.slice_groups(ranks):
            self._tasks[self._get_env_slice(group_ranks)] = options.tasks[options.get_task_index(group_ranks.start)]
        self._function_tasks = {
            task for task, env_id in zip(options.tasks, run.env_ids, strict=True) if callable(env_id)
        }
        self._last_checked_signature: Signature | None = None

    def migrate_signature(self, saved: Signature, env_id: int) -> Signature:
        """Convert a signature of format 1, for a comparison with that of `env_id`."""
        return migrate_signature(saved, self._format_1_signatures[env_id], self.signatures[env_id])

    def get_states(self, env_ids: np.ndarray) -> list[EnvState]:
        """Return the state of each of `env_ids`, or raise `NoSavedStates`."""
        wait_for_states = self._executor.start_request(GetState(env_ids))
        states = []
        for env_id, env_state in zip(env_ids.tolist(), wait_for_states(), strict=True):
            if isinstance(env_state, NoSavedStates):
                raise env_state
            counters = self._results.get_state(env_id)
            states.append(EnvState(self.signatures[env_id], self._tasks[env_id], env_state, counters, FORMAT_VERSION))
        return states

    def check_states(self, env_ids: np.ndarray, states: np.ndarray) -> None:
        """Raise with nothing changed if one of `states` is incompatible with its env."""
        unchecked_states = {}
        for state, indices in _group_by_state(states):
            if not isinstance(state, EnvState):
                raise TypeError(f"set_state takes states from get_state(), not {state!r:.80}.")
            saved_signature = state.signature
            for env_id in self._get_first_env_per_group(env_ids[indices]):
                expected_signature = self.signatures[env_id]
                if state.format_version == 1:
                    saved_signature = self.migrate_signature(state.signature, env_id)
                check_signature(saved_signature, expected_signature, "A state")
                # Another vector env may have used another model file, which only the simulator can detect. The last
                # signature that passed is cached, because a planner loads many states from the same source.
                if state.signature is not expected_signature and state.signature is not self._last_checked_signature:
                    unchecked_states[env_id] = state
            if state.task in self._function_tasks:
                self._check_same_function(state.task, saved_signature, env_ids[indices])
            if state.env["ended"] and self._options.autoreset_mode is AutoresetMode.SAME_STEP:
                raise ValueError("This state's episode has ended, so it cannot be set with autoreset_mode='same_step'.")
        if unchecked_states:
            request = CheckStates.from_dict({env_id: state.env for env_id, state in unchecked_states.items()})
            self._executor.start_request(request)()
            self._last_checked_signature = unchecked_states[min(unchecked_states)].signature

    def set_states(self, env_ids: np.ndarray, states: np.ndarray) -> Tree:
        """Load the checked `states` into `env_ids`, and return their raw observations."""
        groups = _group_by_state(states)
        env_states = np.empty(len(env_ids), object)
        for state, indices in groups:
            env_states[indices] = state.env
        transition = self._executor.set_state(env_ids, env_states)
        for state, indices in groups:
            self._results.set_state(env_ids[indices], state.running, state.env["obs"], state.env["ended"])
        self._results.record_clips(transition.clips)
        return transition.obs

    @functools.cached_property
    def _format_1_signatures(self) -> np.ndarray:
        return self._create_signatures(describe_in_format_1)

    def _create_signatures(self, describe: Callable[[Any], str]) -> np.ndarray:
        signatures = np.full(len(self._ranks), None)
        for group_ranks, simulator in self._run.slice_groups(self._ranks):
            task_index = self._options.get_task_index(group_ranks.start)
            task_id = self._run.env_ids[task_index]
            signature = create_task_signature(simulator, task_id, self._executor.batch_spec, describe)
            is_simulator_sensor = TASK_ID_SENSOR_NAME in self._executor.batch_spec.sensor_names
            if self._options.requests_sensor(TASK_ID_SENSOR_NAME) and not is_simulator_sensor:  # States hold its value.
                signature["task index"] = str(task_index)
            signatures[self._get_env_slice(group_ranks)] = signature
        return signatures

    def _get_env_slice(self, group_ranks: range) -> slice:
        return slice(group_ranks.start - self._ranks.start, group_ranks.stop - self._ranks.start)

    def _get_first_env_per_group(self, env_ids: np.ndarray) -> list[int]:
        """Return one of `env_ids` for each signature among them."""
        if self._group_count == 1:
            return [env_ids.item(0)]
        return [env_ids.item(indices.item(0)) for _, indices in trees.group_by_identity(self.signatures[env_ids])]

    def _check_same_function(self, task: str, saved_signature: Signature, env_ids: np.ndarray) -> None:
        """Raise if a state from one function in the `env_id` list is loaded into the envs of another.

        Two functions may differ only in captured text or objects, which their signatures omit.
        """
        other_tasks = set(self._tasks[env_ids]) - {task}
        if other_tasks and saved_signature in self.signatures[self._tasks == task].tolist():
            raise ValueError(f"A state of {task} is incompatible with the envs of {min(other_tasks)}.")


def _group_by_state(states: np.ndarray) -> list[tuple[Any, np.ndarray]]:
    """Return `trees.group_by_identity(states)`, several times faster when all entries are the same state."""
    first_state = states[0]
    # `list.count` compares identities first, and an EnvState equals only itself.
    if (
        isinstance(first_state, EnvState)
        and states[-1] is first_state
        and states.tolist().count(first_state) == len(states)
    ):
        return [(first_state, np.arange(len(states)))]
    return trees.group_by_identity(states)
