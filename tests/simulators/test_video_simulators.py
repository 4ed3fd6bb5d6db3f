"""Videos of the built-in simulators."""

import signal

import numpy as np
import pytest
from support import assert_trees_equal, collect_rollout, skip_if_missing, start_script
from video_support import (
    compute_frame_distance,
    decode_video,
    get_warnings,
    list_video_episodes,
    list_videos,
    needs_video,
)

from envfactory import vectorized

pytestmark = needs_video


def make_case(env_id, step_seconds, *modules):
    return pytest.param(env_id, step_seconds, marks=skip_if_missing(*modules), id=env_id)


@pytest.mark.parametrize(
    ("env_id", "step_seconds"),
    [
        make_case("Atari_Pong", 4 / 60, "envpool"),
        make_case("Gym_ALE/Pong-v5", 4 / 60, "ale_py"),
        make_case("Mujoco_HalfCheetah-v5", 0.05, "envpool"),
        make_case("Envpool_CartPole-v1", 0.02, "envpool"),
        make_case("Gym_HalfCheetah-v5", 0.05, "mujoco"),
        make_case("Gym_Pendulum-v1", 1 / 30, "pygame"),
        make_case("Gym_FrozenLake8x8-v1", 1 / 4, "pygame"),
        make_case("dm_reacher.easy", 0.02, "dm_control"),
        make_case("Doom_VizdoomHealthGathering", 1 / 35, "vizdoom"),
    ],
)
def test_video_has_simulated_duration_and_changes_no_rollout(tmp_path, caplog, env_id, step_seconds):
    options = {"seed": 3, "num_envs": 2, "max_episode_steps": 4, "backend": "inline"}
    with vectorized(env_id, log_dir=tmp_path, vis_interval=2, video_budget=None, **options) as envs:
        recorded_results = collect_rollout(envs, 13)
    with vectorized(env_id, **options) as envs:
        assert_trees_equal(recorded_results, collect_rollout(envs, 13))
    assert list_video_episodes(tmp_path) == [0, 2]
    assert not get_warnings(caplog)
    for path in list_videos(tmp_path):
        frames, times, _ = decode_video(path)
        assert times[-1] == pytest.approx(4 * step_seconds, abs=1e-3)
        assert frames[-1].std() > 10
        assert np.ptp(frames[-1].astype(int), axis=2).max() > 30  # The frame is neither uniform nor grayscale.


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        pytest.param("Gym_Pendulum-v1", {}, marks=skip_if_missing("pygame")),
        pytest.param("Gym_Acrobot-v1", {}, marks=skip_if_missing("pygame")),
        pytest.param(
            "Gym_HalfCheetah-v5", {"height": 240, "width": 320, "camera_name": "track"}, marks=skip_if_missing("mujoco")
        ),
        pytest.param(
            "Mujoco_HalfCheetah-v5", {"render_height": 240, "render_width": 320}, marks=skip_if_missing("envpool")
        ),
    ],
)
def test_deferred_rendering_ends_on_final_frame(tmp_path, env_id, settings):
    options = {"max_episode_steps": 8, "autoreset_mode": "disabled", "env_specific_kwargs": settings}
    options["video_budget"] = None
    with vectorized(env_id, 0, log_dir=tmp_path, vis_interval=1, render_mode="rgb_array", **options) as envs:
        for _ in range(2):
            envs.reset()
            rendered_frames = []
            for step in range(8):
                envs.step(envs.action_space.sample())
                if step in (0, 6, 7):
                    rendered_frames.append(envs.render()[0])
    last_frame = decode_video(list_videos(tmp_path)[1])[0][-1]
    assert np.argmin([compute_frame_distance(last_frame, frame) for frame in rendered_frames]) == 2
    assert compute_frame_distance(last_frame, rendered_frames[2]) < 12


@skip_if_missing("pygame")
@pytest.mark.parametrize("env_id", ["Gym_CartPole-v1", "Gym_FrozenLake-v1"])
def test_pygame_prints_nothing_and_keeps_sigterm_handler(tmp_path, env_id):
    code = f"""
        import os, signal, time, envfactory, support, video_support
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR"):
            os.environ.pop(name, None)
        envs = envfactory.vectorized("{env_id}", log_dir="runs", max_episode_steps=3)
        support.collect_rollout(envs, 3)
        support.wait_until(lambda: video_support.list_videos("runs"))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2)
    """
    with start_script(tmp_path, code) as script:
        assert script.communicate(timeout=120) == ("", "")
    assert script.returncode == -signal.SIGTERM


@skip_if_missing("vizdoom")
@pytest.mark.parametrize("env_id", ["Doom_DefendCenter", "Doom_PointGoalWithClutter"])
def test_doom_automap_is_rendered_only_in_recorded_episodes_and_changes_no_observation(tmp_path, env_id):
    options = {"seed": 1, "sensors": ["rgb", "depth"], "addl_repeat_count": 3, "max_episode_steps": 30}
    with (
        vectorized(env_id, log_dir=tmp_path, vis_interval=2, video_budget=None, **options) as envs,
        vectorized(env_id, **options) as unrecorded_envs,
    ):
        assert_trees_equal(collect_rollout(envs, 100), collect_rollout(unrecorded_envs, 100))
        (game,) = envs.get_attr("game")
        automaps = []
        for _ in range(40):  # the rest of episode 3, and then episode 4
            envs.step([0])
            automaps.append(game.get_state().automap_buffer.tobytes())
    assert len(set(automaps[:15])) == 1 < len(set(automaps[25:]))
