"""The benchmark's workloads, and the peers that each workload is compared with."""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from envfactory.bench import custom_task, envs, interfaces, multi_agent, multi_player, steppers, vector_envs

UPPER_BOUND = "ceiling"
"""The peer that steps single envs in one independent process per core."""
LOCKSTEP_BOUND = "in step"
"""The rate of `UPPER_BOUND` if its processes synchronized after every step at no cost."""
MAX_ASYNC_MUJOCO_ENVS = 256
"""`AsyncVectorEnv` starts one process per env, so more MuJoCo envs than this can exhaust the memory."""


class Workload(NamedTuple):
    """A task and a number of envs, with the steppers to measure on them."""

    title: str
    num_envs: int
    steppers: dict[str, Any]
    """Steppers by name, each called with the number of envs. The first is compared with each of the others."""
    suite: str = ""
    """The report has a geometric mean for each suite."""


def _bind_envfactory(env_id: Any, **options: Any) -> dict[str, Any]:
    return {"envfactory": partial(steppers.open_envfactory, env_id=env_id, **options)}


def _bind_python_peers(env_fn: Callable[[], gymnasium.Env]) -> dict[str, Any]:
    peers = {
        "Sync": steppers.open_gymnasium_sync,
        "Async": steppers.open_gymnasium_async,
        "SB3 Subproc": steppers.open_sb3_subproc,
        "PufferLib": steppers.open_pufferlib,
        UPPER_BOUND: steppers.open_plain_loop,
    }
    return {name: partial(stepper, env_fn=env_fn) for name, stepper in peers.items()}


def _bind_envpool(task: str, **config: Any) -> dict[str, Any]:
    return {"envpool": partial(steppers.open_envpool, task=task, **config)}


def _make_gym_workload(gymnasium_id: str, num_envs: int) -> Workload:
    env_id = f"Gym_{gymnasium_id}"
    peers = _bind_python_peers(partial(gymnasium.make, gymnasium_id)) | _bind_envpool(gymnasium_id)
    return Workload(env_id, num_envs, _bind_envfactory(env_id) | peers)


def _make_pixel_workload(fast: bool) -> Workload:
    title = "dm_cheetah.run, 84x84, repeat 4"
    if fast:
        title += ", fast"
    sensors = {"rgb": {"size": (84, 84), "fast": fast}}
    subject = _bind_envfactory("dm_cheetah.run", sensors=sensors, addl_repeat_count=3, frame_stack=3)
    peers = {"Async": partial(steppers.open_gymnasium_async, env_fn=envs.make_dm_cheetah_pixels, context="spawn")}
    return Workload(title, 4, subject | peers)


def _make_warp_pixel_workload() -> Workload:
    specs: dict[str, Any] = {"envfactory": {"renderer": "warp"}, "OpenGL": {}, "OpenGL, fast": {"fast": True}}
    steppers_by_name = {
        name: partial(steppers.open_envfactory, env_id="dm_cheetah.run", sensors={"rgb": {"size": 84, **spec}})
        for name, spec in specs.items()
    }
    return Workload("dm_cheetah.run, 84x84, Warp renderer", 16, steppers_by_name)


def _make_doom_workload(task: str) -> Workload:
    options: dict[str, Any] = {
        "sensors": ["rgb"],
        "addl_repeat_count": 3,
        "env_specific_kwargs": {"resolution": (240, 320)},
    }
    peers = {"stock": partial(steppers.open_envfactory, env_id="Doom_HealthGathering", **options)}
    return Workload(f"Doom_{task}, 320x240, repeat 4", 4, _bind_envfactory(f"Doom_{task}", **options) | peers)


def _make_first_ready_workload(title: str, seconds: float, slow_factor: float, accelerator_seconds: float) -> Workload:
    options: dict[str, Any] = {
        "env_id": partial(envs.LatencyEnv, seconds, slow_factor),
        "accelerator_seconds": accelerator_seconds,
        "num_workers": 8,
    }
    steppers_by_name: dict[str, Any] = {
        "envfactory": partial(steppers.open_first_ready, batch_size=2, **options),
        "lockstep": partial(steppers.open_envfactory, **options),
    }
    return Workload(f"first-ready, {title}", 8, steppers_by_name)


def _make_ray_workload(env_id: str, num_envs: int) -> Workload:
    peers = {name: partial(steppers.open_envfactory, env_id=env_id, backend=name) for name in ("process", "inline")}
    return Workload(f"{env_id} on Ray", num_envs, _bind_envfactory(env_id, backend="ray") | peers)


def _make_transform_workload() -> Workload:
    options: dict[str, Any] = {"env_id": "Gym_HalfCheetah-v5", "preprocessing_fn": envs.prepare_slow_transform}
    peers = {"inline": partial(steppers.open_envfactory, backend="inline", **options)}
    return Workload("Gym_HalfCheetah-v5, a transform per env", 256, _bind_envfactory(**options) | peers)


def _make_custom_env_workload(microseconds: int, backend: str = "auto") -> Workload:
    title = f"custom env, {microseconds} µs"
    if backend != "auto":
        title += f", {backend}"
    env_fn = partial(envs.CpuBoundEnv, microseconds / 1e6)
    peers = {name: _bind_python_peers(env_fn)[name] for name in ("Sync", "Async", UPPER_BOUND)}
    return Workload(title, 16, _bind_envfactory(env_fn, backend=backend) | peers)


def _make_adapter_workload(adapter_name: str, stepper: Any, **kwargs_by_peer: Any) -> Workload:
    env_fn = partial(gymnasium.make, "CartPole-v1")
    subject = {"envfactory": partial(stepper, source="Gym_CartPole-v1")}
    peers = {name: partial(stepper, source=env_fn, **kwargs) for name, kwargs in kwargs_by_peer.items()}
    return Workload(f"{adapter_name}, CartPole", 16, subject | peers)


def _make_envpool_workload(task: str, num_envs: int, suite: str = "", next_step: bool = False) -> Workload:
    env_id = f"Envpool_{task}"
    title = f"{env_id}, next-step" if next_step else env_id
    options = {"autoreset_mode": "next_step"} if next_step else {}
    return Workload(title, num_envs, _bind_envfactory(env_id, **options) | _bind_envpool(task), suite)


def _make_multi_task_workload(title: str, num_envs: int, env_ids: list[Any], **options: Any) -> Workload:
    peers = {"in turn": partial(interfaces.open_sequential_tasks, env_id=env_ids, **options)}
    return Workload(f"{len(env_ids)} {title} in one env", num_envs, _bind_envfactory(env_ids, **options) | peers)


def _make_set_state_workload(env_id: str) -> Workload:
    peers = {"step": partial(steppers.open_envfactory, env_id=env_id)}
    subject = {"envfactory": partial(interfaces.open_set_state, env_id=env_id)}
    return Workload(f"set_state on {env_id}", 256, subject | peers)


def _make_async_pong_workload() -> Workload:
    options: dict[str, Any] = {"batch_size": 8, "accelerator_seconds": 0.002}
    steppers_by_name: dict[str, Any] = {
        "envfactory": partial(steppers.open_first_ready, env_id="Atari_Pong", **options),
        "envpool": partial(
            interfaces.open_async_envpool, task="Pong-v5", episodic_life=True, reward_clip=True, **options
        ),
    }
    return Workload("Atari_Pong, batches of 8 and a 2 ms policy", 16, steppers_by_name)


FAMILIES = {
    "box2d": ("BipedalWalker-v3", 64),
    "craftax": ("Craftax-Classic-Symbolic-v1", 64),
    "football": ("gfootball/academy_empty_goal-v1", 4),
    "highway": ("highway-fast-v0", 16),
    "jumanji": ("Snake-v1", 64),
    "locomotion": ("DmcCmuHumanoidRunWalls-v1", 2),
    "marlgrid": ("Goalcycle-demo-solo-v0", 64),
    "metaworld": ("MetaWorld/Reach-v3", 16),
    "minigrid": ("MiniGrid-DoorKey-8x8-v0", 64),
    "mjlab": ("Mjlab-Cartpole-Balance-v0", 64),
    "myosuite": ("myoFingerReachFixed-v0", 16),
    "playground": ("Go1JoystickFlatTerrain-v1", 16),
    "procgen": ("CoinrunEasy-v0", 64),
    "robotics": ("FetchReach-v1", 16),
    "toy-text": ("Taxi-v3", 256),
}
"""A task and a number of envs for each envpool family that no other workload covers."""

DEFAULT_WORKLOADS = {
    "cartpole": _make_gym_workload("CartPole-v1", 16),
    "cartpole-256": _make_gym_workload("CartPole-v1", 256),
    "halfcheetah": _make_gym_workload("HalfCheetah-v5", 16),
    "dm": Workload(
        "dm_cheetah.run",
        16,
        _bind_envfactory("dm_cheetah.run") | _bind_python_peers(envs.make_dm_cheetah) | _bind_envpool("CheetahRun-v1"),
    ),
    "doom": Workload(
        "Doom_HealthGathering, repeat 4",
        8,
        _bind_envfactory("Doom_HealthGathering", addl_repeat_count=3) | _bind_python_peers(envs.make_doom),
    ),
    "atari": Workload(
        "Atari_Pong",
        16,
        _bind_envfactory("Atari_Pong")
        | _bind_python_peers(envs.make_pong)
        | _bind_envpool("Pong-v5", episodic_life=True, reward_clip=True)
        | {"ale-py": partial(steppers.open_ale_vector, game="pong")},
    ),
    "mujoco": Workload(
        "Mujoco_HalfCheetah-v5",
        16,
        _bind_envfactory("Mujoco_HalfCheetah-v5")
        | _bind_python_peers(partial(gymnasium.make, "HalfCheetah-v5"))
        | _bind_envpool("HalfCheetah-v5"),
    ),
    "envpool": Workload(
        "Envpool_CartPole-v1",
        256,
        _bind_envfactory("Envpool_CartPole-v1")
        | {"Sync": partial(steppers.open_gymnasium_sync, env_fn=partial(gymnasium.make, "CartPole-v1"))}
        | _bind_envpool("CartPole-v1"),
    ),
}
WORKLOADS = DEFAULT_WORKLOADS | {
    "pixels": _make_pixel_workload(fast=False),
    "pixels-fast": _make_pixel_workload(fast=True),
    "pixels-warp": _make_warp_pixel_workload(),
    "doom-pointgoal": _make_doom_workload("PointGoal"),
    "doom-clutter": _make_doom_workload("PointGoalWithClutter"),
    "doom-multigoal": _make_doom_workload("MultiGoalWithClutter"),
    "doom-nearest": _make_doom_workload("NearestGoalWithClutter"),
    "doom-exploration": _make_doom_workload("Exploration"),
    "indoor": Workload(
        "Indoor_PointNav, 128x128 RGB-D",
        4,
        _bind_envfactory("Indoor_PointNav")
        | {UPPER_BOUND: partial(steppers.open_plain_loop, env_fn=partial(envs.make_unwrapped_env, "Indoor_PointNav"))},
    ),
    "uneven": _make_first_ready_workload("uneven 1 ms steps", seconds=0.001, slow_factor=50, accelerator_seconds=0),
    "accelerator": _make_first_ready_workload(
        "5 ms steps and a 5 ms policy", seconds=0.005, slow_factor=1, accelerator_seconds=0.005
    ),
    "atari-async": _make_async_pong_workload(),
    "envpool-next-step": _make_envpool_workload("CartPole-v1", 256, next_step=True),
    **{name: _make_envpool_workload(task, num_envs, suite="families") for name, (task, num_envs) in FAMILIES.items()},
    "mixed-atari": _make_multi_task_workload(
        "Atari games",
        20,
        [f"Atari_{game}" for game in ("Pong", "Breakout", "Qbert", "Seaquest", "BeamRider")],
        env_specific_kwargs={"full_action_space": True},
    ),
    "mixed-pixels": _make_multi_task_workload(
        "dm_control tasks from pixels",
        6,
        ["dm_cheetah.run", "dm_walker.walk", "dm_walker.run"],
        sensors={"rgb": {"size": 84, "fast": True}},
    ),
    "mixed-batched": _make_multi_task_workload("batched tasks", 32, ["Gym_HalfCheetah-v5", "Gym_Walker2d-v5"]),
    "mixed-own": _make_multi_task_workload(
        "custom envs", 16, [partial(envs.CpuBoundEnv, seconds) for seconds in (30e-6, 1e-3)]
    ),
    "branching": _make_set_state_workload("dm_cartpole.swingup"),
    "transform": _make_transform_workload(),
    "own-inline": _make_custom_env_workload(3, backend="inline"),
    **{f"own-{microseconds}": _make_custom_env_workload(microseconds) for microseconds in (3, 30, 100, 1000)},
    "sb3": _make_adapter_workload("to_sb3", interfaces.open_sb3, Dummy={}),
    "tianshou": _make_adapter_workload(
        "to_tianshou", interfaces.open_tianshou, Dummy={}, Shmem={"class_name": "ShmemVectorEnv"}
    ),
    "torchrl": _make_adapter_workload("to_torchrl", interfaces.open_torchrl, GymWrapper={}),
    "ray": _make_ray_workload("Gym_CartPole-v1", 2),
    "ray-dog": _make_ray_workload("dm_dog.walk", 4),
    **{name: Workload(*fields) for name, fields in vector_envs.WORKLOAD_FIELDS.items()},
    **{name: Workload(*fields) for name, fields in multi_agent.WORKLOAD_FIELDS.items()},
    **{name: Workload(*fields) for name, fields in multi_player.WORKLOAD_FIELDS.items()},
}

SUITES = {
    "classic": [
        "Gym_CartPole-v1",
        "Gym_Pendulum-v1",
        "Gym_Acrobot-v1",
        "Gym_MountainCar-v0",
        "Gym_MountainCarContinuous-v0",
    ],
    "gym-mujoco": [
        "Gym_HalfCheetah-v5",
        "Gym_Hopper-v5",
        "Gym_Walker2d-v5",
        "Gym_Ant-v5",
        "Gym_Humanoid-v5",
        "Gym_Swimmer-v5",
        "Gym_HumanoidStandup-v5",
        "Gym_InvertedPendulum-v5",
        "Gym_InvertedDoublePendulum-v5",
        "Gym_Reacher-v5",
        "Gym_Pusher-v5",
    ],
    "dm-control": [
        "dm_acrobot.swingup",
        "dm_ball_in_cup.catch",
        "dm_cartpole.swingup",
        "dm_cheetah.run",
        "dm_finger.spin",
        "dm_hopper.hop",
        "dm_humanoid.run",
        "dm_pendulum.swingup",
        "dm_quadruped.walk",
        "dm_reacher.hard",
        "dm_walker.walk",
    ],
}
"""The batched tasks, with one task per dm_control domain. Each is compared with envpool at several `num_envs`."""


def _make_custom_task_workload(num_envs: int) -> Workload:
    peers: dict[str, Any] = {"stock": partial(steppers.open_envfactory, env_id="Gym_HalfCheetah-v5")}
    peers |= _bind_envpool("HalfCheetah-v5")
    python_peers = _bind_python_peers(envs.make_half_cheetah)
    peers["Sync"] = python_peers["Sync"]
    if num_envs <= MAX_ASYNC_MUJOCO_ENVS:
        peers["Async"] = python_peers["Async"]
    return Workload("HalfCheetah as a MujocoTask", num_envs, _bind_envfactory(custom_task.HalfCheetah) | peers)


def _make_modified_workload(title: str, env_id: str, options: dict[str, Any], num_envs: int) -> Workload:
    peers = {"stock": partial(steppers.open_envfactory, env_id=env_id)}
    return Workload(f"{env_id}, {title}", num_envs, _bind_envfactory(env_id, **options) | peers)


_make_randomized_workload = partial(_make_modified_workload, "randomize and a critic's fields")

CUSTOMIZED_WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "custom-task": _make_custom_task_workload,
    "custom-reward": partial(
        _make_modified_workload, "reward_fn and action_fn", "Gym_HalfCheetah-v5", custom_task.REWARD_OPTIONS
    ),
    "randomized": partial(_make_randomized_workload, "Gym_HalfCheetah-v5", custom_task.RANDOMIZATION_OPTIONS),
    # With random actions, Hopper is reset, and so randomized, about 45 times as often as HalfCheetah.
    "randomized-hopper": partial(_make_randomized_workload, "Gym_Hopper-v5", custom_task.RANDOMIZATION_OPTIONS),
}
"""Functions of `num_envs` that compare a user's task, or a modified task, with the stock task."""

WORKLOAD_NAMES = [*WORKLOADS, *CUSTOMIZED_WORKLOADS, "families", *SUITES, *itertools.chain(*SUITES.values())]


def _make_batched_workload(suite: str, env_id: str, num_envs: int) -> Workload:
    scenario = env_id.partition("_")[2]
    envpool_task = scenario
    if suite == "dm-control":  # For example, ball_in_cup.catch is BallInCupCatch-v1.
        envpool_task = re.sub(r"[._]", "", scenario.title()) + "-v1"
    peers = _bind_envpool(envpool_task)
    if suite != "classic" and num_envs >= 256:
        peers["physics"] = partial(steppers.open_mujoco_batch, env_id=env_id)
    if scenario == "CartPole-v1":
        peers["Gymnasium vector"] = partial(steppers.open_gymnasium_vector, gymnasium_id=scenario)
    return Workload(env_id, num_envs, _bind_envfactory(env_id) | peers, suite)


def select_workloads(name: str, sizes: Sequence[int] | None = None) -> list[Workload]:
    """Return the workloads for an entry of `WORKLOAD_NAMES`, with each `num_envs` in `sizes` or with their defaults."""
    if name == "families":
        return [workload for family in FAMILIES for workload in select_workloads(family, sizes)]
    if name in CUSTOMIZED_WORKLOADS:
        return [CUSTOMIZED_WORKLOADS[name](num_envs) for num_envs in sizes or (64, 1024)]
    if name in WORKLOADS:
        workload = WORKLOADS[name]
        return [workload._replace(num_envs=num_envs) for num_envs in sizes or [workload.num_envs]]
    workloads = []
    for suite, env_ids in SUITES.items():
        default_sizes = (16, 64, 256, 4096) if suite == "classic" else (16, 64, 256)
        for env_id in env_ids:
            if name in (suite, env_id):
                workloads += [_make_batched_workload(suite, env_id, num_envs) for num_envs in sizes or default_sizes]
    return workloads
