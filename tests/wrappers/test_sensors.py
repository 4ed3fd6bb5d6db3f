from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import assert_trees_equal, collect_rollout, skip_if_missing

import envfactory

SMALL = {"size": (24, 32)}
FAST = SMALL | {"fast": True}
IMAGE = (24, 32, 3), np.uint8
DEPTH = (24, 32, 1), np.float32
IDS = (24, 32, 1), np.int32
RAM = (128,), np.uint8


def make_case(env_id, module, *rest):
    return pytest.param(env_id, *rest, marks=skip_if_missing(module), id=env_id)


@pytest.mark.parametrize(
    ("env_id", "sensors", "expected"),
    [
        make_case(
            "dm_walker.walk",
            "dm_control",
            {"rgb": FAST, "depth": SMALL, "segmentation": SMALL, "state": None, "height": None, "DEFAULT": None},
            [IMAGE, DEPTH, IDS, ((24,), np.float32), ((1,), np.float32), ((24,), np.float32)],
        ),
        make_case(
            "Gym_Hopper-v5",
            "mujoco",
            {"color": FAST, "depth": SMALL, "segmentation": SMALL, "state": None},
            [IMAGE, DEPTH, IDS, ((11,), np.float32)],
        ),
        make_case("Gym_Pendulum-v1", "pygame", {"rgb_filled": SMALL, "DEFAULT": None}, [IMAGE, ((3,), np.float32)]),
        make_case(
            "Atari_Pong", "envpool", {"rgb": SMALL, "ram": None, "DEFAULT": None}, [IMAGE, RAM, ((4, 84, 84), np.uint8)]
        ),
        make_case(
            "Gym_ALE/Pong-v5",
            "ale_py",
            {"rgb": SMALL, "ram": None, "DEFAULT": SMALL},
            [IMAGE, RAM, ((4, 24, 32), np.uint8)],
        ),
        make_case("Mujoco_InvertedPendulum-v5", "envpool", {"rgb": SMALL, "state": None}, [IMAGE, ((4,), np.float32)]),
        make_case("Envpool_CartPole-v1", "envpool", {"rgb": SMALL, "DEFAULT": None}, [IMAGE, ((4,), np.float32)]),
        make_case(
            "Envpool_CartpoleSwingup-v1",
            "envpool",
            {"velocity": None, "rgb": SMALL},
            [((2,), np.float64), IMAGE],
        ),
    ],
)
def test_sensors_have_the_requested_spaces_and_do_not_change_the_rollout(env_id, sensors, expected):
    options = {"seed": 0, "num_envs": 2, "max_episode_steps": 2, "addl_repeat_count": 1, "backend": "inline"}
    with envfactory.vectorized(env_id, sensors=sensors, **options) as envs:
        space = envs.single_observation_space
        results = collect_rollout(envs, 3)
        assert all(result[0] in envs.observation_space for result in results)
    assert list(space) == list(results[0][0]) == list(sensors)
    assert [(part.shape, part.dtype) for part in space.values()] == expected
    assert all(last in space for last in results[2][4]["final_obs"])
    image = next(name for name, layout in zip(sensors, expected, strict=True) if layout == IMAGE)
    assert results[1][0][image].std() > 1

    with envfactory.vectorized(env_id, **options) as envs:
        plain = collect_rollout(envs, 3)
    for actual_step, expected_step in zip(results[1:], plain[1:], strict=True):
        assert_trees_equal(actual_step[1:4], expected_step[1:4])
        for name in {name for name in ("DEFAULT", "state") if name in sensors and sensors[name] is None}:
            np.testing.assert_array_equal(actual_step[0][name], expected_step[0].astype(space[name].dtype))


@skip_if_missing("dm_control")
def test_pixels_do_not_depend_on_the_backend():
    def rollout(**layout):
        sensors = {"rgb": FAST, "depth": SMALL}
        with envfactory.vectorized("dm_reacher.easy", 0, 2, sensors=sensors, max_episode_steps=2, **layout) as envs:
            return collect_rollout(envs, 3)

    assert_trees_equal(rollout(backend="inline"), rollout(backend="process", num_workers=1))


@skip_if_missing("envpool", "ale_py")
@pytest.mark.parametrize("env_id", ["Atari_Breakout", "Gym_BreakoutNoFrameskip-v4"])
def test_atari_ram_and_screen_belong_to_the_same_moment_and_row(env_id):
    with envfactory.vectorized(env_id, 0, 2, sensors=["ram", "rgb"], backend="inline") as envs:
        envs.reset()
        for _ in range(4):
            obs, *_, info = envs.step([2, 3])
    assert obs["rgb"].shape == (2, 210, 160, 3)
    np.testing.assert_array_equal(obs["ram"][:, 57], info["lives"])
    paddles = [np.flatnonzero((screen[190, 8:152] == (200, 72, 72)).all(1))[0] for screen in obs["rgb"]]
    assert paddles[0] > paddles[1] + 20
    assert obs["ram"][0, 72] > obs["ram"][1, 72] + 20


@skip_if_missing("dm_control")
@pytest.mark.parametrize("env_id", ["dm_cartpole.swingup", "Gym_InvertedPendulum-v5"])
@pytest.mark.parametrize(("sensors", "frames"), [(None, 0), (["state"], 0), ({"depth": SMALL}, 1)])
def test_only_requested_sensors_are_rendered_once_per_step(monkeypatch, env_id, sensors, frames):
    import mujoco

    calls = Counter()
    for name in ("mjr_render", "MjrContext"):
        original = getattr(mujoco, name)
        monkeypatch.setattr(
            mujoco, name, lambda *args, name=name, original=original: calls.update([name]) or original(*args)
        )
    with envfactory.vectorized(env_id, 0, sensors=sensors, addl_repeat_count=3) as envs:
        envs.reset()
        envs.step(np.zeros((1, 1)))
    assert calls == Counter(MjrContext=frames, mjr_render=2 * frames)


class ClockEnv(gymnasium.Env):
    """Renders its step count, and records the steps at which it was rendered."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {"tick": spaces.Box(0, 99, (1,)), "depth": spaces.Box(0, 255, (4, 4, 1), np.uint8), "mood": spaces.Discrete(3)}
    )

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.rendered_steps = []

    def get_observation(self):
        return {"tick": np.float32([self.tick]), "depth": np.eye(4, dtype=np.uint8)[..., None] * 200, "mood": 1}

    def reset(self, *, seed=None, options=None):
        self.tick = 0
        return self.get_observation(), {}

    def step(self, action):
        self.tick += 1
        return self.get_observation(), 0.0, self.tick == 6, False, {}

    def render(self):
        self.rendered_steps.append(self.tick)
        return np.full((2, 2, 3), self.tick, np.uint8)


def test_action_repeat_renders_only_the_last_frame():
    with envfactory.vectorized(ClockEnv, sensors=["color", "tick"], addl_repeat_count=3) as envs:
        envs.reset()
        envs.set_attr("rendered_steps", [[]])
        assert (envs.step([0])[0]["color"] == 4).all()
        assert (envs.step([0])[4]["final_obs"][0]["color"] == 6).all()
        assert envs.get_attr("rendered_steps") == ([4, 6, 0],)


@skip_if_missing("cv2")
def test_the_keys_of_a_dict_observation_are_sensors():
    with envfactory.vectorized(ClockEnv, sensors={"mood": None, "depth": {"size": 2}}) as envs:
        obs, _ = envs.reset()
        assert envs.get_attr("rendered_steps") == ([],)
    assert list(obs) == ["mood", "depth"]
    assert obs["depth"].ravel().tolist() == [200, 0, 0, 200]


@pytest.mark.parametrize("name", ["observation", "obs", "features", "my_state"])
def test_a_plain_observation_accepts_a_custom_name(name):
    with envfactory.vectorized("CartPole-v1", 0, sensors=[name]) as envs:
        assert_trees_equal(envs.reset()[0], {name: gymnasium.make("CartPole-v1").reset(seed=0)[0][None]})


@pytest.mark.parametrize(
    ("env_id", "sensors", "message"),
    [
        ("CartPole-v1", ["rbg"], "Did you mean rgb.*Sensors: DEFAULT, rgb"),
        ("CartPole-v1", ["RGB"], "Did you mean rgb"),
        ("CartPole-v1", ["colour"], "no sensor 'colour'"),
        ("CartPole-v1", ["default"], "Did you mean DEFAULT"),
        ("CartPole-v1", ["depth"], "no sensor 'depth'"),
        ("CartPole-v1", ["one", "two"], "no sensor 'one' or 'two'"),
        ("CartPole-v1", ["rgb", "privileged"], "no sensor 'privileged'.*must be the only sensor"),
        ("CartPole-v1", ["privileged", "DEFAULT"], "no sensor 'privileged'"),
        make_case("dm_walker.walk", "dm_control", ["state", "touch"], "no sensor 'touch'"),
        ("CartPole-v1", [], "empty"),
        ("CartPole-v1", [3], "list of names"),
        ("CartPole-v1", {"rgb": (84, 84)}, "a dict like"),
        ("CartPole-v1", {"rgb": {"sise": 84}}, "Did you mean size"),
        ("CartPole-v1", {"rgb": {"size": (100_000, 100_000)}}, "1 to 4096"),
        ("CartPole-v1", {"rgb": {"size": (84, 84, 3)}}, "height, width"),
        ("CartPole-v1", {"rgb": {"camera": 1}}, "one fixed view"),
        ("CartPole-v1", {"DEFAULT": {"size": 84}}, "takes no size"),
        (ClockEnv, ["speed"], "Sensors: DEFAULT, rgb, depth, mood, tick"),
        make_case("dm_cheetah.run", "dm_control", ["velocty"], "Did you mean velocity"),
        make_case("Atari_Pong", "envpool", ["depth"], "Sensors: DEFAULT, rgb, ram"),
        make_case("Mujoco_Hopper-v5", "envpool", {"rgb": FAST}, "no fast mode"),
    ],
)
def test_invalid_sensors_are_rejected(env_id, sensors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        envfactory.vectorized(env_id, sensors=sensors)
