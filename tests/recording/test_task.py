"""Tests of task IDs."""

import functools
import json
import sys
import threading

import gymnasium
import numpy as np
import pytest
import toys
from support import run_script
from toys import Counter

from envfactory import vectorized
from envfactory.recording import task
from envfactory.recording.task import compute_fingerprint

LENGTH = 3


def make_importable_env():
    return Counter(LENGTH)


def make_local_class(length):
    class Env(Counter):
        def __init__(self):
            super().__init__(length)

    return Env


def make_closure(value, seed=0):
    return lambda: Counter(value, seed)


class EnvBuilder:
    def __init__(self, length):
        self.length = length
        self.lock = threading.Lock()
        self.self_reference = self

    def make(self):
        return Counter(self.length)


@pytest.mark.parametrize(
    "make",
    [
        make_local_class,
        make_closure,
        lambda n: lambda length=n: Counter(length),
        lambda n: functools.partial(Counter, length=n),
        lambda n: EnvBuilder(n).make,
        lambda n: make_closure(np.where(np.arange(5000) == 2500, n, 0)),
        lambda n: make_closure({"deep": [{n, "a"}]}),
        lambda n: type("Env", (Counter,), {"length": n}),
    ],
)
def test_fingerprint_depends_on_captured_values(make):
    assert compute_fingerprint(make(1)) == compute_fingerprint(make(1)) != compute_fingerprint(make(2))


def test_fingerprint_ignores_seed():
    assert compute_fingerprint(make_closure(1, seed=1)) == compute_fingerprint(make_closure(1, seed=2))
    assert compute_fingerprint(functools.partial(make_closure, 1, 1)) == compute_fingerprint(
        functools.partial(make_closure, 1, seed=2)
    )
    assert compute_fingerprint(make_closure(np.random.default_rng(1))) == compute_fingerprint(
        make_closure(np.random.default_rng(2))
    )


def test_changed_constant_changes_fingerprint(monkeypatch):
    env_fns = [make_importable_env, lambda: Counter(sys.argv[0]), toys.Counter]
    before = list(map(compute_fingerprint, env_fns))
    monkeypatch.setitem(globals(), "LENGTH", 4)
    monkeypatch.setattr(sys, "argv", ["other"])
    monkeypatch.setattr(Counter, "reward", 2, raising=False)
    assert not set(before) & set(map(compute_fingerprint, env_fns))


def test_oversized_value_gets_unique_fingerprint(monkeypatch):
    monkeypatch.setattr(task, "MAX_OBJECTS", 10)
    large = [[n] for n in range(20)]
    assert compute_fingerprint(large) != compute_fingerprint(large)


def test_task_id_depends_only_on_options_that_affect_returns(tmp_path, monkeypatch):
    def get_task_id(env_id="CartPole-v1", **options):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        vectorized(env_id, log_dir=directory, **{"vis_interval": None, "backend": "inline"} | options).close()
        return json.loads(next(directory.rglob("*.json")).read_text())["task_id"]

    equal_ids = [
        get_task_id(),
        get_task_id("Gym_cartpole"),
        get_task_id(num_envs=3, frame_stack=2, gae_gamma=0.9, vis_interval=5),
    ]
    different_ids = [
        get_task_id(max_episode_steps=9),
        get_task_id(addl_repeat_count=1),
        get_task_id(wrappers=[lambda env, rank: env]),
    ]
    different_ids.append(get_task_id(env_specific_kwargs={"sutton_barto_reward": True}))
    for length in (1, 2):
        spec = gymnasium.envs.registration.EnvSpec("Mine-v0", Counter, kwargs={"length": length})
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        different_ids.append(get_task_id(spec.id))
    assert len(set(equal_ids)) == 1
    assert len({*equal_ids, *different_ids}) == 7


def test_fingerprint_of_script_function_is_equal_across_processes(tmp_path):
    code = """
        import cloudpickle, dataclasses, enum, multiprocessing, pickle, numpy as np, toys
        from envfactory.recording.task import compute_fingerprint

        Mode = enum.Enum("Mode", "easy hard")

        @dataclasses.dataclass
        class Config:
            mode: Mode
            names: set

        config = Config(Mode.hard, {"a", "b", "c"})

        class Env(toys.Counter):
            action_space = toys.spaces.Box(0, 1, (2,))

            @property
            def is_hard(self):
                return config.mode in {Mode.hard, "x", "y"} and np.ones(2)

        def hash_pickled(env_fn):
            return compute_fingerprint(pickle.loads(env_fn))

        if __name__ == "__main__":
            env_fn = lambda: Env(config)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(compute_fingerprint(env_fn), pool.apply(hash_pickled, [cloudpickle.dumps(env_fn)]))
    """
    ids = [run_script(tmp_path, code, {"PYTHONHASHSEED": str(seed)}).split() for seed in (1, 2)]
    assert ids == [[ids[0][0]] * 2] * 2
