"""Observations, rewards, infos and options are passed on without loss, or the error names the rank and the key."""

import gc
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AUTORESET_MODES, LOCAL_BACKENDS, collect_rollout, read_log_rows
from toys import Counter

from envfactory import EnvError, vectorized
from envfactory.utils import infos
from envfactory.utils.dtypes import make_stack_fn

parametrize_backends = pytest.mark.parametrize("backend", LOCAL_BACKENDS)


class ScriptedEnv(Counter):
    """Its steps return the current values of the attributes `obs`, `reward` and `info`."""

    def __init__(self, space=Counter.observation_space):
        super().__init__()
        self.observation_space = space
        self.reward = 1.0
        self.info = {}
        space.seed(0)
        self.first_obs = space.sample()
        self.obs = self.first_obs

    def reset(self, **kwargs):
        return self.first_obs, super().reset(**kwargs)[1]

    def step(self, action):
        return self.obs, self.reward, *super().step(action)[2:4], self.info


def step_once(backend="inline", space=Counter.observation_space, options=None, **env_1_attributes):
    with vectorized(lambda: ScriptedEnv(space), 0, 2, backend=backend, num_workers=2, **(options or {})) as envs:
        envs.reset()
        for name, value in env_1_attributes.items():
            envs.set_attr(name, [value], [1])
        return envs.step([0, 0])


def make_box(dtype):
    return spaces.Box(0, 1, (1,), dtype)


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (make_box(np.int64), [0.75], r"observation holds \[0.75\]"),
        (make_box(np.int64), [np.nan], "observation holds"),
        (make_box(np.uint8), np.array([300]), r"observation holds \[300\]"),
        (make_box(np.uint8), [-1], "observation holds"),
        (make_box(np.float32), [None], r"observation holds \[None\]"),
        (make_box(np.float32), ["1.5"], "observation holds"),
        (make_box(np.float32), [1e300], "observation holds"),
        (make_box(np.float32), [1j], "observation holds"),
        (make_box(np.float32), None, r"observation has shape \(\)"),
        (make_box(np.float32), [0, 0], r"observation has shape \(2,\)"),
        (spaces.MultiBinary(1), [0.5], "observation holds"),
        (spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)])), {"a": (0.5,)}, r"observation\['a'\]\[0\] holds"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 1}, "observation lacks the entry 'a'"),
    ],
)
def test_lossy_observation_cast_raises_with_rank_and_key(space, obs, message):
    with pytest.raises(EnvError, match=f"(?s)rank 1: step.*{message}"):
        step_once(space=space, obs=obs)


@pytest.mark.parametrize(
    ("dtype", "obs"),
    [
        (np.float32, 0.1),
        (np.float32, np.inf),
        (np.float32, np.nan),
        (np.uint8, 255.0),
        (np.uint64, 2**63 + 1),
        (bool, 1),
    ],
)
def test_representable_observation_is_cast(dtype, obs):
    np.testing.assert_array_equal(
        step_once(space=make_box(dtype), obs=[obs])[0][1], np.array([obs], dtype), strict=True
    )


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(-(2**64), 2**64) | st.floats(), min_size=1, max_size=3),
    st.sampled_from([np.uint8, np.int32, np.int64, np.uint64]),
)
def test_integer_observations_are_exact_or_rejected(values, dtype):
    is_representable = all(
        np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value) for value in values
    )
    stack = make_stack_fn(spaces.Box(0, 1, (), dtype))
    if is_representable:
        assert stack(values, None).tolist() == values
    else:
        with pytest.raises(ValueError, match="does not fit"):
            stack(values, None)


def test_lossy_cast_of_later_transform_output_raises():
    def prepare_halving(space):
        return (lambda obs: [obs[0] / 2 or 0]), make_box(np.int64)

    with vectorized(Counter, preprocessing_fn=prepare_halving) as envs:
        envs.reset()
        with pytest.raises(EnvError, match=r"transformed observation holds \[0.5\]"):
            envs.step([0])


REWARD_PATH_OPTIONS = [{}, {"addl_repeat_count": 1}, {"wrappers": [lambda env, rank: gymnasium.Wrapper(env)]}]


@pytest.mark.parametrize("options", REWARD_PATH_OPTIONS)
@pytest.mark.parametrize("reward", [np.array([1.0, 2.0]), None, "1", 1j])
def test_non_scalar_reward_is_rejected(reward, options):
    with pytest.raises(EnvError, match=r"(?s)rank 1: step.*reward must be one real number"):
        step_once(options=options, reward=reward)


def test_vector_reward_is_rejected_in_worker_with_one_env():
    with pytest.raises(EnvError, match="reward must be one real number"):
        step_once("process", reward=np.array([1.0, 2.0]))


@pytest.mark.parametrize("options", REWARD_PATH_OPTIONS)
def test_one_element_reward_array_becomes_scalar(options):
    reward = step_once(options=options, reward=np.array([0.5], np.float32))[1]
    assert reward.dtype == np.float64
    assert reward[1] == reward[0] / 2


@parametrize_backends
def test_final_info_is_a_deep_copy(backend):
    class ClearingEnv(Counter):
        def __init__(self):
            super().__init__()
            self.log = [{"steps": []}]
            self.array = np.array([None])

        def reset(self, **kwargs):
            self.log[0]["steps"].clear()
            return super().reset(**kwargs)

        def step(self, action):
            self.log[0]["steps"].append(self.steps)
            self.array[0] = self.log[0]
            return *super().step(action)[:4], {"log": self.log, "array": self.array}

    with vectorized(ClearingEnv, 0, 2, backend=backend) as envs:
        envs.reset()
        first, _, last = (envs.step([0, 0])[4] for _ in range(3))
    assert first["log"][1] == [{"steps": [0]}]
    assert last["final_info"]["log"][1] == last["final_info"]["array"][1].tolist() == [{"steps": [0, 1, 2]}]


NUMBERS = st.integers(-(2**70), 2**70) | st.integers(2**63, 2**64 - 1) | st.floats(allow_nan=False) | st.booleans()


@settings(derandomize=True, deadline=None)
@given(st.lists(NUMBERS, min_size=1, max_size=4), st.data())
def test_info_numbers_stay_exact_however_the_rows_are_split(values, data):
    split_index = data.draw(st.integers(0, len(values) - 1))
    rows = [{"x": value} for value in values]
    blocks = [infos.InfoBlock(slice(split_index, len(rows)), rows[split_index:])]
    if split_index:
        blocks.insert(0, infos.InfoBlock(slice(0, split_index), rows[:split_index]))
    column = infos.build_vector_info(blocks, len(rows))["x"]
    assert [value.item() if isinstance(value, np.generic) else value for value in column] == values


def test_large_integers_in_worker_infos_stay_exact():
    with vectorized(ScriptedEnv, 0, 2, backend="process", num_workers=2) as envs:
        envs.reset()
        for values in ([2**63 + 1, 5], [2**53 + 1, 0.5]):
            envs.set_attr("info", [{"hash": value} for value in values])
            assert envs.step([0, 0])[4]["hash"].tolist() == values


def test_info_key_that_collides_with_a_mask_is_renamed():
    info = step_once(info={"x": 1, "_x": 2})[4]
    assert (info["x"][1], info["_x"].tolist(), info["env__x"][1]) == (1, [False, True], 2)


def test_varying_info_keys_do_not_leak_memory():
    class VaryingKeysEnv(Counter):
        def step(self, action):
            keys = np.flatnonzero(self.np_random.random(40) < 0.5)
            return *super().step(action)[:4], {f"event {key}": (1, 1.0, True)[key % 3] for key in keys}

    def measure_memory_after(step_count):
        for _ in range(step_count):
            envs.step([0])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with vectorized(lambda: VaryingKeysEnv(10**6), backend="process") as envs:
        envs.reset()
        tracemalloc.start()
        try:
            baseline = measure_memory_after(200)
            assert measure_memory_after(300) - baseline < 100_000
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_env_info_key_episode_is_renamed(mode):
    with vectorized(ScriptedEnv, 0, 2, backend="inline", autoreset_mode=mode) as envs:
        envs.set_attr("info", {"episode": {"level": 7}})
        envs.set_attr("length", [2, 9])
        envs.reset()
        first = envs.step([0, 0])[4]
        second = envs.step([0, 0])[4]
    assert "episode" not in first
    assert first["env_episode"]["level"].tolist() == [7, 7]
    assert second["episode"]["l"].tolist() == [2, 0]
    assert second["env_episode"]["level"][1] == 7
    assert second.get("final_info", second)["env_episode"]["level"][0] == 7


def test_env_info_key_env_id_is_renamed_in_recv():
    with vectorized(ScriptedEnv) as envs:
        envs.set_attr("info", {"env_id": "mine"})
        envs.reset()
        envs.send([0])
        info = envs.recv()[4]
    assert (info["env_id"][0], info["env_env_id"][0]) == (0, "mine")


@pytest.mark.parametrize("wrap", [lambda env, rank: Counter(4), lambda env, rank: env.unwrapped])
def test_a_wrapper_that_replaces_or_unwraps_the_env_logs_true_returns(wrap, tmp_path):
    with vectorized(lambda: Counter(4), 0, 1, tmp_path, wrappers=[wrap], vis_interval=None) as envs:
        envs.reset()
        assert [envs.step([0])[4] for _ in range(4)][-1]["episode"]["r"] == [4]
    assert [row["r"] for row in read_log_rows(tmp_path)] == [4]


def test_sensors_are_rejected_if_a_wrapper_replaces_the_env():
    wrappers = [lambda env, rank: gymnasium.make("CartPole-v1")]
    with (
        vectorized("CartPole-v1", sensors=["rgb"], wrappers=wrappers) as envs,
        pytest.raises(EnvError, match="another env"),
    ):
        envs.reset()


@parametrize_backends
def test_list_of_reset_options_gives_one_entry_per_env(backend):
    options = [{"level": 1, "mode": "easy"}, None, {"level": 3, "mode": "hard"}]
    with vectorized(Counter, 0, 3, backend=backend, num_workers=2) as envs:
        expected = envs.reset(seed=4)[0]
        obs, info = envs.reset(seed=4, options=options)
        assert list(envs.get_attr("options")) == options
        assert (obs == expected).all()
        assert info["_began"].all()
        for invalid_options in (options[:2], [1, 2, 3], [{"reset_mask": [True] * 3}] * 3, "easy"):
            with pytest.raises((ValueError, TypeError), match="options"):
                envs.reset(options=invalid_options)
        assert envs.step([0] * 3)[0][:, 0].tolist() == [1] * 3


def test_non_dict_info_raises_type_error():
    class ListInfoEnv(Counter):
        def step(self, action):
            return *super().step(action)[:4], [7]

    with vectorized(ListInfoEnv) as envs, pytest.raises(TypeError, match=r"must be a dict, not \[7\]"):
        collect_rollout(envs, 1)
