"""The class attributes of a user's task, and its ID."""

import numpy as np
import pytest
from custom_tasks import HOPPER_XML, Hop, make_task_class
from gymnasium import spaces
from support import collect_rollout, run_script

from envfactory import MujocoTask, list_scenarios, register, registry, vectorized

pytest.importorskip("mujoco")


def test_spaces_are_inferred():
    def compute_observation(self, data):
        return {"position": self.xp.astype(data.qpos, self.xp.float32), "time": data.time, "late": data.time > 1}

    xml = HOPPER_XML.replace('ctrlrange="-1 1" ', "")
    with vectorized(make_task_class(xml_string=xml, compute_observation=compute_observation), 0, 2) as envs:
        assert envs.single_action_space == spaces.Box(np.float32([-np.inf, -2]), np.float32([np.inf, 3]))
        assert dict(envs.single_observation_space) == {
            "position": spaces.Box(-np.inf, np.inf, (9,), np.float32),
            "time": spaces.Box(-np.inf, np.inf, (), np.float64),
            "late": spaces.Box(0, 1, (), bool),
        }
        assert envs.observation_space.contains(collect_rollout(envs, 2)[-1][0])


def test_declared_spaces_are_used():
    class Discretized(Hop):
        action_space = spaces.Discrete(3)
        observation_space = spaces.Box(-1, 1, (2,), np.float32)

        def apply_action(self, data, action):
            data.ctrl[:, 0] = action - 1

        def compute_observation(self, data):
            return data.ctrl

        def compute_reward(self, data, action):
            return action

    with vectorized(Discretized, 0, 3) as envs:
        envs.reset()
        obs, rewards, *_ = envs.step([0, 1, 2])
    np.testing.assert_array_equal(obs, np.float32([[-1, 0], [0, 0], [1, 0]]), strict=True)
    assert rewards.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 9), ({"max_episode_steps": 12}, 12), ({"env_specific_kwargs": {"max_episode_steps": 4}}, 4)],
)
def test_time_limit(options, expected):
    with vectorized(make_task_class(max_angle=9), 0, 1, **options) as envs:
        assert envs.max_episode_steps == expected
        truncations = [result[3].item() for result in collect_rollout(envs, expected)[1:]]
    assert truncations == [False] * (expected - 1) + [True]


def test_settings_and_helpers_may_resemble_base_names():
    task_class = make_task_class(action_scale=2, compute_rewards=Hop.compute_reward)
    with vectorized(task_class) as envs:
        assert envs.get_attr("action_scale") == (2,)


def test_constructor_may_modify_the_model():
    class Heavy(Hop):
        def __init__(self, *args):
            super().__init__(*args)
            self.model.opt.gravity[2] *= 2

    for _ in range(2):
        with vectorized(Heavy, 0, 2) as envs:
            assert envs.get_attr("model.opt.gravity")[0][2] == 2 * -9.81


def test_script_finds_its_model_next_to_itself_and_in_the_working_directory(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "robot.xml").write_text('<mujoco><include file="parts.xml"/></mujoco>')
    (tmp_path / "parts.xml").write_text(HOPPER_XML)
    (tmp_path / "work/other.xml").write_text(HOPPER_XML.replace("0.005", "0.004"))
    code = """
        import os
        import envfactory
        from custom_tasks import Hop

        class Robot(Hop):
            xml_file = "robot.xml"

        os.chdir("work")
        for settings in ({}, {"xml_file": "other.xml"}):
            with envfactory.vectorized(Robot, backend="process", env_specific_kwargs=settings) as envs:
                print(*envs.get_attr("model.opt.timestep"))
    """
    assert run_script(tmp_path, code).split() == ["0.005", "0.004"]


@pytest.mark.parametrize("entry", [Hop, "custom_tasks:Hop"])
def test_registered_name_is_an_id(entry, monkeypatch):
    monkeypatch.setattr(registry, "_simulators", dict(registry._simulators))
    register("Jump", entry)
    assert list_scenarios("Jump") == ["Jump"]
    with vectorized(["Jump", "custom_tasks:Hop"], 0, 2) as envs:
        assert envs.reset()[0]["state"].shape == (2, 19)
    with pytest.raises(ValueError, match="Its ID is 'Jump'"):
        vectorized("Jump_high")


@pytest.mark.parametrize(
    ("attributes", "options", "error_type", "message"),
    [
        ({"compute_reward": MujocoTask.compute_reward}, {}, TypeError, "must define the method compute_reward"),
        ({"frameskip": 4, "frame_skip": 1}, {}, TypeError, "defines frameskip, but not frame_skip"),
        ({"compute_infos": Hop.compute_info, "compute_info": MujocoTask.compute_info}, {}, TypeError, "Rename it"),
        ({"xml_file": "missing.xml"}, {}, FileNotFoundError, "missing.xml"),
        ({"xml_file": "a.xml", "xml_string": "<mujoco/>"}, {}, ValueError, "both xml_file and xml_string"),
        ({"xml_string": "<mujoco><bodi/></mujoco>"}, {}, ValueError, "cannot compile the xml_string of Variant"),
        ({"xml_string": '<mujoco><option><flag sleep="enable"/></option></mujoco>'}, {}, ValueError, "enables sleep"),
        ({"frame_skip": 0}, {}, ValueError, "Variant.frame_skip"),
        ({"state_fields": {"qpos": (3,)}}, {}, ValueError, r"data\.qpos is reserved"),
        ({"state_fields": ["goal"]}, {}, TypeError, "dict of shapes"),
        ({"action_space": (3,)}, {}, TypeError, "Gymnasium space"),
        ({}, {"env_specific_kwargs": {"max_angel": 1}}, ValueError, "Did you mean max_angle"),
        ({}, {"wrappers": [lambda env, rank: env]}, ValueError, "no Python envs.*reward_fn"),
    ],
)
def test_invalid_definition_is_rejected(attributes, options, error_type, message):
    with pytest.raises(error_type, match=message):
        vectorized(make_task_class(**attributes), **options)
