"""Illegal actions are rejected before any env is stepped, and every result has the masks of all its envs."""

import functools
import importlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_trees_equal, skip_if_missing

from envfactory import vectorized

pytestmark = skip_if_missing("pettingzoo")

make_tictactoe = functools.partial(vectorized, "PettingZoo_classic.tictactoe_v3", 0, 3, backend="inline")


@pytest.fixture
def toys():
    return importlib.import_module("agent_toys")


@pytest.mark.parametrize("options", [{}, {"backend": "process", "num_workers": 2}])
def test_illegal_move_changes_nothing(options):
    with make_tictactoe(record_rollouts=True, **options) as envs, make_tictactoe(record_rollouts=True) as reference:
        for vector_env in (envs, reference):
            vector_env.reset()
            vector_env.step([0, 1, 2])
        for call in (
            lambda: envs.step([3, 3, 2]),
            lambda: envs.step([2, 3], env_ids=[2, 0]),
            lambda: envs.step_async([3, 3, 2]),
            lambda: envs.send([2], env_ids=[2]),
        ):
            with pytest.raises(ValueError, match=r"Action 2 is illegal for player_2 in env 2, .* \[0, 1, 3, 4,"):
                call()
        for action in range(3, 9):
            assert_trees_equal(envs.step([action] * 3), reference.step([action] * 3))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    mode=st.sampled_from(["same_step", "next_step"]),
    moves=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 8)), min_size=30, max_size=80),
)
def test_step_raises_exactly_for_occupied_cells_of_running_games(mode, moves):
    occupied_cells = [set(), set(), set()]
    with make_tictactoe(autoreset_mode=mode, max_episode_steps=6) as envs:
        envs.reset()
        for env_id, cell in moves:
            if cell in occupied_cells[env_id]:
                with pytest.raises(ValueError, match=f"Action {cell} is illegal .* env {env_id}"):
                    envs.step([cell], env_ids=[env_id])
                continue
            _, _, terminated, truncated, info = envs.step([cell], env_ids=[env_id])
            is_new_game = terminated[0] or truncated[0] or info.get("is_first", [False])[0]
            occupied_cells[env_id] = set() if is_new_game else occupied_cells[env_id] | {cell}


def test_masks_follow_masked_resets_and_set_state():
    with make_tictactoe() as envs:
        envs.reset()
        envs.step([0, 1, 2])
        _, info = envs.reset(options={"reset_mask": np.array([False, True, False])})
        assert info["current_player"].tolist() == [1, 0, 1]
        assert np.argwhere(~info["action_mask"]).tolist() == [[0, 0], [2, 2]]
        info["action_mask"][:] = False
        envs.set_state(envs.get_state([2]), env_ids=[1])
        with pytest.raises(ValueError, match="Action 2 is illegal for player_2 in env 1"):
            envs.step([1, 2, 1])
        envs.step([1, 1, 1])


@pytest.mark.parametrize("mask_source", ["observation", "info"])
def test_simultaneous_masks_apply_only_to_active_agents(toys, mask_source):
    make_env = functools.partial(toys.Countdown, mask_source=mask_source, has_scout=True)
    with vectorized(make_env, 0, 2, backend="inline") as envs:
        _, info = envs.reset()
        assert info["action_mask"]["scout"].tolist() == [[[False, True, True, True]]] * 2
        with pytest.raises(ValueError, match=r"Action 0 is illegal for unit_2 in env 1, .* \[1, 2\]"):
            envs.step({"unit": [[1, 1], [1, 0]], "scout": [[3], [3]]})
        for _ in range(2):
            envs.step({"unit": [[2, 2]] * 2, "scout": [[3]] * 2})
        assert envs.step({"unit": [[2, 0]] * 2, "scout": [[3]] * 2})[1][0].tolist() == [0, 13, 20]


def test_simultaneous_masks_reject_delayed_actions(toys):
    with (
        vectorized(functools.partial(toys.Countdown, mask_source="info"), backend="inline", action_delay=1) as envs,
        pytest.raises(ValueError, match="action_delay is not supported in an env with action masks"),
    ):
        envs.reset()
