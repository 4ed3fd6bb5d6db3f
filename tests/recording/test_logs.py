"""Tests of the episode log and the run record."""

import errno
import json
import os
import shutil
import tempfile
import threading
import time

import pytest
from support import collect_rollout, read_log_rows, run_script, start_script, wait_until
from toys import Counter

from envfactory import call_to_run, train_test, vectorized
from envfactory.recording.logs import episode_log, run_directory

INLINE_NO_VIDEO = {"vis_interval": None, "backend": "inline"}


def test_log_parses_during_the_run_with_one_row_per_episode(tmp_path):
    with vectorized("CartPole-v1", 0, 16, tmp_path, vis_interval=None, num_val_processes=2, num_workers=2) as envs:
        infos = [result[-1] for result in collect_rollout(envs, 200) if "episode" in result[-1]]
        expected = [(rank, info["episode"]["r"][rank]) for info in infos for rank in info["_episode"].nonzero()[0]]
        wait_until(lambda: len(read_log_rows(tmp_path) + read_log_rows(tmp_path, "val")) == len(expected))
        for split, ranks in [("train", range(14)), ("val", range(14, 16))]:
            logged = [(row["rank"], row["r"]) for row in read_log_rows(tmp_path, split)]
            assert logged == [pair for pair in expected if pair[0] in ranks]


def test_run_record_has_settings_to_reproduce_run(tmp_path):
    options = {"sensors": {"mine": None}, "preprocessing_fn": lambda space: (lambda obs: obs, space), **INLINE_NO_VIDEO}
    with vectorized("cartpole", log_dir=tmp_path, **options) as envs:
        (file,) = tmp_path.glob("main/*.json")
    record = json.loads(file.read_text())
    assert (record["format_version"], record["seed"], record["simulator"]["scenario"]) == (1, envs.seed, "CartPole-v1")
    assert record["options"]["autoreset_mode"] == "same_step"
    assert list(record["options"]["sensors"]) == ["mine"]
    assert {"python", "numpy", "gymnasium", "envfactory"} <= set(record["versions"])


def test_step_count_sampler_excludes_idle_time_and_bounds_samples():
    sampler = run_directory.StepCountSampler(0, 0)
    written = []
    for seconds in range(0, 700_000, 10):
        written += sampler.add_sample(seconds, min(max(seconds - 100, 0), 604_800))
    written += sampler.get_final_samples()
    assert (written[0], written[-1]) == ((100, 0), (604_900, 604_800))
    assert len(written) < 10_000
    assert all(steps == seconds - 100 for seconds, steps in written)


def test_replicas_write_separate_files_and_task_name_is_quoted(tmp_path):
    def make_env():
        return Counter()

    make_env.__name__ = 'a, "b"'
    for replica in (0, 1):
        with vectorized([Counter, make_env], 0, 2, tmp_path, replica=replica, **INLINE_NO_VIDEO) as envs:
            collect_rollout(envs, 3)
    tasks = {row["rank"]: row["task"] for row in read_log_rows(tmp_path)}
    assert tasks == {0: "Counter", 1: 'a, "b"', 2: "Counter", 3: 'a, "b"'}
    with vectorized(make_env, 1, 1, tmp_path, visdom_name="alone", **INLINE_NO_VIDEO):
        (single_task_record,) = [json.loads(path.read_text()) for path in tmp_path.glob("alone/*.json")]
    records = [json.loads(path.read_text()) for path in tmp_path.glob("main/*.json")]
    assert sorted((record["replica"], record["ranks"]) for record in records) == [(0, [0, 2]), (1, [2, 4])]
    assert records[0]["task_id"] == records[1]["task_id"]
    assert records[0]["tasks"][1] == single_task_record["tasks"][0]


def test_runs_and_thunks_in_one_directory_overwrite_nothing(tmp_path):
    with (
        vectorized(Counter, 0, 1, tmp_path, **INLINE_NO_VIDEO) as first,
        vectorized(Counter, 0, 1, tmp_path, **INLINE_NO_VIDEO) as second,
    ):
        collect_rollout(first, 3)
        collect_rollout(second, 6)
    with call_to_run(Counter, 0, 5, log_dir=tmp_path)() as env:
        env.reset()
        assert [env.step(0)[4].get("episode", {}).get("l") for _ in range(3)] == [None, None, 3]
    assert sorted(row["rank"] for row in read_log_rows(tmp_path)) == [0, 0, 0, 5]
    assert len(list(tmp_path.glob("main/*.json"))) == 2


@pytest.mark.parametrize("name", ["../outside", "/absolute", "a/../../b", "..\\up", "ALE/Pong-v5"])
def test_visdom_name_cannot_escape_log_dir(name, tmp_path):
    vectorized(Counter, log_dir=tmp_path / "logs", visdom_name=name, **INLINE_NO_VIDEO).close()
    assert [record.parent.parent for record in tmp_path.rglob("*.json")] == [tmp_path / "logs"]


def test_unwritable_log_dir_raises_at_startup(tmp_path):
    (tmp_path / "file").touch()
    for directory in (tmp_path / "file", "/proc/logs"):
        with pytest.raises(OSError, match="Choose another log_dir"):
            vectorized(Counter, log_dir=directory)


def test_deleted_directory_is_recreated_with_record_and_all_rows(tmp_path, caplog):
    train, test = train_test(Counter, 0, log_dir=tmp_path / "logs", **INLINE_NO_VIDEO)
    with train, test:
        collect_rollout(train, 6)
        collect_rollout(test, 3)
        (tmp_path / "logs").rename(tmp_path / "trash")
        shutil.rmtree(tmp_path / "trash")
        collect_rollout(train, 3)
        wait_until(lambda: list(tmp_path.glob("logs/main/*.json")))
        collect_rollout(train, 3)
    assert (len(read_log_rows(tmp_path / "logs")), len(read_log_rows(tmp_path / "logs", "val"))) == (4, 1)
    assert "was deleted" in caplog.text


def test_idle_env_does_not_recreate_deleted_directory(tmp_path):
    with vectorized(Counter, 0, 1, tmp_path / "logs", **INLINE_NO_VIDEO):
        shutil.rmtree(tmp_path / "logs")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["full", "deleted"])
def test_unwritable_log_is_saved_to_temporary_directory(tmp_path, monkeypatch, caplog, fault):
    def pwrite(descriptor, *arguments, original=os.pwrite):
        if os.path.samestat(os.fstat(descriptor), log.stat()):
            raise OSError(errno.ENOSPC, "full")
        return original(descriptor, *arguments)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with vectorized(Counter, 0, 1, tmp_path / "logs", **INLINE_NO_VIDEO) as envs:
        (log,) = tmp_path.rglob("*.csv")
        collect_rollout(envs, 3)
        if fault == "full":
            monkeypatch.setattr(os, "pwrite", pwrite)
        else:
            (tmp_path / "logs").rename(tmp_path / "trash")
            (tmp_path / "logs").touch()
            shutil.rmtree(tmp_path / "trash")
        collect_rollout(envs, 6)
    (copy,) = tmp_path.glob("envfactory-log-*/*.csv")
    assert str(copy) in caplog.text
    assert [line[:6] for line in copy.read_text().splitlines()[2:]] == ["3.0,3,"] * 3


def test_slow_file_system_defers_writes_to_background_thread(tmp_path, monkeypatch):
    def pwrite(*arguments, original=os.pwrite):
        writers.append(threading.current_thread())
        time.sleep(0.05)
        return original(*arguments)

    writers = []
    monkeypatch.setattr(episode_log, "WAIT_ALLOWANCE_SECONDS", 0.01)
    monkeypatch.setattr(episode_log, "MAX_WAIT_FRACTION", 0)
    with vectorized(Counter, 0, 1, tmp_path, **INLINE_NO_VIDEO) as envs:
        monkeypatch.setattr(os, "pwrite", pwrite)
        collect_rollout(envs, 300)
        wait_until(lambda: len(read_log_rows(tmp_path)) == 100)
        assert writers.count(threading.current_thread()) == 1


def test_temporarily_full_disk_warns_once_and_loses_no_rows(tmp_path):
    code = """
        import logging, resource, sys, time, envfactory, support, toys
        logging.basicConfig(stream=sys.stdout, format="%(levelname)s")
        envs = envfactory.vectorized(toys.Counter, 0, 4, "logs", vis_interval=None, backend="inline")
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, unlimited[1]))  # Writes are partial, as on a full disk.
        for _ in range(3):
            support.collect_rollout(envs, 30)
            time.sleep(0.4)
            assert all(row["restarted"] == 0 for row in support.read_log_rows("logs"))
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        envs.close()
    """
    assert run_script(tmp_path, code) == "WARNING\n"
    assert len(read_log_rows(tmp_path / "logs")) == 120


@pytest.mark.parametrize("exit_statement", ["os.kill(os.getpid(), 9)", "os.kill(os.getpid(), 15)", "os._exit(0)"])
def test_script_killed_after_step_loses_no_row(tmp_path, exit_statement):
    code = f"""
        import os, envfactory, support, toys
        envs = envfactory.vectorized(toys.Counter, 0, 2, "logs", vis_interval=None, backend="inline")
        support.collect_rollout(envs, 300)
        {exit_statement}
    """
    with start_script(tmp_path, code) as script:
        assert script.communicate(timeout=120) == ("", "")
    assert [(row["l"], row["restarted"]) for row in read_log_rows(tmp_path / "logs")] == [(3, 0)] * 200


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_unclosed_runs_keep_logs_in_multiprocessing_children(tmp_path, start_method):
    code = f"""
        import concurrent.futures, multiprocessing, time, envfactory, support, toys
        open_envs = []

        def run(name):
            open_envs.append(envfactory.vectorized(toys.Counter, 0, 2, name, vis_interval=None, backend="inline"))
            time.sleep(0.6 * (name == "replaced"))  # A worker forked by a daemon thread must not count as finished.
            support.collect_rollout(open_envs[-1], 30)

        if __name__ == "__main__":
            context = multiprocessing.get_context("{start_method}")
            with context.Pool(1) as pool:
                pool.apply(run, ["terminated"])
            pool = context.Pool(1, maxtasksperchild=1)
            pool.map(run, ["joined", "replaced"], chunksize=1)
            pool.close()
            pool.join()
            with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
                executor.submit(run, "executor").result()
    """
    run_script(tmp_path, code)
    for name in ("terminated", "joined", "replaced", "executor"):
        assert [row["r"] for row in read_log_rows(tmp_path / name)] == [3] * 20, name
