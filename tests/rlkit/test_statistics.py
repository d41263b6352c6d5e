import csv
import io
import math
import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.interval_coverage import compute_coverage
from rlkit.reports.plots import plot_seed_metrics
from rlkit.reports.report import Report
from rlkit.reports.tables import ReportTable
from rlkit.statistics import (
    Estimate,
    difference,
    estimate,
    estimate_metric,
    get_margin_verdict,
    get_single_run_verdict,
    iqm,
    lead,
    share,
)
from tests.support.reports import SPECIAL_NAMES, ReportPage


def test_iqm_propagates_nan_per_row():
    rows = np.array([[1, 2, 6, 9, -4], [1, 2, 6, 9, math.nan], [1, 2, 6, math.inf, -4]])
    np.testing.assert_array_equal(iqm(rows), [3, math.nan, 3])


def test_iqm_trims_a_quarter_at_each_end():
    assert iqm(np.array([1000, 1, 2, 3, 4, 5, 6, -1000])) == 3.5
    assert iqm(np.array([9, 1, 2, 6, -4])) == 3
    assert iqm(np.array([1, 2, 6])) == 3


def compute_mean(values):
    return values.mean(-1)


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def test_intervals_match_scipy():
    few, others, _ = sample_normal(3, 3)
    student = stats.ttest_1samp(few, 0).confidence_interval()
    assert estimate(iqm, few)[1:] == pytest.approx(student)
    welch = stats.ttest_ind(few, 3 * others, equal_var=False).confidence_interval()
    assert estimate(difference, few, 3 * others)[1:] == pytest.approx(welch)

    first, second = sample_normal(2, 20)
    yuen = stats.ttest_ind(first, 3 * second, equal_var=False, trim=0.25).confidence_interval()
    assert estimate(difference, first, 3 * second)[1:] == pytest.approx(yuen)
    assert lead([first], [3 * second])[1:] == pytest.approx(yuen)
    one_sample = stats.ttest_ind(
        first, np.zeros(20), equal_var=False, trim=0.25
    ).confidence_interval()
    assert estimate(iqm, first)[1:] == pytest.approx(one_sample)

    student = stats.ttest_1samp(first, 0).confidence_interval()
    assert estimate(compute_mean, first, resamples=50_000)[1:] == pytest.approx(student, abs=0.01)
    assert estimate(compute_mean, first) == estimate(compute_mean, first)
    assert share([True] * 50) == pytest.approx((1, 0.025 ** (1 / 50), 1))


@pytest.mark.parametrize("seeds", [*range(3, 14), 20, 50])
def test_iqm_interval_coverage_and_width(seeds):
    samples = sample_normal(10_000, seeds)
    result = estimate(iqm, samples)
    assert 0.935 < compute_coverage(result, 0) < 0.975
    # On normal data, the mean has the narrowest interval.
    low, high = stats.ttest_1samp(samples, 0, axis=-1).confidence_interval()
    assert np.mean(result.high - result.low) < (1.1 if seeds < 8 else 1.5) * np.mean(high - low)


@pytest.mark.parametrize("spread", [1, 3])
@pytest.mark.parametrize("sizes", [(3, 3), (4, 4), (5, 5), (10, 10), (3, 10), (3, 50), (5, 20)])
def test_difference_coverage_for_equal_arms(sizes, spread):
    first, second = np.split(sample_normal(10_000, sum(sizes)), sizes[:1], axis=-1)
    assert 0.935 < compute_coverage(estimate(difference, spread * first, second), 0) < 0.98


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_custom_statistic_coverage(seeds):
    first, second = sample_normal(2, 2000, seeds)
    for statistic in compute_mean, lambda arm: np.median(arm, -1):
        assert 0.93 < compute_coverage(estimate(statistic, first, resamples=200), 0) < 0.99
    margin = estimate(lambda a, b: compute_mean(a) - compute_mean(b), first, second, resamples=200)
    assert 0.93 < compute_coverage(margin, 0) < 0.98


def test_lead_false_positive_rate():
    verdicts = [
        get_margin_verdict(lead(arms[:2], arms[2:])) for arms in sample_normal(400, 3, 6, 3)
    ]
    assert verdicts.count("inconclusive") > 0.93 * len(verdicts)


@pytest.mark.parametrize("seeds", range(3, 13))
def test_one_failed_seed_widens_interval(seeds):
    assert estimate(iqm, [1] * (seeds - 1) + [0]).low < 0.9


def test_iqm_interval_ignores_rare_outliers():
    assert estimate(iqm, [1] * 990 + [0] * 10) == (1, 1, 1)


def test_equal_constant_arms_have_zero_lead():
    assert lead([[0.1] * 3], [[0.1] * 4]).value == 0


@pytest.mark.parametrize("statistic", [iqm, compute_mean])
def test_curve_points_have_independent_intervals(statistic):
    curves = sample_normal(2, 4, 9)
    curves[0, 1, 3] = math.nan
    result = np.array(estimate(statistic, curves))
    assert np.isnan(result[:, 0, 1]).all()
    assert np.isnan(result).sum() == 3
    assert result[:, 1, 2] == pytest.approx(estimate(statistic, curves[1, 2]))


def test_scalar_arm_is_exact_and_single_seed_has_no_interval():
    seeds = [1.0, 2.0, 4.0]
    assert lead([seeds], [0.5]) == pytest.approx(estimate(iqm, seeds).subtract(0.5))
    margin = estimate(lambda a, b: compute_mean(a) - compute_mean(b), seeds, 0.5)
    assert margin == pytest.approx(estimate(compute_mean, seeds).subtract(0.5))
    assert math.isnan(lead([seeds], [[0.5]]).low)
    assert math.isnan(estimate(compute_mean, [0.5]).low)


def test_verdict_depends_on_interval_sign():
    low, high = np.arange(5.0), np.arange(5.0) + 10
    assert estimate(difference, high, low).value == 10
    assert get_margin_verdict(lead([high], [low])) == "reproduced"
    assert get_margin_verdict(lead([low], [high])) == "not reproduced"
    assert get_margin_verdict(lead([low + 0.5], [low])) == "inconclusive"
    assert get_margin_verdict(lead([[10.0]], [[0.0]])) == "inconclusive"
    assert get_margin_verdict(lead([high], [low]), lead([low], [high])) == "not reproduced"
    assert lead([high, high + 5], [low, low + 2]).value == 8
    assert lead([[high, low]], [[low, low + 1]]).value == -1


def test_single_run_verdict_depends_on_sample_size():
    verdicts = [get_single_run_verdict(value, [1, 2, 3]) for value in (2, 4, 8)]
    assert verdicts == ["reproduced", "inconclusive", "not reproduced"]
    assert (
        get_single_run_verdict(2, [2]) == get_single_run_verdict(2, [1, math.nan]) == "inconclusive"
    )
    seeds = np.arange(1001) / 1000
    verdicts = [get_single_run_verdict(value, seeds) for value in (0.024, 0.025, 0.975, 0.976)]
    assert verdicts == ["not reproduced", "reproduced", "reproduced", "not reproduced"]


def test_report_escapes_names_in_all_formats(tmp_path):
    report = Report("<b>title</b>")
    report.metrics("scores", "<i>", {name: {"score": [-1, -2]} for name in SPECIAL_NAMES})
    page = ReportPage(report.write(tmp_path, {"<u>": "<s>"}).report)
    assert not page.tags & {"script", "b", "i", "u", "s"}
    assert set(SPECIAL_NAMES) <= set(page.texts)

    rows = list(csv.DictReader((tmp_path / "report/scores.csv").open()))
    assert [row["arm"] for row in rows] == [
        "'" * (name[0] in "=@") + name for name in SPECIAL_NAMES
    ]
    assert (rows[0]["score"], rows[0]["score low"][:5]) == ("-1.5", "-7.85")
    latex = (tmp_path / "report/scores.tex").read_text()
    for escaped in (
        r"\textless{}script\textgreater{}",
        r"a\_b\&c",
        r"\textbackslash{}input\{a\} 5\%",
    ):
        assert escaped in latex
    assert r"| \<script\> | 2 |" in (tmp_path / "report/scores.md").read_text()


def test_latex_tables_use_booktabs_and_compile(tmp_path):
    names = [*SPECIAL_NAMES, "λ = 0.9, 5 µs at 3° ≥ 2 m²", "[a] ~ #1"]
    report = Report("Paper")
    report.metrics(
        "scores", "", {name: {"score": [-2, -1]} for name in names if name.isprintable()}
    )
    report.write(tmp_path)
    latex = (tmp_path / "report/scores.tex").read_text()
    assert r"\begin{tabular}{lrr}" + "\n" + r"\toprule" in latex
    assert "$-$1.500 ($-$7.853 to 4.853)" in latex
    if not shutil.which("pdflatex"):
        pytest.skip("no pdflatex")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{report/scores}"
    (tmp_path / "paper.tex").write_text(paper + r"\end{document}")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b""
    )
    assert process.returncode == 0, process.stdout[-800:]


@pytest.mark.parametrize(("reproduces", "heading"), [(False, "expected"), (True, "published")])
def test_claims_heading_depends_on_reproduces(reproduces, heading, tmp_path):
    report = Report("Claims", reproduces=reproduces)
    report.claim("It helps", "higher", 3, "reproduced")
    page = report.write(tmp_path).report.read_text()
    assert (tmp_path / "report/claims.csv").read_text().startswith(f"claim,{heading},measured")
    assert ("published" in page) == reproduces


def test_report_includes_per_seed_values(tmp_path):
    few, many = [0.25, 1, math.nan], np.arange(13) / 100
    report = Report("Seeds")
    report.metrics("scores", "", {"few": {"score": few}, "many": {"score": many, "other": [7]}})
    result = report.write(tmp_path)
    assert [
        text for text in ReportPage(result.report).texts if "; " in text and "{" not in text
    ] == ["0.250; 1.000; none"]
    rows = list(csv.DictReader((tmp_path / "report/scores-by-seed.csv").open()))
    np.testing.assert_array_equal([float(row["score"] or "nan") for row in rows], [*few, *many])
    assert rows[3] == {"arm": "many", "index": "0", "score": "0.0", "other": "7.0"}
    assert list(result.table[0]) == ["arm", "metric", "mean", "iqm", "low", "high"]


def test_intervals_are_clipped_to_metric_range(tmp_path):
    values = np.array([0.1, 0.5, 0.9])
    arms = {"arm": {"success_rate": values, "mean_length": values, "mean_return": values}}
    report = Report("Bounds")
    report.metrics("inferred", "", arms)
    report.metrics("explicit", "", {"arm": {"sway": values}}, bounds=(0, 1.25))
    limits = [(row["low"], row["high"]) for row in report.write(tmp_path).table]
    expected = [(0, 1), (0, 1.494), (-0.494, 1.494), (0, 1.25)]
    np.testing.assert_allclose(limits, expected, atol=1e-3)
    bars = [axes.lines[0].get_xdata() for axes in plot_seed_metrics(arms, list(arms["arm"])).axes]
    np.testing.assert_allclose(bars, limits[:3])
    assert estimate_metric("frame_rate", 60 * values).high > 60


# Latin-1 has all delimiters and escapes. The rest are Unicode line breaks and non-ASCII samples.
CHARACTERS = [*map(chr, range(1, 256)), *"\u2028\u2029λ≥한"]


@example("".join(CHARACTERS))
@given(st.lists(st.sampled_from(CHARACTERS)).map("".join))
def test_arbitrary_text_preserves_table_shape(text):
    table = ReportTable("", [{"name": text, "value": Estimate(1, 0, 2)}])
    assert [len(row) for row in csv.reader(io.StringIO(table.to_csv(), newline=""))] == [4, 4]
    for output, separator, lines in (table.to_markdown(), "|", 3), (table.to_latex(), "&", 8):
        assert len(output.splitlines()) == lines
        assert re.sub(r"\\.", "", output).count(separator) == (9 if separator == "|" else 2)
