"""Reports pool only comparable runs, tolerate corrupt runs, and replace only their own files."""

import json
import shutil

import pytest

import exjax
from exjax.analysis import plots
from exjax.analysis.report_files import MANIFEST
from exjax.runs.config.loading import with_overrides
from exjax.runs.storage.run_directory import RunDirectory


@pytest.fixture(autouse=True)
def skip_rendering(monkeypatch):
    monkeypatch.setattr(plots, "render_png", lambda figure: f"{len(figure.axes)} axes".encode())


@pytest.fixture
def add_run(finished_run, tmp_path):
    """Copies the finished run, with other settings, metrics and dataset checksums."""

    def add_run(name, metrics=None, checksums=None, **overrides):
        run = RunDirectory(shutil.copytree(finished_run, tmp_path / name))
        run.write_config(with_overrides(run.read_config(), {"label": name} | overrides))
        seeds = list(checksums or (0, 1))
        metrics = metrics or {"return" if checksums else "coverage": [0.5] * len(seeds)}
        run.write_summary({"seeds": seeds, "metrics": metrics})
        if checksums:
            run.write_data_checksums(checksums)
        return run.path

    return add_run


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", ["coverage_curves.png", "visits_1.png", "scores.csv", "report.md"])
@pytest.mark.parametrize("has_earlier_report", [False, True])
def test_report_does_not_overwrite_user_file(add_run, tmp_path, name, has_earlier_report):
    run, output_directory = add_run("a"), tmp_path / "paper"
    output_directory.mkdir()
    if has_earlier_report:
        exjax.report(run, out=output_directory)
    (output_directory / name).write_text("mine")
    before = read_files(output_directory)
    with pytest.raises(exjax.InputError, match=f"{name} is not from an earlier report"):
        exjax.report(run, out=output_directory)
    assert read_files(output_directory) == before


@pytest.mark.parametrize("change", ["none", "empty report.md", "no manifest"])
def test_report_overwrites_previous_report(add_run, tmp_path, change):
    output_directory = exjax.report(add_run("a"), out=tmp_path / "paper").output_directory
    (output_directory / "mine.png").write_text("mine")
    if change == "empty report.md":
        (output_directory / "report.md").write_text("")
    if change == "no manifest":
        (output_directory / MANIFEST).unlink()
    exjax.report(add_run("b", {"return": [1, 2]}), out=output_directory)
    assert "| b | 1.5" in (output_directory / "report.md").read_text()
    assert [path.name for path in output_directory.glob("*.png")] == ["mine.png"]


def truncate_checkpoints(run):
    for path in (run / "checkpoints").rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:10])


@pytest.mark.parametrize(
    ("name", "content", "keeps_scores"),
    [
        ("checkpoints", None, True),
        ("metrics.csv", "\ufeffseed;step;coverage\r\n0;400;0,5\r\n".encode(), True),
        ("metrics.csv", "seed,step\n0,400\n".encode("utf-16"), True),
        ("metrics.csv", b"seed,step,coverage\n0,400,0.5\n", True),
        ("metrics.csv", b"seed,step,coverage\n0,100,0.5\n1,100,0.5\n", True),
        ("metrics.csv", b"", True),
        ("sweep.json", b'{"method": "bayes"}', True),
        ("sweep.json", b'{"runs": [1]}', True),
        ("sweep.json", b"[", True),
        ("config.json", b"{", False),
        ("config.json", b'{"format_version": 1}', False),
        ("config.json", None, False),
        ("summary.json", b"", False),
        ("summary.json", b"{}", False),
        ("summary.json", b'{"seeds": [0, 1], "metrics": {"coverage": [1]}}', False),
        ("summary.json", b'{"seeds": [0], "metrics": {"coverage": ["high"]}}', False),
        ("summary.json", b'{"seeds": [0], "metrics": {"../coverage": [1]}}', False),
    ],
)
def test_report_notes_corrupt_run_and_continues(add_run, tmp_path, name, content, keeps_scores):
    add_run("healthy")
    damaged_run = add_run("damaged")
    if name == "checkpoints":
        truncate_checkpoints(damaged_run)
    elif content is None:
        (damaged_run / name).unlink()
    else:
        (damaged_run / name).write_bytes(content)
    report = exjax.report(tmp_path)
    (note,) = report.notes
    assert str(damaged_run) in note
    assert report.comparisons["coverage"].methods == ["damaged"] * keeps_scores + ["healthy"]
    assert {"coverage_curves.png", "visits_1.png"} <= read_files(report.output_directory).keys()


@pytest.mark.parametrize(
    ("key", "template"),
    [
        ("env", "{file}:Own"),
        ("env", "pixels:{file}:Own"),
        ("env", "user_module:Own"),
        ("env", "gymnasium:user_module:Own-v0"),
        ("reward.name", "{file}:Own"),
        ("agent.name", "{file}:Own"),
        ("method", "{file}:Own"),
    ],
)
def test_report_executes_no_user_code(add_run, tmp_path, monkeypatch, key, template):
    marker, file = tmp_path / "executed", tmp_path / "user_module.py"
    file.write_text(f"open({str(marker)!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    config_path = add_run("a") / "config.json"
    config = with_overrides(json.loads(config_path.read_text()), {key: template.format(file=file)})
    config_path.write_text(json.dumps(config))
    report = exjax.report(tmp_path)
    assert not marker.exists()
    assert ("would execute user code" in report.text) == (key == "env")
    assert (report.output_directory / "visits_1.png").exists() == (key != "env")


@pytest.mark.parametrize(
    ("first", "second", "column_count"),
    [
        (("a.h5", {0: 1}), ("b.h5", {0: 2}), 2),
        (("a.h5", {0: 1}), ("a.h5", {0: 2}), 2),
        (("a.h5", {0: 1}), ("a.h5", {1: 2}), 2),
        (("a.h5", {0: 1}), ("moved.h5", {0: 1}), 1),
        (("a.h5", {0: 1}), ("moved.h5", {1: 1}), 1),
        (("a.h5", {0: 1}), (None, {0: 2}), 2),
        ((None, {0: 1}), (None, {0: 2}), 1),
        (("first", {0: 1}), ("first", {1: 2}), 1),  # Each seed of a run has its own buffer.
    ],
)
def test_each_dataset_has_its_own_column(add_run, tmp_path, first, second, column_count):
    for name, (dataset, checksums) in {"first": first, "second": second}.items():
        add_run(name, checksums=checksums, dataset=dataset and str(tmp_path / dataset))
    report = exjax.report(tmp_path)
    assert len(report.comparisons["return"].tasks) == column_count
    assert ("differ in their data" in report.text) == (column_count == 2)


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize("label", ["maximum", "other_method"])
def test_contact_margin_rules_have_separate_columns(add_run, tmp_path, format_version, label):
    """A format 1 config has no `sum_contact_margins`, and is read with it true."""
    add_run("maximum", {"return": [1, 2]}, env="gym:ant")
    config_path = add_run("sum", {"return": [7, 8]}, env="gym:ant", label=label) / "config.json"
    config = json.loads(config_path.read_text()) | {"sum_contact_margins": True}
    if format_version == 1:
        del config["sum_contact_margins"]
    config_path.write_text(json.dumps(config | {"format_version": format_version}))
    report = exjax.report(tmp_path)
    assert "runs on gym:ant differ in sum_contact_margins" in report.notes
    comparison = report.comparisons["return"]
    assert {cell: comparison.get_scores(*cell).tolist() for cell in comparison.cells} == {
        ("maximum", "gym:ant (sum_contact_margins=None)"): [1, 2],
        (label, "gym:ant (sum_contact_margins=True)"): [7, 8],
    }


def test_published_score_requires_same_task_and_states_budget(add_run):
    text = exjax.report(add_run("a", episode_length=None)).text
    assert "paper 0.99 (100,000 steps)" in text
    assert "episodes of 50 steps" in text
    for name, overrides in {"b": {}, "c": {"episode_length": None, "bin_size": 0.5}}.items():
        assert "(2), paper" not in exjax.report(add_run(name, **overrides)).text


def test_published_sage_score_is_shown_only_for_first_hit_metric(add_run):
    metrics = {"normalized_score": [38, 38], "normalized_score_first_hit": [145, 145]}
    run = add_run("a", metrics, method="plan", env="d4rl:maze2d-umaze", episode_length=None)
    text = exjax.report(run).text
    assert "145.0 ± 0.0 (2), paper 137.9 (1M updates, D4RL's data)" in text
    assert "38.0 ± 0.0 (2)\n" in text


def test_best_returns_note_different_evaluation_intervals(add_run, tmp_path):
    add_run("a", {"return_best": [1, 2]}, eval_every=100)
    add_run("b", {"return_best": [1, 2]}, eval_every=200)
    assert "differ in eval_every, which affects return_best" in exjax.report(tmp_path).text


def test_report_omits_coverage_of_unbounded_environment(add_run, tmp_path):
    metrics = {"coverage": [0.5, 0.5], "bins": [9, 9]}
    add_run("maze", metrics)
    shutil.rmtree(add_run("ant", metrics, env="gym:ant") / "checkpoints")
    comparisons = exjax.report(tmp_path).comparisons
    assert comparisons["coverage"].tasks == ["maze:square_a"]
    assert comparisons["bins"].tasks == ["gym:ant", "maze:square_a"]


@pytest.mark.parametrize("source", ["summary.json", "metrics.csv"])
def test_seed_with_unstable_episodes_has_no_score(add_run, source):
    if source == "summary.json":
        run = add_run("a", {"return": [None, -20], "unstable_episodes": [10, 0]})
    else:
        run = add_run("a", {"return": [-4, -20]})
        rows = "seed,step,return,unstable_episodes\n0,400,-4,10\n1,400,-20,0\n"
        (run / "metrics.csv").write_text(rows)
    report = exjax.report(run)
    assert list(report.comparisons) == ["return"]
    assert report.comparisons["return"].get_scores("a", "maze:square_a").tolist() == [-20]
    assert "seed 0 has no evaluation score, since 10 episodes" in report.text


def test_return_best_excludes_unstable_evaluations(add_run):
    run = add_run("a", {"return": [-20, -9], "return_best": [-4, -9], "return_curve_mean": [0, 0]})
    rows = ["0,200,-4,1", "0,400,-20,0", "1,200,-30,1", "1,400,-9,0"]
    (run / "metrics.csv").write_text("\n".join(["seed,step,return,unstable_episodes", *rows, ""]))
    comparisons = exjax.report(run).comparisons
    scores = {name: c.get_scores("a", "maze:square_a").tolist() for name, c in comparisons.items()}
    assert scores == {"return": [-20, -9], "return_best": [-9]}
