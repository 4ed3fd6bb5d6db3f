"""The `data` that a user's task reads and writes."""

import json

import numpy as np
import pytest
from custom_tasks import HOPPER_XML, Hop, make_task_class

from envfactory import EnvError, MujocoTask, vectorized
from envfactory.randomization import apply_every, sample_uniform
from envfactory.tasks.array_namespace import make_numpy1_namespace
from envfactory.tasks.field_names import DERIVED_FIELD_STAGES

mujoco = pytest.importorskip("mujoco")

ACTIONS = np.float32([[1, -1], [-0.5, 2], [0.2, 0]])


class Minimal(MujocoTask):
    """Reads no derived field."""

    xml_string = HOPPER_XML

    def compute_observation(self, data):
        return data.qpos

    def compute_reward(self, data, action):
        return data.time


def compute_expected_data(model, action, step_count):
    data = mujoco.MjData(model)
    data.ctrl = action
    mujoco.mj_step(model, data, step_count)
    mujoco.mj_forward(model, data)
    mujoco.mj_subtreeVel(model, data)
    mujoco.mj_rnePostConstraint(model, data)
    return data


@pytest.mark.parametrize("field", sorted(DERIVED_FIELD_STAGES))
def test_field_that_is_first_read_late_equals_mj_forward(field):
    model = mujoco.MjModel.from_xml_string(HOPPER_XML)
    with vectorized(Minimal, 0, 3) as envs:
        envs.reset()
        for step_count in range(1, 6):
            envs.step(ACTIONS)
            if step_count >= 4:
                expected = [getattr(compute_expected_data(model, action, step_count), field) for action in ACTIONS]
                np.testing.assert_array_equal(envs.get_attr(f"data.{field}"), expected)


def test_fields_are_right_in_any_order_of_reads_and_writes():
    rng = np.random.default_rng(0)
    model = mujoco.MjModel.from_xml_string(HOPPER_XML)
    data = mujoco.MjData(model)
    with vectorized(Minimal, 0, 3) as envs:
        envs.reset()
        for operation in rng.integers(8, size=300):
            if operation == 0:
                envs.step(ACTIONS)
                data.ctrl = ACTIONS[1]
                mujoco.mj_step(model, data)
            elif operation == 1:
                data.qvel = rng.normal(size=model.nv)
                envs.set_attr("data.qvel", data.qvel, env_ids=[1])
            elif operation == 2:
                model.body_mass[2] = rng.uniform(1, 5)
                mujoco.mj_setConst(model, mujoco.MjData(model))
                envs.set_attr("model.body_mass", model.body_mass, env_ids=[1])
            else:
                field = rng.choice(sorted(DERIVED_FIELD_STAGES))
                mujoco.mj_forward(model, data)
                mujoco.mj_subtreeVel(model, data)
                mujoco.mj_rnePostConstraint(model, data)
                np.testing.assert_array_equal(envs.get_attr(f"data.{field}")[1], getattr(data, field), field)


@pytest.mark.parametrize("env_ids", [None, [0, 2]])
def test_derived_field_follows_a_write_in_the_same_method(env_ids):
    class Teleport(Minimal):
        state_fields = {"rise": ()}  # noqa: RUF012

        def apply_action(self, data, action):
            height = data.body("torso").xpos[:, 2]
            data.joint("root").qpos[:, 2] += 2
            data.rise = data.body("torso").xpos[:, 2] - height

        def compute_reward(self, data, action):
            data.mocap_pos[:, 0, 0] = 7
            return data.rise + data.body("marker").xpos[:, 0]

    with vectorized(Teleport, 0, 3) as envs:
        envs.reset()
        rewards = envs.step(ACTIONS[: len(env_ids or ACTIONS)], env_ids)[1]
    np.testing.assert_allclose(rewards, 9)


@pytest.mark.parametrize(
    ("object_type", "name", "attribute"),
    [
        ("actuator", "spring", "force"),
        ("actuator", "spring", "ctrl"),
        ("body", "leg", "xmat"),
        ("body", 2, "xfrc_applied"),
        ("camera", "track", "xpos"),
        ("geom", "leg", "xpos"),
        ("joint", "root", "qvel"),
        ("joint", "hip", "cdof"),
        ("light", 0, "xdir"),
        ("sensor", "gyro", "data"),
        ("site", "imu", "xpos"),
        ("tendon", "coupling", "length"),
    ],
)
def test_named_accessor_equals_that_of_mjdata(object_type, name, attribute):
    def read_attribute(data):
        return getattr(getattr(data, object_type)(name), attribute)

    model = mujoco.MjModel.from_xml_string(HOPPER_XML)
    with vectorized(make_task_class(Minimal, compute_observation=staticmethod(read_attribute)), 0, 3) as envs:
        envs.reset()
        obs = envs.step(ACTIONS)[0]
    expected = np.array([read_attribute(compute_expected_data(model, action, 1)).copy() for action in ACTIONS])
    np.testing.assert_array_equal(obs, expected, strict=True)


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("compute_reward", lambda data, _: data.qpos[:, :1], r"compute_reward.*shape \(3,\).*shape \(3, 1\)"),
        ("compute_reward", lambda data, _: 1.0, r"compute_reward.*shape \(3,\).*shape \(\)"),
        ("compute_reward", lambda data, _: data.time * np.inf, "compute_reward.*finite"),
        ("compute_termination", lambda data: data.time, "compute_termination must return booleans.*float64"),
        ("compute_observation", lambda data: data.qpos[0], r"compute_observation.*shape \(3,\).*shape \(9,\)"),
        ("compute_observation", lambda data: None, "compute_observation must return an array.*None"),
        ("compute_observation", lambda data: {"a": data.time + np.nan}, r"compute_observation\['a'\].*finite"),
        ("compute_info", lambda data: {"height": 1.0}, r"compute_info\['height'\].*shape \(3,\)"),
        ("compute_info", lambda data: None, "compute_info must return a dict"),
        ("compute_observation", lambda data: data.qpso, r"'data\.qpso'\. Did you mean data\.qpos"),
        ("compute_observation", lambda data: data.body("leg").xpso, "Did you mean xpos"),
        ("compute_observation", lambda data: data.body("lag").xpos, "Invalid name 'lag'.*leg"),
        ("compute_observation", lambda data: data.contact, "not available for a batch.*cfrc_ext"),
        ("compute_observation", lambda data: np.negative(data.qpos, out=data.qpos), "read-only"),
        ("compute_observation", lambda data: setattr(data, "qvel", 0), "not in compute_observation"),
        ("reset_state", lambda data, _: setattr(data, "xpos", 0), r"data\.xpos is read-only"),
        ("reset_state", lambda data, _: setattr(data, "goal", 0), "declares its own fields in state_fields"),
    ],
)
def test_mistake_in_a_method_is_an_error_at_its_first_call(method, function, message):
    task_class = make_task_class(Minimal, **{method: staticmethod(function)})
    with pytest.raises(EnvError, match=message), vectorized(task_class, 0, 3) as envs:
        envs.reset()
        envs.step(ACTIONS)


@pytest.mark.parametrize(
    ("name", "value", "error_type", "message"),
    [
        ("data.xpos", 0, AttributeError, "derives it from the state"),
        ("model.body_mas", 1, AttributeError, "Did you mean model.body_mass"),
        ("max_angel", 1, AttributeError, "Did you mean max_angle"),
        ("frame_skip", 1, AttributeError, "env_specific_kwargs"),
        ("model.body_parentid", 0, ValueError, "cannot differ between envs"),
        ("data.goal", np.zeros(3), ValueError, r"shape \(2,\) per env.*shape \(3,\)"),
        ("model.body_mass", np.nan, ValueError, "finite"),
    ],
)
def test_invalid_set_attr_leaves_the_envs_usable(name, value, error_type, message):
    with vectorized(Hop, 0, 3) as envs:
        envs.reset()
        with pytest.raises(error_type, match=message):
            envs.set_attr(name, value)
        envs.step(ACTIONS)


@pytest.mark.parametrize("method", ["reset_state", "apply_action", "increase_gravity"])
def test_write_to_the_default_model_is_an_error(method):
    def increase_gravity(self, *args):
        self.model.opt.gravity[2] -= 1

    task_class = make_task_class(**{method: increase_gravity})
    with pytest.raises(EnvError, match=r"modified self\.model.*randomize"), vectorized(task_class, 0, 3) as envs:
        envs.reset()
        envs.step(ACTIONS)
        assert method == "increase_gravity"
        envs.call(method)
        envs.step(ACTIONS)


def test_classes_of_the_same_name_are_different_tasks_in_the_logs(tmp_path):
    for index, time_limit in enumerate([0.1, 0.1, 0.2]):
        task_class = make_task_class(compute_termination=lambda self, data, limit=time_limit: data.time > limit)
        vectorized(task_class, log_dir=tmp_path / str(index), vis_interval=None).close()
    task_ids = [json.loads(path.read_text())["task_id"] for path in sorted(tmp_path.glob("*/*/*.json"))]
    assert task_ids[0] == task_ids[1] != task_ids[2]


def test_state_field_can_be_randomized():
    randomize = {"data.goal": sample_uniform(5, 6), "data.previous_height": apply_every(1, sample_uniform(0, 1))}
    with vectorized(Hop, 0, 3, randomize=randomize) as envs:
        goals = envs.reset()[0]["state"][:, -2:]
        assert np.all((goals >= 5) & (goals <= 6))
        assert np.array_equal(envs.step(ACTIONS)[0]["state"][:, -2:], goals)


def test_method_that_assigns_an_attribute_runs_once_per_env():
    def widen_limit(self, amount):
        self.max_angle += amount

    with vectorized(make_task_class(widen_limit=widen_limit, max_angle=1), 0, 3) as envs:
        envs.call("widen_limit", 2)
        assert envs.get_attr("max_angle") == (3, 3, 3)


def test_numpy1_namespace_has_the_array_api_names():
    xp = make_numpy1_namespace()
    values = np.array([[3.0, 4.0]])
    assert xp.concat([values, xp.pow(values, 2)], axis=1).tolist() == [[3, 4, 9, 16]]
    assert xp.linalg.vector_norm(values, axis=1).tolist() == [5]
    assert xp.asarray(values) is values is not xp.asarray(values, copy=True)
    assert xp.vecdot(values, values).tolist() == [25]
    assert xp.astype(xp.clip(values, max=3) == values, xp.float32).tolist() == [[1, 0]]
