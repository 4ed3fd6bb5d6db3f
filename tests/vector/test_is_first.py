"""`info["is_first"]`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import collect_rollout, skip_if_missing
from toys import Counter, Faulty

from envfactory import vectorized


class OwnFlagEnv(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"is_first": "own"}


def make_envs(env=Counter, num_envs=3, **options):
    return vectorized(env, 0, num_envs, **{"autoreset_mode": "next_step", "backend": "inline"} | options)


def get_length_by_rank(rank):
    return {"length": rank + 1}


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.lists(st.integers(0, 2), min_size=1, unique=True)), max_size=20))
def test_it_marks_exactly_the_first_observations(calls):
    with make_envs(env_specific_kwargs=get_length_by_rank) as envs:
        assert envs.reset()[1]["is_first"].all()
        for call_type, env_ids in calls:
            expected_mask = np.ones(3, bool)
            if call_type == 0:
                expected_mask = np.isin(range(3), env_ids)
                obs, info = envs.reset(options={"reset_mask": expected_mask})
            elif call_type == 1:
                obs, info = envs.restore(envs.checkpoint())
            elif call_type == 2:
                envs.set_state(envs.get_state(env_ids), env_ids)
                continue
            elif call_type == 3:
                obs, *_, info = envs.step([0] * len(env_ids), env_ids)
                expected_mask = np.ones(len(env_ids), bool)
            else:
                obs, *_, info = envs.step([0] * 3)
            assert info["_is_first"].tolist() == expected_mask.tolist()
            assert info["is_first"].tolist() == ((obs[:, 0] == 0) & expected_mask).tolist()
            info["is_first"][:] = True  # Modifying a result must not affect later ones.
            info["_is_first"][:] = False


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Gym_CartPole-v1", {}),
        ("CartPole-v1", {"backend": "process", "num_workers": 2}),
        pytest.param("Envpool_CartPole-v1", {}, marks=skip_if_missing("envpool")),
        pytest.param("Atari_Breakout", {}, marks=skip_if_missing("envpool")),
    ],
)
def test_it_follows_each_termination_or_lost_life(env_id, options):
    with make_envs(env_id, **options) as envs:
        steps = collect_rollout(envs, 60)[1:]
    is_first = np.array([step[4]["is_first"] for step in steps])
    has_ended = np.array([step[2] | step[3] for step in steps])
    assert has_ended.any()
    assert not is_first[0].any()
    assert (is_first[1:] == has_ended[:-1]).all()


def test_first_ready_results_have_it_for_their_envs():
    with make_envs(env_specific_kwargs=get_length_by_rank, batch_size=1) as envs:
        envs.reset()
        envs.send([0] * 3)
        for _ in range(12):
            obs, *_, info = envs.recv()
            assert info["is_first"].tolist() == (obs[:, 0] == 0).tolist()
            envs.send([0] * len(obs), info["env_id"])


def test_crash_is_a_truncation_and_the_next_step_is_first():
    with make_envs(Faulty, 1, backend="process", on_crash="restart") as envs:
        envs.reset()
        *_, truncated, info = envs.step([3])
        assert truncated[0]
        assert not info["is_first"][0]
        assert envs.step([0])[4]["is_first"][0]


def test_envs_own_entry_is_renamed_only_in_next_step_mode():
    with make_envs(OwnFlagEnv, 1) as envs:
        info = collect_rollout(envs, 1)[1][4]
    assert (info["is_first"][0], info["env_is_first"][0]) == (False, "own")
    with make_envs(OwnFlagEnv, 1, autoreset_mode="same_step") as envs:
        assert collect_rollout(envs, 1)[1][4]["is_first"][0] == "own"


def test_state_from_another_autoreset_mode_is_first_if_it_has_no_steps():
    with make_envs(num_envs=2, autoreset_mode="disabled") as envs:
        envs.reset()
        envs.step([0], [1])
        states = envs.get_state()
    with make_envs(num_envs=2) as envs:
        envs.set_state(states)
        assert envs.restore(envs.checkpoint())[1]["is_first"].tolist() == [True, False]
