"""Adapters from a vector env to the interfaces of PyTorch and of RL trainers, and from several agents to one.

Each function takes an env from `vectorized`, `train_test` or `from_vector_env`, which may be inside Gymnasium's vector
wrappers, and imports its library only when it is called.
"""

import importlib.util
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from gymnasium.vector import AutoresetMode, VectorEnv

from envfactory.adapters.flat_agents import FlatAgentsEnv
from envfactory.adapters.opponent import OpponentEnv
from envfactory.adapters.wrapped import make_view
from envfactory.core.agents import require_single_agent
from envfactory.core.errors import MissingDependency, OptionError
from envfactory.utils import trees
from envfactory.utils.vector_wrappers import list_wrappers
from envfactory.vector.env import FactoryVectorEnv
from envfactory.vector.single_agent_view import SingleAgentView

if TYPE_CHECKING:
    from envfactory.adapters.jax import JaxVectorEnv
    from envfactory.adapters.rsl_rl import RslRlVecEnv
    from envfactory.adapters.sb3 import SB3VecEnv
    from envfactory.adapters.tianshou import TianshouVectorEnv
    from envfactory.adapters.torch import TorchVectorEnv
    from envfactory.adapters.torchrl import TorchRLEnv

__all__ = ["add_opponent", "flatten_agents", "to_jax", "to_rsl_rl", "to_sb3", "to_tianshou", "to_torch", "to_torchrl"]


def to_torch(envs: VectorEnv, device: Any = None, dtype: Any = None) -> "TorchVectorEnv":
    """Wrap a vector env so that it accepts and returns PyTorch tensors.

    Without `dtype`, observations, rewards and flags keep their dtypes, and on the CPU share the memory of the arrays.
    `info["final_obs"]` is always present: it holds the final observation of each env whose episode ended, and the
    current observation of the others. The other info entries stay NumPy arrays.

    Args:
        envs: A vector env in any autoreset mode, with or without Gymnasium's vector wrappers.
        device: The device of the returned tensors. An integer is an accelerator index. None means the env's device
            with `engine="warp"`, and otherwise the CPU.
        dtype: A floating-point dtype, such as `torch.float32`, for the rewards and for the observations that are
            floats. Images and other integers keep their dtype.

    Returns:
        A Gymnasium vector wrapper. Its `vector_env` attribute is `envs`, and closing it closes `envs`.

    Raises:
        TypeError: If `envs` is not an envfactory vector env, or `dtype` is not a floating-point dtype.
        ValueError: If the observation space has no fixed size.
        ImportError: If PyTorch is not installed.

    Example:
        >>> import envfactory
        >>> with to_torch(envfactory.vectorized("Gym_CartPole-v1", num_envs=4)) as envs:  # doctest: +SKIP
        ...     obs, info = envs.reset()
        >>> obs.shape  # doctest: +SKIP
        torch.Size([4, 4])
    """
    _check_env_type("to_torch", envs)
    _check_fixed_size("to_torch", envs)
    _check_installed("to_torch", "torch")
    from envfactory.adapters.torch import TorchVectorEnv

    return TorchVectorEnv(envs, make_view(envs), device, dtype)


def to_sb3(envs: VectorEnv) -> "SB3VecEnv":
    """Adapt a vector env to Stable-Baselines3's `VecEnv`, which imitation also uses.

    The info of an episode's final step has `"terminal_observation"` and `"TimeLimit.truncated"`. Stacked images of
    shape (k, H, W, C) become (k * C, H, W).

    Args:
        envs: A vector env in the default autoreset mode, or in any mode inside Gymnasium's vector wrappers.

    Returns:
        A `VecEnv`. Its `vector_env` attribute is `envs`, and closing it closes `envs`.

    Raises:
        TypeError: If `envs` is not an envfactory vector env.
        ValueError: If `envs` has another autoreset mode, or has both training and validation envs.
        ImportError: If Stable-Baselines3 is not installed.

    Example:
        >>> import envfactory
        >>> from stable_baselines3 import PPO  # doctest: +SKIP
        >>> with envfactory.vectorized("Gym_CartPole-v1", num_envs=4) as envs:  # doctest: +SKIP
        ...     model = PPO("MlpPolicy", to_sb3(envs), n_steps=32).learn(128)
    """
    _check_env_type("to_sb3", envs)
    _check_host_arrays("to_sb3", envs)
    _check_trainer_requirements("to_sb3", envs, "stable_baselines3")
    from envfactory.adapters.sb3 import SB3VecEnv

    return SB3VecEnv(envs)


def to_tianshou(envs: VectorEnv) -> "TianshouVectorEnv":
    """Adapt a vector env to tianshou's `BaseVectorEnv`, for use with its `Collector`.

    The collector resets each env whose episode ended. Until then, a step of that env repeats its final step with
    reward 0. `AsyncCollector` is not supported.

    Args:
        envs: A vector env in the default autoreset mode, or in any mode inside Gymnasium's vector wrappers.

    Returns:
        A `BaseVectorEnv`. Its `vector_env` attribute is `envs`, and closing it closes `envs`.

    Raises:
        TypeError: If `envs` is not an envfactory vector env.
        ValueError: If `envs` has another autoreset mode, both training and validation envs, or Tuple observations.
        ImportError: If tianshou is not installed.

    Example:
        >>> import envfactory
        >>> with envfactory.vectorized("Gym_CartPole-v1", num_envs=4) as envs:  # doctest: +SKIP
        ...     obs, infos = to_tianshou(envs).reset()
        >>> obs.shape  # doctest: +SKIP
        (4, 4)
    """
    _check_env_type("to_tianshou", envs)
    _check_host_arrays("to_tianshou", envs)
    _check_trainer_requirements("to_tianshou", envs, "tianshou")
    from envfactory.adapters.tianshou import TianshouVectorEnv

    return TianshouVectorEnv(envs)


def to_torchrl(envs: VectorEnv, info_keys: Iterable[str] | None = None) -> "TorchRLEnv":
    """Adapt a vector env to TorchRL's `EnvBase`, with one batch dimension.

    An array observation has the key `"observation"`, and a Dict observation keeps its keys. Discrete actions are
    indices, not one-hot vectors. Where `"game_over"` is True, `"game_score"` and `"game_length"` hold the raw return
    and the length of the episode, which on Atari includes all lives. Numeric info entries keep their keys.

    Args:
        envs: A vector env in the default autoreset mode, or in any mode inside Gymnasium's vector wrappers.
        info_keys: The info entries to return. None selects all numeric ones. Unless it is empty, one more env is
            built, stepped twice and closed, to find their shapes.

    Returns:
        An `EnvBase`. Its `vector_env` attribute is `envs`, and closing it closes `envs`.

    Raises:
        TypeError: If `envs` is not an envfactory vector env.
        ValueError: If `envs` has another autoreset mode or both training and validation envs, if a space is a Tuple
            or a discrete space that does not start at 0, or if an observation key is reserved, such as `"reward"`.
        ImportError: If TorchRL is not installed.

    Example:
        >>> import envfactory
        >>> with envfactory.vectorized("Gym_CartPole-v1", num_envs=4) as envs:  # doctest: +SKIP
        ...     rollout = to_torchrl(envs).rollout(20, break_when_any_done=False)
        >>> rollout.shape  # doctest: +SKIP
        torch.Size([4, 20])
    """
    _check_env_type("to_torchrl", envs)
    _check_trainer_requirements("to_torchrl", envs, "torchrl")
    from envfactory.adapters.torchrl import TorchRLEnv

    return TorchRLEnv(envs, info_keys)


def to_rsl_rl(envs: VectorEnv, device: Any = None) -> "RslRlVecEnv":
    """Adapt a vector env to rsl_rl's `VecEnv`.

    An array observation is the group `"policy"`, and each key of a Dict observation is a group. Observations and
    rewards are float32, and actions are clipped to their bounds. The extras have `"time_outs"`, `"final_obs"` and,
    when episodes end, their statistics in `"log"`.

    Args:
        envs: A vector env in the default autoreset mode, or in any mode inside Gymnasium's vector wrappers.
        device: As in `to_torch`.

    Returns:
        A `VecEnv`, which resets `envs` when its observations are first requested. Its `vector_env` attribute is
        `envs`, and closing it closes `envs`.

    Raises:
        TypeError: If `envs` is not an envfactory vector env.
        ValueError: If `envs` has another autoreset mode, both training and validation envs, actions that are not a
            Box of floats, or observations that are neither an array nor a Dict of arrays.
        ImportError: If rsl_rl is not installed.

    Example:
        >>> import envfactory
        >>> with envfactory.vectorized("Gym_Pendulum-v1", num_envs=4) as envs:  # doctest: +SKIP
        ...     obs = to_rsl_rl(envs).get_observations()
        >>> obs["policy"].shape  # doctest: +SKIP
        torch.Size([4, 3])
    """
    _check_env_type("to_rsl_rl", envs)
    _check_trainer_requirements("to_rsl_rl", envs, "rsl_rl")
    _check_fixed_size("to_rsl_rl", envs)
    from envfactory.adapters.rsl_rl import RslRlVecEnv

    return RslRlVecEnv(envs, device)


def to_jax(envs: VectorEnv, info_keys: Iterable[str] | None = None) -> "JaxVectorEnv":
    """Wrap a vector env so that `reset` and `step` take and return JAX arrays, also inside `jit` and `lax.scan`.

    The envs still run on the CPU, and calls take effect in program order. The info has the same entries at every
    step: `"final_obs"` as in `to_torch`, `"episode"` with `"r"` and `"l"`, their masks, the numeric entries of the
    envs, and `"final_info"` with the same entries from before a reset.

    Args:
        envs: A vector env in any autoreset mode, with or without Gymnasium's vector wrappers.
        info_keys: As in `to_torchrl`.

    Returns:
        A Gymnasium vector wrapper. Its `vector_env` attribute is `envs`, and closing it closes `envs`.

    Raises:
        TypeError: If `envs` is not an envfactory vector env.
        ValueError: If a space has no fixed size, or `envs` has `engine="warp"`.
        ImportError: If JAX is not installed.

    Example:
        >>> import envfactory
        >>> import jax  # doctest: +SKIP
        >>> with to_jax(envfactory.vectorized("Gym_CartPole-v1", num_envs=4)) as envs:  # doctest: +SKIP
        ...     obs, info = envs.reset()
        ...     obs, rewards = jax.lax.scan(lambda obs, _: envs.step((obs[:, 2] > 0) * 1)[:2], obs, length=20)
        >>> rewards.shape  # doctest: +SKIP
        (20, 4)
    """
    _check_env_type("to_jax", envs)
    _check_fixed_size("to_jax", envs)
    _check_host_arrays("to_jax", envs)
    _check_installed("to_jax", "jax")
    from envfactory.adapters.jax import JaxVectorEnv

    return JaxVectorEnv(envs, info_keys)


def flatten_agents(envs: VectorEnv) -> FlatAgentsEnv:
    """Give each agent of a multi-agent env its own row, so that a single-agent trainer learns one shared policy.

    Row `env_id * len(envs.agents) + index` is that agent of that env. Unequal spaces are padded to one space, and a
    shared sensor such as `state` is repeated. A row's episode ends when its agent's does. Until the env is reset, the
    row then runs a separate episode with no reward, whose steps have `info["is_padding"]`.

    Args:
        envs: An env with simultaneous moves, in the default autoreset mode.

    Returns:
        A Gymnasium vector env, which the other adapters and `evaluate` take. Closing it closes `envs`.

    Raises:
        TypeError: If `envs` is not an envfactory vector env.
        ValueError: If `envs` has a single agent, is turn-based, has another autoreset mode or records rollouts.

    Example:
        >>> import envfactory
        >>> with flatten_agents(envfactory.vectorized("PettingZoo_mpe2.simple_spread_v4", num_envs=2)) as envs:
        ...     obs, info = envs.reset()
        >>> obs.shape
        (6, 18)
    """
    return FlatAgentsEnv(_make_multi_agent_view("flatten_agents", envs))


def add_opponent(envs: VectorEnv, policy: Callable[[Any], Any], seat: int | str | None = None) -> OpponentEnv:
    """Let `policy` play all seats but the learner's, which makes a multi-agent env a single-agent one.

    A step applies the learner's action, and then the opponent's until the learner acts again or the game ends. Its
    reward is the sum of the learner's rewards over those moves. `info["seat"]` is the learner's index in `envs.agents`.

    Args:
        envs: A turn-based env or one with simultaneous moves, in any autoreset mode.
        policy: A function `policy(obs) -> actions` of NumPy arrays, in the learner's spaces. It gets one row for each
            seat that has to move, so the number of rows varies. The result's `set_opponent` replaces it.
        seat: The learner's agent, as a name or an index. With None, each env's learner moves to the next seat after
            each game, and the envs start at different seats.

    Returns:
        A Gymnasium vector env, which the other adapters and `evaluate` take. Closing it closes `envs`.

    Raises:
        TypeError: If `envs` is not an envfactory vector env, or `policy` is not callable.
        ValueError: If `envs` has a single agent or records rollouts, or `seat` is not one of its agents.

    Example:
        >>> import envfactory
        >>> games = envfactory.vectorized("Envpool_TicTacToe-v1", num_envs=2, sensors=["DEFAULT", "action_mask"])
        >>> with add_opponent(games, lambda obs: obs["action_mask"].argmax(axis=1)) as envs:
        ...     obs, info = envs.reset()
        >>> info["seat"].tolist()
        [0, 1]
    """
    return OpponentEnv(_make_multi_agent_view("add_opponent", envs), policy, seat)


def _make_multi_agent_view(adapter_name: str, envs: VectorEnv) -> Any:
    _check_env_type(adapter_name, envs)
    _check_fixed_size(adapter_name, envs)
    view = make_view(envs)
    if not view.agents:
        raise OptionError(f"{adapter_name} needs a multi-agent env, but {envs!r} has a single agent. Use it directly.")
    if view.options.record_rollouts:
        raise OptionError(f"{adapter_name} cannot divide a rollout among the agents. Remove record_rollouts.")
    return view


def _check_trainer_requirements(adapter_name: str, envs: VectorEnv, module_name: str) -> None:
    base_envs: Any = envs.unwrapped
    require_single_agent(base_envs.agent_layout, adapter_name, "Pass it through flatten_agents or add_opponent first.")
    if isinstance(envs, FactoryVectorEnv) and envs.autoreset_mode is not AutoresetMode.SAME_STEP:
        raise OptionError(f"{adapter_name} needs the default autoreset mode. Remove the autoreset_mode argument.")
    if base_envs.is_validation.any() and not base_envs.is_validation.all():
        raise OptionError(
            f"{adapter_name} does not support a vector env with both training and validation envs, because the trainer "
            "would learn from the validation envs. Create two vector envs with envfactory.train_test, and adapt each."
        )
    _check_installed(adapter_name, module_name)


def _check_env_type(adapter_name: str, envs: object) -> None:
    if not (isinstance(envs, VectorEnv) and isinstance(envs.unwrapped, FactoryVectorEnv | SingleAgentView)):
        hint = " Build another library's vector env with from_vector_env." if isinstance(envs, VectorEnv) else ""
        raise TypeError(f"{adapter_name} takes one env from vectorized() or train_test(). Got {envs!r}.{hint}")
    for wrapper in list_wrappers(envs):
        # Gymnasium's class is compared by name, because importing it needs an optional package.
        class_names = [cls.__name__ for cls in type(wrapper).__mro__]
        if "ArrayConversion" in class_names or hasattr(type(wrapper), "adapt_policy"):
            raise TypeError(
                f"{adapter_name} converts the arrays itself, so it takes an env that is not wrapped in "
                f"{class_names[0]}. Pass the env inside that wrapper."
            )


def _check_fixed_size(adapter_name: str, envs: VectorEnv) -> None:
    if not trees.has_fixed_size(envs.single_observation_space):
        raise OptionError(
            f"{adapter_name} needs observations of a fixed size, but got {envs.single_observation_space}. "
            "Encode or remove the variable-size subspaces with preprocessing_fn."
        )


def _check_host_arrays(adapter_name: str, envs: Any) -> None:
    if envs.unwrapped.device:
        raise OptionError(
            f"{adapter_name} needs NumPy arrays, and engine='warp' returns PyTorch tensors. Use to_torch, to_torchrl "
            "or to_rsl_rl, or remove the engine argument."
        )


def _check_installed(adapter_name: str, module_name: str) -> None:
    if importlib.util.find_spec(module_name) is None:
        package_name = "rsl-rl-lib" if module_name == "rsl_rl" else module_name.replace("_", "-")
        raise MissingDependency(f"{adapter_name} needs the module {module_name}. Run: pip install {package_name}")
