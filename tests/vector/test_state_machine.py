"""Random sequences of calls, against a plain loop over single envs."""

import gymnasium
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from support import AUTORESET_MODES, LOCAL_BACKENDS, skip_if_missing

from envfactory import vectorized

ENV_COUNT = 3
STEP_LIMIT = 9
STACK_SIZE = 2
subsets = st.lists(st.integers(0, ENV_COUNT - 1), min_size=1, unique=True)


class SingleEnvPool:
    """One bare envpool env with Gymnasium's single-env interface."""

    def reset(self, seed=None):
        from envfactory.simulators.envpool.private import envpool

        if seed is not None:
            self.pool = envpool.make_gymnasium("CartPole-v1", seed=seed)
        return self.pool.reset()[0][0], {}

    def step(self, action):
        return *(part[0] for part in self.pool.step(np.array([action]))[:4]), {}


class ReferenceEnv:
    def __init__(self, env):
        self.env = env

    def reset(self, seed=None):
        self.frames = [self.env.reset(seed=seed)[0]] * STACK_SIZE
        self.rewards = []
        self.ended = False

    def step(self, action, mode):
        """Return the reward, terminated, truncated and, at an episode end, its final observation, return and length."""
        if self.ended:
            self.reset()
            return 0, False, False, None
        obs, reward, terminated, _, _ = self.env.step(action)
        self.frames = [*self.frames[1:], obs]
        self.rewards.append(reward)
        truncated = len(self.rewards) == STEP_LIMIT
        self.ended = terminated or truncated
        end = (self.frames, sum(self.rewards), len(self.rewards)) if self.ended else None
        if self.ended and mode == "same_step":
            self.reset()
        return reward, terminated, truncated, end


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
@pytest.mark.parametrize("route", ["Gym", pytest.param("Envpool", marks=skip_if_missing("envpool"))])
@pytest.mark.filterwarnings("ignore:.*precision lowered")  # by a bare envpool pool
def test_against_a_plain_loop(route, backend, mode):
    class Machine(RuleBasedStateMachine):
        @initialize()
        def create_references(self):
            self.references = [
                ReferenceEnv(gymnasium.make("CartPole-v1") if route == "Gym" else SingleEnvPool())
                for _ in range(ENV_COUNT)
            ]
            self.reset_all(0)

        @rule(seed=st.none() | st.integers(0, 99))
        def reset_all(self, seed):
            for rank, reference in enumerate(self.references):
                reference.reset(None if seed is None else seed + rank)
            np.testing.assert_array_equal(envs.reset(seed=seed)[0], [reference.frames for reference in self.references])

        @rule(env_ids=subsets, seed=st.none() | st.integers(0, 99))
        def reset_subset(self, env_ids, seed):
            options = {"reset_mask": np.isin(range(ENV_COUNT), env_ids)}
            if route == "Envpool" and seed is not None and len(env_ids) < ENV_COUNT:
                with pytest.raises(ValueError):
                    envs.reset(seed=seed, options=options)
                return
            for rank in env_ids:
                self.references[rank].reset(None if seed is None else seed + rank)
            np.testing.assert_array_equal(
                envs.reset(seed=seed, options=options)[0], [reference.frames for reference in self.references]
            )

        @rule(env_ids=st.none() | subsets, action=st.integers(0, 1), step_count=st.integers(1, 11))
        def step(self, env_ids, action, step_count):
            references = [self.references[rank] for rank in env_ids or range(ENV_COUNT)]
            actions = [action, 1 - action, action][: len(references)]
            for _ in range(step_count):
                if mode == "disabled" and any(reference.ended for reference in references):
                    with pytest.raises(ValueError):
                        envs.step(actions, env_ids)
                    return
                *expected, ends = zip(
                    *(reference.step(a, mode) for reference, a in zip(references, actions, strict=True)), strict=True
                )
                obs, *actual, info = envs.step(actions, env_ids)
                np.testing.assert_array_equal(obs, [reference.frames for reference in references])
                np.testing.assert_array_equal(actual, expected)
                assert list(info.get("_episode", [False] * len(references))) == [end is not None for end in ends]
                for index, end in enumerate(ends):
                    if end:
                        final_obs = info["final_obs"][index] if mode == "same_step" else obs[index]
                        np.testing.assert_equal(
                            (final_obs, info["episode"]["r"][index], info["episode"]["l"][index]), end
                        )

    options = {"max_episode_steps": STEP_LIMIT, "frame_stack": STACK_SIZE, "num_workers": 2}
    with vectorized(f"{route}_CartPole-v1", 0, ENV_COUNT, autoreset_mode=mode, backend=backend, **options) as envs:
        machine_settings = settings(
            max_examples=15 if backend == "inline" else 6,
            stateful_step_count=25,
            deadline=None,
            derandomize=True,
            suppress_health_check=list(HealthCheck),
        )
        run_state_machine_as_test(Machine, settings=machine_settings)
