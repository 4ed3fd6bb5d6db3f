"""Workers build the same envs as the main process would, or raise an error that names the cause."""

import multiprocessing
import os
import random
import textwrap

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv
from support import assert_trees_equal, collect_rollout, run_script, skip_if_missing
from toys import Counter

from envfactory import vectorized

TASK_SOURCE = """
    import dataclasses, functools, socket, threading
    import numpy as np
    from toys import Counter

    @dataclasses.dataclass
    class Config:
        bonus: int = 0
        handle: object = dataclasses.field(default_factory=lambda: (item for item in ()))

    def make_constant_fn(factor):
        return lambda: factor

    LEVEL = 1
    TABLE = {"a": 1}
    CONFIG = Config()
    WEIGHTS = np.zeros(3)
    get_scale = make_constant_fn(1)
    MODEL = None
    RNG = np.random.default_rng()
    LOCK = threading.Lock()
    _thread_state = threading.local()
    SOCKETS = {}

    def add_offset(offset=0):
        return 1 + offset

    @functools.cache
    def get_connection():
        return socket.socket()

    def mark_thread_started():
        is_first_call = not hasattr(_thread_state, "is_started")
        _thread_state.is_started = True
        return is_first_call

    class Task(Counter):
        size = 1

        def __init__(self):
            super().__init__()
            self.is_first_in_thread = mark_thread_started()

        def get_values(self):
            import lazy_module
            assert get_connection().fileno() > 0
            with LOCK:
                global_values = (LEVEL, TABLE, CONFIG.bonus, WEIGHTS.sum(), get_scale(), add_offset())
                return *global_values, self.size, lazy_module.VALUE

        def use_socket(self):
            return SOCKETS["main"].fileno()

        def use_model(self):
            return MODEL.fileno() if MODEL else None

        def draw_sample(self):
            return RNG.random()
"""


def test_workers_get_changed_globals_of_user_modules(tmp_path):
    (tmp_path / "task.py").write_text(textwrap.dedent(TASK_SOURCE))
    (tmp_path / "lazy_module.py").write_text("VALUE = 1")
    code = """
        import os, pathlib, socket, pytest, envfactory, lazy_module, task
        task.LEVEL = 2
        task.TABLE["b"] = 3
        task.CONFIG.bonus = 4
        task.WEIGHTS[0] = 5
        task.get_scale = task.make_constant_fn(6)
        task.add_offset.__defaults__ = (6,)
        task.Task.size = 8
        lazy_module.VALUE = 9
        task.MODEL = socket.socket()
        task.SOCKETS["main"] = socket.socket()
        expected = task.Task().get_values()
        assert expected == (2, {"a": 1, "b": 3}, 4, 5, 6, 7, 8, 9)
        source = pathlib.Path(task.__file__)
        source.write_text(source.read_text().replace("return 1 + offset", "return 100 + offset"))
        with envfactory.vectorized(task.Task, 0, 2, num_workers=2, on_crash="restart") as envs:
            assert envs.call("get_values") == (expected,) * 2
            assert envs.get_attr("is_first_in_thread") == (True, True) and len(set(envs.call("draw_sample"))) == 2
            with pytest.raises(ValueError, match="task.MODEL was changed.*backend='inline'"):
                envs.call("use_model")
            with pytest.raises(ValueError, match="The socket in task.SOCKETS was changed.*functools.cache"):
                envs.call("use_socket")
            task.LEVEL = 99
            os.kill(envs.call("pid")[0], 9)
            assert envs.call("get_values") == (expected,) * 2
        print("done")
    """
    assert run_script(tmp_path, code) == "done\n"


def test_import_time_patch_is_applied_once(tmp_path):
    patch = """
        import functools, gymnasium
        from gymnasium.envs.toy_text import FrozenLakeEnv
        def add_bonus(step):
            @functools.wraps(step)
            def step_with_bonus(self, action):
                obs, reward, *rest = step(self, action)
                return obs, reward + 10, *rest
            return step_with_bonus
        FrozenLakeEnv.step = add_bonus(FrozenLakeEnv.step)
        def make_env():
            return gymnasium.make("FrozenLake-v1")
    """
    (tmp_path / "patch.py").write_text(textwrap.dedent(patch))
    code = """
        import functools, envfactory, patch
        def print_rewards(env_id):
            with envfactory.vectorized(env_id, 0, 2, num_workers=2) as envs:
                envs.reset()
                print(*envs.step([0, 0])[1])
        print_rewards("FrozenLake-v1")
        print_rewards(patch.make_env)
        patch.FrozenLakeEnv.step = functools.wraps(patch.FrozenLakeEnv.step)(lambda self, action: (0, 5, 0, 0, {}))
        print_rewards("FrozenLake-v1")
    """
    assert run_script(tmp_path, code).split() == ["10.0"] * 4 + ["5.0"] * 2


@pytest.mark.parametrize("backend", ["auto", "process"])
def test_gymnasium_patches_apply_to_every_env(monkeypatch, backend):
    def collect_steps(env_id, **backend_options):
        with vectorized(env_id, 0, 4, **backend_options) as envs:
            return collect_rollout(envs, 5)

    def init_with_low_gravity(self, **kwargs):
        original_init(self, **kwargs)
        self.gravity = 1.6

    original_init = CartPoleEnv.__init__
    for env_id, *patch in [
        ("CartPole-v1", CartPoleEnv, "__init__", init_with_low_gravity),
        ("Acrobot-v1", AcrobotEnv, "LINK_MASS_2", 5.0),
    ]:
        unpatched = collect_steps(env_id, backend="inline")
        monkeypatch.setattr(*patch)
        expected = collect_steps(lambda: gymnasium.make(env_id), backend="inline")  # noqa: B023
        assert (expected[-1][0] != unpatched[-1][0]).any()
        assert_trees_equal(collect_steps(env_id, backend=backend, num_workers=2), expected)


@skip_if_missing("dm_control")
def test_added_or_changed_dm_control_task_applies_to_every_env(tmp_path):
    code = """
        import envfactory, support
        from dm_control import suite
        from dm_control.suite import cheetah
        @cheetah.SUITE.add("custom")
        def moon(time_limit=10, random=None, environment_kwargs=None):
            env = cheetah.run(time_limit, random, environment_kwargs)
            env.physics.model.opt.gravity[2] = -1.6
            return env
        suite.ALL_TASKS += (("cheetah", "moon"),)
        cheetah._RUN_SPEED = 0.1
        rollouts = []
        for backend in ("inline", "auto"):
            with envfactory.vectorized("dm_cheetah.moon", 0, 2, backend=backend, num_workers=2) as envs:
                rollouts.append(support.collect_rollout(envs, 20))
        support.assert_trees_equal(*rollouts)
        print(max(step[1][1] for step in rollouts[1][1:]))
    """
    assert float(run_script(tmp_path, code)) > 0.5


class ProcessInfoEnv(Counter):
    def get_process_info(self):
        return os.environ.get("ENVFACTORY_LEVEL"), os.getcwd()


def test_restarted_worker_gets_initial_environ_and_working_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("ENVFACTORY_LEVEL", "1")
    monkeypatch.chdir(tmp_path)
    with vectorized(ProcessInfoEnv, 0, 2, num_workers=2, on_crash="restart") as envs:
        monkeypatch.setenv("ENVFACTORY_LEVEL", "2")
        monkeypatch.chdir(tmp_path.parent)
        os.kill(envs.call("pid")[0], 9)
        assert envs.call("get_process_info") == (("1", str(tmp_path)),) * 2


@pytest.mark.parametrize("render_mode", [None, "rgb_array"])
@pytest.mark.parametrize("backend", ["inline", "process"])
def test_environment_variables_set_in_constructor_persist(monkeypatch, backend, render_mode):
    expected = {"ENVFACTORY_ASSETS": "assets", "MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl"}
    for name in expected:
        monkeypatch.setenv(name, "")  # Registers the variable for cleanup.
        monkeypatch.delenv(name)

    def create_env(render_mode=None):
        os.environ.update(expected)
        return gymnasium.make("CartPole-v1", render_mode=render_mode)

    with vectorized(create_env, backend=backend, render_mode=render_mode) as envs:
        assert envs.apply(lambda env: {name: os.environ.get(name) for name in expected})[0] == expected


@pytest.mark.parametrize("clears_before_import", [False, True])
def test_only_changed_variables_go_to_other_machines_after_process_title_change(tmp_path, clears_before_import):
    code = f"""
        import ctypes, os, pathlib
        def clear_initial_environment():  # As setproctitle does.
            for name, value in os.environ.items():
                os.putenv(name, value)
            start, end = map(int, pathlib.Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
            ctypes.memset(start, 0, end - start)
        os.environ["SET_BEFORE_IMPORT"] = "1"
        if {clears_before_import}:
            clear_initial_environment()
        import envfactory
        clear_initial_environment()
        os.environ["SET_AFTER_IMPORT"] = "1"
        from envfactory.ipc.parent_state import ParentProcessState
        sent_env_vars = ParentProcessState.capture(None, False, ()).env_vars
        print("PATH" in sent_env_vars, "SET_AFTER_IMPORT" in sent_env_vars, "SET_BEFORE_IMPORT" in sent_env_vars)
    """
    assert run_script(tmp_path, code) == f"False True {not clears_before_import}\n"


class SharedStateEnv(Counter):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def get_level(self):
        return self.shared["level"]


def test_a_manager_proxy_stays_connected():
    with multiprocessing.get_context("spawn").Manager() as manager:
        shared = manager.dict(level=1)
        for backend in ("inline", "process"):
            with vectorized(SharedStateEnv, env_specific_kwargs={"shared": shared}, backend=backend) as envs:
                shared["level"] = backend
                assert envs.call("get_level") == (backend,)


def test_pickling_error_includes_hint():
    lock = multiprocessing.get_context("fork").Lock()
    with pytest.raises(TypeError, match=r"cannot be pickled.*Manager.*inline"):
        vectorized(lambda: SharedStateEnv(lock), backend="process")


def test_env_defined_in_script_can_use_multiprocessing_pool(tmp_path):
    code = """
        import multiprocessing, envfactory, toys
        def square(number):
            return number * number
        class PoolEnv(toys.Counter):
            def sum_squares(self, method):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    return sum(pool.map(square, [1, 2, 3]))
        if __name__ == "__main__":
            with envfactory.vectorized(PoolEnv, backend="process") as envs:
                print(*envs.call("sum_squares", "fork"), *envs.call("sum_squares", "spawn"))
    """
    assert run_script(tmp_path, code) == "14 14\n"


def test_returned_instance_does_not_modify_class_in_main_process(tmp_path):
    code = """
        import envfactory, toys
        SCALE = 1
        def define_local_class():
            class Local:
                radius = 1
            return Local
        class Goal:
            radius = 1
            def get_scale(self):
                return SCALE
        Local = define_local_class()
        class GoalEnv(toys.Counter):
            def get_goals(self):
                return Goal(), Local()
        with envfactory.vectorized(GoalEnv, backend="process") as envs:
            Goal.radius = Local.radius = SCALE = 2
            assert list(map(type, envs.call("get_goals")[0])) == [Goal, Local]
        print(Goal.radius, Local.radius, Goal().get_scale())
    """
    assert run_script(tmp_path, code) == "2 2 2\n"


class GlobalRngEnv(Counter):
    def step(self, action):
        return np.array([np.random.random(), random.random(), 0]), *super().step(action)[1:]


def test_global_rngs_in_workers_are_seeded_and_distinct():
    def draw_samples(envs, seed=None):
        return collect_rollout(envs, 1, seed)[-1][0][:, :2].ravel().tolist()

    with vectorized(GlobalRngEnv, 0, 4, num_workers=2) as envs:
        first = draw_samples(envs)
        assert len(set(first + draw_samples(envs, seed=100))) == 16
        assert draw_samples(envs, seed=0) == first


SHARED_OBJECTS_SOURCE = """
    import functools, os
    import numpy as np
    from toys import Counter

    class TagSet:
        def __init__(self, *tags):
            self.tags = set(tags)

    EASY = TagSet("a", "b", "c", "d")
    HARD = TagSet("e", "f", "g", "h")
    UNSET = object()
    MODE = EASY
    GRID = [EASY, HARD, EASY]
    SCRATCH = f"scratch-{os.getpid()}"
    hard = False
    DATA = np.load("data.npy", mmap_mode="r")
    RNG = np.random.default_rng(0)

    @functools.singledispatch
    def to_list(value):
        return 0

    def set_difficulty(is_hard=None):
        global hard
        hard = hard if is_hard is None else is_hard

    class Task(Counter):
        def __init__(self):
            super().__init__()
            self.hard = hard

        def get_values(self, default=UNSET):
            return MODE is HARD, GRID.count(EASY), "z" in EASY.tags, default is UNSET, self.hard, to_list(DATA)

        def get_scratch_path(self):
            return SCRATCH

        def draw_sample(self):
            return RNG.random()
"""


def test_changed_globals_keep_shared_objects_and_unrelated_modules_are_not_sent(tmp_path):
    (tmp_path / "task.py").write_text(textwrap.dedent(SHARED_OBJECTS_SOURCE))
    (tmp_path / "trainer.py").write_text(
        "class Buffer:\n    __reduce__ = lambda self: print('pickled')\nBUFFER = Buffer()"
    )
    np.save(tmp_path / "data.npy", np.arange(10))
    code = """
        import numpy as np, envfactory, task, trainer
        task.set_difficulty(is_hard=True)
        task.MODE = task.HARD
        task.DATA = task.DATA[3:][::3]
        task.RNG = np.random.default_rng(42)
        task.EASY.tags.add("z")
        task.to_list.register(np.ndarray, lambda array: array.tolist())
        expected = task.Task().get_values()
        assert expected == (True, 2, True, True, True, [3, 6, 9])
        draws = []
        for _ in range(2):
            with envfactory.vectorized(task.Task, 0, 2, num_workers=2) as envs:
                assert envs.call("get_values") == (expected,) * 2
                assert envs.call("get_scratch_path") == (task.SCRATCH,) * 2
                draws.append(envs.call("draw_sample"))
        assert draws[0] == draws[1] and task.RNG.random() == draws[0][0] != draws[0][1]
        print("done")
    """
    assert run_script(tmp_path, code) == "done\n"
