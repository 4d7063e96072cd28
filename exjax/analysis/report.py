"""The `report` command: tables and figures that compare runs."""

from pathlib import Path
from typing import Any, NamedTuple

from exjax.analysis import plots, report_figures
from exjax.analysis.comparison import MetricComparison
from exjax.analysis.report_files import SIGNATURE, write_report_files
from exjax.analysis.results import collect_results
from exjax.analysis.tables import escape_latex, escape_markdown, format_csv, replace_unprintable


class Report(NamedTuple):
    text: str
    notes: list[str]  # Omissions, and mismatches between runs.
    comparisons: dict[str, MetricComparison]  # By metric.
    output_directory: Path


def report(*directories: str | Path, out: str | Path | None = None) -> Report:
    """Compares the runs in or under `directories`, and writes Markdown, LaTeX, CSV and figures."""
    results, notes = collect_results(directories)
    output_directory = Path(out or Path(directories[0]) / "report").expanduser()
    metrics = sorted({name for r in results for scores in r.scores.values() for name in scores})
    comparisons = {metric: MetricComparison(metric, results) for metric in metrics}
    tables = [table for comparison in comparisons.values() for table in comparison.build_tables()]
    notes += dict.fromkeys(note for c in comparisons.values() for note in c.notes)

    figures = dict(item for c in comparisons.values() for item in report_figures.plot_figures(c))
    figures |= report_figures.draw_visit_maps(results, notes)
    figures |= report_figures.draw_training_curves(results)
    markdown_blocks = [SIGNATURE, "", *(table.to_markdown() for table in tables)]
    markdown_blocks += [f"Note: {escape_markdown(note)}\n" for note in notes]
    markdown_blocks += [f"![{name}]({name}.png)\n" for name in figures]
    latex_blocks = [
        *(table.to_latex() for table in tables),
        *(f"Note: {escape_latex(n)}\n" for n in notes),
    ]

    scores: list[Any] = [("metric", "method", "task", "seed", "value")]
    scores += [
        (metric, result.method, result.task, seed, value)
        for result in results
        for seed, values in result.scores.items()
        for metric, value in values.items()
    ]
    aggregates: list[Any] = [("metric", "method", "statistic", "value", "low", "high")]
    aggregates += [
        (metric, method, name, *estimate)
        for metric, comparison in comparisons.items()
        for method, estimates in comparison.aggregates.items()
        for name, estimate in estimates.items()
    ]
    files = {
        "report.md": "\n".join(markdown_blocks).encode(),
        "report.tex": "\n".join(latex_blocks).encode(),
        "scores.csv": format_csv(scores).encode(),
        "aggregates.csv": format_csv(aggregates).encode(),
    }
    files |= {f"{name}.png": plots.render_png(figure) for name, figure in figures.items()}
    write_report_files(output_directory, files)

    text_blocks = [
        *(table.to_text() for table in tables),
        *(f"note: {replace_unprintable(n)}" for n in notes),
    ]
    return Report("\n".join(text_blocks), notes, comparisons, output_directory)
