"""Numeric info entries in the TensorDict of `to_torchrl`."""

import numpy as np
import pytest
import torch
from support import read_log_rows
from torchrl.collectors import Collector
from torchrl.envs import ActionMask, TransformedEnv, check_env_specs
from toys import Counter
from trainer_toys import generate_episode_tags

from envfactory import vectorized
from envfactory.adapters import to_torchrl


class InfoEnv(Counter):
    """Reports entries at every step, only at a reset, and only at the end of an episode."""

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        return obs, info | {"action_mask": np.arange(5) == 0, "name": "text"}

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        info = {"action_mask": np.arange(5) == self.steps, "progress": 0.75 if terminated else 0, "reward": 7.0}
        info["costs"] = {"energy": np.float32(self.steps)}
        return obs, reward, terminated, truncated, info | ({"success": True} if terminated else {})


def test_entries_belong_to_their_observation():
    with vectorized(InfoEnv, 0, 2, backend="inline", log_info=["success"]) as envs:
        env = to_torchrl(envs)
        check_env_specs(env)
        rollout = env.rollout(4, break_when_any_done=False)[0]
    assert rollout["action_mask"].int().argmax(1).tolist() == [0, 1, 2, 0]
    assert rollout["next", "action_mask"].int().argmax(1).tolist() == [1, 2, 3, 1]
    assert rollout["began"].ravel().tolist() == [True, False, False, True]
    assert rollout["next", "progress"].ravel().tolist() == [0, 0, 0.75, 0]
    assert rollout["next", "success"].ravel().tolist() == [0, 0, 1, 0]
    assert rollout["next", "costs", "energy"].ravel().tolist() == [1, 2, 3, 1]
    assert (rollout["next", "env_reward"][0], rollout["next", "reward"][0]) == (7, 1)
    assert "name" not in rollout.keys()  # noqa: SIM118


def test_action_mask_transform_and_collector():
    with vectorized(InfoEnv, 0, 2, backend="inline") as envs:
        rollout = TransformedEnv(to_torchrl(envs), ActionMask()).rollout(6, break_when_any_done=False)
        assert rollout["action"].tolist() == [[0, 1, 2, 0, 1, 2]] * 2
        (batch,) = Collector(to_torchrl(envs), frames_per_batch=12, total_frames=12)
        assert batch["next", "progress"].squeeze(-1).tolist() == [[0, 0, 0.75] * 2] * 2


def test_finding_the_entries_changes_no_episode_or_log(tmp_path):
    with vectorized(lambda: Counter(1), 3, backend="inline", log_dir=tmp_path, vis_interval=None) as envs:
        rollout = to_torchrl(envs).rollout(3, break_when_any_done=False)
    assert rollout["observation"][0, :, 2].tolist() == generate_episode_tags(3, 3)
    assert len(read_log_rows(tmp_path)) == 3


def test_info_keys_select_entries():
    instances = []

    def make_env():
        instances.append(InfoEnv())
        return instances[-1]

    with vectorized(make_env, backend="inline") as envs:
        standard_keys = set(to_torchrl(envs, info_keys=[]).observation_spec.keys(True, True))
        assert len(instances) == 1
        keys = set(to_torchrl(envs, info_keys=["success", "costs.energy"]).observation_spec.keys(True, True))
        assert keys - standard_keys == {"success", ("costs", "energy")}
        with pytest.raises(TypeError, match="info_keys must be a list"):
            to_torchrl(envs, info_keys="success")


def test_entry_that_changes_its_shape_is_reported_once(caplog):
    class GrowingInfoEnv(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"contacts": np.ones(self.steps)}

    with vectorized(lambda: GrowingInfoEnv(9), backend="inline") as envs:
        assert to_torchrl(envs).rollout(6).shape == (1, 6)
    assert caplog.text.count("info['contacts']") == 1


@pytest.mark.parametrize(("env_id", "key"), [("Gym_Hopper-v5", "x_velocity"), ("Mujoco_Hopper", "x_velocity")])
def test_entries_equal_those_of_the_vector_env(env_id, key):
    with vectorized(env_id, 0, 8) as envs:
        rollout = to_torchrl(envs).rollout(40, break_when_any_done=False)
    with vectorized(env_id, 0, 8) as envs:
        envs.reset()
        for step in rollout.unbind(1):
            info = envs.step(step["action"].numpy())[4]
            expected = info.get(key, 0)
            if "final_info" in info:
                expected = np.where(info["_final_info"], info["final_info"][key], expected)
            assert torch.equal(step["next", key].ravel(), torch.from_numpy(expected))
    assert rollout["next", "done"].any()
