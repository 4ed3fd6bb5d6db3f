"""The vector env makes no call and no mutation that a plain loop over the env would not."""

import json
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import LOCAL_BACKENDS

from envfactory import vectorized


class GoalEnv(gymnasium.Env):
    """Observes the goal in its reset options, and terminates after 3 steps."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"
    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))
    reset_count = 0
    reward = 1.0

    def reset(self, *, seed=None, options=None):
        self.reset_count += 1
        self.step_count = 0
        self.goal = options["goal"]
        return np.array([self.goal], float), {}

    def step(self, action):
        self.step_count += 1
        return np.array([self.step_count], float), self.reward, self.step_count == 3, False, {}

    def render(self):
        return np.full((6, 8, 3), self.goal, np.uint8)


class ActionScalingEnv(GoalEnv):
    def step(self, action):
        action *= 2
        return np.zeros(1), float(action[0]), False, False, {}


class DictActionScalingEnv(GoalEnv):
    action_space = spaces.Dict(force=spaces.Box(-1, 1, (1,)))

    def step(self, action):
        action["force"] *= 2
        return np.zeros(1), float(action["force"][0]), False, False, {}


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
@pytest.mark.parametrize(
    ("env_type", "actions"), [(ActionScalingEnv, [[1.0], [0.5]]), (DictActionScalingEnv, {"force": [[1.0], [0.5]]})]
)
def test_every_repetition_gets_the_original_action(backend, env_type, actions):
    with vectorized(env_type, num_envs=2, addl_repeat_count=2, reset_options={"goal": 0}, backend=backend) as envs:
        envs.reset()
        assert envs.step(actions)[1].tolist() == [6, 3]


def test_action_repeat_stops_when_all_episodes_have_ended():
    with vectorized(GoalEnv, addl_repeat_count=10**12, reset_options={"goal": 0}, backend="inline") as envs:
        envs.reset()
        assert envs.step([[0]])[1].tolist() == [3]


@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_rgb_sensor_adds_no_reset(backend):
    requested_ranks = []

    def get_reset_options(rank):
        requested_ranks.append(rank)
        return {"goal": 3 + rank}

    with vectorized(GoalEnv, num_envs=2, sensors=["rgb"], reset_options=get_reset_options, backend=backend) as envs:
        frames = envs.reset()[0]["rgb"]
        assert frames.shape == (2, 6, 8, 3)
        assert frames[:, 0, 0, 0].tolist() == [3, 4]
        assert envs.get_attr("reset_count") == (1, 1)
    assert requested_ranks == [0, 1]


def test_rgb_sensor_names_reset_options_if_the_env_needs_them():
    with pytest.raises(ValueError, match=r"rgb sensor.*pass reset_options"):
        vectorized(GoalEnv, sensors=["rgb"], backend="inline")


@pytest.mark.parametrize("call", [lambda envs: envs.reset(), lambda envs: envs.step([[0]]), lambda envs: envs.close()])
def test_call_from_second_thread_waits_for_the_step(call):
    events = []
    step_started = threading.Event()

    class SlowEnv(GoalEnv):
        def step(self, action):
            if not step_started.is_set():
                step_started.set()
                thread.join(0.2)  # It returns early only if the other call does not wait.
                events.append("first step")
            return super().step(action)

    def call_during_step():
        step_started.wait()
        call(envs)
        events.append("second call")

    thread = threading.Thread(target=call_during_step)
    with vectorized(SlowEnv, reset_options={"goal": 0}, backend="inline") as envs:
        envs.reset()
        thread.start()
        assert envs.step([[0]])[0].item() == 1
        thread.join()
    assert events == ["first step", "second call"]


@pytest.mark.parametrize("outlier", [np.finfo(np.float64).max, -np.finfo(np.float32).max.item(), 1e200])
def test_huge_value_is_normalized_like_infinity(outlier, tmp_path):
    def collect_statistics(value):
        with vectorized(GoalEnv, gae_gamma=0.5, reset_options={"goal": 1}, backend="inline") as envs:
            with np.errstate(over="ignore"):
                envs.reset(options={"goal": value})
                envs.set_attr("reward", value)
                envs.step([[0]])
            envs.set_attr("reward", 1.0)
            results = [envs.step([[0]])[:2] for _ in range(8)]
            envs.restore(envs.checkpoint())
            envs.normalizer.save(tmp_path / "normalizer.json")
            envs.normalizer.load(tmp_path / "normalizer.json")
        return (tmp_path / "normalizer.json").read_text(), [(obs.item(), reward.item()) for obs, reward in results]

    assert collect_statistics(outlier) == collect_statistics(np.inf)


def test_stored_statistics_with_overflowed_variance_load(tmp_path):
    path = tmp_path / "normalizer.json"
    with vectorized(GoalEnv, gae_gamma=0.5, backend="inline") as envs:
        envs.normalizer.save(path)
        content = json.loads(path.read_text())
        content["statistics"]["obs"]["var"] = [np.inf]
        path.write_text(json.dumps(content))
        envs.normalizer.load(path)
        assert envs.normalizer.observations.var.tolist() == [np.inf]
