"""`checkpoint` and `restore`."""

import dataclasses
import os
import pickle
import signal
import zlib
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import (
    AUTORESET_MODES,
    LOCAL_BACKENDS,
    assert_trees_equal,
    collect_rollout,
    continue_rollout,
    read_log_rows,
    run_script,
    skip_if_missing,
    start_script,
)
from toys import NESTED_SPACE, Counter, Sampler, prepare_running_sum

from envfactory import evaluate, train_test, transforms, vectorized
from envfactory.serialization import checkpoint_format
from envfactory.utils import trees

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "checkpoint-1"


def read_episodes(log_dir):
    return [(row["rank"], row["r"], row["l"]) for row in read_log_rows(log_dir)]


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Gym_CartPole-v1", {}),
        pytest.param("Gym_Hopper-v5", {"gae_gamma": 0.99, "frame_stack": 3}, marks=skip_if_missing("mujoco")),
        pytest.param("dm_cheetah.run", {"max_episode_steps": 25}, marks=skip_if_missing("dm_control")),
        pytest.param("Gym_ALE/Breakout-v5", {"max_episode_steps": 70}, marks=skip_if_missing("ale_py", "cv2")),
        ("toys:Sampler", {"record_rollouts": True}),
    ],
)
def test_killed_run_resumes_exactly_with_other_workers(env_id, options, tmp_path):
    env_id_source = "functools.partial(toys.Sampler, toys.NESTED_SPACE)" if env_id == "toys:Sampler" else repr(env_id)
    options = {"seed": 5, "num_envs": 4, "vis_interval": None, **options}
    code = f"""
        import functools, pathlib, time, envfactory, toys
        from support import collect_rollout, continue_rollout

        envs = envfactory.vectorized({env_id_source}, log_dir="stopped", backend="inline", **{options})
        collect_rollout(envs, 40)
        pathlib.Path("checkpoint").write_bytes(envs.checkpoint())
        continue_rollout(envs, 35)
        print("ready", flush=True)
        time.sleep(100)
    """
    with start_script(tmp_path, code) as process:
        try:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
        finally:
            process.send_signal(signal.SIGKILL)
    data = (tmp_path / "checkpoint").read_bytes()
    env_id = eval(env_id_source, {name: __import__(name) for name in ("functools", "toys")})
    assert callable(env_id) or b"pickle" not in zlib.decompress(data.partition(b"\n")[2][32:])
    with vectorized(env_id, log_dir=tmp_path / "uninterrupted", backend="inline", **options) as envs:
        last_obs = collect_rollout(envs, 40)[-1][0]
        expected = continue_rollout(envs, 50)
    with vectorized(env_id, log_dir=tmp_path / "stopped", backend="process", num_workers=2, **options) as envs:
        assert_trees_equal(envs.restore(data)[0], last_obs)
        assert_trees_equal(continue_rollout(envs, 50), expected)
    assert read_episodes(tmp_path / "stopped") == read_episodes(tmp_path / "uninterrupted") != []


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_checkpoint_resumes_exactly_at_every_step(mode):
    def create_envs(seed):
        options = {"gae_gamma": 0.9, "add_timestep": True, "record_rollouts": True, "num_val_processes": 2}
        return vectorized(
            ["Gym_CartPole-v1", "CartPole-v1"], seed, 8, autoreset_mode=mode, max_episode_steps=12, **options
        )

    with create_envs(0) as envs:
        expected = collect_rollout(envs, 30)[1:]
    with create_envs(0) as envs:
        collect_rollout(envs, 0)
        data = envs.checkpoint()
        results = []
    for _ in range(15):
        with create_envs(None) as envs:
            envs.restore(data)
            results += continue_rollout(envs, 2)
            data = envs.checkpoint()
            assert (envs.seed, envs.np_random_seed) == (0, tuple(range(8)))
    assert_trees_equal(results, expected)


def test_restored_attributes_and_reset_options_survive_a_crash():
    def create_envs(**options):
        return vectorized(lambda: Counter(2), num_envs=2, reset_options={"level": 0}, **options)

    with create_envs(backend="inline") as envs:
        envs.reset()
        envs.set_attr("length", 4, [1])
        envs.set_reset_options([None, {"level": range(3)}])
        data = envs.checkpoint()
    with create_envs(on_crash="restart", num_workers=1) as envs:
        envs.restore(data)
        for _ in range(2):
            continue_rollout(envs, 4)
            assert (envs.get_attr("length"), envs.get_attr("options")) == ((2, 4), (None, {"level": range(3)}))
            os.kill(envs.call("pid")[0], signal.SIGKILL)


def test_reset_options_keep_main_script_types_in_a_new_process(tmp_path):
    code = """
        import enum, pathlib, envfactory, toys

        class Level(enum.Enum):
            EASY, HARD = 0, 1

        with envfactory.vectorized(toys.Counter, backend="process") as envs:
            if (path := pathlib.Path("checkpoint")).exists():
                envs.restore(path.read_bytes())
            else:
                envs.set_reset_options({"level": Level.HARD})
            envs.reset()
            path.write_bytes(envs.checkpoint())
            print(envs.get_attr("options")[0]["level"] is Level.HARD)
    """
    assert [run_script(tmp_path, code) for _ in range(2)] == ["True\n"] * 2


class GoalEnv(Counter):
    """Has a `goal` only after a reset, and needs a `level` for that."""

    def reset(self, *, seed=None, options=None):
        self.goal = Goal(self.level)
        return super().reset(seed=seed, options=options)


def test_an_attribute_that_a_reset_creates_can_be_set_before_a_checkpoint():
    class HallEnv(GoalEnv):
        level = "hall"

    def create_envs():
        return vectorized(HallEnv, num_envs=2, backend="inline")

    with create_envs() as envs:
        envs.reset()
        envs.set_attr("goal.position", ["door", "roof"])
        data = envs.checkpoint()
    with create_envs() as envs:
        envs.restore(data)
        assert envs.get_attr("goal.position") == ("door", "roof")


def test_attribute_required_by_reset_survives_a_crash():
    with vectorized(GoalEnv, on_crash="restart") as envs:
        envs.set_attr("level", "hall")
        envs.reset()
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        assert envs.get_attr("goal.position") == ("hall",)


def test_attributes_are_reapplied_in_assignment_order():
    with vectorized(Counter, 0, 2, on_crash="restart", num_workers=1) as envs:
        envs.reset()
        envs.set_attr("goal", [SimpleNamespace(position=1), SimpleNamespace(position=1)])
        envs.set_attr("goal.position", 5)
        envs.set_attr("goal", SimpleNamespace(position=2), [0])
        data = envs.checkpoint()
        envs.set_attr("length", 9)
        envs.restore(data)  # This undoes the last assignment, also for a restart after a crash.
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        assert (envs.get_attr("goal.position"), envs.get_attr("length")) == ((2, 5), (3, 3))


def test_an_attribute_of_an_object_that_a_step_creates_is_restored_and_its_loss_in_a_crash_is_reported(caplog):
    class SpawningEnv(Counter):
        def step(self, action):
            self.boss = SimpleNamespace(health=1)
            return super().step(action)

    with vectorized(SpawningEnv, backend="inline") as envs:
        collect_rollout(envs, 1)
        envs.set_attr("boss.health", 5)
        data = envs.checkpoint()
    with vectorized(SpawningEnv, on_crash="restart") as envs:
        envs.restore(data)
        assert envs.get_attr("boss.health") == (5,) and not caplog.text
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        assert envs.step([0])[4]["restarted"].all() and "do not have boss.health" in caplog.text


def test_set_attr_still_reaches_the_env_after_a_crash():
    with vectorized("Gym_Pendulum-v1", seed=0, on_crash="restart") as envs:
        envs.reset()
        envs.set_attr("state", np.zeros(2))
        os.kill(envs.apply(lambda env: os.getpid())[0], signal.SIGKILL)
        assert envs.step([[0]])[4]["restarted"].all()
        envs.set_attr("state", np.zeros(2))
        assert envs.step([[0]])[0].tolist() == [[1, 0, 0]]


@skip_if_missing("envpool")
def test_envs_without_saved_states_restart_from_unused_seeds(tmp_path, caplog):
    def convert_to_floats(space):
        return np.float32, type(space)(-np.inf, np.inf, (4,))

    def create_envs():
        options = {
            "log_dir": tmp_path,
            "vis_interval": None,
            "preprocessing_fn": convert_to_floats,
            "backend": "inline",
        }
        return vectorized(["Gym_CartPole-v1", "Envpool_CartPole-v1"], seed=0, num_envs=4, **options)

    with create_envs() as envs:
        results = collect_rollout(envs, 5)
        previous_obs = [results[0][0][2:]]
        data = envs.checkpoint()
    assert "2 envs will begin new episodes" in caplog.text
    for _ in range(2):
        with create_envs() as envs:
            obs, info = envs.restore(data)
            assert info["restarted"].tolist() == info["_elapsed_step"].tolist() == [False, False, True, True]
            assert_trees_equal(obs[:2], results[-1][0][:2])
            assert not np.isin(obs[2:], previous_obs).any()
            previous_obs.append(obs[2:])
            data = envs.checkpoint()
    assert [(row["rank"], row["l"], row["restarted"]) for row in read_log_rows(tmp_path)] == [(2, 5, 1), (3, 5, 1)]


def test_damaged_or_incompatible_checkpoint_changes_nothing(tmp_path):
    def create_checkpoint(env_id="Gym_CartPole-v1", **options):
        with vectorized(env_id, **{"seed": 1, "num_envs": 4, "gae_gamma": 0.9} | options) as other:
            collect_rollout(other, 3)
            return other.checkpoint()

    valid_data = create_checkpoint()
    bit_flipped = [
        valid_data[:index] + bytes([valid_data[index] ^ 2]) + valid_data[index + 1 :]
        for index in [*range(70), *range(70, len(valid_data), 97)]
    ]
    invalid_cases = dict.fromkeys(
        [b"", valid_data[:-1], valid_data[: len(valid_data) // 2], valid_data + b"\n", pickle.dumps(1), *bit_flipped],
        "",
    )
    invalid_cases |= {
        valid_data.replace(b"checkpoint 2", b"checkpoint 3"): "Upgrade envfactory",
        create_checkpoint("Gym_Acrobot-v1"): "Acrobot.*CartPole",
        create_checkpoint(num_envs=5): "num_envs is 5, but this env's is 4",
        create_checkpoint(replica=1): "replica is 1",
        create_checkpoint(gae_gamma=None): "gae_gamma",
        create_checkpoint(autoreset_mode="next_step"): "autoreset_mode",
    }
    with vectorized("Gym_CartPole-v1", seed=0, num_envs=4, gae_gamma=0.9) as envs:
        expected = collect_rollout(envs, 40)[21:]
    with vectorized("Gym_CartPole-v1", seed=0, num_envs=4, gae_gamma=0.9) as envs:
        collect_rollout(envs, 20)
        for data, message in invalid_cases.items():
            with pytest.raises(ValueError, match=message or None):
                envs.restore(data)
        with pytest.raises(TypeError, match="read_bytes"):
            envs.restore(tmp_path)
        envs.checkpoint()
        assert_trees_equal(continue_rollout(envs, 20), expected)


@skip_if_missing("envpool")
@pytest.mark.parametrize(
    ("common", "before", "after", "message"),
    [
        ({"env_id": "Gym_CartPole-v1"}, {}, {"record_rollouts": True}, "record_rollouts"),
        ({}, {"env_id": "Atari_Pong"}, {"env_id": "Atari_ALE/Pong-v5"}, "Atari_Pong.*Atari_ALE/Pong"),
        pytest.param(
            {"env_id": "dm_cartpole.swingup", "preprocessing_fn": transforms.flatten},
            {"sensors": ["position", "velocity"]},
            {"sensors": ["velocity", "position"]},
            "order of sensors",
            marks=skip_if_missing("dm_control"),
        ),
    ],
)
def test_restore_rejects_different_arguments_with_equal_spaces(common, before, after, message):
    with vectorized(**common, **before) as old, vectorized(**common, **after) as new:
        old.reset()
        with pytest.raises(ValueError, match=message):
            new.restore(old.checkpoint())


@skip_if_missing("mujoco")
@pytest.mark.parametrize("backend", LOCAL_BACKENDS)
def test_checkpoint_rejected_by_the_simulator_changes_nothing(backend):
    with vectorized("Gym_Hopper-v5", seed=0, num_envs=2, backend=backend) as envs:
        collect_rollout(envs, 3)
        data = envs.checkpoint()
        expected = continue_rollout(envs, 3)
        content = checkpoint_format.loads(data)
        for env in content["envs"]:
            env["simulator"] = {}
        envs.restore(data)
        with pytest.raises(ValueError, match="not a state"):
            envs.restore(checkpoint_format.dumps(content))
        assert_trees_equal(continue_rollout(envs, 3), expected)


def test_restore_compares_lambda_code_but_not_unused_captured_values():
    def create_envs(arguments):
        return vectorized(lambda: Counter(arguments["length"]))

    with create_envs({"length": 3, "resume": False}) as envs:
        obs = envs.reset()[0]
        data = envs.checkpoint()
    with create_envs({"length": 3, "resume": True}) as envs:
        assert_trees_equal(envs.restore(data)[0], obs)
    envs = vectorized(lambda: Sampler(Counter.observation_space, Counter.action_space))
    with envs, pytest.raises(ValueError, match=r"Counter.*Sampler"):
        envs.restore(data)


@pytest.mark.parametrize(
    "env_fns",
    [
        [lambda: Counter(2), lambda: Counter(5)],
        [lambda length=length: Counter(length) for length in (2, 5)],
        [lambda: gymnasium.make("Acrobot-v1", render_mode="rgb_array"), lambda: gymnasium.make("Acrobot-v1")],
    ],
)
def test_lambdas_that_differ_only_in_a_value_are_two_tasks(env_fns):
    with vectorized(env_fns[0]) as envs, vectorized(env_fns[1]) as other:
        envs.reset()
        with pytest.raises(ValueError, match="env_id is a lambda"):
            other.restore(envs.checkpoint())


def test_both_envs_of_train_test_resume_exactly(tmp_path):
    def create_envs(directory):
        return train_test("Gym_CartPole-v1", 0, 4, 3, gae_gamma=0.9, log_dir=tmp_path / directory, vis_interval=None)

    def checkpoint_and_continue(pair, steps):
        with pair[0], pair[1]:
            return [envs.checkpoint() for envs in pair], [continue_rollout(envs, steps) for envs in pair]

    for directory in ("uninterrupted", "stopped"):
        pair = create_envs(directory)
        for envs in pair:
            collect_rollout(envs, 30)
        saved, expected = checkpoint_and_continue(pair, 40)
    pair = create_envs("stopped")
    for envs, data in zip(pair, saved, strict=True):
        envs.restore(data)
    assert_trees_equal(checkpoint_and_continue(pair, 40)[1], expected)
    for split in ("train", "val"):
        actual_returns = [row["r"] for row in read_log_rows(tmp_path / "stopped", split)]
        expected_returns = [row["r"] for row in read_log_rows(tmp_path / "uninterrupted", split)]
        assert actual_returns == expected_returns != []


@pytest.mark.parametrize("frozen", [False, True])
def test_checkpoint_during_evaluation_stores_the_users_frozen_flag(frozen):
    saved = []
    options = {"gae_gamma": 0.9, "backend": "inline", "on_episode": lambda episode: saved.append(train.checkpoint())}
    train, test = train_test(Counter, 0, **options)
    with train, test:
        train.reset()
        train.normalizer.frozen = frozen
        evaluate(test, lambda obs: [0], 1)
        train.restore(*saved)
        assert train.normalizer.frozen == frozen


def test_older_test_env_checkpoint_keeps_the_training_statistics():
    def create_envs():
        return train_test("Gym_CartPole-v1", 0, 2, 2, gae_gamma=0.9)

    train, test = create_envs()
    with train, test:
        collect_rollout(train, 3)
        collect_rollout(test, 3)
        test_data = test.checkpoint()
        early_state = test.normalizer.get_state()
        continue_rollout(train, 3)
        train_data = train.checkpoint()
        late_state = train.normalizer.get_state()
    train, test = create_envs()
    with train, test:
        for envs, data, expected in [
            (test, test_data, early_state),
            (train, train_data, late_state),
            (test, test_data, late_state),
        ]:
            envs.restore(data)
            assert train.normalizer.get_state() == expected


def running_sum(space):
    """The signature in own.checkpoint holds this function's name."""
    return prepare_running_sum(space)


STORED_RUNS = {
    "cartpole": {"env_id": "Gym_CartPole-v1", "num_envs": 3, "gae_gamma": 0.9, "record_rollouts": True},
    "hopper": {"env_id": "Gym_Hopper-v5", "num_envs": 2, "frame_stack": 2, "add_timestep": True},
    "real-hopper": {"env_id": "Gym_Hopper-v5", "autoreset_mode": "next_step"},
    "cheetah": {"env_id": "dm_cheetah.run", "max_episode_steps": 25},
    "breakout": {"env_id": "Gym_ALE/Breakout-v5", "frame_stack": 0},
    "indoor": {"env_id": "Indoor_PointNav", "sensors": ["target"], "max_episode_steps": 25},
    "own": {"env_id": Counter, "reset_options": {"goal": range(3)}, "preprocessing_fn": running_sum},
}


@skip_if_missing("mujoco", "dm_control", "ale_py", "cv2", "trimesh")
@pytest.mark.parametrize("name", STORED_RUNS)
def test_stored_checkpoints_of_format_1_resume(name, tmp_path):
    """Each was taken after 20 random steps, with seed 0 and a log. The array is the observation 10 steps later."""
    with vectorized(**STORED_RUNS[name], log_dir=tmp_path, vis_interval=None) as envs:
        _, info = envs.restore((STORED_DIRECTORY / f"{name}.checkpoint").read_bytes())
        assert info.keys() <= {"is_first", "_is_first"}  # Format 1 has no infos.
        obs = next(trees.iterate_leaves(continue_rollout(envs, 10)[-1][0]))
    np.testing.assert_allclose(obs, np.load(STORED_DIRECTORY / f"{name}.npy"), 1e-5, 1e-7)


@dataclasses.dataclass
class Goal:
    position: str


plain_data = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.sampled_from([np.float32(0.1), np.uint64(2**63), np.True_, np.str_(""), np.bytes_(b"a")])
    | arrays(st.sampled_from(["<f4", ">i8", "?", "u1", "<U2"]), st.sampled_from([(), (0,), (2, 3)])),
    lambda parts: (
        st.lists(parts)
        | st.lists(parts).map(tuple)
        | st.dictionaries(st.sampled_from(["a", "$tuple", "$pickle", 1, (2, 3)]), parts)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(plain_data)
def test_plain_data_round_trips_without_pickling(content):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint_format, "pickling", None)
        assert repr(checkpoint_format.loads(checkpoint_format.dumps(content))) == repr(content)


def test_other_values_are_pickled():
    assert checkpoint_format.loads(checkpoint_format.dumps({"goal": Goal("door")})) == {"goal": Goal("door")}
    with pytest.raises(TypeError, match="cannot hold <generator"):
        checkpoint_format.dumps(key for key in NESTED_SPACE)
