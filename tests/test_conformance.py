"""`testing.check_simulator` passes the built-in simulators, and reports the violations of broken ones."""

import os
from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces
from support import skip_if_missing
from toys import NESTED_SPACE, VARIABLE_SIZE_SPACE, Sampler

import envfactory
from envfactory import Batch, Sensor, Simulator, Start, Step, registry
from envfactory.testing import check_simulator


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        pytest.param("Gym_CartPole-v1", {}, marks=skip_if_missing("pygame")),
        pytest.param("Atari_Breakout", {}, marks=skip_if_missing("envpool")),
        pytest.param("Gym_ALE/Breakout-v5", {}, marks=skip_if_missing("ale_py")),
        pytest.param("Mujoco_Hopper", {}, marks=skip_if_missing("envpool")),
        pytest.param("Envpool_CartPole-v1", {"num_val_processes": 1}, marks=skip_if_missing("envpool")),
        pytest.param("dm_cartpole.swingup", {"steps": 12}, marks=skip_if_missing("dm_control")),
        pytest.param("Doom_Basic", {"steps": 12}, marks=skip_if_missing("vizdoom")),
        pytest.param("Doom_PointGoal", {"steps": 12}, marks=skip_if_missing("vizdoom")),
        pytest.param("Indoor_PointNav", {"steps": 6}, marks=skip_if_missing("mujoco", "trimesh")),
    ],
)
def test_built_in_simulators_conform(env_id, options):
    check_simulator(env_id, **options)


def test_habitat_conforms(tmp_path, monkeypatch):
    pytest.importorskip("habitat")
    from habitat_scenes import make_dataset, skip_image_based_lighting

    monkeypatch.chdir(tmp_path)
    skip_image_based_lighting(tmp_path)
    check_simulator("Habitat_PointNav", steps=6, env_specific_kwargs=make_dataset(tmp_path, 8))


@pytest.mark.parametrize("space", [NESTED_SPACE, VARIABLE_SIZE_SPACE], ids=["nested", "variable size"])
def test_any_space_can_be_checked(space):
    check_simulator(lambda: Sampler(space, NESTED_SPACE), steps=12)


class RandomBatch(Batch):
    """Observes a random number at each step. It conforms, except for the rule that `fault` selects."""

    observation_space = spaces.Box(0, 1, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, fault, seeds, limit):
        self.fault = fault
        self.limit = limit
        self.rngs = [np.random.default_rng(0 if fault == "BuiltSeedIgnored" else seed) for seed in seeds]
        self.step_counts = np.zeros(len(seeds), int)
        self.buffer = np.zeros((len(seeds), 1))
        self.offset = len(seeds) if fault == "DependsOnSharding" else 0
        self.sensors = {"probe": lambda spec: Sensor(self.observation_space, self.read_sensor)}

    def read_sensor(self, rows):
        if self.fault == "SensorChangesState":
            self.draw_observations(rows)
        return np.full((len(rows), 1), 2.0 if self.fault == "SensorOutside" else 0.5)

    def draw_observations(self, rows):
        return np.array([[self.rngs[0 if self.fault == "SharedRng" else row].random()] for row in rows])

    def reset(self, rows, seeds, options):
        for row, seed in zip(rows, seeds or (), strict=False):
            if self.fault != "ResetSeedIgnored":
                self.rngs[row] = np.random.default_rng(seed)
        self.step_counts[slice(None) if self.fault == "ResetsAllRows" else rows] = 0
        return Start(self.draw_observations(rows), {})

    def advance(self, rows, actions):
        self.step_counts[rows] += 1
        obs = self.draw_observations(rows)
        truncated = self.step_counts[rows] >= self.limit
        step = Step(obs, obs[:, 0] + self.offset, np.zeros(len(rows), bool), truncated, {})
        if self.fault == "ReusesArrays":
            self.buffer[: len(rows)] = obs
            step.obs = self.buffer[: len(rows)]
        invalid_fields = {
            "OutsideSpace": ("obs", obs + 1),
            "AllRows": ("obs", self.buffer.copy()),
            "NanReward": ("reward", step.reward * np.nan),
            "ScalarReward": ("reward", 1.0),
            "IntegerFlags": ("terminated", np.zeros(len(rows), int)),
            "ScalarInfo": ("info", {"level": 1}),
        }
        if self.fault in invalid_fields:
            setattr(step, *invalid_fields[self.fault])
        return (step.obs, step.reward) if self.fault == "ReturnsTuple" else step


class FixedSeedBatch(RandomBatch):
    def reset(self, rows, seeds, options):
        return super().reset(rows, [0] * len(rows) if seeds else None, options)


class Broken(Simulator):
    faults: ClassVar = {
        "ReturnsTuple": "advance a Step, not a tuple",
        "OutsideSpace": "outside its space",
        "AllRows": "one entry for each of the 1 rows",
        "NanReward": "must be finite",
        "ScalarReward": "reward must be an array of 2 numbers",
        "IntegerFlags": "terminated must be an array of 2 booleans",
        "ScalarInfo": "info needs one entry per row",
        "ReusesArrays": "returned earlier have changed",
        "AnySetting": "unknown key",
        "ResetSeedIgnored": "two resets with one seed",
        "BuiltSeedIgnored": "seed it was built with",
        "FixedSeed": "another seed gives the same",
        "SharedRng": "must not depend on the steps and resets of other envs",
        "ResetsAllRows": "must not depend on the steps and resets of other envs",
        "DependsOnSharding": "the same in workers",
        "KeepsTimeLimit": "drop its own time limit",
        "SensorOutside": "sensor 'probe' lies outside",
        "SensorChangesState": "must not change rewards",
    }

    @classmethod
    def scenarios(cls):
        return ["Valid", *cls.faults]

    def resolve_settings(self, settings):
        return settings if self.scenario == "AnySetting" else super().resolve_settings(settings)

    def make_batch(self, ranks, seeds, threads):
        limit = np.inf if self.options.max_episode_steps and self.scenario != "KeepsTimeLimit" else 4
        if self.scenario == "FixedSeed":
            return FixedSeedBatch(self.scenario, [0] * len(seeds), limit)
        return RandomBatch(self.scenario, seeds, limit)


@pytest.fixture
def register_broken_simulator(monkeypatch):
    monkeypatch.setattr(registry, "_simulators", dict(registry._simulators))
    envfactory.register("Broken", Broken)


@pytest.mark.parametrize(("fault", "message"), Broken.faults.items())
def test_violation_is_reported(register_broken_simulator, fault, message):
    with pytest.raises(AssertionError, match=f"Broken_{fault}: .*{message}"):
        check_simulator(f"Broken_{fault}", steps=15)


def test_every_broken_rule_is_reported(register_broken_simulator):
    class ManyFaults(Broken):
        def resolve_settings(self, settings):
            return settings

        def make_batch(self, ranks, seeds, threads):
            return RandomBatch("OutsideSpace", seeds, 4)

    envfactory.register("ManyFaults", ManyFaults)
    with pytest.raises(AssertionError) as exception_info:
        check_simulator("ManyFaults_Valid", steps=15)
    lines = str(exception_info.value).splitlines()
    assert len(lines) == 3
    for line, rule in zip(lines, ["outside its space", "unknown key", "drop its own time limit"], strict=True):
        assert rule in line


def test_simulator_without_fault_passes(register_broken_simulator):
    check_simulator("Broken_Valid", steps=15)


def test_env_that_fails_in_workers_raises_env_error():
    main_process_id = os.getpid()

    def make_env():
        assert os.getpid() == main_process_id, "not in the main process"
        return Sampler(spaces.Discrete(2))

    with pytest.raises(envfactory.EnvError, match="not in the main process"):
        check_simulator(make_env, steps=3)


def test_env_exception_propagates_unwrapped():
    with pytest.raises(KeyError, match="level"):
        check_simulator(lambda: {}["level"])


def test_reserved_options_are_rejected():
    with pytest.raises(TypeError, match="sets backend itself"):
        check_simulator("Gym_CartPole-v1", backend="ray")
