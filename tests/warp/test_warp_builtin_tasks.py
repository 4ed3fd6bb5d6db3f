"""Every built-in MuJoCo task runs with engine="warp", from the code that it runs on the CPU."""

import gymnasium
import numpy as np
import pytest
import torch
from warp_support import STATE_FIELDS, copy_fields, make_cpu_envs, make_warp_envs, run_steps, to_arrays

from envfactory.simulators.dm_control.tasks import TASKS as SUITE_TASKS
from envfactory.simulators.gymnasium.tasks import TASKS as GYMNASIUM_TASKS

pytestmark = [
    pytest.mark.usefixtures("replay_graphs"),
    pytest.mark.filterwarnings("ignore:.*is out of date:DeprecationWarning"),
]

GYMNASIUM_IDS = [
    f"Gym_{spec.id}"
    for spec in gymnasium.registry.values()
    if "mujoco" in str(spec.entry_point) and str(spec.entry_point).removeprefix("gymnasium.envs.") in GYMNASIUM_TASKS
]
SUITE_IDS = [f"dm_{domain}.{task}" for domain, tasks in SUITE_TASKS.items() for task in tasks]
SAMPLED_FIELDS = {"dm_reacher": "model.geom_pos", "dm_finger.turn": "model.site_pos"}


def compute_close_share(values, expected):
    """Return the share of envs and steps in which every number is within 1e-3, or 1e-3 of its size if that is more."""
    is_close = abs(np.array(values) - expected) <= 1e-3 * np.maximum(1, np.abs(expected))
    return is_close.reshape(*is_close.shape[:2], -1).all(2).mean()


@pytest.mark.parametrize("env_id", GYMNASIUM_IDS + SUITE_IDS)
def test_nine_in_ten_results_match_cpu(env_id, caplog):
    names = [*STATE_FIELDS, *(name for prefix, name in SAMPLED_FIELDS.items() if env_id.startswith(prefix))]
    results = {"warp": [], "cpu": []}
    with make_warp_envs(env_id) as envs, make_cpu_envs(env_id) as cpu_envs:
        assert envs.single_action_space == cpu_envs.single_action_space
        assert envs.max_episode_steps == cpu_envs.max_episode_steps
        assert ("Newton" in envs.options.route) == env_id.startswith("Gym_Humanoid")
        assert envs.reset()[1].keys() == cpu_envs.reset()[1].keys()
        has_ended = torch.ones(4, dtype=torch.bool)
        for _ in range(40):
            copy_fields(cpu_envs, envs, names)
            actions = torch.as_tensor(cpu_envs.action_space.sample())
            _, reward, terminated, _, info = to_arrays(envs.step(actions))
            _, expected_reward, expected_terminated, _, expected_info = to_arrays(cpu_envs.step(actions))
            # Ant and Humanoid measure their speed from a position of the previous step, which is not copied.
            results["warp"].append((info["final_obs"], np.where(has_ended, expected_reward, reward), terminated))
            results["cpu"].append((expected_info["final_obs"], expected_reward, expected_terminated))
            has_ended = terminated | expected_terminated
        assert info.keys() == expected_info.keys()
    assert "without a CUDA graph" not in caplog.text
    for values, expected in zip(zip(*results["warp"], strict=True), zip(*results["cpu"], strict=True), strict=True):
        assert compute_close_share(values, np.array(expected, float)) >= 0.9


@pytest.mark.parametrize("env_id", [env_id for env_id in GYMNASIUM_IDS + SUITE_IDS if not env_id.endswith("v4")])
def test_first_observations_have_the_distribution_of_the_cpu(env_id):
    with make_warp_envs(env_id, 96) as envs, make_cpu_envs(env_id, 96) as cpu_envs:
        obs = to_arrays(envs.reset()[0])
        expected = to_arrays(cpu_envs.reset()[0])
    spread = expected.std(0) + obs.std(0) + 1e-3
    assert (abs(obs.mean(0) - expected.mean(0)) < 0.35 * spread).all()
    assert np.median(abs(obs.std(0) - expected.std(0)) / spread) < 0.2


def test_sampled_targets_stay_with_their_envs():
    options = {"sensors": ["to_target", "state", "segmentation"], "autoreset_mode": "disabled"}
    with make_warp_envs("dm_reacher.easy", **options) as envs:
        envs.reset()
        states = envs.get_state()
        targets = np.array(envs.get_attr("physics.model.geom_pos"))
        expected = run_steps(envs, 1)[0][0]
        envs.reset(options={"reset_mask": np.array([False, True, False, False])})
        is_unchanged = (np.array(envs.get_attr("model.geom_pos")) == targets).all((1, 2))
        assert is_unchanged.tolist() == [True, False, True, True]
        envs.set_state(states)
        obs = run_steps(envs, 1)[0][0]
    np.testing.assert_equal(obs, expected)
    np.testing.assert_equal(obs["to_target"], obs["state"][:, 2:4])


def test_hook_reads_the_derived_fields_of_the_last_substep_as_on_the_cpu():
    options = {"reward_fn": lambda step: step.data.body("foot").xpos[:, 0] + step.data.cvel[:, 2, 1]}
    with make_warp_envs("Gym_Hopper-v5", **options) as envs, make_cpu_envs("Gym_Hopper-v5", **options) as cpu_envs:
        envs.reset()
        cpu_envs.reset()
        copy_fields(cpu_envs, envs)
        for result, expected in zip(run_steps(envs, 3), run_steps(cpu_envs, 3), strict=True):
            np.testing.assert_allclose(result[1], expected[1], atol=1e-4)


def test_settings_and_time_limits_apply():
    with make_warp_envs("Gym_HalfCheetah-v5", env_specific_kwargs={"ctrl_cost_weight": 2.0}) as envs:
        envs.reset()
        envs.set_attr("_max_episode_steps", [1, 2, 2, 1])
        _, _, _, truncated, info = envs.step(np.ones((4, 6)))
        assert truncated.tolist() == [True, False, False, True]
        assert info["reward_ctrl"][1] == -12
        with pytest.raises(AttributeError, match="env_specific_kwargs"):
            envs.set_attr("_ctrl_cost_weight", 1.0)
