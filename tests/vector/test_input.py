"""Alternative spellings of IDs, and invalid input."""

import functools
import subprocess
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, DelayObservation, FlattenObservation
from support import run_script, skip_if_missing
from toys import NESTED_SPACE, Counter, Sampler

from envfactory import EnvError, call_to_run, list_scenarios, registry, vectorized
from envfactory.factory import _apply_defaults
from envfactory.preparation import prepare_run

NEEDS_ENVPOOL = skip_if_missing("envpool")
NEEDS_DM_CONTROL = skip_if_missing("dm_control")


@pytest.fixture
def forbid_subprocesses(monkeypatch):
    for name in registry.list_simulator_names():  # Importing a simulator may itself start a process.
        if name != "Habitat":
            list_scenarios(name)
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kwargs: pytest.fail("a process was started"))


@pytest.mark.parametrize(
    ("env_id", "simulator", "scenario"),
    [
        ("CartPole-v1", "Gym", "CartPole-v1"),
        (" gym_cartpole-v1\n", "Gym", "CartPole-v1"),
        ("Gym_CartPole", "Gym", "CartPole-v1"),
        ("gymnasium.envs:CartPole-v0", "Gym", "CartPole-v0"),
        pytest.param("ALE/Pong-v5", "Gym", "ALE/Pong-v5", marks=skip_if_missing("ale_py")),
        pytest.param("ATARI_space_invaders", "Atari", "SpaceInvaders", marks=NEEDS_ENVPOOL),
        pytest.param("atari-pong-v5", "Atari", "Pong", marks=NEEDS_ENVPOOL),
        pytest.param("MuJoCo_half_cheetah", "Mujoco", "HalfCheetah-v5", marks=NEEDS_ENVPOOL),
        pytest.param("Mujoco_Ant-v4", "Mujoco", "Ant-v4", marks=NEEDS_ENVPOOL),
        pytest.param("dm_ball_in_cup.catch", "dm", "ball_in_cup.catch", marks=NEEDS_DM_CONTROL),
        pytest.param("dm_control.cheetah.run", "dm", "cheetah.run", marks=NEEDS_DM_CONTROL),
        pytest.param("dm.cheetah.run", "dm", "cheetah.run", marks=NEEDS_DM_CONTROL),
        pytest.param("DM_Cheetah-Run", "dm", "cheetah.run", marks=NEEDS_DM_CONTROL),
    ],
)
def test_id_resolves_to_simulator_and_scenario(env_id, simulator, scenario):
    resolved = prepare_run(_apply_defaults("", {"env_id": env_id}, ())).simulators[0]
    assert (resolved.name, resolved.scenario) == (simulator, scenario)


@pytest.mark.parametrize("name", ["Atari_Mine-v0", "gym_toys/Mine-v0", "my_env-v0"])
def test_registered_gymnasium_id_takes_precedence(name, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, name, gymnasium.envs.registration.EnvSpec(name, Counter))
    with vectorized(name) as envs:
        assert envs.get_attr("length") == (3,)


@skip_if_missing("envpool", "dm_control", "ale_py", "vizdoom", "trimesh")
@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("Atari_Brekout", {}, "Atari_Breakout"),
        ("Atrai_Pong", {}, "Did you mean Atari"),
        ("Atari", {}, "envfactory list Atari"),
        ("dm_cheetah.walk", {}, "dm_cheetah.run"),
        ("CartPol-v1", {}, "Gym_CartPole-v1"),
        ("Mujoco_CartPole-v1", {}, "no scenario"),
        ("DummyGibson_HuskyExplore", {}, "Indoor_Explore"),
        (7, {}, "env_id must be"),
        ("Atari_Pong", {"wrappers": [lambda env, rank: env]}, "Gym_PongNoFrameskip-v4"),
        ("Mujoco_Ant", {"wrappers": [lambda env, rank: env]}, "Gym_Ant-v5"),
        ("CartPole-v1", {"wrappers": [ClipReward]}, r"lambda env, rank: ClipReward\(env\)"),
        ("CartPole-v1", {"wrappers": [functools.partial(ClipReward, max_reward=5)]}, "rank: ClipReward"),
        ("CartPole-v1", {"wrappers": [DelayObservation]}, "rank: DelayObservation"),
        ("CartPole-v1", {"wrappers": [FlattenObservation]}, "rank: FlattenObservation"),
        ("CartPole-v1", {"wrappers": [lambda env: env]}, r"fn\(env, rank\)"),
        ("Atari_Pong", {"env_specific_kwargs": {"noop_mx": 1}}, "noop_max"),
        ("Atari_Pong", {"env_specific_kwargs": {"frame_skip": 0}}, "frame_skip"),
        ("Atari_Pong", {"env_specific_kwargs": {"stack_num": 2}}, "frame_stack"),
        ("Mujoco_Ant", {"env_specific_kwargs": {"num_envs": 2}}, "Unknown key"),
        ("Mujoco_Ant", {"env_specific_kwargs": {"xml_file": 1.5}}, "wrong type"),
        ("Envpool_FrozenLake-v1", {"env_specific_kwargs": {"size": 5}}, "4 or 8"),
        ("Ant-v5", {"env_specific_kwargs": {"ctrl_cost": 1}}, "ctrl_cost_weight"),
        ("dm_cheetah.run", {"env_specific_kwargs": {"speed": 1}}, "time_limit"),
        ("CartPole-v1", {"env_specific_kwargs": {"gravity": 1}}, "Unknown key"),
        ("CartPole-v1", {"sensors": ["rbg"]}, "no sensor 'rbg'"),
        ("CartPole-v1", {"sensors": ["depth"]}, "no sensor 'depth'"),
        ("CartPole-v1", {"sensors": {"rgb": {"size": (100_000, 100_000)}}}, "4096"),
        ("CartPole-v1", {"sensors": {"rgb": {"size": 4096}}, "num_envs": 100_000}, "limit here is"),
        ("CartPole-v1", {"num_envs": 10_000_000}, "100,000"),
        ("Doom_Basic", {"num_envs": 100_000}, "limit here is"),
        ("CartPole-v1", {"num_envs": 0}, "num_envs"),
        ("CartPole-v1", {"num_envs": 2.5}, "must be an integer"),
        ("CartPole-v1", {"num_envs": 2, "num_processes": 3}, "same argument"),
        ("CartPole-v1", {"seed": -1}, "seed"),
        ("CartPole-v1", {"num_val_processes": 3}, "num_val_processes"),
        ("CartPole-v1", {"autoreset_mode": "never"}, "'same_step' or"),
        ("CartPole-v1", {"render_mode": "human"}, "rgb_array"),
        ("CartPole-v1", {"gae_gamma": float("nan")}, "gae_gamma"),
        ("CartPole-v1", {"add_timestep": "no"}, "True or False"),
        ("CartPole-v1", {"backend": "inline", "step_timeout": 1}, "need every env in a worker"),
        ("CartPole-v1", {"ray_options": {"num_gpus": 1}}, "backend='ray'"),
        ("CartPole-v1", {"visdom_name": ".."}, "visdom_name"),
        ("CartPole-v1", {"visdom_server": "localhost:1", "visdom_port": 2}, "port once"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_process_starts(env_id, options, message, forbid_subprocesses):
    with pytest.raises((ValueError, TypeError), match=message):
        vectorized(env_id, **{"backend": "process", "num_envs": 2} | options)


@NEEDS_ENVPOOL
@pytest.mark.parametrize(("task", "settings"), [("MiniGrid-Empty-5x5-v0", {"size": 2}), ("Pong-v5", {"task": "pongg"})])
def test_settings_that_crash_envpool_do_not_crash_the_main_process(task, settings):
    with pytest.raises(ValueError, match="cannot run with"):
        vectorized(f"Envpool_{task}", env_specific_kwargs=settings)


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_invalid_call_or_reset_option_leaves_the_env_usable(backend):
    def add_attributes(env, rank):
        env.lock = threading.Lock()
        env.level = {}.__getitem__
        return env

    with vectorized("CartPole-v1", 0, 2, wrappers=[add_attributes], backend=backend) as envs:
        envs.reset()
        with pytest.raises(KeyError):
            envs.call("level", 3)
        if backend == "process":
            with pytest.raises(TypeError, match="cannot be pickled"):
                envs.get_attr("lock")
        assert envs.step([0, 0])[1].tolist() == [1, 1]
        with pytest.raises(ValueError, match="Lower bound"):
            envs.reset(options={"low": 1, "high": 0})
        assert envs.reset()[0].shape == (2, 4)


def test_a_wrapper_class_may_take_the_rank():
    class IndexWrapper(gymnasium.Wrapper):
        def __init__(self, env, index):
            super().__init__(env)
            self.index = index

    with vectorized("CartPole-v1", 0, 2, wrappers=[IndexWrapper, lambda *pair: pair[0]], backend="inline") as envs:
        assert envs.get_attr("index") == (0, 1)


def test_the_module_of_an_id_may_be_the_script(tmp_path):
    code = "import envfactory; envfactory.vectorized('__main__:CartPole-v1').close(); print('made')"
    assert run_script(tmp_path, code) == "made\n"


def test_unpicklable_env_function_raises_type_error():
    lock = threading.Lock()

    def make_env():
        with lock:
            return Counter()

    with pytest.raises(TypeError, match="cannot be pickled"):
        vectorized(make_env, backend="process")


def test_call_to_run_rejects_vector_options_and_invalid_rank():
    with pytest.raises(TypeError, match="gae_gamma"):
        call_to_run("CartPole-v1", 0, 0, gae_gamma=0.9)
    with pytest.raises(ValueError, match="rank"):
        call_to_run("CartPole-v1", 0, 2, num_envs=2)


def test_env_specific_kwargs_are_never_changed():
    def make_env(sizes):
        return Counter(sizes.pop())

    kwargs = {"sizes": [1, 2]}
    with vectorized(make_env, 0, 2, env_specific_kwargs=kwargs, backend="inline") as envs:
        assert envs.get_attr("length") == (2, 2)
        assert kwargs == {"sizes": [1, 2]}


INVALID_DISCRETE_ACTIONS = [
    [0, 99],
    [-1, 0],
    [0.5, 0],
    [np.nan, 0],
    [1e9, 0],
    [0],
    [0, 0, 0],
    [[0], [0]],
    ["a", "b"],
    None,
    {},
]
INVALID_BOX_ACTIONS = [[[np.nan], [0]], [[0], [np.inf]], [0, 0], [[0]], [[0, 0], [0, 0]], [[0], [0, 0]]]


@pytest.mark.parametrize(
    ("env_id", "invalid_actions"),
    [
        ("CartPole-v1", INVALID_DISCRETE_ACTIONS),
        ("Pendulum-v1", [*INVALID_BOX_ACTIONS, [[1e300], [0]]]),
        pytest.param("Atari_Pong", INVALID_DISCRETE_ACTIONS, marks=NEEDS_ENVPOOL),
        pytest.param("Mujoco_InvertedPendulum", INVALID_BOX_ACTIONS, marks=NEEDS_ENVPOOL),
        pytest.param("dm_cartpole.swingup", INVALID_BOX_ACTIONS, marks=NEEDS_DM_CONTROL),
    ],
)
def test_invalid_actions_and_env_ids_raise_and_change_nothing(env_id, invalid_actions):
    with vectorized(env_id, 0, 2) as envs, vectorized(env_id, 0, 2) as reference_envs:
        envs.reset()
        reference_envs.reset()
        valid_actions = envs.action_space.sample()
        for actions in invalid_actions:
            with pytest.raises((ValueError, TypeError)):
                envs.step(actions)
        for ids in ([0, 2], [-1, 0], [1, 1], [0.0, 1.0], [True, True], [], [[0, 1]]):
            with pytest.raises((ValueError, TypeError), match="env_ids"):
                envs.step(valid_actions, ids)
        for mask in ([True], [1, 0], [False, False]):
            with pytest.raises((ValueError, TypeError), match="reset_mask"):
                envs.reset(options={"reset_mask": mask})
        np.testing.assert_array_equal(
            envs.step(valid_actions.astype(valid_actions.dtype).tolist())[0].round(4),
            reference_envs.step(valid_actions)[0].round(4),
        )


def test_error_names_the_invalid_entry_of_a_nested_action():
    with vectorized(lambda: Sampler(NESTED_SPACE, NESTED_SPACE)) as envs:
        envs.reset()
        actions = envs.action_space.sample()
        actions["flags"]["dials"][0, 0] = 2
        with pytest.raises(ValueError, match=r"actions\['flags'\]\['dials'\]"):
            envs.step(actions)


@NEEDS_ENVPOOL
def test_envpool_cannot_reseed_part_of_a_pool():
    with vectorized("Envpool_CartPole-v1", 2**31, 2) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="all envs at once"):
            envs.reset(seed=1, options={"reset_mask": np.array([True, False])})
        assert envs.step([0, 0])[1].tolist() == [1, 1]


def test_import_loads_no_simulator_and_missing_simulators_name_their_extra(tmp_path):
    output = run_script(
        tmp_path,
        """
        import sys
        import envfactory

        modules = "envpool mujoco dm_control vizdoom ale_py habitat trimesh cv2 av visdom ray torch matplotlib".split()
        assert not set(modules) & set(sys.modules)
        sys.modules.update(dict.fromkeys(modules))
        ids = "Atari_Pong Mujoco_Ant Envpool_Catch-v0 dm_cheetah.run Doom_Basic ALE/Pong-v5 Ant-v5 Indoor_PointNav"
        for env_id in ids.split():
            try:
                envfactory.vectorized(env_id)
            except ImportError as error:
                print(str(error).split('".[')[1].split("]")[0])
        assert "Gym_CartPole-v1" in envfactory.list_scenarios()
        """,
    )
    assert output.split() == ["atari", "mujoco", "envpool", "dm", "doom", "atari", "mujoco", "indoor"]


class OldGymApiEnv(Counter):
    def step(self, action):
        return super().step(action)[1:]


class NoFrameEnv(Counter):
    render_mode = "rgb_array"

    def render(self):
        return None


def make_time_aware_env():
    return gymnasium.wrappers.TimeAwareObservation(gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize(
    ("env", "options", "hint"),
    [
        (lambda env=Counter(): env, {}, "must build a new one"),  # noqa: B008
        (OldGymApiEnv, {}, "shimmy"),
        (NoFrameEnv, {"sensors": ["rgb"]}, "must return an image"),
        (make_time_aware_env, {"max_episode_steps": 900}, "add_timestep"),
        (Counter, {"sensors": ["pixels"]}, "Ask for 'rgb'"),
        (Counter, {"sensors": "rgb,state"}, "a separate entry"),
        (Counter, {"preprocessing_fn": lambda obs: obs / 255}, "a space, not an observation"),
        ("cheetah.run", {}, "'dm_cheetah.run'"),
    ],
)
def test_common_mistakes_raise_errors_with_hints(env, options, hint):
    with pytest.raises((ValueError, EnvError), match=hint), vectorized(env, 0, 2, backend="inline", **options) as envs:
        envs.reset()
        envs.step([0, 0])
