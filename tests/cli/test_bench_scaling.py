"""Tests of the output of `envfactory bench --scaling`. They make no assertion about speed."""

import json
import os

import pytest
from support import skip_if_missing

from envfactory.bench import scaling
from envfactory.cli import main
from envfactory.utils import system

SHORT_RUN = ["--rounds", "1", "--seconds", "0.02"]


@skip_if_missing("matplotlib", "mujoco", "envpool")
def test_scaling_reports_efficiency_serial_share_and_cpu_per_shard(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(scaling, "SHARD_CPU_WORKER_COUNT", 2)
    affinity = os.sched_getaffinity(0)
    core_counts = scaling.list_core_counts()[:2]
    arguments = ["Gym_InvertedPendulum-v5", "--num-envs", "8", "--cores", *map(str, core_counts), *SHORT_RUN]
    assert main(["bench", "--scaling", *arguments, "--out", str(tmp_path)]) == 0
    assert os.sched_getaffinity(0) == affinity
    results = json.loads((tmp_path / "scaling.json").read_text())
    output = capsys.readouterr().out
    assert [result["cores"] for result in results["sweep"]] == core_counts
    for result in results["sweep"]:
        assert list(result["efficiencies"]) == ["envfactory", "envpool"]
        for name, efficiency in result["efficiencies"].items():
            speedup = result["rates"][name][0] / results["sweep"][0]["rates"][name][0]
            assert efficiency == pytest.approx(speedup / result["cores"])
            assert f"{efficiency:.2f}" in output
    (share,) = results["serial_share"]
    assert 0 < share["serial_share"] < 1
    assert f"{share['serial_share']:.1%}" in output
    assert [result["cpu_seconds"] > 0 for result in results["shard_cpu"]] == [True, True]
    assert (tmp_path / "scaling.md").read_text() == output.removesuffix("\n")
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


@skip_if_missing("matplotlib")
def test_python_envs_are_compared_with_async_and_the_limit_of_the_cores(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["own-100", "--num-envs", "2", "--cores", "1", "--only", "sweep", *SHORT_RUN]
    assert main(["bench", "--scaling", *arguments]) == 0
    header = capsys.readouterr().out.splitlines()[0]
    assert [cell.strip() for cell in header.split("|")[7:9]] == ["x Async", "x ceiling"]
    assert os.listdir() == ["scaling.png"]


@pytest.mark.parametrize(("core_count", "expected"), [(1, [1]), (2, [1, 2]), (6, [1, 2, 4, 6]), (8, [1, 2, 4, 8])])
def test_default_sweep_ends_at_all_cores(core_count, expected, monkeypatch):
    monkeypatch.setattr(system, "count_usable_cores", lambda: core_count)
    assert scaling.list_core_counts() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cores", "1"], "requires --scaling"),
        (["--scaling", "--cores", "100000"], "--cores"),
        (["--scaling", "--policy-ms", "1"], "--policy-ms"),
        (["--scaling", "gpu"], "gpu"),
        (["--scaling", "--only", "swep"], "Did you mean sweep"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, capsys):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err
