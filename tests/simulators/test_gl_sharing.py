"""All of envfactory's renderers in a process share one GL context."""

from concurrent.futures import ThreadPoolExecutor

from support import assert_trees_equal, collect_rollout, skip_if_missing

from envfactory import vectorized
from envfactory.simulators.mujoco import gl

pytestmark = skip_if_missing("dm_control")
SENSORS = {"rgb": {"size": 24, "fast": True}, "depth": {"size": 16}}


def test_envs_and_sensors_create_one_context_whatever_the_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    contexts = []
    create_context = gl.create_context

    def record_context(*size):
        contexts.append(create_context(*size))
        return contexts[-1]

    monkeypatch.setattr(gl, "create_context", record_context)
    with vectorized("dm_cartpole.swingup", 0, 4, sensors=SENSORS, backend="inline") as envs:
        assert envs.reset()[0]["rgb"].any()
    assert len(contexts) <= 1  # An env of an earlier test may still hold the context.


def test_vector_envs_render_concurrently_in_threads():
    env_ids = ["dm_cartpole.swingup", "dm_pendulum.swingup"]

    def collect_images(env_id):
        with vectorized(env_id, 0, 2, sensors=SENSORS, backend="inline") as envs:
            return collect_rollout(envs, 15)

    expected = [collect_images(env_id) for env_id in env_ids]
    with (
        vectorized(env_ids[0], 0, 2, sensors=SENSORS, backend="inline") as first,
        vectorized(env_ids[1], 0, 2, sensors=SENSORS, backend="inline") as second,
        ThreadPoolExecutor(2) as executor,
    ):
        assert_trees_equal(list(executor.map(collect_rollout, [first, second], [15, 15])), expected)
