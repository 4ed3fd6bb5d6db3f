"""`from_vector_env`, and IDs that have only a `vector_entry_point`."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, read_log_rows, skip_if_missing
from vector_toys import STEP_LIMIT, StopEnv, StopVectorEnv
from video_support import needs_video

import envfactory
from envfactory import from_vector_env, transforms

OPTION_SETS = {
    "plain": {},
    "wrappers": {"frame_stack": 2, "add_timestep": True, "gae_gamma": 0.9, "action_delay": 1, "record_rollouts": True},
    "reward_fn": {"reward_fn": lambda step: step.next_obs[:, 0] - step.obs[:, 1], "log_info": {"n": "sum"}},
    "max_episode_steps": {"max_episode_steps": 3},
    "termination_fn": {"termination_fn": lambda step: step.action == 0},
    "addl_repeat_count": {"addl_repeat_count": 3},
    "reset_options": {"reset_options": lambda rank: {"offset": rank % 3}},
}
OPTIONS_THAT_RESET = ("max_episode_steps", "termination_fn", "addl_repeat_count", "reset_options")


@pytest.fixture(autouse=True)
def isolate_shared_metadata(monkeypatch):
    """ale-py writes its autoreset mode into the metadata of Gymnasium's base class."""
    monkeypatch.setattr(gymnasium.vector.VectorEnv, "metadata", {})


def make_cartpole(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs, "vector_entry_point")


def make_pong(num_envs, **kwargs):
    from ale_py import AtariVectorEnv

    return AtariVectorEnv("pong", num_envs, max_num_frames_per_episode=160, **kwargs)


def read_frames(path):
    import av

    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def assert_equals_python_envs(make_envs, mode, env_count=4, seed=5, **options):
    options |= {"seed": seed, "num_envs": env_count, "autoreset_mode": mode}
    with envfactory.vectorized(StopEnv, backend="inline", **options) as expected_envs:
        expected = collect_rollout(expected_envs, 40)
    with from_vector_env(make_envs, **options) as envs:
        assert_trees_equal(collect_rollout(envs, 40), expected)
        return envs.options.route


@pytest.mark.parametrize("option_name", OPTION_SETS)
@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("env_mode", AUTORESET_MODES)
def test_every_mode_equals_python_envs(env_mode, mode, option_name):
    make_envs = functools.partial(StopVectorEnv, mode=env_mode)
    assert assert_equals_python_envs(make_envs, mode, **OPTION_SETS[option_name]).startswith("batched")


@pytest.mark.parametrize("option_name", OPTION_SETS)
@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("env_mode", ["same_step", "next_step"])
def test_env_that_ignores_reset_mask(env_mode, mode, option_name, caplog):
    make_envs = functools.partial(StopVectorEnv, mode=env_mode, honors_mask=False)
    if mode == env_mode and option_name in OPTIONS_THAT_RESET:
        with pytest.raises(ValueError, match=f"cannot reset some envs.* {option_name} needs"):
            from_vector_env(make_envs, num_envs=4, autoreset_mode=mode, **OPTION_SETS[option_name])
        return
    route = assert_equals_python_envs(make_envs, mode, **OPTION_SETS[option_name])
    assert route.startswith("batched") == (mode == env_mode)
    assert (f"Pass autoreset_mode='{env_mode}'" in caplog.text) == (mode != env_mode)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    env_mode=st.sampled_from(AUTORESET_MODES),
    mode=st.sampled_from(AUTORESET_MODES),
    calls=st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 4), min_size=3, max_size=3)), max_size=25),
)
def test_any_sequence_of_steps_and_masked_resets(env_mode, mode, calls):
    def run_calls(envs):
        with envs:
            results = [envs.reset()]
            for is_reset, values in calls:
                mask = np.array(values) > 2
                if not is_reset:
                    results.append(envs.step(values))
                    mask = (results[-1][2] | results[-1][3]) & (mode == "disabled")
                if mask.any():
                    results.append(envs.reset(options={"reset_mask": mask}))
            return results

    options = {"seed": 1, "num_envs": 3, "autoreset_mode": mode}
    expected = run_calls(envfactory.vectorized(StopEnv, backend="inline", **options))
    assert_trees_equal(run_calls(from_vector_env(lambda n: StopVectorEnv(n, env_mode), **options)), expected)


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("env_mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [lambda envs: envs, VectorWrapper, DictInfoToList], ids=["bare", "wrapped", "list"])
def test_sync_vector_env(wrap, env_mode, mode):
    assert_equals_python_envs(lambda n: wrap(SyncVectorEnv([StopEnv] * n, autoreset_mode=env_mode)), mode)


def test_sync_vector_env_supports_subsets_and_attributes():
    def make_envs(num_envs):
        envs = gymnasium.make_vec("CartPole-v1", num_envs, "sync")
        envs.set_attr("gravity", [1.0, 2.0, 3.0])
        return envs

    with from_vector_env(make_envs, num_envs=3, max_episode_steps=600) as envs:
        obs, _ = envs.reset(seed=[7, 3, 7])
        assert (obs[0] == obs[2]).all()
        assert envs.step([1], env_ids=[2])[0].shape == (1, 4)
        assert envs.get_attr("gravity") == (1.0, 2.0, 3.0)
        assert envs.max_episode_steps == 600
        assert (envs.set_state(envs.get_state([0])[0]) == obs[0]).all()


@pytest.mark.filterwarnings("ignore:This process.*fork:DeprecationWarning")
def test_async_vector_env():
    assert_equals_python_envs(lambda n: AsyncVectorEnv([StopEnv] * n), "same_step", env_count=2)
    with from_vector_env(lambda n: AsyncVectorEnv([StopEnv] * n), seed=3, num_envs=2) as envs:
        envs.reset()
        with pytest.raises(AttributeError, match="no attribute 'missing'"):
            envs.get_attr("missing")
        assert envs.get_attr("tag") == (3, 4)


@pytest.mark.parametrize("options", [{}, {"preprocessing_fn": transforms.cast(np.float32)}], ids=["plain", "wrapper"])
@pytest.mark.parametrize("env_count", [1, 3, 64])
def test_cartpole_equals_the_bare_env(env_count, options):
    with from_vector_env(make_cartpole, seed=3, num_envs=env_count, autoreset_mode="next_step", **options) as envs:
        bare_envs = make_cartpole(env_count)
        np.testing.assert_array_equal(envs.reset()[0], bare_envs.reset(seed=3)[0], strict=True)
        for _ in range(150):
            actions = envs.action_space.sample()
            for actual, expected in zip(envs.step(actions)[:4], bare_envs.step(actions), strict=False):
                np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("wrap", [lambda envs: envs, lambda envs: RecordEpisodeStatistics(envs)])
def test_cartpole_in_same_step_mode_follows_its_physics(wrap):
    single_env = gymnasium.make("CartPole-v1").unwrapped
    with from_vector_env(lambda n: wrap(make_cartpole(n)), seed=0, num_envs=8) as envs:
        assert envs.options.route.startswith("batched")
        obs, _ = envs.reset()
        lengths = np.zeros(8, int)
        episode_count = 0
        for _ in range(80):
            actions = envs.action_space.sample()
            next_obs, reward, terminated, _, info = envs.step(actions)
            lengths += 1
            assert (reward == 1).all()
            for row in range(8):
                single_env.reset()
                single_env.state = obs[row].astype(float)
                expected_obs, _, expected_terminated, _, _ = single_env.step(int(actions[row]))
                assert terminated[row] == expected_terminated
                actual_obs = info["final_obs"][row] if terminated[row] else next_obs[row]
                np.testing.assert_allclose(actual_obs, expected_obs, atol=1e-5)
                if terminated[row]:
                    assert abs(next_obs[row]).max() <= 0.05
                    assert info["episode"]["r"][row] == lengths[row]
                    lengths[row] = 0
                    episode_count += 1
            obs = next_obs
    assert episode_count > 15


@skip_if_missing("ale_py")
@pytest.mark.parametrize(
    ("env_mode", "mode"), [("NextStep", "NextStep"), ("SameStep", "SameStep"), ("NextStep", "SameStep")]
)
def test_atari_equals_the_bare_env(env_mode, mode):
    make_envs = functools.partial(make_pong, autoreset_mode=env_mode)
    with (
        contextlib.closing(make_pong(3, autoreset_mode=mode)) as bare_envs,
        from_vector_env(make_envs, seed=2, num_envs=3, autoreset_mode=AutoresetMode(mode)) as envs,
    ):
        assert envs.options.route.startswith("batched")
        np.testing.assert_array_equal(envs.reset()[0], bare_envs.reset(seed=2)[0], strict=True)
        episode_count = 0
        for _ in range(90):
            actions = envs.action_space.sample()
            *results, info = envs.step(actions)
            *expected_results, expected_info = bare_envs.step(actions)
            for actual, expected in zip(results, expected_results, strict=True):
                np.testing.assert_array_equal(actual, expected)
            np.testing.assert_array_equal(info["episode_frame_number"], expected_info["episode_frame_number"])
            for row in np.flatnonzero(info.get("_final_obs", ())):
                np.testing.assert_array_equal(info["final_obs"][row], expected_info["final_obs"][row])
            episode_count += results[3].sum()
        assert episode_count >= 6


@skip_if_missing("ale_py")
def test_mode_of_atari_does_not_leak_into_an_env_without_metadata():
    def make_envs(num_envs):
        envs = StopVectorEnv(num_envs)
        del envs.metadata
        return envs

    make_pong(1, autoreset_mode="SameStep").close()
    assert_equals_python_envs(make_envs, "same_step")
    with pytest.raises(ValueError, match="only batch_size=1 of its 2 envs"):
        from_vector_env(functools.partial(make_pong, batch_size=1), num_envs=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda envs: envs.step([0], env_ids=[1]), "only step all its envs at once"),
        (lambda envs: envs.send([0], env_ids=[1]), "only step all its envs at once"),
        (lambda envs: envs.reset(seed=[4, 2, 9]), "one seed for all its envs"),
        (lambda envs: envs.reset(seed=[4, None, None]), "only reseed all envs at once"),
        (lambda envs: envs.reset(options={"reset_mask": [True, False, False]}), "which reset_mask needs"),
        (lambda envs: envs.reset(options=[{"offset": 1}, None, None]), "a list of reset options"),
        (lambda envs: envs.set_reset_options({"offset": 1}), "which reset_options needs"),
        (lambda envs: envs.get_state(), "cannot save states"),
        (lambda envs: envs.call("render"), "no Python envs"),
        (lambda envs: envs.set_attr("mode", 1), "no Python envs"),
    ],
)
def test_unsupported_call_is_rejected_and_changes_nothing(call, message):
    make_envs = functools.partial(StopVectorEnv, honors_mask=False)
    with from_vector_env(make_envs, seed=0, num_envs=3, autoreset_mode="next_step") as envs:
        envs.reset()
        envs.step([1, 1, 1])
        with pytest.raises((ValueError, TypeError, AttributeError, NotImplementedError), match=message):
            call(envs)
        assert envs.step([1, 2, 3], env_ids=[2, 0, 1])[0].tolist() == [[2, 1, 2], [2, 2, 0], [2, 3, 1]]
        assert envs.get_attr("mode") == ("next_step",) * 3


@pytest.mark.parametrize(
    ("fn", "options", "error_type", "message"),
    [
        (StopVectorEnv(2), {}, TypeError, "must be a function from num_envs"),
        (lambda: StopVectorEnv(2), {}, TypeError, "must be a function from num_envs"),
        (lambda n: StopEnv(), {}, ValueError, r"must return a gymnasium.vector.VectorEnv.*vectorized\(\)"),
        (lambda n: StopVectorEnv(10), {}, ValueError, "returned 10 envs where 2 were requested"),
        (lambda n: 1 / 0, {}, envfactory.EnvError, "ZeroDivisionError"),
        (StopVectorEnv, {"batch_size": 1}, ValueError, "Remove batch_size"),
        (StopVectorEnv, {"max_episode_steps": STEP_LIMIT + 1}, ValueError, "truncates its episodes after 6"),
        (StopVectorEnv, {"wrappers": [lambda env, rank: env]}, ValueError, "no Python envs"),
        (StopVectorEnv, {"randomize": {"mode": lambda values, rng: values}}, ValueError, "no access to the fields"),
        (StopVectorEnv, {"frame_stak": 2}, TypeError, "frame_stack"),
        (lambda n: StopVectorEnv(2, honors_mask=False), {}, ValueError, "Pass autoreset_mode='next_step'"),
    ],
)
def test_invalid_argument(fn, options, error_type, message):
    with pytest.raises(error_type, match=message):
        from_vector_env(fn, num_envs=2, **options)


@pytest.mark.parametrize("vectorization_mode", ["sync", "vector_entry_point"])
def test_stateful_wrappers_keep_their_state_across_masked_resets(vectorization_mode):
    wrappers = []

    def make_envs(num_envs):
        normalized_envs = NormalizeObservation(gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode))
        wrappers.append(NormalizeReward(RecordEpisodeStatistics(normalized_envs), gamma=1))
        return wrappers[-1]

    with from_vector_env(make_envs, 0, 4) as envs:
        assert envs.options.route.startswith("batched")
        envs.reset()
        lengths = np.zeros(4, int)
        for _ in range(60):
            _, _, terminated, _, info = envs.step(envs.action_space.sample())
            lengths += 1
            if terminated.any():
                assert_trees_equal(info["final_info"]["env_episode"]["l"][terminated], lengths[terminated])
            lengths[terminated] = 0
            assert wrappers[0].accumulated_reward.tolist() == lengths.tolist()


@skip_if_missing("envpool")
@pytest.mark.filterwarnings("ignore:EnvPool seeds are fixed", "ignore:.*precision lowered")
def test_env_that_ignores_seeds_is_not_split_into_identical_instances():
    def make_pool(num_envs):
        import envpool

        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs)

    with pytest.raises(ValueError, match=r"would run the same episodes\. Pass autoreset_mode='next_step'"):
        from_vector_env(make_pool, 0, 3)
    with from_vector_env(make_pool, 0, 3, autoreset_mode="next_step") as envs:
        assert len(np.unique(envs.reset()[0], axis=0)) == 3


def test_wrong_declared_mode_is_an_error():
    def make_envs(num_envs):
        envs = StopVectorEnv(num_envs, "same_step")
        envs.metadata = {}
        return envs

    with from_vector_env(make_envs, num_envs=2) as envs:
        envs.reset()
        with pytest.raises(envfactory.EnvError, match=r"Set metadata\['autoreset_mode'\]"):
            envs.step([4, 0])


def test_every_instance_is_closed():
    instances = []

    def make_envs(num_envs):
        instances.append(StopVectorEnv(num_envs))
        return instances[-1]

    with from_vector_env(make_envs, num_envs=5):
        assert [(envs.num_envs, envs.closed) for envs in instances] == [(5, False), (2, True)]
    with pytest.raises(ValueError, match="batch_size"):
        from_vector_env(make_envs, num_envs=5, batch_size=2)
    assert all(envs.closed for envs in instances)


def test_dict_observations_and_irregular_infos():
    class DictVectorEnv(VectorWrapper):
        def __init__(self, num_envs):
            super().__init__(StopVectorEnv(num_envs, "same_step"))
            self.single_observation_space = spaces.Dict(state=self.env.single_observation_space)

        def reset(self, **kwargs):
            return {"state": self.env.reset(**kwargs)[0]}, {}

        def step(self, actions):
            obs, *results, info = self.env.step(actions)
            new_info = {"fps": 60, "name": "toy", "ids": [7, 8], "nested": {"x": obs[:, 0]}, "matrix": np.eye(3)}
            if "final_obs" in info:
                dense = [row if final is None else final for row, final in zip(obs, info["final_obs"], strict=True)]
                new_info["final_obs"] = {"state": np.array(dense)}
            return {"state": obs}, *results, new_info

    with from_vector_env(DictVectorEnv, seed=0, num_envs=2) as envs:
        envs.reset()
        obs, _, _, _, info = envs.step([4, 1])
        envs.step([1, 1])
    assert obs["state"].tolist() == [[0, 0, 0], [1, 1, 1]]
    assert info["final_obs"][0]["state"].tolist() == [1, 4, 0]
    assert [info[key].tolist() for key in ("fps", "name", "ids")] == [[60, 60], ["toy", "toy"], [7, 8]]
    assert info["nested"]["x"].tolist() == [0, 1]
    assert info["matrix"].shape == (2, 3, 3)


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_evaluate_and_logs(mode, tmp_path):
    options = {"num_envs": 4, "autoreset_mode": mode, "log_dir": tmp_path, "vis_interval": None, "log_info": ["n"]}
    with from_vector_env(StopVectorEnv, **options) as envs:
        result = envfactory.evaluate(envs, lambda obs: np.where(obs[:, 0] == obs[:, 2], 4, 1), 6, seed=0)
    assert result.lengths.tolist() == result.info["n"].tolist() == [1, 2, 3, 4, 1, 2]
    assert result.returns.tolist() == [4, 5, 6, 7, 4, 5]
    assert {(row["rank"], row["r"]) for row in read_log_rows(tmp_path)} == {(0, 4), (1, 5), (2, 6), (3, 7)}


def test_results_do_not_depend_on_the_backend():
    options = {"seed": 0, "num_envs": 8, "num_val_processes": 2}
    with from_vector_env(make_cartpole, **options) as envs:
        expected = collect_rollout(envs, 40)
    with from_vector_env(make_cartpole, backend="process", num_workers=4, **options) as envs:
        assert_trees_equal(collect_rollout(envs, 40), expected)


def test_checkpoint_restores_the_normalizer_and_starts_new_episodes():
    with from_vector_env(make_cartpole, seed=0, num_envs=4, gae_gamma=0.9) as envs:
        collect_rollout(envs, 10)
        data = envs.checkpoint()
        expected = envs.normalizer.normalize(np.ones((1, 4), np.float32))
    with from_vector_env(make_cartpole, num_envs=4, gae_gamma=0.9) as envs:
        assert envs.restore(data)[1]["restarted"].all()
        np.testing.assert_array_equal(envs.normalizer.normalize(np.ones((1, 4), np.float32)), expected)
    with (
        from_vector_env(lambda n: make_cartpole(n), num_envs=4, gae_gamma=0.9) as envs,
        pytest.raises(ValueError, match="env_id"),
    ):
        envs.restore(data)


@needs_video
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("env_mode", AUTORESET_MODES)
def test_video_has_only_the_frames_of_its_episode(env_mode, mode):
    make_envs = functools.partial(StopVectorEnv, mode=env_mode, render_mode="rgb_array")
    with from_vector_env(make_envs, num_envs=2, autoreset_mode=mode) as envs:
        envs.request_clips({0: 2})
        envs.reset()
        for _ in range(2 * STEP_LIMIT + 1):
            envs.step([1, 4])
        (clips,) = envs.request_clips({0: 0})
    import cv2

    last_count = STEP_LIMIT - (env_mode == "same_step")
    for clip in clips:
        counts = [round(cv2.imdecode(np.frombuffer(jpeg, np.uint8), 1).mean() / 40) for jpeg in clip.captures]
        assert counts == [*range(STEP_LIMIT), last_count]
    assert len(clips) == 2


@needs_video
@skip_if_missing("ale_py", "pygame")
@pytest.mark.parametrize("make_envs", [make_cartpole, make_pong])
def test_videos_need_no_render_mode(make_envs, tmp_path):
    with from_vector_env(make_envs, seed=0, num_envs=2, log_dir=tmp_path, vis_interval=100) as envs:
        collect_rollout(envs, 60)
    (path,) = tmp_path.rglob("*.mp4")
    frames = read_frames(path)
    assert len(frames) > 5
    assert abs(frames[0].astype(int) - frames[-1]).max() > 50


def test_id_with_only_a_vector_entry_point(monkeypatch):
    entry_point = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"
    spec = EnvSpec("VectorOnly-v0", vector_entry_point=entry_point, max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    options = {"max_episode_steps": 5, "env_specific_kwargs": {"sutton_barto_reward": True}}
    train_envs, test_envs = envfactory.train_test("Gym_VectorOnly-v0", 0, num_train=4, num_test=2, **options)
    with train_envs, test_envs:
        assert (train_envs.spec.id, train_envs.max_episode_steps) == (spec.id, 5)
        np.testing.assert_array_equal(test_envs.reset()[0], make_cartpole(2).reset(seed=4)[0])
        info = collect_rollout(train_envs, 5)[-1][4]
        assert info["episode"]["l"].tolist() == [5] * 4
        assert info["episode"]["r"].tolist() == [0] * 4


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_restart_after_a_crash(mode):
    class CrashingVectorEnv(StopVectorEnv):
        def step(self, actions):
            if actions.tolist() == [3, 3, 3]:
                raise RuntimeError("injected fault")
            return super().step(actions)

    with from_vector_env(CrashingVectorEnv, num_envs=3, autoreset_mode=mode, on_crash="restart") as envs:
        envs.reset()
        envs.step([4, 1, 1])
        assert envs.step([3, 3, 3])[3].tolist() == [mode == "same_step", True, True]
        step_counts = [envs.step([1, 1, 1])[0][:2, 0].tolist() for _ in range(2)]
    assert step_counts == ([[1, 1], [2, 2]] if mode == "same_step" else [[1, 0], [2, 1]])
