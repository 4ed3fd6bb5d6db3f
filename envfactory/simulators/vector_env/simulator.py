"""The simulator for `from_vector_env`, and for Gymnasium IDs that have only a `vector_entry_point`."""

import dataclasses
import enum
import inspect
import logging
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from envfactory.config.options import Options
from envfactory.core.batch import Batch
from envfactory.core.capabilities import require_capability
from envfactory.core.errors import EnvError, MissingDependency, OptionError
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.gymnasium.rendering import RenderableEnvBuilder
from envfactory.simulators.gymnasium.time_limits import replace_time_limit
from envfactory.simulators.vector_env import cartpole, inspection
from envfactory.simulators.vector_env.batch import VectorEnvBatch
from envfactory.simulators.vector_env.single_row import SingleRowEnv
from envfactory.single_env.env_batch import EnvBatch
from envfactory.utils.trees import deep_copy_value

logger = logging.getLogger("envfactory")

PROBE_ENV_COUNT = 2


class Route(enum.Enum):
    """How the envs are run. Each value is the text for `options.route`."""

    NATIVE = "batched by its own vector env"
    PYTHON_ENVS = "one env per rank, from a SyncVectorEnv"
    INSTANCE_PER_ENV = "one vector env per rank, because it ignores reset_mask and has another autoreset mode"


class VectorEnvSimulator(Simulator):
    """Runs the vector envs that a function or an `EnvSpec` builds, one per task and split.

    The capabilities depend on the env, so the constructor builds one. The first batch in this process takes it over.
    """

    name = "Gym"

    def __init__(self, scenario: Callable[..., VectorEnv] | EnvSpec, options: Options) -> None:
        self._spec = scenario if isinstance(scenario, EnvSpec) else None
        self._creator = _load_creator(scenario) if isinstance(scenario, EnvSpec) else scenario
        super().__init__(self._spec.id if self._spec else options.env_id, options)
        env_count = (options.num_train or options.num_envs) // len(options.tasks)
        self._spare_key = (env_count, options.seed + options.ranks.start)
        try:
            envs = self._build_envs(*self._spare_key)
        except (OptionError, MissingDependency):
            raise
        except Exception as error:
            raise EnvError(f"{options.env_id}: build raised an exception.\n\n{traceback.format_exc()}") from error
        self._spare_envs: VectorEnv | None = envs
        self._close_spare_envs: Any = weakref.finalize(self, envs.close)
        try:
            self._select_route(envs)
            self._check_options(envs)
        except BaseException:
            self._close_spare_envs()
            raise

    def __getstate__(self) -> dict[str, Any]:
        """Close the spare env, because the worker that receives this simulator builds its own."""
        self._discard_spare_envs()
        return vars(self) | {"_close_spare_envs": None}

    def resolve_scenario(self, scenario: str) -> str:
        return scenario

    def resolve_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        if "num_envs" in settings:
            raise OptionError("Pass num_envs as an argument, not in env_specific_kwargs.")
        return settings

    def _select_route(self, envs: VectorEnv) -> None:
        self._supports_reset_mask = True
        self._route = Route.NATIVE
        if type(envs) is SyncVectorEnv:
            self._route = Route.PYTHON_ENVS
        elif self.options.num_envs > 1:
            self._supports_reset_mask = inspection.supports_reset_mask(
                envs, lambda: self._call_creator(PROBE_ENV_COUNT, 0)
            )
        mode = inspection.get_autoreset_mode(envs)
        if not self._supports_reset_mask and mode is not self.options.autoreset_mode:
            self._route = Route.INSTANCE_PER_ENV
            self._discard_spare_envs()
            self._mode_hint = f"Pass autoreset_mode={mode.name.lower()!r}, or implement options['reset_mask']."
            if inspection.has_fixed_seeds(lambda seed: self._call_creator(PROBE_ENV_COUNT, seed)):
                raise OptionError(
                    f"{self.options.env_id} ignores reset_mask and the seed of reset(), so with autoreset_mode="
                    f"{self.options.autoreset_mode.name.lower()!r} all envs would run the same episodes. "
                    f"{self._mode_hint} For envpool, use an Envpool_ ID."
                )
            logger.warning(
                "%s ignores reset_mask, so with autoreset_mode=%r each env is a separate vector env, which is slow. %s",
                self.options.env_id,
                self.options.autoreset_mode.name.lower(),
                self._mode_hint,
            )

    def _check_options(self, envs: VectorEnv) -> None:
        options = self.options
        traits = self.traits()
        if options.batch_size not in (None, options.num_envs):
            require_capability("batch_size", options.env_id, traits)
        step_limit = inspection.get_step_limit(envs)
        if options.step_limit and options.step_limit > step_limit and self._route is not Route.PYTHON_ENVS:
            raise OptionError(
                f"max_episode_steps needs {options.step_limit} steps of {options.env_id}, which truncates its "
                f"episodes after {step_limit}. Build the vector env with a higher limit."
            )
        needs_partial_reset = {
            "max_episode_steps": options.step_limit not in (None, step_limit),
            "termination_fn": options.termination_fn is not None,
            "addl_repeat_count": options.addl_repeat_count > 0,
            "on_crash='restart'": options.on_crash == "restart" and options.autoreset_mode is AutoresetMode.NEXT_STEP,
        }
        for option_name, is_needed in needs_partial_reset.items():
            if is_needed:
                require_capability("partial_reset", options.env_id, traits, option_name)

    def traits(self) -> Traits:
        traits = Traits(spec=self._spec, route=self._route.value, per_env_id="a SyncVectorEnv")
        if self._route is Route.INSTANCE_PER_ENV:
            return dataclasses.replace(traits, has_own_threads=True, has_fields=False)
        traits = dataclasses.replace(traits, has_own_threads=True, mixes_splits=False, is_divisible=False)
        if self._route is Route.PYTHON_ENVS:
            return dataclasses.replace(traits, per_env_id="an ID with an entry_point")
        is_single_env = self.options.num_envs == 1
        return dataclasses.replace(
            traits,
            has_python_envs=False,
            returns_valid_arrays=True,
            has_fields=False,
            has_per_env_seed=False,
            supports_seed_list=False,
            supports_partial_step=is_single_env,
            supports_partial_reset=self._supports_reset_mask,
        )

    def make_batch(self, ranks: range, seeds: Sequence[int], threads: int) -> Batch:
        if self._route is Route.INSTANCE_PER_ENV:
            return EnvBatch(
                lambda rank: self._make_single_row_env(seeds[rank - ranks.start]), ranks, seeds, self.options
            )
        envs = self._take_envs(len(ranks), seeds[0])
        if self._route is Route.PYTHON_ENVS:
            return self._make_python_env_batch(envs, ranks, seeds)
        return _make_native_batch(envs, seeds[0])

    def _make_single_row_env(self, seed: int) -> gymnasium.Env:
        try:
            return SingleRowEnv(_make_native_batch(self._build_envs(1, seed), seed))
        except OptionError as error:
            raise OptionError(
                f"{self.options.env_id} ignores reset_mask and cannot be built with one env, so it cannot change its "
                f"autoreset mode. {self._mode_hint}"
            ) from error

    def _make_python_env_batch(self, envs: Any, ranks: range, seeds: Sequence[int]) -> Batch:
        """Step the Python envs of a `SyncVectorEnv` directly, which supports every feature."""
        unused_envs = dict(zip(ranks, envs.envs, strict=True))
        envs.closed = True  # The batch closes the Python envs.

        def take_env(rank: int) -> gymnasium.Env:
            # The batch requests an env twice if it has used the first one to measure the frame size.
            env = unused_envs.pop(rank) if rank in unused_envs else envs.env_fns[rank - ranks.start]()
            return replace_time_limit(env, self.options)

        def make_env(rank: int) -> gymnasium.Env:
            def create_env() -> gymnasium.Env:
                return take_env(rank)

            return RenderableEnvBuilder(self.options, create_env, False, None).build_env(create_env, {}, rank)

        return EnvBatch(make_env, ranks, seeds, self.options)

    def _take_envs(self, env_count: int, seed: int) -> VectorEnv:
        envs = self._spare_envs
        if envs is None or (env_count, seed) != self._spare_key:
            self._discard_spare_envs()
            return self._build_envs(env_count, seed)
        self._spare_envs = None
        self._close_spare_envs.detach()
        return envs

    def _discard_spare_envs(self) -> None:
        if self._spare_envs is not None:
            self._spare_envs = None
            self._close_spare_envs()

    def _build_envs(self, env_count: int, seed: int) -> VectorEnv:
        envs = self._call_creator(env_count, seed)
        batch_size = getattr(envs.unwrapped, "batch_size", None)
        if envs.num_envs != env_count:
            message = (
                f"returned {envs.num_envs} envs where {env_count} were requested. If its size is fixed, each task "
                f"needs {envs.num_envs} training envs, and as many validation envs or none: set num_envs."
            )
        elif isinstance(batch_size, int) and 0 < batch_size < env_count:
            message = f"returns only batch_size={batch_size} of its {env_count} envs per step. Remove its batch_size."
        else:
            return envs
        envs.close()
        raise OptionError(f"{self.options.env_id} {message}")

    def _call_creator(self, env_count: int, seed: int) -> VectorEnv:
        settings = deep_copy_value(self.kwargs)
        if self._spec is None:
            envs = self._creator(env_count, **settings)
        else:
            spec = dataclasses.replace(self._spec, vector_entry_point=self._creator)
            envs = gymnasium.make_vec(spec, env_count, "vector_entry_point", **self._get_run_settings(seed) | settings)
        if not isinstance(envs, VectorEnv):
            hint = (
                " Pass a function that makes a single env to vectorized()." if isinstance(envs, gymnasium.Env) else ""
            )
            raise OptionError(f"{self.options.env_id} must return a gymnasium.vector.VectorEnv, not {envs!r}.{hint}")
        return cartpole.add_reset_mask(envs) if cartpole.is_cartpole(envs) else envs

    def _get_run_settings(self, seed: int) -> dict[str, Any]:
        """Return the run's options that the `vector_entry_point` has parameters for."""
        assert self._spec
        options = self.options
        settings = {
            "seed": seed,  # Meta-World ignores the seed of a reset.
            "render_mode": "rgb_array" if options.renders or options.video_enabled else None,
            "max_episode_steps": options.step_limit,
        }
        parameters = inspect.signature(self._creator).parameters
        names = set(parameters) - ({"seed"} & self._spec.kwargs.keys())
        if options.render_mode and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            names.add("render_mode")
        if self._spec.max_episode_steps:
            names.add("max_episode_steps")
        return {name: value for name, value in settings.items() if name in names and value is not None}


def _make_native_batch(envs: VectorEnv, seed: int) -> VectorEnvBatch:
    batch_type = cartpole.CartPoleBatch if cartpole.is_cartpole(envs) else VectorEnvBatch
    return batch_type(envs, seed)


def _load_creator(spec: EnvSpec) -> Any:
    if not isinstance(spec.vector_entry_point, str):
        return spec.vector_entry_point
    try:
        return load_env_creator(spec.vector_entry_point)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise MissingDependency(f"Cannot load {spec.id}: {error}") from error
