"""Validation of the columns that scenario and track tables share."""

from collections.abc import Mapping

import numpy as np

from rlkit.arrays import Floats
from rlkit.envs.ship.files.statuses import STATUS_HINT, is_hampered
from rlkit.envs.ship.scenario import MAX_LENGTH, MAX_SPEED_KN
from rlkit.files.csv_tables import CsvTable

STATUS_ALIASES = {"status": ["navstatus", "navigationalstatus"]}
_LIMITS = {
    "ship": (0, 10**9),
    "east_nm": (-1000, 1000),
    "north_nm": (-1000, 1000),
    "course_deg": (-360, 360),
    "speed_kn": (0, MAX_SPEED_KN),
    "length_m": (1, MAX_LENGTH),
    "heading_deg": (-360, 360),
}


def check_limits(table: CsvTable, columns: Mapping[str, Floats]) -> None:
    for name, (low, high) in _LIMITS.items():
        if name in columns and (invalid := (columns[name] < low) | (columns[name] > high)).any():
            raise table.make_cell_error(
                invalid.argmax(), name, f"should be from {low:g} to {high:g}"
            )


def parse_hampered_flags(table: CsvTable) -> Floats:
    """Return 1 for each row whose `status` requires other ships to keep clear, and otherwise 0."""
    statuses = table.cells["status"]
    flags = {status: is_hampered(status) for status in dict.fromkeys(statuses)}
    for status, flag in flags.items():
        if flag is None:
            raise table.make_cell_error(
                statuses.index(status), "status", f"is unknown. {STATUS_HINT}"
            )
    return np.array([flags[status] for status in statuses], float)


def get_case_names(table: CsvTable) -> list[str]:
    """Return each row's `case`, or the file's stem if that column is absent or empty."""
    return table.get_texts("case") if any(table.cells["case"]) else [table.path.stem] * len(table)
