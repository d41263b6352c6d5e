"""Statistics over seeds: interquartile means (IQM), t intervals, and verdicts on claims."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy import stats

from rlkit.arrays import Bools, Floats

_MAX_BOOTSTRAP_BATCH_VALUES = 4_000_000
_TAIL_PROBABILITY = 0.025
# With fewer seeds, Yuen's interval is up to three times as wide as necessary.
_MIN_YUEN_SEEDS = 8
Verdict = Literal["reproduced", "not reproduced", "inconclusive"]


class Estimate(NamedTuple):
    """A statistic and its 95% confidence interval, as floats or as arrays of equal shape.

    `low` and `high` are NaN for a single seed.
    """

    value: Any
    low: Any
    high: Any

    def clip(self, minimum: float, maximum: float) -> "Estimate":
        """Return the estimate with its interval clipped to [`minimum`, `maximum`]."""
        return Estimate(self.value, *np.clip([self.low, self.high], minimum, maximum))

    def subtract(self, threshold: float) -> "Estimate":
        """Return the estimate of the margin over a constant `threshold`."""
        return Estimate(*(part - threshold for part in self))


@dataclass(frozen=True)
class CensoredSample:
    """Per-seed times to an event that some seeds did not reach (right-censored data).

    Where `reached` is False, `lower_bounds` holds the time at which observation ended. Those seeds
    convert to NaN in NumPy, so a bound cannot be mistaken for a measurement.
    """

    lower_bounds: Floats
    reached: Bools

    def __len__(self) -> int:
        return len(self.reached)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Floats:
        return np.asarray(np.where(self.reached, self.lower_bounds, math.nan), dtype)


class Censoring(NamedTuple):
    """The true statistic is `relation` `bound`. `relation` is None if neither side is bounded."""

    relation: Literal["at least", "at most"] | None
    bound: float
    # Both have an entry for each arm.
    reached_counts: list[int]
    seed_counts: list[int]


class CensoredEstimate(Estimate):
    """An estimate from a `CensoredSample`: `value` is NaN, and an unbounded end is infinite."""

    censoring: Censoring

    @classmethod
    def from_interval(cls, low: float, high: float, censoring: Censoring) -> "CensoredEstimate":
        result = cls(math.nan, low, high)
        result.censoring = censoring
        return result

    def clip(self, minimum: float, maximum: float) -> Estimate:
        return self.from_interval(*super().clip(minimum, maximum)[1:], self.censoring)

    def subtract(self, threshold: float) -> Estimate:
        censoring = self.censoring._replace(bound=self.censoring.bound - threshold)
        return self.from_interval(self.low - threshold, self.high - threshold, censoring)


class _Variance(NamedTuple):
    """One arm's contribution to the squared standard error of a statistic."""

    value: float | Floats
    degrees_of_freedom: int


def iqm(values: ArrayLike) -> Any:
    """Return the mean over the last axis, without the lowest and highest `n // 4` values."""
    values = np.atleast_1d(np.asarray(values, float))
    # If the input contains a NaN, SciPy loops over rows in Python, which is 100 times slower.
    means = stats.trim_mean(np.where(np.isnan(values), 0, values), 0.25, axis=-1)
    # Clipping restores the NaNs, and removes rounding differences between equal constant arms.
    return np.clip(means, values.min(-1), values.max(-1))[()]


def difference(first: ArrayLike, second: ArrayLike) -> Any:
    """Return `iqm(first) - iqm(second)`."""
    return iqm(first) - iqm(second)


def estimate(
    statistic: Callable[..., ArrayLike], *arms: ArrayLike, resamples: int = 2000
) -> Estimate:
    """Compute a statistic of one or more independent arms, with its 95% t interval.

    Args:
        statistic: `iqm`, `difference`, or any function that takes the arms and reduces their last
            axis, such as `lambda arm: arm.mean(-1)`.
        arms: Arrays with seeds on the last axis. A single seed gives no interval. A scalar is
            treated as exact, like the score of a deterministic controller. A `CensoredSample`
            gives a `CensoredEstimate`.
        resamples: The number of bootstrap resamples for the standard error of a custom statistic.
            The bootstrap is seeded, so equal data give equal intervals.
    """
    samples = [_get_lower_bounds(arm) for arm in arms]
    value = statistic(*map(np.atleast_1d, samples))
    if statistic in (iqm, difference):
        result = _compute_t_interval(value, [_compute_iqm_variance(sample) for sample in samples])
        return _apply_censoring(result, arms[:1], arms[1:])
    variances = [_bootstrap_variance(statistic, samples, k, resamples) for k in range(len(arms))]
    return _apply_censoring(_compute_t_interval(value, variances), arms, [], is_monotonic=False)


def estimate_metric(name: str, values: ArrayLike) -> Estimate:
    """Return the IQM of `values`, with its interval clipped to the range that `name` implies.

    A rate is in [0, 1], and a length, duration or count is non-negative, unless `values` is not.
    """
    sample, words = _get_lower_bounds(values), set(re.split("[_ ]", name))
    is_rate = "rate" in words or name in ("success", "failure")
    is_non_negative = is_rate or words & {"length", "steps", "seconds", "episodes"}
    return estimate(iqm, values).clip(
        0 if is_non_negative and not (sample < 0).any() else -math.inf,
        1 if is_rate and not (sample > 1).any() else math.inf,
    )


def lead(ahead: Sequence[ArrayLike], behind: Sequence[ArrayLike]) -> Estimate:
    """Estimate the lowest IQM of the arms in `ahead` minus the highest IQM of those in `behind`.

    Arms are as for `estimate`. For arms of shape (periods, seeds), the result is the minimum over
    the periods.
    """
    pairs = [
        (difference(first, second), [_compute_iqm_variance(first), _compute_iqm_variance(second)])
        for first, second in product(map(_get_lower_bounds, ahead), map(_get_lower_bounds, behind))
    ]
    values = np.concatenate([np.ravel(value) for value, _ in pairs])
    # Only the smallest true difference can make the lower limit too high. Any difference can make
    # the upper limit too low, so that limit has a Bonferroni correction.
    tail = _TAIL_PROBABILITY / len(values)
    low = np.min([np.min(_compute_t_interval(*pair).low) for pair in pairs])
    high = np.min([np.min(_compute_t_interval(*pair, tail).high) for pair in pairs])
    return _apply_censoring(Estimate(values.min(), low, high), ahead, behind)


def share(holds: ArrayLike) -> Estimate:
    """Return the fraction of true values in `holds`, with its Clopper-Pearson interval."""
    test = stats.binomtest(int(np.count_nonzero(holds)), np.size(holds))
    return Estimate(test.statistic, *test.proportion_ci(1 - 2 * _TAIL_PROBABILITY))


def _get_lower_bounds(arm: ArrayLike) -> Floats:
    return np.asarray(arm.lower_bounds if isinstance(arm, CensoredSample) else arm, float)


def _count_censored(arm: ArrayLike) -> int:
    return int((~arm.reached).sum()) if isinstance(arm, CensoredSample) else 0


def _apply_censoring(
    result: Estimate,
    added: Sequence[ArrayLike],
    subtracted: Sequence[ArrayLike],
    is_monotonic: bool = True,
) -> Estimate:
    """Convert a `result` that was computed from lower bounds to a bound on the true statistic.

    If `is_monotonic`, the statistic increases with the arms in `added` and decreases with those in
    `subtracted`.
    """
    may_be_higher, may_be_lower = (any(map(_count_censored, arms)) for arms in (added, subtracted))
    if not (may_be_higher or may_be_lower):
        return result
    may_be_lower |= not is_monotonic
    arms = [arm for arm in (*added, *subtracted) if np.ndim(arm)]
    censoring = Censoring(
        None if may_be_higher and may_be_lower else "at least" if may_be_higher else "at most",
        float(result.value),
        [np.shape(arm)[-1] - _count_censored(arm) for arm in arms],
        [np.shape(arm)[-1] for arm in arms],
    )
    return CensoredEstimate.from_interval(
        -math.inf if may_be_lower else result.low,
        math.inf if may_be_higher else result.high,
        censoring,
    )


def _compute_iqm_variance(values: Floats) -> _Variance:
    seed_count = values.shape[-1] if values.ndim else 0
    if seed_count < 2:
        return _Variance(math.nan if seed_count else 0.0, 1)
    sorted_values, trim_count = np.sort(values), seed_count // 4

    def compute_winsorized_variance(count: int) -> Floats:
        with np.errstate(invalid="ignore"):
            limits = sorted_values[..., [count]], sorted_values[..., [-1 - count]]
            variance: Floats = values.clip(*limits).var(-1, ddof=1)
        return variance

    if seed_count < _MIN_YUEN_SEEDS:
        # Student's variance, inflated by the efficiency loss of trimming normal data (up to 20%).
        inflation = 1 + 0.8 * trim_count / seed_count
        return _Variance(compute_winsorized_variance(0) / seed_count * inflation, seed_count - 1)
    size = seed_count - 2 * trim_count
    yuen = compute_winsorized_variance(trim_count) * (seed_count - 1) / (size * (size - 1))
    # Yuen's variance is 0 if the middle seeds tie, although a trimmed seed may lie in the middle
    # half of the population. The floor includes all such seeds. It is halved so that it rarely
    # applies to normal data.
    outer_count = int(stats.binom.ppf(_TAIL_PROBABILITY, seed_count, 0.25))
    floor = compute_winsorized_variance(outer_count) / seed_count / 2
    return _Variance(np.maximum(yuen, floor), size - 1)


def _bootstrap_variance(
    statistic: Callable[..., ArrayLike], arms: Sequence[Floats], arm_index: int, resamples: int
) -> _Variance:
    """Return the variance of `statistic` when only `arms[arm_index]` is resampled."""
    seed_count = arms[arm_index].shape[-1] if arms[arm_index].ndim else 0
    if seed_count < 2:
        return _Variance(math.nan if seed_count else 0.0, 1)
    rng, results = np.random.default_rng(0), []
    batch_size = max(_MAX_BOOTSTRAP_BATCH_VALUES // sum(arm.size for arm in arms), 1)
    for start in range(0, resamples, batch_size):
        count = min(batch_size, resamples - start)
        batch = [np.atleast_1d(arm)[..., None, :].repeat(count, -2) for arm in arms]
        batch[arm_index] = arms[arm_index][..., rng.integers(seed_count, size=(count, seed_count))]
        results.append(statistic(*batch))
    # With Bessel's correction, the interval of a mean equals Student's.
    variance = np.concatenate(results, -1).var(-1) * seed_count / (seed_count - 1)
    return _Variance(variance, seed_count - 1)


def _compute_t_interval(
    value: ArrayLike, variances: Sequence[_Variance], tail: float = _TAIL_PROBABILITY
) -> Estimate:
    # Welch's degrees of freedom, with each arm weighted by the width of its interval. This has no
    # effect on arms of equal size, and preserves the coverage for 3 seeds against 50.
    weights = [part * stats.t.isf(_TAIL_PROBABILITY, df) ** 2 for part, df in variances]
    total = sum(weights)
    with np.errstate(invalid="ignore", divide="ignore"):
        terms = zip(weights, variances, strict=True)
        welch_df = 1 / sum((weight / total) ** 2 / df for weight, (_, df) in terms)
        critical_value = stats.t.isf(tail, np.where(total > 0, welch_df, 1))
        half_width = critical_value * np.sqrt(sum(variance.value for variance in variances))
        return Estimate(value, value - half_width, value + half_width)


def get_margin_verdict(*margins: Estimate) -> Verdict:
    """Return the verdict on the claim that all `margins` are positive."""
    if all(margin.low > 0 for margin in margins):
        return "reproduced"
    return "not reproduced" if any(margin.high < 0 for margin in margins) else "inconclusive"


def compute_central_range(values: ArrayLike) -> Estimate:
    """Return the median and the 2.5th and 97.5th percentiles of `values`."""
    return Estimate(*np.percentile(np.asarray(values, float), [50, 2.5, 97.5]).tolist())


def get_single_run_verdict(published: float, values: ArrayLike) -> Verdict:
    """Return the verdict on whether `published` lies in the central 95% of the per-seed `values`.

    This tests only that the published run is consistent with the sample. For a claim about typical
    results, pass `share` or `lead` to `Report.claim_above_zero`.
    """
    values = np.asarray(values, float)
    if values.size < 2 or np.isnan(values).any():
        return "inconclusive"
    _, low, high = compute_central_range(values)
    if low - 1e-12 <= published <= high + 1e-12:
        return "reproduced"
    if values.size < 1 / _TAIL_PROBABILITY:
        # A sample this small spans less than 95%, so also test the prediction interval.
        variance = _Variance(values.var(ddof=1) * (1 + 1 / values.size), values.size - 1)
        _, low, high = _compute_t_interval(values.mean(), [variance])
        if low <= published <= high:
            return "inconclusive"
    return "not reproduced"
