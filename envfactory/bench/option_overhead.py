"""`envfactory bench --wide`: the throughput with each option and interface, relative to the default configuration."""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from envfactory import randomization, transforms
from envfactory.bench import interfaces
from envfactory.bench.steppers import StepperContext, open_envfactory, open_first_ready
from envfactory.bench.timing import measure_step_rate
from envfactory.core.errors import require_module
from envfactory.factory import vectorized
from envfactory.utils import system

DEFAULT_TASKS = {
    "Gym_MountainCar-v0": (16, 1024),
    "Gym_Walker2d-v5": (4, 128),
    "dm_finger.spin": (4, 128),
    "Gym_Taxi-v4": (4, 128),
    "Envpool_Acrobot-v1": (16, 1024),
    "Mujoco_Swimmer-v5": (4, 128),
    "Atari_Qbert": (4, 32),
    "Doom_DefendTheCenter": (2, 8),
    "Indoor_Explore": (2, 4),
}
"""A small and a large `num_envs` for each task."""
PHYSICS_PARAMETERS = ("model.body_mass", "physics.model.body_mass", "gravity")
"""The rows "randomize" and "sensors=fields" use the first of these attributes that a task has."""


class VariantResult(NamedTuple):
    """The throughput of one variant, relative to the default configuration of the same task."""

    relative_speed: float
    variant: str
    env_id: str
    num_envs: int


def _bind_options(**options: Any) -> Any:
    return partial(open_envfactory, **options)


@contextmanager
def _open_with_action_repeat(num_envs: int, env_id: str, **options: Any) -> StepperContext:
    with open_envfactory(num_envs, env_id, addl_repeat_count=1, **options) as step:
        yield lambda: 2 * step()  # Count simulator steps, not agent steps.


@contextmanager
def _open_with_log_dir(num_envs: int, env_id: str, **options: Any) -> StepperContext:
    with (
        tempfile.TemporaryDirectory() as log_dir,
        open_envfactory(num_envs, env_id, log_dir=log_dir, **options) as step,
    ):
        yield step


@contextmanager
def _open_with_visdom(num_envs: int, env_id: str, **options: Any) -> StepperContext:
    from envfactory.recording.dashboard import serve_dashboard  # A top-level import would slow every subcommand.

    with (
        serve_dashboard(port=0) as address,
        open_envfactory(num_envs, env_id, visdom=True, visdom_server=address, vis_interval=None, **options) as step,
    ):
        yield step


@contextmanager
def _open_on_ray(num_envs: int, env_id: str, **options: Any) -> StepperContext:
    ray = require_module("ray", "ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)  # An idle cluster would slow later measurements.
        yield stack.enter_context(open_envfactory(num_envs, env_id, backend="ray", **options))


def _open_with_task_list(num_envs: int, env_id: str, **options: Any) -> Any:
    even_num_envs = num_envs // 2 * 2
    return open_envfactory(even_num_envs, [env_id, env_id], **options)


def _open_with_per_env_kwargs(num_envs: int, env_id: str, env_specific_kwargs: dict[str, Any], **options: Any) -> Any:
    return open_envfactory(num_envs, env_id, env_specific_kwargs=lambda rank: env_specific_kwargs, **options)


def _open_first_ready(num_envs: int, env_id: str, batch_fraction: float, **options: Any) -> Any:
    batch_size = max(1, int(num_envs * batch_fraction))
    return open_first_ready(num_envs, env_id, batch_size, **options)


def _find_physics_parameter(env_id: str, options: dict[str, Any]) -> str:
    with vectorized(env_id, 0, 1, **options) as envs:
        for name in PHYSICS_PARAMETERS:
            with suppress(AttributeError):
                envs.get_attr(name)
                return name
    raise ValueError(f"{env_id} has none of the attributes {', '.join(PHYSICS_PARAMETERS)}.")


def _open_with_randomization(num_envs: int, env_id: str, **options: Any) -> Any:
    randomize = {_find_physics_parameter(env_id, options): randomization.scale_uniform(0.9, 1.1)}
    return open_envfactory(num_envs, env_id, randomize=randomize, **options)


def _open_with_fields_sensor(num_envs: int, env_id: str, **options: Any) -> Any:
    sensors = {"DEFAULT": None, "critic": {"fields": [_find_physics_parameter(env_id, options)]}}
    return open_envfactory(num_envs, env_id, sensors=sensors, **options)


def _open_with_info_aggregate(num_envs: int, env_id: str, **options: Any) -> Any:
    with vectorized(env_id, 0, 1, **options) as envs:
        envs.reset()
        info = envs.step(envs.action_space.sample())[4]
    numeric_keys = [key for key, column in info.items() if np.shape(column) == (1,) and column.dtype.kind in "iuf"]
    key = numeric_keys[0] if numeric_keys else "is_success"
    return open_envfactory(num_envs, env_id, log_info={key: "max"}, **options)


VARIANTS: dict[str, Callable[..., Any]] = {
    "log_dir": partial(_open_with_log_dir, vis_interval=None),
    "vis_interval": _open_with_log_dir,
    "visdom": _open_with_visdom,
    "tensorboard": partial(_open_with_log_dir, vis_interval=None, tensorboard=True),
    "on_episode": _bind_options(on_episode=lambda episode: None),
    "on_video": _bind_options(on_video=lambda path, episode: None),
    "log_info": _bind_options(log_info=["is_success"]),
    "log_info=max": _open_with_info_aggregate,
    "env_id=list": _open_with_task_list,
    "env_specific_kwargs=fn": _open_with_per_env_kwargs,
    "reset_options": _bind_options(reset_options={"goal": 0}),
    "replica": _bind_options(replica=1),
    "add_timestep": _bind_options(add_timestep=True),
    "sensors": _bind_options(sensors=["DEFAULT"]),
    "sensors=fields": _open_with_fields_sensor,
    "sensors=task_id": _bind_options(sensors=["DEFAULT", "task_id"]),
    "rescale_actions": _bind_options(rescale_actions=True),
    "randomize": _open_with_randomization,
    "action_fn": _bind_options(action_fn=lambda actions: actions),
    "action_delay": _bind_options(action_delay=2),
    "reward_fn": _bind_options(reward_fn=lambda step: step.reward),
    "termination_fn": _bind_options(termination_fn=lambda step: np.zeros(len(step.reward), bool)),
    "addl_repeat_count": _open_with_action_repeat,
    "preprocessing_fn": _bind_options(preprocessing_fn=transforms.flatten),
    "preprocessing_fn=add_noise": _bind_options(preprocessing_fn=transforms.add_noise(0.01)),
    "preprocessing_fn=cast": _bind_options(preprocessing_fn=transforms.cast(np.float32)),
    "num_val_processes": _bind_options(num_val_processes=1),
    "gae_gamma": _bind_options(gae_gamma=0.99),
    "normalize=reward": _bind_options(gae_gamma=0.99, normalize=["reward"]),
    "normalize=observation": _bind_options(gae_gamma=0.99, normalize=["observation"]),
    "max_episode_steps": _bind_options(max_episode_steps=200),
    "frame_stack": _bind_options(frame_stack=4),
    "frame_stack_axis": _bind_options(frame_stack=3, frame_stack_axis=-1),
    "wrappers": _bind_options(wrappers=[lambda env, rank: gymnasium.Wrapper(env)]),
    "autoreset_mode=next_step": _bind_options(autoreset_mode="next_step"),
    "autoreset_mode=disabled": interfaces.open_masked_reset,
    "render_mode": _bind_options(render_mode="rgb_array"),
    "record_rollouts": _bind_options(record_rollouts=True),
    "backend=inline": _bind_options(backend="inline"),
    "backend=process": _bind_options(backend="process"),
    "backend=ray": _open_on_ray,
    "num_workers": _bind_options(num_workers=2 * system.count_usable_cores()),
    "python": _bind_options(python=sys.executable),
    "step_timeout": _bind_options(step_timeout=60),
    "on_crash": _bind_options(on_crash="restart"),
    "step_async": interfaces.open_step_async,
    "env_ids": interfaces.open_subset_step,
    "recv": partial(_open_first_ready, batch_fraction=1),
    "batch_size": partial(_open_first_ready, batch_fraction=0.5),
    "call_to_run": interfaces.open_single_env,
    "to_torch": interfaces.open_torch,
    "to_torch, dtype": partial(interfaces.open_torch, dtype_name="float32"),
    "to_jax": interfaces.open_jax,
    "to_rsl_rl": interfaces.open_rsl_rl,
    "to_sb3": interfaces.open_sb3,
    "to_tianshou": interfaces.open_tianshou,
    "to_torchrl": interfaces.open_torchrl,
}


def measure_variants(
    env_id: str, num_envs: int, options: dict[str, Any], names: Iterable[str], round_count: int, seconds: float
) -> Iterator[VariantResult]:
    """Measure each variant in `names` in rounds that alternate with the default configuration.

    `options` holds the arguments that the task requires, and applies to both. A variant is skipped if the task does
    not support it or its library is not installed.
    """
    with open_envfactory(num_envs, env_id, **options) as default_step:
        for name in names:
            variant_num_envs = 1 if name == "call_to_run" else num_envs
            try:
                with ExitStack() as stack:
                    variant_step = stack.enter_context(VARIANTS[name](num_envs, env_id, **options))
                    baseline_step = default_step
                    if variant_num_envs != num_envs:
                        baseline_step = stack.enter_context(open_envfactory(variant_num_envs, env_id, **options))
                    _measure_ratio(variant_step, baseline_step, seconds)  # Warm-up.
                    ratios = [_measure_ratio(variant_step, baseline_step, seconds) for _ in range(round_count)]
            except (ValueError, ImportError) as error:
                print(f"  {name} is skipped: {error}", file=sys.stderr)
                continue
            yield VariantResult(statistics.median(ratios), name, env_id, variant_num_envs)


def _measure_ratio(variant_step: Callable[[], int], baseline_step: Callable[[], int], seconds: float) -> float:
    variant_rate = measure_step_rate(variant_step, seconds, policy_seconds=0, timestamps=[])
    baseline_rate = measure_step_rate(baseline_step, seconds, policy_seconds=0, timestamps=[])
    return variant_rate / baseline_rate


def format_table(results: list[VariantResult]) -> str:
    """Format `results` in Markdown, slowest first."""
    lines = ["| Relative speed | Option or interface | Task | Envs |", "|--:|---|---|--:|"]
    for result in sorted(results):
        lines.append(f"| {result.relative_speed:.2f} | {result.variant} | {result.env_id} | {result.num_envs} |")
    return "\n".join(lines)
