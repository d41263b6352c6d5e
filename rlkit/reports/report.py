"""`Report`: a sequence of text, tables and figures, written as an HTML page and separate files."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import jinja2
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from rlkit.files.atomic import write_bytes
from rlkit.files.storage import write_json
from rlkit.rendering.figures import to_pdf, to_png
from rlkit.reports.tables import NOT_REACHED, ReportTable, Row, format_cell
from rlkit.runs.provenance import describe_provenance
from rlkit.statistics import (
    CensoredEstimate,
    CensoredSample,
    Estimate,
    Verdict,
    estimate_metric,
    get_margin_verdict,
)

_MAX_SEEDS_SHOWN = 12


class Claim(TypedDict):
    claim: str
    published: str | float
    measured: str | float | Estimate
    verdict: Verdict


class _Block(NamedTuple):
    type: Literal["heading", "text", "table", "figure"]
    name: str = ""
    text: str = ""
    content: ReportTable | Figure | None = None


@dataclass(frozen=True)
class WrittenReport:
    """`report` is the HTML page's path. `table` has a row per arm and metric, without timings."""

    report: Path
    table: list[Row]
    claims: list[Claim]
    failed: list[dict[str, str]]
    quick: bool


@dataclass
class Report:
    """A page whose blocks appear in the order of the calls that add them. All text is escaped.

    Attributes:
        title: The page title.
        introduction: The first paragraph.
        reproduces: Whether the claims come from a publication. If True, the column of reference
            values is headed "published", and otherwise "expected".
    """

    title: str
    introduction: str = ""
    reproduces: bool = field(default=False, kw_only=True)
    _blocks: list[_Block] = field(default_factory=list)
    _results: list[Row] = field(default_factory=list)
    _claims: list[Claim] = field(default_factory=list)

    def heading(self, text: str) -> None:
        self._blocks.append(_Block("heading", text=text))

    def text(self, text: str) -> None:
        self._blocks.append(_Block("text", text=text))

    def table(self, name: str, caption: str, rows: Sequence[Row]) -> None:
        """Add a table, unless `rows` is empty.

        Args:
            name: The base name of the Markdown, CSV and LaTeX files.
            caption: The text above the table.
            rows: A dict per row, from column heading to value.
        """
        self._blocks += _make_table_blocks({name: ReportTable(caption, rows)})

    def figure(self, name: str, caption: str, figure: Figure) -> None:
        """Add a figure.

        Args:
            name: The base name of the PNG and PDF files.
            caption: The text below the figure.
            figure: A Matplotlib figure.
        """
        self._blocks.append(_Block("figure", name, caption, figure))

    def metrics(
        self,
        name: str,
        caption: str,
        arms: Mapping[str, Mapping[str, ArrayLike]],
        bounds: tuple[float, float] = (-math.inf, math.inf),
    ) -> None:
        """Add a table of IQMs with confidence intervals, and append them to `WrittenReport.table`.

        Args:
            name: The base name of the table's files. `name`-by-seed has the per-seed values, which
                the page also shows for arms of up to 12 seeds.
            caption: The text above the table.
            arms: The per-seed values, by arm and metric. A `CensoredSample` is shown as "not
                reached", or as a lower bound, with the number of seeds that reached the event.
            bounds: The range to clip all intervals to. The ranges of rates, lengths and step
                counts are inferred from the metric names.
        """
        rows, notes, all_seed_rows = [], [], []
        for arm, metrics in arms.items():
            seed_count = max(map(np.size, metrics.values()))
            row: dict[str, object] = {"arm": arm, "seeds": seed_count}
            note: dict[str, str] = {}
            # Only the order of the seeds is known here, not their values.
            seed_rows = [dict[str, object](arm=arm, index=index) for index in range(seed_count)]
            for metric, sample in metrics.items():
                column, values = metric.replace("_", " "), np.asarray(sample, float).ravel()
                cells = values.tolist()
                if isinstance(sample, CensoredSample):
                    cells = [NOT_REACHED if math.isnan(cell) else cell for cell in cells]
                    result = estimate_metric(metric, sample)
                else:
                    result = estimate_metric(metric, values)
                row[column] = result = result.clip(*bounds)
                summary = _summarize_estimate(result, values.mean())
                self._results.append({"arm": arm, "metric": metric, **summary})
                for seed_row, cell in zip(seed_rows, cells, strict=False):
                    seed_row[column] = cell
                if 1 < len(cells) <= _MAX_SEEDS_SHOWN:
                    note[column] = "; ".join(format_cell(cell) or "none" for cell in cells)
            rows.append(row)
            notes.append(note)
            all_seed_rows += seed_rows
        by_seed = ReportTable("Per-seed values, in seed order.", all_seed_rows, files_only=True)
        tables = {name: ReportTable(caption, rows, notes), f"{name}-by-seed": by_seed}
        self._blocks += _make_table_blocks(tables)

    def claim(
        self, claim: str, published: str | float, measured: str | float | Estimate, verdict: Verdict
    ) -> None:
        """Add a row to the table of claims at the top of the page.

        Args:
            claim: The claim, as a sentence.
            published: The published or expected value.
            measured: The value that this study measured.
            verdict: "reproduced", "not reproduced" or "inconclusive".
        """
        measured = format_cell(measured) if isinstance(measured, CensoredEstimate) else measured
        self._claims.append(
            Claim(claim=claim, published=published, measured=measured, verdict=verdict)
        )

    def claim_above_zero(self, claim: str, published: str, margins: Mapping[str, Estimate]) -> None:
        """Add a claim that is reproduced if the intervals of all `margins` are above zero."""
        measured = "; ".join(f"{name}: {format_cell(margin)}" for name, margin in margins.items())
        self.claim(claim, published, measured, get_margin_verdict(*margins.values()))

    def write(
        self,
        directory: Path,
        failed: Mapping[str, str] | None = None,
        quick: bool = False,
        method: str = "",
    ) -> WrittenReport:
        """Write `report.html` and `report/` in `directory`. `failed` maps run names to errors."""
        failures = [{"run": run, "reason": reason} for run, reason in (failed or {}).items()]
        heading = "published" if self.reproduces else "expected"
        claims = [
            {heading if key == "published" else key: value for key, value in claim.items()}
            for claim in self._claims
        ]
        summary_tables = {
            "failed": ReportTable("These runs failed and are excluded from all results.", failures),
            "claims": ReportTable(f"Claims, with their {heading} and measured values.", claims),
        }
        blocks = _make_table_blocks(summary_tables) + self._blocks
        files = {"results.csv": ReportTable("", self._results).to_csv().encode()}
        images = []
        for _, name, _, content in blocks:
            if isinstance(content, ReportTable):
                files[f"{name}.md"] = content.to_markdown().encode()
                files[f"{name}.csv"] = content.to_csv().encode()
                files[f"{name}.tex"] = content.to_latex().encode()
            elif content is not None:
                files[f"{name}.png"], files[f"{name}.pdf"] = to_png(content), to_pdf(content)
                images.append(base64.b64encode(files[f"{name}.png"]).decode())

        asset_directory = directory / "report"
        asset_directory.mkdir(parents=True, exist_ok=True)
        # Remove the failure table of a previous report, whose runs may have succeeded since.
        for stale_path in asset_directory.glob("failed.*"):
            stale_path.unlink()
        for name, data in files.items():
            write_bytes(asset_directory / name, data)
        source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
            report=self,
            blocks=blocks,
            images=images,
            quick=quick,
            method=method,
            provenance=describe_provenance(),
        )
        path = directory / "report.html"
        result = WrittenReport(path, self._results, list(self._claims), failures, quick)
        write_json(asset_directory / "results.json", {**vars(result), "report": "../report.html"})
        write_bytes(path, page.encode())
        return result


def _make_table_blocks(tables: Mapping[str, ReportTable]) -> list[_Block]:
    return [_Block("table", name, content=table) for name, table in tables.items() if table.rows]


def _summarize_estimate(result: Estimate, mean: float) -> Row:
    """Return the JSON fields of `result`. Unknown values are None."""
    keys = "mean", "iqm", "low", "high"
    if isinstance(result, CensoredEstimate):
        _, bound, (reached_count,), (seed_count,) = result.censoring
        return dict.fromkeys(keys) | {
            "censored": format_cell(result),
            "lower_bound": bound if reached_count else None,
            "seeds_reached": reached_count,
            "seeds": seed_count,
        }
    fields = zip(keys, (mean, *result), strict=True)
    return {key: None if math.isnan(value) else float(value) for key, value in fields}
