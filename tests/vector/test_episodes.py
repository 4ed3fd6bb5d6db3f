"""Episode ends, resets, subsets, infos and the options that shape a step."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import vector as vector_wrappers
from support import AUTORESET_MODES, LOCAL_BACKENDS, assert_trees_equal, collect_rollout, read_log_rows, skip_if_missing
from toys import Counter, VariableInfoEnv

from envfactory import EnvError, call_to_run, vectorized

parametrize_backends = pytest.mark.parametrize("backend", LOCAL_BACKENDS)
parametrize_modes = pytest.mark.parametrize("mode", AUTORESET_MODES)


@parametrize_backends
@parametrize_modes
def test_three_steps_log_return_three_and_length_three(mode, backend, tmp_path):
    steps = 39 if mode == "next_step" else 30
    with vectorized(Counter, 0, 2, tmp_path, vis_interval=None, autoreset_mode=mode, backend=backend) as envs:
        ends = [result[-1]["episode"] for result in collect_rollout(envs, steps) if "episode" in result[-1]]
    assert [(end["r"].tolist(), end["l"].tolist()) for end in ends] == [([3, 3], [3, 3])] * 10
    assert [(row["r"], row["l"], row["truncated"]) for row in read_log_rows(tmp_path)] == [(3, 3, 0)] * 20


@parametrize_backends
@parametrize_modes
def test_reset_after_episode_end_does_not_drop_the_next_action(mode, backend):
    with vectorized(Counter, 0, 2, autoreset_mode=mode, backend=backend) as envs:
        envs.reset()
        assert [envs.step([0, 0])[2].all() for _ in range(3)] == [False, False, True]
        envs.reset()
        assert envs.step([4, 2])[0][:, :2].tolist() == [[1, 4], [1, 2]]


@parametrize_backends
@parametrize_modes
def test_masked_reset_leaves_other_envs_unchanged(mode, backend):
    with vectorized(Counter, 0, 3, autoreset_mode=mode, backend=backend, num_workers=2) as envs:
        envs.reset()
        before = envs.step([1, 1, 1])[0]
        options = {"reset_mask": np.array([False, True, False]), "level": 2}
        obs, info = envs.reset(options=options)
        assert list(options) == ["reset_mask", "level"]
        assert_trees_equal(obs[[0, 2]], before[[0, 2]])
        assert obs[1, 0] == 0 and info["_began"].tolist() == [False, True, False]
        assert envs.get_attr("options") == (None, {"level": 2}, None)
        envs.step([0, 0, 0])
        assert envs.step([0, 0, 0])[4]["episode"]["l"].tolist() == [3, 0, 3]


def test_with_autoreset_disabled_an_ended_env_cannot_step():
    with vectorized(
        Counter, 0, 2, env_specific_kwargs={"length": 1}, autoreset_mode="disabled", backend="inline"
    ) as envs:
        envs.reset()
        envs.step([0], env_ids=[1])
        with pytest.raises(ValueError, match=r"Envs \[1\] have ended"):
            envs.step([0, 0])
        assert envs.step([2], env_ids=[0])[0][0, 1] == 2


@parametrize_backends
def test_subset_results_follow_the_order_of_env_ids(backend):
    with vectorized(Counter, 0, 4, env_specific_kwargs={"length": 2}, backend=backend, num_workers=2) as envs:
        tags = envs.reset()[0][:, 2]
        envs.step([1], env_ids=[3])
        obs, _, terminated, _, info = envs.step([4, 2, 3], env_ids=[3, 0, 2])
        assert terminated.tolist() == info["_episode"].tolist() == info["_final_obs"].tolist() == [True, False, False]
        assert info["final_obs"][0].tolist() == [2, 4, tags[3]] and info["final_info"]["n"][0] == 2
        assert obs[1:].tolist() == [[1, 2, tags[0]], [1, 3, tags[2]]]
        assert envs.get_attr("steps") == (1, 0, 1, 0)


@parametrize_backends
def test_returned_arrays_can_be_modified_safely(backend):
    def collect_results(overwrite):
        step_results = []
        with vectorized(Counter, 0, 2, frame_stack=2, backend=backend) as envs:
            envs.reset()
            for _ in range(8):
                *arrays, info = envs.step([1, 2])
                step_results.append([array.copy() for array in arrays] if overwrite else arrays)
                if overwrite:
                    for array in [*arrays, *info.get("final_obs", ()), *info.get("episode", {}).values()]:
                        array[:] = 1
        return step_results

    assert_trees_equal(collect_results(overwrite=True), collect_results(overwrite=False))


@pytest.mark.parametrize(("backend", "workers"), [("inline", 1), ("process", 2), ("process", 5)])
def test_infos_keep_their_values(backend, workers):
    with vectorized(VariableInfoEnv, 0, 5, backend=backend, num_workers=workers) as envs:
        envs.reset()
        info = envs.step(np.arange(5))[4]
    assert_trees_equal(info["x"], np.array([0, 0.75, 0, 0, 0]))
    assert info["_x"].tolist() == [True, True, False, False, False]
    assert info["_deep"].tolist() == [False, True, True, False, False]
    assert info["deep"]["a"][1] == 1 and info["deep"]["b"].tolist() == [None, None, "text", None, None]
    assert [value.shape for value in info["v"][3:]] == [(2,), (3,)]


@parametrize_backends
def test_call_and_attributes(backend):
    with vectorized(Counter, 0, 3, backend=backend, num_workers=2) as envs:
        envs.set_attr("length", [1, 2, 3])
        assert envs.call("add", 10, b=100) == (111, 112, 113)
        envs.set_attr("length", 9, env_ids=[2, 0])
        assert envs.get_attr("length") == (9, 2, 9)
        assert envs.call_each([1, 0], "length", None) == (2, 9)
        with pytest.raises(AttributeError, match="nothing"):
            envs.get_attr("nothing")
        with pytest.raises(TypeError, match="argument"):
            envs.call("add")
        with pytest.raises(ValueError, match="each of the 3"):
            envs.set_attr("length", [1])
        assert envs.reset()[0].shape == (3, 3)


def test_calls_out_of_order_are_rejected():
    envs = vectorized(Counter, 0, 2, backend="process")
    with pytest.raises(ValueError, match=r"reset\(\)"):
        envs.step([0, 0])
    envs.reset()
    with pytest.raises(ValueError, match="step_async"):
        envs.step_wait()
    actions = np.array([1, 2])
    envs.step_async(actions)
    actions[:] = 0
    with pytest.raises(ValueError, match="in progress"):
        envs.step_async(actions)
    assert envs.step_wait()[0][:, 1].tolist() == [1, 2]
    envs.step_async(actions)
    assert envs.reset()[0][:, 0].tolist() == [0, 0]
    envs.close()
    envs.close()
    with pytest.raises(ValueError, match="closed"):
        envs.step(actions)


def test_repeat_sums_rewards_and_stops_at_the_end():
    with vectorized(Counter, 0, addl_repeat_count=2, env_specific_kwargs={"length": 7}) as envs:
        results = collect_rollout(envs, 3)[1:]
    assert [result[1][0] for result in results] == [3, 3, 1]
    assert (results[2][4]["episode"]["l"][0], results[2][4]["final_obs"][0][0]) == (3, 7)


@skip_if_missing("envpool")
def test_repeat_on_a_pool_equals_single_steps():
    with (
        vectorized("Mujoco_Hopper", 0, 4, addl_repeat_count=2) as repeated,
        vectorized("Mujoco_Hopper", 0, 4) as single,
    ):
        obs = single.reset()[0]
        repeated.reset()
        for _ in range(40):
            actions = repeated.action_space.sample()
            total = np.zeros(4)
            running_ids = np.arange(4)
            for _ in range(3):
                if len(running_ids):
                    obs[running_ids], reward, terminated, _, _ = single.step(actions[running_ids], running_ids)
                    total[running_ids] += reward
                    running_ids = running_ids[~terminated]
            assert_trees_equal(repeated.step(actions)[:2], (obs, total))


@skip_if_missing("dm_control")
def test_repeat_four_on_dm_cartpole_gives_250_steps():
    with vectorized("dm_cartpole.balance", 0, addl_repeat_count=3) as envs:
        envs.reset()
        results = [envs.step([[0.0]]) for _ in range(250)]
    assert [bool(result[3][0]) for result in results] == [False] * 249 + [True]
    assert 3.9 < max(result[1][0] for result in results) <= 4


@pytest.mark.parametrize(
    ("env_id", "limit"),
    [
        ("Pendulum-v1", 150),
        (lambda: gymnasium.make("Pendulum-v1"), 150),
        pytest.param("Envpool_Pendulum-v1", 150, marks=skip_if_missing("envpool")),
        pytest.param("dm_pendulum.swingup", 600, marks=skip_if_missing("dm_control")),
    ],
)
def test_max_episode_steps_replaces_the_limit_and_counts_agent_steps(env_id, limit):
    with vectorized(env_id, 0, max_episode_steps=limit, addl_repeat_count=1) as envs:
        results = collect_rollout(envs, 2 * limit)[1:]
    assert [n for n, result in enumerate(results, 1) if result[3][0]] == [limit, 2 * limit]
    assert not any(result[2][0] for result in results)


def test_stack_and_timestep_apply_to_the_last_observation_too():
    def select_first_entry(space):
        return (lambda obs: obs[:1] * 10), gymnasium.spaces.Box(0, 100, (1,))

    with vectorized(Counter, 0, preprocessing_fn=select_first_entry, frame_stack=3, add_timestep=True) as envs:
        results = collect_rollout(envs, 3)
    assert results[1][0]["DEFAULT"][0].ravel().tolist() == [0, 0, 10]
    last = results[3][4]["final_obs"][0]
    first = results[3][0]
    assert (last["DEFAULT"].ravel().tolist(), last["timestep"].tolist()) == ([10, 20, 30], [3])
    assert (first["DEFAULT"].ravel().tolist(), first["timestep"].tolist()) == ([0, 0, 0], [[0]])
    with vectorized(Counter, 0, add_timestep=True) as envs:
        assert collect_rollout(envs, 2)[2][0][0, 3] == 2


@parametrize_backends
def test_wrappers_run_below_action_repeat_and_logs_keep_the_raw_reward(backend):
    wrappers = [lambda env, rank: gymnasium.wrappers.TransformReward(env, lambda reward: reward * 10 + rank)]
    with vectorized(Counter, 0, 2, addl_repeat_count=1, wrappers=wrappers, backend=backend) as envs:
        results = collect_rollout(envs, 2)
    assert [result[1].tolist() for result in results[1:]] == [[20, 22], [10, 11]]
    assert results[2][4]["episode"]["r"].tolist() == [3, 3]


def halve_observation(space):
    if isinstance(space, gymnasium.spaces.Dict):
        return (lambda obs: obs), space
    return (lambda obs: obs / 2), gymnasium.spaces.Box(-np.inf, np.inf, space.shape)


OPTIONS = {
    "add_timestep": True,
    "sensors": ["mine"],
    "addl_repeat_count": 1,
    "preprocessing_fn": halve_observation,
    "num_val_processes": 1,
    "gae_gamma": 0.9,
    "frame_stack": 2,
    "autoreset_mode": "next_step",
    "record_rollouts": True,
}


@pytest.mark.parametrize(
    "env_id",
    [
        "CartPole-v1",
        "FrozenLake-v1",
        pytest.param("Mujoco_Hopper", marks=skip_if_missing("envpool")),
        pytest.param("Atari_Pong", marks=skip_if_missing("envpool")),
        pytest.param("dm_cartpole.swingup", marks=skip_if_missing("dm_control")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Casting input x")  # a Box of shape () has NumPy scalars as its single values
def test_every_pair_of_options_stays_in_the_declared_space(env_id):
    pairs = list(itertools.combinations(OPTIONS, 2))
    if "Atari" in env_id:  # It is slow to start.
        pairs = [pair for pair in pairs if "sensors" in pair]
    for pair in pairs:
        with vectorized(
            env_id, 0, 2, max_episode_steps=2, backend="inline", **{name: OPTIONS[name] for name in pair}
        ) as envs:
            for obs, *_, info in collect_rollout(envs, 4):
                assert envs.observation_space.contains(obs), pair
                finals = [last for last in info.get("final_obs", ()) if last is not None]
                assert all(map(envs.single_observation_space.contains, finals)), pair


def test_gymnasiums_vector_wrappers_work_on_top():
    with vectorized("CartPole-v1", 0, 2, max_episode_steps=2) as envs:
        infos = collect_rollout(vector_wrappers.DictInfoToList(vector_wrappers.NormalizeReward(envs)), 2)[2][4]
    assert [info["episode"]["l"] for info in infos] == [2, 2]


def test_single_env_exposes_attributes_of_its_env():
    with call_to_run(Counter, 0)() as env:
        env.set_wrapper_attr("length", 5)
        assert env.get_wrapper_attr("add")(1) == 6
        assert not env.has_wrapper_attr("nothing")


def test_reset_finishes_the_pending_step_on_every_backend(tmp_path):
    def reset_during_step(backend):
        options = {"max_episode_steps": 1, "vis_interval": None, "backend": backend, "num_workers": 2}
        with vectorized("CartPole-v1", 0, 4, tmp_path / backend, **options) as envs:
            envs.reset()
            envs.step_async([1] * 4)
            obs = envs.reset()[0]
        assert len(read_log_rows(tmp_path / backend)) == 4
        return obs

    assert_trees_equal([reset_during_step("auto"), reset_during_step("process")], [reset_during_step("inline")] * 2)


def test_a_list_in_the_last_info_survives_the_reset():
    class PathRecordingEnv(Counter):
        def reset(self, **arguments):
            vars(self).setdefault("path", []).clear()
            return super().reset(**arguments)

        def step(self, action):
            self.path.append(1)
            return *super().step(action)[:4], {"path": self.path}

    with vectorized(PathRecordingEnv) as envs:
        results = collect_rollout(envs, 3)
    assert (results[1][4]["path"][0], results[3][4]["final_info"]["path"][0]) == ([1], [1, 1, 1])


def test_a_reward_of_none_is_an_error():
    with vectorized(lambda: gymnasium.wrappers.TransformReward(Counter(), lambda reward: None)) as envs:
        envs.reset()
        with pytest.raises(EnvError):
            envs.step([0])


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_no_array_or_list_is_shared_between_envs_or_with_the_user(backend):
    with vectorized(Counter, 0, 2, backend=backend, num_workers=1) as envs:
        weights = np.ones(2)
        goals = [1, 2]
        envs.set_attr("weights", weights)
        envs.reset(options={"goals": goals})
        weights *= 5
        goals.clear()
        envs.get_attr("weights")[0][:] = 7
        assert np.array(envs.get_attr("weights")).tolist() == [[1, 1]] * 2
        assert envs.get_attr("options") == ({"goals": [1, 2]},) * 2
