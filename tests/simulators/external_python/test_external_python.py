"""`python=`: gym 0.23 on Python 3.8, and Gymnasium's API on this interpreter."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from interpreters import OLD_GYM, needs_old_gym, run_docs_example
from process_support import get_descendants, have_exited
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, read_log_rows, start_script, wait_until
from video_support import decode_video, list_videos, needs_video

import envfactory
from envfactory import EnvError
from envfactory.cli import main
from envfactory.core.errors import NoSavedStates

pytestmark = needs_old_gym
TEST_DIRECTORY = Path(__file__).parent
REFERENCE_SCRIPT = """
import importlib, json, sys
import gym, numpy as np
module, name, settings, seed, actions = json.load(sys.stdin)
importlib.import_module(module)
assert sys.version_info[:2] == (3, 8) and gym.__version__ == "0.23.1" and np.__version__ < "2"
env = gym.make(name, **settings)
env.reset(seed=seed) if seed is not None else env.reset()
steps = []
for action in actions:
    obs, reward, done, info = env.step(action)
    timed_out = info.get("TimeLimit.truncated", False)
    steps.append([obs.tolist(), float(reward), bool(done and not timed_out), timed_out])
    if done:
        env.reset()
print(json.dumps(steps))
"""


@pytest.fixture(autouse=True)
def use_test_directory(monkeypatch):
    monkeypatch.chdir(TEST_DIRECTORY)
    existing_processes = get_descendants()
    yield
    wait_until(lambda: have_exited(get_descendants() - existing_processes), 30)


def make_old_gym_envs(env_id, num_envs=1, **options):
    return envfactory.vectorized(env_id, 0, num_envs, python=OLD_GYM, **options)


def run_reference_loop(*request):
    command = [OLD_GYM / "bin/python", "-c", REFERENCE_SCRIPT]
    return json.loads(subprocess.run(command, input=json.dumps(request), capture_output=True, text=True).stdout)


def collect_trajectories(envs, actions):
    """Return each env's steps, in the format that `REFERENCE_SCRIPT` prints."""
    envs.reset()
    trajectories = [[] for _ in range(envs.num_envs)]
    for action in actions:
        obs, reward, terminated, truncated, info = envs.step(action)
        for env_id, steps in enumerate(trajectories):
            next_obs = info["final_obs"][env_id] if terminated[env_id] or truncated[env_id] else obs[env_id]
            steps.append([next_obs.tolist(), reward[env_id], terminated[env_id], truncated[env_id]])
    return trajectories


@needs_video
@pytest.mark.parametrize(("name", "end_flag_index"), [("CartPole-v1", 2), ("MountainCar-v0", 3)])
def test_old_gym_matches_reference_loop_and_writes_video_and_log(name, end_flag_index, tmp_path):
    actions = np.random.default_rng(0).integers(2, size=(205, 3))
    with make_old_gym_envs(name, 3, log_dir=tmp_path, num_workers=2) as envs:
        trajectories = collect_trajectories(envs, actions)
    for rank in (0, 2):
        assert trajectories[rank] == run_reference_loop("gym", name, {}, rank, actions[:, rank].tolist())
    ends = [index + 1 for index, step in enumerate(trajectories[0]) if step[end_flag_index]]
    assert [row["l"] for row in read_log_rows(tmp_path) if row["rank"] == 0] == np.diff([0, *ends]).tolist() != []
    frames = decode_video(list_videos(tmp_path)[0])[0]
    assert len(frames) > 5
    assert np.std(frames[0]) > 10
    assert not np.array_equal(frames[0], frames[-1])


def test_procgen_matches_reference_loop():
    actions = np.random.default_rng(0).integers(15, size=(20, 1))
    with make_old_gym_envs("procgen:procgen-starpilot-v0", env_specific_kwargs={"rand_seed": 1}) as envs:
        assert envs.single_observation_space == spaces.Box(0, 255, (64, 64, 3), np.uint8)
        trajectories = collect_trajectories(envs, actions)
    assert trajectories[0] == run_reference_loop(
        "procgen", "procgen-starpilot-v0", {"rand_seed": 1}, None, actions[:, 0].tolist()
    )


@needs_video
def test_docs_example_records_procgen_video(tmp_path):
    assert run_docs_example("interpreters.md", tmp_path).endswith("(2, 64, 64, 3)\n")
    assert decode_video(list_videos(tmp_path / "runs")[0])[0][0].shape == (512, 512, 3)


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        *(("CartPole-v1", {"autoreset_mode": mode, "addl_repeat_count": 2}) for mode in AUTORESET_MODES),
        ("gym_pendulum-v1", {"max_episode_steps": 7, "frame_stack": 2, "add_timestep": True, "backend": "process"}),
        ("Gym_CartPole-v1", {"reset_options": {"low": 0.1, "high": 0.15}, "sensors": {"rgb": {"size": 16}}}),
        ("Blackjack-v1", {}),
        ("Taxi-v4", {}),
    ],
)
def test_external_gymnasium_matches_local_gymnasium(env_id, options):
    results = []
    for python in (None, sys.executable):
        with envfactory.vectorized(env_id, 3, 3, python=python, **options) as envs:
            results.append(
                [envs.observation_space, envs.action_space, envs.max_episode_steps, collect_rollout(envs, 25)]
            )
    assert results[0][:3] == results[1][:3]
    assert_trees_equal(results[1][3], results[0][3])


def test_check_command_describes_interpreter(capsys):
    assert main(["check", "--python", str(OLD_GYM)]) == 0
    assert "gym 0.23.1" in capsys.readouterr().out
    assert main(["check", "Gibson", "--python", str(OLD_GYM)]) == 1
    assert "install_gibson" in capsys.readouterr().out


def test_old_api_seed_time_limit_and_action_dtype(tmp_path):
    with make_old_gym_envs("old_toys:Walk-v0", 2) as envs:
        initial_obs = envs.reset()[0]
        assert_trees_equal(initial_obs, np.array([np.random.RandomState(seed).rand(2) for seed in (0, 1)], np.float32))
        assert envs.max_episode_steps == 5
        envs.set_attr("length", [3, 100])
        ends = [
            (terminated.tolist(), truncated.tolist())
            for *_, terminated, truncated, _ in collect_rollout(envs, 5, seed=0)[1:]
        ]
        assert ends[2] == ([True, False], [False, False])
        assert ends[4] == ([False, False], [False, True])
        assert_trees_equal(envs.reset(seed=0)[0], initial_obs)
        envs.set_attr("length", 100)
        for dtype in ("float16", "float32", "float64"):
            assert envs.step(np.zeros((2, 2), dtype))[4]["dtype"].tolist() == [dtype] * 2
        assert envs.step(np.zeros((1, 2)), env_ids=[1])[4]["steps"].tolist() == [4]
        with pytest.raises(ValueError, match="takes no options"):
            envs.reset(options={"level": 1})
    with make_old_gym_envs("old_toys:make_double_reward_walk", max_episode_steps=8) as envs:
        assert collect_rollout(envs, 8)[-1][4]["episode"]["r"].tolist() == [2 * sum(range(9))]


def test_seed_method_is_called_when_reset_accepts_any_keyword():
    with make_old_gym_envs("old_toys:make_shared_state_walk") as envs:
        assert_trees_equal(envs.reset()[0][0], np.random.RandomState(0).rand(2).astype(np.float32))
    with make_old_gym_envs("old_toys:make_noisy_cartpole") as envs, make_old_gym_envs("CartPole-v1") as reference_envs:
        assert envs.reset()[0] == pytest.approx(reference_envs.reset()[0] + 2 * np.random.RandomState(0).rand())


def test_reused_info_does_not_truncate_later_episodes_and_shared_attribute_rejects_per_env_values():
    with make_old_gym_envs("old_toys:make_shared_state_walk", 2, num_workers=1) as envs:
        assert envs.max_episode_steps == 3
        assert collect_rollout(envs, 3)[-1][3].all()
        envs.set_attr("length", 2)
        *_, terminated, truncated, _ = collect_rollout(envs, 2)[-1]
        assert terminated.all()
        assert not truncated.any()
        envs.set_attr("result", [([0, 0], 0, True, None), None])
        assert envs.step(np.zeros((2, 2)))[2].tolist() == [True, False]
        with pytest.raises(ValueError, match="same 'config'"):
            envs.set_attr("config.level", [1, 2])


def test_envs_with_different_settings_share_processes():
    with make_old_gym_envs(
        "old_toys:make_shared_state_walk", 6, num_workers=2, env_specific_kwargs=lambda rank: {"limit": rank + 1}
    ) as envs:
        assert envs.get_attr("_max_episode_steps") == (1, 2, 3, 4, 5, 6)
        assert envs.max_episode_steps == 6
        assert len(set(envs.call("get_pid"))) == 2


@needs_video
def test_evaluate_records_env_built_without_render_mode(tmp_path):
    with envfactory.vectorized("CartPole-v1", 0, 1, tmp_path, python=sys.executable, vis_interval=None) as envs:
        (video,) = envfactory.evaluate(envs, lambda obs: [0], 1, videos=1).videos
        assert envs.get_attr("render_mode") == (None,)
        assert np.std(decode_video(video)[0][0]) > 10


@needs_video
def test_video_recording_does_not_change_rollout(tmp_path):
    with (
        make_old_gym_envs("old_toys:Walk-v0", log_dir=tmp_path) as recorded_envs,
        make_old_gym_envs("old_toys:Walk-v0") as reference_envs,
    ):
        assert_trees_equal(collect_rollout(recorded_envs, 12), collect_rollout(reference_envs, 12))
    assert list_videos(tmp_path)


@needs_video
def test_global_generators_depend_on_seed_and_not_on_num_workers_or_videos(tmp_path):
    with (
        make_old_gym_envs("old_toys:GlobalRngWalk", 3, num_workers=1) as envs,
        make_old_gym_envs("old_toys:GlobalRngWalk", 3, num_workers=2, log_dir=tmp_path) as recorded_envs,
    ):
        assert len(set(envs.get_attr("offset"))) == 3
        assert_trees_equal(collect_rollout(recorded_envs, 8), collect_rollout(envs, 8))
        assert_trees_equal(collect_rollout(envs, 2, seed=5), collect_rollout(envs, 2, seed=5))


def test_restore_starts_new_episodes():
    with make_old_gym_envs("old_toys:Walk-v0", 2) as envs, make_old_gym_envs("old_toys:Walk-v0", 2) as restored_envs:
        initial_obs = envs.reset()[0]
        with pytest.raises(NoSavedStates, match="without python="):
            envs.get_state()
        obs, info = restored_envs.restore(envs.checkpoint())
        assert info["restarted"].all()
        assert not np.isin(obs, initial_obs).any()


def test_nested_spaces_and_infos():
    with make_old_gym_envs("old_toys:NestedSpacesEnv", 3) as envs:
        subspaces = {
            "z": spaces.MultiBinary(2),
            "a": spaces.MultiDiscrete([2, 5]),
            "m": spaces.Box(0, 9, (2, 2), np.uint8),
        }
        assert envs.single_action_space == spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict(subspaces)])
        assert list(envs.single_action_space[1]) == ["z", "a", "m"]
        assert envs.reset()[0] in envs.observation_space
        actions = envs.action_space.sample()
        obs, *_, info = envs.step(actions)
        assert_trees_equal(obs, actions)
        assert "NestedSpacesEnv" in info["object"][0]
        assert info["nested"]["flag"].all()


def test_external_python_returns_text_observation(tmp_path, monkeypatch):
    source = """
import gymnasium
class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(5, charset="abé")
    def reset(self, **_):
        return "a", {}
    def step(self, action):
        return action, 0, False, False, {}
"""
    (tmp_path / "echo.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    with envfactory.vectorized("echo:Echo", 0, 2, python=sys.executable) as envs:
        assert envs.single_action_space == gymnasium.spaces.Text(5, charset="abé")
        envs.reset()
        assert list(envs.step(["é", "ab"])[0]) == ["é", "ab"]


def test_attribute_access_reaches_external_envs():
    with make_old_gym_envs("old_toys:make_double_reward_walk", 2, env_specific_kwargs={"length": 9}) as envs:
        envs.reset()
        assert envs.get_attr("length") == (9, 9)
        assert envs.get_attr("spec.id") == ("Walk-v0",) * 2
        assert_trees_equal(envs.call("add_numbers", np.arange(3), b=1)[1], np.arange(1, 4))
        envs.call("shared_info.update", {"seen": [Path("a")]})
        assert envs.get_attr("shared_info")[0] == {"seen": [Path("a")]}
        envs.set_attr("gravity", [np.zeros(2), np.full(2, 100.0)])
        assert (envs.step(np.zeros((2, 2)))[0].min(1) > 50).tolist() == [False, True]
        for error, operation in [
            (AttributeError, lambda: envs.get_attr("lenght")),
            (AttributeError, lambda: envs.set_attr("spec.nothing", 1)),
            (AttributeError, lambda: envs.set_attr("action_space", 1)),
            (TypeError, lambda: envs.call("add_numbers", print)),
        ]:
            with pytest.raises(error):
                operation()
        with pytest.raises(TypeError, match="another interpreter"):
            envs.apply(str)
        assert envs.step(np.zeros((2, 2)))[4]["steps"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("env_id", "options", "error", "message"),
    [
        ("CartPol-v1", {}, ValueError, "has no env 'CartPol-v1'. Did you mean CartPole-v1"),
        ("Atari_Pong", {}, ValueError, "Gibson and Habitat take python="),
        ("no_such_package:A-v0", {}, ImportError, "lacks a package: No module named 'no_such_package'"),
        (
            "old_toys:import_missing_package",
            {},
            ImportError,
            r"(?s)no_such_engine.*old_toys\.py.*in import_missing_package",
        ),
        ("old_toys:get_singleton_env", {"num_envs": 2, "num_workers": 1}, ValueError, "the same env"),
        ("old_toys:make_custom_space_env", {}, ValueError, "not supported with python="),
        ("old_toys:Walk", {"env_specific_kwargs": {"lenght": 1}}, EnvError, "unexpected keyword argument 'lenght'"),
        ("old_toys:Walk", {"wrappers": [lambda env, rank: env]}, ValueError, "module:function"),
        (lambda: None, {}, ValueError, "module:function"),
    ],
)
def test_invalid_request_raises(env_id, options, error, message):
    with pytest.raises(error, match=message):
        make_old_gym_envs(env_id, **options)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (([1, 2, 3], 0, 0, {}), "has shape"),
        (([1e300, 0], 0, 0, {}), "does not fit"),
        (([0, 0], [1, 2], 0, {}), "one real"),
        (([0, 0], 0, 0), "four values"),
    ],
)
def test_invalid_step_result_raises(result, message):
    with make_old_gym_envs("old_toys:Walk", 2, num_workers=1) as envs:
        envs.reset()
        envs.set_attr("result", [None, result])
        with pytest.raises(EnvError, match=f"(?s)rank 1.*{message}"):
            envs.step(np.zeros((2, 2)))


@pytest.mark.parametrize(
    ("failure_code", "message"),
    [(1, r"(?s)rank 2: .*old_toys\.py.*in divide.*ZeroDivisionError"), (2, "killed by SIGABRT")],
)
def test_env_failure_raises_env_error(failure_code, message):
    with make_old_gym_envs("old_toys:FaultyWalk", 3, num_workers=2) as envs:
        envs.reset()
        assert envs.step(np.zeros((3, 2)))[1].tolist() == [1, 1, 1]  # The env's output does not corrupt the replies.
        with pytest.raises(EnvError, match=message):
            envs.step([[0, 0], [0, 0], [failure_code, 0]])


def test_restart_after_crash_and_after_timeout(caplog):
    existing_processes = get_descendants()
    with make_old_gym_envs("old_toys:FaultyWalk", 2, num_workers=2, on_crash="restart", step_timeout=2) as envs:
        envs.reset()
        for failure_code in (2, 3):
            child_processes = get_descendants() - existing_processes
            assert envs.step([[0, 0], [failure_code, 0]])[4]["restarted"].tolist() == [False, True]
        assert envs.step(np.zeros((2, 2)))[1].tolist() == [3, 1]
    wait_until(lambda: have_exited(child_processes), 30)


def test_reset_recovers_from_interrupted_step():
    with make_old_gym_envs("old_toys:FaultyWalk", 2, num_workers=2) as envs:
        initial_obs = envs.reset(seed=0)[0]
        handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        with subprocess.Popen(["sh", "-c", "sleep 0.2; kill -s VTALRM $PPID"]), pytest.raises(KeyboardInterrupt):
            envs.step([[4, 0], [4, 0]])
        signal.signal(signal.SIGVTALRM, handler)
        assert_trees_equal(envs.reset(seed=0)[0], initial_obs)


@pytest.mark.parametrize("backend", ["auto", "process"])
def test_subprocesses_exit_when_main_process_is_killed(backend, tmp_path):
    (tmp_path / "old_toys.py").symlink_to(TEST_DIRECTORY / "old_toys.py")
    code = f"""
        import os, envfactory
        os.chdir("/")  # The module is found in the script's directory.
        envs = envfactory.vectorized("old_toys:FaultyWalk", python={str(OLD_GYM)!r}, backend={backend!r})
        envs.reset()
        envs.step([[3, 0]])
    """
    with start_script(tmp_path, code) as script:
        assert "stuck\n" in iter(script.stderr.readline, "")
        child_processes = get_descendants(script.pid)
        script.kill()
        wait_until(lambda: have_exited(child_processes), 30)
    assert len(child_processes) >= 2
