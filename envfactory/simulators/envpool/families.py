"""The properties in which envpool's task families differ, with one `Family` for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from envfactory.simulators.envpool import limits
from envfactory.simulators.envpool.limits import Settings, TimeLimit
from envfactory.simulators.envpool.private import get_registration

StepDurationFn = Callable[[str, Settings], float]


def _make_fixed_timing(default_ms: float, **ms_by_class: float) -> StepDurationFn:
    """Return a function that gives a step's duration in seconds, from its milliseconds by env class."""
    return lambda env_class, settings: ms_by_class.get(env_class, default_ms) / 1000


def _make_per_frame_timing(default_ms: float, **ms_by_class: float) -> StepDurationFn:
    """Return a function that gives a step's duration in seconds, from the milliseconds of one of its frames."""
    return lambda env_class, settings: settings["frame_skip"] * ms_by_class.get(env_class, default_ms) / 1000


def _derive_procgen_seed(seed: int) -> int:
    """Return the env seed that a single-env Procgen pool derives: the first output of a Mersenne Twister."""
    return int(np.random.RandomState(seed % 2**32).randint(2**32, dtype=np.uint32))


_BOARD_GAME_TIMING = _make_fixed_timing(100)


@dataclass(frozen=True)
class Family:
    """The properties of a task that envpool does not expose."""

    get_step_seconds: StepDurationFn = _BOARD_GAME_TIMING
    """Returns a step's simulated duration from the env's class and settings. It sets the frame rate of videos."""
    make_limit: Callable[[Settings, int | None], TimeLimit] = limits.make_native_limit
    """Returns the time limit from the task's settings and the user's limit."""
    termination_key: str | None = None
    """A key of the pool's state that is positive if an episode's last step terminates it, and is not only a timeout."""
    reward_key: str = "reward"
    """The key of the reward in the pool's state."""
    derive_env_seed: Callable[[int], int] = int
    """Converts envfactory's seed for an env to envpool's."""
    path_settings: Mapping[str, str | None] = field(default_factory=dict)
    """The settings that are paths, each with the directory under `base_path` of envpool's built-in files, if any."""
    fixed_settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings for which envfactory supports only one value."""
    logged_info: Mapping[str, str] = field(default_factory=dict)
    """The info entries that are logged by default, each with its aggregate."""
    renders_in_python: bool = False
    """Whether frames are rendered by envpool's Python layer."""
    is_mujoco: bool = False
    has_short_steps: bool = False
    """Whether steps are short enough that pinning the pool's threads to cores is faster."""
    envs_per_thread: int = 1
    """The minimum number of envs for which an additional thread saves time."""
    step_cost: float = 20e-6
    """For a multi-player task: the approximate CPU seconds for one step of one env."""
    has_hidden_cards: bool = False
    """Whether frames and infos show what the player to move must not know."""
    needs_worker: bool = False
    memory_per_env: int = 1000


_GYM_TIMING = _make_per_frame_timing(
    10, GymHopper=2, GymWalker2d=2, GymHumanoid=3, GymHumanoidStandup=3, GymInvertedPendulum=20
)
_DM_TIMING = _make_fixed_timing(
    20, DmcAcrobot=10, DmcCartpole=10, DmcCheetah=10, DmcDog=15, DmcFish=40, DmcHumanoid=25, DmcLqr=30,
    DmcManipulator=10, DmcStacker=10, DmcSwimmer=30, DmcWalker=25,
)  # fmt: skip
_ROBOTICS_TIMING = _make_per_frame_timing(2, GymnasiumRoboticsPointMaze=10)
GYM_MODEL_DIRECTORY = "mujoco/assets_gym"
_MUJOCO = Family(_make_fixed_timing(20), limits.make_external_limit, is_mujoco=True, memory_per_env=500_000)
_LIGHTWEIGHT = Family(make_limit=limits.make_external_limit, has_short_steps=True, envs_per_thread=128)
_SMALL_GAME = replace(_LIGHTWEIGHT, step_cost=2e-6)
_JUMANJI = Family(make_limit=limits.make_capped_limit, renders_in_python=True)

FAMILIES = {
    "atari": Family(
        _make_per_frame_timing(1000 / 60),
        limits.make_atari_limit,
        fixed_settings={"zero_discount_on_life_loss": False},  # Gymnasium has no discount.
        has_short_steps=True,
    ),
    "box2d": Family(_make_fixed_timing(20), limits.make_external_limit, has_short_steps=True),
    "classic_control": replace(_LIGHTWEIGHT, get_step_seconds=_make_fixed_timing(20, Pendulum=50, Acrobot=200)),
    "craftax": Family(fixed_settings={"auto_reset": False}),  # It would overwrite the final observation.
    "gfootball": Family(termination_key="info:steps_left"),
    "highway": Family(
        lambda env_class, settings: 1 / settings["policy_frequency"],
        limits.make_duration_limit,
        has_short_steps=True,
        step_cost=1e-3,
    ),
    "jumanji": _JUMANJI,
    "marlgrid": Family(step_cost=100e-6),
    "minigrid": Family(termination_key="reward", has_short_steps=True),
    "mujoco.dmc": replace(_MUJOCO, get_step_seconds=_DM_TIMING, has_short_steps=True),
    "mujoco.gym": replace(
        _MUJOCO, get_step_seconds=_GYM_TIMING, path_settings={"xml_file": GYM_MODEL_DIRECTORY}, has_short_steps=True
    ),
    "mujoco.locomotion": replace(_MUJOCO, make_limit=limits.make_locomotion_limit, reward_key="reward64"),
    "mujoco.metaworld": replace(
        _MUJOCO,
        get_step_seconds=_make_fixed_timing(12.5),
        logged_info={"success": "max"},  # The benchmark counts a success at any step, and the entry can return to 0.
    ),
    "mujoco.mjlab": replace(_MUJOCO, make_limit=limits.make_capped_limit, path_settings={"motion_file": None}),
    "mujoco.myosuite": _MUJOCO,
    "mujoco.playground": replace(_MUJOCO, get_step_seconds=lambda env_class, settings: settings["ctrl_dt"]),
    "mujoco.robotics": replace(
        _MUJOCO, get_step_seconds=_ROBOTICS_TIMING, path_settings={"xml_file": "mujoco/robotics/assets"}
    ),
    "pgx": Family(make_limit=limits.make_external_limit),
    "procgen": Family(
        _make_fixed_timing(1000 / 15),
        limits.make_capped_limit,
        termination_key="info:prev_level_complete",
        derive_env_seed=_derive_procgen_seed,
    ),
    "toy_text": _LIGHTWEIGHT,
    "vizdoom": Family(
        _make_per_frame_timing(1000 / 35),
        limits.make_external_limit,
        path_settings={"cfg_path": None, "wad_path": None, "lmp_save_dir": None, "iwad_path": "", "vzd_path": ""},
        fixed_settings={"episodic_life": False},
        needs_worker=True,  # envpool aborts the process when an engine dies.
        memory_per_env=20_000_000,
    ),
}
ENV_CLASS_OVERRIDES = {
    **dict.fromkeys(
        ("BinPack", "CVRP", "FlatPack", "Game2048", "GraphColoring", "Knapsack", "Minesweeper", "Sudoku", "TSP"),
        replace(_JUMANJI, make_limit=limits.make_optional_limit),
    ),
    **dict.fromkeys(("Maze", "RubiksCube", "RubiksCubePartlyScrambled"), replace(_JUMANJI, termination_key="reward")),
    **dict.fromkeys(("ConnectFour", "TicTacToe"), _SMALL_GAME),
    **dict.fromkeys(("KuhnPoker", "LeducHoldem"), replace(_SMALL_GAME, has_hidden_cards=True)),
    "SparrowMahjong": replace(FAMILIES["pgx"], has_hidden_cards=True),
    "Sokoban": replace(_JUMANJI, make_limit=limits.make_external_limit),
    "PlaygroundAloha": replace(FAMILIES["mujoco.playground"], make_limit=limits.make_native_limit),
}
"""The env classes that differ from their family."""


def get_family(task: str) -> Family:
    family_name, env_class = get_registration(task)
    return ENV_CLASS_OVERRIDES.get(env_class) or FAMILIES.get(family_name, Family())
