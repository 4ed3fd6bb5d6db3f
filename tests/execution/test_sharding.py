"""Results do not depend on sharding, and shards stay within `num_workers` and the memory limit."""

import enum
import itertools
import multiprocessing
import random
import threading

import numpy as np
import pytest
from gymnasium import spaces
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout
from toys import Counter, Faulty

from envfactory import EnvError, vectorized
from envfactory.execution.packed_infos import PackedInfos
from envfactory.utils import infos, system
from envfactory.utils.infos import InfoBlock

EXIT_ACTION = 3
RAISE_ACTION = 2
HANG_ACTION = 4
Level = enum.IntEnum("Level", ["EASY"])
INFO_VALUES = [
    *(0, 7, 2**53 + 1, 2**63, 2**70, 0.5, True, 1j, None, "text", Level.EASY, [1, 2], (0.5,)),
    *(np.float32(0.1), np.float64(1.5), np.float16(2), np.int8(-1), np.uint8(200), np.int32(3), np.int64(2**60)),
    *(np.bool_(False), np.uint64(5), np.array(2.5), np.arange(2), np.ones(2, np.float32), np.ones(3)),
    *(np.array(["a", "bc"]), np.array([None, 1]), np.array(["2020", "2021"], "M8[Y]")),
    *({}, {"inner": 1}, {"inner": 0.5}, {"inner": None}, {"other": {"deep": True}}),
]


class DrawingCounter(Counter):
    sampler = None

    def draw_sample(self, sampler=None):
        return int((sampler or self.sampler).sample())

    def append_to_log(self):
        self.settings["log"].append(1)


class InfoValueCounter(Counter):
    value = None

    def step(self, action):
        return *super().step(action)[:4], {"value": self.value}


def describe_with_types(value):
    """Return a comparable form of `value` that includes every type and dtype."""
    if isinstance(value, dict):
        return {key: describe_with_types(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, [describe_with_types(item) for item in value.flat]
    return type(value), repr(value)


def assemble_from_shards(rows, boundaries):
    """Return the vector info of `rows`, after each shard has packed or stacked its part as a worker does."""
    blocks = []
    for start, stop in itertools.pairwise(boundaries):
        packed = PackedInfos.pack(rows[start:stop])
        blocks += infos.convert_to_columns(
            [InfoBlock(slice(start, stop), packed.unpack() if packed else rows[start:stop])]
        )
    return infos.build_vector_info(blocks, len(rows))


def make_rank_settings(rank):
    return {"length": 3 + rank // 8}


def test_random_infos_are_equal_for_every_sharding():
    rng = random.Random(0)
    for _ in range(1500):
        row_count = rng.randint(2, 6)
        choices = {key: rng.sample(INFO_VALUES, rng.randint(1, 4)) for key in "ab"}
        rows = [
            {key: rng.choice(choices[key]) for key in rng.choice(["a", "ab", "ab", "ab"])} for _ in range(row_count)
        ]
        expected = describe_with_types(infos.build_vector_info([InfoBlock(slice(0, row_count), rows)], row_count))
        inner_boundaries = rng.sample(range(1, row_count), rng.randrange(row_count))
        actual = assemble_from_shards(rows, [0, *sorted(inner_boundaries), row_count])
        assert describe_with_types(actual) == expected, rows


@pytest.mark.parametrize(("backend", "num_workers"), [("inline", None), ("process", 2)])
def test_python_numbers_keep_their_types_in_an_object_column(backend, num_workers):
    with vectorized(InfoValueCounter, num_envs=4, backend=backend, num_workers=num_workers) as envs:
        envs.reset()
        envs.set_attr("value", [1, 0.5, None, None])
        assert [type(value) for value in envs.step([0] * 4)[4]["value"]] == [int, float, type(None), type(None)]
        envs.set_attr("value", [1, 2, True, 0.5])
        assert_trees_equal(envs.step([0] * 4)[4]["value"], np.array([1, 2, 1, 0.5]))


@pytest.mark.parametrize(("backend", "num_workers"), [("inline", None), ("process", 2)])
def test_each_env_gets_a_copy_of_set_attr_values_and_call_arguments(backend, num_workers):
    expected = (spaces.Discrete(1000, seed=1).sample(),) * 4
    sampler = spaces.Discrete(1000, seed=1)
    with vectorized(DrawingCounter, num_envs=4, backend=backend, num_workers=num_workers) as envs:
        assert envs.call("draw_sample", sampler) == expected
        assert envs.call("draw_sample", sampler=sampler) == expected
        envs.set_attr("sampler", sampler)
        assert envs.call("draw_sample") == expected
    assert sampler.sample() == expected[0]


def test_restart_uses_the_value_at_the_time_of_set_attr():
    sampler = spaces.Discrete(1000, seed=1)
    with vectorized(Faulty, num_envs=2, num_workers=1, on_crash="restart") as envs:
        envs.reset()
        envs.set_attr("sampler", sampler)
        expected = sampler.sample()
        envs.step([0, EXIT_ACTION])
        assert envs.apply(lambda env: env.get_wrapper_attr("sampler").sample()) == (expected, expected)


def test_manager_proxies_and_locks_are_not_copied():
    lock = threading.Lock()
    with (
        multiprocessing.get_context("spawn").Manager() as manager,
        vectorized(DrawingCounter, num_envs=2, backend="inline") as envs,
    ):
        log = manager.list()
        envs.set_attr("settings", {"log": log, "lock": lock, "sampler": spaces.Discrete(2)})
        envs.call("append_to_log")
        assert list(log) == [1, 1]
        first, second = envs.get_attr("settings")
        assert first["lock"] is second["lock"] is lock
        assert first["sampler"] is not second["sampler"]


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_settings_per_rank_stay_within_num_workers(mode):
    arguments = {"seed": 0, "num_envs": 40, "env_specific_kwargs": make_rank_settings, "autoreset_mode": mode}
    with vectorized(Counter, backend="inline", **arguments) as envs:
        expected = collect_rollout(envs, 10)
    with vectorized(Counter, num_workers=2, **arguments) as envs:
        assert len(set(envs.call("pid"))) == 2
        assert_trees_equal(collect_rollout(envs, 10), expected)


def test_several_tasks_share_one_worker_with_first_ready_stepping():
    with vectorized([Counter, DrawingCounter, InfoValueCounter], num_envs=6, num_workers=1, batch_size=2) as envs:
        assert len(set(envs.call("pid"))) == 1
        envs.reset()
        envs.send([0] * 6)
        seen_ids = set()
        for _ in range(9):
            env_ids = envs.recv()[4]["env_id"]
            seen_ids.update(env_ids.tolist())
            envs.send([0] * len(env_ids), env_ids)
        assert seen_ids == set(range(6))


@pytest.mark.parametrize("action", [RAISE_ACTION, EXIT_ACTION, HANG_ACTION])
def test_crash_restarts_each_shard_of_a_shared_worker_once(action):
    arguments = {"env_specific_kwargs": lambda rank: {"length": 50 + rank // 8}, "on_crash": "restart"}
    if action == HANG_ACTION:
        arguments["step_timeout"] = 3
    with vectorized(Faulty, num_envs=24, num_workers=2, **arguments) as envs:
        envs.reset()
        process_ids = np.array(envs.call("pid"))
        results = [envs.step([action] + [0] * 23), envs.step([0] * 24), envs.step([0] * 24)]
        restart_counts = sum(result[4].get("restarted", np.zeros(24, bool)).astype(int) for result in results)
        assert restart_counts.tolist() == (process_ids == process_ids[0]).tolist()
        assert len(set(envs.call("pid"))) == 2
        assert envs.get_attr("length") == (50,) * 8 + (51,) * 8 + (52,) * 8


def test_death_of_a_shared_worker_names_all_of_its_ranks():
    with vectorized(Faulty, num_envs=16, num_workers=1, env_specific_kwargs=make_rank_settings) as envs:
        envs.reset()
        with pytest.raises(EnvError) as error_info:
            envs.step([0] * 15 + [EXIT_ACTION])
    assert error_info.value.ranks == list(range(16))


@pytest.mark.parametrize("arguments", [{"num_envs": 10_000, "frame_stack": 1024}, {"frame_stack": 10**12}])
def test_inline_frame_stack_is_checked_against_the_memory_limit(arguments, monkeypatch):
    monkeypatch.setattr(system, "get_memory_limit", lambda: 100_000_000)
    with pytest.raises(ValueError, match=r"frame_stack.*memory|frame_stack must"):
        vectorized("Gym_CartPole-v1", backend="inline", **arguments)


def test_inline_observations_are_checked_against_the_memory_limit(monkeypatch):
    def make_env():
        env = Counter()
        env.observation_space = spaces.Box(0, 255, (1000, 1000), np.uint8)
        return env

    monkeypatch.setattr(system, "get_memory_limit", lambda: 100_000_000)
    with pytest.raises(ValueError, match=r"observations of 30 envs.*memory"):
        vectorized(make_env, num_envs=30, backend="inline")
