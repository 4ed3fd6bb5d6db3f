"""Tests of `envfactory plot` and of reading saved runs."""

import functools
import itertools
import json
import shutil
import time
import tracemalloc
from pathlib import Path

import pytest
from dashboard_support import write_log
from hypothesis import given, settings
from hypothesis import strategies as st
from support import collect_rollout, skip_if_missing
from toys import Counter, Faulty
from video_support import ColorFrameEnv, take_steps

from envfactory import call_to_run, train_test, vectorized
from envfactory.cli import main
from envfactory.cli.plot import draw_curves
from envfactory.recording.logs import log_reader
from envfactory.recording.logs.log_reader import SavedLog
from envfactory.recording.logs.saved_runs import find_runs, get_short_names

pytestmark = skip_if_missing("matplotlib")


def write_run(log_dir, env=ColorFrameEnv, seed=0, steps=15, **options):
    with vectorized(env, seed, log_dir=log_dir, vis_interval=None, backend="inline", **options) as envs:
        collect_rollout(envs, steps)


def get_plotted_curves(*directories, x_axis="steps"):
    """Return the curves of each plot by title, as (label without the date, x, y)."""
    return {
        axes.get_title(): [
            (line.get_label().rpartition(",")[0], list(line.get_xdata()), list(line.get_ydata())) for line in axes.lines
        ]
        for axes in draw_curves(find_runs(directories), x_axis, "separate").axes
    }


def test_plot_has_axes_per_task_and_curves_per_run(tmp_path):
    train, test = train_test(ColorFrameEnv, 0, log_dir=tmp_path / "a", vis_interval=None)
    with train, test:
        collect_rollout(train, 15)
        time.sleep(0.5)  # A validation round is one point, at the training step count of that time.
        collect_rollout(test, 10)
    write_run(tmp_path / "a", seed=1, steps=10)
    write_run(tmp_path / "b", Counter, steps=6)
    expected = {
        "ColorFrameEnv": [
            ("train: a/main, seed 0", [5, 10, 15], [5, 10, 15]),
            ("val: a/main, seed 0", [15], [7.5]),
            ("train: a/main, seed 1", [5, 10], [5, 10]),
        ],
        "Counter": [("train: b/main, seed 0", [3, 6], [3, 3])],
    }
    assert (
        get_plotted_curves(tmp_path)
        == get_plotted_curves(tmp_path / "a", tmp_path / "b" / "main", tmp_path / "a" / "main")
        == expected
    )
    assert 0 < get_plotted_curves(tmp_path, x_axis="minutes")["Counter"][0][1][-1] < 1


def test_thunks_of_a_run_form_one_curve_with_or_without_a_record(tmp_path):
    for rank in range(2):
        with call_to_run(Counter, 0, rank, log_dir=tmp_path, vis_interval=0)() as env:
            env.reset()
            take_steps(env, 3)
    assert get_plotted_curves(tmp_path) == {"Counter": [("train: main, seed 0", [3, 6], [3, 3])]}
    next(tmp_path.glob("*/*.json")).unlink()
    assert get_plotted_curves(tmp_path) == {"Counter": [("train: main, seed 0", [3, 6], [3, 3])]}


def test_crashed_episode_counts_its_steps_but_adds_no_point(tmp_path):
    with vectorized(Faulty, 0, log_dir=tmp_path, vis_interval=None, on_crash="restart", max_episode_steps=3) as envs:
        envs.reset()
        for action in (0, 2, 0, 0, 0):
            envs.step([action])
    assert get_plotted_curves(tmp_path) == {"Faulty (max_episode_steps=3)": [("train: main, seed 0", [4], [3])]}


def test_empty_log_does_not_hide_other_runs(tmp_path):
    write_run(tmp_path)
    (tmp_path / "main" / "train" / "other.monitor.csv").touch()
    assert len(get_plotted_curves(tmp_path)["ColorFrameEnv"]) == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda log: b"\xef\xbb\xbf" + log.replace(b"\n", b"\r\n"),
        lambda log: log.rstrip(),
        lambda log: log + b"\n\n",
        lambda log: log + b"20.0,5,0.",
        lambda log: log.replace(b"\nr,l,t,", b"\nR, L, T, "),
        lambda log: log[: log.index(b"\n")] + log[log.index(b"\n") :].replace(b",", b";"),
    ],
    ids=["saved on Windows", "no last newline", "blank lines", "being written", "retyped names", "semicolons"],
)
def test_log_formatting_variants_give_the_same_curves(tmp_path, edit):
    write_run(tmp_path)
    expected = get_plotted_curves(tmp_path)
    (log,) = tmp_path.rglob("*.csv")
    log.write_bytes(edit(log.read_bytes()))
    assert get_plotted_curves(tmp_path) == expected


@pytest.mark.parametrize(("options", "expected_path"), [([], "curves.png"), (["-o", "new/lr0.1.png"], "new/lr0.1.png")])
def test_plot_writes_png_for_names_with_special_characters(tmp_path, monkeypatch, capsys, options, expected_path):
    monkeypatch.chdir(tmp_path)
    write_run("runs", visdom_name=r"_$^{$ <b>")
    assert main(["plot", "runs", *options]) == 0
    assert capsys.readouterr() == (f"{expected_path}\n", "")
    assert (tmp_path / expected_path).read_bytes().startswith(b"\x89PNG")


def test_plot_errors_name_the_cause(tmp_path, monkeypatch, capsys):
    def get_error_output():
        assert main(["plot", "runs"]) == 1
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    assert "runs is not a directory" in get_error_output()
    write_run("runs", steps=1)
    assert "No episode has ended" in get_error_output()
    for pattern in ("*.json", "*.csv"):
        (file_path,) = tmp_path.rglob(pattern)
        file_path.write_text("[]\n")
        assert file_path.name in get_error_output()
    assert not (tmp_path / "curves.png").exists()


def test_validation_that_ends_on_the_same_step_counts_that_step(tmp_path):
    with vectorized(Counter, 0, 2, tmp_path, num_val_processes=1, vis_interval=None, backend="inline") as envs:
        envs.reset()
        for _ in range(100):
            take_steps(envs, 3)
            time.sleep(0.0002)  # Logged times have four decimal places.
    (_, train_steps, _), (_, val_steps, _) = get_plotted_curves(tmp_path)["Counter"]
    assert val_steps == train_steps


def get_plotted_returns(*directories):
    return {title: [y for _, _, y in curves] for title, curves in get_plotted_curves(*directories).items()}


def run_thunks(log_dir, *env_fns, seed=0):
    for rank, env_fn in enumerate(env_fns):
        with call_to_run(env_fn, seed, rank, log_dir=log_dir, vis_interval=0)() as env:
            env.reset()
            while not env.step(0)[2]:
                pass


def test_plots_are_separated_by_task_and_shared_across_seeds(tmp_path):
    for seed, length in [(0, 2), (0, 3), (1, 2)]:
        write_run(tmp_path / "lambda", lambda n=length: Counter(n), seed, 3)
        write_run(tmp_path / "partial", functools.partial(Counter, length), seed, 3)
        write_run(tmp_path / "settings", Counter, seed, 3, env_specific_kwargs={"length": length})
    assert list(get_plotted_returns(tmp_path / "lambda").values()) == [[[2], [2]], [[3]]]
    assert get_plotted_returns(tmp_path / "partial") == {"Counter (2)": [[2], [2]], "Counter (3)": [[3]]}
    assert get_plotted_returns(tmp_path / "settings") == {"Counter (length=2)": [[2], [2]], "Counter (length=3)": [[3]]}


def test_thunks_share_a_curve_only_with_other_ranks_of_their_task_and_run(tmp_path):
    for seed in (0, 1):
        run_thunks(tmp_path, lambda: Counter(2), lambda: Counter(4), lambda: Counter(2), lambda: Counter(4), seed=seed)
    assert list(get_plotted_returns(tmp_path).values()) == [[[2, 2], [2, 2]], [[4, 4], [4, 4]]]


def test_runs_of_0_1_0_share_a_plot_only_if_their_records_name_the_same_task(tmp_path):
    edits = {
        "a": {},
        "b": {"seed": 1},
        "c": {"simulator": {"name": "Gym", "scenario": "CartPole-v1", "settings": {"x": 1}}},
    }
    edits |= {"d": {"env_id": "<lambda>"}, "e": {"env_id": "<lambda>"}}
    for name, edit in edits.items():
        shutil.copytree(Path(__file__).parents[1] / "stored" / "0.1.0" / "runs", tmp_path / name)
        (record,) = (tmp_path / name).rglob("*.json")
        record.write_text(json.dumps(json.loads(record.read_text()) | edit))
    assert [len(curves) for curves in get_plotted_returns(tmp_path).values()] == [4, 2, 2, 2]


def write_sb3_log(path, *rows, env_id="Taxi-v3"):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = json.dumps({"t_start": 1.7e9, "env_id": env_id})
    path.write_text(f"#{header}\nr,l,t,note\r\n" + "".join(f'{r},5,{t},"a, b"\r\n' for r, t in rows))


def test_sb3_monitor_files_are_read_from_any_subdirectory(tmp_path, capsys):
    write_sb3_log(tmp_path / "monitor.csv", (1, 5.0), (2, 9.0), (3, 1.0))  # A resumed run appended the last row.
    write_sb3_log(tmp_path / "deep" / "er" / "0.monitor.csv", (4, 1.0), (6, 3.0))
    write_sb3_log(tmp_path / "deep" / "er" / "1.monitor.csv", (5, 2.0))
    write_sb3_log(tmp_path / "deep" / "er" / "eval.monitor.csv", (7, 2.0))
    for name in "ab":
        write_sb3_log(tmp_path / name / "monitor.csv", (8, 1.0), env_id="None")
    plots = get_plotted_returns(tmp_path)
    assert sorted(plots.pop("Taxi-v3")) == [[1, 2, 3], [4, 5, 6], [7]]
    assert list(plots.values()) == [[[8]], [[8]]]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("damaged_line", ["", "damaged\n"], ids=["intact", "damaged"])
def test_numeric_and_boolean_sb3_info_columns_are_plotted(tmp_path, capsys, damaged_line):
    header = '#{"t_start": 1.0, "env_id": "Taxi-v3"}\nr,l,t,is_success,note,distance\n'
    rows = f'1,5,1,True,"a, b",0.5\n2,5,2,False,[1 2],\n{damaged_line}3,5,3,,,None\n4,5,4,1.0,text,2\n'
    (tmp_path / "monitor.csv").write_text(header + rows)
    plots = {title: [curve[1:] for curve in curves] for title, curves in get_plotted_curves(tmp_path).items()}
    assert plots == {
        "Taxi-v3": [([5, 10, 15, 20], [1, 2, 3, 4])],
        "Taxi-v3: is_success": [([5, 10, 20], [1, 0, 1])],
        "Taxi-v3: distance": [([5, 20], [0.5, 2])],
    }
    assert ("damaged lines" in capsys.readouterr().err) == bool(damaged_line)


@pytest.mark.parametrize(
    ("pattern", "edit"),
    [
        ("*.csv", lambda log: log.replace(b"\n10.0", b'\n\0\0\xff\n"7.0,5\n1,-1,1,0,0,0\n10.0')),
        ("*.csv", lambda log: b"\0" * 20 + log[20:]),
        ("*.json", lambda record: record[:100]),
        ("*.json", lambda record: record.replace(b'"num_envs": 1', b'"num_envs": "one"')),
    ],
    ids=["rows", "header", "truncated record", "invalid record"],
)
def test_corruption_is_reported_and_intact_rows_are_used(tmp_path, capsys, pattern, edit):
    write_run(tmp_path)
    expected = get_plotted_curves(tmp_path)
    (file_path,) = tmp_path.rglob(pattern)
    file_path.write_bytes(edit(file_path.read_bytes()))
    assert get_plotted_curves(tmp_path) == expected
    assert file_path.name in capsys.readouterr().err


def test_non_log_files_are_reported_and_skipped(tmp_path, capsys):
    write_run(tmp_path)
    (tmp_path / "gpu_monitor.csv").write_text("time,watts\n1,250\n")
    (tmp_path / "progress.csv").write_text("time,loss\n1,250\n")
    (tmp_path / "directory.monitor.csv").mkdir()
    (tmp_path / "link.monitor.csv").symlink_to("absent")
    assert get_plotted_returns(tmp_path) == {"ColorFrameEnv": [[5, 10, 15]]}
    errors = capsys.readouterr().err
    assert all(
        name in errors for name in ("gpu_monitor.csv", "progress.csv", "directory.monitor.csv", "link.monitor.csv")
    )


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 300), st.integers(0, 60), st.booleans())
def test_zeroed_or_truncated_log_yields_exactly_its_complete_rows(tmp_path_factory, start, size, is_truncated):
    header = b'#{"t_start": 1}\nr,l,t,rank,truncated,restarted\n'
    rows = {
        (100.5 + n, 20 + n, 1.25 + n, 10, 0): b"\n%.1f,%d,%.2f,10,0,0\n" % (100.5 + n, 20 + n, 1.25 + n)
        for n in range(12)
    }
    body = b"".join(line[1:] for line in rows.values())
    body = body[:start] + (b"" if is_truncated else bytes(size) + body[start + size :])
    path = tmp_path_factory.getbasetemp() / "holes.monitor.csv"
    path.write_bytes(header + body)
    complete_rows = [row for row, line in rows.items() if line in b"\n" + body + b"\n"]
    chunks = SavedLog(path, lambda problem: None).iter_chunks()
    columns = [[chunk[name].tolist() for name in ("r", "l", "t", "rank", "restarted")] for chunk in chunks]
    assert [row for chunk in columns for row in zip(*chunk, strict=True)] == complete_rows


def test_replicas_are_merged_per_task_and_logged_info(tmp_path):
    tasks = [functools.partial(Counter, 2), functools.partial(Counter, 3)]
    for replica in (1, 0):
        write_run(tmp_path, tasks, steps=6, num_envs=2, replica=replica, log_info=["n"])
    expected = {}
    for length in (2, 3):
        curve = ("train: main, seed 0", list(range(length, 13, length)), [length] * (12 // length))
        expected |= {f"Counter ({length})": [curve], f"Counter ({length}): n": [curve]}
    assert get_plotted_curves(tmp_path) == expected


def test_missing_steps_offset_the_curve(tmp_path):
    write_log(tmp_path / "train" / "a.monitor.csv", ["1,10,5,0,0,0\n"], missing_steps=500)
    assert get_plotted_curves(tmp_path)["Long"][0][1] == [510]


def test_many_long_named_runs_have_distinct_colors_and_do_not_shrink_plots(tmp_path):
    for run_index, task in itertools.product(range(14), "ab"):
        if task == "a" or run_index % 2:
            tasks = [{"env_id": name, "task_id": name, "task_name": name * 200} for name in "ab"]
            header = {"t_start": 1e9 + run_index, "task_id": "ab", "task_name": "ab", "tasks": tasks}
            rows = [f"1,10,5,0,0,0,{name}\n" for name in "ab"[: 1 + run_index % 2]]
            path = tmp_path / f"{run_index}-{'long name ' * 12}" / "a.monitor.csv"
            write_log(path, rows, "r,l,t,rank,truncated,restarted,task", **header)
    figure = draw_curves(find_runs([tmp_path]), "steps")
    figure.draw_without_rendering()
    first, second = ({line.get_label(): line.get_color() for line in axes.lines} for axes in figure.axes)
    assert len(set(first.values())) == 14
    assert len(second) == 7
    assert second.items() <= first.items()
    legend = figure.legends[0].get_window_extent()
    assert figure.bbox.x0 <= legend.x0
    assert legend.x1 <= figure.bbox.x1
    for box in (axes.get_window_extent() for axes in figure.axes):
        assert not box.overlaps(legend)
        assert min(box.width, box.height) > 2.5 * figure.dpi


@pytest.mark.parametrize("invalid_value", [None, -1, 1e300, "text", [5], {"a": 5}, [{"task_id": 5}], [0, 10**30]])
def test_invalid_metadata_values_do_not_hide_a_run(tmp_path, invalid_value):
    write_run(tmp_path, num_envs=2, num_val_processes=1)
    (log,) = tmp_path.glob("*/train/*.csv")
    (record,) = tmp_path.glob("*/*.json")
    (first_line, table) = log.read_text().split("\n", 1)
    valid_record = json.loads(record.read_text())
    header = json.loads(first_line[1:])
    entry = dict.fromkeys(["t", "steps", "file", "step", "r"], invalid_value)
    Path(str(log).replace("monitor.csv", "timeline.jsonl")).write_text(f"{json.dumps(entry)}\n" * 3)
    for key in [*header, *valid_record, "missing_steps"]:
        for in_header, in_record in ((1, 0), (0, 1), (1, 1)):
            log.write_text(f"#{json.dumps(header | ({key: invalid_value} if in_header else {}))}\n{table}")
            record.write_text(json.dumps(valid_record | ({key: invalid_value} if in_record else {})))
            (saved_run,) = find_runs([tmp_path], lambda problem: None)
            assert saved_run.get_curve(saved_run.record["tasks"][0]["task_id"], "train", "r").compute_xy("steps")[
                1
            ] == [
                5,
                10,
                15,
            ]


def test_long_log_is_read_in_bounded_memory_independent_of_chunk_size(tmp_path, monkeypatch):
    rows = (f"{n % 97},10,{n / 100},{n % 4},0,0,Long,{'' if n % 3 else n % 2}\n" for n in range(100_000))
    write_log(tmp_path / "a.monitor.csv", rows, "r,l,t,rank,truncated,restarted,task,won")
    expected = get_plotted_curves(tmp_path)
    monkeypatch.setattr(log_reader, "CHUNK_SIZE", 2**14)
    tracemalloc.start()
    try:
        runs = find_runs([tmp_path])
        assert tracemalloc.get_traced_memory()[1] < 1_000_000  # The log's values alone take 5 MB.
    finally:
        tracemalloc.stop()
    assert get_plotted_curves(tmp_path) == expected
    assert expected["Long"][0][1][-1] == 1_000_000
    assert len(runs) == 1
    assert expected["Long: won"][0][2] == pytest.approx([0.5] * len(expected["Long: won"][0][2]), abs=0.01)


def test_symlinked_runs_are_found_once(tmp_path):
    write_run(tmp_path / "runs" / "ppo")
    write_run(tmp_path / "scratch")
    for name, target in [("dqn", "../scratch"), ("latest", "ppo"), ("loop", ".")]:
        (tmp_path / "runs" / name).symlink_to(target)
    assert list(get_short_names(find_runs([tmp_path / "runs"])).values()) == ["ppo/main", "dqn/main"]
    assert len(find_runs([tmp_path / "runs", tmp_path / "scratch"])) == 2
