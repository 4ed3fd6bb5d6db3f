"""Lives, episodes, reward clipping and no-op starts, on both envpool and ale-py."""

import dataclasses

import gymnasium
import numpy as np
import pytest
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, read_log_rows, skip_if_missing

from envfactory import call_to_run, vectorized

pytestmark = skip_if_missing("envpool", "ale_py")
parametrize_routes = pytest.mark.parametrize(
    "id_template", ["Atari_{}", "Gym_{}NoFrameskip-v4"], ids=["envpool", "ale"]
)


def get_final_info(info):
    return info.get("final_info", info)


@parametrize_routes
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_lives_decrease_across_resets_and_log_has_whole_episodes(id_template, mode, tmp_path):
    with vectorized(
        id_template.format("Breakout"), 0, log_dir=tmp_path, vis_interval=None, autoreset_mode=mode
    ) as envs:
        results = collect_rollout(envs, 520)
    steps = [result for result in results if len(result) == 5]
    final_steps = [step for step in steps if step[2][0]]
    assert [get_final_info(step[4])["lives"][0] for step in final_steps[:10]] == [4, 3, 2, 1, 0] * 2
    assert ["episode" in step[4] for step in final_steps[:10]] == ([False] * 4 + [True]) * 2
    first_episode = steps[: next(n for n, step in enumerate(steps, 1) if "episode" in step[4])]
    rows = read_log_rows(tmp_path)
    assert len(rows) == len(final_steps) // 5
    assert rows[0]["l"] == len(first_episode) - (4 if mode == "next_step" else 0)
    assert rows[0]["r"] == sum(step[1][0] for step in first_episode)


@parametrize_routes
def test_only_training_envs_clip_rewards_and_use_episodic_life(id_template, tmp_path):
    options = {"num_val_processes": 1, "vis_interval": None, "addl_repeat_count": 3, "backend": "inline"}
    with vectorized(id_template.format("SpaceInvaders"), 0, 2, tmp_path, **options) as envs:
        assert envs.is_validation.tolist() == [False, True]
        steps = collect_rollout(envs, 300)[1:]
    rewards, terminated = (np.array([step[item] for step in steps]) for item in (1, 2))
    assert set(rewards[:, 0]) == {0, 1}
    assert rewards[:, 1].max() >= 5
    train = read_log_rows(tmp_path)
    val = read_log_rows(tmp_path, "val")
    assert terminated[:, 1].sum() == len(val) > 0
    assert terminated[:, 0].sum() >= 3 * len(train) > 0
    assert val[0]["r"] == rewards[: int(val[0]["l"]), 1].sum()
    assert train[0]["r"] >= 5 * rewards[: int(train[0]["l"]), 0].sum() > 0


@parametrize_routes
def test_settings_override_training_and_validation_defaults(id_template):
    settings = {"episodic_life": False, "reward_clip": False}
    with vectorized(id_template.format("SpaceInvaders"), 0, env_specific_kwargs=settings, addl_repeat_count=3) as envs:
        steps = collect_rollout(envs, 200)[1:]
    assert max(step[1][0] for step in steps) >= 5
    assert all(step[2][0] == ("episode" in step[4]) for step in steps)
    settings = {"episodic_life": True}
    with vectorized(id_template.format("Breakout"), 0, env_specific_kwargs=settings, num_val_processes=1) as envs:
        assert any(step[2][0] and "episode" not in step[4] for step in collect_rollout(envs, 100)[1:])


@parametrize_routes
def test_truncated_episode_is_logged_and_reset(id_template, tmp_path):
    with vectorized(
        id_template.format("Breakout"), 0, log_dir=tmp_path, vis_interval=None, max_episode_steps=60
    ) as envs:
        envs.reset()
        steps = [envs.step([0]) for _ in range(120)]
    assert [(row["l"], row["truncated"]) for row in read_log_rows(tmp_path)] == [(60, 1), (60, 1)]
    assert get_final_info(steps[59][4])["lives"][0] < 5 == steps[59][4]["lives"][0]


@parametrize_routes
def test_frame_stack_survives_lost_life_but_not_full_reset(id_template):
    with vectorized(id_template.format("Breakout"), 0, autoreset_mode="disabled") as envs:

        def lose_life():
            while not (result := envs.step([0]))[2][0]:
                pass
            return result[0]

        envs.reset()
        last = lose_life()
        obs, info = envs.reset(options={"reset_mask": np.ones(1, bool)})
        assert info["lives"][0] == 4
        assert_trees_equal(obs[0, :3], last[0, 1:])
        lose_life()
        obs, info = envs.reset()
        assert info["lives"][0] == 5
        assert (obs[0] == obs[0, 0]).all()


@parametrize_routes
def test_call_to_run_env_continues_only_on_unseeded_reset_after_lost_life(id_template):
    with call_to_run(id_template.format("Breakout"), 0)() as env:
        env.reset()
        for seed, lives in [(None, 4), (None, 3), (1, 5), (None, 4)]:
            while not env.step(0)[2]:
                pass
            assert env.reset(seed=seed)[1]["lives"] == lives
        assert env.reset()[1]["lives"] == 5


@parametrize_routes
@pytest.mark.parametrize("fire", [True, False])
def test_zero_noop_max_gives_identical_initial_observations(id_template, fire):
    settings = {"noop_max": 0, "use_fire_reset": fire}
    with vectorized(id_template.format("Pong"), 0, 2, env_specific_kwargs=settings, backend="inline") as envs:
        obs = envs.reset()[0]
    assert_trees_equal(obs[0], obs[1])


@parametrize_routes
def test_episode_that_ends_during_noop_frames_is_logged_and_reset(id_template, tmp_path):
    # With this many no-ops, the remaining lives often run out before the agent acts again.
    options = {"env_specific_kwargs": {"noop_max": 1200}, "addl_repeat_count": 9, "vis_interval": None}
    with vectorized(id_template.format("MsPacman"), 0, log_dir=tmp_path, **options) as envs:
        infos = [step[4] for step in collect_rollout(envs, 80)[1:] if step[2][0]]
    assert any(info["final_info"]["lives"][0] > 0 and "episode" in info for info in infos)
    assert all("episode" in info for info in infos if info["lives"][0] > info["final_info"]["lives"][0])
    assert len(read_log_rows(tmp_path)) == sum("episode" in info for info in infos)


@pytest.mark.parametrize("settings", [{}, {"gray_scale": False, "img_height": 60, "full_action_space": True}])
def test_both_routes_give_same_spaces_and_observations(settings):
    settings = {"noop_max": 0, **settings}
    with (
        vectorized("Atari_Pong", 0, env_specific_kwargs=settings) as pool,
        vectorized("PongNoFrameskip-v4", 0, env_specific_kwargs=settings) as ale,
    ):
        assert (pool.observation_space, pool.action_space) == (ale.observation_space, ale.action_space)
        pool_obs = collect_rollout(pool, 60)[-1][0]
        ale_obs = collect_rollout(ale, 60)[-1][0]
    assert pool_obs.shape[1] == 4
    assert np.abs(pool_obs.astype(int) - ale_obs).max() <= 1


def test_repeat_action_probability_depends_on_id():
    for env_id, sticky in [("Atari_Pong", 0), ("Atari_PongNoFrameskip-v4", 0), ("Atari_ALE/Pong-v5", 0.25)]:
        with vectorized(env_id) as envs:
            assert envs.get_attr("repeat_action_probability") == (sticky,)
    for env_id, sticky in [("PongNoFrameskip-v4", 0), ("ALE/Pong-v5", 0.25)]:
        with vectorized(env_id) as envs:
            assert envs.get_attr("ale")[0].getFloat("repeat_action_probability") == sticky


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_episode_steps", 10),
        ("additional_wrappers", (gymnasium.wrappers.ClipReward.wrapper_spec(min_reward=0, max_reward=1),)),
        ("kwargs", {"game": "pong", "obs_type": "ram"}),
        ("kwargs", {"game": "pong", "frameskip": (2, 5)}),
    ],
)
def test_custom_spec_with_unsupported_feature_is_rejected(name, value, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("CustomPong-v0", "ale_py.env:AtariEnv", kwargs={"game": "pong"})
    monkeypatch.setitem(gymnasium.registry, spec.id, dataclasses.replace(spec, **{name: value}))
    with pytest.raises(ValueError, match="CustomPong-v0 is registered with"):
        call_to_run(spec.id)


@parametrize_routes
def test_default_frame_stack_applies_only_to_default_observation(id_template):
    def get_shapes(**options):
        with vectorized(id_template.format("Pong"), **options) as envs:
            space = envs.single_observation_space
        return space.shape or {key: item.shape for key, item in space.items()}

    assert get_shapes(frame_stack=0) == (84, 84)
    assert get_shapes(sensors=["frames"]) == {"frames": (4, 84, 84)}
    assert get_shapes(sensors=["DEFAULT", "ram"]) == {"DEFAULT": (4, 84, 84), "ram": (128,)}
    assert get_shapes(sensors=["ram"], frame_stack=2) == {"ram": (2, 128)}


@pytest.mark.parametrize("env_id", ["Atari_Breakout", "Gym_BreakoutNoFrameskip-v4"])
def test_masked_reset_after_lost_life_continues_episode_in_same_step_mode(env_id):
    with vectorized(env_id, 0) as envs:
        envs.reset()
        lost_life_count = 0
        info = {}
        while "episode" not in info and lost_life_count < 6:
            obs, _, terminated, _, info = envs.step([1])
            if terminated[0] and "episode" not in info:
                lost_life_count += 1
                assert (envs.reset(options={"reset_mask": terminated})[0] == obs).all()
    assert lost_life_count == 4


def make_emulator(rom):
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.loadROM(ale_py.roms.get_rom_path(rom))
    ale.reset_game()
    return ale


def compare_with_ale_py(game_name, step_count, seed=0):
    """Run the same frames directly on ale-py. Return the episode count and the absolute reward of the reset frames."""
    from envfactory.simulators.envpool.private import get_default_settings

    ale = make_emulator(get_default_settings(f"{game_name}-v5")["task"])
    ale_actions = [int(ale_action.value) for ale_action in ale.getMinimalActionSet()]
    rng = np.random.RandomState(seed)
    fire_count = int(1 in ale_actions)
    episode_count = 0

    def run_reset_frames():
        noop_count = (int(rng.randint(2**32, dtype=np.uint32)) * 30 >> 32) + 1 - fire_count  # as envpool draws it
        return sum(ale.act(ale_action) for ale_action in [0] * noop_count + [1] * fire_count)

    options = {"sensors": ["rgb", "ram"], "max_episode_steps": step_count}
    with vectorized(f"Atari_{game_name}", seed, env_specific_kwargs={"reward_clip": False}, **options) as envs:
        obs, info = envs.reset()
        score = run_reset_frames()
        reset_reward = score
        for _ in range(step_count):
            assert np.array_equal(obs["ram"][0], ale.getRAM()), "RAM"
            assert np.array_equal(obs["rgb"][0], ale.getScreenRGB()), "screen"
            assert info["lives"][0] == ale.lives()
            action = envs.action_space.sample()
            obs, reward, terminated, truncated, info = envs.step(action)
            expected_reward = sum(ale.act(ale_actions[action[0]]) for _ in range(4))
            assert reward[0] == expected_reward
            score += expected_reward
            if ale.game_over() or truncated[0]:
                assert info["episode"]["r"][0] == score
                score = 0
                episode_count += 1
                ale.reset_game()
            else:
                assert "episode" not in info
            if terminated[0] or truncated[0]:
                expected_reward = run_reset_frames()
                score += expected_reward
                reset_reward += abs(expected_reward)
    return episode_count, reset_reward


@pytest.mark.parametrize(("game_name", "step_count"), [("Atlantis2", 500), ("Skiing", 20)])
def test_screens_lives_and_scores_match_ale_py(game_name, step_count):
    episode_count, reset_reward = compare_with_ale_py(game_name, step_count)
    assert episode_count
    assert reset_reward


@parametrize_routes
def test_noop_agent_return_equals_emulator_score(id_template):
    ale = make_emulator("up_n_down")
    score = 0
    info = {}
    while not ale.game_over():
        score += ale.act(0)
    with vectorized(
        id_template.format("UpNDown"), 0, env_specific_kwargs={"noop_max": 120, "use_fire_reset": False}
    ) as envs:
        envs.reset()
        while "episode" not in info:
            info = envs.step([0])[4]
    assert info["episode"]["r"][0] == score > 0


@parametrize_routes
@pytest.mark.parametrize(("name", "rom"), [("UpNDown", "up_n_down"), ("Asteroids", "asteroids")])
def test_episode_return_includes_final_noop_frames(id_template, name, rom):
    ale = make_emulator(rom)
    expected_return = 0
    while not ale.game_over():
        expected_return += ale.act(0)
    with vectorized(
        id_template.format(name), 1, env_specific_kwargs={"noop_max": 3000, "use_fire_reset": False}
    ) as envs:
        info = envs.reset()[1]
        while "episode" not in info:
            info = envs.step([0])[4]
    assert info["final_info"]["lives"][0] > 0, "the last life must be lost during the no-op frames"
    assert info["episode"]["r"][0] == expected_return


@parametrize_routes
def test_episode_return_includes_initial_noop_frames(id_template):
    """Skiing's timer gives negative rewards from the first frame."""
    with vectorized(id_template.format("Skiing"), 0, max_episode_steps=1, num_val_processes=1) as envs:
        _, reward, _, _, info = collect_rollout(envs, 1)[1]
    assert info["episode"]["r"][0] < reward[0] < 0


def test_halted_cpu_does_not_change_ram():
    """If this fails, a new ale-py has changed the layout of its saved states."""
    from envfactory.simulators.atari.private import copy_with_halted_cpu

    ale = make_emulator("pong")
    state = ale.cloneState()
    ram = ale.getRAM().copy()
    for start, changes in [(state, True), (copy_with_halted_cpu(state), False)]:
        ale.restoreState(start)
        for _ in range(5):
            ale.act(0)
        assert (ale.getRAM() != ram).any() == changes


@pytest.mark.parametrize(
    ("env_id", "rom", "training"),
    [("Atari_ALE/Pooyan-v5", "pooyan", True), ("Envpool_Pooyan-v5", "pooyan", False)],
)
def test_tall_screen_is_uncropped_and_keeps_defaults_of_id(env_id, rom, training):
    import cv2

    with vectorized(env_id, 0, sensors=["DEFAULT", "rgb"], addl_repeat_count=9) as envs:
        first, *steps = collect_rollout(envs, 100)
        assert envs.get_attr("ale")[0].getFloat("repeat_action_probability") == 0.25 * ("ALE" in env_id)
    screen = first[0]["rgb"][0]
    stack = first[0]["DEFAULT"][0]
    assert screen.shape == make_emulator(rom).getScreenRGB().shape
    assert len(screen) > 210
    assert stack.shape == (4, 84, 84)
    expected_frame = cv2.resize(cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY), (84, 84), interpolation=cv2.INTER_AREA)
    assert np.abs(expected_frame.astype(int) - stack[-1]).max() <= 2
    assert any(step[2][0] and "episode" not in step[4] for step in steps) == training
    assert (max(step[1][0] for step in steps) == 1) == training


@pytest.mark.parametrize(
    ("env_id", "kwargs", "frames", "sticky"),
    [
        ("CustomPong-v0", {}, 4, 0.25),
        ("CustomPong-v0", {"frameskip": 2, "repeat_action_probability": 0.5}, 2, 0.5),
        ("CustomPongNoFrameskip-v4", {"frameskip": 1}, 1, 0.25),
        ("PongNoFrameskip-v4", None, 4, 0),
        ("Pong-v4", None, 4, 0),
    ],
)
def test_custom_spec_keeps_frame_skip_and_repeat_action_probability(env_id, kwargs, frames, sticky, monkeypatch):
    if kwargs is not None:
        spec = gymnasium.envs.registration.EnvSpec(env_id, "ale_py.env:AtariEnv", kwargs={"game": "pong", **kwargs})
        monkeypatch.setitem(gymnasium.registry, env_id, spec)
    with vectorized(env_id, 0, env_specific_kwargs={"noop_max": 0, "use_fire_reset": False}) as envs:
        collect_rollout(envs, 1)
        (ale,) = envs.get_attr("ale")
        assert (ale.getEpisodeFrameNumber(), ale.getFloat("repeat_action_probability")) == (frames, sticky)
