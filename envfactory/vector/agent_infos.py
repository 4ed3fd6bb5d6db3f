"""The info entries that say which agents of a multi-agent env act next, and which actions are legal."""

from typing import Any

import numpy as np
from gymnasium import Space

from envfactory.config.options import Options
from envfactory.core.agents import (
    ACTION_MASK_KEY,
    AGENT_MASK_KEY,
    AGENT_TERMINATED_KEY,
    CURRENT_PLAYER_KEY,
    AgentLayout,
)
from envfactory.core.transition import ALL_ROWS, Transition
from envfactory.pipeline.agent_options import reject_action_changes
from envfactory.utils import trees
from envfactory.utils.trees import Tree


class AgentInfos:
    """Keeps each env's latest entries in the main process, to complete infos and to reject illegal actions.

    Args:
        layout: The agents.
        action_space: The action space of one env.
        env_count: The number of envs.
        options: The options of the run.

    Attributes:
        latest: The latest value of each entry, with a row per env.
    """

    def __init__(self, layout: AgentLayout, action_space: Space, env_count: int, options: Options) -> None:
        self._layout = layout
        self._action_spaces = trees.space_to_tree(action_space)
        self._group_indices = layout.get_group_indices()
        self._options = options
        self._env_ids = np.arange(env_count)
        shape = (env_count, len(layout.names))
        self.latest: dict[str, Tree] = {
            AGENT_MASK_KEY: np.zeros(shape, bool),
            AGENT_TERMINATED_KEY: np.zeros(shape, bool),
        }
        if layout.is_turn_based:
            self.latest[CURRENT_PLAYER_KEY] = np.zeros(env_count, np.int64)

    def process_step(self, env_ids: np.ndarray | None, transition: Transition, info: dict[str, Any]) -> None:
        """Complete the info of a step, and keep its entries. In same-step mode, call `process_final_info` first."""
        index = ALL_ROWS if env_ids is None else env_ids
        self._fill_missing_rows(index, info)
        if transition.final_obs is None and len(transition.ended):
            self._mark_episode_ends(transition, info)
        trees.put_rows(self.latest, index, info)

    def process_final_info(self, env_ids: np.ndarray | None, transition: Transition, info: dict[str, Any]) -> None:
        """Complete `info["final_info"]`."""
        self._fill_missing_rows(ALL_ROWS if env_ids is None else env_ids, info, transition.ended)
        self._mark_episode_ends(transition, info)

    def process_reset(self, info: dict[str, Any]) -> None:
        """Add the envs that were not reset to the info of a reset, and keep its entries."""
        if ACTION_MASK_KEY in info:
            self._allocate_action_masks(info[ACTION_MASK_KEY])
        self._fill_missing_rows(ALL_ROWS, info)
        trees.put_rows(self.latest, ALL_ROWS, info)

    def get_state(self, env_id: int) -> dict[str, Tree]:
        """Return one env's entries, as a batch of one."""
        return trees.copy_rows(self.latest, slice(env_id, env_id + 1))

    def set_state(self, env_ids: np.ndarray, state: dict[str, Tree]) -> None:
        """Load one result of `get_state` into `env_ids`."""
        if ACTION_MASK_KEY in state:
            self._allocate_action_masks(state[ACTION_MASK_KEY])
        trees.put_rows(self.latest, env_ids, state)

    def copy_entries(self) -> dict[str, Any]:
        """Return the entries of all envs, as a vector info."""
        info: dict[str, Any] = {}
        self._fill_missing_rows(ALL_ROWS, info)
        return info

    def check_legal_actions(self, env_ids: np.ndarray | None, actions: Tree) -> None:
        """Raise ValueError if an agent that acts has an illegal action. `actions` must be in the action space."""
        action_masks = self.latest.get(ACTION_MASK_KEY)
        if action_masks is None:
            return
        if env_ids is None:
            env_ids = self._env_ids
        if self._layout.is_turn_based:
            start = self._action_spaces.start
            if 0 in action_masks[env_ids, actions - start if start else actions].tobytes():
                players = self.latest[CURRENT_PLAYER_KEY][env_ids, None]
                self._check_group(env_ids, players, actions[:, None], start, action_masks[:, None])
            return
        for group, agent_indices in self._group_indices.items():
            parts = (actions, self._action_spaces, action_masks)
            group_actions, space, masks = [part[group] for part in parts] if self._layout.groups else parts
            self._check_group(env_ids, np.array([agent_indices]), group_actions, space.start[0], masks)

    def _check_group(
        self, env_ids: np.ndarray, agent_indices: np.ndarray, actions: np.ndarray, start: int, masks: np.ndarray
    ) -> None:
        """Check `actions` of shape (rows, agents) against `masks`, which has a row for every env."""
        is_legal = masks[env_ids[:, None], np.arange(actions.shape[1]), actions - start]
        is_illegal = ~is_legal & self.latest[AGENT_MASK_KEY][env_ids[:, None], agent_indices]
        if not trees.any_true(is_illegal):
            return
        row, column = np.argwhere(is_illegal)[0]
        name = self._layout.names[np.broadcast_to(agent_indices, actions.shape)[row, column]]
        legal_actions = (masks[env_ids[row], column].nonzero()[0] + start).tolist()
        raise ValueError(
            f"Action {actions[row, column]} is illegal for {name} in env {env_ids[row]}, where info['action_mask'] "
            f"allows {legal_actions}. No env has been stepped."
        )

    def _allocate_action_masks(self, masks: Tree) -> None:
        """Start to keep masks like `masks`. Only its first result shows whether an env has them."""
        if ACTION_MASK_KEY in self.latest:
            return
        reject_action_changes(self._options, "an env with action masks")
        if self._layout.groups:
            masks = {group: masks[group] for group in self._layout.groups}  # A vector info has further keys.
        env_count = len(self._env_ids)
        self.latest[ACTION_MASK_KEY] = trees.map_leaves(lambda leaf: np.ones((env_count, *leaf.shape[1:]), bool), masks)

    def _fill_missing_rows(self, index: Any, info: dict[str, Any], required_rows: Any = ALL_ROWS) -> None:
        """Copy the latest entries to the `required_rows` that have none, after a crash or a masked reset."""
        is_present = info.get(f"_{AGENT_MASK_KEY}")
        if is_present is None or 0 in is_present[required_rows].tobytes():
            _fill_entries(info, trees.copy_rows(self.latest, index), required_rows)

    def _mark_episode_ends(self, transition: Transition, info: dict[str, Any]) -> None:
        """Apply the episode ends to the agents, since a time limit or `termination_fn` may have caused them."""
        info[AGENT_MASK_KEY][transition.ended] = False
        info[AGENT_TERMINATED_KEY][transition.terminated] = True


def _fill_entries(info: dict[str, Any], entries: dict[str, Tree], required_rows: Any) -> None:
    """Copy the `required_rows` of `entries` to the vector info `info`, where it has no value."""
    row_count = len(next(trees.iterate_leaves(entries)))
    for key, values in entries.items():
        is_present = info.setdefault(f"_{key}", np.zeros(row_count, bool))
        if isinstance(values, dict):
            _fill_entries(info.setdefault(key, {}), values, required_rows)
        else:
            is_missing = np.zeros(row_count, bool)
            is_missing[required_rows] = ~is_present[required_rows]
            info.setdefault(key, np.zeros_like(values))[is_missing] = values[is_missing]
        is_present[required_rows] = True
