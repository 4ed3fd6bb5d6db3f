"""The entry points that make envs: `vectorized`, `call_to_run` and `train_test`."""

import functools
import inspect
import os
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from gymnasium import Env
from gymnasium.vector import AutoresetMode

from envfactory.config.options import OPTION_SPECS
from envfactory.config.validation import check_int
from envfactory.core.agents import require_single_agent
from envfactory.core.errors import OptionError
from envfactory.preparation import EnvId, prepare_run
from envfactory.recording.recorder import Recorder
from envfactory.run import Run
from envfactory.utils.containers import is_sequence
from envfactory.utils.names import format_suggestion, normalize_name
from envfactory.vector.env import FactoryVectorEnv
from envfactory.vector.single import SingleEnv

PerRank = Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None
Function = TypeVar("Function", bound=Callable[..., Any])


def _check_keywords(function_name: str, keywords: Iterable[str], rejected: Collection[str] = ()) -> None:
    """Check the keyword arguments of a call.

    Raises:
        TypeError: A keyword is in `rejected` or is not an option. The message suggests the likely name.
    """
    for keyword in keywords:
        if keyword in rejected:
            raise TypeError(f"{function_name}() takes no argument {keyword!r}. Only vectorized() supports it.")
        if keyword not in OPTION_SPECS:
            raise TypeError(f"{function_name}() takes no argument {keyword!r}.{_suggest_option(keyword)}")


def _suggest_option(keyword: str) -> str:
    for name, spec in OPTION_SPECS.items():
        if normalize_name(keyword) in map(normalize_name, spec.synonyms):
            return f" Did you mean {name}? {spec.help}"
    return format_suggestion(keyword, OPTION_SPECS) or " A simulator's own settings go in env_specific_kwargs."


def _use_option_specs(function: Function) -> Function:
    """Return `function` with the `{options}` of its docstring filled in, and its keywords checked on each call."""

    @functools.wraps(function)
    def call_checked(*args: Any, **kwargs: Any) -> Any:
        _check_keywords(function.__name__, kwargs)
        return function(*args, **kwargs)

    lines = ["Args:"]
    for name, spec in OPTION_SPECS.items():
        entry = f"{name}: {spec.help}"
        if spec.page:
            entry += f" See docs/{spec.page}."
        lines.append(textwrap.fill(entry, 112, initial_indent=" " * 4, subsequent_indent=" " * 8))
    call_checked.__doc__ = (inspect.getdoc(function) or "").replace("{options}", "\n".join(lines))
    return cast(Function, call_checked)


@_use_option_specs
def vectorized(
    env_id: EnvId | Sequence[EnvId],
    seed: int | None = None,
    num_processes: int = 1,
    log_dir: str | os.PathLike[str] | None = None,
    add_timestep: bool = False,
    sensors: Collection[str] | Mapping[str, Mapping[str, Any] | None] | None = None,
    addl_repeat_count: int = 0,
    preprocessing_fn: Callable[..., Any] | None = None,
    env_specific_kwargs: PerRank = None,
    vis_interval: int | None = 20,
    visdom_name: str = "main",
    visdom_log_file: str | os.PathLike[str] | None = None,
    visdom_server: str = "localhost",
    visdom_port: int | str = 8097,
    num_val_processes: int = 0,
    gae_gamma: float | None = None,
    *,
    num_envs: int | None = None,
    max_episode_steps: int | None = None,
    frame_stack: int | None = None,
    wrappers: Sequence[Callable[[Env, int], Env]] = (),
    autoreset_mode: str | AutoresetMode = "same_step",
    render_mode: str | None = None,
    backend: str = "auto",
    num_workers: int | None = None,
    visdom: bool = False,
    video_budget: float | None = 0.05,
    record_rollouts: bool = False,
    step_timeout: float | None = None,
    on_crash: str = "raise",
    ray_options: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    replica: int | None = None,
    reset_options: PerRank = None,
    log_info: Collection[str] | Mapping[str, str] = (),
    on_episode: Callable[[Any], object] | None = None,
    on_video: Callable[[Any, Any], object] | None = None,
    tensorboard: bool = False,
    python: str | os.PathLike[str] | None = None,
    action_fn: Callable[[Any], Any] | None = None,
    reward_fn: Callable[[Any], Any] | None = None,
    termination_fn: Callable[[Any], Any] | None = None,
    action_delay: int = 0,
    randomize: Mapping[str, Callable[..., Any]] | None = None,
    engine: str | None = None,
    device: str | int | None = None,
    rescale_actions: bool = False,
    frame_stack_axis: int | None = None,
    normalize: Collection[str] | None = None,
) -> FactoryVectorEnv:
    """Make a Gymnasium vector env with `num_envs` copies of a task.

    {options}

    Returns:
        A `gymnasium.vector.VectorEnv` that is also a context manager.

    Raises:
        TypeError: An argument is unknown or has the wrong type.
        ValueError: An argument has an invalid value, or the simulator does not support it.
        ImportError: The simulator is not installed. The message names the extra to install.
        EnvError: An env raised an exception in its constructor.

    Example:
        >>> with vectorized("Gym_CartPole-v1", seed=0, num_envs=4) as envs:
        ...     obs, info = envs.reset()
        ...     obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
        >>> obs.shape
        (4, 4)
    """
    run = prepare_run(dict(locals()))
    return FactoryVectorEnv(run, run.options.ranks, Recorder.from_run(run, run.options.ranks))


def call_to_run(
    env_id: EnvId | Sequence[EnvId], seed: int | None = None, rank: int = 0, **options: Any
) -> Callable[[], Env]:
    """Return a factory for one sub-environment, for use with another library's vector env.

    Args:
        env_id: As in `vectorized`.
        seed: The seed of the run. The env is seeded with `seed + rank`. `None` draws a seed.
        rank: The index of the env. It behaves as that sub-environment of `vectorized` would.
        **options: Other arguments of `vectorized`, except those for normalization, autoreset, backends and crashes.
            `num_envs` defaults to `rank + 1`.

    Returns:
        A picklable function without arguments that makes a `gymnasium.Env`.

    Raises:
        TypeError: An argument is unknown, has the wrong type, or applies only to a vector env.
        OptionError: An argument has an invalid value, or the role of `rank` depends on a missing `num_envs`. This is
            a `ValueError`.

    Example:
        >>> make_env = call_to_run("Gym_CartPole-v1", seed=0, rank=2)
        >>> with make_env() as env:
        ...     obs, info = env.reset()
        >>> obs.shape
        (4,)
    """
    rank = check_int("rank", rank)
    if "num_envs" not in options and "num_processes" not in options:
        if is_sequence(env_id) or options.get("replica"):
            raise OptionError("With several IDs or a replica, pass num_envs too: it determines each task and rank.")
        if options.get("num_val_processes"):
            raise OptionError("With num_val_processes, pass num_envs too: the last envs are the validation envs.")
        options["num_envs"] = rank + 1
    rejected = [name for name, spec in OPTION_SPECS.items() if not spec.applies_to_single_env]
    arguments = _apply_defaults("call_to_run", options, rejected)
    run = prepare_run(arguments | {"env_id": env_id, "seed": seed, "autoreset_mode": "disabled"})
    check_int("rank", rank, 0, run.options.num_envs - 1)
    return functools.partial(_make_single_env, run, run.options.ranks[rank])


def train_test(
    env_id: EnvId | Sequence[EnvId], seed: int | None = None, num_train: int = 1, num_test: int = 1, **options: Any
) -> tuple[FactoryVectorEnv, FactoryVectorEnv]:
    """Make a training and a validation vector env that step independently.

    They belong to one run, so they share its log directory, its Visdom page and its normalizer.

    Args:
        env_id: As in `vectorized`.
        seed: The seed of the run. `None` draws a seed.
        num_train: The number of training envs.
        num_test: The number of validation envs, whose ranks follow those of the training envs.
        **options: Other arguments of `vectorized`, except `num_envs`, `num_processes` and `num_val_processes`.

    Returns:
        The training vector env and the validation vector env. Close both.

    Raises:
        TypeError: An argument is unknown or has the wrong type.
        ValueError: An argument has an invalid value, or the simulator does not support it.
        EnvError: An env raised an exception in its constructor.

    Example:
        >>> train_envs, test_envs = train_test("Gym_CartPole-v1", seed=0, num_train=4, num_test=2)
        >>> with train_envs, test_envs:
        ...     test_envs.is_validation.tolist()
        [True, True]
    """
    env_count = check_int("num_train", num_train, 1) + check_int("num_test", num_test, 1)
    arguments = _apply_defaults("train_test", options, ("num_envs", "num_processes", "num_val_processes"))
    run = prepare_run(
        arguments | {"env_id": env_id, "seed": seed, "num_envs": env_count, "num_val_processes": num_test}
    )
    ranks = run.options.ranks
    recorder = Recorder.from_run(run, ranks)
    train_envs = FactoryVectorEnv(run, ranks[:num_train], recorder)
    try:
        return train_envs, FactoryVectorEnv(run, ranks[num_train:], recorder, train_envs.normalizer)
    except BaseException:
        train_envs.close()
        raise


def _apply_defaults(function_name: str, arguments: Mapping[str, Any], rejected: Collection[str]) -> dict[str, Any]:
    """Return `arguments` with the defaults of `vectorized` added, after checking their names."""
    _check_keywords(function_name, arguments, rejected)
    defaults = {name: parameter.default for name, parameter in inspect.signature(vectorized).parameters.items()}
    return defaults | dict(arguments)


def _make_single_env(run: Run, rank: int) -> Env:
    ranks = range(rank, rank + 1)
    envs = FactoryVectorEnv(run, ranks, Recorder.from_run(run, ranks))
    if envs.agent_layout:
        envs.close()
    require_single_agent(envs.agent_layout, "call_to_run", "Use vectorized, with adapters.flatten_agents.")
    return SingleEnv(envs)
