"""`action_fn`, `reward_fn`, `termination_fn` and `action_delay` on real simulators."""

import sys

import numpy as np
import pytest
from support import assert_trees_equal, collect_rollout, skip_if_missing
from video_support import GREEN, ColorFrameEnv, compute_frame_distance, decode_video, list_videos

import envfactory
from envfactory import EnvError

NEEDS_ENVPOOL = skip_if_missing("envpool")
NEEDS_MUJOCO = skip_if_missing("mujoco")


def keep_env(env, rank):
    return env


def mirror_actions(actions):
    return -actions if actions.dtype.kind == "f" else 1 - actions


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Gym_CartPole-v1", {}),
        ("Gym_Pendulum-v1", {"python": sys.executable}),
        pytest.param("Gym_HalfCheetah-v5", {}, marks=NEEDS_MUJOCO),
        pytest.param("Mujoco_HalfCheetah-v5", {}, marks=NEEDS_ENVPOOL),
        pytest.param("Envpool_Pendulum-v1", {"batch_size": 4}, marks=NEEDS_ENVPOOL),
    ],
)
def test_the_simulator_gets_each_transformed_and_delayed_action_once(env_id, options):
    changes = {"action_fn": mirror_actions, "action_delay": 2, "reward_fn": lambda step: step.reward + 1}
    with (
        envfactory.vectorized(env_id, seed=0, num_envs=8, **options, **changes) as envs,
        envfactory.vectorized(env_id, seed=0, num_envs=8, **options) as stock,
    ):
        assert_trees_equal(envs.reset(), stock.reset())
        queue = [np.zeros_like(envs.action_space.sample())] * 2
        for step_index in range(6):
            actions = envs.action_space.sample()
            queue.append(mirror_actions(actions))
            if step_index % 2:
                envs.step_async(actions)
                result = envs.step_wait()
            else:
                result = envs.step(actions)
            obs, reward, *rest = stock.step(queue.pop(0))
            assert_trees_equal(result, (obs, reward + 1, *rest))
        assert envs.options.route == stock.options.route


@NEEDS_ENVPOOL
def test_first_ready_stepping_delays_the_actions_of_each_env():
    options = {"action_fn": mirror_actions, "action_delay": 1, "reward_fn": lambda step: step.action[:, 0]}
    with envfactory.vectorized("Envpool_Pendulum-v1", seed=0, num_envs=8, batch_size=4, **options) as envs:
        envs.reset()
        sent_counts = np.ones(8)
        envs.send(sent_counts[:, None] / 64)
        for _ in range(10):
            _, reward, _, _, info = envs.recv()
            env_ids = info["env_id"]
            assert reward.tolist() == ((1 - sent_counts[env_ids]) / 64).tolist()
            sent_counts[env_ids] += 1
            envs.send(sent_counts[env_ids, None] / 64, env_ids)


@NEEDS_ENVPOOL
@pytest.mark.parametrize("options", [{}, {"batch_size": 2}])
def test_an_invalid_action_never_reaches_envpool(options):
    changes = {"action_fn": lambda actions: actions * 99}
    with envfactory.vectorized("Envpool_CartPole-v1", seed=0, num_envs=4, **options, **changes) as envs:
        envs.reset()
        with pytest.raises(EnvError, match=r"action_fn\(actions\) must be integers in Discrete\(2\)"):
            envs.step_async([1] * 4)
            envs.step_wait()


def is_action_1(step):
    return step.action == 1


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize(
    ("env_id", "key"),
    [
        pytest.param("Envpool_CartPole-v1", "elapsed_step", marks=NEEDS_ENVPOOL),
        pytest.param("Doom_HealthGathering", None, marks=skip_if_missing("vizdoom")),
    ],
)
def test_termination_fn_resets_the_simulator(env_id, key, mode):
    with envfactory.vectorized(env_id, seed=0, num_envs=1, autoreset_mode=mode, termination_fn=is_action_1) as envs:
        envs.reset()
        for action in (0, 0, 1):
            _, _, terminated, _, info = envs.step([action])
        assert terminated.item()
        assert info["episode"]["l"].item() == 3
        if mode == "next_step":
            info = envs.step([0])[-1]
        if key:
            assert info[key].item() == 0
        assert envs.step([1])[-1]["episode"]["l"].item() == 1


ATARI_IDS = [
    pytest.param("Atari_Breakout", marks=NEEDS_ENVPOOL),
    pytest.param("Gym_BreakoutNoFrameskip-v4", marks=skip_if_missing("ale_py")),
]


@pytest.mark.parametrize("env_id", ATARI_IDS)
def test_termination_fn_ends_all_lives(env_id):
    def has_three_lives(step):
        return step.info["lives"] == 3

    with envfactory.vectorized(env_id, seed=0, num_envs=1, termination_fn=has_three_lives) as envs:
        envs.reset()
        ends = []
        while len(ends) < 4:
            _, _, terminated, _, info = envs.step([1])
            if terminated.item():
                ends.append((info["lives"].item(), "episode" in info))
    assert ends == [(4, False), (5, True)] * 2


@NEEDS_ENVPOOL
def test_reward_fn_gets_the_clipped_reward_and_is_not_clipped():
    def scale_reward(step):
        assert step.obs.shape == step.next_obs.shape == (len(step.reward), 84, 84)
        return 0.25 * step.reward

    options = {"num_envs": 2, "num_val_processes": 1, "backend": "inline", "reward_fn": scale_reward}
    with envfactory.vectorized("Atari_MsPacman", seed=0, **options) as envs:
        envs.reset()
        rewards = np.array([envs.step([3, 3])[1] for _ in range(90)])
    assert set(rewards[:, 0]) == {0, 0.25}
    assert min(set(rewards[:, 1]) - {0}) == 2.5


def read_torso(step):
    return step.data.body("torso").xpos[:, 2] + step.data.qvel[:, 0] + step.data.joint(1).qpos[:, 0]


@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param("Gym_Hopper-v5", marks=NEEDS_MUJOCO),
        pytest.param("dm_walker.walk", marks=skip_if_missing("dm_control")),
    ],
)
def test_data_is_equal_in_batched_and_python_envs(env_id):
    options = {"seed": 0, "num_envs": 8, "backend": "inline", "reward_fn": read_torso, "max_episode_steps": 4}
    with (
        envfactory.vectorized(env_id, **options) as batched,
        envfactory.vectorized(env_id, wrappers=[keep_env], **options) as python_envs,
    ):
        route = batched.options.route
        batched.reset()
        python_envs.reset()
        for env_ids in (None, [1, 5], None, None, [0], None):
            actions = batched.action_space.sample()[: len(env_ids or range(8))]
            reward = batched.step(actions, env_ids=env_ids)[1]
            assert len(set(reward)) == len(reward)
            assert_trees_equal(reward, python_envs.step(actions, env_ids=env_ids)[1])
        assert batched.options.route == route != python_envs.options.route


def write_qpos(step):
    step.data.qpos[:] = 0


@pytest.mark.parametrize(
    ("env_id", "reward_fn", "message"),
    [
        pytest.param("Gym_Hopper-v5", write_qpos, "read-only", marks=NEEDS_MUJOCO),
        pytest.param("Gym_Hopper-v5", lambda step: step.data.qposs, "Did you mean.*qpos", marks=NEEDS_MUJOCO),
        pytest.param("Mujoco_Hopper-v5", read_torso, "step.data needs MuJoCo", marks=NEEDS_ENVPOOL),
        ("Gym_CartPole-v1", read_torso, "step.data needs MuJoCo"),
    ],
)
def test_misuse_of_data_is_explained(env_id, reward_fn, message):
    with envfactory.vectorized(env_id, seed=0, num_envs=8, backend="inline", reward_fn=reward_fn) as envs:
        envs.reset()
        with pytest.raises(EnvError, match=message):
            envs.step(envs.action_space.sample())


@skip_if_missing("av")
def test_a_video_ends_where_termination_fn_does(tmp_path):
    options = {"log_dir": tmp_path, "backend": "inline"}
    with envfactory.vectorized(ColorFrameEnv, termination_fn=lambda step: np.ones(1, bool), **options) as envs:
        envs.reset()
        envs.step(envs.action_space.sample())
    (video,) = list_videos(tmp_path)
    frames, _, _ = decode_video(video)
    assert compute_frame_distance(frames[-1], GREEN) < 10


class Slider(envfactory.MujocoTask):
    xml_string = """
    <mujoco>
      <worldbody><body name="cart"><joint name="rail" type="slide" axis="1 0 0"/><geom size="0.1"/></body></worldbody>
      <actuator><motor joint="rail" ctrlrange="-1 1"/></actuator>
    </mujoco>"""

    def compute_observation(self, data):
        return data.qpos

    def compute_reward(self, data, action):
        return action[:, 0]


@NEEDS_MUJOCO
def test_data_belongs_to_the_new_state_of_a_users_task():
    changes = {"reward_fn": lambda step: step.data.body("cart").xpos[:, 0], "action_fn": mirror_actions}
    with envfactory.vectorized(Slider, seed=0, num_envs=3, **changes) as envs:
        envs.reset()
        for _ in range(3):
            obs, reward, *_ = envs.step([[1.0], [0.0], [-1.0]])
    assert np.sign(reward).tolist() == [-1, 0, 1]
    np.testing.assert_allclose(reward, obs[:, 0])


@NEEDS_MUJOCO
def test_data_is_read_from_an_external_interpreter():
    options = {"seed": 0, "num_envs": 2, "reward_fn": lambda step: step.data.xpos[:, 1, 2]}
    with (
        envfactory.vectorized("Gym_Hopper-v5", python=sys.executable, **options) as external,
        envfactory.vectorized("Gym_Hopper-v5", backend="inline", **options) as local,
    ):
        assert_trees_equal(collect_rollout(external, 2), collect_rollout(local, 2))


@NEEDS_MUJOCO
def test_named_accessors_are_rejected_for_an_external_interpreter():
    with envfactory.vectorized("Gym_Hopper-v5", python=sys.executable, reward_fn=read_torso) as envs:
        envs.reset()
        with pytest.raises(EnvError, match="Index the fields instead"):
            envs.step(envs.action_space.sample())
