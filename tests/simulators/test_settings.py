"""Settings and environment variables take effect in any equivalent form, or the error names them."""

from collections import UserDict, UserList

import gymnasium
import numpy as np
import pytest
from support import assert_trees_equal, collect_rollout, run_script, skip_if_missing

import envfactory
from envfactory import transforms

SEQUENCE_TYPES = [list, UserList, np.array]
SIMULATORS_WITHOUT_RESET_OPTIONS = [
    pytest.param("Doom_Basic", marks=skip_if_missing("vizdoom")),
    pytest.param("Indoor_Explore", marks=skip_if_missing("mujoco", "trimesh")),
    pytest.param("DummyGibson_HuskyNavigate", marks=skip_if_missing("yaml")),
    pytest.param("Gym_PongNoFrameskip-v4", marks=skip_if_missing("ale_py")),
]


@skip_if_missing("vizdoom")
@pytest.mark.parametrize("sequence_type", SEQUENCE_TYPES)
def test_doom_accepts_any_sequence_as_resolution(sequence_type):
    with envfactory.vectorized("Doom_Basic", env_specific_kwargs={"resolution": sequence_type([150, 200])}) as envs:
        assert envs.reset()[0].shape == (1, 150, 200, 3)


@skip_if_missing("mujoco", "trimesh")
@pytest.mark.parametrize("sequence_type", SEQUENCE_TYPES)
def test_indoor_accepts_any_sequence_as_goal_distance(sequence_type):
    settings = {"goal_distance": sequence_type([2.0, 2.5]), "scenes": np.int64(1)}
    with envfactory.vectorized("Indoor_PointNav", 0, sensors=["target"], env_specific_kwargs=settings) as envs:
        envs.reset()
        assert 2.0 <= envs.step([1])[4]["distance_to_goal"][0] <= 2.5


@skip_if_missing("yaml")
def test_gibson_config_is_converted_to_builtin_types():
    from envfactory.simulators.navigation.gibson.config import read_config

    config = UserDict(
        output=UserList(["depth"]),
        target_orn=UserList([0, 0, 1]),
        resolution=np.int64(64),
        is_discrete=np.False_,
        speed=UserDict(frameskip=np.int32(2)),
    )
    expected = {"output": ["depth"], "target_orn": [0, 0, 1], "resolution": 64, "is_discrete": False}
    assert repr(read_config(config)) == repr(read_config(expected | {"speed": {"frameskip": 2}}))


@skip_if_missing("envpool", "ale_py")
@pytest.mark.parametrize("env_id", ["Atari_Pong", "Envpool_Pong-v5", "Gym_PongNoFrameskip-v4"])
def test_atari_accepts_numpy_scalars(env_id):
    settings = {"frame_skip": 2, "img_height": 40, "gray_scale": False, "repeat_action_probability": 0.5, "noop_max": 3}
    numpy_settings = {name: np.array(value)[()] for name, value in settings.items()}
    with (
        envfactory.vectorized(env_id, 0, env_specific_kwargs=settings) as expected_envs,
        envfactory.vectorized(env_id, 0, env_specific_kwargs=numpy_settings) as envs,
    ):
        assert_trees_equal(collect_rollout(envs, 5), collect_rollout(expected_envs, 5))


@pytest.mark.parametrize("sequence_type", SEQUENCE_TYPES)
def test_transforms_accept_any_sequence_and_mapping(sequence_type):
    space = gymnasium.spaces.Dict(image=gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8))
    outputs = UserDict(
        resized=transforms.resize(sequence_type([2, 4]), smooth=False),
        cropped=transforms.center_crop(sequence_type([4, 2])),
        pooled=transforms.max_pool(np.int64(4)),
    )
    transform, _ = transforms.splitting(UserDict(image=outputs))(space)
    shapes = {name: image.shape for name, image in transform(space.sample()).items()}
    assert shapes == {"resized": (2, 4, 3), "cropped": (4, 2, 3), "pooled": (2, 2, 3)}


@pytest.mark.parametrize("env_id", SIMULATORS_WITHOUT_RESET_OPTIONS)
def test_unused_reset_option_is_rejected(env_id):
    with pytest.raises(ValueError, match=r"no reset option.*'level'"):
        envfactory.vectorized(env_id, reset_options={"level": 2})


@skip_if_missing("vizdoom")
def test_wrapper_receives_reset_options_that_simulator_does_not_read():
    class OptionsAsInfo(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)[0], options

    with envfactory.vectorized("Doom_Basic", wrappers=[lambda env, rank: OptionsAsInfo(env)]) as envs:
        assert envs.reset(options={"level": 2})[1]["level"][0] == 2


@skip_if_missing("envpool")
def test_envpool_accepts_any_sequence_and_mapping():
    settings = {"agent_start_pos": UserList([2, 3])}
    with envfactory.vectorized("Envpool_MiniGrid-Empty-5x5-v0", 0, env_specific_kwargs=settings) as envs:
        assert envs.reset()[1]["agent_pos"].tolist() == [[2, 3]]
    settings = {"reward_config": UserDict(HEALTH=UserList([0.5, -0.25]))}
    with envfactory.vectorized("Envpool_D1Basic-v1", 0, env_specific_kwargs=settings) as envs:
        assert tuple(envs.get_attr("reward_config")[0]["HEALTH"]) == (0.5, -0.25)


@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param("Gym_Hopper-v5", marks=skip_if_missing("mujoco")),
        pytest.param("dm_cartpole.balance", marks=skip_if_missing("dm_control")),
    ],
)
def test_empty_rendering_variables_count_as_unset(env_id, tmp_path):
    code = f"""
        import os

        names = ["MUJOCO_GL", "MUJOCO_EGL_DEVICE_ID", "PYOPENGL_PLATFORM"]
        os.environ.update(dict.fromkeys(names, ""))
        import envfactory

        with envfactory.vectorized({env_id!r}, 0, render_mode="rgb_array", backend="inline") as envs:
            envs.reset()
            assert envs.render()[0].any()
        assert [os.environ[name] for name in names] == ["", "", ""]
    """
    run_script(tmp_path, code)
