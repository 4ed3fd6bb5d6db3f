"""The functions that graphs capture. Each runs on all envs, reads only tensors that stay in place, and never waits."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from envfactory.simulators.warp import checks
from envfactory.simulators.warp.runners import Runner, select_rows
from envfactory.tasks.warp.physics import State
from envfactory.utils import trees
from envfactory.utils.trees import Tree


@dataclass
class StartOutputs:
    """The results of a reset, for all envs. The next call of the same function overwrites them."""

    obs: Tree
    info: dict[str, Any]
    checksums: Any
    """One number per env, which is finite if the env's state and results are."""


@dataclass
class StepOutputs(StartOutputs):
    reward: Any
    terminated: Any
    truncated: Any
    previous_state: State


class Programs:
    """Resets and steps the envs of `runner`.

    Args:
        runner: The task and its physics.
        action_space: The space of one env's action.
        repeat_count: The number of task steps per call of `step_envs`.

    Attributes:
        mask: An input: the envs that a masked function may change.
        actions: An input: the action of each env.
        step_limits: An input: the step count at which each env's episode is truncated.
        start_state: The state in which each env's next episode starts, from `compute_starts`.
        start_outputs: The results of those starts. None until `compute_starts` has allocated both.
    """

    def __init__(self, runner: Runner, action_space: Space, repeat_count: int) -> None:
        self.runner = runner
        self._repeat_count = repeat_count
        self.mask = torch.zeros_like(runner.step_counts, dtype=torch.bool)
        self.actions = trees.map_leaves(self._allocate_actions, trees.space_to_tree(action_space))
        self.step_limits = torch.full_like(runner.step_counts, torch.inf, dtype=torch.float64)
        self.start_state: State = {}
        self.start_outputs: Any = None

    def _allocate_actions(self, space: Space) -> torch.Tensor:
        space = copy.deepcopy(space)
        space.seed(0)
        action = torch.as_tensor(np.array(space.sample()))  # A trial run needs a valid one.
        action = action.to(self.mask.device, torch.float32 if action.is_floating_point() else None)
        return action.expand(len(self.mask), *action.shape).clone()

    def compute_starts(self) -> StartOutputs:
        """Reset all envs into `start_state` and `start_outputs`, and leave their own state unchanged."""
        current_state = self.runner.copy_state()
        outputs = self._observe_start(self.runner.reset())
        start = (self.runner.get_state_tensors(), vars(outputs))
        if self.start_outputs is None:
            self.start_state, fields = trees.copy_leaves(start)
            self.start_outputs = StartOutputs(**fields)
        trees.map_leaves(torch.Tensor.copy_, (self.start_state, vars(self.start_outputs)), start)
        self.runner.load_state(current_state)
        return self.start_outputs

    def load_starts(self) -> None:
        self.runner.load_state(self.start_state, self.mask)

    def refresh_starts(self) -> StartOutputs:
        with self.runner.restrict_changes(self.mask):
            return self._observe_start(self.runner.refresh_start())

    def _observe_start(self, info: dict[str, Any]) -> StartOutputs:
        obs, info = _to_plain_tensors((self.runner.compute_observation(), info))
        return StartOutputs(obs, info, checks.compute_checksums(self.runner.physics.state, (obs, info)))

    def step_envs(self, is_masked: bool = False) -> StepOutputs:
        """Apply `actions` `repeat_count` times, or in each env until its episode ends."""
        previous_state = self.runner.copy_state()
        is_running = self.mask if is_masked else None
        results = self._step_once(is_running)
        for _ in range(self._repeat_count - 1):
            total_reward, terminated, truncated, _ = results
            has_not_ended = ~(terminated | truncated)
            is_running = has_not_ended if is_running is None else is_running & has_not_ended
            reward, *other_results = self._step_once(is_running)
            new_results = (total_reward + reward, *other_results)
            results = trees.map_leaves(functools.partial(select_rows, is_running), new_results, results)
        reward, terminated, truncated, info = results
        obs = _to_plain_tensors(self.runner.compute_observation())
        checksums = checks.compute_checksums(self.runner.physics.state, (self.actions, reward, obs, info))
        return StepOutputs(obs, info, checksums, reward, terminated, truncated, previous_state)

    def _step_once(self, mask: torch.Tensor | None) -> Any:
        with self.runner.restrict_changes(mask):
            reward, terminated, info = _to_plain_tensors(self.runner.step(self.actions))
            return reward.float(), terminated, self.runner.step_counts >= self.step_limits, info

    def name_checked_tensors(self, outputs: StartOutputs) -> dict[str, Tree]:
        """Return the tensors that `outputs.checksums` covers, each cause before its effects."""
        state = {f"data.{name}": self.runner.physics.state[name] for name in checks.CHECKED_FIELDS}
        results = {"the observation": outputs.obs, "the info": outputs.info}
        if isinstance(outputs, StepOutputs):
            return {checks.ACTION_NAME: self.actions, **state, "the reward": outputs.reward, **results}
        return state | results


def _to_plain_tensors(tree: Tree) -> Tree:
    return trees.map_leaves(lambda leaf: leaf.as_subclass(torch.Tensor), tree)
