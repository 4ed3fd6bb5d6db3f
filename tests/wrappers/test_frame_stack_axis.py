"""`frame_stack_axis`."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, continue_rollout, skip_if_missing
from toys import NESTED_SPACE, Counter, Sampler

from envfactory import transforms, vectorized
from envfactory.utils import trees


def make_envs(space, **options):
    return vectorized(functools.partial(Sampler, space), 0, 3, **{"backend": "inline"} | options)


def concatenate_frames(stack, axis):
    """Convert one env's observation from the layout with a new leading axis."""
    return trees.map_leaves(lambda frames: frames if frames.ndim == 1 else np.concatenate(frames, axis), stack)


def list_observations(results):
    """Return every observation of a single env in `results`, including the final ones."""
    observations = []
    for obs, *_, info in results:
        row_count = len(next(trees.iterate_leaves(obs)))
        observations += trees.unstack_tree(obs, row_count)
        observations += [final_obs for final_obs in info.get("final_obs", ()) if final_obs is not None]
    return observations


def assert_equals_concatenated_stack(make_stacked_envs, axis, step_count=12):
    def collect_observations(envs):
        results = collect_rollout(envs, step_count)
        results.append(envs.step(envs.action_space.sample()[:2], [2, 0]))
        return list_observations(results)

    with make_stacked_envs(frame_stack_axis=axis) as envs, make_stacked_envs() as reference_envs:
        observations = collect_observations(envs)
        expected = [concatenate_frames(obs, axis) for obs in collect_observations(reference_envs)]
        assert_trees_equal(observations, expected)
        assert all(map(envs.single_observation_space.contains, observations))


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(shape=st.lists(st.integers(1, 6), min_size=1, max_size=3), stack_size=st.integers(1, 4), data=st.data())
def test_any_axis_equals_the_concatenated_frames(mode, shape, stack_size, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    low = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    make = functools.partial(make_envs, spaces.Box(low, low + 1), frame_stack=stack_size, autoreset_mode=mode)
    assert_equals_concatenated_stack(make, axis)


@pytest.mark.parametrize(("axis", "backend"), [(0, "inline"), (-1, "process")])
def test_every_leaf_of_a_nested_space_is_stacked(axis, backend):
    make = functools.partial(make_envs, NESTED_SPACE, frame_stack=3, backend=backend, num_workers=1)
    assert_equals_concatenated_stack(make, axis)


@pytest.mark.parametrize(("axis", "transform"), [(0, transforms.channels_first), (-1, None)])
def test_images_are_stacked_on_their_channels(axis, transform):
    space = spaces.Box(0, 255, (8, 6, 3), np.uint8)
    with make_envs(space, frame_stack=3, frame_stack_axis=axis, preprocessing_fn=transform) as envs:
        assert envs.single_observation_space == spaces.Box(0, 255, (8, 6, 9) if axis else (9, 8, 6), np.uint8)
    make = functools.partial(make_envs, space, frame_stack=3, preprocessing_fn=transform)
    assert_equals_concatenated_stack(make, axis)


@skip_if_missing("envpool")
def test_default_stack_of_atari_takes_the_axis_over_lost_lives():
    make = functools.partial(vectorized, "Atari_Breakout", 0, 3, preprocessing_fn=transforms.channels_first)
    assert_equals_concatenated_stack(make, 0, step_count=45)


def test_concatenated_vectors_are_normalized_and_take_the_timestep():
    with vectorized(Counter, 0, frame_stack=2, frame_stack_axis=0, add_timestep=True, gae_gamma=0.9) as envs:
        assert envs.single_observation_space == spaces.Box(-10, 10, (7,))


def test_checkpoint_continues_and_needs_the_same_axis():
    space = spaces.Box(0, 1, (2, 2))
    with make_envs(space, frame_stack=3, frame_stack_axis=0) as envs:
        collect_rollout(envs, 4)
        data = envs.checkpoint()
        expected = continue_rollout(envs, 4)
        envs.restore(data)
        assert_trees_equal(continue_rollout(envs, 4), expected)
    other_envs = make_envs(space, frame_stack=3, frame_stack_axis=-1)
    with other_envs, pytest.raises(ValueError, match="frame_stack_axis is 0, but this env's is -1"):
        other_envs.restore(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame_stack_axis": 0}, "Pass frame_stack too"),
        ({"frame_stack_axis": -1, "frame_stack": 0}, "Pass frame_stack too"),
        ({"frame_stack_axis": 1, "frame_stack": 2}, r"frame_stack_axis=1 is out of range .* shape \(3,\)"),
        ({"frame_stack_axis": "last", "frame_stack": 2}, "frame_stack_axis must be an integer"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vectorized(Counter, **options)
