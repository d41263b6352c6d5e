"""Results as Markdown, ready for the docs."""

import statistics
from collections.abc import Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def format_median_and_range(values: Sequence[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}}-{max(values):{style}})"


def format_ratio(rlkit_values: list[float], baseline_values: list[float]) -> str:
    return format_median_and_range(
        [a / b for a, b in zip(rlkit_values, baseline_values, strict=True)], ".2f"
    )


def format_thousands(speeds: list[float]) -> str:
    return format_median_and_range([speed / 1000 for speed in speeds], ".0f")
