"""The cartpole tasks of MuJoCo Playground and mjlab, for `envfactory bench gpu`.

This file runs in the peer's interpreter, so it does not import envfactory.
"""

import io
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np


class PeerServer:
    """Creates one peer's envs, and steps them on request."""

    def start(self, peer: str, settings: dict[str, Any]) -> None:
        """Call the builder of `peer` with `settings`, and compile its step."""
        builder: Any = {"mujoco_playground": build_playground, "mjlab": build_mjlab}[peer]
        sys.stdout = io.StringIO()  # Both peers print a line per kernel.
        self._run_steps = builder(**settings)
        self._run_steps()
        self._run_steps()  # JAX compiles again if the first call has changed the state's types.

    def run_steps(self) -> None:
        """Take `step_count` steps, and wait for the device to finish them."""
        self._run_steps()

    def close(self) -> None:
        vars(self).pop("_run_steps", None)


def _write_options(model: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        setattr(model.opt, name, value)


def build_playground(
    actions: np.ndarray,
    options: dict[str, Any],
    episode_length: int,
    step_count: int,
    device: str,
    implementation: str,
    scan: bool,
) -> Callable[[], None]:
    """Return a function that takes `step_count` steps of Playground's CartpoleBalance, wrapped as for training.

    Args:
        actions: The action batches, which are applied in a cycle.
        options: The values of the fields of `model.opt`.
        episode_length: The number of steps per episode.
        step_count: The number of steps per call.
        device: "cpu" or "cuda:N".
        implementation: MJX's physics: "jax" or "warp".
        scan: Whether all steps of a call are one `lax.scan`, as in Brax's trainers. Otherwise Python calls each step.
    """
    from mujoco_playground import dm_control_suite, wrapper  # isort: skip  # First, so that an ImportError names it.
    import jax
    from mujoco import mjx

    class Cartpole(dm_control_suite.cartpole.Balance):
        mjx_model = None  # Replaces a read-only property.

    platform, _, index = device.partition(":")
    jax_device = jax.devices(platform)[int(index or 0)]
    jax.config.update("jax_default_device", jax_device)
    env = Cartpole(swing_up=False, sparse=False, config_overrides={"impl": implementation})
    _write_options(env.mj_model, options)
    env.mjx_model = mjx.put_model(env.mj_model, device=jax_device, impl=implementation)
    envs = wrapper.wrap_for_brax_training(env, episode_length)

    def step(carry: Any, device_actions: Any) -> Any:
        # The action is selected on the device, because Warp captures a graph for each new address of an input.
        state, step_index = carry
        return envs.step(state, device_actions[step_index]), (step_index + 1) % len(actions)

    def scan_steps(carry: Any, device_actions: Any) -> Any:
        def take_step(carry: Any, _: None) -> Any:
            state, step_index = step(carry, device_actions)
            return (state, step_index), (state.obs, state.reward, state.done)

        return jax.lax.scan(take_step, carry, length=step_count)

    compiled_step = jax.jit(scan_steps if scan else step, donate_argnums=0)
    device_actions = jax.numpy.array(actions)
    keys = jax.random.split(jax.random.PRNGKey(0), actions.shape[1])
    carry = (jax.jit(envs.reset)(keys), jax.numpy.int32(0))

    def run_steps() -> None:
        nonlocal carry
        if scan:
            carry, _ = compiled_step(carry, device_actions)
        else:
            for _ in range(step_count):
                carry = compiled_step(carry, device_actions)
        carry[0].obs.block_until_ready()

    return run_steps


def build_mjlab(
    actions: np.ndarray, options: dict[str, Any], episode_length: int, step_count: int, device: str
) -> Callable[[], None]:
    """Return a function that takes `step_count` steps of mjlab's cartpole. See `build_playground` for the arguments."""
    from mjlab.envs import ManagerBasedRlEnv  # isort: skip  # First, so that an ImportError names it.
    import torch
    import warp
    from mjlab.sim import MujocoCfg
    from mjlab.tasks.cartpole import cartpole_balance_env_cfg

    class PhysicsConfig(MujocoCfg):
        def apply(self, model: Any) -> None:  # MujocoCfg has no name for RK4.
            _write_options(model, options)

    config = cartpole_balance_env_cfg()
    config.scene.num_envs = actions.shape[1]
    config.sim.mujoco = PhysicsConfig(timestep=options["timestep"])
    config.sim.nconmax = 1  # The task has no contacts, and one joint limit.
    config.sim.njmax = 2
    config.decimation = 1
    config.episode_length_s = episode_length * options["timestep"]
    del config.observations["critic"]  # A copy of the actor's observation, which the other envs do not compute.
    envs = ManagerBasedRlEnv(config, device)
    envs.reset()
    device_actions = itertools.cycle(torch.tensor(actions, device=device))

    def run_steps() -> None:
        for _ in range(step_count):
            envs.step(next(device_actions))
        warp.synchronize_device(device)

    return run_steps
