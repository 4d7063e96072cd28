"""The statistics, tables and files of a report."""

import csv
import json
import shutil

import numpy as np
import pytest

import exjax
from exjax.analysis import statistics
from exjax.runs.config.loading import with_overrides
from exjax.runs.storage.run_directory import RunDirectory

TASKS = np.array([[0.0, 0.2, 0.4, 0.6], [0.5, 0.5, 0.7, 1.5], [0.1, 0.9, 1.1, 1.9]])


def test_statistics_match_known_values():
    assert statistics.compute_mean(*TASKS) == pytest.approx((0.3 + 0.8 + 1.0) / 3)
    assert statistics.compute_median(*TASKS) == pytest.approx(0.8)
    assert statistics.compute_interquartile_mean(*TASKS) == pytest.approx(
        (0.4 + 0.5 + 0.5 + 0.6 + 0.7 + 0.9) / 6
    )
    assert statistics.compute_optimality_gap(*TASKS) == pytest.approx((2.8 + 1.3 + 1.0) / 12)


def test_seeds_are_resampled_within_their_task():
    # Two draws from {0, 1} average 0 or 1 a quarter of the time each, and the other task is fixed.
    tasks = [np.array([0.0, 1.0]), np.array([4.0, 4.0, 4.0])]
    assert statistics.estimate_interval(statistics.compute_mean, tasks) == (2.25, 2.0, 2.5)
    assert statistics.estimate_interval(statistics.compute_mean, [np.ones(1), np.zeros(3)]) == (
        0.5,
        None,
        None,
    )


@pytest.fixture
def add_run(finished_run, tmp_path):
    """Copies the finished run, with other settings and scores."""

    def add_run(name, scores=(0.5, 0.7), metric="coverage", **overrides):
        run_directory = RunDirectory(shutil.copytree(finished_run, tmp_path / name))
        run_directory.write_config(with_overrides(run_directory.read_config(), overrides))
        run_directory.write_summary({"seeds": [0, 1], "metrics": {metric: list(scores)}})
        return run_directory

    return add_run


def test_report_writes_every_format(add_run, tmp_path):
    add_run("a")
    add_run("b", (0.1, 0.3), **{"reward.name": "rnd"})
    report = exjax.report(tmp_path)
    assert report.notes == []
    assert "exdm    0.600 ± 0.141 (2)\n" in report.text
    assert "| rnd | 0.200 ± 0.141 (2) |" in (report.output_directory / "report.md").read_text()
    assert r"rnd & 0.200 $\pm$ 0.141" in (report.output_directory / "report.tex").read_text()
    assert (
        "coverage,rnd,maze:square_a,1,0.3" in (report.output_directory / "scores.csv").read_text()
    )
    figure_names = {path.stem for path in report.output_directory.glob("*.png")}
    assert figure_names == {"coverage_curves", "coverage_intervals", "visits_1"}


def test_report_includes_run_without_checkpoints(add_run, tmp_path):
    shutil.rmtree(add_run("a").path / "checkpoints")
    assert "0.600 ± 0.141" in (exjax.report(tmp_path).output_directory / "report.md").read_text()


def test_returns_are_normalized_by_expert_returns(add_run, tmp_path):
    for name, scores in {
        "walker_run": (398, 398),
        "walker_walk": (971, 971),
        "hopper_hop": (9, 9),
    }.items():
        add_run(name, scores, "return", env=f"dmc:{name}", episode_length=None)
    add_run("rnd", (1, 2), "return", env="dmc:walker_run", episode_length=None, label="partial")
    report = exjax.report(tmp_path)
    assert {
        name: row["mean"].value for name, row in report.comparisons["return"].aggregates.items()
    } == {"exdm": 0.75}
    assert "omits dmc:hopper_hop" in report.text
    assert "omits partial, which lacks dmc:walker_walk" in report.text


def test_mismatched_runs_are_noted_and_not_pooled(add_run, tmp_path):
    add_run("a")
    add_run("copy", (0.0, 0.0))
    add_run("longer", (0.9, 0.9), steps=800)
    add_run("shorter_episodes", (0.2, 0.2), episode_length=5)
    add_run("unfinished", (0.0, 0.0)).remove_summary()
    failed = add_run("failed", label="other")
    failed.write_summary({"seeds": [1], "metrics": {"coverage": [0.4]}, "failed": {"0": "NaN"}})
    report = exjax.report(tmp_path)
    coverage, task = report.comparisons["coverage"], "maze:square_a (episode_length=20)"
    assert coverage.get_scores("exdm (steps=400)", task).tolist() == [0.5, 0.7]
    assert coverage.get_scores("exdm (steps=800)", task).tolist() == [0.9, 0.9]
    assert coverage.get_scores("other", task).tolist() == [0.4]
    for phrase in (
        "unfinished",
        "seed 0 is left out",
        "counted once",
        "differ in steps",
        "differ in episode_length",
    ):
        assert phrase in report.text
        assert phrase.replace("_", r"\_") in (report.output_directory / "report.md").read_text()


def test_labels_are_escaped_in_every_format(add_run, tmp_path):
    add_run("a", label="=A1|<b>_$\\x{%\n\x1b[0m$")
    report = exjax.report(tmp_path)
    assert "\x1b" not in report.text
    assert r"| =A1\|\<b\>\_\$\\x{%  \[0m\$ |" in (report.output_directory / "report.md").read_text()
    latex = r"=A1\textbar{}\textless{}b\textgreater{}\_\$\textbackslash{}x\{\%  {[}0m\$ &"
    assert latex in (report.output_directory / "report.tex").read_text()
    with (report.output_directory / "scores.csv").open() as file:
        assert list(csv.reader(file))[1][1].startswith("'=A1")


def test_report_requires_finished_run_and_keeps_foreign_files(add_run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"someone": "else"}))
    with pytest.raises(exjax.InputError, match=r"no finished run.*not written by exjax"):
        exjax.report(tmp_path)
    add_run("a")
    (tmp_path / "report.md").write_text("my notes")
    with pytest.raises(exjax.InputError, match="not from an earlier report"):
        exjax.report(tmp_path, out=tmp_path)
