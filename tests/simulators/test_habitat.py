"""Habitat_PointNav on habitat-sim. pip cannot install it, so these tests are skipped in CI too."""

import gzip
import importlib.util
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_trees_equal, collect_rollout, read_log_rows, run_script

import envfactory
from envfactory.core.errors import OptionError

if not all(map(importlib.util.find_spec, ("habitat", "habitat_sim"))):
    pytest.skip("needs Habitat", allow_module_level=True)

from habitat_scenes import make_dataset, read_episodes, skip_image_based_lighting, write_episodes, write_scene
from navigation_support import (
    assert_expert_level,
    collect_attribute_after_resets,
    make_room_meshes,
    run_expert_episodes,
)

pytestmark = pytest.mark.filterwarnings("ignore:Starting with ImageIO v3")  # from habitat-lab's import


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("my {data} (é)"))


@pytest.fixture
def make_envs(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_image_based_lighting(tmp_path)

    def create_envs(sensors=("global_pos",), options=(), **settings):
        options = {"seed": 0, "backend": "auto" if "num_envs" in options else "inline", **dict(options)}
        settings = dataset | settings
        return envfactory.vectorized("Habitat_PointNav", sensors=sensors, env_specific_kwargs=settings, **options)

    return create_envs


@pytest.fixture
def episodes(dataset):
    return read_episodes(dataset["episodes_file"])


def write_single_file_dataset(*episodes):
    """Write a dataset with only `episodes`, and return the settings that select it."""
    write_episodes("few.json.gz", episodes)
    return {"episodes_file": "few.json.gz", "val_scenes": None}


def test_expert_succeeds_and_validation_uses_held_out_scenes(make_envs):
    import av

    options = {"num_envs": 2, "num_val_processes": 1, "log_dir": "logs", "vis_interval": 1000}
    with make_envs(options=options) as envs:
        metrics, visited_scenes = run_expert_episodes(envs, 100)
    assert_expert_level(metrics)
    assert visited_scenes == {0: {"alder", "birch", "cedar"}, 1: {"held_out"}}
    for split in ("train", "val"):
        assert np.mean([row["spl"] * row["success"] for row in read_log_rows("logs", split)]) > 0.9
        [path] = Path("logs/main", split, "videos").glob("*.mp4")
        with av.open(path) as video:
            frames = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        assert frames.shape[1:] == (256, 512, 3)
        assert max(min(frame[:, :256].std(), frame[:, 256:].std()) for frame in frames) > 10


def test_rollout_matches_unmodified_habitat(make_envs, dataset, episodes, tmp_path):
    settings = write_single_file_dataset(episodes[0]) | {"auto_stop": False, "success_reward": 2.5}
    with make_envs(None, {"autoreset_mode": "disabled"}, **settings) as envs:
        envs.reset()
        actions = []
        actual_steps = []
        while not actual_steps or not actual_steps[-1][2]:
            actions += [1] if len(actions) < 12 else envs.call("shortest_path_action")  # Starts with a detour.
            actual_steps.append(envs.step(np.array(actions[-1:])))
    reference_script = f"""
        import pickle, habitat, habitat.core.environments
        config = habitat.get_config("benchmark/nav/pointnav/pointnav_habitat_test.yaml")
        with habitat.config.read_write(config):
            config.habitat.dataset.data_path = "few.json.gz"
            config.habitat.dataset.scenes_dir = {dataset["scenes_dir"]!r}
            config.habitat.simulator.habitat_sim_v0.gpu_device_id = -1
        env = habitat.core.environments.RLTaskEnv(config)
        env.reset()
        steps = [env.step(action) for action in {actions}]
        open("reference_script.pickle", "wb").write(pickle.dumps([(dict(o), r, d, dict(i)) for o, r, d, i in steps]))
    """
    run_script(tmp_path, reference_script)
    expected_steps = pickle.loads(Path("reference_script.pickle").read_bytes())
    for (obs, reward, terminated, _, info), (expected_obs, expected_reward, done, metrics) in zip(
        actual_steps, expected_steps, strict=True
    ):
        distance, angle = expected_obs["pointgoal_with_gps_compass"]
        np.testing.assert_array_equal(obs["rgb"][0], expected_obs["rgb"])
        np.testing.assert_allclose(
            obs["depth"][0], np.where(expected_obs["depth"], expected_obs["depth"], 1) * 10, atol=1e-5
        )
        np.testing.assert_allclose(obs["target"][0], [np.cos(angle), np.sin(angle), distance], atol=1e-3)
        assert (reward[0], terminated[0]) == (pytest.approx(expected_reward, abs=1e-5), done)
        for key in ("success", "spl", "distance_to_goal"):
            assert info[key][0] == pytest.approx(metrics[key], abs=1e-5)
    assert 0 < metrics["spl"] < 1


def test_indoor_geodesic_distances_match_habitat(make_envs, dataset):
    from envfactory.simulators.navigation.indoor.buildings import find_scene_files
    from envfactory.simulators.navigation.indoor.floors import DistanceField, find_floors

    files = find_scene_files(dataset["scenes_dir"], None, needs_textures=False)
    floors = {scene.name: find_floors(scene.load_meshes())[0] for scene in files}
    ratios = []
    with make_envs(val_scenes=None, swap_building_k_episodes=30) as envs:
        for _ in range(120):
            obs, info = envs.reset()
            floor = floors[envs.get_attr("scene")[0]]
            start = obs["global_pos"][0, :2]
            [goal] = envs.get_attr("goal")
            if floor.is_walkable(*start) and floor.is_walkable(*goal):
                ratios.append(DistanceField(floor, goal)(*start) / info["distance_to_goal"][0])
    print(f"Indoor / Habitat over {len(ratios)} episodes: {min(ratios):.3f} to {max(ratios):.3f}")
    assert len(ratios) > 100
    assert 0.9 < min(ratios) <= max(ratios) < 1.1


def test_rollout_depends_only_on_seed_including_zero(make_envs):
    sensors = {"color": {"size": (24, 32)}, "depth": {"size": 16}, "target": None, "map": None}
    settings = {"swap_building_k_episodes": 2, "target_dim": 2}
    options = {"max_episode_steps": 3}
    np.random.seed(5)
    with make_envs(sensors, options, **settings) as envs:
        rollout = collect_rollout(envs, 15)
        assert_trees_equal(collect_rollout(envs, 15, seed=0), rollout)
        assert not np.array_equal(envs.reset(seed=1)[0]["target"], rollout[0][0]["target"])
    assert np.random.random() == np.random.RandomState(5).random()
    assert all(result[0] in envs.observation_space for result in rollout)
    with make_envs(sensors, options | {"backend": "process"}, **settings) as envs:
        assert_trees_equal(collect_rollout(envs, 15), rollout)


def test_external_python_gives_same_rollout(make_envs):
    sensors = {"rgb": {"size": (24, 32)}, "depth": {"size": 16}, "target": None}
    results = []
    for python in (None, sys.executable):
        options = {"num_envs": 2, "max_episode_steps": 3, "render_mode": "rgb_array", "python": python}
        with make_envs(sensors, options, swap_building_k_episodes=1) as envs:
            results.append([collect_rollout(envs, 8), envs.render(), envs.call("shortest_path_action")])
    assert_trees_equal(*results)


def test_all_episodes_run_before_any_repeats(make_envs):
    with make_envs(scenes="alder.glb") as envs:
        assert len(set(collect_attribute_after_resets(envs, "episode_id", 30))) == 30


def test_time_limit_truncates_and_stop_terminates(make_envs):
    with make_envs(auto_stop=False) as envs:
        envs.reset()
        ends = [envs.step(np.array([action]))[2:4] for action in [2] * 500 + [0] + [2] * 499 + [0]]
    assert np.argwhere(ends)[:, :2].tolist() == [[499, 1], [500, 0], [1000, 0], [1000, 1]]


def test_vectorized_options_apply(make_envs):
    import gymnasium

    options = {
        "addl_repeat_count": 2,
        "frame_stack": 2,
        "add_timestep": True,
        "render_mode": "rgb_array",
        "wrappers": [lambda env, rank: gymnasium.wrappers.TransformReward(env, lambda reward: 100 * reward)],
    }
    with make_envs(["rgb", "global_pos"], options, blind=True) as envs:
        envs.reset()
        obs, reward, *_ = envs.step(np.array([1]))
        [frame] = envs.render()
    assert obs in envs.observation_space
    assert (obs["rgb"] == 128).all()
    assert np.diff(obs["global_pos"][0, :, 3]) % (2 * np.pi) == pytest.approx(np.radians(30), abs=1e-5)
    assert reward == pytest.approx(-3)
    assert frame[:, :256].std() > 10


def test_two_envs_in_one_process_raise(make_envs):
    with pytest.raises(OptionError, match="process per env"):
        make_envs(options={"num_envs": 2, "backend": "inline"})
    with make_envs() as envs:
        with pytest.raises(OptionError, match="open in this process"):
            make_envs()
        assert envs.reset()[0] in envs.observation_space


def test_gpus_are_assigned_round_robin(dataset):
    from envfactory.factory import _apply_defaults
    from envfactory.preparation import prepare_run

    def select_devices(has_gpu, **settings):
        simulator = prepare_run(
            _apply_defaults("", {"env_id": "Habitat_PointNav", "env_specific_kwargs": dataset | settings}, ())
        ).simulators[0]
        return [simulator.device(rank, has_gpu) for rank in range(3)]

    assert select_devices(True, gpu_devices=[2, 5]) == [2, 5, 2]
    assert (select_devices(True), select_devices(False), select_devices(True, gpu_devices=-1)) == (
        [0] * 3,
        [-1] * 3,
        [-1] * 3,
    )
    with pytest.raises(OptionError, match="no NVIDIA GPU"):
        select_devices(False, gpu_devices=[0])


def test_per_scene_files_and_separate_validation_file(make_envs, episodes):
    Path("train/content").mkdir(parents=True)
    write_episodes("train/train.json.gz", [])
    for name in ("alder", "birch"):
        scene_episodes = [episode for episode in episodes if episode["scene_id"] == f"{name}.glb"]
        scene_episodes = [episode | {"scene_id": f"data/scene_datasets/{name}.glb"} for episode in scene_episodes]
        write_episodes(f"train/content/{name}.json.gz", scene_episodes)
    Path("val.json").write_text(json.dumps({"episodes": episodes[30:60]}))
    settings = {"episodes_file": "train/train.json.gz", "val_episodes_file": "val.json", "val_scenes": None}
    with make_envs(options={"num_envs": 2, "num_val_processes": 1}, swap_building_k_episodes=1, **settings) as envs:
        assert set(collect_attribute_after_resets(envs, "scene", 3)) == {("alder", "birch")}


@pytest.mark.parametrize("directory", ["content", "parts"])
def test_episodes_match_habitat_dataset_loader(make_envs, episodes, directory):
    from envfactory.simulators.navigation.habitat.standalone.lab import habitat

    Path(directory).mkdir()
    write_episodes(f"{directory}/alder.json.gz", episodes[1:2])
    write_episodes(f"{directory}/birch.json.gz", episodes[30:32])
    extra_fields = {} if directory == "content" else {"content_scenes_path": "{data_path}/parts/{scene}.json.gz"}
    write_episodes("all.json.gz", episodes[:1], **extra_fields)
    config = habitat.config.default_structured_configs.DatasetConfig(data_path="./all.json.gz")
    expected_ids = sorted(episode.episode_id for episode in habitat.make_dataset("PointNav-v1", config=config).episodes)
    with make_envs(episodes_file="all.json.gz", val_scenes=None, swap_building_k_episodes=2) as envs:
        assert sorted(ids[0] for ids in collect_attribute_after_resets(envs, "episode_id", 4)) == expected_ids


def test_start_above_floor_renders_same_map(make_envs, episodes):
    x, y, z = episodes[0]["start_position"]
    frames = []
    for height_offset in (0, 1):
        settings = write_single_file_dataset(episodes[0] | {"start_position": [x, y + height_offset, z]})
        with make_envs(options={"render_mode": "rgb_array"}, **settings) as envs:
            envs.reset()
            frames.append(envs.render()[0][:, 256:])
    np.testing.assert_array_equal(*frames)


def test_unreachable_goal_raises(make_envs, episodes):
    with make_envs(**write_single_file_dataset(episodes[0] | {"goals": [{"position": [50, 0, 50]}]})) as envs:  # noqa: SIM117
        with pytest.raises(envfactory.EnvError, match=r"few\.json\.gz, episode 'alder-0' has no path"):
            envs.reset()


def test_start_at_goal_has_finite_metrics(make_envs, episodes):
    with make_envs(
        **write_single_file_dataset(episodes[0] | {"goals": [{"position": episodes[0]["start_position"]}]})
    ) as envs:
        envs.reset()
        _, reward, terminated, _, info = envs.step(np.array([1]))
    assert (reward, terminated, info["final_info"]["spl"]) == (pytest.approx(9.99), True, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (gzip.compress(b'{"episodes": []}')[:-9], "is not JSON"),
        (b"[1]", "is not JSON"),
        (b'{"episodes": []}', "has no episodes"),
        (b'{"episodes": [{}]}', "index 0 lacks 'start_rotation'"),
        (b'{"episodes": [{"start_rotation": [0, 0, 0, 0]}]}', "start_rotation is zero"),
        (b'{"episodes": [], "content_scenes_path": "parts"}', "content_scenes_path must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_episodes_file_error_names_file(make_envs, content, message):
    if content is not None:
        Path("bad.json.gz").write_bytes(content)
    with pytest.raises(OptionError, match=rf"bad\.json\.gz.*{message}"):
        make_envs(episodes_file="bad.json.gz")


@pytest.mark.parametrize("message", ["does not exist", "is empty", "is not a complete", "cannot load", "has no floor"])
def test_invalid_scene_error_names_file(make_envs, dataset, episodes, message):
    path = Path(shutil.copy(Path(dataset["scenes_dir"], "alder.glb"), "bad.glb"))
    content = path.read_bytes()
    if message == "does not exist":
        path.unlink()
    elif message == "has no floor":
        write_scene(path, make_room_meshes()[1:])
    else:
        path.write_bytes(
            {"is empty": b"", "is not a complete": content[:999]}.get(message, content.replace(b"{", b"?"))
        )
    settings = write_single_file_dataset(episodes[0] | {"scene_id": "bad.glb"}) | {"scenes_dir": "."}
    with pytest.raises(OptionError, match=r"bad\.glb") as raised:
        make_envs(options={"backend": "process"}, **settings)
    assert message in str(raised.value)


def test_unknown_scene_error_suggests_name(make_envs):
    with pytest.raises(OptionError, match=r"'brich'.*Did you mean birch"):
        make_envs(scenes=["alder", "brich"])


def test_habitat_private_names_exist(make_envs):
    from envfactory.simulators.navigation.habitat.standalone import private

    with make_envs({"depth": {"size": (8, 8)}}) as envs:
        envs.reset()
        (sim,) = (env.sim for env in envs.get_attr("habitat_env"))
        start = sim.get_agent_state().position.copy()
        sim.get_agent(0).scene_node.translate([1.0, 0.0, 0.0])
        private.move_agents_to_start(sim)
        np.testing.assert_allclose(sim.get_agent_state().position, start)
        assert private.get_camera(sim, str(("depth", (8, 8)))).get_observation().shape == (8, 8)


@pytest.mark.parametrize("sensor", ["depth", "rgb"])
def test_video_uses_same_camera_type_as_agent(make_envs, sensor):
    with make_envs([sensor], {"log_dir": "logs"}) as envs:
        image = envs.reset()[0][sensor][0]
        view = envs.call("render")[0][:, :256]
    expected = image if sensor == "rgb" else np.broadcast_to(255 - 25.5 * image, view.shape)
    np.testing.assert_allclose(view, expected, atol=1.01)
