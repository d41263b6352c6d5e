"""Report tables as Markdown, CSV and LaTeX, with text escaped for each format."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rlkit.statistics import CensoredEstimate, Censoring, Estimate

Row = Mapping[str, object]
NOT_REACHED = "not reached"

_GREEK = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi"
_GREEK += " chi psi omega"
# Symbols that are common in arm and metric names, and that pdfLaTeX rejects.
_MATH_COMMANDS = {
    unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('lambda', 'lamda')}"): name
    for name in _GREEK.split()
} | {"≤": "le", "≥": "ge", "≈": "approx", "∞": "infty"}
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        **{symbol: f"$\\{name}$" for symbol, name in _MATH_COMMANDS.items()},
    }
)
_MINUS_SIGN = re.compile(r"(?:^|(?<=[ (]))-(?=\d)")
_MARKDOWN_SPECIAL = re.compile(r"([\\`*_\[\]<>|&~$])")


class ReportTable(NamedTuple):
    """A table whose cells are strings, numbers, `Estimate`s or None.

    `notes` holds each row's annotations by column, which only the HTML page shows. If `files_only`
    is True, the page lists the table's files and omits its cells.
    """

    caption: str
    rows: Sequence[Row]
    notes: Sequence[Mapping[str, str]] = ()
    files_only: bool = False

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def format_rows(self) -> list[list[str]]:
        """Return the header and the rows as single-line strings."""
        columns = self.columns
        body = [[format_cell(row.get(name)) for name in columns] for row in self.rows]
        return [[" ".join(cell.split()) for cell in line] for line in (columns, *body)]

    def to_markdown(self) -> str:
        header, *body = ([_MARKDOWN_SPECIAL.sub(r"\\\1", c) for c in r] for r in self.format_rows())
        lines = header, ["---"] * len(header), *body
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def to_latex(self) -> str:
        header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in self.format_rows())
        alignment = "".join(
            "l" if any(isinstance(row.get(name), str | bool) for row in self.rows) else "r"
            for name in self.columns
        )
        top = r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"
        return "\n".join([*top, header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])

    def to_csv(self) -> str:
        """Return CSV text with unrounded numbers, and three columns for each `Estimate`."""
        table = ReportTable("", [dict(_expand_estimates(row)) for row in self.rows])
        columns, buffer = table.columns, io.StringIO()
        lines: list[Sequence[object]] = [columns, *([*map(row.get, columns)] for row in table.rows)]
        csv.writer(buffer).writerows(map(_escape_csv, line) for line in lines)
        return buffer.getvalue()


def format_cell(cell: object) -> str:
    """Format a table cell for display. None and NaN give an empty string."""
    if isinstance(cell, CensoredEstimate):
        return _format_censoring(cell.censoring)
    if isinstance(cell, Estimate):
        decimals = _count_decimals(cell.value)
        # Add up to two decimals to distinguish the limits of a narrow interval.
        if 0 < (width := cell.high - cell.low) < math.inf:
            decimals = min(max(decimals, math.ceil(-math.log10(width))), decimals + 2)
        value, low, high = (f"{part:z,.{decimals}f}" for part in cell)
        return value if math.isnan(cell.low) else f"{value} ({low} to {high})"
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, float):
        return f"{cell:.3g}" if 0 < abs(cell) < 0.01 else f"{cell:z,.{_count_decimals(cell)}f}"
    return f"{cell:,}" if isinstance(cell, int) else str(cell)


def _format_censoring(censoring: Censoring) -> str:
    relation, bound, reached_counts, seed_counts = censoring
    counts = " vs ".join(map("{} of {}".format, reached_counts, seed_counts)) + " seeds"
    if all(reached_counts):
        summary = f"{relation} {format_cell(bound)}" if relation else f"{NOT_REACHED} by all seeds"
        return f"{summary} ({counts} reached)"
    # The bound is then derived from a step budget. Show it only if it fixes a difference's sign.
    has_sign = relation == ("at least" if bound > 0 else "at most") and len(seed_counts) > 1
    return f"{NOT_REACHED} ({counts})" + f"; {relation} {format_cell(bound)}" * has_sign


def _count_decimals(value: float) -> int:
    return 3 if abs(value) < 2 else 1 if abs(value) < 1000 else 0


def _expand_estimates(row: Row) -> Iterator[tuple[str, object]]:
    for name, cell in row.items():
        if isinstance(cell, Estimate):
            is_censored = isinstance(cell, CensoredEstimate)
            parts = (format_cell(cell), None, None) if is_censored else map(float, cell)
            yield from zip((name, f"{name} low", f"{name} high"), parts, strict=True)
        else:
            yield name, cell


def _escape_latex(text: str) -> str:
    return _MINUS_SIGN.sub("$-$", text.translate(_LATEX_ESCAPES))


def _escape_csv(cell: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula. Map NaN to None."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return None if isinstance(cell, float) and math.isnan(cell) else cell
