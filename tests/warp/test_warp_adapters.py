"""The adapters over engine="warp": those for PyTorch keep its tensors on the device, and the others reject it."""

import warnings

import pytest
import torch
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers.vector import TransformObservation, TransformReward
from warp_support import DEVICE, assert_trees_close, make_warp_envs, to_arrays
from warp_tasks import Reach

import envfactory
from envfactory.adapters import to_jax, to_rsl_rl, to_sb3, to_tianshou, to_torch, to_torchrl
from envfactory.utils import trees

with warnings.catch_warnings(action="ignore"):  # TorchRL subclasses its own deprecated classes on import.
    pytest.importorskip("torchrl.collectors")
    pytest.importorskip("rsl_rl")

STEP_COUNT = 12
OPTIONS = {"termination_fn": lambda step: step.action[:, 0] > 0.7}


def get_actions(device):
    return (torch.rand(STEP_COUNT, 4, 2, generator=torch.Generator().manual_seed(0)) * 2 - 1).to(device)


def run_torch(envs, device):
    envs = to_torch(envs, dtype=torch.float32)
    results = [envs.reset()[0]]
    for actions in get_actions(device):
        *columns, info = envs.step(actions)
        results += [*columns, info["final_obs"]]
    return tuple(results)


def run_rsl_rl(envs, device):
    adapter = to_rsl_rl(envs)
    adapter.episode_length_buf = torch.tensor([0, 2, 4, 6])
    results = []
    for actions in get_actions(device):
        with torch.inference_mode():
            obs, rewards, dones, extras = adapter.step(actions)
        results += [obs.to_dict(), rewards, dones, extras["time_outs"], extras["final_obs"].to_dict()]
    return tuple(results)


def run_torchrl(envs, device):
    actions = iter(get_actions(device))
    rollout = to_torchrl(envs, info_keys=["height"]).rollout(
        STEP_COUNT, lambda tensordict: tensordict.set("action", next(actions)), break_when_any_done=False
    )
    assert rollout["next", "done"].any()
    return rollout.exclude("height").to_dict()


def wrap_envs(envs):
    return TransformReward(TransformObservation(envs, lambda obs: trees.map_leaves(abs, obs)), lambda reward: -reward)


@pytest.mark.parametrize("run_adapter", [run_torch, run_rsl_rl, run_torchrl])
@pytest.mark.parametrize(
    ("mode", "wrap"), [("same_step", lambda envs: envs), ("same_step", VectorWrapper), ("next_step", wrap_envs)]
)
def test_results_equal_those_on_mujoco(run_adapter, mode, wrap):
    with make_warp_envs(Reach, autoreset_mode=mode, **OPTIONS) as envs:
        actual = run_adapter(wrap(envs), DEVICE)
    with envfactory.vectorized(Reach, seed=0, num_envs=4, autoreset_mode=mode, **OPTIONS) as envs:
        expected = run_adapter(wrap(envs), "cpu")
    assert {leaf.device.type for leaf in trees.iterate_leaves(actual)} == {DEVICE}
    assert_trees_close(to_arrays(actual), to_arrays(expected))


@pytest.mark.parametrize("adapt", [to_torch, to_rsl_rl])
def test_evaluate(adapt):
    with make_warp_envs(Reach) as envs:
        result = envfactory.evaluate(adapt(envs), lambda obs: torch.zeros(4, 2, device=DEVICE), 6, seed=0)
        expected = envfactory.evaluate(envs, lambda obs: torch.zeros(4, 2, device=DEVICE), 6, seed=0)
    assert result.returns.tolist() == pytest.approx(expected.returns.tolist(), abs=1e-3)


@pytest.mark.skipif(DEVICE == "cpu", reason="It needs a GPU.")
@pytest.mark.parametrize("adapter_name", ["to_torch", "to_rsl_rl", "to_torchrl"])
def test_adapter_adds_no_wait_for_the_gpu(adapter_name):
    with make_warp_envs(Reach) as envs:
        adapter = getattr(envfactory.adapters, adapter_name)(envs)
        first_result = adapter.reset()
        actions = torch.ones(4, 2, device=DEVICE)
        step_input = first_result.set("action", actions) if adapter_name == "to_torchrl" else actions
        step_count = Reach.max_episode_steps
        for _ in range(step_count):
            adapter.step(step_input)
        adapter.reset()
        with warnings.catch_warnings(record=True, action="always") as records:
            torch.cuda.set_sync_debug_mode("warn")
            for _ in range(step_count):
                adapter.step(step_input)
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(record.message) for record in records) == step_count


@pytest.mark.parametrize("adapt", [to_sb3, to_tianshou, to_jax])
def test_numpy_adapters_name_the_alternative(adapt):
    with make_warp_envs(Reach) as envs, pytest.raises(ValueError, match="Use to_torch, to_torchrl or to_rsl_rl"):
        adapt(envs)
