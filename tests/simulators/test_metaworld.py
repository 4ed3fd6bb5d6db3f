"""Meta-World's benchmarks, which are registered with only a `vector_entry_point`."""

import contextlib

import gymnasium
import numpy as np
import pytest
from support import collect_rollout, skip_if_missing

import envfactory

pytestmark = [skip_if_missing("metaworld"), pytest.mark.filterwarnings("ignore::UserWarning")]
EPISODES_PER_TASK = 3


@pytest.fixture(scope="module", autouse=True)
def restore_registry():
    """Remove Meta-World's IDs afterwards, since the workers of later tests would import it to copy them."""
    yield
    for env_id in [env_id for env_id in gymnasium.registry if env_id.startswith("Meta-World/")]:
        del gymnasium.registry[env_id]


class ScriptedAgent:
    """Meta-World's expert policies. After 65 steps they move away, so some successes do not last."""

    def __init__(self, task_names):
        from metaworld.policies import ENV_POLICY_MAP

        self.policies = [ENV_POLICY_MAP[name]() for name in task_names]
        self.step_counts = np.zeros(len(task_names), int)

    def reset(self, env_mask):
        self.step_counts[env_mask] = 0

    def eval_action(self, obs):
        self.step_counts += 1
        actions = np.array([policy.get_action(row[:39].copy()) for policy, row in zip(self.policies, obs, strict=True)])
        actions[self.step_counts > 65] = (1, 0, 1, -1)
        return actions.clip(-1, 1)

    def select_actions(self, obs, starts):
        self.reset(starts)
        return self.eval_action(obs)


def test_success_rate_equals_the_evaluation_of_meta_world():
    import metaworld
    from metaworld.evaluation import evaluation

    task_names = list(metaworld.env_dict.MT10_V3)
    settings = {"use_one_hot": True, "num_goals": 5}
    with contextlib.closing(gymnasium.make_vec("Meta-World/MT10", seed=7, max_episode_steps=90, **settings)) as envs:
        expected_rate, _, expected_rates, _ = evaluation(ScriptedAgent(task_names), envs, EPISODES_PER_TASK)

    with envfactory.vectorized(
        "Meta-World/MT10",
        seed=7,
        num_envs=10,
        max_episode_steps=90,
        env_specific_kwargs=settings,
        log_info={"success": "max"},
    ) as envs:
        assert envs.single_observation_space.shape == (49,)
        agent = ScriptedAgent(task_names)
        result = envfactory.evaluate(envs, agent.select_actions, 10 * EPISODES_PER_TASK, recurrent=True)
    successes = result.info["success"].reshape(EPISODES_PER_TASK, 10)
    assert dict(zip(task_names, successes.mean(axis=0), strict=True)) == expected_rates
    assert successes.mean() == pytest.approx(expected_rate)
    assert 0.2 < expected_rate < 0.9


def test_frames_and_videos(tmp_path):
    options = {"log_dir": tmp_path, "render_mode": "rgb_array", "max_episode_steps": 3}
    settings = {"vector_strategy": "sync", "envs_list": ["reach-v3", "push-v3"], "width": 48, "height": 32}
    env_id = "metaworld:Meta-World/custom-mt-envs"
    with envfactory.vectorized(env_id, 1, 2, env_specific_kwargs=settings, **options) as envs:
        collect_rollout(envs, 3)
        assert [(frame.shape, frame.std() > 5) for frame in envs.render()] == [((32, 48, 3), True)] * 2
    assert len(list(tmp_path.rglob("*.mp4"))) == 1
