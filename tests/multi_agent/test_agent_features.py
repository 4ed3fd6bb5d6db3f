"""The features of the vector env on an agent axis, with toy envs whose results are known exactly."""

import functools
import importlib

import numpy as np
import pytest
from gymnasium import spaces
from support import assert_trees_equal, read_log_rows, skip_if_missing

from envfactory import EnvError, call_to_run, train_test, transforms, vectorized
from envfactory.core.agents import add_agent_axis, remove_agent_axis
from envfactory.testing import check_simulator

pytestmark = skip_if_missing("pettingzoo")

ONES = np.ones((2, 3), int)
MODES = ["same_step", "next_step", "disabled"]


@pytest.fixture
def toys():
    return importlib.import_module("agent_toys")


def make_envs(env_fn, settings=None, **options):
    return vectorized(env_fn, 0, 2, env_specific_kwargs=settings or {}, **{"backend": "inline"} | options)


def prepare_running_sum(space):
    total = np.zeros(space.shape, np.float32)

    def add_observation(obs):
        total[:] += obs
        return total.copy()

    return add_observation, spaces.Box(0, np.inf, space.shape)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 5], start=[1, 0]),
        spaces.MultiBinary(4),
        spaces.MultiBinary([2, 3]),
        spaces.Box(0, 1, ()),
        spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, np.arange(2), dtype=np.int8)])),
    ],
)
def test_agent_axis_can_be_removed_again(space):
    assert remove_agent_axis(add_agent_axis(space, 3)) == space


def test_statistics_and_logs_have_each_agents_return(toys, tmp_path):
    episodes = []
    options = {"gae_gamma": 0.9, "reward_fn": lambda step: -step.reward, "on_episode": episodes.append}
    with make_envs(toys.Countdown, log_dir=tmp_path, vis_interval=None, record_rollouts=True, **options) as envs:
        envs.reset()
        info = [envs.step(ONES) for _ in range(4)][-1][-1]
    assert info["episode"]["agent_returns"].tolist() == [[2, 44, 63]] * 2
    assert info["episode"]["r"].tolist() == [109, 109]
    assert info["rollout"]["rews"][0].tolist() == [[-1, -11, -21], [-1, -11, -21], [0, -11, -21], [0, -11, 0]]
    expected = {"r": 109, "return_unit_0": 2, "return_unit_1": 44, "return_unit_2": 63}
    assert [{key: row[key] for key in expected} for row in read_log_rows(tmp_path)] == [expected] * 2
    assert episodes[0].info["return_unit_1"] == 44


def test_action_repeat_sums_rewards_and_keeps_ends_of_agents(toys):
    with make_envs(toys.Countdown, addl_repeat_count=2) as envs:
        envs.reset()
        obs, rewards, _, _, info = envs.step(ONES)
        final_obs = envs.step(ONES)[4]["final_obs"]
    assert obs[0].tolist() == [[2, 0], [3, 1], [3, 2]]
    assert final_obs[0].tolist() == [[0, 0], [4, 1], [0, 0]]
    assert rewards[0].tolist() == [2, 33, 63]
    assert info["agent_terminated"][0].tolist() == [True, False, True]


def test_action_delay_applies_to_each_agent(toys):
    with make_envs(toys.Countdown, action_delay=1) as envs:
        envs.reset()
        rewards = [envs.step([[0, 1, 2]] * 2)[1][0].tolist() for _ in range(2)]
    assert rewards == [[0, 10, 20], [0, 11, 22]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("options", "expected_terminated"),
    [
        ({"max_episode_steps": 2}, [True, False, False]),
        ({"termination_fn": lambda step: step.next_obs[:, 1, 0] == 2}, [True, True, True]),
    ],
)
def test_episode_end_from_an_option_ends_all_agents(toys, mode, options, expected_terminated):
    with make_envs(toys.Countdown, autoreset_mode=mode, **options) as envs:
        _, _, last_step = toys.collect_episodes(envs, 1)[0][0]
    assert not last_step["info"]["agent_mask"].any()
    assert last_step["info"]["agent_terminated"].tolist() == expected_terminated


def test_frame_stack_and_timestep_follow_the_agent_axis(toys):
    with make_envs(toys.Countdown, sensors=["DEFAULT", "state"], frame_stack=2) as envs:
        envs.reset()
        obs = envs.step(ONES)[0]
    assert obs["DEFAULT"][1].tolist() == [[[0, index], [1, index]] for index in range(3)]
    assert obs["state"][1].tolist() == [[0], [1]]
    with make_envs(toys.Countdown, frame_stack=2, frame_stack_axis=0, add_timestep=True) as envs:
        envs.reset()
        assert envs.step(ONES[:1], env_ids=[1])[0].tolist() == [[[0, index, 1, index, 1] for index in range(3)]]


def test_sensors_of_groups(toys):
    sensors = ["scout", "agent_id", "action_mask"]
    with make_envs(toys.Countdown, {"has_scout": True, "mask_source": "info"}, sensors=sensors, frame_stack=1) as envs:
        obs, _ = envs.reset()
        assert envs.observation_space.contains(obs)
    assert obs["scout"][0].tolist() == [[[0, 1]]]
    assert obs["agent_id"]["unit"][0].tolist() == [[[1, 0, 0]], [[0, 0, 1]]]
    assert obs["action_mask"]["scout"][0].tolist() == [[[0, 1, 1, 1]]]


def test_each_agent_has_its_own_transform(toys):
    with make_envs(toys.Countdown, {"has_scout": True}, preprocessing_fn=prepare_running_sum) as envs:
        envs.reset()
        actions = {"unit": ONES[:, :2], "scout": ONES[:, :1]}
        states = envs.get_state()
        envs.step(actions)
        envs.set_state(states)
        obs = envs.step(actions)[0]
    assert (obs["unit"][1].tolist(), obs["scout"][1].tolist()) == ([[1, 0], [1, 4]], [[1, 2]])


def test_transform_error_names_the_env(toys):
    def prepare_transform(space):
        return (lambda obs: obs * (1 // int(obs[0] != 1))), space

    reset_options = lambda rank: {"start": rank}  # noqa: E731
    with (
        make_envs(toys.Countdown, preprocessing_fn=prepare_transform, reset_options=reset_options) as envs,
        pytest.raises(EnvError, match="rank 1: reset"),
    ):
        envs.reset()


def test_noise_differs_between_agents_and_repeats_with_the_seed(toys):
    with make_envs(toys.Countdown, preprocessing_fn=transforms.add_noise(1.0), reset_options={"start": 50}) as envs:
        obs = envs.reset(seed=3)[0]
        assert_trees_equal(envs.reset(seed=3)[0], obs)
    assert len(set(obs[:, :, 0].ravel())) == 6


def test_turn_based_stack_has_only_the_players_own_observations(toys):
    with make_envs(toys.Elimination, sensors=["DEFAULT", "agent_id"], frame_stack=2) as envs:
        observations = [envs.reset()[0], *(envs.step([action, 0])[0] for action in (0, 0, 0, 1, 0, 1))]
    assert [obs["DEFAULT"][0].tolist() for obs in observations] == [
        [[0, 0], [0, 0]],
        [[1, 1], [1, 1]],
        [[2, 2], [2, 2]],
        [[0, 0], [3, 0]],
        [[1, 1], [4, 1]],
        [[2, 2], [5, 2]],
        [[0, 0], [0, 0]],
    ]
    assert observations[4]["agent_id"][0].tolist() == [[0, 1, 0]] * 2


@pytest.mark.parametrize("mode", MODES)
def test_agents_share_normalization_and_ended_agents_do_not_count(toys, mode):
    options = {"sensors": ["DEFAULT", "state", "agent_id"], "gae_gamma": 0.5, "autoreset_mode": mode}
    with make_envs(toys.Countdown, **options) as envs:
        envs.reset()
        obs, rewards, _, _, _ = [envs.step(ONES) for _ in range(3)][-1]
        assert envs.observation_space.contains(obs)
    stats = envs.normalizer.observations
    live_observations = np.array([(step, index) for index, life in enumerate((2, 4, 3)) for step in range(life)])
    np.testing.assert_allclose(stats["DEFAULT"].mean, live_observations.mean(0), rtol=1e-3)
    np.testing.assert_allclose(stats["state"].mean, [1.5], rtol=1e-3)
    assert stats["agent_id"] is None
    expected_obs = ([3, 1] - live_observations.mean(0)) / live_observations.std(0)
    np.testing.assert_allclose(obs["DEFAULT"][0, 1], expected_obs, rtol=1e-2)
    returns = [[1, 11, 21], [1.5, 16.5, 31.5], [0.75, 19.25, 36.75]]
    np.testing.assert_allclose(rewards[0], np.array([0, 11, 21]) / np.std(returns), rtol=1e-3)


def test_validation_envs_get_raw_rewards(toys):
    with make_envs(toys.Countdown, num_val_processes=1, gae_gamma=0.5) as envs:
        envs.reset()
        rewards = envs.step(ONES)[1]
    assert rewards[1].tolist() == [1, 11, 21] != rewards[0].tolist()
    train_envs, test_envs = train_test(toys.Countdown, 0, 1, 1, gae_gamma=0.5, backend="inline")
    with train_envs, test_envs:
        assert train_envs.normalizer is test_envs.normalizer
        assert test_envs.reset()[0].shape == (1, 3, 2)


@pytest.mark.parametrize("mode", MODES)
def test_checkpoint_with_all_features_continues_on_workers(toys, mode):
    make_featured_envs = functools.partial(
        make_envs,
        toys.Countdown,
        {"has_scout": True, "mask_source": "info"},
        sensors=["DEFAULT", "state"],
        preprocessing_fn=transforms.independent({"DEFAULT": transforms.add_noise(0.1)}),
        frame_stack=2,
        add_timestep=True,
        gae_gamma=0.9,
        record_rollouts=True,
        autoreset_mode=mode,
    )
    with make_featured_envs() as envs:
        info = toys.play_legal_actions(envs, envs.reset()[1], 7)[-1][-1]
        checkpoint = envs.checkpoint()
        expected = toys.play_legal_actions(envs, info, 7)
    with make_featured_envs(backend="process", num_workers=2) as envs:
        assert_trees_equal(toys.play_legal_actions(envs, envs.restore(checkpoint)[1], 7), expected)


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_crash_truncates_all_agents_and_keeps_the_info_entries(toys, mode, tmp_path):
    settings = {"mask_source": "info", "crash_path": str(tmp_path / "crash")}
    options = {"backend": "process", "num_workers": 1, "on_crash": "restart", "log_dir": tmp_path}
    with make_envs(toys.Countdown, settings, autoreset_mode=mode, vis_interval=None, **options) as envs:
        envs.reset()
        envs.step(ONES)
        (tmp_path / "crash").touch()
        _, rewards, _, truncated, info = envs.step(2 * ONES)
        last_info = info.get("final_info", info)
        assert truncated.all()
        assert rewards.tolist() == [[0, 0, 0]] * 2
        assert not last_info["agent_mask"].any()
        assert last_info["_action_mask"].all()
        assert any("episode" in result[-1] for result in toys.play_legal_actions(envs, info, 5))
    first_row = read_log_rows(tmp_path)[0]
    assert (first_row["restarted"], first_row["r"], first_row["return_unit_2"]) == (1, 33, 21)


def test_conformance_suite_requires_the_agent_entries(toys, monkeypatch):
    monkeypatch.setattr("envfactory.simulators.pettingzoo.parallel.SimultaneousEnv._build_info", lambda self: {})
    with pytest.raises(AssertionError, match="every info needs the entries"):
        check_simulator(toys.Countdown)


def test_randomize_assigns_attributes_of_the_pettingzoo_env(toys):
    randomize = {"lifetimes": lambda defaults, rng: np.ones_like(defaults)}
    with make_envs(toys.Countdown, {"lifetimes": np.array([2, 4, 3])}, randomize=randomize) as envs:
        envs.reset()
        assert envs.step(ONES)[2].all()


def test_call_to_run_rejects_agents(toys):
    with pytest.raises(ValueError, match=r"needs a single-agent env.*vectorized"):
        call_to_run(toys.Countdown)()
