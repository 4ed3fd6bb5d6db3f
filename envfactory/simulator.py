"""The base class of simulators: it describes a task and builds its envs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from gymnasium import Env

from envfactory.config.options import Options
from envfactory.core.batch import Batch
from envfactory.core.traits import DECLARABLE_TRAITS, Traits
from envfactory.single_env.env_batch import EnvBatch
from envfactory.utils.names import check_keys, match_scenario


class Simulator:
    """One scenario of a simulator, with the options of a run.

    A subclass defines `scenarios`, and either `make_env` or, if it vectorizes itself, `make_batch`. An instance is
    created in the main process and pickled to the workers, so the constructor must only validate the request, and
    not start an engine. See docs/plugins.md.

    Args:
        scenario: The part of the ID after the simulator's name, as the user typed it.
        options: The validated arguments of `vectorized`.

    Attributes:
        name: The first part of the simulator's IDs. The registry sets it.
        namespace: The prefix of `scenario` in the ID, if that selects a different task.
        defaults: The keys that `env_specific_kwargs` may have, with their default values.
        scenario: The matching entry of `scenarios()`.
        options: The validated arguments of `vectorized`.
        kwargs: `defaults`, updated with `env_specific_kwargs`.

    Raises:
        ValueError: `scenario` or a key of `env_specific_kwargs` is unknown.

    Example:
        >>> import gymnasium, envfactory
        >>> class Moon(envfactory.Simulator):
        ...     defaults = {"gravity": 1.6}
        ...
        ...     @classmethod
        ...     def scenarios(cls):
        ...         return ["Pendulum"]
        ...
        ...     def make_env(self, rank):
        ...         limit = -1 if self.options.max_episode_steps else 200
        ...         return gymnasium.make("Pendulum-v1", g=self.kwargs["gravity"], max_episode_steps=limit)
        >>> envfactory.register("Moon", Moon)
        >>> with envfactory.vectorized("Moon_Pendulum", num_envs=2, backend="inline") as envs:
        ...     envs.get_attr("g")
        (1.6, 1.6)
    """

    name: str
    namespace = ""
    defaults: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def create_for_task(cls, scenario: Any, options: Options) -> "Simulator":
        """Return the simulator for a request. An override may delegate some tasks or options to another engine."""
        return cls(scenario, options)

    def __init__(self, scenario: str, options: Options) -> None:
        self.name = self.name  # The registry sets it on the class, and a worker that imports the class would lack it.
        self.options = options
        self.scenario = self.resolve_scenario(scenario)
        self.kwargs = self.resolve_settings(options.env_specific_kwargs)

    @classmethod
    def scenarios(cls) -> list[str]:
        """Return the names that may follow `simulator_` in an ID."""
        raise NotImplementedError

    def resolve_scenario(self, scenario: str) -> str:
        """Return the entry of `scenarios()` that matches `scenario`, ignoring letter case and separators."""
        return match_scenario(scenario, self.scenarios(), self.name)

    def get_default_settings(self) -> Mapping[str, Any]:
        """Return `defaults`. Override it if they depend on the scenario."""
        return self.defaults

    def resolve_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the value of `self.kwargs`: the defaults, updated with the validated `env_specific_kwargs`."""
        default_settings = self.get_default_settings()
        check_keys(settings, default_settings, f"env_specific_kwargs of {self.options.env_id}")
        return {**default_settings, **settings}

    def traits(self) -> Traits:
        """Return the task's capabilities. The default reads the attributes named in `DECLARABLE_TRAITS`."""
        fields = {name: getattr(self, name) for name in DECLARABLE_TRAITS if hasattr(self, name)}
        if type(self).make_batch is not Simulator.make_batch:
            fields |= {"has_own_threads": True, "has_python_envs": False, "route": "batched", "mixes_splits": False}
        return Traits(**fields)

    def clips_rewards(self, rank: int) -> bool:
        """Return whether the env of `rank` returns only the sign of each step's reward."""
        return False

    def make_env(self, rank: int) -> Env:
        """Build one env. If `options.max_episode_steps` is set, the env must have no time limit of its own.

        Args:
            rank: The index of the env in the run.

        Returns:
            A new env that has not been reset.
        """
        raise NotImplementedError

    def make_batch(self, ranks: range, seeds: Sequence[int], threads: int) -> Batch:
        """Build several envs. Override this instead of `make_env` if the simulator vectorizes itself.

        Args:
            ranks: The indices of the envs in the run.
            seeds: The initial seed of each env.
            threads: The number of threads that the batch may use.

        Returns:
            A batch with one row per rank.
        """
        return self.make_single_envs(lambda rank: self, ranks, seeds, threads)

    def make_single_envs(
        self, get_simulator: Callable[[int], Self], ranks: range, seeds: Sequence[int], threads: int
    ) -> Batch:
        """Return a batch of Python envs, each built by `get_simulator(rank)`, which has that env's settings."""
        return EnvBatch(lambda rank: get_simulator(rank).make_env(rank), ranks, seeds, self.options)
