import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from imitation.data import rollout
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from support import LOCAL_BACKENDS, assert_trees_equal, read_log_rows
from toys import Counter, Faulty, Sampler
from trainer_toys import (
    SENSOR_SPACE,
    VariableLengthEnv,
    assert_valid_transitions,
    generate_episode_tags,
    get_episode_length,
)

from envfactory import evaluate, train_test, transforms, vectorized
from envfactory.adapters import to_sb3


class SmallTagEnv(VariableLengthEnv):
    """Has tags below 1000, which SB3's float32 buffers represent exactly."""

    def reset(self, *, seed=None, options=None):
        _, info = super().reset(seed=seed, options=options)
        self.tag %= 1000
        return np.array([0, 0, self.tag], float), info


class RandomPolicy:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def predict(self, obs, **_):
        return self.rng.integers(4, size=len(obs)), None


def test_results_match_sb3_vec_env():
    reference = make_vec_env("CartPole-v1", 3, seed=5, env_kwargs={"max_episode_steps": 15})
    with vectorized("Gym_CartPole-v1", seed=5, num_envs=3, max_episode_steps=15) as envs:
        adapter = to_sb3(envs)
        truncation_flags = set()
        assert_trees_equal(adapter.reset(), reference.reset())
        for actions in np.random.default_rng(0).integers(2, size=(100, 3)):
            result = adapter.step(actions)
            assert_trees_equal(result, reference.step(actions))
            truncation_flags |= {info["TimeLimit.truncated"] for info in result[3] if "episode" in info}
    assert truncation_flags == {True, False}


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_replay_buffer_stores_one_valid_transition_per_step(backend):
    with vectorized(VariableLengthEnv, seed=0, num_envs=3, max_episode_steps=4, backend=backend) as envs:
        model = DQN("MlpPolicy", to_sb3(envs), buffer_size=300, learning_starts=999, train_freq=1, seed=0).learn(3 * 40)
    buffer = model.replay_buffer
    assert buffer.pos == 40
    for env_id in range(3):
        obs = buffer.observations[:40, env_id]
        next_obs = buffer.next_observations[:40, env_id]
        done = buffer.dones[:40, env_id] > 0
        timed_out = buffer.timeouts[:40, env_id] > 0
        actions = buffer.actions[:40, env_id]
        rewards = buffer.rewards[:40, env_id]
        assert_valid_transitions(obs, actions, rewards, next_obs, done & ~timed_out, done & (next_obs[:, 0] == 4))
        tags = obs[obs[:, 0] == 0, 2].tolist()
        assert tags == generate_episode_tags(env_id, len(tags))


def test_ppo_bootstraps_from_final_observation_only_on_truncation():
    with vectorized(SmallTagEnv, seed=0, num_envs=2, max_episode_steps=4, backend="inline") as envs:
        model = PPO("MlpPolicy", to_sb3(envs), n_steps=32, batch_size=64, learning_rate=0.0, n_epochs=1, seed=0)
        buffer = model.learn(64).rollout_buffer
    obs = buffer.observations
    rewards = buffer.rewards.T.ravel()  # Training flattens every buffer except the rewards.
    next_obs = np.stack([obs[:, 0] + 1, buffer.actions.ravel(), obs[:, 2]], 1)
    timed_out = (next_obs[:, 0] == 4) & (get_episode_length(obs[:, 2]) > 4)
    values = model.policy.predict_values(torch.as_tensor(next_obs)).detach().numpy().ravel()
    assert timed_out.any()
    np.testing.assert_allclose(rewards, 1 + model.gamma * values * timed_out, atol=1e-4)


def test_load_results_reads_the_logs(tmp_path):
    with vectorized(Counter, num_envs=2, log_dir=tmp_path, vis_interval=None, backend="inline") as envs:
        model = PPO("MlpPolicy", to_sb3(envs), n_steps=15, batch_size=30, n_epochs=1).learn(30)
    table = load_results(str(tmp_path / "main" / "train"))
    assert table.r.tolist() == table.l.tolist() == [episode["r"] for episode in model.ep_info_buffer] == [3] * 10
    assert table.t.is_monotonic_increasing


@pytest.mark.parametrize("split", ["train", "val"])
def test_evaluate_policy_reports_breakout_episodes_with_all_lives(tmp_path, split):
    train, test = train_test("Atari_Breakout", 0, log_dir=tmp_path, vis_interval=None)
    lives = []

    def record_lives(local_variables, _):
        if local_variables["done"]:
            lives.append(local_variables["info"]["lives"])

    with train, test:
        scores, lengths = evaluate_policy(
            RandomPolicy(),
            to_sb3(train if split == "train" else test),
            n_eval_episodes=3,
            return_episode_rewards=True,
            callback=record_lives,
        )
    assert lives == ([4, 3, 2, 1, 0] if split == "train" else [0]) * 3
    assert list(zip(scores, lengths, strict=True)) == [(row["r"], row["l"]) for row in read_log_rows(tmp_path, split)]


@pytest.mark.parametrize("preprocessing_fn", [None, transforms.channels_first])
def test_stacked_color_images_are_merged_into_channels(preprocessing_fn):
    def make_env():
        return Sampler(spaces.Box(0, 255, (36, 40, 3), np.uint8))

    options = {"seed": 0, "frame_stack": 2, "max_episode_steps": 1, "preprocessing_fn": preprocessing_fn}
    with vectorized(make_env, **options) as envs, vectorized(make_env, seed=0, max_episode_steps=1) as unstacked_envs:
        adapter = to_sb3(envs)
        adapter.reset()
        frames = [unstacked_envs.reset()[0][0], unstacked_envs.step([0])[4]["final_obs"][0]]
        obs, _, _, (info,) = adapter.step(np.zeros(1, int))
        assert_trees_equal(info["terminal_observation"], np.concatenate(frames, 2).transpose(2, 0, 1))
        assert obs[0] in adapter.observation_space
        assert PPO("CnnPolicy", adapter, n_steps=4, batch_size=4, n_epochs=1).learn(4).num_timesteps == 4


def test_seeds_options_attributes_and_methods_are_forwarded():
    train, test = train_test(Counter, 0, num_train=2, num_test=1, backend="inline")
    with train, test:
        adapter = to_sb3(train)
        test_adapter = to_sb3(test)
        adapter.seed(10)
        test_adapter.seed(10)
        adapter.set_options({"level": 1})
        assert [*adapter.reset()[:, 2], *test_adapter.reset()[:, 2]] == [
            generate_episode_tags(seed, 1)[0] for seed in (10, 11, 12)
        ]
        assert adapter.get_attr("options") == [{"level": 1}] * 2
        assert adapter.reset_infos == [{"began": True}] * 2
        assert adapter.reset()[0, 2] == generate_episode_tags(10, 2)[1]
        assert adapter.get_attr("options") == [None] * 2
        adapter.set_options([{}, {"level": 2}])
        adapter.reset()
        assert adapter.get_attr("options") == [None, {"level": 2}]
        adapter.set_attr("length", 7, indices=1)
        assert adapter.env_method("add", 1, b=2) == [6, 10]
        assert adapter.env_method("add", 0, indices=[1, 0]) == [7, 3]
        assert not adapter.has_attr("missing")
        assert adapter.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [False] * 2
        adapter.close()
        assert train.closed


def test_has_attr_finds_method_of_unpicklable_env():
    def attach_lock(env, rank):
        env.unwrapped.lock = threading.Lock()
        return env

    with (
        vectorized(Counter, wrappers=[attach_lock], backend="process") as envs,
        vectorized("Envpool_CartPole-v1") as pool,
    ):
        assert to_sb3(envs).has_attr("add")
        assert not to_sb3(envs).has_attr("action_masks")
        assert to_sb3(pool).has_attr("render_mode")
        assert not to_sb3(pool).has_attr("action_masks")


def test_adapter_supports_sb3_wrappers_and_eval_callback():
    train, test = train_test(Counter, 0, num_train=2, num_test=2, backend="inline")
    with train, test:
        adapter, test_adapter = (
            VecNormalize(VecFrameStack(to_sb3(envs), 2), training=envs is train) for envs in (train, test)
        )
        evaluation = EvalCallback(test_adapter, eval_freq=8, verbose=0)
        PPO("MlpPolicy", adapter, n_steps=8, batch_size=16, n_epochs=1).learn(16, evaluation)
    assert evaluation.last_mean_reward == 3
    assert test_adapter.obs_rms.count == adapter.obs_rms.count > 16


def test_hindsight_replay_works_and_rejects_normalized_goals():
    def sample_relabeled_rewards(**options):
        with vectorized(lambda: BitFlippingEnv(4), 0, 2, backend="inline", **options) as envs:
            settings = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 100, "learning_starts": 16}
            return DQN("MultiInputPolicy", to_sb3(envs), **settings).learn(24).replay_buffer.sample(50).rewards

    assert set(sample_relabeled_rewards().ravel().tolist()) <= {0, -1}
    with pytest.raises(ValueError, match="VecNormalize"):
        sample_relabeled_rewards(gae_gamma=0.9)


def test_renders_a_tiled_image():
    with vectorized("Atari_Pong", num_envs=2, render_mode="rgb_array") as envs:
        adapter = to_sb3(envs)
        adapter.reset()
        assert adapter.render().size == 2 * envs.render()[0].size


@pytest.mark.parametrize("make_env", [VariableLengthEnv, lambda: Sampler(SENSOR_SPACE)], ids=["vector", "dict"])
def test_imitation_collects_trajectories(make_env):
    def select_zero_actions(obs, state, episode_start):
        return np.zeros(2, int), None

    def collect_trajectories(unwrap):
        with vectorized(make_env, seed=0, num_envs=2, record_rollouts=True, backend="inline") as envs:
            stop_condition = rollout.make_min_episodes(6)
            return rollout.rollout(
                select_zero_actions, to_sb3(envs), stop_condition, np.random.default_rng(0), unwrap=unwrap
            )

    def unwrap_observations(obs):
        return obs.unwrap() if hasattr(obs, "unwrap") else obs

    recorded = collect_trajectories(unwrap=True)
    observed = collect_trajectories(unwrap=False)
    assert len(recorded) == len(observed) >= 6
    for actual, expected in zip(recorded, observed, strict=True):
        assert_trees_equal(unwrap_observations(actual.obs), unwrap_observations(expected.obs))
        np.testing.assert_allclose(actual.rews, expected.rews, rtol=1e-6)
    assert len(rollout.flatten_trajectories(recorded)) == sum(map(len, observed))


def test_crash_restart_is_reported_as_truncation():
    with vectorized(Faulty, seed=0, on_crash="restart", record_rollouts=True) as envs:
        adapter = to_sb3(envs)
        adapter.reset()
        adapter.step(np.array([1]))
        _, _, (done,), (info,) = adapter.step(np.array([3]))
    assert done
    assert info["restarted"]
    assert info["TimeLimit.truncated"]
    assert info["terminal_observation"][0] == 1
    assert len(info["rollout"]["rews"]) == 2


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (spaces.Tuple([spaces.Discrete(5), spaces.Discrete(5)]), [(1, 2), (3, 4)]),
        (
            spaces.Dict(move=spaces.Discrete(5), arm=spaces.Tuple([spaces.Discrete(5)])),
            [{"move": 1, "arm": (2,)}, {"move": 3, "arm": (4,)}],
        ),
    ],
)
def test_dict_and_tuple_actions_are_distributed_per_env(space, actions):
    class ActionRecordingEnv(Counter):
        action_space = space

        def step(self, action):
            self.action = action
            return super().step(0)

    with vectorized(ActionRecordingEnv, 0, 2, backend="inline") as envs:
        adapter = to_sb3(envs)
        adapter.reset()
        adapter.step(actions)
        assert adapter.get_attr("action") == actions


def test_indices_may_be_negative_repeated_or_empty():
    with vectorized(Counter, 0, 3, backend="inline") as envs:
        adapter = to_sb3(envs)
        adapter.set_attr("length", 7, indices=-1)
        adapter.set_attr("length", 8, indices=[])
        assert adapter.get_attr("length", [-1, 0, 2]) == [7, 3, 7]
        assert adapter.get_attr("length", []) == []
        assert adapter.env_method("add", 1, indices=[-1, -3]) == [8, 4]
        with pytest.raises(IndexError):
            adapter.get_attr("length", -4)


def test_sb3_reports_the_success_rate():
    class SuccessInfoEnv(Counter):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"is_success": self.length == 2}

    settings = {"env_specific_kwargs": lambda rank: {"length": 2 + 2 * rank}, "backend": "inline"}
    with vectorized(SuccessInfoEnv, seed=0, num_envs=2, log_info=["is_success"], **settings) as envs:
        model = PPO("MlpPolicy", to_sb3(envs), n_steps=8, batch_size=16, n_epochs=1).learn(16)
    assert sorted(model.ep_success_buffer) == [False] * 2 + [True] * 4
    assert sorted(episode["is_success"] for episode in model.ep_info_buffer) == [0] * 2 + [1] * 4


def test_evaluate_runs_an_sb3_policy_on_stacked_images():
    options = {"sensors": {"rgb": {"size": 40}}, "frame_stack": 2, "max_episode_steps": 3, "backend": "inline"}
    with vectorized("Gym_CartPole-v1", seed=0, num_envs=2, **options) as envs:
        adapter = to_sb3(envs)
        model = PPO("MultiInputPolicy", adapter, n_steps=4, batch_size=8)
        assert evaluate(adapter, lambda obs: model.predict(obs)[0], 3).returns.tolist() == [3, 3, 3]


def test_evaluate_applies_sb3s_wrappers_and_reports_raw_returns():
    def select_actions(obs, starts):
        assert starts.tolist() == (obs[:, :4] == 0).all(1).tolist()
        return (obs[:, 6] > 0).astype(int)

    with vectorized("Gym_CartPole-v1", num_envs=3, max_episode_steps=40) as envs:
        expected = evaluate(envs, lambda obs: (obs[:, 2] > 0).astype(int), 8, seed=4)
        wrapped = VecNormalize(VecFrameStack(to_sb3(envs), 2), norm_obs=False)
        actual = evaluate(wrapped, select_actions, 8, seed=4, recurrent=True)
        assert not envs.closed
    assert actual.returns.tolist() == expected.returns.tolist()


def test_has_attr_does_not_unbatch_envs():
    with vectorized("Gym_CartPole-v1", seed=0, num_envs=16) as envs:
        adapter = to_sb3(envs)
        adapter.reset()
        route = envs.options.route
        assert adapter.has_attr("gravity")
        assert not adapter.has_attr("action_masks")
        adapter.step(np.zeros(16, int))
        assert envs.options.route == route
        adapter.set_attr("note", "unbatches the env", 0)
        assert envs.options.route != route
