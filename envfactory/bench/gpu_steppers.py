"""Steppers for `engine="warp"`, bare MuJoCo Warp and the peers.

GPU work is asynchronous, so each step function takes several vector steps and then waits for the device.
"""

import copy
import itertools
from collections.abc import Callable
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envfactory.bench import gpu_peers
from envfactory.bench.steppers import ACTION_CYCLE_LENGTH, StepperContext
from envfactory.factory import vectorized
from envfactory.ipc.interpreter import Interpreter
from envfactory.tasks.warp.runtime import import_warp

EPISODE_LENGTH = 1000
"""The time limit of every task in the benchmark. None of them terminates earlier."""
_INITIAL_STATE_COUNT = 64
_PEER_OPTION_NAMES = (
    *("timestep", "integrator", "cone", "jacobian", "disableflags"),
    *("solver", "iterations", "tolerance", "ls_iterations", "ls_tolerance"),
)
"""`enableflags` is left out: dm_control enables only the energy, which MJX rejects and the dynamics do not use."""


class TaskPhysics(NamedTuple):
    """A task's `MjModel`, its number of `mj_step` calls per step, and samples of its initial state."""

    model: Any
    substep_count: int
    initial_qpos: np.ndarray
    initial_qvel: np.ndarray


def load_task_physics(env_id: Any, **options: Any) -> TaskPhysics:
    """Read the physics of `env_id` from its CPU envs."""
    with vectorized(env_id, 0, _INITIAL_STATE_COUNT, backend="inline", **options) as envs:
        envs.reset()
        model = copy.copy(envs.get_attr("model")[0])
        model = copy.copy(getattr(model, "ptr", model))  # dm_control wraps its model.
        qpos = np.array(envs.get_attr("data.qpos"))
        qvel = np.array(envs.get_attr("data.qvel"))
        envs.step(envs.action_space.sample())
        substep_count = round(envs.get_attr("data.time")[0] / model.opt.timestep)
    return TaskPhysics(model, substep_count, qpos, qvel)


def sample_actions(num_envs: int, action_size: int) -> np.ndarray:
    """Return a cycle of action batches, which is the same for every stepper. All tasks take actions in [-1, 1]."""
    shape = (ACTION_CYCLE_LENGTH, num_envs, action_size)
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def _get_steps_per_call(device: str) -> int:
    return 2 if device == "cpu" else 50


def _make_synchronized_fn(step: Callable[[], object], num_envs: int, device: str) -> Callable[[], int]:
    """Return a function that calls `step` repeatedly and waits for `device`.

    On a GPU, one episode runs first, so that the reset is compiled and the buffers have grown before any timing.
    """
    wp, _ = import_warp()
    step_count = _get_steps_per_call(device)

    def run_steps() -> int:
        for _ in range(step_count):
            step()
        wp.synchronize_device(device)
        return step_count * num_envs

    for _ in range(1 if device == "cpu" else 1 + EPISODE_LENGTH // step_count):
        run_steps()
    return run_steps


@contextmanager
def open_engine(
    num_envs: int, env_id: Any, device: str, image_size: tuple[int, int] | None = None, **options: Any
) -> StepperContext:
    """Step `engine="warp"` with its default checks, and with actions that are on `device`."""
    import torch

    if image_size:
        options["sensors"] = {"rgb": {"size": image_size}}
    with vectorized(env_id, 0, num_envs, engine="warp", device=device, **options) as envs:
        (action_size,) = envs.single_action_space.shape or ()
        actions = itertools.cycle(torch.tensor(sample_actions(num_envs, action_size), device=device))
        envs.reset()
        yield _make_synchronized_fn(lambda: envs.step(next(actions)), num_envs, device)


@contextmanager
def open_bare_physics(
    num_envs: int,
    env_id: Any,
    device: str,
    image_size: tuple[int, int] | None = None,
    deterministic: bool = True,
    **options: Any,
) -> StepperContext:
    """Step a `BarePhysics` with the model of `env_id`."""
    from envfactory.bench.gpu_bare import BarePhysics, wp

    task = load_task_physics(env_id, **options)
    with wp.ScopedDevice(device):
        physics = BarePhysics(task, sample_actions(num_envs, task.model.nu), EPISODE_LENGTH, image_size, deterministic)
        yield _make_synchronized_fn(physics.step, num_envs, device)


@contextmanager
def open_peer(
    num_envs: int, env_id: Any, device: str, python: Path, peer: str, peer_settings: dict[str, Any], **options: Any
) -> StepperContext:
    """Step the cartpole of the package `peer` in the interpreter `python`, with the physics options of `env_id`."""
    model = load_task_physics(env_id, **options).model
    step_count = _get_steps_per_call(device)
    settings = {
        "actions": sample_actions(num_envs, model.nu),
        "options": {name: getattr(model.opt, name) for name in _PEER_OPTION_NAMES},
        "episode_length": EPISODE_LENGTH,
        "step_count": step_count,
        "device": device,
    }
    env_vars = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # JAX would take 75% of the GPU's memory.
    if device == "cpu":
        env_vars["JAX_PLATFORMS"] = "cpu"
    script = Path(gpu_peers.__file__)
    with closing(Interpreter(python, script, gpu_peers.PeerServer.__name__, env_vars, spins=True)) as interpreter:
        interpreter.call("start", peer, settings | peer_settings)

        def run_steps() -> int:
            interpreter.call("run_steps")
            return step_count * num_envs

        yield run_steps
