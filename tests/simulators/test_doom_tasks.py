"""Doom's navigation tasks, sensors, textures and videos, tested with the ViZDoom engine."""

import collections
import importlib.util
import itertools
import math
import re

import numpy as np
import pytest
from support import assert_trees_equal, collect_rollout, read_log_rows, skip_if_missing

import envfactory

if importlib.util.find_spec("vizdoom"):
    import cv2

    from envfactory.simulators.doom import layouts
    from envfactory.simulators.doom.config import FREEDOOM
    from envfactory.simulators.doom.tasks import CoverageMap
    from envfactory.simulators.doom.textures import TextureSet, read_textures, split_textures
    from envfactory.simulators.doom.wad import Wad

pytestmark = skip_if_missing("vizdoom")
LEFT, RIGHT, FORWARD = range(3)
CLUTTER_TASKS = ["PointGoalWithClutter", "MultiGoalWithClutter", "NearestGoalWithClutter"]
LOW_RESOLUTION = {"resolution": (120, 160)}


def select_steering_action(bearing):
    """Return the action that heads toward a point `bearing` degrees to the left."""
    bearing = (bearing + 180) % 360 - 180
    if abs(bearing) < 12:
        return FORWARD
    return LEFT if bearing > 0 else RIGHT


def steer_to_goal(obs):
    ahead, left = obs["goal"][0, :2]
    return select_steering_action(math.degrees(math.atan2(left, ahead)))


def make_shortest_path_agent(layout, step=8):
    """Return an agent that follows the shortest path around the obstacles to the first goal."""
    axis = range(24, layouts.ROOM_SIZE - 23, step)
    free = set(itertools.product(axis, axis))
    for x, y in layout.obstacles:
        free -= set(itertools.product(range(x - 32, x + 33, step), range(y - 32, y + 33, step)))
    next_position = {layout.goals[0]: layout.goals[0]}
    queue = collections.deque(layout.goals[:1])
    while queue:
        position = queue.popleft()
        x, y = position
        for neighbor in ((x + step, y), (x - step, y), (x, y + step), (x, y - step)):
            if neighbor in free and neighbor not in next_position:
                next_position[neighbor] = position
                queue.append(neighbor)
    assert free == set(next_position), "every free position must be reachable"
    positions = np.array(list(next_position))

    def select_action(obs):
        x, y, angle = obs["state"][0]
        nearest = tuple(positions[np.hypot(*(positions - (x, y)).T).argmin()])
        waypoint = next_position[next_position[next_position[nearest]]]
        return select_steering_action(math.degrees(math.atan2(waypoint[1] - y, waypoint[0] - x)) - angle)

    return select_action


def reset_with_layout(envs, size, start, goals=(), obstacles=()):
    """Start an episode in a room with these positions, facing east, and return the observation."""
    layout = layouts.Layout(np.zeros((1, 1), int), size, 1, start, 0, list(goals), dict(obstacles))
    envs.set_attr("generate_layout", lambda: layout)
    return envs.reset()[0]


def finish_episode(envs, obs, agent):
    """Run `agent` until the episode ends, and return the result of the last step."""
    while True:
        result = envs.step([agent(obs)])
        obs, _, terminated, truncated, _ = result
        if terminated[0] or truncated[0]:
            return result


@pytest.mark.parametrize("task", ["PointGoal", *CLUTTER_TASKS])
def test_scripted_agents_reach_goal(task, tmp_path):
    options = {"sensors": ["goal", "state"], "addl_repeat_count": 2, "log_dir": tmp_path, "vis_interval": None}
    with envfactory.vectorized(f"Doom_{task}", seed=0, **options) as envs:
        obs = envs.reset()[0]
        success_count = 0
        for _ in range(40):
            layout = envs.get_attr("layout")[0]
            assert tuple(obs["state"][0, :2]) == layout.start
            obs, _, terminated, _, _ = finish_episode(
                envs, obs, steer_to_goal if task == "PointGoal" else make_shortest_path_agent(layout)
            )
            success_count += terminated[0]
    assert success_count >= 38
    assert sum(row["success"] for row in read_log_rows(tmp_path)) == success_count


def test_goal_rewards_and_time_limit():
    with envfactory.vectorized("Doom_PointGoal", seed=0, sensors=["goal", "time"], addl_repeat_count=6) as envs:
        obs = reset_with_layout(envs, 384, (50, 100), [(300, 130)])
        np.testing.assert_array_equal(obs["goal"], [[250, 30]])
        _, _, terminated, truncated, info = finish_episode(envs, obs, lambda obs: FORWARD)
        last = info["final_obs"][0]
        assert (terminated[0], truncated[0], info["final_info"]["success"][0]) == (True, False, True)
        assert 32 < math.hypot(*last["goal"]) <= 40
        assert info["episode"]["r"][0] == 100 - last["time"][0]

        _, reward, terminated, truncated, info = finish_episode(envs, obs, lambda obs: LEFT)
        assert (terminated[0], truncated[0], info["final_info"]["success"][0]) == (False, True, False)
        assert (reward[0], info["episode"]["r"][0], info["final_obs"][0]["time"][0]) == (-6, -1000, 1000)


def test_truncated_episode_is_logged_as_failure(tmp_path):
    with envfactory.vectorized("Doom_PointGoal", 0, log_dir=tmp_path, vis_interval=None, max_episode_steps=1) as envs:
        envs.reset()
        assert envs.step([LEFT])[4]["final_info"]["success"].tolist() == [False]
    assert [row["success"] for row in read_log_rows(tmp_path)] == [0]


@pytest.mark.parametrize(
    ("task", "expected_success"), [("MultiGoalWithClutter", True), ("NearestGoalWithClutter", False)]
)
def test_farther_goal_is_success_only_in_multi_goal_task(task, expected_success):
    options = {"sensors": ["goal"], "env_specific_kwargs": {"n_goal_objects": 2}, "max_episode_steps": 100}
    with envfactory.vectorized(f"Doom_{task}", seed=0, **options) as envs:
        obs = reset_with_layout(envs, 384, (50, 100), [(50, 200), (300, 100)])
        assert finish_episode(envs, obs, lambda obs: FORWARD)[2][0] == expected_success


def test_repeated_action_stops_at_same_tic_as_single_steps():
    options = {"seed": 0, "sensors": ["state", "time"], "autoreset_mode": "disabled"}
    rng = np.random.default_rng(0)
    success_count = 0
    with (
        envfactory.vectorized("Doom_MultiGoalWithClutter", addl_repeat_count=7, **options) as repeated,
        envfactory.vectorized("Doom_MultiGoalWithClutter", **options) as single,
    ):
        assert_trees_equal(repeated.reset(), single.reset())
        while success_count < 15:
            action = rng.choice(3, 1, p=[0.3, 0.1, 0.6])
            total_reward = 0
            obs, reward, terminated, truncated, _ = repeated.step(action)
            for _ in range(8):
                expected, tic_reward, *ends, _ = single.step(action)
                total_reward += tic_reward
                if np.any(ends):
                    assert_trees_equal(repeated.reset(), single.reset())
                    break
            assert_trees_equal([obs, reward, terminated, truncated], [expected, total_reward, *ends])
            success_count += terminated[0]


def test_walking_explores_more_than_turning():
    def select_exploring_action(obs):
        return FORWARD if obs["depth"][0, 58, 60:100].min() > 70 else LEFT

    options = {"sensors": ["depth"], "addl_repeat_count": 3, "env_specific_kwargs": LOW_RESOLUTION}
    with envfactory.vectorized("Doom_Exploration", **options) as envs:
        for seed in range(3):
            ends = [
                finish_episode(envs, envs.reset(seed=seed)[0], agent)
                for agent in (select_exploring_action, lambda obs: LEFT)
            ]
            assert all(truncated[0] and info["episode"]["l"][0] == 250 for *_, truncated, info in ends)
            walking, turning = (end[4]["episode"]["r"][0] for end in ends)
            assert walking > 1.5 * turning > 0
            assert turning < math.pi * 5.5**2


def test_coverage_counts_visible_cells_once():
    floor = np.zeros((layouts.HOUSE_CELLS,) * 2, bool)
    floor[:, 3] = floor[:, 5] = True  # two corridors
    coverage = CoverageMap(floor)
    assert coverage.mark_visible_cells(420, 140, 0) == 6  # the player's cell and 200 units of corridor
    assert coverage.mark_visible_cells(420, 140, 0) == coverage.mark_visible_cells(420, 140, 90) == 0
    assert coverage.mark_visible_cells(460, 140, 0) == 1
    assert coverage.mark_visible_cells(420, 140, 180) == 5


def test_generated_layouts_are_solvable():
    rng = np.random.default_rng(0)
    for goals, obstacles, distance in [(1, 0, 40), (3, 8, 55), (layouts.MAX_GOALS, layouts.MAX_OBSTACLES, 120)] * 20:
        room_layout = layouts.generate_room(rng, goals, obstacles, distance)
        assert (len(room_layout.goals), len(room_layout.obstacles)) == (goals, obstacles)
        distances = [math.dist(room_layout.start, goal) for goal in room_layout.goals]
        assert distance < distances[0]
        assert (np.diff(distances) > 0).all()
        for a, b in itertools.combinations([room_layout.start, *room_layout.goals, *room_layout.obstacles], 2):
            assert np.abs(np.subtract(a, b)).max() >= (
                80 if a in room_layout.obstacles and b in room_layout.obstacles else 40
            )
        make_shortest_path_agent(room_layout)

        house_layout = layouts.generate_house(rng)
        floor = (house_layout.sectors != layouts.WALL).astype(np.uint8)
        assert cv2.connectedComponents(floor, connectivity=4)[0] == 2  # the walls, and one floor
        i, j = np.divide(house_layout.start, layouts.CELL).astype(int)
        assert floor[i - 1 : i + 1, j - 1 : j + 1].all()


@pytest.mark.parametrize("size", [(120, 160), (240, 320), (480, 640)])
def test_depth_and_segmentation_match_the_geometry(size):
    options = {"sensors": ["depth", "segmentation"], "env_specific_kwargs": {"resolution": size}}
    height, width = size
    with envfactory.vectorized("Doom_PointGoal", seed=0, **options) as envs:
        for distance in (120, 200, 320, 440):
            x = 2000 - distance
            obs = reset_with_layout(envs, 2000, (x, 1000), [(x + 100, 1070)], {(x + 80, 950): 32})
            depth = obs["depth"][0, ..., 0]
            ids = obs["segmentation"][0, ..., 0]
            horizon = height // 2 - 1
            np.testing.assert_allclose(depth[horizon][ids[horizon] == 0], distance, atol=11)
            eye_height = 41
            focal_length = 1.2 * width / 2  # Doom's pixels are 1.2 times as tall as wide
            assert depth[-1, width // 2] == pytest.approx(eye_height * focal_length / (height / 2), abs=11)
            [goal], [pillar] = (set(half.ravel()) - {0} for half in np.hsplit(ids, 2))
            assert goal != pillar
            assert np.median(depth[ids == goal]) == pytest.approx(100, abs=11)
            assert np.median(depth[ids == pillar]) == pytest.approx(80, abs=11)
        for _ in range(12):  # The pillar keeps its ID while it moves across the screen and the goal leaves it.
            ids = envs.step([RIGHT])[0]["segmentation"]
        assert set(ids.ravel()) == {0, pillar}
        far = reset_with_layout(envs, 4000, (100, 2000), [(50, 50)])["depth"]
        assert far[0, horizon, width // 2] == far.max() == envs.single_observation_space["depth"].high.max()


@pytest.mark.parametrize("task", ["NearestGoalWithClutter", "Exploration"])
def test_seed_determines_layouts_and_textures_on_every_backend(task):
    options = {"seed": 0, "num_envs": 2, "num_val_processes": 1, "max_episode_steps": 6, "addl_repeat_count": 3}
    with envfactory.vectorized(f"Doom_{task}", backend="inline", **options) as envs:
        first = collect_rollout(envs, 20)
        assert_trees_equal(collect_rollout(envs, 20, seed=0), first)
        assert all(result[0] in envs.observation_space for result in first)
    assert set(first[0][0]) == {"color", "map", "time", "depth" if task == "Exploration" else "goal"}
    assert first[0][0]["color"].shape == (2, 240, 320, 3)
    for sensor in ("color", "map"):
        assert len({frame.tobytes() for start in first[::6] for frame in start[0][sensor]}) == 8
    with envfactory.vectorized(f"Doom_{task}", backend="process", **options) as envs:
        assert_trees_equal(collect_rollout(envs, 20), first)


def hash_squares(pixels):
    """Return a hash of every square of 32 pixels, at every offset."""
    hashes = pixels.astype(np.uint64)
    factors = iter(np.random.PCG64(1).random_raw(10) | np.uint64(1))
    for size in (1, 2, 4, 8, 16):
        hashes = hashes[size:] * next(factors) + hashes[:-size]
        hashes = hashes[:, size:] * next(factors) + hashes[:, :-size]
    return hashes.ravel()


def test_texture_sets_share_no_patch():
    train, validation = split_textures(FREEDOOM)
    textures = {(texture.name, texture.is_wall): texture for texture in read_textures(Wad(FREEDOOM))}
    patches = []
    squares = []
    for texture_set in (train, validation):
        assert len(texture_set.walls) > 100
        assert len(texture_set.flats) > 25
        members = [textures[name, True] for name in texture_set.walls] + [
            textures[name, False] for name in texture_set.flats
        ]
        patches.append({patch for texture in members for patch in texture.patches})
        squares.append(np.concatenate([hash_squares(texture.pixels) for texture in members]))
    assert not patches[0] & patches[1]
    seen = np.sort(squares[0])
    held_out = np.sort(squares[1])
    assert (seen.take(seen.searchsorted(held_out), mode="clip") != held_out).all()


@pytest.mark.parametrize("names", [("ESPIGR1", "ESPIBR1"), ("AROCK4", "P-FRBLU2"), ("ROCK3", "RROCK13")])
def test_recolored_or_shifted_image_is_not_in_both_sets(names):
    train, validation = (
        {*texture_set.walls, *texture_set.flats}.intersection(names) for texture_set in split_textures(FREEDOOM)
    )
    assert not (train and validation)


@skip_if_missing("scipy")
def test_no_validation_texture_correlates_with_training_texture_at_any_offset():
    from scipy import fft

    wad = Wad(FREEDOOM)
    brightness = np.frombuffer(wad.read(wad.names.index("PLAYPAL")), np.uint8, 768).reshape(256, 3).max(1)
    textures = {(texture.name, texture.is_wall): texture for texture in read_textures(wad)}

    def compute_spectrum(name, is_wall):
        detail = brightness[textures[name, is_wall].pixels].astype(np.float32)
        for axis in (0, 1):
            detail -= np.roll(detail, 1, axis)
        spectrum = fft.rfft2(np.tile(detail, (4, 4))[:128, :128])
        spectrum /= np.sqrt(abs(spectrum) + 1e-3)  # Without whitening, any two striped images would match.
        return spectrum / (np.linalg.norm(fft.irfft2(spectrum)) + 1e-9)

    def compute_similarity(name, is_wall):
        return abs(fft.irfft2(training_spectra * compute_spectrum(name, is_wall).conj())).max()

    train, validation = (
        [(name, True) for name in texture_set.walls] + [(name, False) for name in texture_set.flats]
        for texture_set in split_textures(FREEDOOM)
    )
    training_spectra = np.array([compute_spectrum(*key) for key in train])
    assert compute_similarity("SKSNAKE4", True) > 0.4, "the measure finds a recolored and shifted SFLR4_1"
    assert [key for key in validation if compute_similarity(*key) > 0.15] == []


def test_engine_renders_every_texture():
    """The engine silently renders a checkerboard for an unknown texture name."""
    walls, flats = (
        [name for texture_set in split_textures(FREEDOOM) for name in getattr(texture_set, k)]
        for k in ("walls", "flats")
    )
    with envfactory.vectorized("Doom_PointGoal", sensors=["rgb"], env_specific_kwargs=LOW_RESOLUTION) as envs:
        reset_with_layout(envs, 384, (284, 192), [(50, 50)])
        settings = envs.get_attr("_settings")[0]

        def render_wall_and_floor(wall, flat):
            settings.textures = TextureSet((wall,), (flat,), frozenset())
            frame = envs.reset(seed=0)[0]["rgb"][0]
            return frame[:90].tobytes(), frame[105:].tobytes()

        unknown = render_wall_and_floor("NOWALL", "NOFLAT")
        assert render_wall_and_floor("NOWALL2", "NOFLAT2") == unknown
        for names in zip(walls, itertools.cycle(flats)):
            assert not set(render_wall_and_floor(*names)) & set(unknown), names


@pytest.mark.parametrize("scenario", ["Exploration", "MyWayHome"])
def test_env_uses_texture_set_of_its_split(scenario):
    options = {
        "num_envs": 2,
        "num_val_processes": 1,
        "env_specific_kwargs": LOW_RESOLUTION | {"randomize_textures": True},
    }
    with envfactory.vectorized(f"Doom_{scenario}", seed=0, backend="inline", **options) as envs:
        lights = set()
        for _ in range(5):
            envs.reset()
            for game, allowed in zip(envs.get_attr("game"), split_textures(FREEDOOM), strict=True):
                with open(game.get_doom_scenario_path(), encoding="latin-1") as file:
                    text = file.read()
                names = set(re.findall(r'texture\w+\s*=\s*"(.*?)"', text))
                assert len(names) > 3
                assert names <= {*allowed.walls, *allowed.flats, "-", "F_SKY1"}
                lights.update(re.findall(r"lightlevel\s*=\s*(\d+)", text))
        assert len(lights) > 5


@pytest.mark.parametrize("scenario", ["Basic", "HealthGathering", "PointGoalWithClutter"])
def test_texture_randomization_changes_only_images(scenario):
    options = {"seed": 0, "sensors": ["rgb", "state"], "addl_repeat_count": 3, "max_episode_steps": 30}
    runs = []
    for randomize in (False, True):
        kwargs = LOW_RESOLUTION | {"randomize_textures": randomize}
        with envfactory.vectorized(f"Doom_{scenario}", env_specific_kwargs=kwargs, **options) as envs:
            runs.append(collect_rollout(envs, 90))
    for plain, randomized in zip(*runs, strict=True):
        assert (plain[0]["rgb"] != randomized[0]["rgb"]).mean() > 0.5
        assert_trees_equal(randomized[0]["state"], plain[0]["state"])
        assert_trees_equal(randomized[1:4], plain[1:4])


@skip_if_missing("av")
@pytest.mark.parametrize("scenario", ["PointGoal", "Freedoom2"])
def test_videos_show_screen_and_automap_and_change_no_observation(scenario, tmp_path):
    import av

    options = {"seed": 0, "max_episode_steps": 10, "addl_repeat_count": 3, "env_specific_kwargs": LOW_RESOLUTION}
    options["autoreset_mode"] = "next_step"
    with envfactory.vectorized(f"Doom_{scenario}", sensors=["rgb", "map"], **options) as envs:
        expected = [result[0] for result in collect_rollout(envs, 32)]
    video_options = {"log_dir": tmp_path, "vis_interval": 2, "video_budget": None}
    with envfactory.vectorized(f"Doom_{scenario}", sensors=["rgb"], **options, **video_options) as envs:
        assert_trees_equal([result[0]["rgb"] for result in collect_rollout(envs, 32)], [obs["rgb"] for obs in expected])
        assert_trees_equal(envs.get_attr("game")[0].get_state().automap_buffer, expected[-1]["map"][0])
    videos = sorted(tmp_path.glob("*/train/videos/*.mp4"))
    for path, episode in zip(videos, (expected[:11], expected[22:]), strict=True):
        with av.open(path) as video:
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        for index in (0, -1):
            frame = cv2.resize(frames[index], (320, 120), interpolation=cv2.INTER_AREA).astype(int)
            assert np.abs(frame - np.hstack([episode[index]["rgb"][0], episode[index]["map"][0]])).mean() < 8
