"""The wrapper for `action_delay`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envfactory.config.options import check_memory
from envfactory.core.errors import OptionError
from envfactory.utils import trees
from envfactory.utils.tensors import is_tensor
from envfactory.utils.trees import Tree
from envfactory.wrappers.base import Wrapper

_QUEUE_KEY = "delayed_actions"


class ActionDelay(Wrapper):
    """Applies each action `delay` agent steps late. An episode, or a life, starts with the valid action nearest 0.

    Each env has a ring buffer of `delay` consecutive rows. Floats are stored as float64 and returned in the dtype of
    the current actions, so that the simulator gets the same bits as it would without a delay.

    Args:
        observation_space: The space of one observation, which is unchanged.
        action_spaces: The action space of all envs, or of each env if their bounds differ.
        env_count: The number of envs.
        delay: The number of agent steps.
    """

    def __init__(self, observation_space: Space, action_spaces: Sequence[Space], env_count: int, delay: int) -> None:
        super().__init__(observation_space)
        action_space = action_spaces[0]
        if not trees.has_fixed_size(action_space):
            raise OptionError(f"action_delay needs actions of a fixed size, which have a zero, not {action_space}.")

        def make_initial_actions(*leaf_spaces: Space) -> np.ndarray:
            zero_actions = np.array(list(map(_make_zero_action, leaf_spaces)))
            return zero_actions.repeat(env_count // len(leaf_spaces), 0)

        self._initial_actions = trees.map_leaves(make_initial_actions, *map(trees.space_to_tree, action_spaces))
        """A queue of one action for each env."""
        action_bytes = sum(leaf.nbytes for leaf in trees.iterate_leaves(self._initial_actions))
        check_memory(action_bytes * delay, "The queues of action_delay")
        self._queues = trees.map_leaves(lambda leaf: leaf[:, 0].repeat(delay, 0), self._initial_actions)
        self._delay = delay
        self._offsets = np.arange(delay)
        self._cursors = np.zeros(env_count, np.intp)
        """The offset of each env's oldest action in its ring buffer."""

    def before_step(self, rows: np.ndarray, actions: Tree) -> Tree:
        cursors = self._cursors[rows]
        indices = rows * self._delay + cursors
        self._cursors[rows] = (cursors + 1) % self._delay

        def exchange_actions(queues: Any, new_actions: Any) -> Any:
            oldest_actions = trees.copy_rows(queues, indices)
            trees.put_rows(queues, indices, new_actions)
            if is_tensor(oldest_actions):
                return oldest_actions.to(new_actions.dtype)
            return oldest_actions.astype(new_actions.dtype, copy=False)

        return trees.map_leaves(exchange_actions, self._queues, actions)

    def on_reset(self, rows: np.ndarray, obs: Tree, new_episode: np.ndarray) -> Tree:
        self._fill_queues(rows, trees.take_rows(self._initial_actions, rows))
        return obs

    def move_to_device(self, device: str) -> None:
        self._queues = trees.upload_tree(self._queues, device)

    def get_state(self, row: int) -> dict[str, Any]:
        indices = row * self._delay + (self._cursors[row] + self._offsets) % self._delay
        return {_QUEUE_KEY: trees.copy_rows(self._queues, indices)}

    def set_state(self, rows: np.ndarray, state: dict[str, Any]) -> None:
        self._fill_queues(rows, state[_QUEUE_KEY])

    def _fill_queues(self, rows: np.ndarray, queue: Tree) -> None:
        """Replace the queue of each of `rows`. `queue` has `delay` actions with the oldest first, or one per row."""
        trees.put_rows(self._queues, rows[:, None] * self._delay + self._offsets, queue)
        self._cursors[rows] = 0


def _make_zero_action(space: Any) -> np.ndarray:
    """Return the action in `space` that is nearest to zero, as a batch of one."""
    zeros = np.zeros((1, *space.shape), np.float64 if space.dtype.kind == "f" else space.dtype)
    if isinstance(space, spaces.Box):
        return zeros.clip(space.low, space.high)
    if isinstance(space, spaces.MultiBinary):
        return zeros
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return zeros.clip(space.start, space.start + sizes - 1).astype(space.dtype)
