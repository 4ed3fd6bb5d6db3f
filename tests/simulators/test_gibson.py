"""Gibson in generated rooms, and DummyGibson."""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from gibson_scenes import make_room, make_settings
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from interpreters import GIBSON, OLD_GYM, needs_gibson, needs_old_gym, run_docs_example
from process_support import find_by_name, get_descendants, get_sockets, have_exited, query_process
from support import assert_trees_equal, collect_rollout, read_log_rows, skip_if_missing, start_script, wait_until
from video_support import decode_video, list_videos, needs_video

import envfactory
from envfactory.cli import main

pytestmark = skip_if_missing("yaml", "cv2")
FORWARD, BACKWARD, RIGHT, LEFT, COAST = range(5)
CONFIG = """\
envname: HuskyNavigateEnv
model_id: hall  # in the assets' dataset
initial_pos: [2, 2, 0.14]
target_pos: [6, 4, 0.14]
initial_orn: [0, 0, 1.5708]
is_discrete: false
random: {random_initial_pose: true, random_init_x_range: [-0.5, 0.5], random_target_pose: false}
output: [nonviz_sensor, depth]
resolution: 64
speed: {timestep: 1e-2, frameskip: 2}
mode: gui
display_ui: true
ui_num: 1
ui_components: [RGB_FILLED]
"""


def make_gibson_envs(num_envs=1, options=None, python=GIBSON, **settings):
    arguments = {"python": python, "env_specific_kwargs": settings} | (options or {})
    return envfactory.vectorized("Gibson_HuskyNavigate", 0, num_envs, **arguments)


def choose_action(target, state):
    """Return the action that turns the Husky towards its goal, or else drives there at up to 1 m/s."""
    bearing = np.arctan2(target[1], target[0])
    speed = state[3] / 0.3
    yaw_rate = state[-1]
    error = bearing - 0.15 * yaw_rate
    if abs(error) > 0.15 and target[2] > 0.3:
        return LEFT if error > 0 else RIGHT
    target_speed = min(1.0, target[2] - 0.1)
    if speed < target_speed - 0.1:
        return FORWARD
    return BACKWARD if speed > target_speed + 0.1 else COAST


def compute_wall_depth(pose, room_size, angle):
    """Return the depth along the view axis at which a horizontal ray at `angle` from that axis hits a wall."""
    direction = np.array([np.cos(pose[3] + angle), np.sin(pose[3] + angle)])
    with np.errstate(divide="ignore"):
        return (abs(np.where(direction > 0, room_size, 0) - pose[:2]) / abs(direction)).min() * np.cos(angle)


@needs_gibson
@needs_video
def test_scripted_agent_reaches_goals_and_depth_matches_wall_distance(tmp_path):
    room_sizes = [(8, 6), (5, 7)]
    existing_processes = get_descendants()
    hall, den = (make_room(tmp_path / name, *size) for name, size in zip(("hall é", "den"), room_sizes, strict=True))
    (tmp_path / "starts.csv").write_text("goal_x,goal_y,x,y\n4,5,1.5,2\n")
    sensors = {"depth": {"size": (65, 33)}, "target": None, "state": None, "global_pos": None}
    options = {"sensors": sensors, "num_val_processes": 1, "log_dir": tmp_path / "logs"}
    with make_gibson_envs(
        2, options, scenes=hall, val_scenes=den, start_locations_file=tmp_path / "starts.csv"
    ) as envs:
        obs, info = envs.reset()
        assert envs.get_attr("scene") == ("hall é", "den")
        assert not info["success"].any()
        for step in range(1, 252):
            for pose, depth, room_size in zip(obs["global_pos"], obs["depth"], room_sizes, strict=True):
                for column in (0, 16, 32):  # Row 30 is just above the horizon, since the Husky pitches.
                    angle = np.arctan(1 - (2 * column + 1) / 33)
                    assert depth[30, column, 0] == pytest.approx(compute_wall_depth(pose, room_size, angle), rel=0.03)
            obs, _, terminated, truncated, info = envs.step(list(map(choose_action, obs["target"], obs["state"])))
            assert not terminated.any()
            assert truncated.tolist() == [step == 251] * 2
        assert info["final_info"]["success"].all()
        assert (info["final_info"]["distance_to_goal"] < 0.5).all()
        assert {socket.laddr.ip for socket in get_sockets(find_by_name("depth_render"))} == {"127.0.0.1"}
        child_processes = get_descendants() - existing_processes
    wait_until(lambda: have_exited(child_processes), 30)
    for split in ("train", "val"):
        (row,) = read_log_rows(tmp_path / "logs", split)
        assert row["success"] == 1
        assert row["r"] > 3.5 / 0.04  # The reward is the speed towards the goal.
        frames, times, _ = decode_video(list_videos(tmp_path / "logs", split)[0])
        assert frames[0].shape == (256, 512, 3)
        assert frames[0][:, :256].std() > 10
        assert times[-1] == pytest.approx(251 * times[1], rel=0.01)  # A slow machine records fewer frames.


@needs_gibson
def test_config_file_with_scene_changes(tmp_path):
    for name, length in {"hall": 8, "long": 9}.items():
        make_room(tmp_path / "assets/dataset" / name, length, length)
    config = tmp_path / "husky.yaml"
    config.write_text(CONFIG, "utf-8-sig", newline="\r\n")
    common_settings = {"gibson_config": config, "target_dim": 16, "swap_building_k_episodes": 1}
    options = {"max_episode_steps": 260}
    with make_gibson_envs(
        1, options, assets_dir=tmp_path / "assets", scenes=["hall", "long"], **common_settings
    ) as envs:
        with envfactory.vectorized("DummyGibson_HuskyNavigateEnv", env_specific_kwargs=common_settings) as dummy:
            assert (dummy.observation_space, dummy.action_space) == (envs.observation_space, envs.action_space)
        assert envs.single_action_space == spaces.Box(-0.02, 0.02, (4,))
        assert envs.single_observation_space["depth"].shape == (16, 16, 1)
        rollout = collect_rollout(envs, 260, seed=1)
        assert [step[3].item() for step in rollout[1:]] == [False] * 259 + [True]
        wall_depths = [result[0]["depth"][0, 7, 8, 0] for result in (rollout[0], rollout[-1])]
        assert sorted(wall_depths) == pytest.approx([6, 7], abs=0.01)
        assert len(find_by_name("depth_render")) == 1
        assert_trees_equal(collect_rollout(envs, 10, seed=1), rollout[:11])
        assert envs.reset(seed=2)[0]["target"][0, 2] != rollout[0][0]["target"][0, 2]


@needs_gibson
def test_held_out_starts_with_blind_and_blank_sensor(tmp_path):
    (tmp_path / "all.csv").write_text("1,1,5,5\n2,1,0.1,6,4,0.1\n3,1,5,5\n")
    (tmp_path / "val.csv").write_text("3;1\n")
    files = {"start_locations_file": tmp_path / "all.csv", "val_start_locations_file": tmp_path / "val.csv"}
    options = {"sensors": ["rgb", "depth", "target", "state", "global_pos"], "num_val_processes": 1}
    with make_gibson_envs(
        2, options, blind=True, blank_sensor=True, **files, **make_settings(tmp_path / "hall")
    ) as envs:
        starts = [
            envs.reset()[0]["global_pos"][:, 0].round(3).tolist() + list(envs.get_attr("goal")) for _ in range(12)
        ]
        assert set(map(tuple, starts)) == {(1, 3, (5, 5), (6, 4)), (2, 3, (6, 4), (6, 4))}
        obs = envs.step([FORWARD] * 2)[0]
        assert [np.unique(obs[name]).tolist() for name in ("rgb", "depth", "target", "state")] == [[128], [5], [0], [0]]
        assert not find_by_name("depth_render")


@needs_gibson
def test_docs_example_and_check_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MESA_GL_VERSION_OVERRIDE", "3.2")
    for name in ("Allensville", "Beechwood"):
        make_room(tmp_path / "dataset" / name)
    (tmp_path / "starts.csv").write_text("x,y,goal_x,goal_y\n1,1,4,5\n")
    assert run_docs_example("gibson.md", tmp_path) == "(2, 64, 64, 1) (2, 23) (2, 3)\n"
    assert main(["check", "Gibson", "--python", str(GIBSON)]) == 0
    assert "depth work" in capsys.readouterr().out


@needs_gibson
def test_missing_cuda_invalid_start_and_mismatched_mesh_raise(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hall = tmp_path / "hall"
    settings = make_settings(hall)
    with pytest.raises(ValueError, match="renders RGB with CUDA"):
        make_gibson_envs(options={"sensors": ["rgb"]}, **settings)
    (tmp_path / "starts.csv").write_text("x,y\n1,1\n9,1\n")
    with pytest.raises(ValueError, match=r"starts.csv, line 3: \(9.0, 1.0\) is off the floor"):
        make_gibson_envs(start_locations_file=tmp_path / "starts.csv", **settings)
    (hall / "mesh.obj").write_text((hall / "mesh_z_up.obj").read_text())
    with (
        make_gibson_envs(**settings) as envs,
        pytest.raises(envfactory.EnvError, match="from the physics engine's ray casts"),
    ):
        envs.reset()


@needs_gibson
def test_subprocesses_exit_when_main_process_is_killed(tmp_path):
    (tmp_path / "tmp").mkdir()
    code = f"""
        import time, envfactory, gibson_scenes
        settings = gibson_scenes.make_settings("hall")
        envs = envfactory.vectorized("Gibson_HuskyNavigate", python={str(GIBSON)!r}, env_specific_kwargs=settings)
        envs.reset()
        print("ready", flush=True)
        time.sleep(100)
    """
    with start_script(tmp_path, code, {"TMPDIR": str(tmp_path / "tmp")}) as script:
        assert script.stdout.readline() == "ready\n"
        child_processes = get_descendants(script.pid)
        assert find_by_name("depth_render") & child_processes
        shared_memory_files = [file for child in child_processes for file in Path("/dev/shm").glob(f"*_{child.pid}_*")]
        for process in [script, *(child for child in child_processes if "python" in query_process(child, "name", ""))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: have_exited(child_processes), 30)
    assert not list((tmp_path / "tmp").iterdir())
    assert not any(file.exists() for file in shared_memory_files)


@needs_old_gym
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"python": None}, "run scripts/install_gibson"),
        ({}, "lacks a package: No module named 'gibson'"),
        ({"scenes": None}, "needs a scene"),
        ({"scenes": "nowhere"}, "no scene directory at .*nowhere"),
        ({"scenes": "/"}, "mesh_z_up.obj does not exist"),
        ({"gibson_config": None}, "needs starts and goals"),
        ({"gibson_config": "gone.yaml"}, "gone.yaml does not exist"),
        ({"gibson_config": __file__}, "is not YAML"),
        ({"gibson_config": {"resoluton": 64}}, "Did you mean resolution"),
        ({"gibson_config": {"envname": "AntNavigateEnv"}}, "only HuskyNavigateEnv"),
        ({"gibson_config": {"output": ["semantics"]}}, "output must be"),
        ({"gibson_config": {"fov": 90}}, "in radians"),
        ({"gibson_config": {"initial_pos": [1, 2]}}, "initial_pos must be a list of 3"),
        ({"num_envs": 2, "options": {"num_val_processes": 1}}, "`val_scenes` or `val_start_locations_file`"),
    ],
)
def test_invalid_request_raises(overrides, message, tmp_path):
    with pytest.raises((ValueError, ImportError), match=message):
        make_gibson_envs(**{"python": OLD_GYM} | make_settings(tmp_path / "hall") | overrides)


@pytest.mark.parametrize("header", ["x,y,goal_x,note", "x1,y1,x2,y2", "x,y,gx,gy"])
def test_unrecognized_goal_columns_raise(header, tmp_path):
    path = tmp_path / "starts.csv"
    path.write_text(f"{header}\n1,2,3,4\n")
    with pytest.raises(ValueError, match="line 1: name the goal columns goal_x and goal_y"):
        make_gibson_envs(python=sys.executable, start_locations_file=path, **make_settings(tmp_path / "hall"))


def test_dummy_needs_no_files_and_logs_warning(caplog):
    settings = {"gibson_config": {"output": ["rgb_filled", "depth"]}, "target_dim": 8, "scenes": "not here"}
    with envfactory.vectorized("DummyGibson_HuskyNavigate", 0, 2, None, env_specific_kwargs=settings) as envs:
        assert re.search("DummyGibson_HuskyNavigate is a dummy", caplog.text)
        assert "dummy" in envs.options.route
        assert list(envs.single_observation_space) == ["rgb", "depth", "target"]
        results = collect_rollout(envs, 251)
        assert all(result[0] in envs.observation_space for result in results)
        assert results[-1][3].all()
        assert_trees_equal(collect_rollout(envs, 5, seed=0), results[:6])


NUMBERS = st.floats(-99, 99).map(lambda number: round(number, 2))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([2, 3]), st.sampled_from(",;\t"), st.sampled_from([None, "goal_{}", "Target {} (m)"]))
def test_goals_are_parsed_with_their_starts(data, size, delimiter, goal_name):
    from envfactory.simulators.navigation.starts import read_start_locations

    rows = data.draw(st.lists(st.lists(NUMBERS, min_size=2 * size, max_size=2 * size), min_size=1, max_size=4))
    order = data.draw(st.permutations(range(2 * size))) if goal_name else range(2 * size)
    header = [[*"xyz"[:size], *map(goal_name.format, "xyz"[:size])]] if goal_name else []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "starts.csv")
        path.write_text("".join(delimiter.join(str(row[column]) for column in order) + "\n" for row in header + rows))
        starts = read_start_locations(path, with_goals=True)
        assert [starts.starts_by_line[line] + starts.goals_by_line[line] for line in starts.starts_by_line] == rows
        assert not goal_name or read_start_locations(path).starts_by_line == starts.starts_by_line
