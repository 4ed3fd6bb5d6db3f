"""The state of a user-defined env is either exact, or rejected with an error."""

import collections
import enum
import os
import random
import socket
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from batched_support import assert_same_bytes
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from states_support import check_state_round_trip, collect_row_rollout, is_plain_state, open_batch
from support import run_script, skip_if_missing

from envfactory.core.errors import NoSavedStates
from envfactory.serialization.env_state import StateSaver

FIRST_ROW = np.array([0])
SECOND_ROW = np.array([1])


class WalkEnv(gymnasium.Env):
    def __init__(self):
        self.observation_space = gymnasium.spaces.Box(-1e9, 1e9, (1,))
        self.action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=1)
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.position += action + self.np_random.normal() + self.compute_drift()
        return self.position.astype(np.float32), 0.0, False, False, {}

    def compute_drift(self):
        return 0


class Counter(EzPickle):
    """Its `EzPickle` hooks lose `count`."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __call__(self):
        self.count += 1
        return self.count


class LossyReduceCounter(Counter):
    __slots__ = ("count",)

    def __reduce__(self):
        return LossyReduceCounter, ()


class Phase(enum.Enum):
    DAY = 0
    NIGHT = 1


def make_counting_closure():
    count = 0

    def compute_drift():
        nonlocal count
        count += 1
        return count

    return compute_drift


def make_env_with_drift(factory):
    env = WalkEnv()
    env.compute_drift = factory()
    return env


class EzPickleWalkEnv(WalkEnv, EzPickle):
    def __init__(self):
        WalkEnv.__init__(self)
        EzPickle.__init__(self)
        self.lock = threading.Lock()
        self.history = collections.deque([0], 2)

    def compute_drift(self):
        self.history.append(self.position[0])
        return self.history[0] / 2


class NestedEnv(WalkEnv):
    def __init__(self):
        super().__init__()
        self.one = EzPickleWalkEnv()
        self.many = [EzPickleWalkEnv()]
        for env in (self.one, *self.many):
            env.reset(seed=0)

    def compute_drift(self):
        return sum(env.step(1)[0][0] for env in (self.one, *self.many))


class AliasingEnv(WalkEnv):
    def __init__(self):
        super().__init__()
        self.memory = np.zeros((2, 2))
        self.column = self.memory[:, 1]
        self.alias = self.memory
        self.phase = Phase.DAY
        self.rng = random.Random(0)
        self.action_space.seed(0)

    def compute_drift(self):
        self.column += self.rng.random() + self.action_space.sample()
        self.phase = Phase.NIGHT if self.phase is Phase.DAY else Phase.DAY
        return self.alias.sum() + self.phase.value


class GrowingSpaceEnv(WalkEnv):
    def __init__(self):
        super().__init__()
        self.goals = gymnasium.spaces.Box(0, 1, (1,), seed=0)
        self.levels = gymnasium.spaces.Discrete(1, seed=0)

    def compute_drift(self):
        self.goals.high += 1
        self.levels.n += 5
        return self.goals.sample()[0] + self.levels.sample()


class MetadataStateEnv(WalkEnv):
    def __init__(self):
        super().__init__()
        self.metadata = {"render_modes": [], "steps": 0}

    def compute_drift(self):
        self.metadata["steps"] += 1
        return self.metadata["steps"]


class SharedClosureEnv(WalkEnv):
    """Each reset makes two functions that share a variable, and one that calls itself."""

    def reset(self, *, seed=None, options=None):
        count = 0

        def increment_count(times=2):
            nonlocal count
            count += 1
            return times and increment_count(times - 1)

        self.increment_count = increment_count
        self.read = lambda: count
        return super().reset(seed=seed)

    def compute_drift(self):
        return self.increment_count() + self.read()


def make_env_with_local_class():
    class Local(Counter):
        pass

    env = WalkEnv()
    env.counter = Local()
    env.compute_drift = lambda: env.counter() * (type(env.counter).__name__ == "Local")
    return env


ENVS = {
    "plain": (WalkEnv, True),
    "EzPickle": (EzPickleWalkEnv, True),
    "EzPickle under wrappers": (lambda: gymnasium.wrappers.TimeLimit(gymnasium.Wrapper(EzPickleWalkEnv()), 13), True),
    "closure": (lambda: make_env_with_drift(make_counting_closure), True),
    "EzPickle held": (NestedEnv, False),
    "EzPickle helper": (lambda: make_env_with_drift(Counter), False),
    "reduce and slots": (lambda: make_env_with_drift(LossyReduceCounter), False),
    "views, enums and spaces": (AliasingEnv, False),
    "local class": (make_env_with_local_class, False),
    "bounds of a space": (GrowingSpaceEnv, True),
    "metadata": (MetadataStateEnv, True),
    "closures that share a variable": (SharedClosureEnv, False),
}


@pytest.mark.parametrize("name", ENVS)
def test_user_env_resumes_exactly(name):
    factory, plain = ENVS[name]
    with open_batch(factory, 1, seed=5) as source, open_batch(factory, 3, reset=False) as target:
        collect_row_rollout(source, 0, 5)
        assert is_plain_state(check_state_round_trip(source, target, (0, 2))) == plain
        assert is_plain_state(check_state_round_trip(target, source, row=2)) == plain


LEAVES = st.none() | st.integers() | st.floats() | st.text() | st.binary() | arrays(np.float32, (2,))
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=8,
)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_plain_attributes_round_trip_and_keep_their_aliases(value):
    source = WalkEnv()
    target = WalkEnv()
    source_saver = StateSaver(source)
    target_saver = StateSaver(target)
    source.one = value
    source.other = [value]
    target.extra = 1
    state = source_saver.get_state()
    assert is_plain_state(state)
    target_saver.prepare_restore(state)()
    assert repr((target.one, target.other)) == repr((value, [value]))
    assert not hasattr(target, "extra")
    if isinstance(value, list | dict | np.ndarray):
        assert target.other[0] is target.one is not value


def test_a_space_that_has_not_been_sampled_yet_gives_the_same_samples_in_each_copy():
    class SamplingEnv(WalkEnv):
        def compute_drift(self):
            return self.action_space.sample()

    with open_batch(SamplingEnv, 2) as batch:
        check_state_round_trip(batch, batch, (0, 1))


def test_objects_that_the_user_shares_with_an_env_are_never_written_to():
    counter = Counter()
    with open_batch(lambda: make_env_with_drift(lambda: counter), 1) as batch:
        state = batch.get_state(0)
        collect_row_rollout(batch, 0, 3)
        batch.set_state(FIRST_ROW, state)
    assert counter.count == 3


class NativeBase(list):
    def __reduce__(self):
        return NativeBase, ()


class SocketEnv(WalkEnv, EzPickle):
    """Like an env on Box2D, whose world cannot be pickled."""

    def __init__(self):
        super().__init__()
        self.world = socket.socket()

    def close(self):
        self.world.close()


class Client:
    """Like PyBullet's client, which is an ID for state outside Python."""

    def __del__(self):
        pass


class UnpicklableEnv(WalkEnv):
    def __getstate__(self):
        raise TypeError("the robot is hardware")


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: gymnasium.Wrapper(SocketEnv()), r"SocketEnv\.world"),
        (lambda: make_env_with_drift(lambda: (x for x in ())), r"WalkEnv\.compute_drift"),
        (lambda: make_env_with_drift(NativeBase), "NativeBase has custom pickle hooks"),
        (lambda: make_env_with_drift(Client), "Client has a __del__"),
        (UnpicklableEnv, "the robot is hardware"),
    ],
)
def test_error_names_the_attribute_that_cannot_be_saved(factory, message):
    with open_batch(factory, 1) as batch, pytest.raises(NoSavedStates, match=message):
        batch.get_state(0)


class UnsavedAttributeEnv(SocketEnv):
    unsaved_attributes = ("world",)


class StateHookEnv(SocketEnv):
    def get_saved_state(self):
        return self.position

    def set_saved_state(self, state):
        self.position = state


@pytest.mark.parametrize("factory", [UnsavedAttributeEnv, StateHookEnv])
def test_env_can_customize_how_it_is_saved(factory):
    with open_batch(factory, 2) as batch:
        assert is_plain_state(check_state_round_trip(batch, batch, (0, 1)))


def test_a_state_of_another_env_changes_nothing():
    with (
        open_batch(WalkEnv, 2) as batch,
        open_batch(WalkEnv, 2) as reference_batch,
        open_batch(EzPickleWalkEnv, 1) as other,
    ):
        state = batch.get_state(0)
        for invalid_state in (other.get_state(0), state | {"attributes": []}, state | {"pickle": b"junk"}, 3):
            with pytest.raises(ValueError, match="not a state of the same task"):
                batch.set_state(SECOND_ROW, invalid_state)
        assert_same_bytes(collect_row_rollout(batch, 1, 3), collect_row_rollout(reference_batch, 1, 3))


def test_there_is_no_state_before_the_first_reset():
    with open_batch(WalkEnv, 1, reset=False) as batch, pytest.raises(ResetNeeded):
        batch.get_state(0)


def create_hopper_subclass(reloads):
    from gymnasium.envs.mujoco.hopper_v5 import HopperEnv

    class FatigueHopperEnv(HopperEnv):
        def __init__(self):
            super().__init__()
            self.fatigue = 0.0
            self.height_view = self.data.qpos[1:2]

        def reset_model(self):
            if reloads:
                self.model, self.data = self._initialize_simulation()
                self.height_view = self.data.qpos[1:2].copy() if reloads == "model" else self.data.qpos[1:2]
            self.model.body_mass[1] = self.np_random.uniform(3, 4)
            return super().reset_model()

        def step(self, action):
            self.fatigue += 0.01 * (self.height_view[0] + self.data.contact.pos.sum())
            return super().step(action / (1 + self.fatigue))

    return FatigueHopperEnv


@skip_if_missing("mujoco")
@pytest.mark.parametrize("reloads", [False, "model"])
def test_a_subclass_of_a_mujoco_env_keeps_its_attributes_views_and_contacts(reloads):
    with open_batch(create_hopper_subclass(reloads), 2) as batch:
        while not batch.call(0, "data.ncon", None):
            batch.advance(FIRST_ROW, np.zeros((1, 3), np.float32))
        check_state_round_trip(batch, batch, (1, 0))


@skip_if_missing("mujoco")
def test_view_of_a_replaced_mujoco_model_is_rejected():
    with open_batch(create_hopper_subclass("model and view"), 1) as batch, pytest.raises(NoSavedStates, match="views"):
        batch.get_state(0)


def test_main_script_classes_keep_their_identity_in_a_new_process(tmp_path):
    script = """
        import pathlib, pickle
        from states_support import open_batch, np
        from test_env_states import WalkEnv

        class Wind:
            pass

        class Windy(WalkEnv):
            def __init__(self):
                super().__init__()
                self.wind = Wind()

            def compute_drift(self):
                return 100 * isinstance(self.wind, Wind)

        path, rows = pathlib.Path("state"), np.arange(1)
        with open_batch(Windy, 1, seed=int(path.exists())) as batch:
            if path.exists():
                batch.set_state(rows, pickle.loads(path.read_bytes()))
            path.write_bytes(pickle.dumps(batch.get_state(0)))
            print(batch.advance(rows, rows).obs.item())
    """
    paths = {"PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parent, Path(__file__).parents[1] / "helpers"]))}
    first, second = (float(run_script(tmp_path, script, paths)) for _ in range(2))
    assert first == second > 90
