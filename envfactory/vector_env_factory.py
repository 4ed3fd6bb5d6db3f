"""The entry point for other libraries' vector envs: `from_vector_env`."""

import inspect
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv

from envfactory.config.validation import get_display_name
from envfactory.factory import vectorized
from envfactory.registry import VectorEnvFunction
from envfactory.vector.env import FactoryVectorEnv


def from_vector_env(
    fn: Callable[..., VectorEnv], seed: int | None = None, num_envs: int | None = None, **options: Any
) -> FactoryVectorEnv:
    """Run a Gymnasium vector env with envfactory's logs, videos, normalization, transforms and autoreset modes.

    See docs/vector_envs.md for what each type of vector env supports.

    Args:
        fn: `fn(num_envs, **env_specific_kwargs)` returns a new `gymnasium.vector.VectorEnv`, in any autoreset mode.
            It may also be called with 2 envs, to test whether the env implements `options["reset_mask"]` and `seed`.
        seed: The seed of the env's first reset. `None` draws a seed.
        num_envs: The number of sub-environments. `None` means 1.
        **options: Other arguments of `vectorized`.

    Returns:
        The same type of vector env as `vectorized`. Closing it closes the env from `fn`.

    Raises:
        TypeError: `fn` is not a function of `num_envs`, or an argument is unknown or has the wrong type.
        ValueError: `fn` returns no vector env of that size, or the env does not support an option.
        EnvError: `fn` raised an exception.

    Example:
        >>> import gymnasium
        >>> with from_vector_env(lambda n: gymnasium.make_vec("CartPole-v1", n), seed=0, num_envs=256) as envs:
        ...     obs, info = envs.reset()
        ...     obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
        >>> obs.shape
        (256, 4)
    """
    _check_function(fn)
    env_id = VectorEnvFunction(fn)
    env_id.__name__ = get_display_name(fn)  # type: ignore[attr-defined]
    return vectorized(env_id, seed, num_envs=num_envs, **options)


def _check_function(fn: Any) -> None:
    message = (
        "fn must be a function from num_envs to a new vector env, such as "
        f"lambda num_envs: gymnasium.make_vec('CartPole-v1', num_envs), not {fn!r}."
    )
    if not callable(fn):
        raise TypeError(message)
    try:
        inspect.signature(fn).bind_partial(1)
    except TypeError:
        raise TypeError(message) from None
    except ValueError:  # Native functions have no signature.
        pass
