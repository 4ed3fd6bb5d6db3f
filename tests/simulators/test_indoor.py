"""The Indoor tasks."""

import numpy as np
import pytest
from support import assert_trees_equal, collect_rollout, read_log_rows, skip_if_missing

import envfactory

pytestmark = skip_if_missing("mujoco", "trimesh", "scipy", "cv2")
trimesh = pytest.importorskip("trimesh")

from navigation_support import (  # noqa: E402
    assert_expert_level,
    collect_attribute_after_resets,
    make_box,
    make_room_meshes,
    make_wall,
    run_expert_episodes,
    save_scene,
)

FORWARD, LEFT, RIGHT = range(3)


def make_envs(task="PointNav", sensors=("global_pos",), options=(), **settings):
    options = {"seed": 0, "backend": "inline", **dict(options)}
    return envfactory.vectorized(f"Indoor_{task}", sensors=sensors, env_specific_kwargs=settings, **options)


def step_all(envs, action):
    return envs.step(np.full(envs.num_envs, action))


@pytest.fixture
def centred_settings(tmp_path):
    """Return settings that start every episode in the centre of an empty room."""
    (tmp_path / "starts.csv").write_text("3,3")
    return {
        "scenes": save_scene(tmp_path / "room.glb", make_room_meshes()),
        "start_locations_file": tmp_path / "starts.csv",
    }


def test_expert_succeeds_and_validation_uses_held_out_scenes(tmp_path):
    options = {"num_envs": 4, "num_val_processes": 2, "log_dir": tmp_path, "vis_interval": None}
    with make_envs(options=options, swap_building_k_episodes=5) as envs:
        metrics, visited_scenes = run_expert_episodes(envs, 100)
    assert_expert_level(metrics)
    assert all(len(visited_scenes[rank]) >= 5 for rank in range(4))
    assert [{name.split("-")[0] for name in visited_scenes[rank]} for rank in range(4)] == [{"train"}] * 2 + [
        {"val"}
    ] * 2
    assert not visited_scenes[0] & visited_scenes[1]
    for split in ("train", "val"):
        assert np.mean([row["spl"] * row["success"] for row in read_log_rows(tmp_path, split)]) > 0.9


def test_generated_floor_plans_are_distinct_and_connected():
    from envfactory.simulators.navigation.indoor.buildings import GeneratedScene
    from envfactory.simulators.navigation.indoor.floors import find_floors

    areas = set()
    for index in range(24):
        meshes = GeneratedScene(index // 2, held_out=bool(index % 2)).load_meshes()
        [floor] = find_floors(meshes)
        areas.add(floor.area)
        points = floor.cells * 0.05 + floor.origin
        for low, high in (slab.bounds[:, :2] for slab in meshes[1:-1:2]):
            assert ((low < points) & (points < high)).all(1).sum() * 0.05**2 > 0.3 * np.prod(high - low)
    assert len(areas) == 24


def count_wall_crossings(meshes, path):
    """Return how many moves of `path` intersect `meshes` at a height of 0.26 m or 1.25 m."""

    def compute_orientation(start, end, points):
        """Return a value that is positive for `points` left of the line from `start` to `end`."""
        direction = end - start
        offset = points - start
        return direction[..., 0] * offset[..., 1] - direction[..., 1] * offset[..., 0]

    cross_sections = [
        trimesh.intersections.mesh_plane(mesh, [0, 0, 1], [0, 0, z]) for mesh in meshes for z in (0.26, 1.25)
    ]
    wall_starts, wall_ends = np.concatenate(cross_sections)[..., :2].transpose(1, 0, 2)
    moved = np.flatnonzero((path[1:] != path[:-1]).any(1))
    starts = path[moved, None]
    ends = path[moved + 1, None]
    wall_spans_move = compute_orientation(starts, ends, wall_starts) * compute_orientation(starts, ends, wall_ends) < 0
    move_spans_wall = (
        compute_orientation(wall_starts, wall_ends, starts) * compute_orientation(wall_starts, wall_ends, ends) < 0
    )
    return (wall_spans_move & move_spans_wall).any(1).sum()


def test_no_wall_is_crossed_in_100000_random_steps(tmp_path):
    from envfactory.factory import _apply_defaults
    from envfactory.preparation import prepare_run

    thin_walls = [
        *make_room_meshes(),
        make_wall((0, 1), (4.3, 3.7)),
        make_wall((6, 5), (2, 4.9)),
        make_box((4, 1, 0), (4.02, 1.02, 2)),
    ]
    assert count_wall_crossings(thin_walls, np.array([[2.0, 1], [2, 3]])) == 1
    rng = np.random.default_rng(0)
    collisions = 0
    for scenes in (15, save_scene(tmp_path / "thin_walls.glb", thin_walls)):
        settings = {"scenes": scenes, "swap_building_k_episodes": 1, "auto_stop": False}
        arguments = {"env_id": "Indoor_PointNav", "env_specific_kwargs": settings, "max_episode_steps": 10**6}
        env = prepare_run(_apply_defaults("test", arguments, ())).simulators[0].make_env(0)
        for episode in range(15 if scenes == 15 else 5):
            env.reset_without_observation(seed=None if episode else 0)
            for action in rng.choice([1, 2, 3], 5000, p=[0.5, 0.3, 0.2]).tolist():
                env.step_without_observation(action)
            collisions += env.collisions
            assert count_wall_crossings(env._meshes, np.array(env.path)[:, :2]) == 0
    assert collisions > 10_000


def test_geodesic_distance_detours_around_wall():
    from envfactory.simulators.navigation.indoor.floors import DistanceField, find_floors

    [floor] = find_floors([*make_room_meshes(), make_wall((3, 0), (3, 4))])
    distance = DistanceField(floor, (1.0, 1.0))
    assert distance(1.0, 1.0) == pytest.approx(0)
    assert distance(2.01, 5.02) == pytest.approx(np.hypot(1.01, 4.02), rel=0.03)
    assert distance(5.0, 1.0) == pytest.approx(2 * np.hypot(2, 3.1), rel=0.04)


def test_moves_match_target_sensor(centred_settings):
    with make_envs(sensors=["global_pos", "target"], goal_distance=(2, 3), **centred_settings) as envs:
        before = envs.reset()[0]["global_pos"][0]
        [goal] = envs.get_attr("goal")
        assert before[:3].tolist() == [3, 3, 0]
        for action, forward_distance, degrees in [
            (FORWARD, 0.25, 0),
            (LEFT, 0, 10),
            (FORWARD, 0.25, 0),
            (RIGHT, 0, -10),
        ]:
            obs = step_all(envs, action)[0]
            after = obs["global_pos"][0]
            (cos, sin, distance) = obs["target"][0]
            heading = np.exp(1j * after[3])
            assert heading == pytest.approx(np.exp(1j * (before[3] + np.radians(degrees))), abs=1e-5)
            assert complex(*(after - before)[:2]) == pytest.approx(forward_distance * heading, abs=1e-5)
            assert complex(*after[:2]) + heading * complex(cos, sin) * distance == pytest.approx(complex(*goal), 1e-5)
            before = after


def test_target_dim_and_blind():
    with make_envs(sensors=None, target_dim=4, blind=True) as envs, make_envs(sensors=["target"]) as reference_envs:
        obs = envs.reset()[0]
        assert obs in envs.observation_space
        assert obs["target"].shape == (1, 3, 4, 4)
        assert (obs["target"] == reference_envs.reset()[0]["target"][..., None, None]).all()
        assert (np.unique(obs["rgb"]).tolist(), np.unique(obs["depth"]).tolist()) == ([128], [5])


def test_collision_penalty_is_subtracted_from_reward(centred_settings):
    settings = centred_settings | {"auto_stop": False}
    with make_envs(**settings) as unpenalized_envs, make_envs(collision_penalty=0.5, **settings) as penalized_envs:
        unpenalized_envs.reset()
        penalized_envs.reset()
        steps = [(step_all(unpenalized_envs, 1), step_all(penalized_envs, 1)) for _ in range(30)]
    penalties = [(unpenalized[1] - penalized[1]).item() for unpenalized, penalized in steps]
    assert penalties[:10] == [0] * 10
    assert penalties[-1] == pytest.approx(0.5)
    assert sum(penalties) == pytest.approx(0.5 * steps[-1][1][4]["collisions"][0])


@pytest.mark.parametrize(
    ("task", "options", "length"),
    [
        ("PointNav", {}, 400),
        ("FindObject", {"addl_repeat_count": 2}, 134),
        ("Explore", {}, 1000),
        ("PointNav", {"max_episode_steps": 450}, 450),
    ],
)
def test_time_limit_truncates(task, options, length):
    with make_envs(task, options=options) as envs:
        envs.reset()
        ends = [step_all(envs, LEFT)[2:4] for _ in range(length)]
    assert np.argwhere(ends).tolist() == [[length - 1, 1, 0]]


def test_stop_ends_episode_without_auto_stop():
    with make_envs(auto_stop=False) as envs:
        assert envs.single_action_space.n == 4
        assert_expert_level(run_expert_episodes(envs, 3)[0])
        _, reward, terminated, truncated, info = step_all(envs, 0)
    assert (reward, terminated, truncated, info["final_info"]["success"]) == (-0.01, True, False, 0)


def test_find_object_shows_cube_only_to_camera(centred_settings):
    centred_settings["scenes"] = save_scene(centred_settings["scenes"], [make_box((0, 0, -0.1), (6, 6, 0))])
    with pytest.raises(ValueError, match="no sensor 'target'"):
        make_envs("FindObject", ["target"])
    with make_envs("FindObject", ["rgb", "map"], **centred_settings) as envs:
        for _ in range(4):
            assert 1 <= envs.reset()[1]["distance_to_goal"] <= 3
            rewards = []
            has_seen_cube = False
            terminated = False
            while not terminated:
                obs, reward, terminated, _, info = envs.step(np.array(envs.call("shortest_path_action")))
                rewards += reward.tolist()
                has_seen_cube |= ((obs["rgb"][..., 0] > 150) & (obs["rgb"][..., 1] < 40)).any()
                assert not obs["map"][..., 0].any()
            assert rewards == pytest.approx([-0.025] * (len(rewards) - 1) + [9.975])
            assert 0.2 < info["final_info"]["distance_to_goal"] < 0.5
            assert has_seen_cube


@pytest.mark.parametrize(("extra_walls", "cells"), [([], 16), ([make_wall((3.5, 0), (3.5, 6))], 12)])
def test_explore_rewards_each_visible_cell_once(centred_settings, extra_walls, cells):
    save_scene(centred_settings["scenes"], make_room_meshes() + extra_walls)
    with make_envs("Explore", **centred_settings) as envs:
        initial_cell_count = envs.reset()[1]["cells_seen"][0]
        first_turn, second_turn = ([step_all(envs, LEFT) for _ in range(36)] for _ in range(2))
    assert first_turn[-1][4]["cells_seen"] == cells
    assert sum(result[1] for result in first_turn) == pytest.approx(0.1 * (cells - initial_cell_count))
    assert not any(result[1] for result in second_turn)


def test_rollout_depends_only_on_seed():
    sensors = {"rgb": {"size": 32}, "depth": {"size": 32}, "target": None, "map": None}
    options = {"num_envs": 2, "max_episode_steps": 3}
    with make_envs(sensors=sensors, options=options, swap_building_k_episodes=2) as envs:
        rollout = collect_rollout(envs, 10)
        assert_trees_equal(collect_rollout(envs, 10, seed=0), rollout)
    assert all(result[0] in envs.observation_space for result in rollout)
    with make_envs(sensors=sensors, options=options | {"backend": "process"}, swap_building_k_episodes=2) as envs:
        assert_trees_equal(collect_rollout(envs, 10), rollout)


def test_scene_changes_every_k_episodes():
    with make_envs("Explore", swap_building_k_episodes=3) as envs:
        names = [scenes[0] for scenes in collect_attribute_after_resets(envs, "scene", 7)]
    assert [names.index(name) for name in names] == [0, 0, 0, 3, 3, 3, 6]


@skip_if_missing("av")
def test_video_frames_match_render(tmp_path):
    import av

    with make_envs(options={"log_dir": tmp_path, "render_mode": "rgb_array", "max_episode_steps": 8}) as envs:
        envs.reset()
        rendered_frames = [envs.render()[0]]
        for _ in range(8):
            step_all(envs, LEFT)
            rendered_frames += envs.render()
    [path] = tmp_path.glob("main/train/videos/*.mp4")
    with av.open(path) as video:
        frames = {round(frame.time * 10): frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)}
    assert {0, 8} <= set(frames)
    for index in set(frames) - {8}:  # After step 8, render() shows the next episode.
        errors = [abs(frames[index].astype(int) - frame).mean() for frame in rendered_frames]
        assert np.argmin(errors) == index
        assert min(errors) < 4


@pytest.mark.parametrize(
    "settings",
    [
        {"swap_building_k_episodes": 0},
        {"target_dim": 2.5},
        {"blind": "no"},
        {"collision_penalty": -1},
        {"success_reward": float("nan")},
        {"goal_distance": 3},
        {"goal_distance": (3, 2)},
        {"goal_distance": (0.1, 2)},
        {"up_axis": "x"},
        {"scenes": [3]},
        {"scene": "a.glb"},
    ],
    ids=str,
)
def test_invalid_setting_error_names_setting(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        make_envs(**settings)
