"""Compares one metric across methods and tasks."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from exjax.analysis.published_scores import EXPERT_RETURNS, PROTOCOLS, find_published_score
from exjax.analysis.results import RunResult
from exjax.analysis.run_scores import CURVE_SCORES
from exjax.analysis.statistics import STATISTICS, BootstrapEstimate, estimate_interval
from exjax.analysis.tables import Table

#: The value that counts as 1 in aggregates. Returns are divided by the task's expert return.
FULL_SCORES = {
    "coverage": 1.0,
    "auroc": 1.0,
    "normalized_score": 100.0,
    "normalized_score_first_hit": 100.0,
}
#: The prefixes of the metrics that are shown with three decimals.
FRACTIONAL_METRICS = ("coverage", "auroc", "distance_correlation", "plans_through_walls")
EFFECT_UNITS = (
    "The gain is in goals_reached, else normalized_score_first_hit, else normalized_score, "
    "else return"
)


class MetricComparison:
    def __init__(self, metric: str, results: Sequence[RunResult]) -> None:
        self.metric = metric
        self.unit = "return" if metric.startswith("return") else metric  # Also of `return_best`.
        self.notes: list[str] = []
        self.cells: dict[tuple[str, str], list[RunResult]] = {}
        for result in results:
            if scores := {seed: row for seed, row in result.scores.items() if metric in row}:
                cell = self.cells.setdefault((result.method, result.task), [])
                cell.append(dataclasses.replace(result, scores=scores))
        self.methods = list(dict.fromkeys(method for method, _ in self.cells))
        self.tasks = sorted({task for _, task in self.cells})
        self.aggregates = self._compute_aggregates()
        self._check_evaluation_intervals()

    def get_scores(self, method: str, task: str) -> np.ndarray:
        cell = self.cells.get((method, task), [])
        return np.array([seed[self.metric] for result in cell for seed in result.scores.values()])

    def build_tables(self) -> list[Table]:
        rows = [
            [method, *(self._format_cell(method, task) for task in self.tasks)]
            for method in self.methods
        ]
        title = f"{self.metric}: mean ± standard deviation (seeds)"
        if self.metric.startswith("effect_of"):
            title += f". {EFFECT_UNITS}"
        if any(self._find_published_score(*key) for key in self.cells):
            title += f". Paper: {PROTOCOLS[self.metric].description}"
        tables = [Table(title, [["method", *self.tasks], *rows])]
        if self.aggregates:
            rows = [
                [name, *map(_format_interval, row.values())]
                for name, row in self.aggregates.items()
            ]
            title = f"{self.metric} over tasks, normalised, with 95% stratified bootstrap intervals"
            tables.append(Table(title, [["method", *STATISTICS], *rows]))
        return tables

    def _format_cell(self, method: str, task: str) -> str:
        scores = self.get_scores(method, task)
        if not len(scores):
            return "-"
        digits = 3 if self.metric.startswith(FRACTIONAL_METRICS) else 1
        deviation = f" ± {scores.std(ddof=1):.{digits}f}" if len(scores) > 1 else ""
        text = f"{scores.mean():.{digits}f}{deviation} ({len(scores)})"
        if published_score := self._find_published_score(method, task):
            budget = PROTOCOLS[self.metric].budget
            text += f", paper {published_score:.{min(digits, 2)}f} ({budget})"
        return text

    def _find_published_score(self, method: str, task: str) -> float | None:
        result = self.cells[method, task][0]
        return find_published_score(self.metric, result.name, result.env_settings)

    def _check_evaluation_intervals(self) -> None:
        """More frequent evaluations raise the best return, and reweight the curve's mean."""
        for task in self.tasks if self.metric in CURVE_SCORES else ():
            column = [r for (_, name), cell in self.cells.items() if name == task for r in cell]
            if len({str(result.config.get("eval_every")) for result in column}) > 1:
                self.notes.append(
                    f"on {task}, runs differ in eval_every, which affects {self.metric}"
                )

    def _compute_aggregates(self) -> dict[str, dict[str, BootstrapEstimate]]:
        """Returns statistics over the tasks with a known scale, for methods that ran on all."""
        scales = {task: self._get_full_score(task) for task in self.tasks}
        known_scales = {task: scale for task, scale in scales.items() if scale}
        if self.unit == "return" and (
            unknown := [task for task in scales if task not in known_scales]
        ):
            self.notes.append(f"{self.unit} over tasks omits {', '.join(unknown)}: no expert score")
        aggregates = {}
        for method in self.methods if known_scales else ():
            tasks = [self.get_scores(method, task) / scale for task, scale in known_scales.items()]
            if missing := [task for task in known_scales if (method, task) not in self.cells]:
                missing_tasks = ", ".join(missing)
                self.notes.append(
                    f"{self.unit} over tasks omits {method}, which lacks {missing_tasks}"
                )
                continue
            if len(set(map(len, tasks))) > 1:
                self.notes.append(
                    f"{method} has more seeds on some tasks, which weigh more in its IQM"
                )
            aggregates[method] = {
                name: estimate_interval(statistic, tasks) for name, statistic in STATISTICS.items()
            }
        return aggregates

    def _get_full_score(self, task: str) -> float | None:
        result = next(cell[0] for (_, name), cell in self.cells.items() if name == task)
        is_modified = any(map(result.config.get, ("episode_length", "reward_function")))
        if self.unit == "return" and not is_modified:
            return EXPERT_RETURNS.get(result.config["env"])
        return FULL_SCORES.get(self.metric)


def _format_interval(estimate: BootstrapEstimate) -> str:
    bounds = "" if estimate.low is None else f" [{estimate.low:.3f}, {estimate.high:.3f}]"
    return f"{estimate.value:.3f}{bounds}"
