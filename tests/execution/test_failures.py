"""Exceptions, worker exits, timeouts and restarts, on every backend."""

import logging
import os
import pickle
import signal
import time

import numpy as np
import psutil
import pytest
from process_support import find_by_name, get_descendants, get_resident_bytes, is_alive
from support import AUTORESET_MODES, LOCAL_BACKENDS, assert_trees_equal, read_log_rows, skip_if_missing, wait_until
from toys import Counter, Faulty

from envfactory import EnvError, vectorized
from envfactory.execution import reply_poller

RAISE_ACTION = 2
EXIT_ACTION = 3
HANG_ACTION = 4


def prepare_failing_transform(space):
    def transform(obs):
        raise KeyError("broken transform")

    return transform, space


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
@pytest.mark.parametrize("failing_stage", ["constructor", "reset", "step", "transform"])
def test_env_error_includes_traceback_and_workers_exit(failing_stage, backend):
    other_processes = get_descendants()
    options = {"preprocessing_fn": prepare_failing_transform} if failing_stage == "transform" else {}
    with pytest.raises(EnvError, match=rf'(?s)Faulty, rank \d.*raise KeyError\("broken {failing_stage}"\)'):
        envs = vectorized(Faulty, 0, 2, env_specific_kwargs={"fails_in": failing_stage}, backend=backend, **options)
        envs.reset()
        envs.step([0, 0])
    assert get_descendants() <= other_processes


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_calls_after_failure_raise_and_close_succeeds(backend):
    with vectorized(Faulty, 0, 4, backend=backend, num_workers=2) as envs:
        envs.reset()
        with pytest.raises(EnvError) as error_info:
            envs.step([0, 0, 0, RAISE_ACTION])
        assert error_info.value.ranks == pickle.loads(pickle.dumps(error_info.value)).ranks == [3]
        for call in (envs.reset, lambda: envs.step([0] * 4), lambda: envs.get_attr("length"), envs.step_wait):
            with pytest.raises(EnvError, match=r"(?s)failed earlier.*broken step"):
                call()
    assert envs.closed


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT])
def test_killed_worker_is_reported_while_another_is_blocked(signal_number):
    with vectorized(Faulty, 0, 4, num_workers=2) as envs:
        envs.reset()
        os.kill(envs.call("pid")[3], signal_number)
        start_time = time.monotonic()
        with pytest.raises(EnvError, match=f"ranks 2, 3: the worker was killed by {signal_number.name}") as error_info:
            envs.step([HANG_ACTION, 0, 0, 0])
        assert time.monotonic() - start_time < 30
        assert error_info.value.ranks == [2, 3]


def test_worker_exit_is_detected_while_its_child_holds_the_pipe():
    def make_env_with_child():
        import ctypes

        if ctypes.PyDLL(None).fork() == 0:  # Bypasses Python's fork hooks, as native code does.
            time.sleep(100)
        return Faulty()

    with vectorized(make_env_with_child, backend="process") as envs:
        envs.reset()
        (child,) = psutil.Process(envs.call("pid")[0]).children()
        with pytest.raises(EnvError, match="SIGKILL"):
            envs.step([EXIT_ACTION])
    wait_until(lambda: not is_alive(child))


def test_step_timeout_applies_to_steps_but_not_startup():
    with vectorized(Faulty, 0, 2, env_specific_kwargs={"start_up": 2}, step_timeout=1, num_workers=2) as envs:
        envs.reset()
        envs.step_async([0, 0])
        time.sleep(1.2)  # A reply that has arrived does not time out.
        envs.step_wait()
        with pytest.raises(EnvError, match="rank 1: the worker did not finish a step within step_timeout=1 s"):
            envs.step([0, HANG_ACTION])


def test_step_timeout_below_poll_interval_is_enforced(monkeypatch):
    monkeypatch.setattr(reply_poller, "POLL_INTERVAL_SECONDS", 30)
    with vectorized(Faulty, env_specific_kwargs={"pause": 10}, step_timeout=0.02) as envs:
        envs.reset()
        with pytest.raises(EnvError, match=r"step_timeout=0\.02 s"):
            envs.step([HANG_ACTION])


def test_slow_step_logs_pending_ranks(monkeypatch, caplog):
    with vectorized(Faulty, 0, 4, env_specific_kwargs={"pause": 1.5}, num_workers=2) as envs:
        envs.reset()
        monkeypatch.setattr(reply_poller, "SLOW_WARNING_INTERVAL_SECONDS", 0.8)
        with caplog.at_level(logging.WARNING, "envfactory"):
            envs.step([0, 0, HANG_ACTION, 0])
    assert "Waiting for ranks 2, 3" in caplog.text


@pytest.mark.parametrize(
    ("mode", "failing_action"),
    [*((mode, EXIT_ACTION) for mode in AUTORESET_MODES), ("same_step", RAISE_ACTION), ("same_step", HANG_ACTION)],
)
def test_restart_truncates_and_logs_interrupted_episodes(mode, failing_action, tmp_path):
    options = {"on_crash": "restart", "step_timeout": 2, "num_workers": 2, "vis_interval": None}
    with vectorized(Faulty, 0, 4, tmp_path, autoreset_mode=mode, **options) as envs:
        envs.set_attr("length", 4)
        envs.reset()
        previous_obs = envs.step([0] * 4)[0]
        obs, reward, terminated, truncated, info = envs.step([1, 1, 1, failing_action])
        assert truncated.tolist() == info["restarted"].tolist() == [False, False, True, True]
        assert reward.tolist() == [1, 1, 0, 0]
        assert not terminated.any()
        assert "episode" not in info
        assert obs[:2].tolist() == [[2, 1, tag] for tag in previous_obs[:2, 2]]
        assert_trees_equal(np.stack(info["final_obs"][2:]) if mode == "same_step" else obs[2:], previous_obs[2:])
        if mode == "next_step":
            obs[2:] = envs.step([0, 0], [2, 3])[0]
        elif mode == "disabled":
            obs = envs.reset(options={"reset_mask": truncated})[0]
        assert obs[2:, 0].tolist() == [0, 0]
        assert not set(obs[2:, 2]) & set(previous_obs[:, 2])
        assert [envs.step([0, 0], [2, 3])[2].all() for _ in range(4)] == [False] * 3 + [True]
    rows = [(row["rank"], row["l"], row["truncated"], row["restarted"]) for row in read_log_rows(tmp_path)]
    assert rows == [(2, 1, 1, 1), (3, 1, 1, 1), (2, 4, 0, 0), (3, 4, 0, 0)]


def test_restart_seeds_are_reproducible_and_unstepped_envs_truncate_later():
    def run_with_crash():
        with vectorized(Faulty, 5, 2, on_crash="restart", num_workers=1) as envs:
            envs.reset()
            return [envs.step([EXIT_ACTION], [0]), envs.step([0, 0])]

    results = run_with_crash()
    assert_trees_equal(results, run_with_crash())
    assert results[1][3].tolist() == results[1][4]["restarted"].tolist() == [False, True]


def test_episode_that_ended_before_crash_is_not_truncated():
    with vectorized(Faulty, 0, 2, on_crash="restart", num_workers=1, autoreset_mode="next_step") as envs:
        envs.set_attr("length", [1, 9])
        envs.reset()
        assert envs.step([0, 0])[2].tolist() == [True, False]
        obs, _, terminated, truncated, _ = envs.step([0, RAISE_ACTION])
        assert (terminated | truncated).tolist() == [False, True]
        assert obs[:, 0].tolist() == [0, 1]


def test_batched_task_restarts_while_autoresets_are_pending():
    other_processes = get_descendants()
    with vectorized("Gym_CartPole-v1", 0, 8, on_crash="restart", num_workers=1, autoreset_mode="next_step") as envs:
        envs.reset()
        ended = np.zeros(8, bool)
        while not ended.any():
            ended = envs.step([0] * 8)[2]
        worker = max(get_descendants() - other_processes, key=get_resident_bytes)
        worker.kill()
        wait_until(lambda: not is_alive(worker))
        _, reward, _, truncated, info = envs.step([0] * 8)
        assert truncated.tolist() == info["restarted"].tolist() == (~ended).tolist()
        assert truncated.any()
        assert not reward.any()


def test_restarted_key_from_env_is_renamed():
    class RestartedInfoEnv(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"restarted": True}

    with vectorized(RestartedInfoEnv) as envs:
        envs.reset()
        assert list(envs.step([0])[4]) == ["env_restarted", "_env_restarted"]


def test_worker_killed_between_steps_or_before_first_reset_is_restarted():
    with vectorized(Counter, 0, on_crash="restart") as envs:
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        envs.reset()
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        assert envs.get_attr("length") == (3,)
        assert envs.step([0])[4]["restarted"].all()


def test_consecutive_crashes_raise_env_error():
    with vectorized(Faulty, 0, env_specific_kwargs={"fails_in": "step"}, on_crash="restart") as envs:
        envs.reset()
        with pytest.raises(EnvError, match=r"(?s)Aborted after 5 consecutive crashes.*broken step"):
            for _ in range(10):
                envs.step([0])


@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param("Atari_Breakout", marks=skip_if_missing("envpool")),
        pytest.param("Doom_Basic", marks=skip_if_missing("vizdoom")),
    ],
)
def test_restart_of_atari_and_doom(env_id):
    other_processes = get_descendants()
    with vectorized(env_id, 0, 2, on_crash="restart", num_workers=1) as envs:
        envs.reset()
        envs.step([0, 0])
        # For Doom this is an engine, and for Atari the worker.
        target_process = max(
            find_by_name("vizdoom") - other_processes or get_descendants() - other_processes, key=get_resident_bytes
        )
        target_process.kill()
        wait_until(lambda: not is_alive(target_process))
        assert envs.step([0, 0])[4]["restarted"].all()
        assert not envs.step([0, 0])[3].any()


def test_exception_in_close_does_not_hide_step_error():
    class FailingCloseEnv(Faulty):
        def close(self):
            raise BrokenPipeError

    with vectorized(FailingCloseEnv) as envs, pytest.raises(EnvError, match="broken step"):
        envs.reset()
        envs.step([RAISE_ACTION])


def test_close_waits_for_envs_that_save_files(tmp_path):
    class SlowCloseEnv(Counter):
        def close(self):
            time.sleep(1)
            (tmp_path / str(id(self))).touch()

    vectorized(SlowCloseEnv, 0, 4, num_workers=1).close()
    assert len(list(tmp_path.iterdir())) == 4


def test_unpickling_failure_raises_and_env_stays_usable():
    class UnloadableResultEnv(Counter):
        def get_unloadable_value(self):
            return type("Unloadable", (), {"__reduce__": lambda self: (int, ("x",))})()

    with vectorized(UnloadableResultEnv, backend="process") as envs:
        envs.reset()
        with pytest.raises(TypeError, match="cannot be unpickled"):
            envs.call("get_unloadable_value")
        assert envs.step([0])[1] == [1]


def test_slow_restart_logs_pending_ranks(monkeypatch, caplog):
    with vectorized(Faulty, env_specific_kwargs={"start_up": 0.5}, on_crash="restart") as envs:
        envs.reset()
        monkeypatch.setattr(reply_poller, "SLOW_WARNING_INTERVAL_SECONDS", 0.1)
        envs.step([EXIT_ACTION])
    assert "Waiting for rank 0" in caplog.text
