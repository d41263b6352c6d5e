"""The warehouse study: a Q-table routes a robot across twelve zones."""

from collections import Counter
from collections.abc import Mapping, Sequence
from string import ascii_uppercase

import numpy as np
from matplotlib.figure import Figure

import rlkit
from rlkit.arrays import Floats
from rlkit.envs.warehouse.files import ZONE_LAYOUT, load_floor
from rlkit.envs.warehouse.plots import plot_route
from rlkit.errors import InputError
from rlkit.experiments.study import Lab
from rlkit.experiments.zone_study import EXPERIMENTS, ZoneStudy
from rlkit.reports.report import Report
from rlkit.reports.tables import format_cell
from rlkit.statistics import estimate, get_margin_verdict, share

ZONE_NAMES = ascii_uppercase[:12]
BY_F, BY_K = "EIJFBCG", "EIJKLHG"
NO_BONUS = "E to G"
EXPECTED = {name: [BY_K] for name in EXPERIMENTS} | {NO_BONUS: [BY_F, BY_K]}
# The fractions of seeds that a route must exceed to support a claim, and to count as occurring.
CLAIM_THRESHOLD, MIN_FRACTION = 0.9, 0.05


def warehouse(lab: Lab) -> Report:
    for key in lab.changes:
        raise InputError(f"Cannot override '{key}': the warehouse study has no recipe.")
    seeds = lab.seed_count(full=1000, quick=100)
    arms = {
        name: {"stops": stops, "bonuses": bonuses, "seeds": seeds}
        for name, (stops, bonuses) in EXPERIMENTS.items()
    }
    routes = {name: result["routes"] for name, result in lab.compute(find_routes, arms).items()}

    report = Report(
        "Warehouse: routes from a Q-table",
        "Each seed makes 1,000 updates at random zones, with discount 0.75 and learning rate 0.9. "
        "The route then follows the largest Q values. The study shows one run of each experiment. "
        f"A claim needs its route in over {CLAIM_THRESHOLD:.0%} of seeds, and a bonus must "
        "also make that route more common than it is with none. Ranges are 95% intervals.",
        reproduces=True,
    )
    add_claims(report, routes)

    report.heading("The routes")
    counts = {name: Counter(seed_routes) for name, seed_routes in routes.items()}
    rows = [
        {"experiment": name, "route": " ".join(route) or "none (cycle)", "seeds": count}
        for name, seed_routes in counts.items()
        for route, count in seed_routes.most_common()
    ]
    report.table("routes", "The number of seeds per route.", rows)
    holds = {name: {"claim_holds": np.isin(routes[name], EXPECTED[name])} for name in routes}
    caption = "Whether the claim holds. The IQM trims rare exceptions; see the counts above."
    report.metrics("scores", caption, holds, bounds=(0, 1))
    floor = load_floor(ZONE_LAYOUT)
    for name, route in ("by-f", BY_F), ("by-k", BY_K):
        locations = [floor.find_location(zone, "route") for zone in route]
        figure = plot_route(floor, locations, [locations[0], locations[-1]], " ".join(route))
        report.figure(name, f"From E to G by {name[-1].upper()}.", figure)

    report.heading("The Q-table")
    table = ZoneStudy().q_tables("G", [0])[0]
    rows = [
        {"from": zone, **{to: round(q) or None for to, q in zip(ZONE_NAMES, values, strict=True)}}
        for zone, values in zip(ZONE_NAMES, table.tolist(), strict=True)
    ]
    report.table("q-table", "Seed 0, for the goal G. Invalid moves are blank.", rows)
    report.figure("q-values", "The same table.", plot_q_table(table))
    return report


def add_claims(report: Report, routes: Mapping[str, Sequence[str]]) -> None:
    """Add the study's claims, given the per-seed `routes` of each finished experiment."""
    for name, seed_routes in routes.items():
        holds = np.isin(seed_routes, EXPECTED[name])
        fraction = share(holds)
        margins = [fraction.subtract(CLAIM_THRESHOLD)]
        measured = f"fraction of seeds: {format_cell(fraction)}"
        _, bonuses = EXPERIMENTS[name]
        if bonuses:
            if NO_BONUS not in routes:
                report.claim(name, "", "The control with no bonus did not finish", "inconclusive")
                continue
            # Half of the seeds pass K without a bonus, so compare with that control.
            control = np.isin(routes[NO_BONUS], EXPECTED[name])
            gain = estimate(lambda a, b: a.mean(-1) - b.mean(-1), holds, control).clip(-1, 1)
            margins.append(gain)
            measured += f"; more than with no bonus: {format_cell(gain)}"
        expected = " or ".join(map(" ".join, EXPECTED[name]))
        report.claim(name, expected, measured, get_margin_verdict(*margins))

    if NO_BONUS in routes:
        by_f, by_k = (share(np.isin(routes[NO_BONUS], route)) for route in (BY_F, BY_K))
        report.claim(
            "Both routes from E to G occur",
            "both",
            f"by F: {format_cell(by_f)}; by K: {format_cell(by_k)}; "
            f"each must exceed {MIN_FRACTION}",
            get_margin_verdict(by_f.subtract(MIN_FRACTION), by_k.subtract(MIN_FRACTION)),
        )


def find_routes(stops: str, bonuses: dict[str, float], seeds: int) -> dict[str, list[str]]:
    return {"routes": [route or "" for route in ZoneStudy(bonuses).routes(stops, range(seeds))]}


def plot_q_table(table: Floats) -> Figure:
    figure = Figure((6, 5), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(np.where(table, table, np.nan), aspect="auto"), label="Q value")
    axes.set(xticks=range(12), xticklabels=list(ZONE_NAMES), xlabel="to")
    axes.set(yticks=range(12), yticklabels=list(ZONE_NAMES), ylabel="from")
    return figure


if __name__ == "__main__":
    rlkit.study_command(warehouse)
