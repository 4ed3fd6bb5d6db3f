"""Saved states of batched rows, their transfer to and from Python envs, and per-row model fields."""

import copy

import numpy as np
import pytest
from batched_support import (
    CLASSIC_IDS,
    DM_IDS,
    IGNORE_LIBRARY_WARNINGS,
    MUJOCO_IDS,
    assert_same_bytes,
    compare_rollouts,
    make_env_pair,
    parametrize_env_ids,
)
from states_support import check_state_round_trip, collect_row_rollout, is_plain_state, open_batch
from support import skip_if_missing

import envfactory

pytestmark = IGNORE_LIBRARY_WARNINGS
ONE_ID_PER_DOMAIN = [*{env_id.split(".")[0]: env_id for env_id in DM_IDS}.values(), "dm_finger.spin"]


def get_unbatched_rows(batch):
    return sorted(batch.get_python_env_rows())


@parametrize_env_ids(*CLASSIC_IDS, *MUJOCO_IDS)
def test_state_transfers_between_batched_rows_and_python_env(env_id):
    with open_batch(env_id, 5, reset=False) as batched, open_batch(env_id, 1, seed=9) as single:
        check_state_round_trip(single, batched, (0, 3))
        assert is_plain_state(check_state_round_trip(single, batched, (1,)))
        assert is_plain_state(check_state_round_trip(batched, batched, (2, 4), row=1))
        check_state_round_trip(batched, single, row=2)
        assert not get_unbatched_rows(batched)


@parametrize_env_ids(*ONE_ID_PER_DOMAIN)
def test_dm_control_state_transfers_between_batched_and_unbatched_rows(env_id):
    with open_batch(env_id, 1, seed=9) as source, open_batch(env_id, 3, reset=False) as target:
        check_state_round_trip(source, target, (0, 1))
        target.set_attr(1, "note", "unbatched")
        assert is_plain_state(check_state_round_trip(source, target, (0, 1)))
        assert get_unbatched_rows(target) == [1]
        assert not hasattr(target.apply(np.array([1]), lambda env: env)[0], "note")
        assert is_plain_state(check_state_round_trip(target, target, (1, 2), row=1))


@parametrize_env_ids("Gym_Pendulum-v1", "dm_cartpole.swingup")
def test_state_preserves_step_count(env_id):
    limit_options = {"env_specific_kwargs": {"time_limit": 2}} if env_id in DM_IDS else {}
    with open_batch(env_id, 2, **limit_options) as batch:
        collect_row_rollout(batch, 0, 197, reset_every=999)
        batch.set_state(np.array([1]), batch.get_state(0))
        assert [result[3][0] for result in collect_row_rollout(batch, 1, 3)[:3]] == [False, False, True]
        assert batch.step_limit == 200


@pytest.mark.parametrize(
    ("env_id", "name", "value"),
    [
        ("Gym_CartPole-v1", "kinematics_integrator", "semi-implicit"),
        ("Gym_CartPole-v1", "state", np.full(4, 0.01, np.float32)),
        ("Gym_CartPole-v1", "np_random", np.random.Generator(np.random.Philox(3))),
        pytest.param("Gym_Hopper-v5", "model.opt.timestep", 0.001, marks=skip_if_missing("mujoco")),
        pytest.param("Gym_Hopper-v5", "_healthy_reward", 3.0, marks=skip_if_missing("mujoco")),
        pytest.param("dm_walker.walk", "task._move_speed", 3.0, marks=skip_if_missing("dm_control")),
    ],
)
def test_state_restores_modified_and_unmodified_attributes(env_id, name, value):
    with open_batch(env_id, 4) as batch:
        batch.set_attr(0, name, copy.deepcopy(value))
        check_state_round_trip(batch, batch, (1,))
        assert 1 in get_unbatched_rows(batch)
        check_state_round_trip(batch, batch, (0, 1), row=3)


@skip_if_missing("mujoco")
def test_row_exposes_loaded_python_env_state_until_next_step():
    with open_batch("Gym_Ant-v5", 2) as batched, open_batch("Gym_Ant-v5", 1, seed=9) as single:
        single.set_attr(0, "model.opt.gravity", [0, 0, -20])
        collect_row_rollout(single, 0, 8)
        batched.set_state(np.arange(2), single.get_state(0))
        for batch in (single, batched):
            batch.set_attr(0, "model.dof_damping", 2.0)
        for name in ("data.xpos", "data.cfrc_ext", "data.contact.pos", "model.opt.gravity", "model.dof_damping"):
            assert_same_bytes(np.array(batched.call(0, name, None)), single.call(0, name, None), name)
        batched.set_state(np.array([1]), batched.get_state(0))
        assert not get_unbatched_rows(batched)
        batched.set_attr(1, "note", "unbatched")
        expected = collect_row_rollout(single, 0, 5)
        assert_same_bytes(
            (collect_row_rollout(batched, 0, 5), collect_row_rollout(batched, 1, 5)), (expected, expected)
        )


@parametrize_env_ids("Gym_CartPole-v1", "Gym_Hopper-v5", "dm_reacher.easy")
def test_invalid_state_is_rejected_without_side_effects(env_id):
    with open_batch(env_id, 3) as batch, open_batch(env_id, 3) as reference, open_batch("Gym_Pendulum-v1", 2) as other:
        state = batch.get_state(0)
        other.set_attr(1, "g", 1.0)
        invalid_states = [
            None,
            {},
            other.get_state(0),
            other.get_state(1),
            state | {"steps": "many"},
            state | {"stream": (1,)},
            state | {"arrays": [*state["arrays"][:-1], np.zeros(1)]},
            {"task": state["task"], "steps": 0},
        ]
        for invalid_state in invalid_states:
            with pytest.raises(ValueError, match="not a state of the same task"):
                batch.set_state(np.array([1, 2]), invalid_state)
        assert_same_bytes(collect_row_rollout(batch, 1, 12), collect_row_rollout(reference, 1, 12))
        assert not get_unbatched_rows(batch)


def test_state_with_different_settings_is_rejected():
    with (
        open_batch("Gym_Pendulum-v1", 2) as source,
        open_batch("Gym_Pendulum-v1", 2, env_specific_kwargs={"g": 1.6}) as target,
    ):
        state = source.get_state(0)
        with pytest.raises(ValueError, match=r"'g': 10.*'g': 1\.6"):
            target.set_state(np.array([0]), state)


DYNAMICS_FIELDS = (
    *("body_mass", "body_inertia", "body_ipos", "geom_friction", "geom_solref", "geom_solimp"),
    *("dof_damping", "dof_armature", "dof_frictionloss", "jnt_stiffness", "tendon_damping", "tendon_stiffness"),
    *("actuator_gear", "actuator_gainprm", "actuator_biasprm", "actuator_forcerange"),
    *("opt.gravity", "opt.wind", "opt.density", "opt.viscosity"),
)


def randomize_model_fields(env_pair, fields, seed):
    rng = np.random.default_rng(seed)
    batched = env_pair[0]
    for field in fields:
        name = f"model.{field}"
        values = [
            value * rng.uniform(0.7, 1.3, np.shape(value)) + 1e-3 * (seed % 2) for value in batched.get_attr(name)
        ]
        for envs in env_pair:
            envs.set_attr(name, values[:2], env_ids=[0, 1])
        assert_same_bytes(*(np.array(envs.get_attr(name)[:2]) for envs in env_pair))


@parametrize_env_ids(*(env_id for env_id in MUJOCO_IDS if env_id.endswith("v5")), "Gym_Humanoid-v4", *ONE_ID_PER_DOMAIN)
def test_per_row_model_fields_stay_batched_and_match_python_envs(env_id, monkeypatch):
    from envfactory.simulators.fallback.batch import FallbackBatch

    monkeypatch.delattr(FallbackBatch, "_unbatch_row")
    with make_env_pair(env_id, max_episode_steps=7) as env_pair:
        randomize_model_fields(env_pair, DYNAMICS_FIELDS, 0)
        assert_same_bytes(*(envs.reset() for envs in env_pair))
        for seed, step_count in enumerate((1, 4, 2, 9), 1):
            randomize_model_fields(env_pair, DYNAMICS_FIELDS[seed % 2 :: 2], seed)
            assert_same_bytes(*(envs.get_attr("data.qfrc_bias") for envs in env_pair))
            compare_rollouts(*env_pair, step_count)
            assert_same_bytes(*(envs.get_attr("data.qacc") for envs in env_pair))


@parametrize_env_ids("Gym_Humanoid-v5", "dm_hopper.hop")
def test_state_includes_model_fields_set_since_last_step(env_id):
    with open_batch(env_id, 3) as source, open_batch(env_id, 3, reset=False) as target:
        collect_row_rollout(source, 0, 5)
        target.set_attr(0, "model.opt.gravity", [0, 0, -1])
        for _ in range(2):
            source.set_attr(0, "model.body_mass", source.call(0, "model.body_mass", None) * 1.5)
            check_state_round_trip(source, target, (0, 1))
            target.set_attr(1, "note", "unbatched")
        assert get_unbatched_rows(target) == [1]


@pytest.mark.parametrize(
    ("env_id", "options"),
    [("Gym_Pendulum-v1", {"x_init": 0.5}), *((env_id, {"low": -0.01, "high": 0.02}) for env_id in CLASSIC_IDS)],
)
def test_alternating_resets_with_and_without_options_match_python_envs(env_id, options):
    with make_env_pair(env_id) as env_pair:
        for reset_index in range(70):
            assert_same_bytes(*(envs.reset(options=options if reset_index % 3 else None) for envs in env_pair))


@skip_if_missing("mujoco")
def test_apply_receives_python_envs_of_selected_rows():
    import mujoco

    def double_masses(env):
        env.unwrapped.model.body_mass *= 2
        mujoco.mj_setConst(env.unwrapped.model, mujoco.MjData(env.unwrapped.model))
        return type(env.unwrapped.model), env.unwrapped.data.time

    with make_env_pair("Gym_Hopper-v5") as env_pair:
        assert_same_bytes(*(envs.reset() for envs in env_pair))
        compare_rollouts(*env_pair, 2)
        assert [envs.apply(double_masses, [1]) for envs in env_pair] == [((mujoco.MjModel, 0.016),)] * 2
        compare_rollouts(*env_pair, 20)


@parametrize_env_ids("Gym_Pendulum-v1", "Gym_Reacher-v5")
def test_small_unbatched_shard_loads_states_of_batched_shard(env_id):
    with (
        envfactory.vectorized(env_id, 0, 3, backend="inline") as unsharded,
        envfactory.vectorized(env_id, 5, 3, backend="process", num_workers=2) as sharded,
    ):
        unsharded.reset()
        sharded.reset()
        for source, target in ((unsharded, sharded), (sharded, unsharded)):
            source.step(source.action_space.sample())
            target.set_state(source.get_state())
            compare_rollouts(unsharded, sharded, 5)
