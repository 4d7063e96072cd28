"""Formats tables for a terminal, Markdown, LaTeX or CSV, and escapes cell text for each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
    # A row that began with one of these would give the line break before it an argument.
    **{"[": "{[}", "*": "{*}"},
}


def replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", replace_unprintable(text))


def escape_latex(text: str) -> str:
    return replace_unprintable(text).translate(str.maketrans(_LATEX_ESCAPES))


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # The header first.

    def to_text(self) -> str:
        rows = [[replace_unprintable(cell) for cell in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        return "\n".join([replace_unprintable(self.title), *lines, ""])

    def to_markdown(self) -> str:
        header, *body = (f"| {' | '.join(map(escape_markdown, row))} |" for row in self.rows)
        rule = "|---" * len(self.rows[0]) + "|"
        return "\n".join([escape_markdown(self.title), "", header, rule, *body, ""])

    def to_latex(self) -> str:
        header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in self.rows)
        columns = "l" + "c" * (len(self.rows[0]) - 1)
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{escape_latex(self.title)}}}"]
        tabular = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body]
        return "\n".join([*opening, *tabular, r"\hline", r"\end{tabular}", r"\end{table}", ""])


def format_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def escape_formula(cell: Any) -> Any:
        return (
            re.sub(r"^(?=\s*[=+\-@])", "'", replace_unprintable(cell))
            if isinstance(cell, str)
            else cell
        )

    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(escape_formula, row) for row in rows)
    return buffer.getvalue()
