"""The keys `type` and `fields` of a sensor's spec."""

import numpy as np
import pytest
from batched_support import compare_rollouts, make_env_pair, parametrize_env_ids
from support import assert_trees_equal, collect_rollout, skip_if_missing
from toys import Counter

import envfactory

SMALL = {"size": (24, 32)}


def make_case(env_id, module, *sensor_types):
    return pytest.param(env_id, sensor_types, marks=skip_if_missing(module), id=env_id)


def collect_observations(env_id, sensors):
    with envfactory.vectorized(env_id, 0, 1, sensors=sensors, backend="inline") as envs:
        return [result[0] for result in collect_rollout(envs, 2)]


@pytest.mark.parametrize(
    ("env_id", "sensor_types"),
    [
        make_case("dm_cartpole.balance", "dm_control", "rgb", "depth", "segmentation"),
        make_case("Gym_Pendulum-v1", "pygame", "color"),
        make_case("Atari_Pong", "envpool", "rgb"),
        make_case("Doom_Basic", "vizdoom", "rgb", "depth", "segmentation"),
        make_case("Indoor_PointNav", "trimesh", "rgb", "depth"),
    ],
)
def test_a_renamed_sensor_gives_the_same_readings(env_id, sensor_types):
    specs = dict.fromkeys(sensor_types, SMALL) | {"DEFAULT": {}}
    if env_id.startswith(("Doom", "Indoor")):  # These render only the requested buffers.
        del specs["DEFAULT"]
    expected = collect_observations(env_id, specs)
    actual = collect_observations(env_id, {f"my_{name}": spec | {"type": name} for name, spec in specs.items()})
    assert_trees_equal(actual, [{f"my_{name}": value for name, value in obs.items()} for obs in expected])


@skip_if_missing("dm_control")
def test_several_cameras_each_give_their_view():
    specs = {"side": SMALL | {"camera": "side", "fast": True}, "back": {"size": 16, "camera": "back", "fast": True}}
    actual = collect_observations("dm_walker.walk", {name: spec | {"type": "rgb"} for name, spec in specs.items()})
    for name, spec in specs.items():
        expected = collect_observations("dm_walker.walk", {"rgb": spec})
        assert_trees_equal([obs[name] for obs in actual], [obs["rgb"] for obs in expected])


@parametrize_env_ids("Gym_HalfCheetah-v5", "Gym_Ant-v5", "dm_walker.walk")
def test_fields_equal_the_attributes_of_python_envs(env_id):
    fields = ["data.qvel", "model.body_mass", "data.xpos", "data.cfrc_ext", "data.time", "model.opt.gravity"]
    sensors = {"policy": {"type": "DEFAULT"}, "critic": {"fields": fields}}
    with make_env_pair(env_id, sensors=sensors, max_episode_steps=4) as (batched, reference):
        assert_trees_equal(batched.reset(), reference.reset())
        obs = compare_rollouts(batched, reference, 7)[-1][0]
        columns = [np.reshape(reference.get_attr(field), (batched.num_envs, -1)) for field in fields]
    assert_trees_equal(obs["critic"], np.concatenate(columns, axis=1).astype(np.float32))


def test_fields_follow_set_attr():
    with envfactory.vectorized(Counter, 0, 2, sensors={"goal": {"fields": "length"}}, backend="inline") as envs:
        envs.set_attr("length", [4, 9])
        assert_trees_equal(envs.reset()[0], {"goal": np.array([[4], [9]], np.float32)})


@pytest.mark.parametrize(
    ("spec", "error_type", "message"),
    [
        ({"type": "velocity"}, ValueError, "no sensor 'velocity'"),
        ({"type": 3}, TypeError, "type must be the name of a sensor"),
        ({"fields": []}, TypeError, "fields must be a list of names"),
        ({"fields": ["length"], "size": 8}, ValueError, "cannot have 'size'"),
        ({"fields": ["lenght"]}, ValueError, "Sensor 'extra'.*Did you mean length"),
        ({"fields": ["action_space"]}, ValueError, "must be a number.*'action_space' is Discrete"),
    ],
)
def test_an_invalid_spec_is_rejected_at_construction(spec, error_type, message):
    with pytest.raises(error_type, match=message):
        envfactory.vectorized(Counter, 0, 1, sensors={"extra": spec})


@skip_if_missing("envpool")
def test_envpool_rejects_fields_and_names_an_alternative():
    with pytest.raises(ValueError, match=r"no access to the fields.*Gym_PongNoFrameskip-v4"):
        envfactory.vectorized("Atari_Pong", 0, 1, sensors={"extra": {"fields": ["frameskip"]}})


def test_a_state_needs_the_same_fields():
    with envfactory.vectorized(Counter, 0, 1, sensors={"extra": {"fields": ["length"]}}) as envs:
        envs.reset()
        states = envs.get_state()
    with envfactory.vectorized(Counter, 0, 1, sensors={"extra": {"fields": ["action_space.n"]}}) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="sensors"):
            envs.set_state(states)
