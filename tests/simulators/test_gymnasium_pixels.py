"""Compares the image sensors of Gymnasium's MuJoCo envs with the frames of the envs' `render` methods."""

import gc
import os
from unittest import mock

import gymnasium
import numpy as np
import pytest
from support import run_script, skip_if_missing

import envfactory

pytestmark = skip_if_missing("mujoco")
FRAME_SIZE_SETTINGS = {"width": 48, "height": 32}
TASKS = [spec.id for spec in gymnasium.registry.values() if spec.version == 5 and ".mujoco." in str(spec.entry_point)]
ACTIONS = np.full((1, 1), 0.5)


@pytest.fixture(autouse=True)
def clear_display_variables(monkeypatch):
    for name in ("MUJOCO_GL", "DISPLAY"):
        monkeypatch.delenv(name, raising=False)


def render_reference_frames(make_env, seed, actions=()):
    """Return the frames that the env renders without envfactory, after its reset and after each action."""
    with mock.patch.dict(os.environ, MUJOCO_GL="egl"), make_env(render_mode="rgb_array") as env:
        env.reset(seed=seed)
        frames = [env.render().copy()]
        for action in actions:
            env.step(action)
            frames.append(env.render().copy())
    del env
    gc.collect()
    return frames


def make_pendulum(render_mode=None, **settings):
    return gymnasium.make("InvertedPendulum-v5", render_mode=render_mode, **FRAME_SIZE_SETTINGS, **settings).unwrapped


class NestedEnv(gymnasium.Env):
    """Holds a MuJoCo env, and renders through it."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.inner = make_pendulum(render_mode, reset_noise_scale=0.15)
        self.observation_space = self.inner.observation_space
        self.action_space = self.inner.action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        return self.inner.step(action)

    def render(self):
        return self.inner.render()

    def render_inner(self):
        return self.inner.render().copy()

    def close(self):
        self.inner.close()


def make_reloading_env(render_mode=None):
    class ReloadingEnv(type(make_pendulum())):
        def reset(self, *, seed=None, options=None):
            self.close()
            self.__init__(render_mode=render_mode, **FRAME_SIZE_SETTINGS)
            return super().reset(seed=seed)

    return ReloadingEnv(render_mode=render_mode, **FRAME_SIZE_SETTINGS)


@pytest.mark.parametrize("task", TASKS)
def test_free_camera_matches_gymnasium(task):
    with envfactory.vectorized(
        task, 0, sensors={"rgb": {"camera": -1}}, env_specific_kwargs=FRAME_SIZE_SETTINGS
    ) as envs:
        envs.reset()
        actions = envs.action_space.sample()
        frames = [envs.reset(seed=5)[0]["rgb"][0], envs.step(actions)[0]["rgb"][0]]
    np.testing.assert_array_equal(
        frames, render_reference_frames(lambda **mode: gymnasium.make(task, **FRAME_SIZE_SETTINGS, **mode), 5, actions)
    )


def test_rgb_sensor_uses_visual_options_and_custom_render_method():
    import mujoco

    def make_transparent_env(render_mode=None):
        return make_pendulum(render_mode, visual_options={mujoco.mjtVisFlag.mjVIS_TRANSPARENT: True})

    def make_marker_env(render_mode=None):
        class MarkerEnv(type(make_pendulum())):
            def render(self):
                frame = super().render().copy()
                frame[:4, :4] = 255
                return frame

        return MarkerEnv(render_mode=render_mode, **FRAME_SIZE_SETTINGS)

    for make_env in (make_transparent_env, make_marker_env):
        with envfactory.vectorized(make_env, 0, sensors=["rgb"]) as envs:
            frames = envs.reset()[0]["rgb"]
        np.testing.assert_array_equal(frames, render_reference_frames(make_env, 0))
        assert (frames != render_reference_frames(make_pendulum, 0)).any()


def test_nested_envs_in_one_process_render_independently():
    with envfactory.vectorized(NestedEnv, 0, 3, backend="inline", sensors=["rgb"]) as envs:
        frames = [envs.reset()[0]["rgb"], envs.step(np.full((3, 1), 0.5))[0]["rgb"]]
        np.testing.assert_array_equal(envs.call("render_inner"), frames[1])
    assert "MUJOCO_GL" not in os.environ
    for rank in range(3):
        np.testing.assert_array_equal(np.array(frames)[:, rank], render_reference_frames(NestedEnv, rank, ACTIONS))


def test_render_observation_envs_use_separate_gl_contexts(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")

    def make_pixel_env_fn(task):
        return lambda: gymnasium.wrappers.AddRenderObservation(
            gymnasium.make(task, render_mode="rgb_array", **FRAME_SIZE_SETTINGS)
        )

    with envfactory.vectorized(make_pixel_env_fn("Hopper-v5"), 0) as hopper:
        expected = (hopper.reset(seed=0)[0], hopper.step(np.ones((1, 3)))[0])
        with envfactory.vectorized(make_pixel_env_fn("Reacher-v5"), 0) as other:
            other.reset()
            np.testing.assert_array_equal((hopper.reset(seed=0)[0], hopper.step(np.ones((1, 3)))[0]), expected)


@skip_if_missing("shimmy", "dm_control", "av")
def test_shimmy_envs_match_dm_control_pixels_and_record_videos(tmp_path):
    code = """
        import os, pathlib, numpy as np, gymnasium, shimmy

        task = "dm_control/cheetah-run-v0"
        settings = {"render_kwargs": {"height": 32, "width": 48, "camera_id": 0}}
        if "MUJOCO_GL" in os.environ:
            env = gymnasium.make(task, render_mode="rgb_array", **settings)
            frames = []
            for seed in range(2):
                env.reset(seed=seed)
                frames.append(env.render().copy())
            np.save("expected", frames)
        else:
            import envfactory

            options = {"env_specific_kwargs": settings, "max_episode_steps": 2, "num_workers": 1}
            for backend in ("inline", "process"):
                with envfactory.vectorized(f"shimmy:{task}", 0, 2, sensors=["rgb"], backend=backend, **options) as envs:
                    np.testing.assert_array_equal(envs.reset()[0]["rgb"], np.load("expected.npy"))
            with envfactory.vectorized(f"shimmy:{task}", 0, log_dir="runs", **options) as envs:
                envs.reset()
                for _ in range(2):
                    envs.step(envs.action_space.sample())
            assert list(pathlib.Path("runs").rglob("*.mp4"))
    """
    run_script(tmp_path, code, {"MUJOCO_GL": "egl"})
    run_script(tmp_path, code)


def test_sensors_and_frames_use_reloaded_model():
    with envfactory.vectorized(make_reloading_env, 0, sensors=["rgb", "depth"], render_mode="rgb_array") as envs:
        for seed in range(2):
            reset_obs = envs.reset(seed=seed)[0]
            frames = envs.render()
            step_obs = envs.step(ACTIONS * 6)[0]
            frames += envs.render()
            np.testing.assert_array_equal(frames, render_reference_frames(make_reloading_env, seed, ACTIONS * 6))
            np.testing.assert_array_equal([reset_obs["rgb"][0], step_obs["rgb"][0]], frames)
            assert (reset_obs["depth"] != step_obs["depth"]).any()


def test_sensors_frames_and_videos_use_replaced_model():
    import mujoco

    from envfactory.simulators.gymnasium.mujoco_env import MujocoSensors

    def count_red_pixels(frame):
        return (frame[..., 0] > 2 * frame[..., 1:].max(-1).astype(int) + 30).sum()

    model = make_pendulum().model
    model.geom_rgba = 1, 0, 0, 1
    with envfactory.vectorized(make_pendulum, 0, sensors=["rgb"], render_mode="rgb_array") as envs:
        assert count_red_pixels(envs.reset()[0]["rgb"]) == count_red_pixels(envs.render()[0]) == 0
        envs.set_attr("unwrapped.model", [model])
        envs.set_attr("unwrapped.data", [mujoco.MjData(model)])
        frame = envs.reset(seed=0)[0]["rgb"][0]
        np.testing.assert_array_equal(envs.render()[0], frame)
        assert count_red_pixels(frame) > 10
    with MujocoSensors(make_pendulum(), may_observe_frames=False) as env:
        env.reset(seed=0)
        camera = env.make_camera()
        captures = [camera.capture()]
        env.unwrapped.model = model
        env.unwrapped.data = mujoco.MjData(model)
        captures.append(camera.capture())
        assert [count_red_pixels(frame) > 10 for _, frame in camera.render_frames(captures)] == [False, True]


def test_private_gymnasium_attributes_exist(monkeypatch):
    from envfactory.simulators.gymnasium import private

    monkeypatch.setenv("MUJOCO_GL", "egl")
    with make_pendulum("rgb_array", visual_options={3: True}) as env:
        np.testing.assert_array_equal(env.reset()[0], private.get_state_reader(env)())
        env.render()
        assert private.get_viewers(env.mujoco_renderer) == {"rgb_array": env.mujoco_renderer.viewer}
        assert private.get_visual_flags(env.mujoco_renderer) == {3: True}
    with gymnasium.wrappers.TimeLimit(make_pendulum(), 1) as env:
        private.disable_time_limit(env)
        env.reset()
        assert not env.step(ACTIONS[0])[3]


@skip_if_missing("dm_control")
def test_libraries_accept_macos_gl_backend(tmp_path):
    code = """
        import os, platform, runpy, sys
        from unittest import mock

        import envfactory.utils.system

        with mock.patch.object(sys, "platform", "darwin"):
            os.environ["MUJOCO_GL"] = runpy.run_path(envfactory.utils.system.__file__)["MUJOCO_GL"]
        import dm_control.mujoco, mujoco.rendering.classic.gl_context as gl_context_module
        from gymnasium.envs.mujoco import mujoco_rendering

        with mock.patch.object(platform, "system", lambda: "Darwin"):
            runpy.run_path(gl_context_module.__file__)["GLContext"]
        assert os.environ["MUJOCO_GL"] in mujoco_rendering._ALL_RENDERERS
    """
    run_script(tmp_path, code)
