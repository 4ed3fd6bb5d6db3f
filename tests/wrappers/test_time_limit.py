"""`max_episode_steps` is the one limit, for the user's wrappers too."""

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeAwareObservation
from support import assert_trees_equal, collect_rollout, skip_if_missing
from toys import Counter

from envfactory import vectorized


class TruncationReward(gymnasium.Wrapper):
    def step(self, action):
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, float(truncated), terminated, truncated, info


def test_a_time_aware_observation_follows_the_limit():
    def add_time_observation(env, rank=0):
        return TimeAwareObservation(env, normalize_time=True)

    reference = gymnasium.vector.SyncVectorEnv(
        [lambda: add_time_observation(gymnasium.make("Pendulum-v1", max_episode_steps=4))]
    )
    with vectorized(
        "Pendulum-v1", max_episode_steps=4, wrappers=[add_time_observation], autoreset_mode="next_step"
    ) as envs:
        actual = collect_rollout(envs, 10, seed=0)
        expected = collect_rollout(reference, 10, seed=0)
    assert_trees_equal([step[:-1] for step in actual], [step[:-1] for step in expected])


@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize("skip", [1, 2])
def test_a_wrapper_sees_the_truncation_and_the_limit_counts_agent_steps(repeat, skip):
    def wrap_env(env, rank):
        assert env.spec.max_episode_steps == 3 * repeat
        return gymnasium.wrappers.RepeatAction(TruncationReward(env), skip)

    with vectorized(
        lambda: Counter(99), max_episode_steps=3, addl_repeat_count=repeat - 1, wrappers=[wrap_env]
    ) as envs:
        results = collect_rollout(envs, 6)[1:]
    assert [step[1][0] for step in results] == [step[3][0] for step in results] == [0, 0, 1] * 2
    assert results[-1][4]["final_obs"][0][0] == 3 * repeat * skip


def test_steps_that_a_wrapper_takes_in_its_reset_do_not_count():
    class StepOnReset(TruncationReward):
        def reset(self, **kwargs):
            self.env.reset(**kwargs)
            results = [self.env.step(0) for _ in range(5)]
            assert not any(result[3] for result in results)
            return results[-1][0], {}

    with vectorized(lambda: Counter(99), max_episode_steps=1, wrappers=[lambda env, rank: StepOnReset(env)]) as envs:
        assert [step[1][0] for step in collect_rollout(envs, 3)[1:]] == [1, 1, 1]


@skip_if_missing("ale_py")
def test_a_wrapper_sees_a_limit_that_spans_lives():
    options = {"max_episode_steps": 25, "addl_repeat_count": 2, "wrappers": [lambda env, rank: TruncationReward(env)]}
    with vectorized("BreakoutNoFrameskip-v4", 0, **options) as envs:
        envs.reset()
        reward, terminated, truncated = np.array([envs.step([1])[1:4] for _ in range(25)])[..., 0].T
    assert terminated.any() and reward.tolist() == truncated.tolist() == [0] * 24 + [1]


@skip_if_missing("envpool")
def test_a_limit_that_is_built_into_the_engine_can_be_lowered_but_not_raised():
    with vectorized("Envpool_Pendulum-v1", max_episode_steps=4) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="built with a limit of 4"):
            envs.set_attr("_max_episode_steps", 7)
        envs.set_attr("_max_episode_steps", 2)
        assert [envs.step([[0]])[3].item() for _ in range(4)] == [False, True, False, True]
