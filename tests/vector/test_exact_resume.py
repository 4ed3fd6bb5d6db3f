"""A state or checkpoint either reproduces the trajectory, or is rejected with nothing changed."""

import argparse
import collections
import os
import signal
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from support import (
    AUTORESET_MODES,
    LOCAL_BACKENDS,
    assert_trees_equal,
    collect_rollout,
    continue_rollout,
    skip_if_missing,
)

from envfactory import vectorized
from envfactory.utils.infos import split_vector_info

ASSET_DIRECTORY = Path(gymnasium.__file__).parent / "envs/mujoco/assets"
PYTHON_ENVS = {"wrappers": [lambda env, rank: env], "backend": "inline"}
COMPOSITE_SPACES = {
    "OneOf": lambda: spaces.OneOf([spaces.Box(0, 1, (1,)), spaces.Dict(a=spaces.Discrete(1000))]),
    "Sequence": lambda: spaces.Sequence(spaces.Box(0, 1, (1,)), stack=True),
    "Graph": lambda: spaces.Graph(spaces.Box(0, 1, (1,)), spaces.Discrete(1000)),
    "nested": lambda: spaces.Tuple([spaces.Sequence(spaces.OneOf([spaces.Text(5), spaces.Discrete(1000)]))]),
}


class GoalEnv(gymnasium.Env):
    """Samples its observations from a space that every reset must pass."""

    observation_space = spaces.Discrete(1000)

    def __init__(self):
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.goal_space = options["goal_space"]
        self.step_count = 0
        return self.goal_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        return self.goal_space.sample(), 0.0, self.step_count == 3, False, {}


class SamplingEnv(gymnasium.Env):
    """Reports a sample of a composite space in each info."""

    observation_space = spaces.Discrete(1)

    def __init__(self, name):
        self.action_space = COMPOSITE_SPACES[name]()
        self.goal_space = COMPOSITE_SPACES[name]()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {"goal": repr(self.goal_space.sample())}


def create_goal_options():
    return {"goal_space": spaces.Discrete(1000, seed=1)}


def sample_goals(envs):
    actions = [envs.action_space.sample() for _ in range(4)]
    return repr(actions), [envs.step(action)[4]["goal"].tolist() for action in actions]


@pytest.mark.parametrize("name", COMPOSITE_SPACES)
def test_restore_continues_generators_inside_composite_spaces(name):
    with vectorized(lambda: SamplingEnv(name), seed=0, num_envs=2, backend="inline") as envs:
        envs.reset()
        checkpoint = envs.checkpoint()
        expected = sample_goals(envs)
    with vectorized(lambda: SamplingEnv(name), seed=1, num_envs=2, backend="inline") as envs:
        envs.restore(checkpoint)
        assert sample_goals(envs) == expected


@skip_if_missing("mujoco")
def test_restore_reproduces_sleeping_bodies(tmp_path):
    box = '<body pos="3 0 .1"><freejoint/><geom type="box" size=".1 .1 .1" conaffinity="1"/></body>'
    option = '<option integrator="Euler"><flag sleep="enable"/></option>'
    text = (ASSET_DIRECTORY / "ant.xml").read_text().replace("</worldbody>", f"{box}</worldbody>")
    (tmp_path / "ant.xml").write_text(text.replace("</mujoco>", f"{option}</mujoco>"))
    settings = {"xml_file": str(tmp_path / "ant.xml"), "terminate_when_unhealthy": False}
    with vectorized("Gym_Ant-v5", seed=0, env_specific_kwargs=settings, **PYTHON_ENVS) as envs:
        collect_rollout(envs, 60)
        assert envs.get_attr("data.tree_asleep")[0].max() >= 0
        checkpoint = envs.checkpoint()
        expected = continue_rollout(envs, 5)
    with vectorized("Gym_Ant-v5", seed=0, env_specific_kwargs=settings, **PYTHON_ENVS) as envs:
        envs.restore(checkpoint)
        assert_trees_equal(continue_rollout(envs, 5), expected)


def create_hoppers(directory):
    """Return two envs. Each has a model file that includes the file `<rank>.xml`."""
    for rank in range(2):
        (directory / f"main-{rank}.xml").write_text(f'<mujoco><include file="{rank}.xml"/></mujoco>')
        if not (directory / f"{rank}.xml").exists():
            (directory / f"{rank}.xml").write_text((ASSET_DIRECTORY / "hopper.xml").read_text())
    settings = [{"xml_file": str(directory / f"main-{rank}.xml")} for rank in range(2)]
    return vectorized("Gym_Hopper-v5", seed=0, num_envs=2, env_specific_kwargs=settings.__getitem__, **PYTHON_ENVS)


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@skip_if_missing("mujoco")
def test_restore_reverts_changed_parameter_of_included_file(tmp_path):
    with create_hoppers(tmp_path) as envs:
        collect_rollout(envs, 3)
        checkpoint = envs.checkpoint()
        expected = continue_rollout(envs, 30)
    replace_in_file(tmp_path / "1.xml", 'gear="200.0"', 'gear="20.0"')
    with create_hoppers(tmp_path) as envs:
        envs.restore(checkpoint)
        assert_trees_equal(continue_rollout(envs, 30), expected)


@skip_if_missing("mujoco")
@pytest.mark.parametrize(
    ("old", "new"),
    [("</worldbody>", '<geom size="1" pos="9 9 9"/></worldbody>'), ('rgb1=".4 .5 .6"', 'rgb1="1 0 0"')],
)
def test_changed_model_of_last_env_is_rejected_before_any_env_changes(old, new, tmp_path):
    with create_hoppers(tmp_path) as envs:
        collect_rollout(envs, 3)
        checkpoint = envs.checkpoint()
        states = envs.get_state()
    replace_in_file(tmp_path / "1.xml", old, new)
    with create_hoppers(tmp_path) as envs, create_hoppers(tmp_path) as untouched_envs:
        with pytest.raises(ValueError, match="model differs"):
            envs.restore(checkpoint)
        assert_trees_equal(collect_rollout(envs, 2), collect_rollout(untouched_envs, 2))
        with pytest.raises(ValueError, match="model differs"):
            envs.set_state(states)
        assert_trees_equal(continue_rollout(envs, 2), continue_rollout(untouched_envs, 2))


def create_scaled_envs(scale, log_path="first"):
    arguments = argparse.Namespace(scale=scale, log_path=log_path, resume=log_path != "first")

    def wrap_env(env, rank):
        env.job = (arguments, arguments.log_path)
        return TransformReward(env, lambda reward: reward * arguments.scale)

    return vectorized("Gym_CartPole-v1", seed=0, wrappers=[wrap_env], backend="inline")


def test_restore_compares_captured_numbers_but_not_command_line():
    with create_scaled_envs(0.1) as envs:
        envs.reset()
        checkpoint = envs.checkpoint()
        expected = continue_rollout(envs, 3)
    with create_scaled_envs(10.0) as envs, pytest.raises(ValueError, match=r"arguments.scale=0.1.*arguments.scale=10"):
        envs.restore(checkpoint)
    with create_scaled_envs(np.float64(0.1), "second") as envs:
        envs.restore(checkpoint)
        assert_trees_equal(continue_rollout(envs, 3), expected)


def test_restore_compares_any_sequence_by_content():
    def create_envs(rows):
        return vectorized("Gym_FrozenLake-v1", env_specific_kwargs={"desc": rows}, backend="inline")

    with create_envs(collections.UserList(["SF", "FG"])) as envs:
        expected = envs.reset()
        checkpoint = envs.checkpoint()
    with create_envs(("SF", "FG")) as envs:
        assert_trees_equal(envs.restore(checkpoint), expected)
    with create_envs(collections.UserList(["SH", "FG"])) as envs, pytest.raises(ValueError, match=r"SF.*SH"):
        envs.restore(checkpoint)


def get_action_masks(info, count):
    return [row_info["action_mask"].tolist() for row_info in split_vector_info(info, count)]


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_restore_returns_action_mask_of_its_observation(mode):
    arguments = {"num_envs": 3, "max_episode_steps": 3, "autoreset_mode": mode, "backend": "inline"}
    rng = np.random.default_rng(0)
    with vectorized("Gym_Taxi-v4", seed=0, **arguments) as envs, vectorized("Gym_Taxi-v4", **arguments) as restored:
        envs.reset()
        for _ in range(7):
            env_ids = rng.permutation(3)[: rng.integers(1, 4)]
            _, _, terminated, truncated, _ = envs.step(rng.integers(0, 4, len(env_ids)), env_ids)
            reset_mask = np.isin(np.arange(3), env_ids[terminated | truncated])
            if reset_mask.any() and envs.autoreset_mode is gymnasium.vector.AutoresetMode.DISABLED:
                envs.reset(options={"reset_mask": reset_mask})
            if rng.random() < 0.2:
                envs.set_state(envs.get_state([0]), [2])
            expected = [mask.tolist() for mask in envs.apply(lambda env: env.unwrapped.action_mask(env.unwrapped.s))]
            assert get_action_masks(restored.restore(envs.checkpoint())[1], 3) == expected
            info = restored.restore(restored.checkpoint())[1]
            assert get_action_masks(info, 3) == expected
            assert "episode" not in info


@skip_if_missing("mujoco")
@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_restore_returns_info_of_batched_step(backend):
    with vectorized("Gym_Hopper-v5", seed=0, num_envs=4, backend=backend) as envs:
        envs.reset()
        expected = envs.step(envs.action_space.sample())[4]
        checkpoint = envs.checkpoint()
    with vectorized("Gym_Hopper-v5", num_envs=4) as envs:
        assert_trees_equal(envs.restore(checkpoint)[1], expected)


def test_checkpoint_omits_info_entry_that_cannot_be_pickled():
    class HandleEnv(SamplingEnv):
        def reset(self, *, seed=None, options=None):
            return 0, {"level": 3, "handle": threading.local()}

    with vectorized(lambda: HandleEnv("OneOf"), backend="inline") as envs:
        envs.reset()
        assert list(envs.restore(envs.checkpoint())[1]) == ["level", "_level"]


def test_restore_does_not_reset_saved_envs():
    with vectorized(GoalEnv, autoreset_mode="disabled", backend="inline") as envs:
        expected, _ = envs.reset(options=create_goal_options())
        envs.set_attr("step_count", 1)
        envs.step([0])
        envs.reset(options=create_goal_options())
        checkpoint = envs.checkpoint()
    with vectorized(GoalEnv, autoreset_mode="disabled", backend="inline") as envs:
        assert_trees_equal(envs.restore(checkpoint)[0], expected)
        assert envs.get_attr("step_count") == (0,)


def test_reset_option_objects_are_copied_per_env_and_continue_after_restore():
    space = create_goal_options()["goal_space"]
    samples = [space.sample() for _ in range(14)]
    expected = [[sample] * 3 for index, sample in enumerate(samples) if index % 4 != 3]  # Skip final observations.
    with vectorized(GoalEnv, num_envs=3, reset_options=create_goal_options(), backend="inline") as envs:
        results = collect_rollout(envs, 4)
        checkpoint = envs.checkpoint()
        assert [result[0].tolist() for result in results + continue_rollout(envs, 6)] == expected
    for arguments in ({"backend": "inline"}, {"backend": "process", "num_workers": 2}):
        with vectorized(GoalEnv, num_envs=3, **arguments) as envs:
            envs.restore(checkpoint)
            assert [result[0].tolist() for result in continue_rollout(envs, 6)] == expected[5:]


def test_option_objects_of_a_reset_call_are_copied_per_env():
    with vectorized(GoalEnv, num_envs=3, backend="inline") as envs:
        assert (
            envs.reset(options=create_goal_options())[0].tolist() == [create_goal_options()["goal_space"].sample()] * 3
        )


def test_crash_restarts_objects_of_reset_options_from_their_assigned_state():
    with vectorized(GoalEnv, reset_options=create_goal_options(), on_crash="restart") as envs:
        collect_rollout(envs, 1)
        os.kill(envs.apply(lambda env: os.getpid())[0], signal.SIGKILL)
        observation, _, _, _, info = envs.step([0])
    space = create_goal_options()["goal_space"]
    assert info["restarted"].all()
    assert observation.item() in [space.sample(), space.sample()]


def crash_and_step(envs):
    os.kill(envs.apply(lambda env: os.getpid())[0], signal.SIGKILL)
    return envs.step([0])[0].tolist()


def test_crash_after_restore_does_not_replay_episode_of_earlier_crash():
    arguments = {"env_id": "Gym_CartPole-v1", "on_crash": "restart"}
    with vectorized(seed=0, **arguments) as envs:
        envs.reset()
        earlier_observation = crash_and_step(envs)
        checkpoint = envs.checkpoint()
    observations = []
    for seed in (0, 1):
        with vectorized(seed=seed, **arguments) as envs:
            envs.restore(checkpoint)
            observations.append(crash_and_step(envs))
    assert observations[0] == observations[1] != earlier_observation
