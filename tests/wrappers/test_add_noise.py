"""`transforms.add_noise` in a vector env."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from support import assert_trees_equal, collect_rollout, continue_rollout
from toys import Sampler

import envfactory
from envfactory.transforms import add_noise, compose, identity, independent, rescale, splitting

SPACE = spaces.Dict(
    vector=spaces.Box(-1, 1, (3,)),
    image=spaces.Box(0, 255, (4, 4), np.uint8),
    scalar=spaces.Box(-np.inf, np.inf, (), np.float64),
    level=spaces.Discrete(3),
)


def make_envs(preprocessing_fn, space=SPACE, **options):
    options = {"seed": 0, "num_envs": 3, "backend": "inline"} | options
    return envfactory.vectorized(functools.partial(Sampler, space), preprocessing_fn=preprocessing_fn, **options)


def prepare_unbatched_identity(space):
    return lambda obs: obs, space


def test_the_noise_has_the_requested_distribution():
    space = spaces.Box(-np.inf, np.inf, (500, 2), np.float64)
    with make_envs(add_noise([0.5, 2]), space) as envs, make_envs(None, space) as stock:
        noise = envs.reset()[0] - stock.reset()[0]
    np.testing.assert_allclose(noise.std((0, 1)), [0.5, 2], rtol=0.06)
    np.testing.assert_allclose(noise.mean((0, 1)), 0, atol=0.15)
    assert abs(np.corrcoef(noise[0, :, 0], noise[1, :, 0])[0, 1]) < 0.15


@pytest.mark.parametrize("space", [SPACE, spaces.Dict(dict(SPACE) | {"word": spaces.Text(4)})])
def test_every_box_gets_noise_and_stays_in_its_space(space):
    with make_envs(add_noise(30), space) as envs, make_envs(None, space) as stock:
        assert envs.single_observation_space == space
        for (obs, *_), (stock_obs, *_) in zip(collect_rollout(envs, 5), collect_rollout(stock, 5), strict=True):
            assert obs in envs.observation_space
            assert {key for key in obs if not np.array_equal(obs[key], stock_obs[key])} == {"vector", "image", "scalar"}


def test_the_noise_is_the_same_next_to_a_transform_that_is_not_batched():
    noisy_entries = splitting({"vector": {"clean": identity, "noisy": compose(add_noise(0.1), rescale)}})
    batched = compose(noisy_entries, independent({"image": add_noise(3)}))
    with make_envs(batched) as envs, make_envs(compose(batched, prepare_unbatched_identity)) as unbatched:
        rollout = collect_rollout(envs, 15)
        assert_trees_equal(collect_rollout(unbatched, 15), rollout)
    assert 0 < abs(rollout[0][0]["noisy"] - rollout[0][0]["clean"]).max() < 0.5


PREPARED_NOISE = add_noise(1)(SPACE)


@pytest.mark.parametrize(
    "preprocessing_fn", [add_noise(1), compose(prepare_unbatched_identity, add_noise(1)), lambda space: PREPARED_NOISE]
)
def test_the_noise_follows_seeds_and_checkpoints(preprocessing_fn):
    with make_envs(preprocessing_fn) as envs, make_envs(preprocessing_fn, seed=9) as other:
        assert_trees_equal(collect_rollout(other, 5, seed=0), collect_rollout(envs, 5))
        checkpoint = envs.checkpoint()
        expected = continue_rollout(envs, 5)
        collect_rollout(other, 2, seed=4)
        other.restore(checkpoint)
        assert_trees_equal(continue_rollout(other, 5), expected)


@pytest.mark.parametrize(
    ("std", "space", "message"),
    [
        (-1, SPACE, "at least 0"),
        (np.nan, SPACE, "finite"),
        ("0.1", SPACE, "must be a number"),
        ([1, 2, 3], SPACE, "does not broadcast"),
        (1, spaces.Discrete(3), "takes a Box"),
    ],
)
def test_invalid_arguments_are_rejected(std, space, message):
    with pytest.raises((TypeError, ValueError), match=message):
        add_noise(std)(space)
