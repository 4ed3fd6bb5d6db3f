"""Doom's built-in scenarios and custom .cfg files, tested with the ViZDoom engine."""

import gc
import importlib.util
import itertools
import os
import shutil
import signal
import threading
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from process_support import find_by_name, find_doom_files
from support import LOCAL_BACKENDS, assert_trees_equal, collect_rollout, run_script, skip_if_missing, wait_until

import envfactory
from envfactory.core.errors import OptionError

if importlib.util.find_spec("vizdoom"):
    import vizdoom

    from envfactory.simulators.doom.config import SCENARIO_DIRECTORY
    from envfactory.simulators.doom.simulator import BUILTIN_SCENARIOS, Doom

pytestmark = skip_if_missing("vizdoom")
IMAGES = ["rgb", "depth", "segmentation", "map"]
CUSTOM_CONFIG = "doom_scenario_path = basic.wad\nliving_reward = -1\navailable_buttons = { MOVE_LEFT MOVE_RIGHT }\n"


def write_scenario(directory, text=CUSTOM_CONFIG, name="custom.cfg"):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return f"Doom_{directory / name}"


def run_episode(envs, action):
    """Run one episode of a single env, and return the results of its reset and of every step."""
    results = [envs.reset(), envs.step([action])]
    while not results[-1][2][0] and not results[-1][3][0]:
        results.append(envs.step([action]))
    return results


@pytest.mark.parametrize(
    ("name", "file"),
    [("Basic", "basic"), ("HealthGathering", "health_gathering"), ("PredictPosition", "predict_position")],
)
def test_frames_rewards_and_flags_match_vizdoom(name, file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    game = vizdoom.DoomGame()
    game.load_config(str(SCENARIO_DIRECTORY / f"{file}.cfg"))
    game.set_config({"window_visible": False, "screen_format": "RGB24", "screen_resolution": "RES_160X120"})
    game.init()
    try:
        with envfactory.vectorized(f"Doom_{name}", addl_repeat_count=6, autoreset_mode="disabled") as envs:
            assert envs.single_action_space == gymnasium.spaces.Discrete(3)
            for seed in range(4):
                obs, _ = envs.reset(seed=seed)
                game.set_seed(int(np.random.default_rng(seed).integers(2**31)))
                game.new_episode()
                for action in np.random.default_rng(seed).integers(3 if seed else 1, size=1000):
                    np.testing.assert_array_equal(obs[0], game.get_state().screen_buffer, strict=True)
                    obs, reward, terminated, truncated, _ = envs.step([action])
                    assert reward[0] == pytest.approx(game.make_action(np.eye(3)[action].tolist(), 7))
                    assert truncated[0] == game.is_episode_timeout_reached()
                    assert (terminated | truncated)[0] == game.is_episode_finished()
                    if game.is_episode_finished():
                        break
    finally:
        game.close()


def test_every_builtin_scenario_runs():
    for name in BUILTIN_SCENARIOS:
        with envfactory.vectorized(f"Doom_{name}", seed=0, sensors=IMAGES, addl_repeat_count=3) as envs:
            for obs, *_ in collect_rollout(envs, 10):
                assert obs in envs.observation_space, name
            assert obs["rgb"].shape == (1, 120, 160, 3)
            assert obs["rgb"].std() > 5, name


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_timeout_during_action_repeat_truncates_with_frame_of_last_tic(backend, tmp_path):
    env_id = write_scenario(tmp_path, CUSTOM_CONFIG + "episode_timeout = 10")
    with envfactory.vectorized(env_id, seed=0, addl_repeat_count=3, backend=backend) as envs:
        results = run_episode(envs, 0)
    *steps, (_, _, terminated, truncated, info) = results
    assert [result[1][0] for result in results[1:]] == [-4, -4, -2]
    assert (terminated[0], truncated[0]) == (False, True)
    with envfactory.vectorized(env_id, seed=0, max_episode_steps=50) as envs:
        frames = [result[0][0] for result in run_episode(envs, 0)]
    assert len(frames) == 51, "max_episode_steps replaces the scenario's limit"
    np.testing.assert_array_equal(info["final_obs"][0], frames[10])
    assert (frames[10] != steps[-1][0][0]).any()


def test_timelimit_in_game_args_truncates(tmp_path):
    with envfactory.vectorized(write_scenario(tmp_path, CUSTOM_CONFIG + "game_args = +timelimit 0.01"), seed=0) as envs:
        results = run_episode(envs, 0)
    _, _, terminated, truncated, info = results[-1]
    assert (terminated[0], truncated[0]) == (False, True)
    with envfactory.vectorized(write_scenario(tmp_path), seed=0, max_episode_steps=len(results) - 1) as envs:
        expected_frame = run_episode(envs, 0)[-1][4]["final_obs"][0]
    np.testing.assert_array_equal(info["final_obs"][0], expected_frame)
    assert (expected_frame != results[-2][0][0]).any()


@pytest.mark.parametrize("addl_repeat_count", [0, 4])
def test_final_observation_after_death_is_frame_of_last_tic(addl_repeat_count, tmp_path):
    """An invulnerable player takes the same turns, and is truncated on the tic on which the other one dies."""
    config = (SCENARIO_DIRECTORY / "health_gathering.cfg").read_text() + "\nscreen_resolution = RES_160X120\n"
    env_id = write_scenario(tmp_path, config)
    with envfactory.vectorized(env_id, seed=0, sensors=IMAGES, addl_repeat_count=addl_repeat_count) as envs:
        *_, previous, (_, _, terminated, _, info) = run_episode(envs, 0)
    assert terminated[0]
    tic_count = int(info["episode"]["r"][0]) + 100
    with envfactory.vectorized(env_id, seed=0, sensors=IMAGES, max_episode_steps=tic_count) as envs:
        envs.reset()
        for tic in range(tic_count):
            if tic == tic_count - 10:
                envs.apply(lambda env: env.unwrapped.game.send_game_command("god"))
            _, _, terminated, truncated, expected_info = envs.step([0])
    assert truncated[0]
    assert not terminated[0]
    actual = info["final_obs"][0]
    expected = expected_info["final_obs"][0]
    for name in IMAGES:
        assert (actual[name] != previous[0][name][0]).any(), name
    for observation in (actual, expected):  # Object ids depend on which tics were rendered.
        observation["segmentation"] = observation["segmentation"] > 0
    assert_trees_equal(actual, expected)


def test_final_observation_after_exit_is_last_frame_of_map():
    with envfactory.vectorized("Doom_Basic", seed=0, addl_repeat_count=3) as envs:
        results = collect_rollout(envs, 300)
    exit_indices = [index for index in range(1, len(results)) if results[index][2][0]]
    assert exit_indices
    for index in exit_indices:
        np.testing.assert_array_equal(results[index][4]["final_obs"][0], results[index - 1][0][0])


def test_death_is_terminated(tmp_path):
    with envfactory.vectorized("Doom_HealthGathering", seed=0, sensors=["rgb", "state"], addl_repeat_count=4) as envs:
        *_, before, (_, reward, terminated, truncated, info) = run_episode(envs, 0)
    assert (terminated[0], truncated[0]) == (True, False)
    assert reward[0] < -90
    assert info["final_obs"][0]["state"][0] <= 0 < before[0]["state"][0, 0]

    lifetime = int(info["episode"]["r"][0]) + 100
    text = (
        SCENARIO_DIRECTORY / "health_gathering.cfg"
    ).read_text() + "\nscreen_resolution = RES_160X120\nepisode_timeout = "
    for limit, expected in [(lifetime - 1, (False, True)), (lifetime, (True, True)), (lifetime + 1, (True, False))]:
        with envfactory.vectorized(write_scenario(tmp_path, text + str(limit)), seed=0, addl_repeat_count=49) as envs:
            _, _, terminated, truncated, _ = run_episode(envs, 0)[-1]
        assert (terminated[0], truncated[0]) == expected


def test_seed_determines_rollout():
    with envfactory.vectorized("Doom_HealthGathering", num_envs=2, sensors=IMAGES, backend="inline") as envs:
        unseeded = collect_rollout(envs, 20)
        first = collect_rollout(envs, 20, seed=5)
        for action in range(3):  # A held button must not affect the next episode.
            for _ in range(8):
                envs.step([action, action])
            assert_trees_equal(collect_rollout(envs, 20, seed=5), first)
        envs.reset()
        assert_trees_equal(collect_rollout(envs, 20, seed=5), first)
    assert (first[-1][0]["rgb"][0] != first[-1][0]["rgb"][1]).any()
    with envfactory.vectorized("Doom_HealthGathering", num_envs=2, backend="inline") as envs:
        assert (collect_rollout(envs, 20)[-1][0] != unseeded[-1][0]["rgb"]).any()


def test_eight_engines_leave_no_processes_or_files(tmp_path):
    working_directory = tmp_path / "work"
    working_directory.mkdir()
    temporary_directory = tmp_path / "it's $temporary"
    temporary_directory.mkdir()
    code = """
        import envfactory, psutil
        from process_support import find_by_name, find_doom_files
        with envfactory.vectorized("Doom_PointGoal", seed=0, num_envs=8, num_workers=2) as envs:
            assert len({frame.tobytes() for frame in envs.reset()[0]["color"]}) == 8
            engines = find_by_name("vizdoom")
            print(*find_doom_files(engines))
        assert not psutil.wait_procs(engines, timeout=30)[1]
    """
    files = run_script(working_directory, code, {"TMPDIR": str(temporary_directory)}).split()
    assert len(set(files)) == 8 * 3
    assert os.listdir(working_directory) == ["script.py"]
    assert not os.listdir(temporary_directory)
    assert not any(map(os.path.exists, files))


def test_killed_engine_raises_env_error():
    for delay in np.linspace(0, 0.01, 8):
        existing_engines = find_by_name("vizdoom")
        with envfactory.vectorized("Doom_Basic", seed=0, addl_repeat_count=3) as envs:
            envs.reset()
            [engine] = find_by_name("vizdoom") - existing_engines
            threading.Timer(delay, engine.kill).start()
            with pytest.raises(envfactory.EnvError) as error:
                collect_rollout(envs, 100_000)
        assert error.value.ranks == [0]


@pytest.mark.parametrize("next_call", ["step", "close"])
@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_engine_killed_while_holding_queue_lock_does_not_deadlock(backend, next_call):
    existing_engines = find_by_name("vizdoom")
    with envfactory.vectorized("Doom_Basic", seed=0, backend=backend) as envs:
        envs.reset()
        [engine] = find_by_name("vizdoom") - existing_engines
        files = find_doom_files([engine])
        queue = np.memmap(next(file for file in files if "MQCtr" in file.name), np.int32, shape=16)
        engine.suspend()
        wait_until(lambda: engine.status() == psutil.STATUS_STOPPED)
        queue[12] = 1
        queue[14] = engine.pid  # Lock the mutex, as the engine does during a reply.
        engine.kill()
        wait_until(lambda: not engine.is_running())
        if next_call == "step":
            with pytest.raises(envfactory.EnvError):
                envs.step([0])
    wait_until(lambda: not any(map(os.path.exists, files)))


@pytest.mark.parametrize("env_id", ["Doom_Basic", pytest.param("Envpool_Basic-v1", marks=skip_if_missing("envpool"))])
def test_engine_ignores_job_signals(env_id):
    signal_numbers = [getattr(signal, f"SIG{name}") for name in ("TERM", "USR1", "USR2", "HUP", "INT", "XCPU", "QUIT")]
    existing_engines = find_by_name("vizdoom")
    with envfactory.vectorized(env_id, seed=0) as envs:
        expected = collect_rollout(envs, 30, seed=0)
        results = collect_rollout(envs, 0, seed=0)
        for signal_number in itertools.islice(itertools.cycle(signal_numbers), 30):
            [engine] = find_by_name("vizdoom") - existing_engines
            engine.send_signal(signal_number)
            results.append(envs.step(envs.action_space.sample()))
    assert_trees_equal(results, expected)


def test_engine_starts_with_noexec_temporary_directory(monkeypatch):
    """A script without execute permission fails as it does on a noexec mount."""
    with envfactory.vectorized("Doom_PointGoal", seed=0) as envs:
        expected = collect_rollout(envs, 3)
    del envs
    gc.collect()  # engines share a launcher
    monkeypatch.setattr(os, "chmod", lambda *_: None)
    with envfactory.vectorized("Doom_PointGoal", seed=0) as envs:
        assert_trees_equal(collect_rollout(envs, 3), expected)
        assert envs.get_attr("game")[0].get_vizdoom_path().startswith("/proc/")


@pytest.mark.parametrize("env_id", ["Doom_Basic", pytest.param("Envpool_Basic-v1", marks=skip_if_missing("envpool"))])
def test_override_config_in_working_directory_is_rejected(env_id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("_vizdoom.cfg").write_text("living_reward = 7\n")
    with pytest.raises(OptionError, match=r"_vizdoom.cfg.*Rename"):
        envfactory.vectorized(env_id)


@pytest.mark.parametrize(
    ("buttons", "max_buttons_pressed"),
    [
        *[("MOVE_LEFT MOVE_RIGHT ATTACK", max_buttons_pressed) for max_buttons_pressed in (0, 1, 2)],
        ("ATTACK TURN_LEFT_RIGHT_DELTA MOVE_LEFT", 0),
        ("ATTACK TURN_LEFT_RIGHT_DELTA MOVE_LEFT", 2),
        ("TURN_LEFT_RIGHT_DELTA MOVE_LEFT_RIGHT_DELTA", 1),
    ],
)
def test_max_buttons_pressed_matches_vizdoom_wrapper(buttons, max_buttons_pressed, tmp_path, monkeypatch):
    from vizdoom.gymnasium_wrapper.base_gymnasium_env import VizdoomEnv

    monkeypatch.chdir(tmp_path)
    wad_path = SCENARIO_DIRECTORY / "basic.wad"
    text = f"doom_scenario_path = {wad_path}\navailable_buttons = {{ {buttons} }}\nscreen_format = RGB24"
    with (
        envfactory.call_to_run(
            write_scenario(tmp_path, text), env_specific_kwargs={"max_buttons_pressed": max_buttons_pressed}
        )() as actual_env,
        VizdoomEnv("custom.cfg", max_buttons_pressed=max_buttons_pressed) as reference_env,
    ):
        assert actual_env.action_space == reference_env.action_space
        reference_env.action_space.seed(0)
        games = actual_env.get_wrapper_attr("game"), reference_env.game
        for _ in range(20):
            action = reference_env.action_space.sample()
            if isinstance(action, dict):
                action["continuous"] %= 5
            elif action.dtype == np.float32:
                action %= 5
            for env in (actual_env, reference_env):
                env.reset(seed=0)
                env.step(action)
            pressed = [dict(zip(game.get_available_buttons(), game.get_last_action(), strict=True)) for game in games]
            assert pressed[0] == pressed[1]


def test_main_process_keeps_cpu_affinity():
    before = os.sched_getaffinity(0)
    with envfactory.vectorized("Doom_Basic", seed=0) as envs:
        collect_rollout(envs, 3)
        assert os.sched_getaffinity(0) == before


def test_only_requested_buffers_are_rendered():
    with envfactory.vectorized("Doom_Exploration", sensors={"depth": {"size": (84, 84)}}) as envs:
        assert envs.reset()[0]["depth"].shape == (1, 84, 84, 1)
        state = envs.get_attr("game")[0].get_state()
    assert state.depth_buffer.shape == (120, 160)
    assert state.automap_buffer is None
    assert state.labels_buffer is None
    with envfactory.vectorized("Doom_Basic", sensors={"rgb": {"size": (200, 300)}}) as envs:
        assert envs.get_attr("game")[0].get_screen_height() == 240


def test_cfg_file_with_irregular_formatting_is_parsed(tmp_path, monkeypatch):
    with envfactory.vectorized(write_scenario(tmp_path), seed=0) as envs:
        expected = collect_rollout(envs, 10)
    directory = tmp_path / "My scénarios"
    directory.mkdir()
    shutil.copy(SCENARIO_DIRECTORY / "basic.wad", directory / "My Map.wad")
    irregular_text = (
        '\ufeffDoomScenarioPath = "My Map.wad"\n# déjà vu\n\n  living_reward=-1  # each tic\nmode = ASYNC_SPECTATOR\n'
        "available_buttons =\n\t{\n\tMOVE_LEFT\n\t# ATTACK\n\tmove_right\n\t}\nwindow_visible = true\n"
        "screen_format = GRAY8\naudio_buffer_enabled = true"
    )
    write_scenario(directory, irregular_text.replace("\n", "\r\n"), "Mine.CFG")
    monkeypatch.chdir(tmp_path)
    with envfactory.vectorized("Doom_My scénarios/Mine.CFG", seed=0, backend="process") as envs:
        assert_trees_equal(collect_rollout(envs, 10), expected)


def test_engine_reads_files_named_in_cfg_file(tmp_path, monkeypatch):
    directory = tmp_path / "my scenario"
    directory.mkdir()
    settings = "[Doom.ConsoleVariables]\nam_backcolor=ff ff ff\n"
    ini = directory / "custom.ini"
    ini.write_text(settings)
    patch = "Patch File for DeHackEd v3.0\nDoom version = 21\nPatch format = 6\n\nMisc 0\nInitial Bullets = 7\n"
    (tmp_path / "few.deh").write_text(patch)
    monkeypatch.chdir(tmp_path)

    def get_initial_obs(extra_statements):
        env_id = write_scenario(directory, CUSTOM_CONFIG + "available_game_variables = { AMMO2 }\n" + extra_statements)
        with envfactory.vectorized(env_id, seed=0, sensors=["map", "state"]) as envs:
            return envs.reset()[0]

    plain = get_initial_obs("")
    changed = get_initial_obs("doom_config_path = custom.ini\ngame_args = -deh few.deh")
    assert (plain["state"].item(), changed["state"].item()) == (50, 7)
    assert changed["map"].mean() > 200 > plain["map"].mean()
    assert ini.read_text() == settings
    (directory / "few.deh").write_text(patch)
    with pytest.raises(OptionError, match="path with spaces"):
        get_initial_obs("game_args = -deh few.deh")


def test_cfg_file_with_archive_resolution_and_delta_button(tmp_path):
    with zipfile.ZipFile(tmp_path / "mod.pk3", "w") as archive:
        archive.write(SCENARIO_DIRECTORY / "my_way_home.wad", "maps/MAP07.wad")
    text = (
        "doom_scenario_path = mod.pk3\nscreen_resolution = RES_320X200\nepisode_start_time = 10\n"
        "available_buttons = { TURN_LEFT_RIGHT_DELTA }\navailable_game_variables = { ANGLE }"
    )
    with envfactory.vectorized(write_scenario(tmp_path, text), seed=0, sensors=["rgb", "state"]) as envs:
        assert envs.reset()[0]["rgb"].shape == (1, 200, 320, 3)
        angles = [envs.step([action])[0]["state"][0, 0] for action in (0, 0, 0, 1)]
    np.testing.assert_allclose((np.diff(angles) + 180) % 360 - 180, [-3, -3, 3], atol=0.05)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CUSTOM_CONFIG + "episode_timout = 5", "line 4.*episode_timout"),
        (CUSTOM_CONFIG + "episode_timeout = soon", "line 4.*soon"),
        (CUSTOM_CONFIG + "just words", "line 4.*just words"),
        (CUSTOM_CONFIG + "available_buttons = { JUMP_HIGH }", "line 4.*JUMP_HIGH"),
        (CUSTOM_CONFIG + "available_buttons = { JUMP", "line 4"),
        (CUSTOM_CONFIG + "doom_map = map02", "no map 'MAP02'. Its maps: MAP01"),
        (CUSTOM_CONFIG + "doom_scenario_path = gone.wad", "line 4.*no file 'gone.wad'"),
        (CUSTOM_CONFIG + "doom_scenario_path = custom.cfg", "not a WAD"),
        (CUSTOM_CONFIG + "doom_game_path = doom2.wad", "no file 'doom2.wad'"),
        (CUSTOM_CONFIG + "game_args += -host 2", "multiplayer.*every network interface"),
        (CUSTOM_CONFIG + "game_args += -deh gone.deh", "line 4.*no file 'gone.deh'"),
        (CUSTOM_CONFIG.encode("utf-16"), "UTF-8"),
        ("", "no actions"),
    ],
)
def test_invalid_cfg_file_is_rejected_before_engine_starts(text, message, tmp_path):
    with pytest.raises(OptionError, match=message):
        envfactory.call_to_run(write_scenario(tmp_path, text))


@pytest.mark.parametrize(
    ("scenario", "options", "message"),
    [
        ("nowhere/custom.cfg", {}, "no Doom configuration file"),
        ("HealthGatherin", {}, "Did you mean Doom_HealthGathering"),
        ("learning.cfg", {}, "no scenario 'learning'"),  # it differs from basic.cfg in skill
        ("Doom2", {}, "commercial"),
        ("MultiDuel", {}, "multiplayer.*every network interface"),
        ("VizdoomBasicAudio-v1", {}, "sound"),
        ("Basic", {"sensors": ["goal"]}, "no sensor 'goal'"),
        ("PredictPosition", {"sensors": ["state"]}, "no sensor 'state'"),
        ("Exploration", {"sensors": ["goal"]}, "no sensor 'goal'"),
        ("Basic", {"env_specific_kwargs": {"resolution": (160, 120)}}, r"\(height, width\)"),
        ("Basic", {"env_specific_kwargs": {"max_buttons_pressed": -1}}, "max_buttons_pressed"),
        ("Freedoom2", {"env_specific_kwargs": {"map": "E1M1"}}, "no map 'E1M1'"),
        ("Freedoom2", {"env_specific_kwargs": {"randomize_textures": True}}, "UDMF"),
        ("PointGoal", {"env_specific_kwargs": {"n_clutter_objects": 2}}, "Unknown key"),
        ("PointGoalWithClutter", {"env_specific_kwargs": {"n_clutter_objects": 99}}, "from 0 to 12"),
        ("PointGoal", {"env_specific_kwargs": {"distance_to_goal_thresh": 500}}, "from 10 to 120"),
    ],
)
def test_invalid_arguments_are_rejected_before_engine_starts(scenario, options, message):
    with pytest.raises(OptionError, match=message):
        envfactory.call_to_run(f"Doom_{scenario}", **options)


@pytest.mark.parametrize(
    ("alias", "expected_scenario"),
    [
        ("VizdoomHealthGathering", "HealthGathering"),
        ("health_gathering", "HealthGathering"),
        ("health_gathering.cfg", "HealthGathering"),
        ("VizdoomDefendCenter-v1", "DefendTheCenter"),
        ("VizdoomPointGoalEnv", "PointGoal"),
        ("VizdoomPointGoalEnv.room-v0", "PointGoal"),
        ("VizdoomNearestGoalWithClutterEnv.room-v0", "NearestGoalWithClutter"),
        ("Exploration.room-v0", "Exploration"),
    ],
)
def test_alias_resolves_to_scenario(alias, expected_scenario):
    simulator = envfactory.call_to_run(f"Doom_{alias}").args[0].simulators[0]
    assert isinstance(simulator, Doom)
    assert simulator.scenario == expected_scenario
