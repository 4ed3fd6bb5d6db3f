"""The user code and the arguments behind the files in stored/checkpoint-1/.

The stored pickles and signatures refer to this module and to the names in it, so none of them may be renamed.
"""

import collections
import dataclasses
import enum
import functools
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

from envfactory import transforms

DIRECTORY = Path(__file__).parents[1] / "stored" / "checkpoint-1"
PYTHON_TAG = f"py{sys.version_info.major}{sys.version_info.minor}"
ROLLOUT_LENGTH = 12


class Level(enum.Enum):
    EASY = 1
    HARD = 3


@dataclasses.dataclass
class Goal:
    position: float
    level: Level


class RandomWalk(gymnasium.Env):
    def __init__(self, episode_length=7):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Discrete(3)
        self.episode_length = episode_length
        self.goal = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.position = self.np_random.normal(size=2)
        if options:
            self.position += options["goal"].position * options["goal"].level.value + sum(options["offsets"])
        return self.position.copy(), {}

    def step(self, action):
        self.step_count += 1
        self.position += self.np_random.normal(size=2) + action
        reward = self.compute_reward(int(action))
        return self.position.copy(), reward, self.step_count == self.episode_length, False, {}

    def compute_reward(self, action):
        return float(action + getattr(self.goal, "position", self.goal))


def make_counter():
    """Return two functions that share a closure cell."""
    total = 0

    def add(amount):
        nonlocal total
        total += amount

    def get_total():
        return total

    return add, get_total


class PlainEnv(RandomWalk):
    """Has an attribute of each type that a state holds without a pickle."""

    def __init__(self):
        super().__init__()
        self.history = collections.deque(maxlen=3)
        self.counts = collections.OrderedDict()
        self.totals = [0.0]
        self.aliases = {"totals": self.totals, "pair": (1, np.float32(2))}
        self.legacy_generator = np.random.RandomState(1)
        self.goal_space = spaces.Dict({"x": spaces.Box(0, 1, (), np.float64)}, seed=2)
        self.add, self.get_total = make_counter()
        self.lock = threading.Lock()

    def compute_reward(self, action):
        self.history.append(action)
        self.counts[action] = self.counts.get(action, 0) + 1
        self.totals[0] += action
        self.add(action)
        noise = self.legacy_generator.rand() + self.goal_space.sample()["x"]
        return float(sum(self.history) + self.counts[action] + self.aliases["totals"][0] + self.get_total() + noise)


class Accumulator(EzPickle):
    """Its own pickle would lose `total`."""

    def __init__(self):
        EzPickle.__init__(self)
        self.total = 0
        self.locks = {"plain": threading.Lock(), "reentrant": threading.RLock()}


class PickledEnv(PlainEnv):
    """Has attributes that need a pickle, but no bytecode in it."""

    def __init__(self):
        super().__init__()

        class LocalCounter:
            count = 0

        self.counter = LocalCounter()
        self.accumulator = Accumulator()
        self.grid = np.zeros((2, 3))
        self.column = self.grid[:, 1]
        self.visited = set()

    def compute_reward(self, action):
        self.counter.count += 1
        with self.accumulator.locks["plain"], self.accumulator.locks["reentrant"]:
            self.accumulator.total += action
        self.column += action
        self.visited.add(self.counter.count)
        bonus = self.counter.count + self.accumulator.total + self.grid.sum() + len(self.visited)
        return super().compute_reward(action) + bonus


class ClosureEnv(RandomWalk):
    """Creates its closures after construction, so the pickle holds their bytecode."""

    def reset(self, *, seed=None, options=None):
        self.functions = make_counter()
        return super().reset(seed=seed, options=options)

    def compute_reward(self, action):
        add, get_total = self.functions
        add(action + 1)
        return float(get_total())


class SelfSavingEnv(RandomWalk):
    def get_saved_state(self):
        return {"position": self.position.copy(), "step_count": self.step_count}

    def set_saved_state(self, state):
        self.position = state["position"].copy()
        self.step_count = state["step_count"]


class HeightBonus(gymnasium.Wrapper):
    """Holds a view of MuJoCo's memory."""

    def __init__(self, env):
        super().__init__(env)
        self.height = env.unwrapped.data.qpos[1:2]

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward + self.height.item(), terminated, truncated, info


class RunningSum:
    def __init__(self):
        self.total = 0

    def __call__(self, obs):
        self.total = self.total + obs.astype(np.float64)
        return self.total


def sum_with_object(space):
    return RunningSum(), spaces.Box(-np.inf, np.inf, space.shape, np.float64)


def sum_with_closure(space):
    add, get_total = make_counter()

    def transform(obs):
        add(obs.astype(np.float64))
        return get_total().copy()

    return transform, spaces.Box(-np.inf, np.inf, space.shape, np.float64)


class ImageEnv(RandomWalk):
    def __init__(self):
        super().__init__()
        image_space = spaces.Box(0, 255, (12, 12, 3), np.uint8)
        self.observation_space = spaces.Dict({"image": image_space, "position": self.observation_space})

    def reset(self, *, seed=None, options=None):
        position, info = super().reset(seed=seed, options=options)
        return self.observe(position), info

    def step(self, action):
        position, *others = super().step(action)
        return self.observe(position), *others

    def observe(self, position):
        return {"image": self.np_random.integers(256, size=(12, 12, 3), dtype=np.uint8), "position": position}


def keep_env(env, rank):
    return env


def normalize_env(env, rank):
    env = gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(env))
    return gymnasium.wrappers.FrameStackObservation(env, 2)


def add_height_bonus(env, rank):
    return HeightBonus(env)


def observe_render(env, rank):
    return gymnasium.wrappers.AddRenderObservation(env)


def get_gravity_for_rank(rank):
    return {"g": 9.0 + rank}


def set_goals(envs):
    envs.set_attr("goal", Goal(2.0, Level.HARD), [1])
    envs.set_reset_options({"goal": Goal(1.0, Level.HARD), "offsets": range(3)})


def set_model_fields(envs):
    envs.set_attr("model.opt.gravity", [np.array([0.0, 0.0, -5.0])], [0])
    envs.set_attr("model.body_mass", [envs.get_attr("model.body_mass")[1] * 1.5], [1])


def unbatch_row(envs):
    envs.set_attr("note", "unbatched", [1])


def set_pole_length(envs):
    envs.set_attr("length", 0.7, [0])
    unbatch_row(envs)


@dataclasses.dataclass
class Case:
    """A run that was saved after `reset`, `modify` and `step_count` random steps."""

    env_id: object
    options: dict = dataclasses.field(default_factory=dict)
    modules: tuple = ()
    modify: Callable | None = None
    step_count: int = 10
    has_bytecode: bool = False
    """Bytecode loads only in the Python version that wrote it, so each version has its own file."""
    is_rendered: bool = False
    """Pixels may differ slightly between OpenGL drivers."""

    @property
    def arguments(self):
        return {"env_id": self.env_id, "seed": 0, "num_envs": 2, "backend": "inline"} | self.options


IMAGE_TRANSFORMS = {
    "original": transforms.identity,
    "smooth": transforms.compose(transforms.resize(6), transforms.grayscale, transforms.channels_first),
    "nearest": transforms.compose(transforms.resize(6, smooth=False), transforms.rescale, transforms.flatten),
    "pooled": transforms.compose(transforms.center_crop(8), transforms.max_pool(2), sum_with_object),
    "blind": transforms.blind,
}
SHORT = {"max_episode_steps": 15}
CAMERA = {"rgb": {"size": (16, 16)}}
MUJOCO = ("mujoco",)
DM_CONTROL = ("dm_control",)
ATARI = ("ale_py", "cv2")
INDOOR = ("mujoco", "trimesh")
INDOOR_OPTIONS = {"num_envs": 1, "env_specific_kwargs": {"scenes": 2, "val_scenes": 0}, **SHORT}

CASES = {
    "plain-env": Case(PlainEnv),
    "pickled-env": Case(PickledEnv),
    "closure-env": Case(ClosureEnv, has_bytecode=True),
    "self-saving-env": Case(SelfSavingEnv),
    "partial-env": Case(functools.partial(RandomWalk, episode_length=4), {"autoreset_mode": "disabled"}),
    "lambdas": Case(
        lambda: RandomWalk(5),
        {"wrappers": [lambda env, rank: gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)]},
    ),
    "assigned-objects": Case(RandomWalk, modify=set_goals),
    "wrappers": Case("Gym_CartPole-v1", {"wrappers": [normalize_env], "addl_repeat_count": 1, **SHORT}),
    "transform-object": Case(RandomWalk, {"preprocessing_fn": sum_with_object}),
    "transform-closure": Case(RandomWalk, {"preprocessing_fn": sum_with_closure}, has_bytecode=True),
    "transform-composed": Case(
        ImageEnv, {"preprocessing_fn": transforms.compose(transforms.flatten, sum_with_object)}, has_bytecode=True
    ),
    "transform-splitting": Case(
        ImageEnv, {"preprocessing_fn": transforms.splitting({"image": IMAGE_TRANSFORMS})}, ("cv2",), has_bytecode=True
    ),
    "transform-stateless": Case(
        ImageEnv, {"preprocessing_fn": transforms.independent({"image": transforms.max_pool(3)}), "frame_stack": 2}
    ),
    "several-tasks": Case(
        ["Gym_CartPole-v1", "CartPole-v1"],
        {
            "num_envs": 6,
            "num_val_processes": 2,
            "gae_gamma": 0.9,
            "record_rollouts": True,
            "frame_stack": 2,
            "add_timestep": True,
            "autoreset_mode": "next_step",
            "max_episode_steps": 9,
        },
        step_count=9,
    ),
    "cartpole-attributes": Case("Gym_CartPole-v1", {"num_envs": 8, **SHORT}, modify=set_pole_length),
    "acrobot": Case("Gym_Acrobot-v1", {"num_envs": 8, **SHORT}),
    "mountain-car": Case("Gym_MountainCar-v0", {"num_envs": 8, **SHORT}),
    "mountain-car-continuous": Case("Gym_MountainCarContinuous-v0", {"num_envs": 8, **SHORT}),
    "pendulum": Case("Gym_Pendulum-v1", {"num_envs": 8, **SHORT}),
    "pendulum-per-rank": Case("Gym_Pendulum-v1", {"env_specific_kwargs": get_gravity_for_rank, **SHORT}),
    "frozen-lake": Case("Gym_FrozenLake-v1"),
    "ant": Case("Gym_Ant-v5", SHORT, MUJOCO),
    "reacher": Case("Gym_Reacher-v5", SHORT, MUJOCO),
    "hopper-model-fields": Case("Gym_Hopper-v5", SHORT, MUJOCO, set_model_fields),
    "hopper-unbatched-row": Case("Gym_Hopper-v5", SHORT, MUJOCO, unbatch_row),
    "hopper-memory-view": Case("Gym_Hopper-v5", {"wrappers": [add_height_bonus], **SHORT}, MUJOCO),
    "hopper-camera": Case("Gym_Hopper-v5", {"sensors": CAMERA, **SHORT}, MUJOCO, is_rendered=True),
    "reacher-camera-wrappers": Case(
        "Gym_Reacher-v5", {"sensors": CAMERA, "wrappers": [keep_env], **SHORT}, MUJOCO, is_rendered=True
    ),
    "reacher-render-wrapper": Case(
        "Gym_Reacher-v5",
        {
            "wrappers": [observe_render],
            "render_mode": "rgb_array",
            "env_specific_kwargs": {"width": 16, "height": 16},
            **SHORT,
        },
        MUJOCO,
        is_rendered=True,
    ),
    "dm-reacher": Case("dm_reacher.easy", SHORT, DM_CONTROL),
    "dm-finger": Case("dm_finger.turn_easy", SHORT, DM_CONTROL),
    "dm-walker-model-fields": Case("dm_walker.walk", SHORT, DM_CONTROL, set_model_fields),
    "dm-cartpole-unbatched-row": Case("dm_cartpole.swingup", SHORT, DM_CONTROL, unbatch_row),
    "dm-cartpole-wrappers": Case("dm_cartpole.swingup", {"wrappers": [keep_env], **SHORT}, DM_CONTROL),
    "dm-point-mass": Case("dm_point_mass.hard", SHORT, DM_CONTROL),
    "atari-lives": Case(
        "Gym_ALE/Breakout-v5",
        {"num_envs": 1, "wrappers": [keep_env], "env_specific_kwargs": {"img_height": 16, "img_width": 16}},
        ATARI,
        step_count=45,
    ),
    "indoor-point-nav": Case("Indoor_PointNav", {"sensors": ["target"], **INDOOR_OPTIONS}, INDOOR),
    "indoor-find-object": Case("Indoor_FindObject", {"sensors": ["global_pos"], **INDOOR_OPTIONS}, INDOOR),
    "indoor-explore": Case(
        "Indoor_Explore", {"sensors": ["global_pos"], "wrappers": [keep_env], **INDOOR_OPTIONS}, INDOOR
    ),
    "dummy-gibson": Case("DummyGibson_HuskyNavigate", {"sensors": ["target"], **SHORT}),
    "envpool-cartpole": Case("Envpool_CartPole-v1", {"gae_gamma": 0.9, **SHORT}, ("envpool",)),
}
STATE_LIST_CASES = ["pickled-env", "wrappers", "several-tasks", "hopper-model-fields"]
"""The cases that also have a pickle of `get_state()`, taken at the same step as the checkpoint."""


def get_checkpoint_path(name):
    suffix = f".{PYTHON_TAG}" if CASES[name].has_bytecode else ""
    return DIRECTORY / f"{name}{suffix}.checkpoint"


def flatten_results(value, path="results"):
    """Return the arrays in nested results by their paths, without the wall-clock time of episodes."""
    if isinstance(value, dict):
        children = {key: child for key, child in value.items() if key != "t"}
    elif isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype == object):
        children = dict(enumerate(value))
    else:
        return {} if value is None else {path: np.asarray(value)}
    arrays = {}
    for key, child in children.items():
        arrays |= flatten_results(child, f"{path}/{key}")
    return arrays
