import numpy as np
import pytest
from gymnasium import spaces
from support import LOCAL_BACKENDS, assert_trees_equal, read_log_rows
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, VectorEnvNormObs
from toys import Counter, Sampler
from trainer_toys import SENSOR_SPACE, VariableLengthEnv, assert_valid_transitions, generate_episode_tags

from envfactory import train_test, vectorized
from envfactory.adapters import to_tianshou


class RandomPolicy(Policy):
    def __init__(self, space):
        super().__init__(action_space=space)
        self.rng = np.random.default_rng(0)

    def forward(self, batch, state=None):
        return Batch(act=self.rng.integers(self.action_space.n, size=len(batch)))


def make_collector(envs, buffer_size=1000):
    collector = Collector(
        RandomPolicy(envs.action_space[0]), envs, VectorReplayBuffer(buffer_size * len(envs), len(envs))
    )
    collector.reset()
    return collector


def get_transitions(collector, env_id=0):
    buffer = collector.buffer.buffers[env_id]
    return buffer[: len(buffer)]


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_replay_buffer_stores_one_valid_transition_per_step(backend):
    with vectorized(
        VariableLengthEnv, seed=0, num_envs=3, max_episode_steps=4, record_rollouts=True, backend=backend
    ) as envs:
        collector = make_collector(to_tianshou(envs))
        for _ in range(4):
            collector.collect(n_step=3 * 10)
    for env_id in range(3):
        transitions = get_transitions(collector, env_id)
        assert len(transitions) == 40
        assert_valid_transitions(
            transitions.obs,
            transitions.act,
            transitions.rew,
            transitions.obs_next,
            transitions.terminated,
            transitions.truncated,
        )
        tags = transitions.obs[transitions.obs[:, 0] == 0, 2].tolist()
        assert tags == generate_episode_tags(env_id, len(tags))
        assert_trees_equal(transitions.info.n, transitions.obs_next[:, 0].astype(int))


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (2,)), SENSOR_SPACE], ids=["vector", "dict"])
def test_collecting_by_episode_matches_tianshou_vector_env(space):
    reference = DummyVectorEnv([lambda: Sampler(space)] * 3)
    for env_id, worker in enumerate(reference.workers):  # Its first reset is unseeded, unlike the adapter's.
        worker.env.np_random = np.random.default_rng(4 + env_id)
    with vectorized(lambda: Sampler(space), seed=0, num_envs=3, backend="inline") as envs:
        adapter = to_tianshou(envs)
        adapter.seed(4)
        collectors = [make_collector(adapter), make_collector(reference)]
        assert_trees_equal(*(collector.collect(n_episode=10).returns for collector in collectors))
    for env_id in range(3):
        transitions = [get_transitions(collector, env_id) for collector in collectors]
        for key in ("obs", "act", "rew", "obs_next", "terminated", "truncated"):
            assert_trees_equal(
                *(batch[key].to_dict() if isinstance(batch[key], Batch) else batch[key] for batch in transitions), key
            )


def test_breakout_continues_after_lost_life_and_test_episodes_span_all_lives(tmp_path):
    options = {"log_dir": tmp_path, "vis_interval": None, "env_specific_kwargs": {"img_height": 8, "img_width": 8}}
    train, test = train_test("Atari_Breakout", 0, num_train=1, num_test=2, **options)
    with train, test:
        collector = make_collector(to_tianshou(train), 2000)
        collector.collect(n_episode=10)
        result = make_collector(to_tianshou(test), 2000).collect(n_episode=3)
    final_infos = get_transitions(collector)[get_transitions(collector).done].info
    assert final_infos.lives.tolist() == [4, 3, 2, 1, 0] * 2
    assert final_infos.episode.r[4::5].tolist() == [row["r"] for row in read_log_rows(tmp_path)]
    episodes = [(row["r"], row["l"]) for row in read_log_rows(tmp_path, "val")]
    assert list(zip(result.returns, result.lens, strict=True)) == episodes


def test_mid_episode_and_seeded_resets_reach_the_vector_env():
    with vectorized(Counter, seed=0, num_envs=2, backend="inline") as envs:
        adapter = to_tianshou(envs)
        adapter.reset()
        adapter.step(np.array([1, 1]))
        obs, infos = adapter.reset(1)
        assert obs.tolist() == [[0, 0, generate_episode_tags(1, 2)[1]]]
        assert infos.tolist() == [{"began": True}]
        assert adapter.step(np.array([1, 1]), [1, 0])[0][:, 0].tolist() == [1, 2]
        assert adapter.step(np.array([1]), 0)[2].tolist() == [True]
        assert adapter.reset([0], seed=9)[0][0, 2] == generate_episode_tags(9, 1)[0]


def test_adapter_supports_dict_actions_attributes_and_tianshou_wrappers():
    actions = spaces.Dict(turn=spaces.Discrete(3), push=spaces.Box(0, 1, (2,)))
    with vectorized(lambda: Sampler(spaces.Box(5, 6, (2,)), actions), num_envs=2, backend="inline") as envs:
        adapter = VectorEnvNormObs(to_tianshou(envs))
        adapter.reset()
        assert len(adapter) == 2
        assert adapter.action_space == [actions] * 2
        assert abs(adapter.step(Batch([actions.sample(), actions.sample()]))[0]).max() < 3
        adapter.set_env_attr("mark", [1], id=1)
        assert adapter.get_env_attr("mark", 1) == [[1]]
        adapter.close()
        assert envs.closed


def test_tuple_observations_are_rejected():
    with vectorized("Gym_Blackjack-v1") as envs, pytest.raises(ValueError, match="no Tuple observations"):
        to_tianshou(envs)


@pytest.mark.parametrize("reset_ids", [[], [1]])
def test_a_seed_takes_effect_in_all_envs_without_a_full_reset(reset_ids):
    with vectorized(Counter, seed=0, num_envs=2, backend="inline") as envs:
        adapter = to_tianshou(envs)
        adapter.reset()
        adapter.seed(5)
        if reset_ids:
            assert adapter.reset(reset_ids)[0][:, 2].tolist() == generate_episode_tags(6, 1)
        obs = adapter.step(np.zeros(2, int))[0]
    assert obs[:, 2].tolist() == generate_episode_tags(5, 1) + generate_episode_tags(6, 1)


def test_finished_env_repeats_its_final_step_until_reset():
    with vectorized([lambda: Counter(1), Counter], seed=0, num_envs=2, backend="inline") as envs:
        adapter = to_tianshou(envs)
        adapter.reset()
        adapter.step([0, 0])
        obs, reward, terminated, _, infos = adapter.step([0, 0], [1, 0])
        assert (obs[:, 0].tolist(), reward.tolist(), terminated.tolist()) == ([2, 1], [1, 0], [False, True])
        assert [info["env_id"] for info in infos] == [1, 0]
        assert adapter.reset([0])[0][0, 2] == generate_episode_tags(0, 2)[1]
