"""envpool's multi-player tasks, compared with one bare pool per env."""

import os
import signal
import sys
import warnings

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import AUTORESET_MODES, LOCAL_BACKENDS, read_log_rows, skip_if_missing

from envfactory import evaluate, vectorized
from envfactory.core.errors import NoSavedStates

pytestmark = skip_if_missing("envpool")
NEW_ENVPOOL = pytest.mark.skipif(sys.version_info < (3, 12), reason="its envpool lacks MarlGrid")
SEED = 3
MARLGRID = "MarlGrid-2AgentEmpty9x9-v0"
SMALL_GRID = {"grid_size": 4, "view_size": 3, "view_tile_size": 4}
MASKED = {"sensors": ["DEFAULT", "action_mask"]}


class BareEnv:
    """A pool with a single env, through envpool's public interface."""

    def __init__(self, task, seed, **config):
        from envfactory.simulators.envpool.private import envpool

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about bounds that are cast to float32
            self.pool = envpool.make_gymnasium(task, num_envs=1, seed=seed, **config)
            _ = self.pool.observation_space
        self.reset()

    def reset(self):
        self.all_obs, self.info = self.pool.reset()
        self.is_done = False

    def step(self, action):
        self.all_obs, rewards, terminated, truncated, self.info = self.pool.step(np.array(action, np.int32, ndmin=1))
        self.is_done = terminated[0] or truncated[0]
        return rewards

    def get_obs(self):
        obs = self.all_obs["players"]["obs"] if isinstance(self.all_obs, dict) else self.all_obs
        return obs[self.info["current_player"][0]] if "current_player" in self.info else obs


def choose_actions(envs, bare_envs, rng):
    if envs.agent_layout.is_turn_based:
        masks = np.concatenate([bare.info["legal_action_mask"] for bare in bare_envs])
        return (masks * rng.uniform(1, 2, masks.shape)).argmax(axis=1)
    return rng.integers(3, size=(len(bare_envs), len(envs.agents)))


def assert_equals_bare_pools(task, env_count, episode_count, config=None, subsets=False, **options):
    """Step until `episode_count` episodes have ended, and return the step results."""
    config = config or {}
    rng = np.random.default_rng(0)
    mode = options.get("autoreset_mode", "same_step")
    all_bare_envs = [BareEnv(task, SEED + env_id, **config) for env_id in range(env_count)]
    results = []
    with vectorized(f"Envpool_{task}", SEED, env_count, env_specific_kwargs=config, **options) as envs:
        obs, _ = envs.reset()
        assert obs in envs.observation_space
        assert_array_equal(obs, [bare.get_obs() for bare in all_bare_envs])
        while episode_count > 0:
            env_ids = rng.permutation(env_count)[: rng.integers(env_count) + 1] if subsets else None
            bare_envs = [all_bare_envs[env_id] for env_id in env_ids] if subsets else all_bare_envs
            actions = choose_actions(envs, bare_envs, rng)
            results.append(envs.step(actions, env_ids))
            obs, rewards, terminated, truncated, info = results[-1]
            is_ended = terminated | truncated
            assert rewards.dtype == np.float64
            for row, bare in enumerate(bare_envs):
                assert_array_equal(rewards[row], bare.step(actions[row]))
                assert is_ended[row] == bare.is_done
                if bare.is_done and mode == "same_step":
                    assert_array_equal(info["final_obs"][row], bare.get_obs())
                    bare.reset()
                assert_array_equal(obs[row], bare.get_obs())
                if envs.agent_layout.is_turn_based:
                    assert info["current_player"][row] == bare.info["current_player"][0]
                    assert_array_equal(info["action_mask"][row], bare.info["legal_action_mask"][0])
                if bare.is_done and mode == "disabled":
                    bare.reset()
            if mode == "disabled" and is_ended.any():
                obs, _ = envs.reset(options={"reset_mask": is_ended})
                assert_array_equal(obs, [bare.get_obs() for bare in bare_envs])
            episode_count -= is_ended.sum()
    return results


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_connect_four_equals_bare_pools(backend, mode):
    assert_equals_bare_pools("ConnectFour-v1", 23, 30, backend=backend, autoreset_mode=mode, num_workers=2)


@NEW_ENVPOOL
@pytest.mark.parametrize(
    ("backend", "mode"), [*(("inline", mode) for mode in AUTORESET_MODES), ("process", "same_step")]
)
def test_marlgrid_equals_bare_pools(backend, mode):
    assert_equals_bare_pools(MARLGRID, 7, 15, SMALL_GRID, backend=backend, autoreset_mode=mode, num_workers=2)


@pytest.mark.parametrize(
    "task",
    [
        *("AnimalShogi-v1", "Backgammon-v1", "ChineseGo9x9-v1", "GardnerChess-v1", "Go9x9-v1", "Hex-v1"),
        *("Chess-v1", "KuhnPoker-v1", "LeducHoldem-v1", "Othello-v1", "Shogi-v1", "SparrowMahjong-v1", "TicTacToe-v1"),
        pytest.param("IntersectionMultiAgent-v1", marks=NEW_ENVPOOL),
    ],
)
def test_each_game_equals_bare_pools(task):
    assert_equals_bare_pools(task, 2, 2)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(1, 50), st.sampled_from(["same_step", "next_step"]))
def test_any_subset_of_envs_steps_alone(env_count, mode):
    assert_equals_bare_pools("TicTacToe-v1", env_count, 2 * env_count, subsets=True, autoreset_mode=mode, num_workers=2)


@pytest.mark.parametrize("chunk_size", [1, 3, 4])
def test_rows_are_ordered_when_pool_returns_them_in_reverse(chunk_size):
    """A pool with one thread finishes envs in the order of the request, which this test reverses."""
    from envfactory.simulators.envpool.ordered_pool import OrderedPool
    from envfactory.simulators.envpool.pool import make_pool

    def run_pool(step):
        native_pool = make_pool("KuhnPoker-v1", {"batch_size": chunk_size}, range(3 + chunk_size), 1)
        pool = OrderedPool(native_pool, ())
        send = pool._send
        pool._send = lambda arrays: send([array[::step].copy() for array in arrays])
        pool.reset(np.arange(4, dtype=np.int32))
        pool.send(np.array([0, 1, 3], np.int32), np.array([0, 1, 1], np.int32))
        return dict(zip(pool.keys, pool.recv(), strict=True))

    expected = run_pool(1)
    actual = run_pool(-1)
    assert actual["info:players.env_id"].tolist() == [[0, 0], [1, 1], [3, 3]]
    for key in ("obs", "info:cards", "info:last_action"):
        assert_array_equal(actual[key], expected[key], strict=True)


@NEW_ENVPOOL
def test_marlgrid_reports_each_agents_own_end():
    results = assert_equals_bare_pools(MARLGRID, 4, 12, SMALL_GRID, autoreset_mode="next_step")
    has_reached_goal = np.zeros((4, 2), bool)
    for _, rewards, terminated, _, info in results:
        has_reached_goal = (has_reached_goal & ~info["is_first"][:, None]) | (rewards > 0)
        if not (info["elapsed_step"] == 100).any():  # A goal on the last step has no reward.
            assert_array_equal(info["agent_terminated"], has_reached_goal)
        assert_array_equal(terminated, info["agent_terminated"].all(axis=1))
        assert not (info["agent_mask"] & info["agent_terminated"]).any()
    assert any((result[4]["agent_mask"].sum(axis=1) == 1).any() for result in results)


@NEW_ENVPOOL
@pytest.mark.parametrize(("task", "agent_count"), [(MARLGRID, 3), ("MarlGrid-1AgentCluttered15x15-v0", 2)])
def test_n_agents_sets_the_agent_axis(task, agent_count):
    with vectorized(f"Envpool_{task}", 0, 2, env_specific_kwargs={"n_agents": agent_count}) as envs:
        envs.reset()
        assert envs.step(envs.action_space.sample())[1].shape == (2, agent_count)


@pytest.mark.parametrize(
    ("task", "shapes"),
    [
        ("TicTacToe-v1", [(8,), (4, 2), (3,), ()]),
        pytest.param(MARLGRID, [(8,), (4,), (4, 1), (4, 3), (2, 4), (4, 2, 1)], marks=NEW_ENVPOOL),
    ],
)
def test_wrong_action_shape_raises_and_env_continues(task, shapes):
    with vectorized(f"Envpool_{task}", 0, 4) as envs:
        envs.reset()
        for shape in shapes:
            with pytest.raises(ValueError, match="must have shape"):
                envs.step(np.zeros(shape, int))
        assert envs.step(np.zeros(envs.action_space.shape, int))[4]["elapsed_step"].tolist() == [1] * 4


def test_illegal_move_raises_and_changes_nothing():
    with vectorized("Envpool_TicTacToe-v1", 0, 2) as envs:
        envs.reset()
        envs.step([0, 4])
        with pytest.raises(ValueError, match=r"(?s)(?=.*\b1\b)(?=.*\b4\b)"):
            envs.step([1, 4])
        obs, _, terminated, _, _ = envs.step([1, 5])
        assert obs.sum(axis=(1, 2, 3)).tolist() == [2, 2]
        assert not terminated.any()


@pytest.mark.parametrize("frame_stack", [0, 3])
def test_kuhn_poker_observation_has_only_the_movers_card(frame_stack):
    with vectorized("Envpool_KuhnPoker-v1", 0, 8, frame_stack=frame_stack) as envs:
        obs, info = envs.reset()
        for _ in range(20):
            own_cards = info["cards"][np.arange(8), info["current_player"]]
            visible_cards = obs[..., :3].reshape(8, -1, 3).any(axis=1)
            assert_array_equal(visible_cards, np.eye(3, dtype=bool)[own_cards])
            obs, _, _, _, info = envs.step(envs.action_space.sample())


@pytest.mark.parametrize("task", ["KuhnPoker-v1", "LeducHoldem-v1", "SparrowMahjong-v1"])
def test_card_games_reject_frames_as_observations(task):
    with pytest.raises(ValueError, match="every player's cards"):
        vectorized(f"Envpool_{task}", 0, sensors=["rgb"])


def test_sensors_have_the_state_the_mask_and_the_frame():
    bare = BareEnv("TicTacToe-v1", SEED, render_mode="rgb_array")
    with vectorized("Envpool_TicTacToe-v1", SEED, sensors=["state", "action_mask", "rgb"]) as envs:
        envs.reset()
        for action in [0, 3, 1, 4, 2]:
            obs, _, terminated, _, info = envs.step([action])
            bare.step(action)
            last_obs = info["final_obs"][0] if terminated[0] else {key: values[0] for key, values in obs.items()}
            assert last_obs in envs.single_observation_space
            assert_array_equal(last_obs["state"], bare.all_obs.ravel())
            assert_array_equal(last_obs["action_mask"], bare.info["legal_action_mask"][0])
            assert_array_equal(last_obs["rgb"], bare.pool.render()[0])
        assert terminated[0]


@pytest.mark.parametrize(("limit", "is_terminated"), [(4, False), (5, True)])
def test_time_limit_keeps_a_win_on_the_last_move(limit, is_terminated):
    with vectorized("Envpool_TicTacToe-v1", 0, max_episode_steps=limit) as envs:
        envs.reset()
        _, _, terminated, truncated, info = [envs.step([action]) for action in [0, 3, 1, 4, 2][:limit]][-1]
        assert truncated[0]
        assert terminated[0] == is_terminated
        assert info["final_info"]["agent_terminated"].tolist() == [[is_terminated] * 2]


def test_seeded_reset_repeats_the_deals():
    with vectorized("Envpool_SparrowMahjong-v1", 0, 5) as envs:
        first_obs, _ = envs.reset(seed=7)
        assert (envs.reset()[0] != first_obs).any()
        assert_array_equal(envs.reset(seed=7)[0], first_obs)


def test_killed_worker_restarts_with_legal_moves():
    other_children = set(psutil.Process().children())
    with vectorized("Envpool_TicTacToe-v1", 0, 3, backend="process", num_workers=1, on_crash="restart") as envs:
        envs.reset()
        envs.step([4] * 3)
        worker = max(set(psutil.Process().children()) - other_children, key=lambda child: child.memory_info().rss)
        os.kill(worker.pid, signal.SIGKILL)
        obs, _, _, truncated, info = envs.step([0] * 3)
        assert truncated.all()
        assert info["restarted"].all()
        assert info["action_mask"].all()
        assert not obs.any()
        assert envs.step([4] * 3)[0].sum() == 3


def test_first_ready_stepping_equals_bare_pools():
    rng = np.random.default_rng(0)
    bare_envs = [BareEnv("TicTacToe-v1", SEED + env_id) for env_id in range(6)]
    with vectorized("Envpool_TicTacToe-v1", SEED, 6, batch_size=3, autoreset_mode="next_step") as envs:
        envs.reset()
        env_ids = np.arange(6)
        for _ in range(40):
            actions = choose_actions(envs, [bare_envs[env_id] for env_id in env_ids], rng)
            for env_id, action in zip(env_ids, actions, strict=True):
                bare_envs[env_id].step(action)
            envs.send(actions, env_ids)
            obs, *_, info = envs.recv()
            env_ids = info["env_id"]
            assert_array_equal(obs, [bare_envs[env_id].get_obs() for env_id in env_ids])


@skip_if_missing("av")
def test_evaluation_has_logs_and_videos(tmp_path):
    with vectorized("Envpool_TicTacToe-v1", 0, 3, log_dir=tmp_path, **MASKED) as envs:
        result = evaluate(envs, lambda obs: obs["action_mask"].argmax(axis=1), 6, videos=1)
    assert result.lengths.tolist() == [7] * 6  # The first player completes the diagonal of the cells 2, 4 and 6.
    assert result.videos[0].stat().st_size > 0
    assert [row["l"] for row in read_log_rows(tmp_path)] == [7] * 6


def test_get_state_names_the_multi_agent_alternative():
    with vectorized("Envpool_TicTacToe-v1", SEED, 2) as envs:
        envs.reset()
        with pytest.raises(NoSavedStates, match="Use a PettingZoo_ ID"):
            envs.get_state()
