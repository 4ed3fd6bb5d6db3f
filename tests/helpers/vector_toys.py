"""One toy task as a Python env and as a NumPy vector env, so that their results can be compared exactly."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

OBSERVATION_SPACE = spaces.Box(0, 1e9, (3,), np.float64)
ACTION_SPACE = spaces.Discrete(5)
TERMINAL_ACTION = 4
STEP_LIMIT = 6


class StopEnv(gymnasium.Env):
    """Observes [step count + the option "offset", last action, seed]. The reward is the action, and 4 terminates."""

    observation_space = OBSERVATION_SPACE
    action_space = ACTION_SPACE

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.tag = seed
        self.step_count = 0
        self.offset = (options or {}).get("offset", 0)
        return np.array([self.offset, 0, self.tag], float), {"began": True}

    def step(self, action):
        self.step_count += 1
        obs = np.array([self.step_count + self.offset, action, self.tag], float)
        return obs, float(action), action == TERMINAL_ACTION, self.step_count >= STEP_LIMIT, {"n": self.step_count}


class StopVectorEnv(VectorEnv):
    """`StopEnv` in any autoreset mode. It returns the same arrays at every step, as some native envs do."""

    single_observation_space = OBSERVATION_SPACE
    single_action_space = ACTION_SPACE
    max_episode_steps = STEP_LIMIT

    def __init__(self, num_envs, mode="next_step", honors_mask=True, render_mode=None):
        self.num_envs = num_envs
        self.mode = mode
        self.honors_mask = honors_mask
        self.render_mode = render_mode
        self.metadata = {"autoreset_mode": AutoresetMode[mode.upper()], "render_fps": 10}
        self.observation_space = batch_space(OBSERVATION_SPACE, num_envs)
        self.action_space = batch_space(ACTION_SPACE, num_envs)
        self.obs = np.zeros((num_envs, 3))
        self.reward = np.zeros(num_envs, np.float32)
        self.step_counts = np.zeros(num_envs, np.int64)
        self.ended = np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        options = options or {}
        mask = np.ones(self.num_envs, bool)
        if self.honors_mask:
            mask = options.get("reset_mask", mask)
        if seed is not None:
            self.obs[:, 2] = seed + np.arange(self.num_envs)
        return self.obs, self.reset_rows(mask.copy(), options.get("offset", 0))

    def reset_rows(self, mask, offset=0):
        self.obs[mask, :2] = (offset, 0)
        self.step_counts[mask] = 0
        self.ended[mask] = False
        return {"began": mask, "_began": mask}

    def step(self, actions):
        assert self.mode != "disabled" or not self.ended.any()
        stepped = ~self.ended if self.mode == "next_step" else np.ones(self.num_envs, bool)
        self.step_counts += 1
        self.obs[:, 0] += 1
        self.obs[:, 1] = actions
        self.reward[:] = actions * stepped
        terminated = (actions == TERMINAL_ACTION) & stepped
        truncated = (self.step_counts >= STEP_LIMIT) & stepped
        info = {"n": self.step_counts, "_n": stepped} | self.reset_rows(~stepped)
        self.ended = terminated | truncated
        if self.mode == "same_step" and self.ended.any():
            ended = self.ended.copy()
            final_obs = np.fromiter(self.obs.copy(), object)
            final_obs[~ended] = None
            final_info = {"n": self.step_counts.copy(), "_n": ended}
            info = {"n": self.step_counts, "_n": ~ended} | self.reset_rows(ended)
            info |= {"final_obs": final_obs, "_final_obs": ended, "final_info": final_info, "_final_info": ended}
        return self.obs, self.reward, terminated, truncated, info

    def render(self):
        return tuple(np.full((16, 16, 3), 40 * step_count, np.uint8) for step_count in self.step_counts)
