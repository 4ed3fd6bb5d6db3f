"""Worker startup and shutdown, tested with scripts in subprocesses, signals and Doom engines."""

import contextlib
import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box
from interpreters import OLD_GYM, needs_old_gym
from process_support import find_doom_files, get_descendants, have_exited, is_alive
from support import collect_rollout, read_log_rows, run_script, skip_if_missing, start_script, wait_until
from toys import Counter, Faulty

from envfactory import vectorized
from envfactory.execution import inline_advisor
from envfactory.execution.buffers import StepBuffers
from envfactory.ipc.reaper import ProcessGroupReaper
from envfactory.utils import system

NEEDS_DOOM = skip_if_missing("vizdoom")
DOOM_CASES = [
    pytest.param("Doom_Basic", "inline", marks=NEEDS_DOOM),
    pytest.param("Doom_Basic", "process", marks=NEEDS_DOOM),
    pytest.param("Envpool_Basic-v1", "inline", marks=skip_if_missing("envpool")),
]


@contextlib.contextmanager
def expect_interrupt_after(seconds, error_type=KeyboardInterrupt):
    """Raise `error_type` from a signal handler after `seconds`, and assert that it propagates."""

    def raise_interrupt(*_):
        raise error_type

    previous_handler = signal.signal(signal.SIGUSR1, raise_interrupt)
    with psutil.Popen(["sh", "-c", f"sleep {seconds}; kill -USR1 {os.getpid()}"]), pytest.raises(error_type):
        yield
    signal.signal(signal.SIGUSR1, previous_handler)


@pytest.mark.parametrize(
    ("env_id", "backend", "exit_method"),
    [
        pytest.param(*case.values, exit_method, marks=case.marks)
        for case in DOOM_CASES
        for exit_method in ("close", "delete", "return", "SIGINT", "SIGTERM", "SIGKILL")
        # envpool's Doom always runs in a worker, so the second case covers its other exit methods.
        if case is not DOOM_CASES[2] or exit_method in ("close", "SIGKILL")
    ],
)
def test_exit_leaves_no_processes_or_files(env_id, backend, exit_method, tmp_path):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    code = f"""
        import sys, envfactory
        envs = envfactory.vectorized("{env_id}", 0, 2, backend="{backend}")
        envs.reset()
        print(flush=True)
        while "{exit_method}".startswith("SIG"):
            envs.step(envs.action_space.sample())
        input()
        if "{exit_method}" == "close":
            envs.close()
        elif "{exit_method}" == "delete":
            del envs
        else:
            sys.exit()
        input()
    """
    with start_script(tmp_path, code, {"TMPDIR": str(temporary_directory)}, stdin=-1, start_new_session=True) as script:
        assert script.stdout.readline(), script.stderr.read()
        subprocesses = get_descendants(script.pid)
        files = find_doom_files(subprocesses)
        assert len(files) == 6
        if exit_method.startswith("SIG"):
            os.killpg(script.pid, signal.Signals[exit_method])  # As a terminal or a job scheduler does.
        else:
            print(file=script.stdin, flush=True)
        wait_until(lambda: have_exited(subprocesses) and not any(temporary_directory.iterdir()), 30)
        assert not any(file.exists() for file in files)
        stderr_text = script.communicate("\n", timeout=60)[1]
    assert stderr_text.count("Traceback") == (exit_method == "SIGINT"), stderr_text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["script.py", "tmp"]


def test_worker_blocked_in_native_code_exits_after_main_process_is_killed(tmp_path):
    code = """
        import ctypes, envfactory, toys
        class BlockingEnv(toys.Counter):
            def step(self, action):
                print(flush=True)
                ctypes.PyDLL(None).sleep(1000)  # Holds the GIL.
        envs = envfactory.vectorized(BlockingEnv, backend="process")
        envs.reset()
        envs.step([0])
    """
    with start_script(tmp_path, code) as script:
        script.stdout.readline()
        subprocesses = get_descendants(script.pid)
        script.kill()
        wait_until(lambda: have_exited(subprocesses), 30)
    assert subprocesses


@pytest.mark.parametrize("last_line", ["pass", "1 / 0"])
def test_log_is_complete_after_exit_without_close(last_line, tmp_path):
    code = f"""
        import envfactory
        options = dict(max_episode_steps=3, vis_interval=1, backend="process")
        envs = envfactory.vectorized("Pendulum-v1", 0, 4, "logs", **options)
        envs.reset()
        for _ in range(30):
            envs.step(envs.action_space.sample())
        print(flush=True)
        {last_line}
    """
    with start_script(tmp_path, code) as script:
        script.stdout.readline()
        script.wait(90)  # The script finishes encoding its videos first.
    assert len(read_log_rows(tmp_path / "logs")) == 40


@pytest.mark.parametrize("exit_method", ["close", "delete"])
def test_no_descriptor_mapping_or_thread_outlives_the_env(exit_method, tmp_path):
    main_process = psutil.Process()

    def count_resources():
        return (
            main_process.num_fds(),
            main_process.num_threads(),
            len(main_process.children()),
            Path("/proc/self/maps").read_text().count("memfd"),
        )

    vectorized(Counter, backend="inline").close()
    gc.collect()
    initial_counts = count_resources()
    envs = vectorized(Counter, 0, 2, tmp_path, backend="process")
    envs.reset()
    envs.step([0, 0])
    if exit_method == "close":
        envs.close()
    else:
        del envs
    wait_until(
        lambda: all(count <= initial for count, initial in zip(count_resources(), initial_counts, strict=True)), 30
    )


@pytest.mark.parametrize(("pause", "backend"), [(2, "process"), (1000, "process"), (1000, "inline")])
def test_reset_after_interrupted_step_returns_no_stale_result(pause, backend):
    with vectorized(Faulty, 0, 2, env_specific_kwargs={"pause": pause}, backend=backend) as envs:
        envs.set_attr("length", 2)
        envs.reset()
        with expect_interrupt_after(0.3):
            envs.step([1, 4])
        with pytest.raises(ValueError, match="interrupted"):
            envs.step([0, 0])
        assert envs.reset()[0][:, :2].tolist() == [[0, 0], [0, 0]]
        assert envs.step([0, 1])[0][:, :2].tolist() == [[1, 0], [1, 1]]
        assert envs.step([0, 0])[4]["episode"]["l"].tolist() == [2, 2]


@pytest.mark.parametrize("pause", [0.6, 600])
def test_reset_recovers_every_shard_of_an_interrupted_shared_worker(pause):
    def make_settings(rank):
        return {"pause": pause, "length": 50 + rank // 8}

    with vectorized(Faulty, 0, 16, env_specific_kwargs=make_settings, num_workers=1) as envs:
        envs.reset()
        with expect_interrupt_after(0.3):
            envs.step([1] * 15 + [4])
        assert envs.reset()[0][:, :2].tolist() == [[0, 0]] * 16
        assert envs.step([1] * 16)[0][:, :2].tolist() == [[1, 1]] * 16
        assert len(set(envs.call("pid"))) == 1


def test_reset_completes_interrupted_restart():
    with vectorized(Faulty, env_specific_kwargs={"start_up": 1.5}, on_crash="restart") as envs:
        envs.reset()
        with expect_interrupt_after(0.7):
            envs.step([3])
        assert envs.reset()[0][0, 0] == 0
        assert envs.step([1])[0][0, :2].tolist() == [1, 1]


def test_interrupted_close_stops_workers_and_completes_log(tmp_path):
    envs = vectorized(Faulty, 0, 2, tmp_path, env_specific_kwargs={"length": 1}, vis_interval=None, num_workers=2)
    workers = list(map(psutil.Process, envs.call("pid")))
    envs.reset()
    envs.step([0, 0])
    with expect_interrupt_after(0.3):
        envs.step([4, 4])
    with expect_interrupt_after(0.3):
        envs.close()
    wait_until(lambda: have_exited(workers), 30)
    assert len(read_log_rows(tmp_path)) == 2


@skip_if_missing("envpool")
def test_reset_recovers_from_interrupted_envpool_reseed():
    with vectorized("Atari_Pong", 0, 3) as envs:
        expected = envs.reset()[0]
        with expect_interrupt_after(0.1):
            while True:
                envs.reset(seed=5)
        envs.reset()
        assert (envs.reset(seed=0)[0] == expected).all()


@pytest.mark.parametrize(
    ("env_id", "backend"),
    [
        ("CartPole-v1", "process"),
        pytest.param("Mujoco_Hopper", "inline", marks=skip_if_missing("envpool")),
        *DOOM_CASES[:2],
    ],
)
def test_reset_recovers_from_interrupts_at_random_times(env_id, backend, tmp_path):
    code = f"""
        import random, signal, envfactory, numpy as np
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        envs = envfactory.vectorized("{env_id}", 0, 2, backend="{backend}")
        actions = envs.action_space.sample()
        def reset_and_step():
            return envs.reset(seed=1)[0], envs.step(actions)[0]
        expected = reset_and_step()
        random.seed(0)
        for _ in range(25):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.004))
                while True:
                    envs.step(actions)
            except KeyboardInterrupt:
                envs.reset()
                np.testing.assert_array_equal(reset_and_step(), expected)
        print("done")
    """
    assert run_script(tmp_path, code) == "done\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "'CartPole-v1', 0, 2",
        "'CartPole-v1', 0, 2, backend='process', num_workers=2",
        pytest.param("'Envpool_CartPole-v1', 0, 2", marks=skip_if_missing("envpool")),
        pytest.param(f"'CartPole-v1', 0, 2, python={str(OLD_GYM)!r}", marks=needs_old_gym, id="python"),
    ],
)
def test_reset_recovers_from_interrupt_at_every_signal_check(arguments, tmp_path):
    code = f"""
        import gc, itertools, sys, envfactory, numpy as np
        envs = envfactory.vectorized({arguments})
        def reset_and_step():
            return envs.reset(seed=1)[0], envs.step([0, 1])[0]
        def raise_interrupt(frame, event, _):
            global remaining_events
            if event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>":
                remaining_events -= 1
                if remaining_events == 0:
                    raise KeyboardInterrupt
        expected = reset_and_step()
        for interrupt_index in itertools.count(1):
            try:
                remaining_events = interrupt_index
                sys.setprofile(raise_interrupt)
                reset_and_step()
                envs.set_reset_options(None)
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                pass
            assert gc.isenabled(), interrupt_index
            np.testing.assert_array_equal(reset_and_step(), expected, interrupt_index)
        print(interrupt_index)
    """
    assert int(run_script(tmp_path, code)) > 200


@pytest.mark.parametrize(
    ("env_id", "backend"), [*DOOM_CASES[:2], pytest.param("Mujoco_Hopper", "inline", marks=skip_if_missing("envpool"))]
)
def test_forked_child_neither_closes_envs_nor_keeps_them_alive(env_id, backend, tmp_path):
    code = f"""
        import os, sys, time, envfactory
        envs = envfactory.vectorized("{env_id}", 0, 2, "logs", vis_interval=None, backend="{backend}")
        envs.reset()
        child = os.fork()
        if child == 0:
            try:
                envs.step(envs.action_space.sample())
            except RuntimeError:
                envs.close()
                sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        envs.step(envs.action_space.sample())
        child = os.fork()
        if child != 0:
            print(child, flush=True)
        time.sleep(200)
    """
    with start_script(tmp_path, code) as script:
        fork = psutil.Process(int(script.stdout.readline() or script.stderr.read()))
        subprocesses = get_descendants(script.pid) - {fork}
        script.kill()
        try:
            wait_until(lambda: have_exited(subprocesses), 30)
            assert is_alive(fork)
        finally:
            fork.kill()


def test_envs_defined_in_a_script_with_no_main_guard_work_in_workers(tmp_path):
    code = """
        import dataclasses, gymnasium, envfactory, toys
        print("top")
        @dataclasses.dataclass
        class Message:
            text: str
        class ScriptEnv(toys.Counter):
            def step(self, action):
                return *super().step(action)[:4], {"note": Message("hi")}
        gymnasium.register("ByClass-v0", ScriptEnv)
        gymnasium.register("ByName-v0", "__main__:ScriptEnv")
        for env_id in ("ByClass-v0", "ByName-v0", ScriptEnv, lambda: gymnasium.make("ByName-v0")):
            with envfactory.vectorized(env_id, backend="process") as envs:
                envs.reset()
                print(envs.step([0])[4]["note"][0] == Message("hi"))
    """
    assert run_script(tmp_path, code).split() == ["top"] + ["True"] * 4


@skip_if_missing("envpool", "dm_control", "threadpoolctl")
def test_workers_use_one_math_thread_and_main_process_keeps_its_settings(tmp_path):
    code = """
        import os, numpy, threadpoolctl, envfactory, toys
        class ThreadCountEnv(toys.Counter):
            def get_thread_counts(self):
                return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        before = dict(os.environ), ThreadCountEnv().get_thread_counts()
        with envfactory.vectorized(ThreadCountEnv, num_envs=2) as envs:
            assert envs.call("get_thread_counts") == ({1}, {1})
        for env_id in ("Atari_Pong", "dm_cheetah.run", "HalfCheetah-v5", "CartPole-v1"):
            with envfactory.vectorized(env_id, render_mode="rgb_array") as envs:
                envs.reset()
                envs.render()
        changed_variables = set(os.environ.items()) ^ set(before[0].items())
        assert (dict(os.environ), ThreadCountEnv().get_thread_counts()) == before, changed_variables
        print(os.listdir())
    """
    assert run_script(tmp_path, code, {"OPENBLAS_NUM_THREADS": "2"}) == "['script.py']\n"


def test_backends_give_equal_rollouts_on_one_core(tmp_path):
    code = """
        import os, envfactory, support
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        rollouts = []
        for backend_options in ({}, {"backend": "process"}, {"num_workers": 3}):
            with envfactory.vectorized("CartPole-v1", 0, 64, **backend_options) as envs:
                rollouts.append(support.collect_rollout(envs, 30))
        support.assert_trees_equal(rollouts[1:], rollouts[:2])
        print(envfactory.utils.system.count_usable_cores())
    """
    assert run_script(tmp_path, code) == "1\n"


def test_workers_run_without_os_memfd_create(monkeypatch):
    """Conda's builds of Python lack it."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with vectorized(Counter, backend="process") as envs, system.create_anonymous_file() as memory:
        assert collect_rollout(envs, 1)[1][1] == [1]
        assert not os.get_inheritable(memory.fileno())


def test_idle_workers_use_no_cpu():
    with vectorized(Counter, 0, 2, num_workers=2) as envs:
        envs.reset()
        workers = list(map(psutil.Process, envs.call("pid")))
        time.sleep(0.2)
        before = [worker.cpu_times()[:2] for worker in workers]
        time.sleep(0.7)
        assert [worker.cpu_times()[:2] for worker in workers] == before


@skip_if_missing("dm_control")
def test_pixel_thunks_work_in_a_fork_of_a_process_that_has_rendered(tmp_path):
    code = """
        import gymnasium, envfactory
        thunk = envfactory.call_to_run("dm_cartpole.balance", 0, sensors={"rgb": {"size": 32}})
        envs = gymnasium.vector.AsyncVectorEnv([thunk], context="fork")
        print((envs.reset()[0]["rgb"][0] == thunk().reset()[0]["rgb"]).all())
        envs.close()
    """
    assert run_script(tmp_path, code) == "True\n"


def test_subprocesses_start_while_another_thread_changes_environ():
    def start_reapers():
        for _ in range(150):
            ProcessGroupReaper().close()

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(start_reapers)
        while not future.done():
            with system.set_environ_defaults(**{f"ENVFACTORY_TEST_{n}": "1" for n in range(20)}):
                time.sleep(0)
    assert future.exception() is None


@pytest.mark.parametrize("num_workers", [1, 2])
def test_all_envs_get_the_same_copy_of_closure_variables(num_workers):
    level = [1.0]

    def prepare_constant(space):
        return (lambda obs: np.array(level)), Box(0, 9, (1,))

    with vectorized("CartPole-v1", 0, 2, preprocessing_fn=prepare_constant, num_workers=num_workers) as envs:
        level[0] = 2.0
        assert envs.reset()[0].tolist() == [[1], [1]]


@skip_if_missing("ale_py")
def test_worker_finds_atari_ids_registered_in_main_process(tmp_path):
    code = """
        import ale_py, gymnasium, envfactory
        gymnasium.register("CustomPong-v0", "ale_py.env:AtariEnv", kwargs={"game": "pong"})
        for name in ("ALE/Pong-v5", "CustomPong-v0"):
            with envfactory.vectorized(lambda: gymnasium.make(name), backend="process") as envs:
                print(envs.reset()[0].shape)
    """
    assert run_script(tmp_path, code, {"PYTHONWARNINGS": "error::UserWarning"}) == "(1, 210, 160, 3)\n" * 2


@skip_if_missing("envpool")
def test_killed_envpool_engine_raises_env_error(tmp_path):
    code = """
        import envfactory, process_support
        with envfactory.vectorized("Envpool_Basic-v1") as envs:
            envs.reset()
            process_support.find_by_name("vizdoom").pop().kill()
            try:
                for _ in range(100):
                    envs.step(envs.action_space.sample())
            except envfactory.EnvError as error:
                print(error.ranks)
    """
    assert run_script(tmp_path, code) == "[0]\n"


@skip_if_missing("envpool")
@pytest.mark.skipif(not system.is_pinned_to_first_cores(os.cpu_count()), reason="needs the whole machine")
def test_envpool_pins_threads_only_if_it_uses_every_core(tmp_path):
    code = """
        import os, warnings, envfactory
        from envfactory.simulators.envpool import pinning
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        pinning._LOCK_NAME_PREFIX += f"{os.getpid()}-"  # Other tests may have reserved the cores.
        cores = os.cpu_count()
        def get_pinned_cores(env_id="Mujoco_Hopper", **options):
            with envfactory.vectorized(env_id, 0, cores, **options):
                affinities = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
                return sorted(min(affinity) for affinity in affinities if len(affinity) < cores)
        if cores > 1:
            assert get_pinned_cores() == get_pinned_cores("Atari_Pong") == list(range(cores))
            assert get_pinned_cores(num_workers=cores - 1) == []
            assert get_pinned_cores(env_specific_kwargs={"thread_affinity_offset": -1}) == []
            with envfactory.vectorized("Mujoco_Hopper", 0, cores):
                assert len(get_pinned_cores()) == 2 * cores
                if os.fork() == 0:
                    os._exit(len(get_pinned_cores()))
                assert os.wait()[1] == 0, "another process has pinned its threads to the same cores"
            for rank in range(cores):
                os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(cores))
                assert get_pinned_cores() == [rank]
        print(len(os.sched_getaffinity(0)) == cores)
    """
    assert run_script(tmp_path, code) == "True\n"


def test_workers_use_the_registry_of_the_main_process(tmp_path):
    code = """
        import cloudpickle, gymnasium, envfactory
        gymnasium.register("Pendulum-v1", "gymnasium.envs.classic_control:PendulumEnv", kwargs={"g": 1.62})
        make_env = lambda: gymnasium.make("Pendulum-v1")
        thunk = envfactory.call_to_run(make_env)
        thunk().close()  # As Gymnasium's vector envs do, to read the spaces.
        for env_fn in (make_env, lambda: thunk()):
            with envfactory.vectorized(env_fn, backend="process") as envs:
                print(*envs.get_attr("g"))
    """
    assert run_script(tmp_path, code).split() == ["1.62"] * 2


def test_reset_recovers_from_any_signal_handler_exception_during_call():
    with vectorized(Faulty, env_specific_kwargs={"pause": 2}, backend="process") as envs:
        envs.reset()
        with expect_interrupt_after(0.3, TimeoutError):
            envs.call("step", 4)
        assert envs.reset()[0][0, 0] == 0


def send_job_signal(script, signal_number):
    """Send the signal to the script and all its descendants, as a job scheduler does."""
    for process in (psutil.Process(script.pid), *get_descendants(script.pid)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


@pytest.mark.parametrize("env_id", ["toys.Counter", pytest.param("'Doom_Basic'", marks=NEEDS_DOOM)])
def test_workers_survive_handled_job_signals_and_exit_with_main_process(env_id, tmp_path):
    signal_numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU]
    code = f"""
        import signal, envfactory, support, toys
        for signal_number in {list(map(int, signal_numbers))}:
            signal.signal(signal_number, lambda *_: None)
        envs = envfactory.vectorized({env_id}, 0, 2, backend="process", num_workers=2)
        expected = support.collect_rollout(envs, 9, seed=0)
        print(flush=True)
        input()
        support.assert_trees_equal(support.collect_rollout(envs, 9, seed=0), expected)
        print("saved", flush=True)
        input()
    """
    with start_script(tmp_path, code, stdin=-1) as script:
        assert script.stdout.readline(), script.stderr.read()
        for signal_number in signal_numbers:
            send_job_signal(script, signal_number)
        print(file=script.stdin, flush=True)
        assert script.stdout.readline() == "saved\n", script.stderr.read()
        subprocesses = get_descendants(script.pid)
        send_job_signal(script, signal.SIGQUIT)  # The script does not handle this one.
        wait_until(lambda: have_exited(subprocesses), 30)


def test_step_timeout_excludes_suspended_time(tmp_path):
    code = """
        import os, time, envfactory, toys
        class SlowEnv(toys.Counter):
            def step(self, action):
                print(flush=True)
                while not os.path.exists("resume"):
                    time.sleep(0.01)
                time.sleep(0.3)  # The main process checks the timeout before the reply arrives.
                return super().step(action)
        with envfactory.vectorized(SlowEnv, step_timeout=2) as envs:
            envs.reset()
            print(envs.step([0])[1][0])
    """
    with start_script(tmp_path, code) as script:
        script.stdout.readline()
        send_job_signal(script, signal.SIGSTOP)
        time.sleep(2.5)
        (tmp_path / "resume").touch()
        send_job_signal(script, signal.SIGCONT)
        assert script.communicate(timeout=30) == ("1.0\n", "")


def test_default_socket_timeout_does_not_affect_workers(tmp_path):
    code = """
        import socket, time, envfactory, toys
        socket.setdefaulttimeout(0.01)
        with envfactory.vectorized(toys.Counter, backend="process") as envs:
            time.sleep(2)
            envs.set_attr("load", bytes(10**7))
            print(len(envs.get_attr("load")[0]))
    """
    assert run_script(tmp_path, code) == "10000000\n"


class SleepingCounter(Counter):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


@pytest.mark.parametrize(("env", "warning_count"), [(Counter, 1), (SleepingCounter, 0)])
def test_inline_backend_is_suggested_once_if_worker_overhead_dominates(env, warning_count, monkeypatch, caplog):
    read_transition = StepBuffers.read_transition

    def read_with_delay(*args):
        time.sleep(0.005 * warning_count)
        return read_transition(*args)

    monkeypatch.setattr(StepBuffers, "read_transition", read_with_delay)
    monkeypatch.setattr(inline_advisor, "TIMED_STEPS", range(5, 100))
    with vectorized(env, 0, 16 if env is SleepingCounter else 2, num_workers=2) as envs:
        collect_rollout(envs, 101)
        steps = envs.get_attr("steps")
    assert caplog.text.count("backend='inline' would be") == warning_count
    assert set(steps) == {101 % 3}
