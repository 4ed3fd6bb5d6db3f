"""The code that the navigation simulators share, tested without a simulator."""

import importlib.util
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import envfactory
from envfactory.core.errors import MissingDependency

pytest.importorskip("cv2")

from envfactory.simulators.navigation.drawing import VIEW_SIZE, Pose, TopDownMap, draw_egocentric_map
from envfactory.simulators.navigation.point_goal import GoalTracker
from envfactory.simulators.navigation.scenes import SceneSchedule, assign_scenes


def make_options(train_count, val_count):
    return SimpleNamespace(ranks=range(train_count + val_count), num_train=train_count, num_val_processes=val_count)


def test_scenes_are_assigned_round_robin():
    assert list(assign_scenes("abcde", "xy", make_options(2, 3)).values()) == [
        ["a", "c", "e"],
        ["b", "d"],
        ["x"],
        ["y"],
        ["x"],
    ]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 12)), st.lists(st.integers(0, 12), min_size=1), st.integers(1, 9), st.integers(1, 4))
def test_every_scene_is_assigned_to_exactly_one_split(scenes, val_scenes, train_count, val_count):
    by_rank = list(assign_scenes([*scenes, 99], val_scenes, make_options(train_count, val_count)).values())
    assert len(by_rank) == train_count + val_count
    assert all(by_rank)
    assert set().union(*by_rank[:train_count]) == {*scenes, 99} - set(val_scenes)
    assert set().union(*by_rank[train_count:]) == set(val_scenes)


def test_each_split_needs_a_scene():
    with pytest.raises(ValueError, match="set `val_scenes`"):
        assign_scenes("ab", "", make_options(1, 1))
    with pytest.raises(ValueError, match="No scene is left"):
        assign_scenes("a", "a", make_options(1, 1))


def test_schedule_repeats_each_scene_and_visits_all_per_pass():
    schedule = SceneSchedule(3)
    rng = np.random.default_rng(0)
    scenes = np.array([schedule.next_scene("abcd", rng) for _ in range(24)]).reshape(2, 4, 3)
    assert (scenes == scenes[..., :1]).all()
    assert [sorted(scene_order) for scene_order in scenes[..., 0].tolist()] == [list("abcd")] * 2


def test_spl_is_shortest_distance_over_path_length():
    tracker = GoalTracker(2.0, 0.2)
    tracker.update(3.0, 1.0, stopped=False)
    assert (tracker.compute_reward(10), tracker.terminated, tracker.get_info()["spl"]) == (
        pytest.approx(-1.01),
        False,
        0,
    )
    tracker.update(0.1, 3.0, stopped=False)
    assert tracker.compute_reward(10) == pytest.approx(12.89)
    assert tracker.get_info() == {"success": 1, "spl": 0.5, "distance_to_goal": 0.1}


@pytest.mark.parametrize(("distance", "stopped", "success"), [(0.1, False, 0), (0.1, True, 1), (0.3, True, 0)])
def test_only_stop_ends_episode_without_auto_stop(distance, stopped, success):
    tracker = GoalTracker(1.0, 0.2, auto_stop=False)
    tracker.update(distance, 1.0, stopped)
    assert (tracker.terminated, tracker.get_info()["success"]) == (stopped, success)


def find_centroid(mask):
    return np.argwhere(mask).mean(0).round().tolist()


def test_egocentric_map_rotates_with_agent():
    north = Pose(0.125, 2.125, 0, math.pi / 2)
    image = draw_egocentric_map(north, {(0, 0)}, (-0.875, 2.125))
    assert [find_centroid(image[..., channel]) for channel in range(3)] == [
        [42, 34],
        [58, 42],
        [42, 42],
    ]  # The goal is to the left, and the visited cell behind.
    assert find_centroid(draw_egocentric_map(north, {(0, 0)}, (0.125, 500))[..., 0]) == [2, 42]


def test_top_down_map_has_x_right_and_y_up():
    walkable = np.ones((40, 40), bool)
    walkable[20:, 20:] = False
    view = np.full((*VIEW_SIZE, 3), 7, np.uint8)
    frame = TopDownMap(walkable, (10, 20), 0.1).compose_frame(view, [Pose(11, 21, 0, 0)], (11, 23))
    assert (frame[:, :256] == 7).all()
    top_down_image = frame[:, 256:]
    assert top_down_image[69, 187].max() < 80 < top_down_image[187, 187].min()
    assert top_down_image[69, 69].argmax() == 0  # the goal
    assert top_down_image[187, 69].argmax() == 1  # the agent


@pytest.mark.skipif(importlib.util.find_spec("habitat_sim") is not None, reason="Habitat is installed")
def test_missing_habitat_error_names_installation_and_alternative():
    with pytest.raises(MissingDependency, match=r"facebookresearch/habitat-lab.*Indoor_PointNav"):
        envfactory.vectorized("Habitat_PointNav")
