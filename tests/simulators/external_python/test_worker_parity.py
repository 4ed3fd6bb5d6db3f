"""Envs in an external interpreter behave as they do in envfactory's worker processes."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest
from gymnasium_toys import GlobalRngEnv
from support import assert_trees_equal, collect_rollout, skip_if_missing
from video_support import decode_video, needs_video

import envfactory

RESET_OPTIONS = {"goal": 3}


@pytest.fixture(autouse=True)
def use_test_directory(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)


def make_envs(env_id, num_envs=1, **options):
    return envfactory.vectorized(env_id, 0, num_envs, python=sys.executable, **options)


@skip_if_missing("mujoco")
def test_envs_of_one_process_render_separate_textures(tmp_path, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    model = ElementTree.parse(Path(gymnasium.__file__).parent / "envs/mujoco/assets/hopper.xml")
    model.find("asset/texture[@name='texplane']").attrib.update(rgb1="1 0 0", rgb2="1 0 0")
    model.write(tmp_path / "red_floor.xml")
    settings = [{"width": 32, "height": 32, "xml_file": name} for name in ("hopper.xml", f"{tmp_path}/red_floor.xml")]
    frames = []
    for num_workers in (1, 2):
        options = {"env_specific_kwargs": settings.__getitem__, "num_workers": num_workers}
        with make_envs("gymnasium_toys:make_pixel_hopper", 2, sensors=["DEFAULT", "rgb"], **options) as envs:
            envs.reset()
            observation = envs.step(np.zeros((2, 3)))[0]
        np.testing.assert_array_equal(observation["rgb"], observation["DEFAULT"])
        frames.append(observation["rgb"])
    np.testing.assert_array_equal(*frames)
    assert np.abs(frames[0][0].astype(int) - frames[0][1]).mean() > 5


@skip_if_missing("mujoco")
@needs_video
@pytest.mark.parametrize("vis_interval", [1, None])
def test_mujoco_env_records_video_without_display(vis_interval, tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "")
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    settings = {"width": 32, "height": 32}
    options = {"log_dir": tmp_path, "vis_interval": vis_interval, "env_specific_kwargs": settings}
    with make_envs("Hopper-v5", max_episode_steps=2, **options) as envs:
        (video,) = envfactory.evaluate(envs, lambda obs: np.zeros((1, 3)), 1, videos=1).videos
    assert np.std(decode_video(video)[0][0]) > 10


def test_env_without_constructor_builds_with_log_dir_and_gets_fresh_action_for_each_repeat(tmp_path):
    options = {"log_dir": tmp_path, "reset_options": RESET_OPTIONS, "addl_repeat_count": 2}
    with make_envs("gymnasium_toys:NoConstructorEnv", **options) as envs:
        envs.reset()
        assert envs.step(np.ones((1, 1)))[1].tolist() == [6]


def test_global_generator_matches_that_of_local_envs():
    with make_envs("gymnasium_toys:GlobalRngEnv", 3) as envs, envfactory.vectorized(GlobalRngEnv, 0, 3) as local_envs:
        assert_trees_equal(collect_rollout(envs, 10), collect_rollout(local_envs, 10))


def test_rgb_sensor_adds_no_reset():
    with make_envs("gymnasium_toys:NoConstructorEnv", sensors=["rgb", "DEFAULT"], reset_options=RESET_OPTIONS) as envs:
        observation = envs.reset()[0]
    assert observation["DEFAULT"].tolist() == [[1]]
    np.testing.assert_array_equal(observation["rgb"], np.full((1, 4, 6, 3), 3))
    with pytest.raises(ValueError, match="pass reset_options"):
        make_envs("gymnasium_toys:NoConstructorEnv", sensors=["rgb"])


def test_spec_and_max_episode_steps_report_effective_limit():
    with make_envs("CartPole-v1", max_episode_steps=7, addl_repeat_count=1) as envs:
        assert envs.get_attr("spec.max_episode_steps") == (14,)
    with make_envs("gymnasium_toys:make_unlimited_cartpole") as envs:
        assert envs.max_episode_steps is None
