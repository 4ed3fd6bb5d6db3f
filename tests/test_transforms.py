"""The built-in transforms, and the validation of `preprocessing_fn`."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import LOCAL_BACKENDS, skip_if_missing

import envfactory
from envfactory import transforms
from envfactory.core.errors import OptionError

pytestmark = skip_if_missing("cv2")

RGB_SPACE = spaces.Box(0, 255, (4, 6, 3), np.uint8)
DICT_SPACE = spaces.Dict({"rgb": RGB_SPACE, "state": spaces.Box(-2, 2, (3,))})

sides = st.integers(1, 12)
BOUNDS = [
    (0, 255, np.uint8),
    (3, 200, np.uint8),
    (-1, 9, np.int32),
    (-5, 5, np.int64),
    (0, 1, np.float32),
    (0.1, 0.7, np.float32),
    (0, np.inf, np.float32),
    (-np.inf, np.inf, np.float64),
    (1e9, 1e9 + 1, np.float64),
]
image_spaces = st.builds(
    lambda bounds, height, width, channels: spaces.Box(*bounds[:2], (height, width, *channels), bounds[2]),
    st.sampled_from(BOUNDS),
    sides,
    sides,
    st.sampled_from([(), (1,), (3,), (3,), (4,)]),
)
functions = st.one_of(
    st.builds(transforms.resize, st.tuples(sides, sides), st.sampled_from([None, True, False])),
    st.builds(transforms.center_crop, st.tuples(st.integers(1, 4), st.integers(1, 4))),
    st.builds(transforms.max_pool, st.integers(1, 3)),
    st.sampled_from(
        [
            transforms.grayscale,
            transforms.rescale,
            transforms.channels_first,
            transforms.flatten,
            transforms.blind,
            transforms.identity,
        ]
    ),
)


def apply_transform(function, space, value):
    transform, new_space = function(space)
    result = transform(value)
    assert result in new_space
    return result


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(image_spaces, st.lists(functions, min_size=1, max_size=3))
def test_outputs_lie_in_the_declared_space(space, chain):
    try:
        transform, new_space = pickle.loads(pickle.dumps(transforms.compose(*chain)))(space)
    except OptionError:
        assume(False)
    space.seed(0)
    for image in [space.sample(), *(bound for bound in (space.low, space.high) if np.isfinite(bound).all())]:
        original = image.copy()
        result = transform(image)
        assert result in new_space
        assert result.dtype == new_space.dtype
        np.testing.assert_array_equal(image, original)


def test_transforms_return_expected_values():
    grid = np.arange(24, dtype=np.uint8).reshape(4, 6) * 2
    space = spaces.Box(0, 255, (4, 6), np.uint8)
    assert apply_transform(transforms.resize((2, 3)), space, grid).tolist() == [[7, 11, 15], [31, 35, 39]]
    assert apply_transform(transforms.resize((1, 2), smooth=False), space, grid).tolist() == [[26, 32]]
    assert apply_transform(transforms.center_crop(2), space, grid).tolist() == [[16, 18], [28, 30]]
    assert apply_transform(transforms.max_pool(3), space, grid).tolist() == [[28, 34]]
    assert apply_transform(transforms.channels_first, space, grid).tolist() == [grid.tolist()]
    assert apply_transform(transforms.flatten, space, grid).tolist() == list(range(0, 48, 2))
    assert (apply_transform(transforms.blind, space, grid) == 128).all()

    colors = np.eye(3, dtype=np.uint8)[None] * 255
    space = spaces.Box(0, 255, (1, 3, 3), np.uint8)
    assert apply_transform(transforms.grayscale, space, colors).tolist() == [[[76], [150], [29]]]
    assert apply_transform(transforms.channels_first, space, colors)[0].tolist() == [[255, 0, 0]]
    assert apply_transform(transforms.rescale, space, colors)[0, 0].tolist() == [1, -1, -1]
    assert apply_transform(
        transforms.rescale, spaces.Box(np.float32([0, 2]), np.float32([4, 2])), np.float32([3, 2])
    ).tolist() == [0.5, 0]


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_resize_does_not_interpolate_ids_or_depths(dtype):
    image = np.random.default_rng(0).choice([0, 9], (16, 16, 1)).astype(dtype)
    assert set(apply_transform(transforms.resize(5), spaces.Box(0, 9, image.shape, dtype), image).flat) == {0, 9}


def test_independent_and_splitting_transform_selected_entries():
    def prepare_in_place_zeroing(space):
        return (lambda image: image.__imul__(0)), space

    obs = {"rgb": np.full(RGB_SPACE.shape, 255, np.uint8), "state": np.float32([1, 2, -2])}
    result = apply_transform(transforms.independent({"state": transforms.rescale}), DICT_SPACE, obs)
    assert result["state"].tolist() == [0.5, 1, -1]
    assert (result["rgb"] == 255).all()

    result = apply_transform(
        transforms.splitting(
            {"rgb": {"dark": prepare_in_place_zeroing, "rgb": transforms.identity, "small": transforms.resize(1)}}
        ),
        DICT_SPACE,
        obs,
    )
    assert list(result) == ["dark", "rgb", "small", "state"]
    assert result["dark"].max() == 0
    assert result["rgb"].min() == 255
    assert result["small"].tolist() == [[[255] * 3]]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: transforms.resize(84)(DICT_SPACE), "independent"),
        (lambda: transforms.resize(RGB_SPACE), r"resize\(\(84, 84\)\)"),
        (lambda: transforms.resize((0, 4)), "height, width"),
        (lambda: transforms.center_crop(5)(RGB_SPACE), r"size of \(5, 5\) is larger than the image"),
        (lambda: transforms.max_pool(5)(RGB_SPACE), "larger than the image"),
        (lambda: transforms.compose(transforms.channels_first, transforms.resize(2))(RGB_SPACE), "takes an image"),
        (lambda: transforms.compose(transforms.grayscale, transforms.grayscale)(RGB_SPACE), "RGB image"),
        (lambda: transforms.compose(lambda space: space)(RGB_SPACE), "must return"),
        (lambda: transforms.compose([transforms.grayscale]), "takes functions"),
        (lambda: transforms.rescale(spaces.Box(0, np.inf, (2,))), "finite bounds"),
        (lambda: transforms.independent({"rbg": transforms.grayscale})(DICT_SPACE), "Did you mean rgb"),
        (lambda: transforms.independent({"rgb": transforms.grayscale})(RGB_SPACE), "sensors="),
        (lambda: transforms.splitting({"rgb": transforms.grayscale}), "new_name"),
        (
            lambda: transforms.splitting({"rgb": {"state": transforms.grayscale}})(DICT_SPACE),
            "two entries named 'state'",
        ),
    ],
)
def test_invalid_use_raises_descriptive_error(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call()


@skip_if_missing("pygame")
@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_transforms_get_unstacked_frames_including_final_obs(backend):
    weights = np.random.default_rng(0).normal(size=(64, 5)).astype(np.float32)

    def prepare_encoder(space):
        return (lambda pixels: pixels @ weights), spaces.Box(-np.inf, np.inf, (5,))

    pipeline = transforms.independent(
        {
            "rgb": transforms.compose(
                transforms.resize(8), transforms.grayscale, transforms.rescale, transforms.flatten, prepare_encoder
            )
        }
    )
    options = {"seed": 0, "num_envs": 2, "sensors": ["rgb"], "max_episode_steps": 2}
    with (
        envfactory.vectorized("CartPole-v1", backend="inline", **options) as raw,
        envfactory.vectorized(
            "CartPole-v1", backend=backend, preprocessing_fn=pipeline, frame_stack=2, **options
        ) as envs,
    ):
        transform, _ = pipeline(raw.single_observation_space)
        raw.reset()
        envs.reset()
        frames = [raw.step([0, 1])[0]["rgb"][1], raw.step([0, 1])[4]["final_obs"][1]["rgb"]]
        envs.step([0, 1])
        final_obs = envs.step([0, 1])[4]["final_obs"][1]["rgb"]
    np.testing.assert_allclose(final_obs, [transform({"rgb": frame})["rgb"] for frame in frames], rtol=1e-4)


def test_transform_instances_are_per_env():
    def prepare_counter(space):
        observations = []

        def count_calls(obs):
            observations.append(obs)
            return len(observations)

        return count_calls, spaces.Discrete(100)

    with envfactory.vectorized("CartPole-v1", 0, 2, preprocessing_fn=prepare_counter) as envs:
        envs.reset()
        envs.step([0], env_ids=[1])
        assert envs.step([0, 0])[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("output", "declared", "message"),
    [
        (np.zeros(3), spaces.Box(0, 1, (2,)), r"has shape \(3,\)"),
        (np.full(2, 0.5), spaces.Box(0, 255, (2,), np.uint8), "dtype float64"),
        (np.full(2, 255.0), spaces.Box(0, 1, (2,)), "values from 255"),
        (np.full(2, 300), spaces.Box(0, 255, (2,), np.uint8), "values from 300"),
        (np.full(2, np.nan), spaces.Box(-np.inf, np.inf, (2,)), "values from nan"),
        (None, spaces.Box(0, 1, (2,)), "has shape"),
        ({"a": 0}, spaces.Dict({"b": spaces.Discrete(2)}), r"entries \['a'\]"),
        ({"a": 5}, spaces.Dict({"a": spaces.Discrete(2)}), r"output\['a'\] has values"),
    ],
)
def test_an_output_outside_its_declared_space_raises_on_reset(output, declared, message):
    envs = envfactory.vectorized("CartPole-v1", preprocessing_fn=lambda space: (lambda obs: output, declared))
    with envs, pytest.raises(envfactory.EnvError, match=message):
        envs.reset()


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(image_spaces, st.lists(functions, min_size=1, max_size=3))
def test_batched_transform_equals_transform_of_single_observations(space, chain):
    try:
        transform, _ = transforms.compose(*chain)(space)
    except OptionError:
        assume(False)
    space.seed(0)
    batch = np.array([space.sample() for _ in range(3)])
    np.testing.assert_array_equal(transform.on_batch(batch), [transform(image) for image in batch], strict=True)


def test_flatten_matches_gymnasium():
    space = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.Tuple([RGB_SPACE, spaces.Box(0, 1, ())]))
    space.seed(0)
    for value in (space.sample() for _ in range(5)):
        np.testing.assert_array_equal(
            apply_transform(transforms.flatten, space, value), spaces.flatten(space, value), strict=True
        )


def test_function_may_return_a_different_builtin_transform_per_env():
    choices = iter([transforms.identity, transforms.blind])
    preprocess = transforms.compose(lambda space: next(choices)(space), transforms.flatten)
    with envfactory.vectorized("Pendulum-v1", 0, 2, preprocessing_fn=preprocess, backend="inline") as envs:
        assert envs.reset()[0].any(1).tolist() == [True, False]
