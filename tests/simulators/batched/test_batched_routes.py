"""A configuration that cannot be batched exactly gets one Python env per rank, and `options.route` gives the reason."""

import ctypes
import dataclasses
import functools
import os
import sys

import gymnasium
import pytest
from batched_support import (
    IGNORE_LIBRARY_WARNINGS,
    assert_same_bytes,
    compare_rollouts,
    get_route,
    make_env_pair,
    parametrize_env_ids,
)
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, acrobot, pendulum, utils
from support import run_script, skip_if_missing

import envfactory
from envfactory.cli import main
from envfactory.simulators.gymnasium.tasks import classic_control

pytestmark = IGNORE_LIBRARY_WARNINGS


def run_and_get_route(env_id, num_envs=8, **options):
    with envfactory.vectorized(env_id, 0, num_envs, backend="inline", **options) as envs:
        envs.reset()
        envs.step(envs.action_space.sample())
        return get_route(envs)


def test_route_names_reason_for_python_envs():
    assert run_and_get_route("Gym_CartPole-v1") == "batched"
    assert "wrappers" in run_and_get_route("Gym_CartPole-v1", wrappers=[lambda env, rank: env])
    assert "num_envs is 1, and batching needs at least 3" in run_and_get_route("Gym_CartPole-v1", 1)
    assert run_and_get_route("Gym_FrozenLake-v1") == "one env per rank, because its class has no batched version"


@parametrize_env_ids("Gym_Pendulum-v1", "dm_reacher.easy")
def test_render_mode_keeps_batch_in_main_process(env_id):
    with make_env_pair(env_id, backend="auto", render_mode="rgb_array") as (batched, reference):
        assert get_route(batched) == "batched"
        assert set(batched.apply(lambda env: os.getpid(), [0])) == {os.getpid()}
        assert_same_bytes(batched.reset(), reference.reset())
        assert_same_bytes(batched.render(), reference.render())


@pytest.mark.parametrize(
    ("env_id", "owner", "name", "value"),
    [
        ("Acrobot-v1", AcrobotEnv, "_terminal", lambda self: False),  # A short rollout would not detect this.
        ("Acrobot-v1", AcrobotEnv, "MAX_VEL_1", 50.0),
        ("Acrobot-v1", AcrobotEnv, "AVAIL_TORQUE", [-1.0, 0.0, 2.0]),
        ("Acrobot-v1", acrobot, "wrap", lambda x, low, high: x),
        ("Pendulum-v1", pendulum, "DEFAULT_Y", 2.0),
        ("CartPole-v1", CartPoleEnv, "np_random", gymnasium.Env.np_random),  # An added member, not a replaced one.
        ("CartPole-v1", utils, "verify_number_and_cast", float),
        ("CartPole-v1", gymnasium, "make", functools.partial(gymnasium.make)),
        ("CartPole-v1", gymnasium.Env, "close", lambda self: None),
        ("CartPole-v1", gymnasium.wrappers.TimeLimit, "step", lambda self, action: self.env.step(action)),
    ],
)
def test_patch_prevents_batching(monkeypatch, env_id, owner, name, value):
    with monkeypatch.context() as patcher:
        patcher.setattr(owner, name, value, raising=False)
        assert run_and_get_route(env_id).endswith(f".{name} has been patched")
    assert run_and_get_route(env_id) == "batched"


def test_patch_applied_before_import_takes_effect(tmp_path):
    source = """
        from gymnasium.envs.classic_control import CartPoleEnv

        step = CartPoleEnv.step
        CartPoleEnv.step = lambda self, action: (*step(self, action)[:2], False, False, {})

        import envfactory

        with envfactory.vectorized("Gym_CartPole-v1", 0, 8, backend="inline") as envs:
            envs.reset()
            print(any(envs.step([1] * 8)[2].any() for _ in range(30)))
    """
    assert run_script(tmp_path, source).strip() == "False"


@skip_if_missing("dm_control")
def test_dm_control_patch_prevents_batching(monkeypatch):
    from envfactory.simulators.dm_control.env import suite

    tasks = suite.pendulum.SUITE._tasks
    monkeypatch.setitem(tasks, "another", suite.acrobot.swingup)
    assert run_and_get_route("dm_pendulum.swingup", 2) == "batched"
    with monkeypatch.context() as patcher:
        patcher.setattr(suite.pendulum, "_COSINE_BOUND", 0.5)
        assert "_COSINE_BOUND has been patched" in run_and_get_route("dm_pendulum.swingup", 2)
    with monkeypatch.context() as patcher:
        patcher.setattr(suite.base.Task, "get_termination", lambda self, physics: None, raising=False)
        assert "get_termination has been patched" in run_and_get_route("dm_pendulum.swingup", 2)
    with monkeypatch.context() as patcher:
        patcher.setattr(suite, "load", functools.partial(suite.load))
        assert "suite.load has been patched" in run_and_get_route("dm_pendulum.swingup", 2)
    monkeypatch.setitem(tasks, "swingup", suite.acrobot.swingup)
    assert "SUITE['swingup'] has been patched" in run_and_get_route("dm_pendulum.swingup", 2)


def test_route_depends_on_registered_spec(monkeypatch):
    class CartPoleSubclass(CartPoleEnv):
        pass

    def replace_spec(**changes):
        monkeypatch.setitem(gymnasium.registry, "CartPole-v1", dataclasses.replace(original, **changes))

    original = gymnasium.spec("CartPole-v1")
    replace_spec(entry_point=CartPoleSubclass)
    assert "no batched version" in run_and_get_route("Gym_CartPole-v1")
    replace_spec(additional_wrappers=(gymnasium.wrappers.ClipReward.wrapper_spec(max_reward=0.5),))
    assert "registered with wrappers" in run_and_get_route("Gym_CartPole-v1")
    replace_spec(max_episode_steps=1, kwargs={"sutton_barto_reward": True})
    with envfactory.vectorized("Gym_CartPole-v1", 0, 8) as envs:
        envs.reset()
        _, reward, _, truncated, _ = envs.step([0] * 8)
        assert (get_route(envs), reward.tolist(), truncated.all()) == ("batched", [0] * 8, True)


@skip_if_missing("dm_control")
def test_unsupported_setting_prevents_batching(monkeypatch):
    assert "visualize_reward" in run_and_get_route(
        "dm_cartpole.balance", 2, env_specific_kwargs={"visualize_reward": True}
    )
    substep_settings = {"environment_kwargs": {"n_sub_steps": 2}}
    assert "environment_kwargs" in run_and_get_route("dm_cartpole.balance", 2, env_specific_kwargs=substep_settings)
    monkeypatch.setattr(classic_control.Pendulum, "get_supported_settings", set)
    assert run_and_get_route("Gym_Pendulum-v1", env_specific_kwargs={"g": 1.6}).endswith(
        "does not support the setting g"
    )


def test_mismatch_with_library_prevents_batching(monkeypatch):
    monkeypatch.setattr(classic_control.Acrobot, "GRAVITY", 9.81)
    assert run_and_get_route("Gym_Acrobot-v1").endswith("the installed library's step returns a different observation")


@skip_if_missing("mujoco")
def test_incompatible_mujoco_prevents_batching(monkeypatch):
    import mujoco

    from envfactory.tasks import mujoco_api

    with monkeypatch.context() as patcher:
        patcher.setitem(sys.modules, "mujoco.batch", None)
        assert run_and_get_route("Gym_Hopper-v5", 2).endswith("has no mujoco.batch")
    with monkeypatch.context() as patcher:
        patcher.setitem(mujoco_api._SIGNATURES, "mjb_step", "int (mjBatch*, int)")
        assert "mjb_step has changed" in run_and_get_route("Gym_Hopper-v5", 2)
    mujoco.set_mjcb_passive(ctypes.CDLL(None).getpid)  # Any C function that ignores its arguments works.
    try:
        assert "mjcb_passive" in run_and_get_route("Gym_Hopper-v5", 2)
    finally:
        mujoco.set_mjcb_passive(None)


@parametrize_env_ids("Gym_Hopper-v5", "dm_walker.walk")
def test_python_callback_installed_after_construction_takes_effect(env_id):
    import mujoco

    def apply_force(model, data):
        data.qfrc_passive[0] += 100
        calls.append(None)

    calls = []
    with make_env_pair(env_id) as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        compare_rollouts(batched, reference, 3)
        mujoco.set_mjcb_passive(apply_force)
        try:
            compare_rollouts(batched, reference, 3)
        finally:
            mujoco.set_mjcb_passive(None)
    assert calls


def test_list_command_prints_route(capsys):
    assert main(["list", "Gym_CartPole-v1"]) == main(["list", "Gym_FrozenLake-v1"]) == 0
    routes = [line.split(None, 1)[1] for line in capsys.readouterr().out.splitlines() if line.startswith("  route")]
    assert routes == ["batched", "one env per rank, because its class has no batched version"]
