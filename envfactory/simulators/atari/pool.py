"""An envpool pool of Atari games, with lives and exact episode scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.core.batch import Start, Step
from envfactory.simulators.atari import rules
from envfactory.simulators.atari.score_reader import ScoreReader
from envfactory.simulators.envpool.pool import PoolBatch
from envfactory.simulators.envpool.private import State
from envfactory.utils.trees import Tree


class AtariPool(PoolBatch):
    """Reports lost lives, and adds the reward of the no-op frames, which envpool discards, to the score."""

    def __init__(self, task: str, config: dict[str, Any], seeds: Sequence[int], *args: Any) -> None:
        # envpool crashes with noop_max=0. With 1 it runs no no-op before FIRE, and one no-op if FIRE is not pressed.
        if config.get("noop_max") == 0:
            config = config | {"noop_max": 1}
        super().__init__(task, config, seeds, *args)
        self._add_state_sensor("ram", "info:ram", rules.RAM_SPACE)
        self._score_reader = ScoreReader(self._settings["task"], self._settings["mode"])
        self._lives = np.zeros(len(seeds), np.int32)
        self._ram = np.zeros((len(seeds), 128), np.uint8)
        self._pending_reset_rewards = np.zeros(len(seeds))
        """The reward of a new episode's no-op and FIRE frames, which is logged with its first step."""
        self._episode_start_steps = np.zeros(len(seeds), np.int32)
        """The pool's step count at the start of each env's episode."""

    def reset(self, rows: np.ndarray, seeds: Sequence[Any] | None, options: dict[str, Any] | None) -> Start:
        start = super().reset(rows, seeds, options)
        self._pending_reset_rewards[rows] = [self._score_reader.compute_score(ram) for ram in self._ram[rows]]
        self._episode_start_steps[rows] = 0
        return start

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        state = self._step_pool(rows, actions)
        reward, done, elapsed = self._get_outcome(state)
        obs, info = self._parse_state(rows, state)
        score = info["reward"] + self._pending_reset_rewards[rows]
        self._pending_reset_rewards[rows] = 0
        truncated = elapsed - self._episode_start_steps[rows] >= self._last_step
        return Step(obs, reward, done, truncated, info, score, life_lost=done & (info["terminated"] == 0))

    def advance_or_reset(self, actions: Tree, ended: np.ndarray) -> None:
        return None  # The cost of a separate reset call is negligible compared with emulation.

    def resume(self, rows: np.ndarray) -> Start:
        previous_lives = self._lives[rows]
        previous_rams = self._ram[rows]
        compute_score = self._score_reader.compute_score
        # After a lost life, the pool ignores the action and runs its no-op frames.
        obs, info = self._parse_state(rows, self._step_pool(rows, np.zeros(len(rows))))
        new_episode = np.zeros(len(rows), bool)
        score = np.zeros(len(rows))
        for index, (row, previous_ram, ram) in enumerate(zip(rows, previous_rams, info["ram"], strict=True)):
            # More lives mean that a new episode has started, unless a higher score has earned a bonus life.
            if info["lives"][index] > previous_lives[index] and compute_score(ram) <= compute_score(previous_ram):
                new_episode[index] = True
                self._pending_reset_rewards[row] = compute_score(ram)
                self._episode_start_steps[row] = info["elapsed_step"][index]
                score[index] = self._score_reader.replay_final_frames(previous_ram, self._settings["noop_max"])
            else:
                score[index] = compute_score(previous_ram, ram)
        return Start(obs, info, new_episode, score)

    def _parse_state(self, rows: np.ndarray, state: State) -> tuple[Tree, dict[str, Any]]:
        obs, info = super()._parse_state(rows, state)
        self._lives[rows] = info["lives"]
        self._ram[rows] = info["ram"]
        return obs, info


class SingleFrameAtariPool(AtariPool):
    """Converts envpool's channels-first observation, with `stack_num=1`, to a channels-last image."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.observation_space = rules.make_frame_space(self._settings)

    def _parse_state(self, rows: np.ndarray, state: State) -> tuple[Tree, dict[str, Any]]:
        obs, info = super()._parse_state(rows, state)
        images = obs[:, 0] if obs.shape[1] == 1 else obs.transpose(0, 2, 3, 1)
        return images, info
