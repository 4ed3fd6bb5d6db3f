"""The capabilities and resource needs of a task, with the options of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gymnasium.envs.registration import EnvSpec


@dataclass(frozen=True)
class Traits:
    """Everything that is known about a task before its envs exist. `Simulator.traits` returns it."""

    has_own_threads: bool = False
    """Whether one batch uses several cores by itself, so that it needs no worker processes."""
    has_python_envs: bool = True
    """Whether each env is a `gymnasium.Env` in the batch's process. Otherwise results are checked per batch."""
    returns_valid_arrays: bool = False
    """Whether a batch returns only new arrays of the declared shapes and dtypes, which need no check and no copy."""
    has_per_env_seed: bool = True
    """Whether a reset can seed some envs and not others."""
    supports_seed_list: bool = True
    """Whether each env takes any seed. Otherwise the batch takes one seed, which is that of its first env."""
    supports_partial_step: bool = True
    """Whether some envs can step while the others stay unchanged."""
    supports_partial_reset: bool = True
    """Whether some envs can be reset at any time while the others stay unchanged."""
    is_divisible: bool = True
    """Whether the envs of one task and split may be divided among several batches."""
    has_fields: bool = True
    """Whether each env has attributes that `randomize` can assign and that a sensor with `fields` can read."""
    supports_reset_options: bool = True
    """Whether the envs read the `options` of a reset. The user's `wrappers` always may."""
    route: str = "one env per rank"
    """Text for users: how the task is run and, if a faster implementation was not used, why."""
    per_env_id: str = "a Gym_ ID"
    """For a batched task: the ID that error messages suggest for features that need Python envs."""
    mixes_splits: bool = True
    """Whether one batch may hold both training and validation envs."""
    mixes_settings: bool = False
    """For a batched task: whether `make_single_envs` returns one batch for envs with different settings."""
    steps_in_background: bool = False
    """Whether `begin_advance` starts the step, so that several batches can overlap without worker processes."""
    repeats_natively: bool = False
    """Whether `advance` itself applies each action `options.repeat` times."""

    spec: EnvSpec | None = None
    """The task's Gymnasium registration, if it has one."""
    sensor_names: Sequence[str] | None = None
    """All sensor names, if they are known without building an env. An unknown name is then rejected early."""
    default_obs_is_dict: bool = False
    """Whether the default observation is a Dict. It is read only if `sensor_names` is set."""
    frame_stack: int = 0
    """The number of default observations to stack if the argument `frame_stack` is None."""
    logged_info: Sequence[str] | Mapping[str, str] = ()
    """The numeric info entries that are added to the episode log: their keys, or a dict from key to aggregate."""

    safe_in_caller: bool = False
    """Whether the main process may run some envs alongside the workers: they never crash, render or start processes."""
    needs_worker: bool = False
    """Whether a failure in an env terminates its process, so that no env should run in the main process."""
    process_per_env: bool = False
    """Whether each env needs a separate process."""
    step_cost: float = 1e-3
    """The approximate CPU seconds per env step. Very cheap envs get fewer workers, to save communication."""
    serial_step_cost: float | None = None
    """For a batched task on CPU threads: the seconds per env step that only worker processes can parallelize."""
    memory_per_env: int = 0
    """The minimum bytes of memory per env. A request that exceeds the memory limit is rejected."""

    device: str | None = None
    """The PyTorch device, if observations and actions are tensors. See `pipeline/device_step.py`."""

    @property
    def has_host_arrays(self) -> bool:
        """Whether observations and actions are NumPy arrays."""
        return self.device is None


DECLARABLE_TRAITS = (
    "frame_stack",
    "logged_info",
    "safe_in_caller",
    "needs_worker",
    "process_per_env",
    "step_cost",
    "memory_per_env",
)
"""The traits that a plug-in may declare as attributes of its simulator."""
