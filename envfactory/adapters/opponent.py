"""A single-agent vector env in which a policy plays the other seats of a multi-agent env."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envfactory.adapters.info_rows import END_KEYS, omit_entries, put_info_rows, set_entry, set_final_obs
from envfactory.adapters.seating import SimultaneousSeating, TurnBasedSeating
from envfactory.adapters.vector_infos import make_final_obs_reader
from envfactory.config.validation import check_int
from envfactory.core.agents import AGENT_MASK_KEY, AGENT_RETURNS_KEY, AGENT_TERMINATED_KEY
from envfactory.core.errors import OptionError
from envfactory.utils import infos, trees
from envfactory.utils.actions import make_action_checker
from envfactory.utils.trees import Tree
from envfactory.vector.arguments import EnvIds, check_reset_arguments
from envfactory.vector.first_steps import IS_FIRST_KEY
from envfactory.vector.lifecycle import ResetNeeded
from envfactory.vector.results import ResetResult, StepResult
from envfactory.vector.single_agent_view import SingleAgentView

SEAT_KEY = "seat"
MAX_UNPLAYED_GAMES = 1000
"""The limit on one env's consecutive games that end before the learner's first move."""

Policy = Callable[[Any], Any]


@dataclass
class _Call:
    """The result of one `step` or `reset`, which several steps of the multi-agent env fill in."""

    env_ids: np.ndarray
    rewards: np.ndarray = field(init=False)
    terminated: np.ndarray = field(init=False)
    truncated: np.ndarray = field(init=False)
    unplayed_counts: np.ndarray = field(init=False)
    info: dict[str, Any] = field(default_factory=dict)
    final_info: dict[str, Any] = field(default_factory=dict)
    final_obs: Tree = None

    def __post_init__(self) -> None:
        self.rewards = np.zeros(len(self.env_ids))
        self.terminated = np.zeros(len(self.env_ids), bool)
        self.truncated = np.zeros(len(self.env_ids), bool)
        self.unplayed_counts = np.zeros(len(self.env_ids), int)


class OpponentEnv(SingleAgentView):
    """The env that `add_opponent` returns. A step applies the learner's action, and plays on until it acts again.

    In this class, `rows` are indices into a `_Call`, and `ids` are the env IDs of those rows.
    """

    adapter_name = "add_opponent"

    def __init__(self, envs: Any, policy: Policy, seat: int | str | None) -> None:
        layout = envs.agent_layout
        self._seating = TurnBasedSeating(envs) if layout.is_turn_based else SimultaneousSeating(envs)
        super().__init__(envs, 1, self._seating.observation_space, self._seating.action_space)
        self.set_opponent(policy)
        self._check_opponent_actions = make_action_checker(self.single_action_space, "the opponent's actions")
        self._read_final_obs = make_final_obs_reader(envs.single_observation_space)
        self._mode = envs.metadata["autoreset_mode"]
        self._agent_count = len(layout.names)
        opponent_names = [f"opponent_{offset}" for offset in range(1, self._agent_count)]
        self.scored_agents = ("learner", *(opponent_names if len(opponent_names) > 1 else ["opponent"]))
        self._seat_increment = int(seat is None)
        self._first_seats = np.array(envs.ranks) % self._agent_count
        if seat is not None:
            self._first_seats[:] = _find_seat(seat, layout.names)
        self._is_ready = False

        self._seats = self._first_seats.copy()
        self._lengths = np.zeros(self.num_envs, np.int64)
        """The learner's moves in each env's current game."""
        self._rewards = np.zeros(self.num_envs)
        """The learner's rewards that no step has returned yet."""
        self._has_ended = np.zeros(self.num_envs, bool)
        """Without same-step autoreset, the envs that wait for a reset."""
        self._learner_obs = trees.allocate_tree(self.single_observation_space, self.num_envs)
        """The latest observation of the learner's seat."""

    def set_opponent(self, policy: Policy) -> None:
        """Let `policy` make all further moves of the other seats, also in the games in progress.

        Args:
            policy: As for `add_opponent`.

        Raises:
            TypeError: `policy` is not callable.
        """
        if not callable(policy):
            raise TypeError(f"policy must be a function from observations to actions, not {policy!r}.")
        self._policy = policy

    def reset(self, *, seed: Any = None, options: Any = None) -> ResetResult:  # type: ignore[override]
        """Start new games, and play until the learner's first move. A seed also resets the order of the seats."""
        arguments = check_reset_arguments(seed, options, range(self.num_envs))
        ids = arguments.env_ids
        if len(ids) < self.num_envs:
            self._require_ready()
        obs, info = self.multi_agent_env.reset(seed=seed, options=options)
        self._seed_action_spaces(seed)
        self._begin_games(ids, self._lengths[ids] > 0)
        self._has_ended[ids] = False
        if arguments.seeds:
            seeded_ids = ids[[env_seed is not None for env_seed in arguments.seeds]]
            self._seats[seeded_ids] = self._first_seats[seeded_ids]
        return self._finish_reset(obs, info)

    def step(self, actions: Any, env_ids: EnvIds = None) -> StepResult:
        """Make the learner's move in every env, or in those of `env_ids`, followed by the opponent's moves."""
        self._require_ready()
        ids = self._check_rows(env_ids)
        actions = self._check_actions(actions, len(ids))
        actions = self._seating.combine_actions(ids, self._seats[ids], actions, self._call_opponent)
        result = self.multi_agent_env.step(actions, None if env_ids is None else ids)

        self._is_ready = False  # This remains if the opponent raises, since some games then wait for its move.
        self._lengths[ids] += ~self._has_ended[ids]
        self._has_ended[ids] = False
        call = _Call(ids)
        rows = np.arange(len(ids))
        self._play_opponent(call, rows, *self._record_step(call, rows, result))
        self._is_ready = True

        self._keep_action_masks(ids, call.info)
        is_playing = self._lengths[ids] > 0  # A reward from before the learner's first move waits for that move.
        call.rewards[is_playing] = self._rewards[ids[is_playing]]
        self._rewards[ids[is_playing]] = 0
        if call.final_obs is not None:
            is_ended = call.terminated | call.truncated
            set_final_obs(call.info, is_ended, trees.take_rows(call.final_obs, is_ended))
            set_entry(call.info, "final_info", call.final_info, is_ended)
        return trees.take_rows(self._learner_obs, ids), call.rewards, call.terminated, call.truncated, call.info

    def convert_sample_info(self, info: dict[str, Any]) -> dict[str, Any]:
        return self._convert_info(np.arange(len(info[AGENT_MASK_KEY])), info)

    def _finish_reset(self, obs: Tree, info: dict[str, Any]) -> ResetResult:
        call = _Call(np.arange(self.num_envs))
        self._is_ready = False
        self._play_opponent(call, call.env_ids, obs, info)
        self._is_ready = True
        self._keep_action_masks(call.env_ids, call.info)
        return trees.copy_leaves(self._learner_obs), call.info

    def _play_opponent(self, call: _Call, rows: np.ndarray, obs: Tree, info: dict[str, Any]) -> None:
        """Step the games of `rows`, whose latest results are `obs` and `info`, until each waits for the learner."""
        while True:
            ids = call.env_ids[rows]
            seats = self._seats[ids]
            self._seating.record_observations(ids, obs, info)
            is_turn = info[AGENT_MASK_KEY][np.arange(len(ids)), seats]
            self._keep_learner_obs(ids, obs, is_turn)
            is_waiting = is_turn | self._has_ended[ids]
            if trees.any_true(is_waiting):
                self._put_current_info(call, rows, info, is_waiting)
            if is_waiting.all():
                return
            rows = rows[~is_waiting]
            ids = ids[~is_waiting]
            result = self._step_opponent(ids)
            obs, info = self._record_step(call, rows, result)

    def _step_opponent(self, ids: np.ndarray) -> StepResult:
        actions = self._seating.choose_opponent_actions(ids, self._call_opponent)
        is_full_batch = ids.tobytes() == np.arange(self.num_envs).tobytes()
        try:
            return self.multi_agent_env.step(actions, None if is_full_batch else ids)
        except ValueError as error:
            error.add_note("The opponent's policy chose this action. It gets the mask from the sensor 'action_mask'.")
            raise

    def _call_opponent(self, obs: Tree, row_count: int) -> Tree:
        return self._check_opponent_actions(self._policy(obs), row_count)

    def _record_step(self, call: _Call, rows: np.ndarray, result: StepResult) -> tuple[Tree, dict[str, Any]]:
        """Add a step of the multi-agent env to `call`, and return the observations and infos to continue from."""
        obs, rewards, terminated, truncated, info = result
        ids = call.env_ids[rows]
        seats = self._seats[ids]
        self._rewards[ids] += rewards[np.arange(len(ids)), seats]
        is_ended = terminated | truncated
        last_info = info.get("final_info", info)
        is_last_view = self._seating.find_last_views(ids, seats, info, last_info, is_ended)
        if trees.any_true(is_last_view):
            self._keep_learner_obs(ids, self._read_final_obs(obs, info), is_last_view)
        if not trees.any_true(is_ended):
            return obs, info

        is_played = is_ended & (self._lengths[ids] > 0)
        is_unplayed = is_ended & ~is_played
        if trees.any_true(is_played):
            self._finish_games(call, rows, is_played, terminated, truncated, info)
        if trees.any_true(is_unplayed):
            self._skip_games(call, rows, is_unplayed, info)
        self._begin_games(ids[is_ended], True)
        if self._mode is AutoresetMode.SAME_STEP:
            return obs, info
        self._has_ended[ids[is_played]] = True
        if not trees.any_true(is_unplayed):
            return obs, info
        reset_mask = np.isin(np.arange(self.num_envs), ids[is_unplayed])
        first_obs, first_info = self.multi_agent_env.reset(options={"reset_mask": reset_mask})
        trees.put_rows(obs, is_unplayed, trees.take_rows(first_obs, ids[is_unplayed]))
        put_info_rows(info, len(ids), is_unplayed.nonzero()[0], trees.take_rows(first_info, ids[is_unplayed]))
        return obs, info

    def _finish_games(
        self,
        call: _Call,
        rows: np.ndarray,
        selected: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        info: dict[str, Any],
    ) -> None:
        """End the learner's episodes in the `selected` rows of a step."""
        rows = rows[selected]
        ids = call.env_ids[rows]
        row_count = len(call.env_ids)
        last_info = trees.take_rows(info.get("final_info", info), selected)
        has_terminated = last_info[AGENT_TERMINATED_KEY][np.arange(len(ids)), self._seats[ids]]
        call.rewards[rows] = self._rewards[ids]
        call.terminated[rows] = terminated[selected] | has_terminated
        call.truncated[rows] = truncated[selected] & (terminated[selected] | ~has_terminated)

        end_entries = {key: info[key][selected] for key in ("restarted", "_restarted") if key in info}
        episode_entries = {}
        if "episode" in info:
            episodes = self._convert_episodes(ids, trees.take_rows(info["episode"], selected))
            episode_entries = {"episode": episodes, "_episode": info["_episode"][selected]}
        put_info_rows(call.info, row_count, rows, end_entries | episode_entries)
        if self._mode is not AutoresetMode.SAME_STEP:
            put_info_rows(call.info, row_count, rows, self._convert_info(ids, last_info))
            return
        put_info_rows(call.final_info, row_count, rows, self._convert_info(ids, last_info) | episode_entries)
        if call.final_obs is None:
            call.final_obs = trees.take_rows(self._learner_obs, call.env_ids)
        trees.put_rows(call.final_obs, rows, trees.take_rows(self._learner_obs, ids))

    def _skip_games(self, call: _Call, rows: np.ndarray, selected: np.ndarray, info: dict[str, Any]) -> None:
        """Count the games that ended before the learner's first move, and report them to `evaluate`."""
        rows = rows[selected]
        ids = call.env_ids[rows]
        call.unplayed_counts[rows] += 1
        if call.unplayed_counts.max() >= MAX_UNPLAYED_GAMES:
            raise OptionError(
                f"In env {call.env_ids[call.unplayed_counts.argmax()]}, {MAX_UNPLAYED_GAMES} games in a row ended "
                "before the learner's first move. Choose another seat, or raise max_episode_steps."
            )
        if self._unplayed_episodes is not None and "episode" in info:
            episodes = self._convert_episodes(ids, trees.take_rows(info["episode"], selected))
            for index in info["_episode"][selected].nonzero()[0]:
                self._unplayed_episodes.append((ids.item(index), infos.get_env_info(episodes, index)))

    def _begin_games(self, ids: np.ndarray, changes_seat: np.ndarray | bool) -> None:
        self._seats[ids] = (self._seats[ids] + self._seat_increment * changes_seat) % self._agent_count
        self._lengths[ids] = 0
        self._rewards[ids] = 0

    def _keep_learner_obs(self, ids: np.ndarray, obs: Tree, selected: np.ndarray) -> None:
        indices = selected.nonzero()[0]
        if len(indices):
            ids = ids[indices]
            trees.put_rows(self._learner_obs, ids, self._seating.select_observations(obs, indices, self._seats[ids]))

    def _put_current_info(self, call: _Call, rows: np.ndarray, info: dict[str, Any], selected: np.ndarray) -> None:
        """Copy the `selected` rows of `info` to `call`, except where it has the last info of a game already."""
        selected = selected & ~(self._has_ended[call.env_ids[rows]] & (call.terminated | call.truncated)[rows])
        rows = rows[selected]
        ids = call.env_ids[rows]
        entries = self._convert_info(ids, trees.take_rows(omit_entries(info, END_KEYS), selected))
        put_info_rows(call.info, len(call.env_ids), rows, entries)

    def _convert_info(self, ids: np.ndarray, info: dict[str, Any]) -> dict[str, Any]:
        """Return the learner's entries, from an info with a row for each of `ids`."""
        seats = self._seats[ids]
        result = self._seating.select_info(omit_entries(info, END_KEYS), seats)
        is_present = np.ones(len(ids), bool)
        set_entry(result, SEAT_KEY, seats, is_present)
        if self._mode is AutoresetMode.NEXT_STEP:
            set_entry(result, IS_FIRST_KEY, (self._lengths[ids] == 0) & ~self._has_ended[ids], is_present)
        return result

    def _convert_episodes(self, ids: np.ndarray, episodes: dict[str, Any]) -> dict[str, Any]:
        """Return `info["episode"]` for the learner. Its `agent_returns` start at the learner's seat."""
        seat_order = (self._seats[ids, None] + np.arange(self._agent_count)) % self._agent_count
        agent_returns = np.take_along_axis(episodes[AGENT_RETURNS_KEY], seat_order, axis=1)
        return episodes | {"r": agent_returns[:, 0], "l": self._lengths[ids], AGENT_RETURNS_KEY: agent_returns}

    def _require_ready(self) -> None:
        if not self._is_ready:
            raise ResetNeeded("Call reset() for all envs first, and again after an error in the opponent's move.")

    def _get_state(self) -> dict[str, Any]:
        self._require_ready()
        return {
            "seats": self._seats,
            "lengths": self._lengths,
            "rewards": self._rewards,
            "has_ended": self._has_ended,
            "obs": self._learner_obs,
        }

    def _resume(self, state: dict[str, Any], obs: Any, info: dict[str, Any], is_restarted: np.ndarray) -> ResetResult:
        self._seats = state["seats"] if self._seat_increment else self._first_seats.copy()
        self._lengths = state["lengths"]
        self._rewards = state["rewards"]
        self._has_ended = state["has_ended"] & ~is_restarted
        self._learner_obs = trees.copy_leaves(state["obs"])
        self._begin_games(is_restarted.nonzero()[0], False)
        learner_obs, learner_info = self._finish_reset(obs, info)
        # The normalizer has changed with the opponent's moves in other envs since it processed these observations.
        for target in (learner_obs, self._learner_obs):
            trees.put_rows(target, ~is_restarted, trees.take_rows(state["obs"], ~is_restarted))
        if "restarted" in info:
            set_entry(learner_info, "restarted", is_restarted, info["_restarted"])
        return learner_obs, learner_info


def _find_seat(seat: int | str, names: tuple[str, ...]) -> int:
    if not isinstance(seat, str):
        return check_int("seat", seat, 0, len(names) - 1)
    if seat not in names:
        raise OptionError(f"seat must be None, an index or one of the agents {list(names)}, not {seat!r}.")
    return names.index(seat)
