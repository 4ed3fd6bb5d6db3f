"""The arguments of `vectorized`: one declaration for each, and their validated values.

To add an argument, declare a field of `Options` and add the parameter, with its default, to `vectorized`.
"""

import dataclasses
import math
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium import Env
from gymnasium.vector import AutoresetMode

from envfactory.config.option_spec import MustMatch, OptionSpec, declare_option
from envfactory.config.sensors import CAMERA_SENSOR_TYPES, SensorSpec, parse_sensors
from envfactory.config.validation import (
    allow_none,
    build_visdom_url,
    check_autoreset_mode,
    check_callable,
    check_choice,
    check_command,
    check_device,
    check_dict,
    check_dict_or_callable,
    check_engine,
    check_flag,
    check_function_dict,
    check_int,
    check_log_info,
    check_normalize,
    check_number,
    check_path,
    check_port,
    check_run_name,
    check_server,
    check_wrappers,
    get_task_names,
)
from envfactory.core.errors import OptionError
from envfactory.utils import system

MAX_ACTION_DELAY = 1024
MAX_DIMENSIONS = 32
MAX_ENVS = 100_000
MAX_FRAME_STACK = 1024
MAX_WORKERS = 1024


@dataclasses.dataclass(frozen=True)
class Options:
    """The validated arguments of `vectorized`, followed by the values that are derived from them."""

    env_id: str = declare_option(
        lambda name, value: ", ".join(get_task_names(value)),
        'An ID such as `"Atari_Pong"`, a `MujocoTask` subclass, a function that returns a Gymnasium env, or a list of '
        "these for several tasks.",
        MustMatch.STATE,
        page="experiments.md",
        synonyms=("id", "env", "env_name", "task_id", "env_fn"),
        is_stored_if_unset=True,
    )
    seed: int = declare_option(
        lambda name, value: secrets.randbelow(2**30) if value is None else check_int(name, value),
        "The env of rank r is seeded with `seed + r`, and the action spaces are seeded too. `None` draws a seed. "
        "Native engines take it modulo 2**32.",
        MustMatch.NOT_REQUIRED,
    )
    num_processes: int = declare_option(
        partial(check_int, low=1, high=MAX_ENVS),
        "The older name of `num_envs`.",
        MustMatch.NOT_REQUIRED,
    )
    log_dir: Path | None = declare_option(
        allow_none(check_path),
        "The directory for episode logs and videos. `None` writes nothing.",
        MustMatch.NOT_REQUIRED,
        page="logs.md",
        synonyms=("monitor_dir", "video_folder", "output_dir"),
    )
    add_timestep: bool = declare_option(
        check_flag,
        "Add the episode's agent step count to the observation: as the last element if it is 1-D after stacking, or "
        'else as the entry `"timestep"` of a Dict. An observation that was not a Dict is then under `"DEFAULT"`.',
        MustMatch.STATE,
        is_stored_if_unset=True,
    )
    sensors: dict[str, SensorSpec] | None = declare_option(
        allow_none(lambda name, value: parse_sensors(value)),
        'Sensor names, or a dict such as `{"rgb": {"size": 84}}`. The observation is then a Dict of exactly those.',
        MustMatch.STATE,
        page="sensors.md",
        synonyms=("obs_type", "from_pixels"),
        is_stored_if_unset=True,
    )
    addl_repeat_count: int = declare_option(
        check_int,
        "The number of additional times that each action is applied, so 3 gives an action repeat of 4. Repetition "
        "stops at the end of an episode. Rewards are summed, and skipped frames are not rendered.",
        MustMatch.STATE,
        synonyms=("action_repeat", "repeat", "frame_skip", "action_repeats"),
        is_stored_if_unset=True,
    )
    preprocessing_fn: Callable[..., Any] | None = declare_option(
        allow_none(check_callable),
        "`fn(space) -> (transform, new_space)`, called once per env in the process that runs it. The transform gets "
        "single observations, before frame stacking.",
        MustMatch.STATE,
        page="sensors.md",
        synonyms=("transform", "transforms", "obs_transform"),
        is_stored_if_unset=True,
    )
    env_specific_kwargs: dict[str, Any] = declare_option(
        allow_none(check_dict_or_callable, {}),
        "The simulator's own settings, as a dict or as `fn(rank) -> dict`. Unknown keys are errors.",
        MustMatch.STATE,
        page="experiments.md",
        synonyms=("env_kwargs", "kwargs", "task_kwargs", "env_config"),
        is_stored_if_unset=True,
    )
    vis_interval: int = declare_option(
        allow_none(check_int, 0),
        "Record a video every `vis_interval` episodes. `None` or 0 records none.",
        MustMatch.NOT_REQUIRED,
        page="videos.md",
        synonyms=("video_interval", "video_freq", "record_video", "capture_video"),
    )
    visdom_name: str = declare_option(
        check_run_name,
        "The name of the run's directory in `log_dir`, and of its Visdom environment. Slashes become underscores.",
        MustMatch.NOT_REQUIRED,
        synonyms=("name", "run_name", "exp_name"),
    )
    visdom_log_file: Path | None = declare_option(
        allow_none(check_path),
        "A file for an event log of all that is posted to Visdom. It implies `visdom=True`.",
        MustMatch.NOT_REQUIRED,
        page="videos.md",
    )
    visdom_server: str = declare_option(
        check_server,
        "The host of the dashboard, with or without `http://`.",
        MustMatch.NOT_REQUIRED,
    )
    visdom_port: int = declare_option(
        check_port,
        "The port of the dashboard, as a number or a string.",
        MustMatch.NOT_REQUIRED,
    )
    num_val_processes: int = declare_option(
        check_int,
        "The number of validation envs, which are the last of `num_envs`. They have Atari episodes that span all "
        "lives, raw rewards, held-out textures and scenes, and separate logs and videos.",
        MustMatch.CHECKPOINT,
        page="training.md",
        synonyms=("num_val_envs", "num_eval_envs", "n_eval_envs"),
        is_stored_if_unset=True,
    )
    gae_gamma: float | None = declare_option(
        allow_none(partial(check_number, low=0, high=1)),
        "The discount factor for running normalization of observations and rewards. `None` does not normalize.",
        MustMatch.CHECKPOINT,
        page="training.md",
        synonyms=("gamma",),
        applies_to_single_env=False,
        is_stored_if_unset=True,
    )
    num_envs: int = declare_option(
        allow_none(partial(check_int, low=1, high=MAX_ENVS)),
        "The number of sub-environments, from 1 to 100,000. `None` takes `num_processes`.",
        MustMatch.CHECKPOINT,
        synonyms=("n_envs", "nenvs"),
        is_stored_if_unset=True,
    )
    max_episode_steps: int | None = declare_option(
        allow_none(partial(check_int, low=1)),
        "Replaces the simulator's time limit. It counts agent steps, and on Atari spans all lives. `wrappers` see it, "
        "in `env.spec` and as `truncated`.",
        MustMatch.STATE,
        synonyms=("time_limit", "max_steps", "episode_length", "horizon"),
        is_stored_if_unset=True,
    )
    frame_stack: int | None = declare_option(
        allow_none(partial(check_int, high=MAX_FRAME_STACK)),
        "The number of recent observations to stack on a new leading axis, oldest first. 0 adds no axis. `None` means "
        "4 for Atari's default observation, and 0 elsewhere.",
        MustMatch.STATE,
        synonyms=("n_stack", "stack_num", "stack_size", "num_stack"),
        is_stored_if_unset=True,
    )
    wrappers: tuple[Callable[[Env, int], Env], ...] = declare_option(
        allow_none(check_wrappers, ()),
        "Functions `fn(env, rank) -> env`, applied to each Python env below action repeat. For a wrapper class, write "
        "`lambda env, rank: Wrapper(env)`. Logs keep the simulator's own reward. envpool has no Python envs to wrap.",
        MustMatch.STATE,
        synonyms=("wrapper_class",),
        is_stored_if_unset=True,
    )
    autoreset_mode: AutoresetMode = declare_option(
        check_autoreset_mode,
        '`"same_step"`, `"next_step"`, `"disabled"`, or a member of Gymnasium\'s `AutoresetMode`.',
        MustMatch.CHECKPOINT,
        synonyms=("autoreset",),
        applies_to_single_env=False,
        is_stored_if_unset=True,
    )
    render_mode: str | None = declare_option(
        allow_none(partial(check_choice, choices=["rgb_array"])),
        '`"rgb_array"` enables `render()`. Videos do not need it.',
        MustMatch.NOT_REQUIRED,
    )
    backend: str = declare_option(
        partial(check_choice, choices=["auto", "inline", "process", "ray"]),
        'Where the envs run: `"auto"`, `"inline"`, `"process"` or `"ray"`.',
        MustMatch.NOT_REQUIRED,
        page="backends.md",
        synonyms=("vectorization_mode", "vec_env_cls", "asynchronous"),
        applies_to_single_env=False,
    )
    num_workers: int | None = declare_option(
        allow_none(partial(check_int, low=1, high=MAX_WORKERS)),
        "The maximum number of processes, or of envpool threads, that step at once, unless the task needs a process "
        "per env. `None` means one per usable core, and at most one per env.",
        MustMatch.NOT_REQUIRED,
        page="backends.md",
        synonyms=("num_threads", "n_jobs"),
        applies_to_single_env=False,
    )
    visdom: bool = declare_option(
        check_flag,
        "Post curves and videos to the dashboard. `visdom_server` or `visdom_port` alone does not enable this.",
        MustMatch.NOT_REQUIRED,
        page="videos.md",
        synonyms=("dashboard",),
    )
    video_budget: float | None = declare_option(
        allow_none(partial(check_number, low=0, high=1)),
        "The largest fraction of the run time to spend on videos. `None` sets no limit.",
        MustMatch.NOT_REQUIRED,
        page="videos.md",
    )
    record_rollouts: bool = declare_option(
        check_flag,
        'Return the observations, actions and rewards of each finished episode in `info["rollout"]`.',
        MustMatch.NOT_REQUIRED,
        page="training.md",
    )
    step_timeout: float | None = declare_option(
        allow_none(partial(check_number, low=0.001, high=math.inf)),
        "The timeout for one step of a worker, in seconds. `None` waits without limit.",
        MustMatch.NOT_REQUIRED,
        page="backends.md",
        synonyms=("timeout",),
        applies_to_single_env=False,
    )
    on_crash: str = declare_option(
        partial(check_choice, choices=["raise", "restart"]),
        '`"raise"` raises `EnvError` when an env fails or a worker dies. `"restart"` rebuilds the worker\'s envs.',
        MustMatch.NOT_REQUIRED,
        page="backends.md",
        applies_to_single_env=False,
    )
    ray_options: dict[str, Any] = declare_option(
        allow_none(check_dict, {}),
        'Options for each Ray actor, such as `{"num_gpus": 0.25}`.',
        MustMatch.NOT_REQUIRED,
        page="backends.md",
        applies_to_single_env=False,
    )
    batch_size: int | None = declare_option(
        allow_none(partial(check_int, low=1)),
        "The number of envs that `recv` waits for. The envs are divided among workers to suit it.",
        MustMatch.NOT_REQUIRED,
        page="backends.md",
        applies_to_single_env=False,
    )
    replica: int = declare_option(
        allow_none(partial(check_int, high=MAX_ENVS), 0),
        "The index of this process in a run with one process per GPU. The ranks of its envs start at "
        "`replica * num_envs`.",
        MustMatch.CHECKPOINT,
        page="experiments.md",
        synonyms=("local_rank",),
        is_stored_if_unset=True,
    )
    reset_options: dict[str, Any] | Callable[[int], Any] | None = declare_option(
        allow_none(check_dict_or_callable),
        "The `options` of every reset, automatic ones included, as a dict or as `fn(rank) -> dict`.",
        MustMatch.NOT_REQUIRED,
        page="experiments.md",
        is_main_process_only=True,
    )
    log_info: dict[str, str | None] = declare_option(
        allow_none(check_log_info, ()),
        'Numeric info keys to add to the log, `info["episode"]` and the curves. A dict gives each key an aggregate '
        'over the episode: `"last"`, `"max"`, `"min"`, `"sum"` or `"mean"`. A list means `"last"`, unless the task '
        "logs that key with another aggregate.",
        MustMatch.NOT_REQUIRED,
        page="evaluation.md",
        synonyms=("info_keywords",),
    )
    on_episode: Callable[..., Any] | None = declare_option(
        allow_none(check_callable),
        "`fn(episode)`, called for each finished episode.",
        MustMatch.NOT_REQUIRED,
        page="evaluation.md",
        is_main_process_only=True,
    )
    on_video: Callable[..., Any] | None = declare_option(
        allow_none(check_callable),
        "`fn(path, episode)`, called for each finished video.",
        MustMatch.NOT_REQUIRED,
        page="evaluation.md",
        is_main_process_only=True,
    )
    tensorboard: bool = declare_option(
        check_flag,
        "Write curves and videos as TensorBoard events in the run's directory. It needs `log_dir`.",
        MustMatch.NOT_REQUIRED,
        page="evaluation.md",
        synonyms=("tensorboard_log",),
    )
    python: Path | None = declare_option(
        allow_none(check_command),
        "Another Python interpreter in which to build the envs: an executable, a command on PATH, or the directory "
        "of a venv or a conda env.",
        MustMatch.NOT_REQUIRED,
        page="interpreters.md",
    )
    action_fn: Callable[[Any], Any] | None = declare_option(
        allow_none(check_callable),
        "`fn(actions) -> actions`, called on a batch of actions once per agent step.",
        MustMatch.STATE,
        page="customizing.md",
        synonyms=("action_transform", "transform_action"),
    )
    reward_fn: Callable[[Any], Any] | None = declare_option(
        allow_none(check_callable),
        "`fn(step)` returns the reward of each env in a batch. Logs keep the simulator's own reward.",
        MustMatch.STATE,
        page="customizing.md",
        synonyms=("reward_transform", "transform_reward", "reward_function"),
    )
    termination_fn: Callable[[Any], Any] | None = declare_option(
        allow_none(check_callable),
        "`fn(step)` returns a boolean for each env in a batch. True terminates its episode.",
        MustMatch.STATE,
        page="customizing.md",
        synonyms=("done_fn", "terminated_fn", "terminal_fn"),
    )
    action_delay: int = declare_option(
        allow_none(partial(check_int, high=MAX_ACTION_DELAY), 0),
        "The number of agent steps by which each action is applied late.",
        MustMatch.STATE,
        page="customizing.md",
        synonyms=("delay", "action_latency"),
    )
    randomize: dict[str, Callable[..., Any]] = declare_option(
        allow_none(check_function_dict, {}),
        'A dict from a dotted attribute, such as `"model.body_mass"`, to `fn(default_values, rng)`, which returns its '
        "new values before each reset. Validation envs keep the defaults.",
        MustMatch.STATE,
        page="randomization.md",
        synonyms=("domain_randomization", "randomization", "randomization_fn"),
    )
    engine: str | None = declare_option(
        allow_none(check_engine),
        '`"warp"` runs a batched MuJoCo task on MuJoCo Warp, and returns PyTorch tensors on `device`. `None` or '
        '`"mujoco"` means MuJoCo\'s own physics.',
        MustMatch.STATE,
        page="gpu.md",
        synonyms=("physics", "physics_engine", "impl"),
        applies_to_single_env=False,
    )
    device: str | None = declare_option(
        allow_none(check_device),
        'Where MuJoCo Warp runs: `"cuda"`, `"cuda:1"`, an index, `"cpu"` or a `torch.device`. `None` means `"cuda"` '
        'for `engine="warp"`, and otherwise the CPU for sensors with `"renderer": "warp"`.',
        MustMatch.NOT_REQUIRED,
        page="gpu.md",
        synonyms=("gpu", "gpu_id", "sim_device"),
    )
    rescale_actions: bool = declare_option(
        check_flag,
        "Make each float Box of the action space `Box(-1, 1)`, and map the actions linearly to the simulator's bounds.",
        MustMatch.STATE,
        page="training.md",
        synonyms=("rescale_action", "normalize_actions", "scale_actions", "action_scaling"),
    )
    frame_stack_axis: int | None = declare_option(
        allow_none(partial(check_int, low=-MAX_DIMENSIONS, high=MAX_DIMENSIONS - 1)),
        "Concatenate the stacked frames along this existing axis of the observation, such as 0 or -1 for the channels. "
        "`None` adds a new leading axis.",
        MustMatch.STATE,
        page="training.md",
        synonyms=("stack_axis", "channels_order", "concat_axis"),
        is_zero_set=True,
    )
    normalize: tuple[str, ...] | None = declare_option(
        allow_none(check_normalize),
        'What `gae_gamma` normalizes: a list of `"reward"`, `"observation"` and keys of a Dict observation. `None` '
        "means rewards and observations.",
        MustMatch.CHECKPOINT,
        page="training.md",
        synonyms=("norm_obs", "norm_reward", "norm_obs_keys"),
        applies_to_single_env=False,
    )

    tasks: tuple[str, ...] = ()
    """The name of each entry of `env_id`."""
    visdom_url: str | None = None
    """The URL of the Visdom server, port included, or None if Visdom is disabled."""
    settings_fn: Callable[[int], Any] | None = None
    """The argument `env_specific_kwargs`, if that was a function. The field of that name is then empty."""
    video_enabled: bool = False
    """Whether videos are requested and have a destination."""
    is_small_group: bool = False
    """Whether too few consecutive envs share these `env_specific_kwargs` to be batched."""
    route: str = ""
    """Whether the task is batched or has one Python env per rank, and why."""

    @property
    def repeat(self) -> int:
        """The simulator steps per agent step."""
        return 1 + self.addl_repeat_count

    @property
    def step_limit(self) -> int | None:
        """`max_episode_steps` in simulator steps."""
        if self.max_episode_steps is None:
            return None
        return self.max_episode_steps * self.repeat

    @property
    def num_train(self) -> int:
        """The number of training envs."""
        return self.num_envs - self.num_val_processes

    @property
    def renders_each_step(self) -> bool:
        """Whether a camera sensor is requested that its simulator or OpenGL draws, and not MuJoCo Warp."""
        camera_count = sum(spec.get_type(name) in CAMERA_SENSOR_TYPES for name, spec in (self.sensors or {}).items())
        return camera_count > len(self.warp_sensors)

    @property
    def warp_sensors(self) -> dict[str, SensorSpec]:
        """The camera sensors that MuJoCo Warp draws, by name."""
        default_renderer = "warp" if self.engine == "warp" else "opengl"
        return {
            name: spec
            for name, spec in (self.sensors or {}).items()
            if spec.get_type(name) in CAMERA_SENSOR_TYPES and (spec.renderer or default_renderer) == "warp"
        }

    @property
    def renders(self) -> bool:
        """Whether every env must be able to render."""
        return self.render_mode is not None or self.renders_each_step

    @property
    def warp_device(self) -> str:
        """`device`, or its default: "cuda" with `engine="warp"`, and otherwise "cpu"."""
        return self.device or ("cuda" if self.engine == "warp" else "cpu")

    @property
    def ranks(self) -> range:
        """The ranks of this replica's envs."""
        return range(self.replica * self.num_envs, (self.replica + 1) * self.num_envs)

    @property
    def first_ranks(self) -> list[int]:
        """The first training rank of each task, and then the first validation rank of each."""
        first_ranks: list[int] = []
        for split_ranks in (self.ranks[: self.num_train], self.ranks[self.num_train :]):
            if split_ranks:
                envs_per_task = len(split_ranks) // len(self.tasks)
                first_ranks.extend(split_ranks[::envs_per_task])
        return first_ranks

    def is_validation(self, rank: int) -> bool:
        """Return whether `rank` is a validation env."""
        return rank % self.num_envs >= self.num_train

    def get_task_index(self, rank: int) -> int:
        """Return the index into `tasks` of the task that `rank` runs."""
        return compute_task_index(rank, self.num_envs, self.num_train, len(self.tasks))

    def records_video(self, rank: int) -> bool:
        """Return whether videos of `rank` are recorded."""
        return self.video_enabled and rank in self.first_ranks

    def requests_sensor(self, *sensors: str) -> bool:
        """Return whether any of `sensors` is requested."""
        return any(spec.get_type(name) in sensors for name, spec in (self.sensors or {}).items())


OPTION_SPECS: dict[str, OptionSpec] = {
    field.name: field.metadata["spec"] for field in dataclasses.fields(Options) if "spec" in field.metadata
}


def get_matching_options(options: Options, must_match: MustMatch) -> dict[str, Any]:
    """Return the values, by name, that a signature stores of the options that are declared with `must_match`."""
    values = {}
    for name, spec in OPTION_SPECS.items():
        value = getattr(options, name)
        is_set = value is not None if spec.is_zero_set else is_option_set(value)
        if spec.must_match is must_match and (spec.is_stored_if_unset or is_set):
            values[name] = value
    return values


def is_option_set(value: Any) -> bool:
    """Return False for None, 0 and an empty container. A callable counts as set, whatever its truth value."""
    return callable(value) or bool(value)


def compute_task_index(rank: int, num_envs: int, num_train: int, num_tasks: int) -> int:
    """Return the task of `rank`. Training ranks are split into one equal block per task, as are validation ranks."""
    env_id = rank % num_envs
    if env_id < num_train:
        return env_id * num_tasks // num_train
    return (env_id - num_train) * num_tasks // (num_envs - num_train)


def parse_options(arguments: Mapping[str, Any]) -> Options:
    """Validate the arguments of `vectorized`, which `arguments` holds by name."""
    values = {name: spec.validate(name, arguments[name]) for name, spec in OPTION_SPECS.items()}
    if values["num_envs"] is not None and values["num_processes"] not in (1, values["num_envs"]):
        raise OptionError("num_envs and num_processes are the same argument. Pass only one of them.")
    env_count = values["num_envs"] or values["num_processes"]
    values["num_envs"] = env_count
    values["num_processes"] = env_count
    values["tasks"] = get_task_names(arguments["env_id"])
    if callable(values["env_specific_kwargs"]):
        values["settings_fn"] = values["env_specific_kwargs"]
        values["env_specific_kwargs"] = {}
    visdom_url = build_visdom_url(values["visdom_server"], values["visdom_port"])
    if values["visdom"] or values["visdom_log_file"]:
        values["visdom_url"] = visdom_url
    has_video_destination = any(values.get(name) for name in ("log_dir", "visdom_url", "on_video"))
    values["video_enabled"] = has_video_destination and values["vis_interval"] > 0 and values["replica"] == 0
    options = Options(**values)
    _check_combinations(options)
    return options


def _check_combinations(options: Options) -> None:
    check_int("num_val_processes", options.num_val_processes, 0, options.num_envs)
    check_int("batch_size", options.batch_size or 1, 1, options.num_envs)
    task_count = len(options.tasks)
    for split, env_count in {"training": options.num_train, "validation": options.num_val_processes}.items():
        if env_count % task_count:
            raise OptionError(
                f"{env_count} {split} envs cannot be shared equally among {task_count} tasks. "
                f"Make the number of {split} envs a multiple of {task_count}."
            )
    if options.normalize and options.gae_gamma is None:
        raise OptionError("normalize selects what gae_gamma normalizes. Pass gae_gamma too, such as gae_gamma=0.99.")
    if options.tensorboard and not options.log_dir:
        raise OptionError("tensorboard=True writes into the run's directory, so it needs a log_dir.")
    if options.backend == "inline" and (options.step_timeout or options.on_crash == "restart"):
        raise OptionError("step_timeout and on_crash='restart' need every env in a worker. Remove backend='inline'.")
    if options.ray_options and options.backend != "ray":
        raise OptionError("ray_options applies only with backend='ray'.")
    if options.device and options.engine != "warp" and not options.warp_sensors:
        raise OptionError(
            f"device={options.device!r} applies only with engine='warp', or to sensors with 'renderer': 'warp'. To get "
            "tensors on a device from any other env, use envfactory.adapters.to_torch(envs, device)."
        )


def check_memory(byte_count: int, subject: str) -> None:
    """Raise OptionError if `byte_count` exceeds the memory limit. `subject`, a plural noun, starts the message."""
    limit = system.get_memory_limit()
    if byte_count > limit:
        raise OptionError(
            f"{subject} need at least {byte_count / 1e9:,.1f} GB of memory, and the limit here is "
            f"{limit / 1e9:,.1f} GB. Reduce num_envs or the size of the observations."
        )
