"""Several tasks in one vector env: Box bounds that differ, and the sensor `task_id`."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, continue_rollout, skip_if_missing
from toys import Counter, Sampler

from envfactory import EnvError, call_to_run, train_test, transforms, vectorized

SHARDINGS = [{"backend": "inline"}, {"backend": "process", "num_workers": 2}]


class BoundedEnv(Sampler):
    def __init__(self, high=1.0, max_action=1.0, dtype=np.float32, size=2):
        observation_space = spaces.Dict(x=spaces.Box(high - 2, high, (size,), dtype), level=spaces.Discrete(3))
        super().__init__(observation_space, spaces.Box(-max_action, max_action, (1,)))


def get_bounds_by_rank(rank):
    return {"high": rank + 1.0}


def make_tasks(**second_settings):
    return [BoundedEnv, functools.partial(BoundedEnv, **second_settings)]


def test_observation_space_covers_the_bounds_of_all_tasks():
    with vectorized(make_tasks(high=5.0), 0, 2, backend="inline") as envs:
        assert envs.single_observation_space == spaces.Dict(x=spaces.Box(-1, 5, (2,)), level=spaces.Discrete(3))
        assert all(envs.observation_space.contains(result[0]) for result in collect_rollout(envs, 10))


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_observation_space_covers_the_bounds_of_all_ranks(sharding):
    with vectorized(BoundedEnv, 0, 4, env_specific_kwargs=get_bounds_by_rank, frame_stack=2, **sharding) as envs:
        assert envs.single_observation_space["x"] == spaces.Box(-1, 4, (2, 2))
        assert all(envs.observation_space.contains(result[0]) for result in collect_rollout(envs, 10))


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_transforms_get_each_envs_own_bounds_and_continue_from_a_checkpoint(sharding):
    transform = transforms.independent({"x": transforms.compose(transforms.add_noise(0.5), transforms.rescale)})
    options = {"env_specific_kwargs": get_bounds_by_rank, "preprocessing_fn": transform, "sensors": ["x"]}
    with vectorized(BoundedEnv, 0, 4, **options, **sharding) as envs:
        obs, _ = envs.reset(seed=5)
        data = envs.checkpoint()
        expected = continue_rollout(envs, 10)
        envs.restore(data)
        assert_trees_equal(continue_rollout(envs, 10), expected)
    for rank in range(4):
        with call_to_run(BoundedEnv, 0, rank, num_envs=4, **options)() as env:
            assert_trees_equal(env.reset(seed=5 + rank)[0]["x"], obs["x"][rank])


def test_failing_transform_names_its_rank():
    def prepare_transform(space):
        return (lambda obs: obs if space["x"].high[0] < 3 else 1 / 0), space

    options = {"env_specific_kwargs": get_bounds_by_rank, "preprocessing_fn": prepare_transform}
    with vectorized(BoundedEnv, 0, 3, backend="inline", **options) as envs, pytest.raises(EnvError) as raised:
        envs.reset()
    assert list(raised.value.ranks) == [2]
    assert "ZeroDivisionError" in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "message", "fix"),
    [
        ({"max_action": 0.4}, r"action space.*Box\(-0.4, 0.4.*rescale_actions=True", {"rescale_actions": True}),
        ({"dtype": np.float64}, r"observation space.*transforms.cast", {"preprocessing_fn": transforms.cast("f4")}),
        ({"size": 3}, r"observation space.*\(3,\).*sensors=", {"sensors": ["level"]}),
    ],
)
def test_error_names_the_space_and_a_fix_that_works(settings, message, fix):
    with pytest.raises(ValueError, match=message):
        vectorized(make_tasks(**settings), 0, 2, backend="inline")
    with vectorized(make_tasks(**settings), 0, 2, backend="inline", **fix) as envs:
        assert envs.observation_space.contains(collect_rollout(envs, 10)[-1][0])


@pytest.mark.parametrize(
    ("name", "message"),
    [("max_action", "action space.*rank 1 has Box.*rescale_actions=True"), ("size", "observation space.*rank 1 has")],
)
def test_error_names_the_space_and_the_rank(name, message):
    with pytest.raises(ValueError, match=message):
        vectorized(BoundedEnv, 0, 2, env_specific_kwargs=lambda rank: {name: rank + 1}, backend="inline")


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_task_id_is_the_one_hot_index_in_the_list(mode):
    options = {"num_val_processes": 3, "replica": 1, "autoreset_mode": mode, "gae_gamma": 0.9, "backend": "inline"}
    expected = np.eye(3, dtype=np.float32)[[0, 0, 1, 1, 2, 2, 0, 1, 2]]
    with vectorized([Counter] * 3, 0, 9, sensors=["DEFAULT", "task_id"], **options) as envs:
        assert "task_id" in envs.sensor_names
        assert envs.single_observation_space["task_id"] == spaces.Box(0, 1, (3,))
        results = collect_rollout(envs, 4)
        assert_trees_equal(envs.step([0, 0], [8, 2])[0]["task_id"], expected[[8, 2]])
    assert_trees_equal([result[0]["task_id"] for result in results], [expected] * len(results))
    if mode == "same_step":
        assert_trees_equal([obs["task_id"] for obs in results[3][4]["final_obs"]], list(expected))


def test_task_id_is_per_env_in_a_batch_of_several_entries_and_in_the_test_env():
    options = {"sensors": {"task": {"type": "task_id"}}, "env_specific_kwargs": lambda rank: {"length": rank + 1}}
    train, test = train_test([Counter, Counter], 0, 4, 2, backend="inline", **options)
    with train, test:
        assert train.reset()[0]["task"].argmax(1).tolist() == [0, 0, 1, 1]
        assert test.reset()[0]["task"].argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("env_ids", "sensor"),
    [
        pytest.param(["Gym_CartPole-v1", "Envpool_CartPole-v1"], "DEFAULT", marks=skip_if_missing("envpool")),
        pytest.param(["Gym_Hopper-v5", "Gym_Hopper-v5"], "DEFAULT", marks=skip_if_missing("mujoco")),
        pytest.param(["dm_cartpole.balance", "dm_cartpole.swingup"], "position", marks=skip_if_missing("dm_control")),
        pytest.param(["Atari_Pong"], "DEFAULT", marks=skip_if_missing("envpool")),
        pytest.param(["Doom_Basic"], "rgb", marks=skip_if_missing("vizdoom")),
    ],
)
def test_task_id_changes_no_other_sensor(env_ids, sensor):
    def step_once(sensors):
        with vectorized(env_ids, 0, len(env_ids), sensors=sensors, backend="inline") as envs:
            return collect_rollout(envs, 1)[1][0]

    expected = step_once([sensor]) | {"task_id": np.eye(len(env_ids), dtype=np.float32)}
    assert_trees_equal(step_once([sensor, "task_id"]), expected)


def test_own_entry_named_task_id_takes_precedence():
    with vectorized(functools.partial(Sampler, spaces.Dict(task_id=spaces.Discrete(7))), sensors=["task_id"]) as envs:
        assert envs.single_observation_space["task_id"] == spaces.Discrete(7)


def test_state_with_a_task_id_loads_only_into_its_entry():
    with vectorized([Counter, Counter], 0, 4, sensors=["DEFAULT", "task_id"], backend="inline") as envs:
        envs.reset()
        state = envs.get_state([2])[0]
        assert envs.set_state(state, [3])["task_id"].tolist() == [[0, 1]]
        with pytest.raises(ValueError, match="task index is 1, but this env's is 0"):
            envs.set_state(state, [0])
