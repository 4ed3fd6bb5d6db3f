"""The aggregates and dotted names of `log_info`."""

import json
import os

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AUTORESET_MODES, read_log_rows

from envfactory import vectorized

AGGREGATES = {"last": lambda values: values[-1], "max": max, "min": min, "sum": sum, "mean": np.mean}
LOG_INFO = {f"nested.{aggregate}": aggregate for aggregate in AGGREGATES}


class EchoEnv(gymnasium.Env):
    """Reports each action minus 5 in a nested info, except for action 0. Action 9 ends the episode."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"nested": dict.fromkeys(AGGREGATES, 1000.0)}

    def step(self, action):
        info = {"nested": dict.fromkeys(AGGREGATES, int(action) - 5)} if action else {}
        return 0, 0.0, bool(action == 9), False, info

    def get_pid(self):
        return os.getpid()


def make_envs(num_envs=1, **options):
    return vectorized(EchoEnv, 0, num_envs, **{"log_info": LOG_INFO, "backend": "inline", "vis_interval": 0} | options)


def step_actions(envs, actions):
    """Step a single env, and return the last vector info."""
    return [envs.step(np.array([action])) for action in actions][-1][4]


def assert_aggregates(info, row, actions):
    values = [action - 5 for action in actions if action]
    for aggregate, function in AGGREGATES.items():
        assert info["episode"][f"_nested.{aggregate}"][row]
        assert info["episode"][f"nested.{aggregate}"][row] == pytest.approx(function(values))


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.dictionaries(st.integers(0, 2), st.sampled_from([0, 1, 4, 8, 9, 9]), min_size=1), max_size=25))
def test_aggregates_match_a_reference_for_any_subsets_of_envs(mode, steps):
    episodes = {env_id: [] for env_id in range(3)}
    awaiting_reset = set()
    with make_envs(3, autoreset_mode=mode) as envs:
        envs.reset()
        for actions in [*steps, dict.fromkeys(range(3), 9), dict.fromkeys(range(3), 9)]:
            _, _, terminated, _, info = envs.step(np.array(list(actions.values())), list(actions))
            for row, (env_id, action) in enumerate(actions.items()):
                if env_id in awaiting_reset:
                    awaiting_reset.remove(env_id)
                    continue
                episodes[env_id].append(action)
                if terminated[row]:
                    assert_aggregates(info, row, episodes[env_id])
                    episodes[env_id] = []
                    if mode == "next_step":
                        awaiting_reset.add(env_id)
                    elif mode == "disabled":
                        envs.reset(options={"reset_mask": np.arange(3) == env_id})


def test_send_and_recv_aggregate_each_env_separately():
    episodes = [[1, 8, 9], [7, 0, 9]]
    with make_envs(2, backend="process", num_workers=2) as envs:
        envs.reset()
        for step in range(3):
            for env_id in (1, 0):
                envs.send(np.array([episodes[env_id][step]]), [env_id])
                info = envs.recv()[4]
                if step == 2:
                    assert_aggregates(info, 0, episodes[env_id])


def test_reset_discards_the_aggregates():
    with make_envs() as envs:
        envs.reset()
        step_actions(envs, [1, 8])
        envs.reset()
        assert_aggregates(step_actions(envs, [6, 9]), 0, [6, 9])


def test_crash_discards_the_aggregates():
    with make_envs(backend="process", on_crash="restart") as envs:
        envs.reset()
        step_actions(envs, [1])
        os.kill(envs.call("get_pid")[0], 9)
        assert step_actions(envs, [2])["restarted"][0]
        assert_aggregates(step_actions(envs, [6, 9]), 0, [6, 9])


def test_states_and_checkpoints_continue_the_aggregates():
    with make_envs() as envs, make_envs() as restored_envs:
        envs.reset()
        step_actions(envs, [1, 8])
        states = envs.get_state()
        restored_envs.restore(envs.checkpoint())
        step_actions(envs, [2, 9, 3])
        envs.set_state(states)
        assert_aggregates(step_actions(envs, [9]), 0, [1, 8, 9])
        assert_aggregates(step_actions(restored_envs, [9]), 0, [1, 8, 9])


@pytest.mark.parametrize("saved_log_info", [None, {"nested.sum": "max"}])
def test_episode_from_a_state_without_the_aggregate_has_no_value(saved_log_info):
    with make_envs(log_info=saved_log_info) as source_envs, make_envs() as envs:
        source_envs.reset()
        step_actions(source_envs, [1])
        envs.set_state(source_envs.get_state())
        episode = step_actions(envs, [9])["episode"]
        assert np.isnan(episode["nested.sum"][0])
        assert not episode["_nested.sum"][0]
        assert_aggregates(step_actions(envs, [2, 9]), 0, [2, 9])


class MixedInfoEnv(EchoEnv):
    """The type of the info depends on the action."""

    def step(self, action):
        infos = [{"a": {"b": 1}}, {"a": "text"}, {"a.b": np.array([3.0]), "a": {"b": 4}}, {"a": {"b": [1, 2]}}]
        return 0, 0.0, True, False, infos[action]


@pytest.mark.parametrize("aggregate", ["last", "max"])
def test_dotted_name_prefers_a_literal_key_and_skips_values_that_are_not_numbers(aggregate):
    with vectorized(MixedInfoEnv, 0, 4, log_info={"a.b": aggregate}, backend="inline") as envs:
        envs.reset()
        np.testing.assert_array_equal(envs.step(np.arange(4))[4]["episode"]["a.b"], [1, np.nan, 3, np.nan])


def test_log_has_the_aggregates_and_the_record_lists_the_names(tmp_path):
    with make_envs(log_dir=tmp_path) as envs:
        envs.reset()
        step_actions(envs, [1, 8, 9])
    assert [read_log_rows(tmp_path)[0][name] for name in LOG_INFO] == [4, 4, -4, 3, 1]
    options = json.loads(next(tmp_path.glob("main/*.json")).read_text())["options"]
    assert options["log_info"] == list(LOG_INFO)
    assert options["log_info_aggregates"] == LOG_INFO
