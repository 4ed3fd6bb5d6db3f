"""Saved states of the simulators that run one Python env per row."""

import gymnasium
import numpy as np
import pytest
from batched_support import IGNORE_LIBRARY_WARNINGS, assert_same_bytes, parametrize_env_ids
from states_support import UNBATCHED_OPTIONS, check_state_round_trip, collect_row_rollout, is_plain_state, open_batch
from support import skip_if_missing

from envfactory.config.sensors import SensorSpec
from envfactory.core.errors import NoSavedStates

pytestmark = IGNORE_LIBRARY_WARNINGS
FIRST_ROW = np.array([0])
SECOND_ROW = np.array([1])
SMALL_SENSOR = SensorSpec(size=(24, 24), fast=True)


def check_saved_states(env_id, steps_before=7, steps=20, **options):
    """Load a state into another row of a batch that was never reset, and into the row that it came from."""
    with open_batch(env_id, 1, 5, **options) as source, open_batch(env_id, 2, reset=False, **options) as target:
        collect_row_rollout(source, 0, steps_before, seed=2, reset_every=10**6)
        assert is_plain_state(check_state_round_trip(source, target, (1,), steps=steps))
        check_state_round_trip(source, source, steps=steps)


@parametrize_env_ids(
    *("Gym_Acrobot-v1", "Gym_Ant-v5", "Gym_Humanoid-v4", "Gym_Swimmer-v4"),
    *("dm_fish.swim", "dm_point_mass.hard", "dm_lqr.lqr_2_1", "dm_manipulator.bring_ball", "dm_quadruped.escape"),
)
def test_python_env_state_is_plain_data(env_id):
    check_saved_states(env_id, **UNBATCHED_OPTIONS)


@pytest.mark.parametrize("env_id", ["Gym_FrozenLake-v1", "Gym_Blackjack-v1"])
def test_toy_text_state_is_plain_data(env_id):
    check_saved_states(env_id, 0)


@skip_if_missing("mujoco")
def test_gymnasium_wrapper_state_is_plain_data():
    def wrap_env(env, rank):
        env = gymnasium.wrappers.RescaleAction(env, np.float32(-2), np.float32(2))
        env = gymnasium.wrappers.TransformReward(env, lambda reward: reward * (rank + 2))
        env = gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(env))
        return gymnasium.wrappers.FrameStackObservation(env, 3)

    check_saved_states("Gym_Hopper-v5", wrappers=[wrap_env])


@skip_if_missing("dm_control")
def test_dm_control_state_keeps_values_derived_before_model_change():
    with open_batch("dm_walker.walk", 2, **UNBATCHED_OPTIONS) as batch:
        collect_row_rollout(batch, 0, 40, reset_every=99)
        assert batch.call(0, "data.ncon", None) > 0
        batch.set_attr(0, "model.geom_size", batch.call(0, "model.geom_size", None) * 0.5)
        batch.set_attr(0, "model.body_mass", 3.0)
        check_state_round_trip(batch, batch, (1,))


@skip_if_missing("dm_control")
def test_reloaded_dm_control_model_is_rejected():
    from dm_control.suite import cartpole

    with open_batch("dm_cartpole.balance", 2, **UNBATCHED_OPTIONS) as batch:
        batch.call(0, "physics.reload_from_xml_string", (cartpole.get_model_and_assets(), {}))
        with pytest.raises(NoSavedStates, match="reloaded"):
            batch.get_state(0)
        with pytest.raises(ValueError, match="reloaded"):
            batch.set_state(FIRST_ROW, batch.get_state(1))


@pytest.mark.parametrize("options", [{}, UNBATCHED_OPTIONS], ids=["batched", "unbatched"])
@parametrize_env_ids("Gym_Reacher-v5", "dm_reacher.easy")
def test_sensors_return_same_pixels_after_set_state(env_id, options):
    with open_batch(env_id, 2, sensors={"rgb": {"size": (24, 24), "fast": True}}, **options) as batch:
        sensor = batch.sensors["rgb"](SMALL_SENSOR)
        assert (np.diff(sensor.read(np.arange(2)), axis=0) != 0).any()
        assert is_plain_state(check_state_round_trip(batch, batch, (1,), steps=3, reset_every=2, sensors=[sensor]))


@skip_if_missing("mujoco")
def test_render_observation_is_same_after_set_state():
    options = {"render_mode": "rgb_array", "env_specific_kwargs": {"width": 24, "height": 24}}
    wrappers = [lambda env, rank: gymnasium.wrappers.AddRenderObservation(env)]
    with open_batch("Gym_Reacher-v5", 2, wrappers=wrappers, **options) as batch:
        check_state_round_trip(batch, batch, (1,), steps=2)
        assert_same_bytes(*batch.reset(np.arange(2), [3, 3], None).obs)


@parametrize_env_ids("Gym_CartPole-v1", "Gym_Hopper-v5")
def test_state_transfers_between_recorded_and_unrecorded_envs(env_id, tmp_path):
    with open_batch(env_id, 2, log_dir=tmp_path, **UNBATCHED_OPTIONS) as batch:
        camera = batch.camera(0)
        check_state_round_trip(batch, batch, (1,))
        check_state_round_trip(batch, batch, (0,), row=1)
        assert next(iter(camera.render_frames([camera.capture()])))[1].ndim == 3


@skip_if_missing("ale_py")
@pytest.mark.parametrize("game_name", ["Breakout", "Qbert", "MiniatureGolf", "TicTacToe3D"])
def test_atari_is_exact_at_every_step_with_sticky_actions(game_name):
    settings = {"repeat_action_probability": 0.8, "frame_skip": 2, "noop_max": 0, "use_fire_reset": False}
    with open_batch(f"Gym_ALE/{game_name}-v5", 2, env_specific_kwargs=settings) as batch:
        for iteration in range(14):
            state = batch.get_state(0)
            batch.set_state(SECOND_ROW, state)
            assert_same_bytes(*batch.render(np.arange(2)))
            assert_same_bytes(*(collect_row_rollout(batch, row, 4, seed=iteration, reset_every=99) for row in (0, 1)))
            assert_same_bytes(*(batch.call(row, "ale.getRAM", ((), {})) for row in (0, 1)))
            collect_row_rollout(batch, 1, 2, seed=99, reset_every=99)
        assert is_plain_state(state)


@skip_if_missing("ale_py")
def test_atari_state_is_exact_across_lost_lives_and_resets():
    check_saved_states("Gym_ALE/Breakout-v5", 20, 12, env_specific_kwargs={"episodic_life": True})
    with open_batch("Gym_ALE/Breakout-v5", 2, env_specific_kwargs={"noop_max": 0, "use_fire_reset": False}) as batch:
        while not batch.advance(FIRST_ROW, np.array([1])).terminated[0]:
            pass
        batch.set_state(SECOND_ROW, batch.get_state(0))
        assert not batch.resume(np.arange(2)).new_episode.any()
        assert_same_bytes(*batch.observe(np.arange(2)))


@skip_if_missing("ale_py")
def test_atari_rejects_other_rom_and_directly_stepped_emulator():
    with open_batch("Gym_ALE/Pong-v5", 1) as pong, open_batch("Gym_ALE/Qbert-v5", 1) as qbert:
        state = pong.get_state(0)
        with pytest.raises(ValueError, match="a ROM other than qbert"):
            qbert.set_state(FIRST_ROW, state)
        pong.call(0, "ale.act", ((0,), {}))
        with pytest.raises(NoSavedStates, match="through `ale`"):
            pong.get_state(0)


@skip_if_missing("trimesh")
@pytest.mark.parametrize("task", ["PointNav", "Explore"])
def test_indoor_state_includes_scenes(task):
    settings = {"scenes": 4, "val_scenes": 0, "swap_building_k_episodes": 2, "blind": task == "Explore"}
    with open_batch(f"Indoor_{task}", 2, env_specific_kwargs=settings) as batch:
        collect_row_rollout(batch, 0, 5)
        assert is_plain_state(check_state_round_trip(batch, batch, (1,), steps=7, reset_every=3))
        assert batch.get_attr(1, "scenes") == batch.get_attr(0, "scenes")


@pytest.mark.parametrize(
    ("env_id", "expected_hint"),
    [
        pytest.param("Doom_basic", "Indoor_PointNav", marks=skip_if_missing("vizdoom")),
        pytest.param(
            lambda: gymnasium.make("ale_py:ALE/Pong-v5"), "AtariEnv.ale.*Gym_ALE", marks=skip_if_missing("ale_py")
        ),
    ],
)
def test_simulator_without_saved_states_suggests_alternative(env_id, expected_hint):
    with open_batch(env_id, 1) as batch, pytest.raises(NoSavedStates, match=expected_hint):
        batch.get_state(0)
