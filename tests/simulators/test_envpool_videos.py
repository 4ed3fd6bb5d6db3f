"""Videos of Atari games and of envpool's tasks."""

import sys

import gymnasium
import numpy as np
import pytest
from support import collect_rollout, read_log_rows, skip_if_missing
from video_support import (
    compute_frame_distance,
    decode_video,
    get_warnings,
    list_video_episodes,
    list_videos,
    needs_video,
)

from envfactory import vectorized

pytestmark = [needs_video, skip_if_missing("envpool")]


@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param("Atari_Breakout", marks=skip_if_missing("envpool")),
        pytest.param("Gym_ALE/Breakout-v5", marks=skip_if_missing("ale_py")),
    ],
)
def test_atari_video_is_whole_episode_in_color(tmp_path, env_id):
    with vectorized(env_id, 0, log_dir=tmp_path) as envs:
        envs.reset()
        lives = 0
        info = {}
        while "episode" not in info:
            _, _, terminated, _, info = envs.step(envs.action_space.sample())
            lives += terminated[0]
    frames, _, duration = decode_video(*list_videos(tmp_path))
    (row,) = read_log_rows(tmp_path)
    assert lives == 5
    assert len(frames) == row["l"] + 1
    assert duration == pytest.approx(len(frames) * 4 / 60, abs=1e-3)
    top_bricks = frames[0][58:62, 20:140]
    bottom_bricks = frames[0][88:92, 20:140]
    assert frames[0].shape == (210, 160, 3)
    assert compute_frame_distance(top_bricks, (200, 72, 72)) < 20
    assert compute_frame_distance(bottom_bricks, (66, 72, 200)) < 20


def test_diverging_replay_is_not_published(tmp_path, caplog, monkeypatch):
    from envfactory.simulators.envpool.replay import Replay

    add_step = Replay.add_step
    monkeypatch.setattr(Replay, "add_step", lambda self, action, reward: add_step(self, -action, reward))
    with vectorized("Mujoco_HalfCheetah-v5", 0, log_dir=tmp_path, vis_interval=1, max_episode_steps=3) as envs:
        collect_rollout(envs, 9)
    assert "does not replay exactly" in get_warnings(caplog)[0]
    assert not list_videos(tmp_path)
    assert len(read_log_rows(tmp_path)) == 3


def test_replays_follow_reseeding_masked_resets_and_action_repeat(tmp_path, caplog):
    options = {"num_envs": 3, "num_val_processes": 2, "max_episode_steps": 2, "addl_repeat_count": 1}
    with vectorized("Mujoco_Hopper-v5", 0, log_dir=tmp_path, vis_interval=1, video_budget=None, **options) as envs:
        collect_rollout(envs, 3)
        envs.reset(options={"reset_mask": np.array([False, True, False])})
        for _ in range(2):
            envs.step(envs.action_space.sample())
        collect_rollout(envs, 2, seed=0)
        collect_rollout(envs, 2, seed=9)
    assert not get_warnings(caplog)
    assert list_video_episodes(tmp_path) == list_video_episodes(tmp_path, "val") == [0, 1, 2, 3]


def test_replay_memory_is_bounded(monkeypatch):
    from envfactory.simulators.envpool import replay

    monkeypatch.setattr(replay, "MAX_ACTION_VALUES", 60)
    episode_replay = replay.Replay("HalfCheetah-v5", {}, 0, 1)
    for _ in range(100):
        episode_replay.add_step(np.zeros(6), 0.0)
    assert len(episode_replay.actions) == 60
    with pytest.raises(RuntimeError, match="too long"):
        next(episode_replay([0, 100]))


@skip_if_missing("envpool", "mujoco")
def test_envpool_step_durations_match_gymnasium():
    from envfactory.simulators.envpool.simulator import Mujoco

    for task in Mujoco.scenarios():
        if task.endswith("-v5"):
            with vectorized(f"Mujoco_{task}") as envs, gymnasium.make(task) as env:
                assert envs.metadata["render_fps"] == pytest.approx(1 / env.unwrapped.dt), task


def test_jumanji_video_matches_render(tmp_path, caplog):
    options = {"num_envs": 2, "max_episode_steps": 2, "autoreset_mode": "disabled"}
    with (
        vectorized(
            "Envpool_Game2048-v1", 0, log_dir=tmp_path, vis_interval=2, video_budget=None, **options
        ) as recorded_envs,
        vectorized("Envpool_Game2048-v1", 0, render_mode="rgb_array", **options) as rendered_envs,
    ):
        collect_rollout(recorded_envs, 6)
        collect_rollout(rendered_envs, 5)
        rendered_envs.step(rendered_envs.action_space.sample())
        last_frame = rendered_envs.render()[0]
    assert list_video_episodes(tmp_path) == [0, 2]
    assert not get_warnings(caplog)
    assert compute_frame_distance(decode_video(list_videos(tmp_path)[1])[0][-1], last_frame) < 4


@pytest.mark.skipif(sys.version_info < (3, 12), reason="its envpool lacks the locomotion tasks")
def test_task_with_float64_rewards_replays(tmp_path, caplog):
    with vectorized("Envpool_DmcCmuHumanoidRunGaps-v1", 0, log_dir=tmp_path, max_episode_steps=1) as envs:
        reward = collect_rollout(envs, 1)[1][1][0]
    assert reward != np.float32(reward).item()
    assert list_video_episodes(tmp_path) == [0]
    assert not get_warnings(caplog)
