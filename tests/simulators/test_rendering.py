"""Compares MuJoCo's image sensors with known geometry and with the libraries' renderers, without a display."""

import gc
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from support import assert_trees_equal, collect_rollout, run_script, skip_if_missing

import envfactory

pytestmark = skip_if_missing("mujoco", "dm_control", "envpool")

SMALL_IMAGE = {"size": (48, 64)}
# The camera looks straight down from 3 m, with a field of view of 90 degrees. Image right is +x, and image up is +y.
SCENE_XML = """
<mujoco>
  <statistic extent="2"/>
  <visual><map znear="0.01" zfar="25"/></visual>
  <asset><texture type="skybox" builtin="gradient" rgb1="0 0 1" rgb2="0 0 .5" width="16" height="16"/>
         <material name="mirror" reflectance="0.5"/></asset>
  <worldbody>
    <light pos="0 0 5"/>
    <camera name="above" pos="0 0 3" fovy="90"/>
    <camera name="flat" pos="0 0 3" fovy="6" projection="orthographic"/>
    <camera name="sky" pos="0 0 3" xyaxes="1 0 0 0 -1 0"/>
    <geom name="floor" type="plane" size="20 20 1" material="mirror"/>
    <body pos="1 1 .5"><joint name="x" type="slide" axis="1 0 0"/><geom name="box" type="box" size=".5 .5 .5"
      rgba="1 0 0 1" contype="0" conaffinity="0"/></body>
  </worldbody>
  <actuator><motor joint="x" ctrlrange="-1 1" ctrllimited="true"/></actuator>
</mujoco>
"""


def make_scene_env_class(path):
    from gymnasium.envs.mujoco import MujocoEnv

    class SceneEnv(MujocoEnv):
        def __init__(self, render_mode=None):
            self.metadata = {"render_modes": ["rgb_array"]}
            super().__init__(str(path), 1, gymnasium.spaces.Box(-1, 1, (1,)), render_mode=render_mode)

        def reset_model(self):
            self.set_state(self.init_qpos, self.init_qvel)
            return np.zeros(1)

    return SceneEnv


@pytest.mark.parametrize(("camera", "top_of_box"), [("above", np.s_[15:30, 50:65]), ("flat", np.s_[20:33, 47:60])])
def test_depth_and_segmentation_match_known_geometry(tmp_path, camera, top_of_box):
    (tmp_path / "scene.xml").write_text(SCENE_XML)
    spec = {"size": (80, 80), "camera": camera}
    sensors = dict.fromkeys(["rgb", "depth", "segmentation"], spec)
    with envfactory.vectorized(make_scene_env_class(tmp_path / "scene.xml"), sensors=sensors) as envs:
        obs, _ = envs.reset()
        assert obs in envs.observation_space
    # The box's top, 2 m away, spans 0.5 to 1.5 m: 10 to 30 pixels from the center, or 6.7 to 20 if orthographic.
    top_mask = np.zeros((80, 80), bool)
    top_mask[np.s_[10:30, 50:70] if camera == "above" else top_of_box] = True
    depth = obs["depth"][0, ..., 0]
    ids = obs["segmentation"][0, ..., 0]
    rgb = obs["rgb"][0]
    np.testing.assert_array_equal(np.abs(depth - 2) < 1e-3, top_mask)
    assert (ids[top_mask] == 1).all()
    assert set(ids.flat) == {0, 1}
    np.testing.assert_allclose(depth[ids == 0], 3, atol=1e-3)
    assert (rgb[top_of_box][1:-1, 1:-1, 0] > 100).all()
    assert (rgb[top_of_box][1:-1, 1:-1, 1:] < 100).all()


def test_skybox_has_far_plane_depth_and_no_geom_id(tmp_path):
    (tmp_path / "scene.xml").write_text(SCENE_XML)
    sensors = {name: SMALL_IMAGE | {"camera": "sky"} for name in ("depth", "segmentation")}
    with envfactory.vectorized(make_scene_env_class(tmp_path / "scene.xml"), sensors=sensors) as envs:
        obs, _ = envs.reset()
        assert envs.single_observation_space["depth"].high.max() == 50
    assert (obs["depth"] == 50).all()
    assert (obs["segmentation"] == -1).all()


def test_images_match_dm_control_after_main_process_has_rendered(tmp_path):
    """Cover workers that start after the main process has rendered, and both libraries alternating in one process."""
    code = """
        import numpy as np, envfactory
        from dm_control import suite

        for domain, task, camera, backend in [("cheetah", "run", 0, "process"), ("reacher", "easy", 1, "inline")]:
            reference_env = suite.load(domain, task, {"random": 7})
            reference_env.reset()
            render = lambda: reference_env.physics.render(60, 80, camera).copy()
            render()
            sensors = dict.fromkeys(["rgb", "depth"], {"size": (60, 80), "camera": camera})
            with envfactory.vectorized(f"dm_{domain}.{task}", 7, sensors=sensors, backend=backend) as envs:
                obs, _ = envs.reset()
                for _ in range(3):
                    np.testing.assert_array_equal(obs["rgb"][0], render())
                    actions = envs.action_space.sample()
                    obs = envs.step(actions)[0]
                    reference_env.step(actions[0])
            np.testing.assert_array_equal(obs["rgb"][0], render())

        # dm_control multisamples IDs and depths too, unless that is disabled before its first frame.
        reference_env = suite.load("walker", "walk", {"random": 1})
        reference_env.physics.model.vis.quality.offsamples = reference_env.physics.model.vis.quality.shadowsize = 0
        reference_env.reset()
        spec = {"size": (60, 80)}
        sensors = {"rgb": spec | {"fast": True}, "depth": spec, "segmentation": spec}
        with envfactory.vectorized("dm_walker.walk", 1, sensors=sensors) as envs:
            obs, _ = envs.reset()
        np.testing.assert_array_equal(obs["rgb"][0], reference_env.physics.render(60, 80, 0))
        ids = reference_env.physics.render(60, 80, 0, segmentation=True)[..., 0]
        np.testing.assert_array_equal(obs["segmentation"][0, ..., 0], ids)
        depth = reference_env.physics.render(60, 80, 0, depth=True)
        np.testing.assert_allclose(obs["depth"][0, ..., 0][ids > 0], depth[ids > 0], rtol=1e-3)
        assert len(set(ids.flat)) > 4
    """
    run_script(tmp_path, code, {"MUJOCO_GL": "egl"})


def test_renderers_in_one_process_do_not_interfere(tmp_path):
    code = """
        import gc, gymnasium, numpy as np, envfactory

        size = {"width": 64, "height": 48}
        reference_env = gymnasium.make("Hopper-v5", render_mode="rgb_array", camera_name="track", **size)
        reference_env.reset(seed=3)
        expected = reference_env.render().copy()
        small = {"rgb": {"size": (48, 64)}}

        def make_all_envs():
            hopper = dict(seed=3, num_envs=2, backend="inline", render_mode="rgb_array", sensors=["rgb"])
            return [
                envfactory.vectorized("Gym_Hopper-v5", **hopper, env_specific_kwargs=size | {"camera_name": "track"}),
                envfactory.vectorized("dm_cartpole.swingup", 0, sensors=small),
                envfactory.vectorized("Mujoco_InvertedPendulum-v5", 0, sensors=small),
            ]

        def render_and_check():
            frames = [envs.reset(seed=3)[0]["rgb"] for envs in vector_envs]
            np.testing.assert_array_equal(vector_envs[0].render(), frames[0])
            np.testing.assert_array_equal(frames[0][0], expected)
            np.testing.assert_array_equal(reference_env.render(), expected)
            return frames

        vector_envs = make_all_envs()
        first = render_and_check()
        assert all(frames.std() > 5 for frames in first)
        other_vector_envs = make_all_envs()
        for envs in other_vector_envs:
            envs.reset()
        other_vector_envs[0].render()
        other_vector_envs[0].close()
        del other_vector_envs, envs  # The garbage collector closes the remaining envs.
        gc.collect()
        for before, after in zip(first, render_and_check()):
            np.testing.assert_array_equal(before, after)
    """
    run_script(tmp_path, code, {"MUJOCO_GL": "egl"})


@pytest.mark.parametrize("first_line", ["", "import envpool"])
def test_envpool_renders_regardless_of_import_order(tmp_path, first_line):
    code = f"""
        {first_line}
        import envfactory

        for env_id in ["Mujoco_InvertedPendulum-v5", "Gym_InvertedPendulum-v5"]:
            with envfactory.vectorized(env_id, sensors={{"rgb": {{"size": 32}}}}) as envs:
                assert envs.reset()[0]["rgb"].std() > 5
    """
    run_script(tmp_path, code)


def test_gymnasium_envs_in_one_process_render_independently():
    options = {"env_specific_kwargs": {"width": 64, "height": 48, "reset_noise_scale": 0.3}, "render_mode": "rgb_array"}

    def render_frames(seed, count):
        with envfactory.vectorized("Gym_Hopper-v5", seed, count, backend="inline", **options) as envs:
            envs.reset()
            envs.render()
            gc.collect()
            return envs.render()

    batch_frames = render_frames(0, 2)
    assert (batch_frames[0] != batch_frames[1]).any()
    np.testing.assert_array_equal(batch_frames, render_frames(0, 1) + render_frames(1, 1))


def test_env_renders_from_another_thread():
    with envfactory.vectorized("dm_cartpole.swingup", sensors={"rgb": SMALL_IMAGE | {"fast": True}}) as envs:
        frames = [envs.reset(seed=0)[0]["rgb"]]
        thread = threading.Thread(target=lambda: frames.append(envs.reset(seed=0)[0]["rgb"]))
        thread.start()
        thread.join()
    np.testing.assert_array_equal(*frames)


def test_rendering_neither_needs_nor_sets_environment_variables(tmp_path, monkeypatch):
    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    code = """
        import os, sys, envfactory

        sys.stderr = sys.stdout
        before = dict(os.environ)
        for env_id, backend in [("Gym_InvertedPendulum-v5", "inline"), ("dm_quadruped.escape", "inline")]:
            sensors = {"rgb": {"size": 32, "fast": True}}
            with envfactory.vectorized(env_id, sensors=sensors, render_mode="rgb_array", backend=backend) as envs:
                assert envs.reset()[0]["rgb"].std() > 5
                assert envs.render()[0].std() > 5
        unclosed = envfactory.vectorized("Gym_Hopper-v5", sensors=sensors, render_mode="rgb_array")
        unclosed.reset()
        unclosed.render()
        assert dict(os.environ) == before, set(os.environ.items()) ^ set(before.items())
    """
    assert run_script(tmp_path, code) == ""


@pytest.mark.skipif(not Path("/usr/share/glvnd/egl_vendor.d").is_dir(), reason="hides the drivers from libglvnd")
def test_missing_driver_error_names_packages(tmp_path, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    code = """
        import pytest, envfactory

        for env_id, options in [
            ("dm_cartpole.swingup", dict(sensors=["rgb"])),
            ("Gym_Hopper-v5", dict(sensors=["depth"], backend="process")),
            ("Gym_Hopper-v5", dict(render_mode="rgb_array")),
            ("Mujoco_Hopper-v5", dict(sensors=["rgb"])),
            ("Mujoco_Hopper-v5", dict(env_specific_kwargs={"from_pixels": True})),
        ]:
            with pytest.raises((ImportError, envfactory.EnvError), match="apt-get install libegl1 .*libegl-mesa0"):
                with envfactory.vectorized(env_id, **options) as envs:
                    envs.reset()
                    envs.render()
        with envfactory.vectorized("dm_quadruped.escape") as envs:  # Tasks with state observations need no driver.
            envs.reset()
    """
    run_script(tmp_path, code, {"__EGL_VENDOR_LIBRARY_DIRS": str(tmp_path)})


@pytest.mark.parametrize("fast", [False, True])
def test_pixel_benchmark_options_stack_frames_and_repeat_actions(fast):
    options = {"sensors": {"rgb": {"size": (84, 84), "fast": fast}}, "addl_repeat_count": 3, "frame_stack": 3}
    with envfactory.vectorized("dm_cheetah.run", 0, max_episode_steps=3, **options) as envs:
        frames = [envs.reset()[0]["rgb"][0]] + [envs.step(np.ones((1, 6)))[0]["rgb"][0] for _ in range(2)]
        assert envs.get_attr("physics")[0].time() == pytest.approx(2 * 4 * 0.01)
        final = envs.step(np.ones((1, 6)))[4]["final_obs"][0]
        assert final in envs.single_observation_space
    assert frames[2].shape == (3, 84, 84, 3)
    np.testing.assert_array_equal(frames[2], [stack[-1] for stack in frames])
    np.testing.assert_array_equal(final["rgb"][:2], frames[2][1:])
    assert (frames[2][1] != frames[2][2]).any()


def test_unknown_camera_error_lists_available_cameras():
    with pytest.raises(ValueError, match=r"no camera 'sied'.*side.*back"):
        envfactory.vectorized("dm_cheetah.run", sensors={"rgb": {"camera": "sied"}})
    with pytest.raises(ValueError, match="camera"):
        envfactory.vectorized("Mujoco_Hopper-v5", sensors={"rgb": {"camera": 7}})


def test_dm_control_env_uses_reloaded_model():
    from dm_control.suite import cartpole

    with envfactory.vectorized("dm_cartpole.swingup", 0, sensors={"rgb": SMALL_IMAGE, "state": None}) as envs:
        expected = collect_rollout(envs, 5, seed=0)
        envs.get_attr("physics")[0].reload_from_xml_string(*cartpole.get_model_and_assets())
        assert_trees_equal(collect_rollout(envs, 5, seed=0), expected)
