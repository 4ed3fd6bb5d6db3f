"""The Ray backend, on a two-node cluster that listens on loopback."""

import os
import time
from collections import UserDict

import numpy as np
import psutil
import pytest
from process_support import find_by_name, find_doom_files, have_exited, is_alive
from support import (
    AUTORESET_MODES,
    assert_trees_equal,
    collect_rollout,
    continue_rollout,
    read_log_rows,
    run_script,
    skip_if_missing,
    wait_until,
)
from toys import VARIABLE_SIZE_SPACE, Counter, Faulty, Sampler

from envfactory import EnvError, train_test, vectorized
from envfactory.bench import option_overhead

pytestmark = skip_if_missing("ray")


class NodeInfoEnv(Counter):
    def get_node_id(self):
        import ray

        return ray.get_runtime_context().get_node_id()

    def get_env_var(self, name):
        return os.environ[name]


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps every address on loopback.
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_MODE", "disabled")
        patch.setenv("RAY_health_check_period_ms", "500")  # By default, detecting a dead node takes 15 s.
        patch.setenv("RAY_worker_niceness", "0")  # Otherwise concurrent tests would starve the actors.
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        node_arguments = {"num_cpus": 1, "object_store_memory": 80_000_000, "resources": {"screen": 1}}
        head_arguments = {
            **node_arguments,
            "num_cpus": 2,
            "num_gpus": 2,
            "resources": {"screen": 1, "licence": 1},
            "include_dashboard": False,
        }
        cluster = Cluster(initialize_head=True, head_node_args=head_arguments)
        try:
            cluster.add_node(**node_arguments)
            ray.init(address=cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param(lambda: Sampler(VARIABLE_SIZE_SPACE), id="unsized"),
        pytest.param("Atari_Breakout", marks=skip_if_missing("envpool", "av")),
        pytest.param("Doom_Basic", marks=skip_if_missing("vizdoom", "av")),
        pytest.param("PettingZoo_mpe2.simple_tag_v4", marks=skip_if_missing("mpe2", "av")),
    ],
)
def test_ray_matches_inline_rollouts_logs_and_videos(cluster, env_id, tmp_path):
    def collect_results(backend):
        with vectorized(
            env_id, 0, 3, tmp_path / backend, max_episode_steps=30, backend=backend, vis_interval=2, video_budget=None
        ) as envs:
            results = collect_rollout(envs, 65)
        rows = [(row["rank"], row["r"], row["l"]) for row in read_log_rows(tmp_path / backend)]
        return results, rows, sorted(video.stat().st_size for video in tmp_path.glob(f"{backend}/*/*/videos/*.mp4"))

    ray_results = collect_results("ray")
    assert_trees_equal(ray_results, collect_results("inline"))
    assert ray_results[1]
    assert bool(ray_results[2]) == isinstance(env_id, str)
    wait_until(lambda: not find_by_name("vizdoom"))


@skip_if_missing("envpool")
def test_multi_player_pool_equals_inline(cluster):
    rollouts = []
    for backend in ("inline", "ray"):
        with vectorized("Envpool_KuhnPoker-v1", 0, 5, backend=backend, num_workers=2) as envs:
            rollouts.append(collect_rollout(envs, 12))
    assert_trees_equal(*rollouts)


@skip_if_missing("mujoco")
def test_a_users_task_equals_a_plain_loop_after_its_model_file_is_deleted(cluster, tmp_path):
    from custom_tasks import HOPPER_XML, assert_equals_plain_loop, make_task_class

    model_path = tmp_path / "hopper.xml"
    model_path.write_text(HOPPER_XML)
    with vectorized(make_task_class(xml_file=model_path), 3, 5, backend="ray", num_workers=2) as envs:
        model_path.unlink()
        assert_equals_plain_loop(envs)


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_several_tasks_options_states_and_checkpoints(cluster, mode):
    def collect_results(saving_backend, restoring_backend):
        options = {"reset_options": lambda rank: {"goal": rank}, "frame_stack": 2, "autoreset_mode": mode}
        options |= {"env_specific_kwargs": lambda rank: {"length": 3 + rank}, "num_workers": 2}
        with vectorized([Counter, NodeInfoEnv], 0, 4, backend=saving_backend, **options) as envs:
            results = collect_rollout(envs, 5)
            results.append(envs.set_state(envs.get_state([3]), [3]))
            envs.set_reset_options({"goal": 9}, [0])
            data = envs.checkpoint()
        with vectorized([Counter, NodeInfoEnv], 0, 4, backend=restoring_backend, **options) as envs:
            results += [
                envs.restore(data),
                envs.step([1], [2]),
                *continue_rollout(envs, 0 if mode == "disabled" else 8),
            ]
            return (
                results,
                envs.reset(options={"reset_mask": np.arange(4) == 0}),
                envs.apply(lambda env: env.unwrapped.options),
            )

    expected = collect_results("inline", "inline")
    assert_trees_equal(
        collect_results("ray", "inline") if mode == "same_step" else collect_results("inline", "ray"), expected
    )
    assert expected[2][0] == {"goal": 9}


def test_actors_spread_over_nodes_reserve_resources_and_exit_on_close(cluster):
    import ray

    with pytest.raises(ValueError, match="No node"):
        vectorized(NodeInfoEnv, backend="ray", ray_options={"num_gpus": 3})
    with vectorized(
        NodeInfoEnv, 0, 4, backend="ray", num_workers=2, ray_options={"resources": {"screen": 0.25}}
    ) as envs:
        assert len(set(envs.call("get_node_id"))) == 2
        wait_until(lambda: ray.available_resources()["screen"] == 1.5)
        actors = list(map(psutil.Process, set(envs.call("pid"))))
        envs.reset()
        envs.send([0] * 4)
        assert sorted(envs.recv(1)[4]["env_id"].tolist() + envs.recv(1)[4]["env_id"].tolist()) == [0, 1, 2, 3]
    wait_until(lambda: have_exited(actors))


def test_actors_reserve_no_cpu_and_are_limited_by_resources(cluster):
    import ray

    for amount, expected_count in [(1, 1), (0.5, 2)]:
        with vectorized(Counter, num_envs=3, backend="ray", ray_options={"resources": {"licence": amount}}) as envs:
            assert len(set(envs.call("pid"))) == expected_count
    with vectorized(Counter, backend="ray", ray_options={"resources": {"screen": 0.25}}):
        wait_until(lambda: ray.available_resources()["screen"] == 1.75)
        assert ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"]


@pytest.mark.parametrize(
    ("env_id", "arguments", "expected_actor_count"),
    [
        (Counter, {"ray_options": {"num_gpus": 0.6}}, 2),
        ([Counter, NodeInfoEnv], {"ray_options": {"resources": {"licence": 1}}}, 1),
        (Counter, {"batch_size": 1, "ray_options": {"num_gpus": 1}}, 2),
        (Counter, {"num_workers": 4, "ray_options": {"resources": UserDict(screen=1)}}, 2),
    ],
    ids=["fractional_gpus", "several_tasks", "batch_size", "num_workers"],
)
def test_shards_share_the_actors_that_fit(cluster, env_id, arguments, expected_actor_count):
    with vectorized(env_id, 0, 4, backend="inline") as envs:
        expected = collect_rollout(envs, 5)
    with vectorized(env_id, 0, 4, backend="ray", **arguments) as envs:
        assert len(set(envs.call("pid"))) == expected_actor_count
        assert_trees_equal(collect_rollout(envs, 5), expected)
        envs.send([0] * 4)
        assert len(envs.recv(1)[1]) >= 1


def test_train_test_leaves_resources_for_the_test_env(cluster):
    train, test = train_test(Counter, 0, num_train=3, num_test=1, backend="ray", ray_options={"num_cpus": 1})
    with train, test:
        assert len(set(train.call("pid"))) == 2
        assert len(test.reset()[0]) == 1


def test_start_raises_while_resources_are_held_and_a_restart_reuses_them(cluster, monkeypatch):
    from envfactory.execution import ray_resources

    arguments = {"backend": "ray", "ray_options": {"resources": {"licence": 1}}}
    with vectorized(Faulty, on_crash="restart", **arguments) as envs:
        envs.reset()
        assert envs.step([2])[4]["restarted"].all()
        monkeypatch.setattr(ray_resources, "RELEASE_TIMEOUT_SECONDS", 0.2)
        wait_until(lambda: "licence" not in ray_resources.ray.available_resources())
        with pytest.raises(ValueError, match=r"licence.*free"):
            vectorized(Counter, **arguments)


def test_start_raises_if_ray_does_not_schedule_an_actor(cluster, monkeypatch):
    """Two GPUs with 0.4 free on each appear to fit an actor that reserves 0.6."""
    from envfactory.execution import ray as ray_backend
    from envfactory.execution.ray_private import is_unscheduled

    arguments = {"num_envs": 2, "backend": "ray", "ray_options": {"num_gpus": 0.6}}
    with vectorized(Counter, **arguments) as envs:
        assert not is_unscheduled(envs._executor._shards[0].host.actor)
        monkeypatch.setattr(ray_backend, "SCHEDULING_TIMEOUT_SECONDS", 1)
        with pytest.raises(EnvError, match="not scheduled"):
            vectorized(Counter, **arguments)


def test_an_actor_that_is_slow_to_start_does_not_count_as_unscheduled(cluster, tmp_path):
    from envfactory.execution.ray_private import is_unscheduled, ray

    class SlowActor:
        def __init__(self):
            (tmp_path / "engines").touch()
            time.sleep(60)

    actor = ray.remote(SlowActor).options(num_cpus=0).remote()
    try:
        wait_until((tmp_path / "engines").exists)
        assert not is_unscheduled(actor)
    finally:
        ray.kill(actor)


def test_actors_get_environ_changes_and_patches_of_main_process(cluster, monkeypatch):
    monkeypatch.setenv("ENVFACTORY_LEVEL", "7")
    monkeypatch.setattr(Counter, "add", lambda self: "patched")
    with vectorized(NodeInfoEnv, backend="ray") as envs:
        assert envs.call("get_env_var", "ENVFACTORY_LEVEL") + envs.call("add") == ("7", "patched")


def test_the_runtime_env_reaches_the_actors_and_stays_out_of_the_record(cluster, tmp_path):
    options = {"runtime_env": {"env_vars": {"API_KEY": "made-up"}}}
    with vectorized(NodeInfoEnv, log_dir=tmp_path, vis_interval=None, backend="ray", ray_options=options) as envs:
        assert envs.call("get_env_var", "API_KEY") == ("made-up",)
    assert "made-up" not in next(tmp_path.glob("main/*.json")).read_text()


def test_the_wide_benchmark_times_ray_and_leaves_the_cluster_connected(cluster):
    import ray

    (cell,) = option_overhead.measure_variants("CartPole-v1", 2, {}, ["backend=ray"], 1, 0.01)
    assert cell.relative_speed > 0
    assert ray.is_initialized()


@pytest.mark.parametrize(("action", "message"), [(2, "broken step"), (3, "was lost"), (4, "step_timeout")])
def test_failure_raises_env_error_and_stops_actors(cluster, action, message):
    with vectorized(Faulty, 0, 2, backend="ray", step_timeout=3 if action == 4 else 120) as envs:
        envs.reset()
        actors = list(map(psutil.Process, envs.call("pid")))
        with pytest.raises(EnvError, match=message) as error_info:
            envs.step([0, action])
    assert error_info.value.ranks == [1]
    wait_until(lambda: have_exited(actors))


@skip_if_missing("vizdoom", "envpool")
def test_shards_restart_after_node_failure(cluster, tmp_path):
    options = {"backend": "ray", "on_crash": "restart", "vis_interval": None, "max_episode_steps": 20}
    with (
        vectorized("Doom_HealthGathering", 0, 2, tmp_path, **options) as doom,
        vectorized("Atari_Pong", 0, 2, tmp_path, **options) as atari,
    ):
        collect_rollout(doom, 5)
        collect_rollout(atari, 5)
        engines = find_by_name("vizdoom")
        files = find_doom_files(engines)
        (node,) = cluster.worker_nodes
        node.kill_raylet()
        wait_until(lambda: sum(map(is_alive, engines)) == 1)
        for envs in (doom, atari):
            results = [envs.step([0, 0]) for _ in range(15)]
            assert sum(result[4]["restarted"].sum() for result in results if "restarted" in result[4]) == 1
            assert results[-1][4]["episode"]["l"].max() == 20  # The env on the other node continued.
        cluster.remove_node(node)
    assert sorted(row["restarted"] for row in read_log_rows(tmp_path)) == [0, 0, 1, 1]
    assert len(files) == 6
    wait_until(lambda: not any(file.exists() for file in files))


def test_local_cluster_starts_on_loopback_keeps_the_sigterm_handler_and_stays_shut_down(tmp_path):
    code = """
        import os, signal, envfactory, psutil, pytest
        from process_support import get_descendants, get_listening_addresses
        received_signals = []
        signal.signal(signal.SIGTERM, lambda *_: received_signals.append("SIGTERM"))
        with envfactory.vectorized("CartPole-v1", 0, 2, backend="ray") as envs:
            envs.reset()
            assert envs.apply(lambda env: os.nice(0)) == (os.nice(0),) * 2
            addresses = get_listening_addresses([psutil.Process(), *get_descendants()])
            assert {address.ip.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
            signal.raise_signal(signal.SIGTERM)
            assert received_signals

            import ray
            ray.shutdown()
            ray.init = None  # Otherwise Ray could call it implicitly, and listen on all interfaces.
            with pytest.raises(envfactory.EnvError, match="ray.shutdown"):
                envs.step([0, 0])
    """
    run_script(tmp_path, code, {"HOME": str(tmp_path)})


def test_private_ray_api_is_available():
    from envfactory.execution import ray_private

    with ray_private.use_single_node_mode():
        assert ray_private.ray.util.get_node_ip_address() == "127.0.0.1"
    assert ray_private.make_node_affinity_strategy("a" * 56)._spill_on_unavailable
