"""`episode.env_id`, and the info entries that a task logs by default."""

import json

import numpy as np
import pytest
from support import collect_rollout, read_log_rows, skip_if_missing
from toys import Counter

from envfactory import evaluate, train_test, vectorized
from envfactory.cli import main

REACH_ID = "Envpool_MetaWorld/Reach-v3"


def test_env_id_selects_the_env_of_the_episode_in_a_replica():
    def set_goal(episode):
        envs.set_reset_options({"goal": episode.rank}, env_ids=[episode.env_id])

    with vectorized(Counter, 0, 3, replica=1, on_episode=set_goal, backend="inline") as envs:
        collect_rollout(envs, 6)
        assert envs.get_attr("options") == ({"goal": 3}, {"goal": 4}, {"goal": 5})


def test_env_id_counts_from_zero_in_each_env_of_train_test():
    episodes = []
    train, test = train_test(Counter, 0, 2, 2, replica=1, on_episode=episodes.append, backend="inline")
    with train, test:
        collect_rollout(train, 3)
        collect_rollout(test, 3)
    assert [(episode.rank, episode.env_id) for episode in episodes] == [(4, 0), (5, 1), (6, 0), (7, 1)]


def test_env_id_of_a_validation_env_follows_the_training_envs():
    episodes = []
    with vectorized(Counter, 0, 2, num_val_processes=1, on_episode=episodes.append, backend="inline") as envs:
        collect_rollout(envs, 3)
    assert [(episode.validation, episode.env_id) for episode in episodes] == [(False, 0), (True, 1)]


def read_recorded_options(log_dir):
    return json.loads(next(log_dir.glob("main/*.json")).read_text())["options"]


def make_reach_and_leave_policy():
    """Return a policy that steers to the goal for 60 steps, and then away from it."""
    step_count = 0

    def compute_actions(obs):
        nonlocal step_count
        step_count += 1
        directions = (obs[:, -3:] - obs[:, :3]) * 20 if step_count <= 60 else np.tile([0, -1, 0], (len(obs), 1))
        return np.column_stack([directions.clip(-1, 1), np.zeros(len(obs))])

    return compute_actions


@skip_if_missing("envpool")
@pytest.mark.parametrize(("log_info", "expected"), [((), 1), (["success"], 1), ({"success": "last"}, 0)])
def test_meta_world_counts_a_success_at_any_step(log_info, expected, tmp_path):
    options = {"env_specific_kwargs": {"partially_observable": False}, "max_episode_steps": 90, "vis_interval": None}
    with vectorized(REACH_ID, 0, 2, tmp_path, log_info=log_info, **options) as envs:
        result = evaluate(envs, make_reach_and_leave_policy(), 2)
    assert result.info["success"].tolist() == [expected] * 2
    assert [row["success"] for row in read_log_rows(tmp_path)] == [expected] * 2
    assert read_recorded_options(tmp_path).get("log_info_aggregates") == ({"success": "max"} if expected else None)


def test_command_line_takes_aggregates_and_the_layout_options(tmp_path, capsys):
    arguments = ["--steps", "40", "-n", "1", "--max-episode-steps", "4", "--vis-interval", "0", "--log-dir"]
    assert main(["run", "Taxi-v4", *arguments, str(tmp_path / "taxi"), "--log-info", "prob=sum"]) == 0
    assert [row["prob"] for row in read_log_rows(tmp_path / "taxi")] == [4] * 10

    flags = ["--rescale-actions", "--frame-stack", "2", "--frame-stack-axis", "-1"]
    assert main(["run", "Gym_Pendulum-v1", *arguments, str(tmp_path / "pendulum"), *flags]) == 0
    options = read_recorded_options(tmp_path / "pendulum")
    assert (options["rescale_actions"], options["frame_stack_axis"]) == (True, -1)

    assert main(["run", "Taxi-v4", "--log-info", "prob=total"]) != 0
    assert "log_info['prob'] must be 'last' or 'max'" in capsys.readouterr().err
