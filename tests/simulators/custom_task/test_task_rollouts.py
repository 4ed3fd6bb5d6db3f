"""A user's task equals a plain loop over `mj_step`, however it is run."""

import os
import signal

import numpy as np
import pytest
from custom_tasks import HOPPER_XML, PLUGIN_XML, Hop, PlainHop, assert_equals_plain_loop, get_row, make_task_class
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, read_log_rows, run_script

from envfactory import EnvError, call_to_run, train_test, vectorized
from envfactory.testing import check_simulator

mujoco = pytest.importorskip("mujoco")


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize(("backend", "num_workers"), [("inline", None), ("process", 1), ("process", 3)])
def test_rollout_equals_plain_loop(backend, num_workers, mode):
    with vectorized(make_task_class(), 3, 5, backend=backend, num_workers=num_workers, autoreset_mode=mode) as envs:
        assert_equals_plain_loop(envs)


def test_rollout_on_several_threads_equals_plain_loop():
    with vectorized(Hop, 0, 40) as envs:
        assert_equals_plain_loop(envs, step_count=15)


def test_conformance_suite_passes():
    check_simulator(Hop, steps=21)


def test_settings_differ_per_rank():
    angles = [0.3, 0.3, 2.0, 0.5]
    with vectorized(Hop, 0, 4, env_specific_kwargs=lambda rank: {"max_angle": angles[rank]}) as envs:
        assert envs.get_attr("max_angle") == tuple(angles)
        assert_equals_plain_loop(envs, [PlainHop(rank, max_angle=angle) for rank, angle in enumerate(angles)])


def test_set_attr_changes_settings_and_models_per_env():
    plain_envs = [PlainHop(rank) for rank in range(4)]
    plain_envs[1].max_angle = plain_envs[3].max_angle = 0.25
    plain_envs[2] = PlainHop(2, HOPPER_XML.replace('size=".04"', 'size=".06" mass="1"'))
    plain_envs[3].model.opt.gravity[2] = -3
    with vectorized(Hop, 0, 4) as envs:
        envs.set_attr("max_angle", 0.25, env_ids=[1, 3])
        for field in ("geom_size", "body_mass", "body_inertia"):
            envs.set_attr(f"model.{field}", getattr(plain_envs[2].model, field), env_ids=[2])
        envs.set_attr("model.opt.gravity", np.array([0, 0, -3]), env_ids=[3])
        assert_equals_plain_loop(envs, plain_envs)


def test_model_with_plugin_runs_one_simulation_at_a_time():
    plain_envs = [PlainHop(rank, PLUGIN_XML) for rank in range(5)]
    plain_envs[1].model.body_mass[2] = 9
    mujoco.mj_setConst(plain_envs[1].model, plain_envs[1].data)
    with vectorized(Hop, 0, 5, env_specific_kwargs={"xml_string": PLUGIN_XML}, backend="inline") as envs:
        assert "one simulation at a time, because the model has a plug-in" in envs.options.route
        envs.set_attr("model.body_mass", plain_envs[1].model.body_mass, env_ids=[1])
        assert_equals_plain_loop(envs, plain_envs)


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_python_callback_runs_in_every_process(backend):
    def add_drag(model, data):
        data.qfrc_passive[:3] -= 5 * data.qvel[:3]

    plain_envs = [PlainHop(rank) for rank in range(5)]
    plain_envs[1].model.opt.gravity = 0
    mujoco.set_mjcb_passive(add_drag)
    try:
        with vectorized(Hop, 0, 5, backend=backend, num_workers=1) as envs:
            assert "mjcb_passive" in envs.options.route
            envs.set_attr("model.opt.gravity", 0, env_ids=[1])
            assert_equals_plain_loop(envs, plain_envs)
    finally:
        mujoco.set_mjcb_passive(None)


def test_callback_installed_after_construction_is_an_error():
    pytest.importorskip("mujoco.batch")
    with vectorized(Hop, 0, 2) as envs:
        envs.reset()
        mujoco.set_mjcb_control(lambda model, data: None)
        try:
            with pytest.raises(EnvError, match="installed after these envs were created"):
                envs.step(envs.action_space.sample())
        finally:
            mujoco.set_mjcb_control(None)


def test_script_runs_without_mujoco_batch(tmp_path):
    code = """
        import sys
        import envfactory
        from custom_tasks import Hop, assert_equals_plain_loop

        assert "mujoco" not in sys.modules
        sys.modules["mujoco.batch"] = None
        with envfactory.vectorized(Hop, 0, 5, backend="inline") as envs:
            assert_equals_plain_loop(envs)
            print(envs.options.route)
    """
    assert "has no mujoco.batch" in run_script(tmp_path, code)


@pytest.mark.parametrize("xml", [HOPPER_XML, PLUGIN_XML], ids=["batched", "serial"])
def test_unstable_simulation_is_an_error_that_names_the_env(xml, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file.
    with vectorized(make_task_class(xml_string=xml), 0, 3, backend="inline") as envs:
        envs.reset()
        envs.set_attr("data.qfrc_applied", 1e15, env_ids=[2])
        with pytest.raises(EnvError, match=r"unstable.*data\.qacc") as error:
            envs.step(np.zeros((2, 2)), env_ids=[0, 2])
    assert error.value.ranks == [2]


def test_call_to_run_equals_that_sub_environment():
    plain_env = PlainHop(7)
    action = np.float32([0.5, -1])
    with call_to_run(Hop, seed=5, rank=2)() as env:
        assert_trees_equal(env.reset()[0], plain_env.reset())
        assert_trees_equal(env.step(action)[0], plain_env.step(action)[0])


def test_train_test_logs_both_splits(tmp_path):
    train_envs, test_envs = train_test(Hop, 0, 5, 2, log_dir=tmp_path, vis_interval=0, log_info=["contact_count"])
    with train_envs, test_envs:
        assert_equals_plain_loop(train_envs)
        assert_trees_equal(get_row(collect_rollout(test_envs, 10)[0][0], 1), PlainHop(6).reset())
    assert {row["rank"] for row in read_log_rows(tmp_path)} == {0, 1, 2, 3, 4}
    assert {row["rank"] for row in read_log_rows(tmp_path, "val")} == {5, 6}


def test_hooks_and_field_sensors_read_the_current_state():
    sensors = {"DEFAULT": None, "critic": {"fields": ["data.goal", "data.xpos"]}}
    plain_env = PlainHop(1)
    plain_env.reset()
    plain_env.step(np.ones(2))
    with vectorized(Hop, 0, 2, sensors=sensors, reward_fn=lambda step: step.data.body("leg").xpos[:, 2]) as envs:
        envs.reset()
        obs, rewards, *_ = envs.step(np.ones((2, 2)))
    assert rewards[1] == plain_env.data.body("leg").xpos[2]
    assert_trees_equal(obs["critic"][1], np.float32([*plain_env.goal, *plain_env.data.xpos.flat]))


def test_list_of_task_classes():
    with vectorized([Hop, make_task_class(max_angle=0.1)], 0, 4) as envs:
        assert envs.tasks == ("Hop", "Hop", "Variant", "Variant")
        assert envs.get_attr("max_angle") == (0.45, 0.45, 0.1, 0.1)
        assert_trees_equal(get_row(collect_rollout(envs, 3)[0][0], 3), PlainHop(3).reset())


def test_crashed_worker_restarts_without_the_model_file(tmp_path):
    model_path = tmp_path / "hopper.xml"
    model_path.write_text(HOPPER_XML)
    task_class = make_task_class(xml_file=model_path, get_pid=lambda self: os.getpid())
    with vectorized(task_class, 0, 2, backend="process", num_workers=1, on_crash="restart") as envs:
        envs.reset()
        envs.set_attr("model.opt.gravity", np.array([0, 0, -2.0]))
        model_path.unlink()
        old_pid = envs.call("get_pid")[0]
        os.kill(old_pid, signal.SIGKILL)
        assert envs.step(np.zeros((2, 2)))[3].all()
        envs.step(np.zeros((2, 2)))
        assert envs.call("get_pid")[0] != old_pid
        assert envs.get_attr("model.opt.gravity")[1].tolist() == [0, 0, -2]
