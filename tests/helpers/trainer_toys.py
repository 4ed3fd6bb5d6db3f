"""Envs and assertions shared by the adapter tests. This module imports no trainer, so workers start quickly."""

import numpy as np
from gymnasium import spaces
from toys import Counter

SENSOR_SPACE = spaces.Dict(
    state=spaces.Box(-3, 5, (2,)),
    speed=spaces.Box(0, 100, (1,), np.float64),
    rgb=spaces.Box(0, 255, (8, 8, 3), np.uint8),
)


class VariableLengthEnv(Counter):
    """Episodes of 2 to 6 steps. With a time limit of 4, some terminate, some are truncated, and some are both."""

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed, options=options)
        self.length = get_episode_length(self.tag)
        return obs, info


def get_episode_length(tag):
    return 2 + np.asarray(tag).astype(int) % 5


def assert_valid_transitions(obs, actions, rewards, next_obs, terminated, truncated, time_limit=4):
    """Assert that one VariableLengthEnv's transitions are consecutive, correct and within episode boundaries."""
    obs, actions, rewards, next_obs, terminated, truncated = (
        np.asarray(column) for column in (obs, actions, rewards, next_obs, terminated, truncated)
    )
    np.testing.assert_array_equal(next_obs, np.stack([obs[:, 0] + 1, actions.ravel(), obs[:, 2]], 1))
    assert (rewards == 1).all()
    np.testing.assert_array_equal(terminated.ravel(), next_obs[:, 0] == get_episode_length(obs[:, 2]))
    np.testing.assert_array_equal(truncated.ravel(), next_obs[:, 0] == time_limit)
    done = (terminated | truncated).ravel()[:-1]
    np.testing.assert_array_equal(obs[1:][~done], next_obs[:-1][~done])
    assert done.any()
    assert (obs[1:][done, 0] == 0).all()


def generate_episode_tags(seed, episode_count):
    """Return the tags of an env's first episodes. An extra reset would skip one."""
    return np.random.default_rng(seed).integers(10**9, size=episode_count).tolist()
