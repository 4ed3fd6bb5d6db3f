"""Results equal those of Gymnasium's SyncVectorEnv and of dm_control, byte for byte and on every backend."""

import copy
import pickle
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, skip_if_missing
from toys import NESTED_SPACE, VARIABLE_SIZE_SPACE, Sampler

from envfactory import call_to_run, vectorized

ENVPOOL = skip_if_missing("envpool")
MUJOCO = skip_if_missing("mujoco")
DM = skip_if_missing("dm_control")
DOOM = skip_if_missing("vizdoom")
ALE = skip_if_missing("ale_py")
NEW_ENVPOOL = pytest.mark.skipif(sys.version_info < (3, 12), reason="its envpool lacks mjlab, and needs Qt for Procgen")
SIMULATOR_IDS = [
    "Gym_CartPole-v1",
    pytest.param("Gym_ALE/Breakout-v5", marks=ALE),
    pytest.param("Atari_ALE/Breakout-v5", marks=ENVPOOL),
    pytest.param("Mujoco_Hopper", marks=ENVPOOL),
    pytest.param("Envpool_BigfishEasy-v0", marks=[ENVPOOL, NEW_ENVPOOL]),
    pytest.param("dm_reacher.easy", marks=DM),
    pytest.param("Doom_HealthGathering", marks=DOOM),
]


def remove_added_info(results):
    def filter_info(info):
        return {
            key: filter_info(value) if key == "final_info" else value
            for key, value in info.items()
            if "episode" not in key and "is_first" not in key
        }

    return [(*result[:-1], filter_info(result[-1])) for result in results]


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", pytest.param("Hopper-v5", marks=MUJOCO)]
)
def test_equals_sync_vector_env(env_id, mode):
    reference_envs = SyncVectorEnv([lambda: gymnasium.make(env_id)] * 3, autoreset_mode=AutoresetMode[mode.upper()])
    with vectorized(env_id, 7, 3, autoreset_mode=mode, num_workers=2) as envs:
        assert envs.observation_space == reference_envs.observation_space
        assert envs.action_space == reference_envs.action_space
        assert_trees_equal(remove_added_info(collect_rollout(envs, 220)), collect_rollout(reference_envs, 220, seed=7))


@MUJOCO
def test_box_actions_keep_their_precision_and_are_not_clipped():
    actions = np.random.default_rng(0).normal(0, 3, (2, 6))
    reference_envs = SyncVectorEnv([lambda: gymnasium.make("HalfCheetah-v5")] * 2)
    reference_envs.reset(seed=0)
    with vectorized("HalfCheetah-v5", 0, 2, backend="process") as envs:
        envs.reset()
        assert_trees_equal(envs.step(actions)[:4], reference_envs.step(actions)[:4])


@pytest.mark.parametrize("backend", ["inline", "process"])
@pytest.mark.parametrize(
    "space", [NESTED_SPACE, VARIABLE_SIZE_SPACE, gymnasium.spaces.Text(5)], ids=["nested", "unsized", "text"]
)
def test_any_space_has_the_layout_of_sync_vector_env(space, backend):
    def make_env():
        return Sampler(copy.deepcopy(space), space)

    reference_envs = SyncVectorEnv([make_env] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    with vectorized(make_env, 1, 3, backend=backend, num_workers=2) as envs:
        results = collect_rollout(envs, 20)
        assert all(envs.observation_space.contains(result[0]) for result in results)
    assert_trees_equal(remove_added_info(results), collect_rollout(reference_envs, 20, seed=1))


@DM
@pytest.mark.parametrize(
    "task", ["cheetah.run", "walker.walk", "cartpole.swingup", "lqr.lqr_2_1", "manipulator.bring_ball"]
)
def test_equals_dm_control(task):
    from envfactory.simulators.dm_control.env import suite

    reference_env = suite.load(*task.split("."), {"random": 4})
    with vectorized(f"dm_{task}", 0, autoreset_mode="next_step") as envs:
        obs = envs.reset(seed=4)[0]
        time_step = reference_env.reset()
        for _ in range(1005 if task == "cheetah.run" else 50):
            flat = np.concatenate([np.ravel(part) for part in time_step.observation.values()])
            assert_trees_equal(obs[0], flat.astype(np.float32))
            actions = np.clip(envs.action_space.sample(), -1, 1)
            obs, reward, terminated, truncated, _ = envs.step(actions)
            time_step = reference_env.step(actions[0])
            assert (reward[0], terminated[0], truncated[0]) == (time_step.reward or 0, False, time_step.last())


@DM
@pytest.mark.parametrize("limit", [None, "5", -1, np.nan])
def test_invalid_dm_time_limit_is_rejected(limit):
    with pytest.raises((TypeError, ValueError), match="time_limit must be"):
        call_to_run("dm_cartpole.swingup", env_specific_kwargs={"time_limit": limit})


@DM
def test_every_dm_task_reward_matches_dm_control():
    from envfactory.simulators.dm_control.env import suite

    for domain, task in [*suite.BENCHMARKING, ("quadruped", "escape"), ("stacker", "stack_2")]:
        with vectorized(f"dm_{domain}.{task}", 0) as envs:
            envs.reset()
            (env,) = envs.get_attr("dm_env")
            for _ in range(30):
                assert envs.step(envs.action_space.sample())[1][0] == env.task.get_reward(env.physics), (domain, task)


@DM
def test_dm_control_private_api_is_unchanged():
    from envfactory.simulators.dm_control import private
    from envfactory.simulators.dm_control.env import suite

    env = suite.load("walker", "walk", {"time_limit": 5})
    assert (private.get_substep_count(env), private.get_step_limit(env)) == (10, 200)


@pytest.mark.parametrize("env_id", SIMULATOR_IDS)
def test_results_are_independent_of_backend_and_worker_count(env_id):
    def collect_results(**backend_options):
        with vectorized(
            env_id, 3, 3, num_val_processes=1, max_episode_steps=40, frame_stack=2, **backend_options
        ) as envs:
            return collect_rollout(envs, 90)

    assert_trees_equal(
        collect_results(backend="process", num_workers=2), collect_results(backend="inline", num_workers=1)
    )


@pytest.mark.parametrize("env_id", SIMULATOR_IDS)
def test_seed_determines_rollout(env_id):
    with vectorized(env_id, 3, 2, backend="inline", addl_repeat_count=1) as envs:
        built_with_3 = collect_rollout(envs, 25)
        first = collect_rollout(envs, 25, seed=4)
        again = collect_rollout(envs, 25, seed=4)
        assert_trees_equal(first, again)
        assert_trees_equal(collect_rollout(envs, 25, seed=3), built_with_3)
        envs.reset(seed=3)
        history = [envs.step(np.stack([envs.single_action_space.sample()] * 2))[0] for _ in range(30)]
        assert any((obs[0] != obs[1]).any() for obs in history), "the envs must differ"
    assert_trees_equal(first[0][0][0], built_with_3[0][0][1])  # Env 0 with seed 4 equals env 1 with seed 3.


def test_unseeded_runs_differ_and_can_be_repeated():
    with (
        vectorized("CartPole-v1") as envs,
        vectorized("CartPole-v1") as other_envs,
        vectorized("CartPole-v1", envs.seed) as repeated_envs,
    ):
        assert_trees_equal(envs.action_space.sample(), repeated_envs.action_space.sample())
        obs = envs.reset()[0]
        assert_trees_equal(obs, repeated_envs.reset()[0])
        assert (obs != other_envs.reset()[0]).any()


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("env_id", SIMULATOR_IDS)
def test_call_to_run_env_equals_sub_environment(env_id, rank):
    options = {"num_envs": 3, "num_val_processes": 1, "max_episode_steps": 60, "add_timestep": True}
    env_fn = pickle.loads(pickle.dumps(call_to_run(env_id, 3, rank, **options)))
    reference_envs = SyncVectorEnv([env_fn], autoreset_mode=AutoresetMode.SAME_STEP)

    def take_row(tree, index):
        return {key: value[index] for key, value in tree.items()} if isinstance(tree, dict) else tree[index]

    with vectorized(env_id, 3, backend="inline", **options) as envs:
        assert_trees_equal(take_row(reference_envs.reset()[0], 0), take_row(envs.reset()[0], rank))
        for _ in range(130):
            actions = envs.action_space.sample()
            actual = envs.step(actions)
            expected = reference_envs.step(actions[[rank]])
            assert_trees_equal(
                [take_row(value, 0) for value in expected[:4]], [take_row(value, rank) for value in actual[:4]]
            )
    reference_envs.close()


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("env_id", SIMULATOR_IDS)
def test_call_to_run_env_passes_gymnasium_check_env(env_id):
    with call_to_run(env_id, 0, render_mode="rgb_array")() as env:
        check_env(env)
        assert env.render().shape[2] == 3
