"""Reads scenarios from CSV in the Imazu table's format, maritime-schema JSON and AIS files."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import ConfigDict

from rlkit.envs.ship import scenario
from rlkit.envs.ship.ais.layouts import is_ais_file
from rlkit.envs.ship.files import columns as csv_columns
from rlkit.envs.ship.scenario import MIN_OWN_SPEED_KN, AisSelection, Scenario
from rlkit.envs.ship.settings import KNOT, MAX_TARGETS, NM, Hull, SeaSettings
from rlkit.episodes import Episode
from rlkit.errors import InputError, format_suggestion
from rlkit.files.csv_tables import read_table
from rlkit.settings import Settings

IMAZU = "imazu"


class ResetOptions(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    scenario: str = IMAZU
    # The default is the file's first case.
    case: str | None = None


class ShipScenarioSource:
    """Reads and queues scenarios. `reserve_capacity` is called with those that are queued."""

    def __init__(
        self, settings: SeaSettings, reserve_capacity: Callable[[Sequence[Scenario]], None]
    ) -> None:
        self._settings, self._reserve_capacity = settings, reserve_capacity
        self._queue: deque[Scenario] = deque()

    def read_scenarios(
        self, sources: Sequence[str], options: Mapping[str, object]
    ) -> list[Scenario]:
        selection = AisSelection(**options)  # type: ignore[arg-type]
        return read_scenarios(sources, self._settings, selection)

    def select_case(self, reset_options: Mapping[str, object]) -> Scenario:
        options = ResetOptions.validate_config(reset_options)
        cases = {case.name: case for case in read_scenarios([options.scenario], self._settings)}
        if (name := options.case or next(iter(cases))) not in cases:
            suggestion = format_suggestion(name, cases)
            raise InputError(f"{options.scenario} has no case '{name}'. {suggestion}")
        return cases[name]

    def queue_scenarios(self, scenarios: Sequence[Scenario]) -> None:
        self._reserve_capacity(scenarios)
        self._queue.extend(scenarios)

    def pop_scenario(self) -> Scenario | None:
        return self._queue.popleft() if self._queue else None

    def describe_result(self, episode: Episode) -> dict[str, object]:
        return dict(episode.verdict.to_row())


def read_scenarios(
    sources: Sequence[str], settings: SeaSettings, selection: AisSelection | None = None
) -> list[Scenario]:
    hulls, selection = (settings.hull, settings.target_hull), selection or AisSelection()
    scenarios: list[Scenario] = []
    for source in sources:
        path = Path(source)
        if source.lower() != IMAZU and is_ais_file(path):
            from rlkit.envs.ship.ais.encounters import load_recorded_encounter

            scenarios.append(load_recorded_encounter(path, selection, settings)[0])
            continue
        reject_ais_options(selection, source)
        if source.lower() == IMAZU:
            scenarios += load_imazu_cases(*hulls)
        elif path.suffix.lower() == ".json":
            from rlkit.envs.ship.files.maritime_schema import read_situation

            scenarios.append(read_situation(path, *hulls))
        else:
            scenarios += _read_csv_cases(path, *hulls)
    return scenarios


def reject_ais_options(selection: AisSelection, source: str) -> None:
    for name, value in selection._asdict().items():
        if value is not None:
            raise InputError(f"--{name} requires an AIS file, but {source} has no MMSI column.")


@cache
def load_imazu_cases(hull: Hull, target_hull: Hull) -> tuple[Scenario, ...]:
    return tuple(_read_csv_cases(Path(__file__).with_name("imazu.csv"), hull, target_hull))


def _read_csv_cases(path: Path, hull: Hull, target_hull: Hull) -> list[Scenario]:
    required = "ship", "east_nm", "north_nm", "course_deg", "speed_kn"
    optional, numeric = ("case", "length_m", "status"), [*required, "length_m"]
    table = read_table(path, required, optional, numeric, csv_columns.STATUS_ALIASES)
    columns = {name: table.parse_numbers(name) for name in required}
    lengths = table.parse_numbers("length_m", np.nan)
    defaults = np.where(columns["ship"] == 0, hull.length, target_hull.length)
    columns["length_m"] = np.where(np.isnan(lengths), defaults, lengths)
    csv_columns.check_limits(table, columns)
    hampered = csv_columns.parse_hampered_flags(table)
    ship_ids, east, north, course, speed, length = columns.values()
    ships = np.column_stack([east * NM, north * NM, np.radians(course), speed * KNOT, length])

    cases: dict[str, dict[float, int]] = {}
    for row, name in enumerate(csv_columns.get_case_names(table)):
        if cases.setdefault(name, {}).setdefault(ship_ids[row], row) != row:
            raise table.make_cell_error(row, "ship", f"appears twice in case {name}")
    scenarios = []
    for name, rows in cases.items():
        if 0 not in rows:
            raise InputError(f"{path}: case {name} has no own ship; expected a row with ship = 0.")
        own_row = rows.pop(0)
        if (count := len(rows)) > MAX_TARGETS:
            raise InputError(
                f"{path}: case {name} has {count} targets; the limit is {MAX_TARGETS}."
            )
        if speed[own_row] < MIN_OWN_SPEED_KN:
            reason = f"should be at least {MIN_OWN_SPEED_KN} for the own ship"
            raise table.make_cell_error(own_row, "speed_kn", reason)
        order = [own_row, *rows.values()]
        scenarios.append(scenario.make_straight_scenario(name, ships[order], hull))
        scenarios[-1].particulars[:, 4] = hampered[order]
    return scenarios
