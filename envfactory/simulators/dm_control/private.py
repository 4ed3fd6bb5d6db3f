"""All access to private names of dm_control."""

from typing import Any


def get_substep_count(env: Any) -> int:
    """Return the number of physics steps in one step of a `control.Environment`."""
    return env._n_sub_steps


def get_step_limit(env: Any) -> float:
    """Return the step count at which a `control.Environment` ends its episode. It can be fractional or infinite."""
    return env._step_limit


def set_progress(env: Any, step_count: int, limit: float) -> None:
    """Prepare a `control.Environment` for the next step of an episode that ends after `limit` steps."""
    env._step_count = step_count
    env._step_limit = limit
    env._reset_next_step = False


def get_step_count(env: Any) -> int:
    """Return the steps that a `control.Environment` has taken in its episode."""
    return env._step_count


def get_step_methods(physics: Any) -> tuple[Any, ...]:
    """Return `Physics.step` and the methods that it calls."""
    return physics.step, physics._step_with_up_to_date_position_velocity, physics.check_invalid_state


def reduce_field_indexer(indexer: Any) -> tuple[Any, ...]:
    """Pickle a field of `physics.named` as a copy. By default, its `__getattr__` recurses forever when it is loaded."""
    return _build_field_indexer, (type(indexer), indexer._field_name, indexer._field.copy(), indexer._axes)


def _build_field_indexer(cls: Any, name: str, values: Any, axes: Any) -> Any:
    indexer = cls.__new__(cls)
    indexer._field_name = name
    indexer._field = values
    indexer._axes = axes
    return indexer


def reduce_struct_indexer(indexer: Any) -> tuple[Any, ...]:
    """Pickle `physics.named.data` or `physics.named.model` by value.

    Its arrays are attributes of its class, which cloudpickle would share between all copies from the same physics.
    """
    from dm_control.mujoco.index import make_struct_indexer

    return make_struct_indexer, (indexer._asdict(),)


def get_constant(owner: Any, name: str) -> Any:
    """Return a private constant of a task's module, class or instance, such as `STAND_HEIGHT` or `move_speed`."""
    return getattr(owner, f"_{name}")
