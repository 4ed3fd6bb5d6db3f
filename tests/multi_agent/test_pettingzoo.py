"""PettingZoo's envs, compared with plain PettingZoo loops."""

import functools
import importlib.util
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import assert_trees_equal, skip_if_missing
from video_support import decode_video, list_videos

from envfactory import list_scenarios, transforms, vectorized
from envfactory.cli import main
from envfactory.core.errors import NoSavedStates
from envfactory.testing import check_simulator

pytestmark = skip_if_missing("pettingzoo", "mpe2")

SPREAD_ID = "PettingZoo_mpe2.simple_spread_v4"
CONNECT_FOUR_ID = "PettingZoo_classic.connect_four_v3"
NEEDS_ATARI = skip_if_missing("multi_agent_ale_py", "ale_py")
PROCESS_OPTIONS = {"backend": "process", "num_workers": 2}


@pytest.fixture
def toys():
    return importlib.import_module("agent_toys")


def make_plain_env(api, scenario, **settings):
    import mpe2  # noqa: F401
    import pettingzoo

    if scenario.startswith("atari."):
        settings["auto_rom_install_path"] = Path(importlib.util.find_spec("ale_py").origin).parent / "roms"
    return pettingzoo.make(api, scenario.replace("mpe2.", "mpe.").replace(".", "/"), **settings)


@pytest.mark.parametrize(
    ("scenario", "settings", "options"),
    [
        ("mpe2.simple_spread_v4", {}, {}),
        ("mpe2.simple_spread_v4", {"continuous_actions": True}, {"autoreset_mode": "next_step"}),
        ("mpe2.simple_spread_v4", {"N": 6, "local_ratio": 0.3, "terminate_on_success": True}, {}),
        ("mpe2.simple_spread_v4", {"num_agent_neighbors": 1, "radius": 0.5, "benchmark_data": True}, {}),
        ("mpe2.simple_tag_v4", {}, {"autoreset_mode": "disabled"}),
        ("mpe2.simple_speaker_listener_v4", {}, PROCESS_OPTIONS),
        ("mpe2.simple_adversary_v3", {}, PROCESS_OPTIONS | {"autoreset_mode": "next_step"}),
        ("classic.rps_v2", {}, {}),
        pytest.param("atari.pong_v3", {"max_cycles": 150, "obs_type": "ram"}, {}, marks=NEEDS_ATARI),
    ],
)
def test_parallel_env_matches_plain_loop(toys, scenario, settings, options):
    with vectorized(
        f"PettingZoo_{scenario}", 5, 3, env_specific_kwargs=settings, **{"backend": "inline"} | options
    ) as envs:
        for env_id, episodes in enumerate(toys.collect_episodes(envs, 2)):
            toys.assert_matches_parallel_loop(
                envs, make_plain_env("parallel", scenario, **settings), episodes, 5 + env_id
            )


def test_every_mpe_env_matches_plain_loop_with_actions_outside_bounds(toys):
    scenarios = [name.partition("_")[2] for name in list_scenarios("PettingZoo") if "mpe2." in name]
    assert len(scenarios) >= 12
    settings = {"continuous_actions": True, "max_cycles": 4}
    for scenario in scenarios:
        with vectorized(f"PettingZoo_{scenario}", 1, 1, env_specific_kwargs=settings, backend="inline") as envs:
            env = make_plain_env("parallel", scenario, **settings)
            toys.assert_matches_parallel_loop(envs, env, toys.collect_episodes(envs, 2)[0], 1)
    with vectorized(SPREAD_ID, 1, 1, env_specific_kwargs=settings, backend="inline") as envs:
        actions = np.linspace(-2, 3, 15).reshape(1, 3, 5)
        envs.reset(seed=0)
        obs = envs.step(actions)[0]
        envs.reset(seed=0)
        assert_trees_equal(obs, envs.step(actions.clip(0, 1))[0])


def add_reward_bonus(env):
    step = env.step

    def step_with_bonus(actions):
        observations, rewards, *results = step(actions)
        return observations, {agent: reward + 1 for agent, reward in rewards.items()}, *results

    env.step = step_with_bonus


def scale_observations(env):
    observe = env.aec_env.observe
    env.aec_env.observe = lambda agent: 2 * observe(agent)


def add_move_penalty(env):
    base_env = env.unwrapped
    step = base_env.step

    def step_with_penalty(action):
        agent = base_env.agent_selection
        step(action)
        if action is not None:
            base_env.rewards[agent] -= 0.5

    base_env.step = step_with_penalty


def add_observation_noise(env):
    base_env = env.unwrapped
    observe = base_env.scenario.observation
    base_env.scenario.observation = lambda agent, world: observe(agent, world) + base_env.np_random.normal()


def use_float32_positions(env):
    scenario = env.unwrapped.scenario
    reset_world = scenario.reset_world

    def reset_to_float32(world, rng):
        reset_world(world, rng)
        for entity in world.entities:
            entity.state.p_pos = entity.state.p_pos.astype(np.float32)

    scenario.reset_world = reset_to_float32


@pytest.mark.parametrize("modify", [add_reward_bonus, scale_observations, add_move_penalty, add_observation_noise])
def test_modified_mpe_instance_matches_plain_loop(toys, modify):
    def make_env():
        env = make_plain_env("parallel", "mpe2.simple_spread_v4", max_cycles=5)
        modify(env)
        return env

    with vectorized(make_env, 0, 1, backend="inline") as envs:
        toys.assert_matches_parallel_loop(envs, make_env(), toys.collect_episodes(envs, 2)[0], 0)


@pytest.mark.parametrize("modify", [add_reward_bonus, add_move_penalty, use_float32_positions])
def test_mpe_instance_modified_after_construction_matches_plain_loop(toys, modify):
    plain_env = make_plain_env("parallel", "mpe2.simple_spread_v4", max_cycles=5)
    modify(plain_env)
    with vectorized(SPREAD_ID, 0, 1, max_episode_steps=5, backend="inline") as envs:
        envs.apply(lambda env: modify(env.env))
        toys.assert_matches_parallel_loop(envs, plain_env, toys.collect_episodes(envs, 2)[0], 0)


@pytest.mark.parametrize("is_patched_first", [True, False])
@pytest.mark.parametrize(
    ("target", "replacement"),
    [
        ("mpe2.simple_spread.simple_spread.Scenario.global_reward", lambda self, world: 7.0),
        ("mpe2.simple_spread.simple_spread.padded_comms", lambda *args, **kwargs: [np.ones(4)]),
        ("mpe2._mpe_utils.partial_observability.nearest_entities", lambda agent, entities, *args: entities[::-1]),
    ],
)
def test_patched_mpe_function_matches_plain_loop(toys, monkeypatch, target, replacement, is_patched_first):
    if is_patched_first:
        monkeypatch.setattr(target, replacement)
    with vectorized(SPREAD_ID, 0, 1, max_episode_steps=5, backend="inline") as envs:
        monkeypatch.setattr(target, replacement)
        plain_env = make_plain_env("parallel", "mpe2.simple_spread_v4", max_cycles=5)
        toys.assert_matches_parallel_loop(envs, plain_env, toys.collect_episodes(envs, 2)[0], 0)


def test_patched_wrapper_class_is_used(monkeypatch):
    target = "pettingzoo.utils.wrappers.AssertOutOfBoundsWrapper.observe"
    monkeypatch.setattr(target, lambda self, agent: np.ones(18, np.float32))
    with vectorized(SPREAD_ID, 0, 1, backend="inline") as envs:
        assert (envs.reset()[0] == 1).all()


@pytest.mark.parametrize(
    ("version", "expected_type"), [(None, "FastScenario"), ("1.1.0", "Scenario"), ("1.3.0", "Scenario")]
)
def test_only_the_mirrored_mpe_version_is_accelerated(monkeypatch, version, expected_type):
    if version:
        monkeypatch.setattr("mpe2.__version__", version)
    with vectorized(SPREAD_ID, 0, 1, backend="inline") as envs:
        envs.reset()
        assert envs.apply(lambda env: type(env.env.unwrapped.scenario).__name__) == (expected_type,)


@skip_if_missing("pymunk")
def test_agents_that_end_early_match_plain_loop(toys):
    scenario = "butterfly.knights_archers_zombies_v11"
    settings = {"spawn_delay": 2, "max_zombies": 40}
    with vectorized(f"PettingZoo_{scenario}", 0, 1, env_specific_kwargs=settings, backend="inline") as envs:
        (episodes,) = toys.collect_episodes(envs, 2)
        toys.assert_matches_parallel_loop(envs, make_plain_env("parallel", scenario, **settings), episodes, 0)
        with pytest.raises(NoSavedStates, match="pygame"):
            envs.get_state()
    assert any(0 < step["info"]["agent_mask"].sum() < 4 for episode in episodes for step in episode)


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        ("classic.connect_four_v3", PROCESS_OPTIONS),
        ("classic.tictactoe_v3", {"autoreset_mode": "next_step"}),
        pytest.param("classic.leduc_holdem_v4", {"autoreset_mode": "disabled"}, marks=skip_if_missing("rlcard")),
    ],
)
def test_turn_based_env_matches_plain_loop(toys, scenario, options):
    with vectorized(f"PettingZoo_{scenario}", 5, 3, **{"backend": "inline"} | options) as envs:
        for env_id, episodes in enumerate(toys.collect_episodes(envs, 3)):
            toys.assert_matches_aec_loop(envs, make_plain_env("aec", scenario), episodes, 5 + env_id)


@pytest.mark.parametrize("mode", ["same_step", "next_step", "disabled"])
def test_functions_may_return_either_api(toys, mode):
    make_env = functools.partial(toys.Countdown, mask_source="observation", has_scout=True)
    with vectorized(make_env, 0, 2, backend="inline", autoreset_mode=mode) as envs:
        assert envs.agent_groups == {"unit": ("unit_0", "unit_2"), "scout": ("scout_0",)}
        toys.assert_matches_parallel_loop(envs, make_env(), toys.collect_episodes(envs, 2)[1], 1)
    with vectorized(toys.Elimination, 0, 2, backend="inline", autoreset_mode=mode) as envs:
        toys.assert_matches_aec_loop(envs, toys.Elimination(), toys.collect_episodes(envs, 8)[1], 1)


def test_spaces_and_names():
    with vectorized("PettingZoo_simple_spread_v4", 0, 2, backend="inline") as envs:
        assert (envs.agents, envs.agent_groups) == (("agent_0", "agent_1", "agent_2"), {})
        assert (envs.observation_space.shape, envs.action_space.shape) == ((2, 3, 18), (2, 3))
    with vectorized("PettingZoo_mpe2.simple_tag_v4", 0, 2, backend="inline") as envs:
        assert {key: space.shape for key, space in envs.observation_space.items()} == {
            "adversary": (2, 3, 16),
            "agent": (2, 1, 14),
        }
    with vectorized("Gym_CartPole-v1") as envs:
        assert (envs.agents, envs.agent_groups, envs.agent_layout) == ((), {}, None)


def test_state_sensor_is_in_observations_and_final_observations():
    with vectorized(SPREAD_ID, 0, 2, sensors=["DEFAULT", "state"], max_episode_steps=1, backend="inline") as envs:
        envs.reset()
        obs, _, _, _, info = envs.step(envs.action_space.sample())
        assert_trees_equal(obs["state"], np.stack(envs.call("state")))
    final_obs = info["final_obs"][1]
    assert_trees_equal(final_obs["state"], final_obs["DEFAULT"].ravel())
    assert (final_obs["state"] != obs["state"][1]).any()


@pytest.mark.parametrize(("limit", "expected_length"), [(None, 25), (7, 7), (40, 40)])
def test_max_episode_steps_replaces_max_cycles(toys, limit, expected_length):
    with vectorized(SPREAD_ID, 0, 1, max_episode_steps=limit, backend="inline") as envs:
        ((episode,),) = toys.collect_episodes(envs, 1)
        assert len(episode) - 1 == envs.max_episode_steps == expected_length
    assert episode[-1]["truncated"]


@pytest.mark.parametrize(
    "scenario",
    [
        "mpe2.simple_tag_v4",
        "classic.connect_four_v3",
        pytest.param("classic.leduc_holdem_v4", marks=skip_if_missing("rlcard")),
        pytest.param("atari.pong_v3", marks=NEEDS_ATARI),
    ],
)
def test_checkpoint_continues_in_new_envs(toys, scenario):
    make_envs = functools.partial(vectorized, f"PettingZoo_{scenario}", 0, 2, backend="inline", frame_stack=2)
    with make_envs() as envs:
        obs, _, _, _, info = toys.play_legal_actions(envs, envs.reset()[1], 70)[-1]
        checkpoint = envs.checkpoint()
        states = pickle.loads(pickle.dumps(envs.get_state()))
        expected = toys.play_legal_actions(envs, info, 40)
    with make_envs() as envs:
        restored_obs, restored_info = envs.restore(checkpoint)
        assert_trees_equal(restored_obs, obs)
        assert_trees_equal(toys.play_legal_actions(envs, restored_info, 40), expected)
    with make_envs() as envs:
        assert_trees_equal(envs.set_state(states), obs)
        assert_trees_equal(toys.play_legal_actions(envs, info, 40), expected)


@NEEDS_ATARI
def test_atari_transforms_apply_to_each_player():
    preprocess = transforms.compose(transforms.grayscale, transforms.resize(84))
    options = {"preprocessing_fn": transforms.independent({"DEFAULT": preprocess}), "addl_repeat_count": 3}
    with vectorized("PettingZoo_atari.pong_v3", 0, 1, sensors=["DEFAULT", "agent_id"], **options) as envs:
        obs, _ = envs.reset()
    assert obs["DEFAULT"].shape[:4] == (1, 2, 84, 84)
    assert obs["agent_id"].tolist() == [[[1, 0], [0, 1]]]


@skip_if_missing("av")
@pytest.mark.parametrize("env_id", ["PettingZoo_mpe2.simple_speaker_listener_v4", CONNECT_FOUR_ID])
def test_video_does_not_change_rollout(toys, env_id, tmp_path):
    rollouts = []
    for options in ({}, {"log_dir": tmp_path, "vis_interval": 100}):
        with vectorized(env_id, 0, 1, max_episode_steps=3, backend="inline", **options) as envs:
            rollouts.append(toys.play_legal_actions(envs, envs.reset()[1], 5))
    assert_trees_equal(*rollouts)
    (path,) = list_videos(tmp_path)
    frames, _, _ = decode_video(path)
    assert (frames[0] != frames[-1]).any()


@pytest.mark.parametrize("closed_env_id", [SPREAD_ID, lambda: make_plain_env("aec", "mpe2.simple_spread_v4")])
def test_closing_one_env_leaves_others_able_to_render(closed_env_id):
    env_id = "PettingZoo_mpe2.simple_speaker_listener_v4"
    with vectorized(env_id, 0, 1, sensors={"rgb": {"size": 32}}, render_mode="rgb_array", backend="inline") as envs:
        vectorized(closed_env_id, 0, 1, backend="inline").close()
        assert envs.reset()[0]["rgb"].shape == (1, 32, 32, 3)
        assert envs.render()[0].shape == (700, 700, 3)


@pytest.mark.parametrize("env_id", ["PettingZoo_mpe2.simple_speaker_listener_v4", "PettingZoo_classic.tictactoe_v3"])
def test_simulator_conforms_and_runs_from_the_command_line(env_id, capsys):
    check_simulator(env_id)
    assert main(["run", env_id, "--steps", "300", "--num-envs", "2", "--backend", "inline"]) == 0
    assert "episodes" in capsys.readouterr().out


def test_attributes_are_those_of_the_pettingzoo_env(toys):
    with vectorized(SPREAD_ID, 0, 2, backend="inline") as envs:
        envs.set_attr("max_cycles", 3, env_ids=[1])
        envs.set_attr("world.damping", 0.5)
        assert (envs.get_attr("max_cycles"), envs.get_attr("world.damping")) == ((25, 3), (0.5, 0.5))
        assert [len(episodes[0]) - 1 for episodes in toys.collect_episodes(envs, 1)] == [25, 3]


def test_module_with_parallel_env_is_an_id(tmp_path, monkeypatch):
    (tmp_path / "countdown_v0.py").write_text("from agent_toys import Countdown as parallel_env\n")
    monkeypatch.syspath_prepend(tmp_path)
    with vectorized("PettingZoo_countdown_v0", backend="inline", env_specific_kwargs={"has_scout": True}) as envs:
        assert envs.agents == ("unit_0", "scout_0", "unit_2")


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("PettingZoo_mpe2.simple_spread_v3", {}, "simple_spread_v4"),
        (SPREAD_ID, {"env_specific_kwargs": {"max_cycle": 3}}, "Unknown key 'max_cycle'"),
        (CONNECT_FOUR_ID, {"env_specific_kwargs": {"size": 3}}, "Unknown key 'size'"),
        (SPREAD_ID, {"env_specific_kwargs": {"render_mode": "human"}}, "as an argument of vectorized"),
        (SPREAD_ID, {"wrappers": [lambda env, rank: env]}, "returns the wrapped PettingZoo env"),
        (SPREAD_ID, {"env_specific_kwargs": lambda rank: {"N": 2 + rank}}, "same agents"),
        ([SPREAD_ID, "Gym_CartPole-v1"], {}, "a single agent"),
        (CONNECT_FOUR_ID, {"addl_repeat_count": 1}, "addl_repeat_count is not supported in a turn-based game"),
        (CONNECT_FOUR_ID, {"action_delay": 1}, "action_delay is not supported"),
        (CONNECT_FOUR_ID, {"action_fn": abs}, "action_fn is not supported"),
        (SPREAD_ID, {"sensors": ["state"], "add_timestep": True}, "have no agent axis"),
        (SPREAD_ID, {"sensors": {"DEFAULT": {"size": 2}}}, "has an agent axis, so it takes no size"),
        (lambda: make_plain_env("aec", "mpe2.simple_tag_v4"), {}, "Return the parallel version"),
    ],
)
def test_invalid_request_names_its_cause(env_id, options, message):
    with pytest.raises(ValueError, match=message):
        vectorized(env_id, 0, 2, backend="inline", **options)
