import functools
import pickle
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from batched_support import assert_same_bytes, compare_rollouts, make_env_pair, parametrize_env_ids
from support import assert_trees_equal, collect_rollout, continue_rollout, skip_if_missing
from toys import Counter, Faulty

import envfactory
from envfactory.randomization import add_normal, apply_every, sample_uniform, scale_uniform

MUJOCO_RANDOMIZE = {
    "model.body_mass": scale_uniform(0.5, 1.5),
    "model.geom_friction": scale_uniform(0.5, 1.5),
    "model.geom_size": scale_uniform(0.9, 1.1),
    "model.opt.gravity": apply_every(4, add_normal([0, 0, 0.5])),
    "data.qpos": add_normal(0.01),
    "data.qvel": apply_every(3, add_normal(0.5)),
}
PARAMETER_RANDOMIZE = {"mass": scale_uniform(0.5, 1.5), "wind": apply_every(2, add_normal(1))}


class ParameterEnv(Faulty):
    """Observes [step count, mass, wind]."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self):
        super().__init__(length=5)
        self.mass = 2.0
        self.wind = 0.0
        self.count = 3
        self.enabled = False
        self.bounds = (1.0, 2.0)
        self.weights = np.ones(2, np.float32)
        self.config = SimpleNamespace(gain=np.float32(1))
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([0, self.mass, self.wind]), {}

    def step(self, action):
        _, *results = super().step(action)
        return np.array([self.steps, self.mass, self.wind]), *results


def make_parameter_envs(num_envs=4, seed=0, randomize=PARAMETER_RANDOMIZE, **options):
    return envfactory.vectorized(ParameterEnv, seed, num_envs, randomize=randomize, **{"backend": "inline"} | options)


def take_steps(envs, step_count):
    return np.array([envs.step(np.zeros(envs.num_envs, int))[0] for _ in range(step_count)])


def add_one(values, rng):
    values += 1
    return values


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_every_episode_starts_from_new_values_that_never_compound(mode):
    randomize = {"mass": scale_uniform(0.5, 1.5), "wind": add_one}
    autoreset_mode = gymnasium.vector.AutoresetMode[mode]
    with make_parameter_envs(1, randomize=randomize, autoreset_mode=autoreset_mode) as envs:
        observations = [envs.reset()[0][0]]
        for _ in range(100):
            obs, _, terminated, _, _ = envs.step([0])
            observations.append(envs.reset()[0][0] if mode == "DISABLED" and terminated[0] else obs[0])
    steps, masses, winds = np.transpose(observations)
    assert ((np.diff(masses) != 0) == (steps[1:] == 0)).all()
    assert 1 <= masses.min() < 1.5
    assert 2.5 < masses.max() < 3
    assert (winds == 1).all()


def test_apply_every_changes_the_current_value_until_the_next_reset():
    with make_parameter_envs(1, randomize={"wind": apply_every(2, add_one)}) as envs:
        envs.reset()
        assert take_steps(envs, 11)[:, 0, 2].tolist() == [0, 0, 1, 1, 0, 0, 0, 1, 1, 0, 0]


def test_draws_depend_only_on_the_seed_of_the_env_and_on_the_name():
    with make_parameter_envs() as envs:
        envs.reset()
        expected = take_steps(envs, 14)
        envs.reset(seed=0)
        assert_trees_equal(take_steps(envs, 14), expected)
    assert len(np.unique(expected[0, :, 1])) == 4
    randomize = {"count": sample_uniform(0, 1)} | dict(reversed(PARAMETER_RANDOMIZE.items()))
    with make_parameter_envs(randomize=randomize, backend="process", num_workers=2) as envs:
        envs.reset()
        assert_trees_equal(take_steps(envs, 14), expected)
    with make_parameter_envs(1, seed=2) as envs:
        envs.reset()
        assert_trees_equal(take_steps(envs, 14), expected[:, 2:3])


def test_attributes_keep_their_python_types():
    randomize = dict.fromkeys(["mass", "count", "bounds", "weights", "config.gain"], add_one)
    randomize |= {"enabled": lambda values, rng: ~values, "length": lambda values, rng: values + 0.5}
    expected = {
        "mass": 3.0,
        "count": 4,
        "bounds": (2.0, 3.0),
        "weights": np.full(2, 2, np.float32),
        "config.gain": np.float32(2),
        "enabled": True,
        "length": 5.5,
    }
    with make_parameter_envs(1, randomize=randomize) as envs:
        envs.reset()
        assert repr({name: envs.get_attr(name)[0] for name in expected}) == repr(expected)


def test_set_attr_sets_the_current_value_and_the_default():
    with make_parameter_envs(2, randomize={"mass": add_one}) as envs:
        envs.reset()
        envs.set_attr("unwrapped.mass", 10, env_ids=[1])
        assert envs.get_attr("mass") == (3, 10)
        assert envs.reset()[0][:, 1].tolist() == [3, 11]


def test_set_attr_of_an_owner_sets_the_default_too():
    with make_parameter_envs(1, randomize={"config.gain": add_one}) as envs:
        envs.set_attr("config", SimpleNamespace(gain=5.0))
        envs.reset()
        assert envs.get_attr("config.gain") == (6,)


def test_validation_envs_keep_the_defaults_and_regain_them_after_a_loaded_state():
    with make_parameter_envs(2, num_val_processes=1) as envs:
        envs.reset()
        observations = take_steps(envs, 9)
        assert (observations[:, 1, 1:] == [2, 0]).all()
        envs.set_state(envs.get_state([0]), env_ids=[1])
        assert envs.get_attr("mass")[1] == observations[-1, 0, 1] != 2
        assert envs.reset()[0][1].tolist() == [0, 2, 0]


def test_a_state_carries_the_values_defaults_and_generators_to_another_env():
    with make_parameter_envs() as envs:
        envs.set_attr("mass", 7.0, env_ids=[2])
        envs.reset()
        take_steps(envs, 3)
        state = envs.get_state([2])[0]
        expected = take_steps(envs, 14)[:, 2:3]
    with make_parameter_envs(1, seed=99) as envs:
        envs.set_state(state)
        assert_trees_equal(take_steps(envs, 14), expected)


def test_a_checkpoint_continues_exactly_and_needs_equal_parameters():
    with make_parameter_envs() as envs:
        envs.set_attr("mass", 7.0, env_ids=[2])
        envs.reset()
        take_steps(envs, 3)
        checkpoint = envs.checkpoint()
        expected = take_steps(envs, 14)
    with make_parameter_envs(randomize=pickle.loads(pickle.dumps(PARAMETER_RANDOMIZE))) as envs:
        envs.restore(checkpoint)
        assert_trees_equal(take_steps(envs, 14), expected)
    for change in ({"mass": scale_uniform(0.5, 2)}, {"wind": apply_every(2, add_normal(3))}):
        envs = make_parameter_envs(randomize=PARAMETER_RANDOMIZE | change)
        with envs, pytest.raises(ValueError, match="randomize"):
            envs.restore(checkpoint)


def test_a_restarted_env_draws_new_values_around_its_default():
    with make_parameter_envs(1, backend="process", on_crash="restart") as envs:
        envs.set_attr("mass", 100.0)
        first_mass = envs.reset()[0][0, 1]
        assert envs.step([3])[3].all()
        masses = take_steps(envs, 20)[:, 0, 1]
    assert first_mass not in masses
    assert ((masses >= 50) & (masses < 150)).all()


@skip_if_missing("ale_py")
def test_a_lost_life_draws_no_new_values():
    class GainWrapper(gymnasium.Wrapper):
        gain = 1.0

    options = {"randomize": {"gain": sample_uniform(0, 1)}, "wrappers": [lambda env, rank: GainWrapper(env)]}
    settings = {"episodic_life": True}
    with envfactory.vectorized("Gym_BreakoutNoFrameskip-v4", 0, 1, env_specific_kwargs=settings, **options) as envs:
        envs.reset()
        gains = envs.get_attr("gain")
        results = [envs.step([1]) for _ in range(60)]
        assert any(terminated[0] for _, _, terminated, _, _ in results[:-1])
        assert envs.get_attr("gain") == gains


@parametrize_env_ids("Gym_HalfCheetah-v5", "Gym_Hopper-v5", "Gym_Humanoid-v5", "dm_walker.walk", "dm_reacher.easy")
def test_batched_mujoco_envs_equal_python_envs(env_id, caplog):
    sensors = {"DEFAULT": None, "critic": {"fields": ["model.body_mass", "model.dof_invweight0", "data.xpos"]}}
    options = {"randomize": MUJOCO_RANDOMIZE, "sensors": sensors, "max_episode_steps": 9, "num_val_processes": 1}
    with make_env_pair(env_id, 4, **options) as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        compare_rollouts(batched, reference, 24)
        states = batched.get_state()
        batched.action_space.seed(0)
        expected = continue_rollout(batched, 12)
        batched.set_state(states)
        batched.action_space.seed(0)
        assert_trees_equal(continue_rollout(batched, 12), expected)
    assert not caplog.records


@parametrize_env_ids("Gym_Hopper-v5", "dm_walker.walk")
def test_unbatching_an_env_changes_no_result(env_id):
    with make_env_pair(env_id, randomize=MUJOCO_RANDOMIZE, max_episode_steps=7) as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        compare_rollouts(batched, reference, 5)
        batched.apply(lambda env: None, env_ids=[1])
        compare_rollouts(batched, reference, 14)


@pytest.mark.parametrize(
    ("env_id", "names"),
    [("Gym_CartPole-v1", ["gravity", "length", "force_mag"]), ("Gym_Pendulum-v1", ["g", "m", "max_speed"])],
)
def test_batched_classic_control_equals_python_envs(env_id, names):
    randomize = dict.fromkeys(names, scale_uniform(0.5, 1.5))
    with make_env_pair(env_id, randomize=randomize, max_episode_steps=20) as (batched, reference):
        assert_same_bytes(batched.reset(), reference.reset())
        compare_rollouts(batched, reference, 50)
        assert batched.get_attr(names[0]) == reference.get_attr(names[0])
        assert len(set(batched.get_attr(names[0]))) == batched.num_envs


@parametrize_env_ids("Gym_Hopper-v5", "dm_cheetah.run")
def test_the_first_observation_has_the_new_data_fields_also_through_wrappers(env_id):
    def negate_observation(env, rank):
        return gymnasium.wrappers.TransformObservation(env, np.negative, None)

    make_envs = functools.partial(envfactory.vectorized, env_id, 0, 3, backend="inline")
    with make_envs() as envs:
        expected = envs.reset()[0]
    expected[:, -6:] += 1
    for sign, wrappers in ((1, []), (-1, [negate_observation])):
        with make_envs(randomize={"data.qvel": add_one}, wrappers=wrappers) as envs:
            np.testing.assert_allclose(sign * envs.reset()[0][:, -6:], expected[:, -6:], rtol=1e-6)


@skip_if_missing("mujoco")
def test_unchanged_values_leave_the_rollout_unchanged():
    def keep_values(values, rng):
        return values

    randomize = {
        "model.geom_size": keep_values,
        "data.qvel": keep_values,
        "model.body_mass": apply_every(2, keep_values),
    }
    options = {"max_episode_steps": 6, "backend": "inline", "wrappers": [lambda env, rank: env]}
    with envfactory.vectorized("Gym_Hopper-v5", 0, 2, **options) as envs:
        expected = collect_rollout(envs, 15)
    with envfactory.vectorized("Gym_Hopper-v5", 0, 2, randomize=randomize, **options) as envs:
        assert_trees_equal(collect_rollout(envs, 15), expected)


@skip_if_missing("dm_control")
@pytest.mark.parametrize("num_envs", [1, 4])
def test_new_masses_leave_the_first_images_unchanged(num_envs):
    sensors = {"depth": {"size": 16}, "free": {"type": "rgb", "size": 16, "camera": -1}}
    observations = []
    for randomize in (None, {"model.body_mass": scale_uniform(2, 2)}):
        with envfactory.vectorized(
            "dm_walker.walk", 0, num_envs, sensors=sensors, randomize=randomize, backend="inline"
        ) as envs:
            observations.append(envs.reset()[0])
    assert_trees_equal(*observations)


@skip_if_missing("mujoco")
@pytest.mark.parametrize("num_envs", [1, 4])
def test_derived_constants_follow(num_envs):
    randomize = {"model.body_mass": scale_uniform(2, 2), "model.geom_size": scale_uniform(2, 2)}
    with envfactory.vectorized("Gym_Hopper-v5", 0, num_envs, randomize=randomize, backend="inline") as envs:
        names = ("model.body_subtreemass", "model.geom_rbound")
        defaults = [np.array(envs.get_attr(name)) for name in names]
        envs.reset()
        for name, default in zip(names, defaults, strict=True):
            np.testing.assert_allclose(envs.get_attr(name), 2 * default)


@skip_if_missing("mujoco", "envpool")
@pytest.mark.parametrize(
    ("env_id", "num_envs", "name", "message"),
    [
        ("Gym_Hopper-v5", 1, "model.body_mas", r"Did you mean model\.body_mass"),
        ("Gym_Hopper-v5", 4, "model.body_mas", r"Did you mean model\.body_mass"),
        ("Gym_Hopper-v5", 4, "body_mass", r"Did you mean model\.body_mass"),
        ("Gym_Hopper-v5", 1, "qvel", r"Did you mean data\.qvel"),
        ("Gym_Hopper-v5", 4, "data.qvell", r"Did you mean data\.qvel"),
        ("Gym_Hopper-v5", 1, "data.xpos", "computes from the state"),
        ("Gym_Hopper-v5", 4, "data.xpos", "computes from the state"),
        ("Gym_CartPole-v1", 1, "gravty", "Did you mean gravity"),
        ("Gym_CartPole-v1", 8, "gravty", "Did you mean gravity"),
        ("Gym_CartPole-v1", 1, "state", "must be a number"),
        ("Mujoco_Hopper-v4", 2, "model.body_mass", "no access to the fields.*Gym_"),
    ],
)
def test_an_invalid_name_is_rejected_at_construction(env_id, num_envs, name, message):
    with pytest.raises(ValueError, match=message):
        envfactory.vectorized(env_id, 0, num_envs, randomize={name: add_one}, backend="inline")


@skip_if_missing("mujoco")
def test_envs_of_an_external_interpreter_equal_local_envs():
    randomize = {name: fn for name, fn in MUJOCO_RANDOMIZE.items() if name != "data.qpos"}
    sensors = {"DEFAULT": None, "critic": {"fields": ["model.geom_rbound", "data.qvel"]}}
    rollouts = []
    for python in (None, sys.executable):
        options = {"randomize": randomize, "sensors": sensors, "max_episode_steps": 6, "python": python}
        with envfactory.vectorized("Gym_Hopper-v5", 0, 1, **options) as envs:
            rollouts.append([result[0] for result in collect_rollout(envs, 14)])
    assert_trees_equal(*rollouts)
    with pytest.raises(ValueError, match="Did you mean gravity"):
        envfactory.vectorized("Gym_CartPole-v1", 0, 1, randomize={"gravty": add_one}, python=sys.executable)


def test_an_object_that_envs_share_is_rejected():
    class SharedConfigEnv(Counter):
        config = SimpleNamespace(gain=1.0)

    with pytest.raises(ValueError, match="share the same 'config'"):
        envfactory.vectorized(SharedConfigEnv, 0, 2, randomize={"config.gain": add_one}, backend="inline")


@pytest.mark.parametrize(
    ("randomize", "message"),
    [
        ({"weights": lambda values, rng: values[0]}, r"randomize\['weights'\].*shape \(4, 2\).*shape \(2,\)"),
        ({"mass": lambda values, rng: values * np.inf}, r"randomize\['mass'\].*finite"),
        ({"mass": sample_uniform(0, [1, 2, 3, 4])}, r"(?s)high has shape \(4,\).*randomize\['mass'\]"),
        ({"steps": add_one}, "the env's reset assigns that attribute"),
    ],
)
def test_invalid_values_are_an_error_at_the_first_reset(randomize, message):
    with make_parameter_envs(randomize=randomize) as envs, pytest.raises(envfactory.EnvError, match=message):
        envs.reset()


@skip_if_missing("mujoco")
@pytest.mark.parametrize("name", ["model.body_mass", "model.dof_damping", "model.dof_frictionloss"])
def test_negative_physical_parameters_are_an_error(name):
    envs = envfactory.vectorized("Gym_Hopper-v5", 0, 4, randomize={name: add_normal(50)}, backend="inline")
    with envs, pytest.raises(envfactory.EnvError, match=rf"randomize\['{name}'\] must return values >= 0"):
        envs.reset()


@skip_if_missing("mujoco")
@pytest.mark.parametrize("wrappers", [[], [lambda env, rank: env]], ids=["batched", "python"])
@pytest.mark.parametrize("name", ["model.body_invweight0", "model.body_subtreemass", "model.geom_rbound"])
def test_a_field_that_mujoco_derives_is_an_error(name, wrappers):
    options = {"randomize": {name: scale_uniform(2, 3)}, "wrappers": wrappers, "backend": "inline"}
    envs = envfactory.vectorized("Gym_Hopper-v5", 0, 4, **options)
    with envs, pytest.raises(envfactory.EnvError, match="has no effect, because mj_setConst"):
        envs.reset()


@pytest.mark.parametrize(
    ("make_fn", "message"),
    [
        (lambda: scale_uniform(2, 1), "low <= high"),
        (lambda: sample_uniform(0, np.inf), "high of sample_uniform must be a finite number"),
        (lambda: add_normal(-1), "std >= 0"),
        (lambda: apply_every(0, add_one), "step_count"),
        (lambda: apply_every(2, apply_every(2, add_one)), "Use one apply_every"),
    ],
)
def test_invalid_parameters_are_rejected(make_fn, message):
    with pytest.raises(ValueError, match=message):
        make_fn()
