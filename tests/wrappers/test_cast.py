"""`transforms.cast`."""

import functools
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, skip_if_missing
from toys import VARIABLE_SIZE_SPACE, Counter, Sampler

from envfactory import EnvError, transforms, vectorized


@skip_if_missing("mujoco")
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_hopper_stays_batched_and_equals_the_cast_observations(mode):
    options = {"seed": 0, "num_envs": 2, "autoreset_mode": mode, "max_episode_steps": 3, "backend": "inline"}
    with vectorized("Gym_Hopper-v5", **options) as envs:
        route = envs.options.route
        expected = collect_rollout(envs, 5)
    with vectorized("Gym_Hopper-v5", preprocessing_fn=transforms.cast(np.float32), **options) as envs:
        assert envs.options.route == route
        assert envs.single_observation_space == spaces.Box(-np.inf, np.inf, (11,), np.float32)
        results = collect_rollout(envs, 5)
    assert_trees_equal([result[0] for result in results], [result[0].astype(np.float32) for result in expected])
    if mode == "same_step":
        assert_trees_equal(results[3][4]["final_obs"][0], expected[3][4]["final_obs"][0].astype(np.float32))


@pytest.mark.parametrize("dtype", ["float16", np.float32, np.dtype("f8"), float])
@pytest.mark.parametrize("extra_space", [spaces.Discrete(3), VARIABLE_SIZE_SPACE["word"]])
def test_only_float_boxes_change(dtype, extra_space):
    def make_space(float_dtype):
        pair = spaces.Tuple((spaces.Box(-2, 0.5, (), float_dtype), extra_space))
        return spaces.Dict(x=spaces.Box(0, 1, (2,), float_dtype), image=spaces.Box(0, 255, (2, 2), np.uint8), pair=pair)

    make_env = functools.partial(Sampler, make_space(np.float64))
    with vectorized(make_env, 0, 2, backend="inline") as envs:
        expected = envs.reset()[0]
    with vectorized(make_env, 0, 2, backend="inline", preprocessing_fn=transforms.cast(dtype)) as envs:
        assert envs.single_observation_space == make_space(dtype)
        obs = envs.reset()[0]
    pair = (expected["pair"][0].astype(dtype), expected["pair"][1])
    assert_trees_equal(obs, expected | {"x": expected["x"].astype(dtype), "pair": pair})


def test_bounds_beyond_the_dtype_become_infinite_and_such_values_are_errors():
    with vectorized(Counter, 0, preprocessing_fn=transforms.cast(np.float16)) as envs:
        assert envs.single_observation_space == spaces.Box(0, np.inf, (3,), np.float16)
        with pytest.raises(EnvError, match=r"transforms.cast holds .* does not fit the float16"):
            envs.reset()


def test_checkpoint_needs_the_same_dtype_however_it_is_written():
    with vectorized(Counter, 0, preprocessing_fn=transforms.cast(np.float32)) as envs:
        obs, _ = envs.reset()
        data = envs.checkpoint()
    with vectorized(Counter, 0, preprocessing_fn=pickle.loads(pickle.dumps(transforms.cast("float32")))) as envs:
        assert_trees_equal(envs.restore(data)[0], obs)
    other_envs = vectorized(Counter, 0, preprocessing_fn=transforms.cast("float64"))
    with other_envs, pytest.raises(ValueError, match="preprocessing_fn"):
        other_envs.restore(data)


@pytest.mark.parametrize("dtype", [np.int32, "float33", None, 3, complex])
def test_other_dtypes_are_rejected(dtype):
    with pytest.raises(ValueError, match="float16, float32 or float64"):
        transforms.cast(dtype)


def test_missing_dtype_is_explained():
    with pytest.raises(ValueError, match=r"Write cast\(np.float32\)"):
        vectorized(Counter, preprocessing_fn=transforms.cast)
