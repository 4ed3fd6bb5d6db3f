"""envpool's families, compared with envpool used directly: rollouts, time limits, settings and frames."""

import shutil
import sys
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal
from support import assert_trees_equal, skip_if_missing

from envfactory import call_to_run, vectorized

pytestmark = skip_if_missing("envpool")
NEW_ENVPOOL = pytest.mark.skipif(sys.version_info < (3, 12), reason="its envpool lacks families, and Procgen needs Qt")


def make_new_envpool_param(*values):
    return pytest.param(*values, marks=NEW_ENVPOOL)


def make_reference_pool(task, env_count=1, seed=5, **config):
    from envfactory.simulators.envpool.private import envpool

    pool = envpool.make_gymnasium(task, num_envs=env_count, seed=seed, **config)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about bounds that are cast to float32
        _ = pool.observation_space, pool.action_space
    return pool


def run_first_episode(task, action, max_steps, **options):
    """Return the length, `terminated` and `truncated` of the first episode, or None if it exceeds `max_steps`."""
    with vectorized(f"Envpool_{task}", 0, **options) as envs:
        envs.reset()
        for length in range(1, max_steps + 1):
            _, _, terminated, truncated, _ = envs.step(np.full(envs.action_space.shape, action))
            if terminated[0] or truncated[0]:
                return length, terminated[0], truncated[0]


TASKS_BY_FAMILY = {
    "atari": "Breakout-v5",
    "box2d": "LunarLander-v3",
    "classic_control": "Acrobot-v1",
    "craftax": make_new_envpool_param("Craftax-Classic-Symbolic-v1"),
    "gfootball": "gfootball/academy_empty_goal_close-v1",
    "highway": "Parking-v0",
    "jumanji": "Sokoban-v0",
    "marlgrid": make_new_envpool_param("MarlGrid-1AgentCluttered15x15-v0"),
    "minigrid": "MiniGrid-DoorKey-5x5-v0",
    "mujoco.dmc": "CheetahRun-v1",
    "mujoco.gym": "Hopper-v5",
    "mujoco.locomotion": make_new_envpool_param("DmcCmuHumanoidGoToTarget-v1"),
    "mujoco.metaworld": "MetaWorld/Reach-v3",
    "mujoco.mjlab": make_new_envpool_param("Mjlab-Cartpole-Balance-v0"),
    "mujoco.myosuite": "myoFingerReachRandom-v0",
    "mujoco.playground": "PandaPickCube-v1",
    "mujoco.robotics": "FetchReach-v1",
    "pgx": "Play2048-v1",
    "procgen": make_new_envpool_param("CoinrunEasy-v0"),
    "toy_text": "Taxi-v3",
    "vizdoom": "Basic-v1",
}


def test_every_family_is_described_and_tested():
    from envfactory.simulators.envpool.families import ENV_CLASS_OVERRIDES, FAMILIES
    from envfactory.simulators.envpool.private import envpool, get_registration

    families, classes = zip(*map(get_registration, envpool.list_all_envs()), strict=True)
    assert set(families) <= set(FAMILIES) == set(TASKS_BY_FAMILY)
    assert set(ENV_CLASS_OVERRIDES) <= set(classes)


@pytest.mark.parametrize("task", TASKS_BY_FAMILY.values())
def test_every_family_matches_reference_pool_with_short_limit(task, tmp_path, monkeypatch):
    """Unless the limit is native, the reference pool keeps its default, which shows that the limit has no effect."""
    from envfactory.simulators.envpool import limits
    from envfactory.simulators.envpool.families import get_family

    monkeypatch.chdir(tmp_path)  # A reference Doom pool leaves files.
    family = get_family(task)
    config = {"max_episode_steps": 4} if family.make_limit is limits.make_native_limit else {}
    seeds = [5] if family.needs_worker else [5, 6]  # A reference pool can deadlock on two Doom engines.
    pool = make_reference_pool(
        task, len(seeds), [(family.derive_env_seed(seed) + 2**31) % 2**32 - 2**31 for seed in seeds], **config
    )
    with vectorized(f"Envpool_{task}", 5, len(seeds), max_episode_steps=4, autoreset_mode="disabled") as envs:
        for _ in range(2):
            actual = envs.reset()
            expected = pool.reset()
            assert_equal(actual[0], expected[0])
            for step in range(1, 5):
                actions = np.clip(envs.action_space.sample(), -1, 9)
                if task == "Play2048-v1":  # An illegal move would end the episode.
                    actions = expected[-1]["legal_action_mask"].argmax(1)
                actual = envs.step(actions)
                expected = pool.step(actions)
                assert_equal(actual[:3], expected[:3])
                assert (actual[3] == (step == 4)).all()
                names = expected[4].keys() - {"env_id", "players"}
                assert_equal({name: actual[4][name] for name in names}, {name: expected[4][name] for name in names})


@pytest.mark.parametrize(
    ("env_id", "task", "config", "steps"),
    [
        ("Atari_Breakout", "Breakout-v5", {"episodic_life": True, "reward_clip": True}, 400),
        ("Atari_ALE/Pong-v5", "Pong-v5", {"repeat_action_probability": 0.25, "reward_clip": True}, 60),
        ("Mujoco_Hopper-v5", "Hopper-v5", {}, 100),
        ("Mujoco_HalfCheetah", "HalfCheetah-v5", {}, 1010),
        ("Envpool_CartPole-v1", "CartPole-v1", {}, 100),
        ("Envpool_Pendulum-v1", "Pendulum-v1", {}, 410),
        ("Envpool_CheetahRun-v1", "CheetahRun-v1", {}, 1010),
        ("Envpool_MiniGrid-Empty-5x5-v0", "MiniGrid-Empty-5x5-v0", {}, 320),
        ("Envpool_Taxi-v3", "Taxi-v3", {}, 410),
        ("Envpool_Highway-v0", "Highway-v0", {}, 50),
        ("Envpool_FetchReach-v1", "FetchReach-v1", {}, 60),
        ("Envpool_Snake-v1", "Snake-v1", {}, 60),
        ("Envpool_Breakout-v5", "Breakout-v5", {}, 200),
    ],
)
def test_whole_episodes_match_reference_pool(env_id, task, config, steps):
    pool = make_reference_pool(task, 3, **config)
    with vectorized(env_id, 5, 3, autoreset_mode="next_step") as envs:
        assert_equal(envs.reset()[0], pool.reset()[0])
        for _ in range(steps):
            actions = envs.action_space.sample()
            result = envs.step(actions)
            assert_equal(result[:4], pool.step(actions)[:4])
        assert envs.observation_space.contains(result[0])


@NEW_ENVPOOL
def test_procgen_env_has_levels_of_single_env_pool_with_same_seed():
    with vectorized("Envpool_CoinrunEasy-v0", 5, 3) as envs:
        levels = [envs.reset()[1]["level_seed"] for _ in range(2)]
    for rank in range(3):
        pool = make_reference_pool("CoinrunEasy-v0", seed=5 + rank)
        assert [pool.reset()[1]["level_seed"][0] for _ in range(2)] == [level_seeds[rank] for level_seeds in levels]


@pytest.mark.parametrize("task", ["CartPole-v1", "Blackjack-v1", "InvertedPendulum-v5", "MiniGrid-LavaGapS5-v0"])
@settings(derandomize=True, deadline=None, max_examples=5)
@given(seed=st.integers(0, 2**40), limit=st.integers(6, 30))
def test_advance_or_reset_matches_separate_reset_and_advance(task, seed, limit):
    from envfactory.simulators.envpool.simulator import _get_batch_type
    from envfactory.utils.trees import take_rows

    rows = np.arange(4)
    ended = np.zeros(4, bool)
    native_reset_count = 0
    combined_batch, separate_batch = (
        _get_batch_type(task, {})(task, {}, [seed + row for row in range(4)], 1, limit) for _ in range(2)
    )
    combined_batch.reset(rows, None, None)
    separate_batch.reset(rows, None, None)
    combined_batch.action_space.seed(seed)

    def reset_and_advance(batch):
        start = batch.reset(rows[ended], None, None) if ended.any() else None
        return start, None if ended.all() else batch.advance(rows[~ended], actions[~ended])

    for _ in range(60):
        actions = np.array([combined_batch.action_space.sample() for _ in rows])
        start, step = reset_and_advance(separate_batch)
        combined_step = combined_batch.advance_or_reset(actions, ended)
        if combined_step is None:
            reset_and_advance(combined_batch)
        else:
            native_reset_count += ended.any()
            outcome = (
                combined_step.obs,
                combined_step.info,
                combined_step.reward,
                combined_step.terminated,
                combined_step.truncated,
            )
            if start:
                assert_equal(take_rows(outcome, ended), (start.obs, start.info, 0, 0, 0))
            if step:
                assert_trees_equal(
                    take_rows(outcome, ~ended), (step.obs, step.info, step.reward, step.terminated, step.truncated)
                )
        advanced = ~ended
        ended = np.zeros(4, bool)
        ended[advanced] = step.get_episode_over() if step else False
    assert native_reset_count or limit < 20


@pytest.mark.parametrize(
    ("task", "noop_action", "default_limit"),
    [make_new_envpool_param("MazeEasy-v0", 4, 500), ("Maze-v0", 0, 100), ("RubiksCube-partly-scrambled-v0", 0, 20)],
)
def test_builtin_limit_truncates_and_can_only_be_lowered(task, noop_action, default_limit):
    for limit in (None, default_limit, default_limit - 1):
        outcome = run_first_episode(task, noop_action, default_limit, max_episode_steps=limit)
        assert outcome == (limit or default_limit, False, True)
    for options in [
        {"max_episode_steps": default_limit + 1},
        {"max_episode_steps": default_limit, "addl_repeat_count": 1},
    ]:
        with pytest.raises(ValueError, match=f"max_episode_steps.* at most {default_limit}"):
            call_to_run(f"Envpool_{task}", **options)


@pytest.mark.parametrize(
    ("task", "default_limit", "config"),
    [
        ("ParkingActionRepeat-v0", 20, {}),
        ("LaneKeeping-v0", 200, {}),
        ("Sokoban-v0", 120, {}),
        ("MiniGrid-Empty-5x5-v0", 100, {}),
        ("BabyAI-GoToRedBall-v0", 64, {}),
        ("FetchReach-v1", 50, {}),
        make_new_envpool_param("DmcCmuHumanoidGoToTarget-v1", 2, {"time_limit": 0.05}),
    ],
)
def test_longer_limit_replaces_default_limit(task, default_limit, config):
    noop_action = 6 if "BabyAI" in task else 0
    outcome = run_first_episode(task, noop_action, default_limit, env_specific_kwargs=config)
    assert outcome == (default_limit, False, True)
    longer_limit = default_limit + 3
    outcome = run_first_episode(
        task, noop_action, longer_limit, env_specific_kwargs=config, max_episode_steps=longer_limit
    )
    assert outcome == (longer_limit, False, True)


@pytest.mark.parametrize("task", ["Play2048-v1", "Game2048-v1", "TSP-v1", "Catch-v0"])
def test_task_without_default_limit_accepts_any_limit(task):
    for limit in (5000, None):
        with vectorized(f"Envpool_{task}", 0, max_episode_steps=limit) as envs:
            assert envs.get_attr("max_episode_steps") == (limit or 2**31 - 1,)


def test_terminal_state_on_last_step_is_terminated_and_truncated():
    length = run_first_episode("CartPole-v1", 0, 30)[0]
    assert run_first_episode("CartPole-v1", 0, 30, max_episode_steps=length) == (length, True, True)
    assert run_first_episode("CartPole-v1", 0, 30, max_episode_steps=length - 1) == (length - 1, False, True)
    with vectorized("Envpool_MiniGrid-Empty-5x5-v0", 0, max_episode_steps=5) as envs:
        envs.reset()
        _, reward, terminated, truncated, _ = [envs.step([action]) for action in (2, 2, 1, 2, 2)][-1]
    assert reward[0] > 0
    assert terminated[0]
    assert truncated[0]


def test_doom_loads_custom_files_from_working_directory(tmp_path, monkeypatch):
    from envfactory.simulators.envpool.private import get_default_settings

    monkeypatch.chdir(tmp_path)
    defaults = get_default_settings("Basic-v1")
    files = {key: shutil.copy(defaults[key], f"custom.{key[:3]}") for key in ("cfg_path", "wad_path")}
    with vectorized("Envpool_VizdoomCustom-v1", 5, env_specific_kwargs=files) as envs:
        assert_equal(envs.reset()[0], make_reference_pool("Basic-v1").reset()[0])


@skip_if_missing("mujoco")
def test_custom_xml_file_is_loaded_even_with_builtin_name(tmp_path, monkeypatch):
    """Without gravity the pole does not fall."""
    monkeypatch.chdir(tmp_path)
    models = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"
    Path("inverted_pendulum.xml").write_text((models / "inverted_pendulum.xml").read_text().replace("-9.81", "0"))
    config = {"xml_file": "./inverted_pendulum.xml"}
    assert run_first_episode("InvertedPendulum-v5", 0, 100, env_specific_kwargs=config) is None
    assert run_first_episode("InvertedPendulum-v5", 0, 100)[1]
    with pytest.raises(ValueError, match="xml_file with the sizes"):
        vectorized("Mujoco_InvertedPendulum-v5", env_specific_kwargs={"xml_file": models / "hopper.xml"})


@pytest.mark.parametrize(
    ("task", "config", "message"),
    [
        ("VizdoomCustom-v1", {}, "needs a cfg_path"),
        ("Basic-v1", {"wad_path": "absent.wad"}, "wad_path.*does not exist"),
        ("FetchReach-v1", {"xml_file": "./fetch/reach.xml"}, "xml_file.*does not exist"),
        ("Basic-v1", {"episodic_life": True}, "episodic_life=True is not supported"),
        ("Pong-v5", {"zero_discount_on_life_loss": True}, "not supported"),
        ("CartPole-v1", {"render_camera_id": 1}, "no cameras"),
        make_new_envpool_param("Craftax-Symbolic-v1", {"auto_reset": True}, "auto_reset=True is not supported"),
    ],
)
def test_unusable_setting_is_rejected(task, config, message):
    with pytest.raises(ValueError, match=message):
        call_to_run(f"Envpool_{task}", env_specific_kwargs=config)


@NEW_ENVPOOL
def test_craftax_final_obs_has_dead_player():
    health = -10
    with vectorized("Envpool_Craftax-Classic-Symbolic-AutoReset-v1", 0) as envs:
        first, info = envs.reset()
        while "final_obs" not in info:
            obs, *_, info = envs.step([0])
    assert info["final_obs"][0][health] < obs[0][health] == first[0][health]


@pytest.mark.parametrize("task", ["Game2048-v1", "Maze-v0"])
def test_jumanji_frames_match_reference_pool(task):
    pool = make_reference_pool(task, 2, render_mode="rgb_array")
    with vectorized(f"Envpool_{task}", 5, 2, sensors=["rgb"], autoreset_mode="disabled") as envs:
        envs.reset()
        pool.reset()
        pool.step(np.array([1, 2]))
        assert_equal(envs.step([1, 2])[0]["rgb"], pool.render([0, 1]))


def test_envpool_private_api_is_unchanged():
    """If this fails, a new envpool has moved something that private.py uses."""
    from envfactory.simulators.envpool.private import NativePool, get_registration

    assert get_registration("Ant-v5") == ("mujoco.gym", "GymAnt")
    task = "MiniGrid-Empty-5x5-v0"
    ids = np.arange(2, dtype=np.int32)
    actions = np.array([1, 2], np.int32)
    native = NativePool(make_reference_pool(task, 2))
    public = make_reference_pool(task, 2, render_mode="rgb_array")
    np.testing.assert_equal(native.get_observations(native.reset(ids)), public.reset()[0])
    native.send(ids, actions)
    state = native.recv()
    obs, reward, *_ = public.step(actions)
    np.testing.assert_equal((native.get_observations(state), state[native.keys.index("reward")]), (obs, reward))
    assert {"done", "trunc", "elapsed_step"} < set(native.keys)
    np.testing.assert_array_equal(native.render(ids, (0, 0), -1), public.render(ids))
