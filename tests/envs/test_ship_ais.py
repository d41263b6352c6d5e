"""Reading and scoring synthetic AIS files."""

import sys

import numpy as np
import pandas as pd
import pytest

import rlkit
from benchmarks.synthetic_ais import (
    ANCHORED,
    FERRY,
    NOON,
    ONCOMING,
    OWN,
    make_example_reports,
    make_island,
    simulate_reports,
    to_layout,
    write_example,
    write_land,
)
from rlkit.envs.ship.ais import listing, reports

REPORTS = make_example_reports()
LAYOUTS = "marinecadastre", "danish", "plain", "seconds"


def write_ais(directory, table, layout="danish", name="day.csv", **options):
    to_layout(table, layout).to_csv(directory / name, index=False, **options)
    return directory / name


def score_own_ship(path, **options):
    return rlkit.score(path, own=OWN, **options).cases[0]


def test_score_recorded_ship(tmp_path):
    case = score_own_ship(write_ais(tmp_path, REPORTS))
    assert dict(zip(case["targets"], case["roles"], strict=True)) == {
        FERRY: "CR-GW",
        ONCOMING: "HO",
        ANCHORED: "KC",
    }
    # Twelve minutes at 9 degrees and 12 knots, against a ship that crosses at right angles.
    assert case["min_distance_nm"] == pytest.approx(0.26, abs=0.02)
    assert "target 1: not readily apparent" in case["violations"]
    assert (case["arrived"], case["passed"]) == (True, False)
    narrow = score_own_ship(tmp_path / "day.csv", overrides={"env.safe_distance_nm": 0.2})
    assert not any("passed at" in reason for reason in narrow["reasons"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unsorted_duplicated_reports_match_clean_file(layout, tmp_path, monkeypatch):
    clean = REPORTS
    sample = clean.sample(200, random_state=0)
    unknown = {"heading": 511, "cog": 360, "sog": 102.3, "lat": 91, "lon": 181, "length": 0}
    stations = sample.assign(mmsi=2190001, sog=0, lat=56.05, lon=11.0)[:50]
    dirty = [clean, clean[::3], *(sample.assign(**{k: v}) for k, v in unknown.items())]
    dirty = pd.concat(dirty + [stations] * (layout == "danish")).sample(frac=1, random_state=0)
    paths = write_ais(tmp_path, clean, layout), write_ais(tmp_path, dirty, layout, "messy.csv")
    expected = score_own_ship(paths[0]), rlkit.score(paths[0]).encounters
    monkeypatch.setattr(reports, "_BLOCK_BYTES", 50_000)
    monkeypatch.setattr(listing, "_BATCH_SIZE", 200)
    assert (score_own_ship(paths[1]), rlkit.score(paths[1]).encounters) == expected
    assert expected[0]["min_distance_nm"] == pytest.approx(0.26, abs=0.02)


@pytest.mark.parametrize("unknown", [{"heading": 511}, {"cog": 360}, {"sog": 102.3}, {"lat": 91}])
@pytest.mark.parametrize("fraction", [0.2, 1.0])
def test_unknown_values_are_inferred(unknown, fraction, tmp_path):
    gaps, [(name, value)] = REPORTS.reset_index(drop=True), unknown.items()
    rows = gaps.index[(gaps.time > NOON) | (fraction == 1)].to_series()
    gaps.loc[rows.sample(frac=min(fraction, 0.5 if name == "lat" else 1), random_state=0), name] = (
        value
    )
    clean, actual = (
        score_own_ship(write_ais(tmp_path, REPORTS)),
        score_own_ship(write_ais(tmp_path, gaps)),
    )
    assert (actual["roles"], actual["violations"]) == (clean["roles"], clean["violations"])
    assert actual["min_distance_nm"] == pytest.approx(clean["min_distance_nm"], abs=0.002)


def test_spreadsheet_export_outlier_and_report_gap(tmp_path):
    clean = score_own_ship(write_ais(tmp_path, REPORTS))
    text = to_layout(REPORTS, "danish").to_csv(
        index=False, sep=";", decimal=",", lineterminator="\r\n\r\n"
    )
    (tmp_path / "saved.csv").write_bytes(("\ufeffA day\r\n" + text.upper()).encode())
    assert score_own_ship(tmp_path / "saved.csv") == clean
    with pytest.raises(rlkit.InputError, match="CR line endings"):
        score_own_ship(write_ais(tmp_path, REPORTS, lineterminator="\r"))
    outlier = REPORTS.query("mmsi == @FERRY")[50:51].assign(lat=56.02, lon=11.0)
    outlier = outlier.assign(time=outlier.time + pd.Timedelta(1, "s"))
    assert score_own_ship(write_ais(tmp_path, pd.concat([REPORTS, outlier]))) == clean
    # A target is not interpolated across a reporting gap that covers its CPA.
    minutes = (REPORTS.time - NOON).dt.total_seconds() / 60
    silent = REPORTS[~((REPORTS.mmsi == FERRY) & minutes.between(5, 35))]
    assert score_own_ship(write_ais(tmp_path, silent))["min_distance_nm"] > 0.5


def test_closest_encounters_sorted_by_distance(cli, tmp_path):
    first, second = cli("score", write_ais(tmp_path, REPORTS), "--json").json["encounters"]
    assert [(each["mmsi"], each["other_mmsi"]) for each in (first, second)] == [
        (OWN, FERRY),
        (OWN, ONCOMING),
    ]
    assert first["min_distance_nm"] == pytest.approx(
        score_own_ship(tmp_path / "day.csv")["min_distance_nm"], abs=0.003
    )
    assert first["time"].startswith("2024-03-01T12:19")
    assert f"{OWN}  {FERRY}" in cli("score", "day.csv").out
    late = "--start", "01/03/2024 12:30", "--json"
    assert cli("score", "day.csv", *late).json["encounters"] == [second]
    [case] = cli("score", "day.csv", "--own", OWN, "--end", "2024-03-01T12:05Z", "--json").json[
        "cases"
    ]
    assert case["min_distance_nm"] > 4


def test_beside_controllers_run_against_replayed_traffic(cli, tmp_path):
    write_example(tmp_path)
    flags = "--own", OWN, "--set", "env.land=land.geojson", "--json"
    beside = "--beside", "vo", "--beside", "sbmpc", "--picture", "three.png"
    cases = cli("score", "day.csv", *flags, *beside).json["cases"]
    assert [(each["name"], each["passed"]) for each in cases] == [
        (str(OWN), False),
        ("vo", True),
        ("sbmpc", True),
    ]
    command = "eval", "--controller", "vo", "--env", "ship", "--scenario", "day.csv"
    result = cli(*command, *flags, "--tracks", "t")
    assert result.json["cases"] == [cases[1] | {"name": str(OWN)}]
    ferry = pd.read_csv(tmp_path / "t/episode_0.csv").query("ship == 1")
    np.testing.assert_allclose(ferry.east_nm, 4 - ferry.time_s / 300, atol=0.005)


def test_recorded_ship_route_avoids_land(cli, tmp_path):
    write_ais(tmp_path, simulate_reports(OWN, (0, 0), [(20, 40, 12), (22, -40, 12)], 100))
    write_land(tmp_path / "land.json", [make_island(0, 3, 1)])
    flags = "--env", "ship", "--scenario", "day.csv", "--own", OWN, "--set", "env.land=land.json"
    [case] = cli("eval", "--controller", "hold-course", *flags, "--tracks", "t", "--json").json[
        "cases"
    ]
    assert (case["passed"], case["grounded"]) == (True, False)
    # The recorded track deviates 2.6 NM to the east.
    assert 1 < pd.read_csv(tmp_path / "t/episode_0.csv").east_nm.abs().max() < 1.6


@pytest.mark.parametrize(
    ("transform", "flags", "message"),
    [
        (lambda t: t, ["--own", 123], "no position of a ship with the MMSI 123"),
        (lambda t: t.drop(columns="timestamp"), [], "has no times"),
        (lambda t: t.assign(timestamp=""), [], "has no times"),
        (lambda t: t.assign(timestamp="noon"), [], "the time 'noon'"),
        (lambda t: t.assign(timestamp=[*t.timestamp[:-1], "noon"]), [], "the time 'noon'"),
        (lambda t: t.drop(columns="lat"), [], "has no latitudes"),
        (
            lambda t: t,
            ["--own", OWN, "--start", "2025-01-01"],
            "Its reports span 2024-03-01T12:00:00",
        ),
        (lambda t: t, ["--own", OWN, "--start", "soon"], "--start soon"),
        (lambda t: t, ["--own", ANCHORED], "not under way"),
        (lambda t: t, ["--own", OWN, "--beside", "sbmcp"], "Did you mean 'sbmpc'"),
    ],
)
def test_invalid_ais_input_reports_cause(transform, flags, message, cli, tmp_path):
    transform(to_layout(REPORTS, "plain")).to_csv(tmp_path / "day.csv", index=False)
    status, out, err = cli("score", "day.csv", *flags)
    assert (status, out, message in err) == (2, "", True), err


@pytest.mark.parametrize(
    ("package", "flags"), [("polars", []), ("shapely", ["--set", "env.land=land.geojson"])]
)
def test_missing_extra_reports_install_command(package, flags, cli, tmp_path, monkeypatch):
    write_example(tmp_path)
    for name in [
        name
        for name in sys.modules
        if name.startswith(("rlkit.envs.ship.ais.", "rlkit.envs.ship.charts"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    status, _, err = cli("score", "day.csv", "--own", OWN, *flags)
    assert (status, 'pip install ".[waters]"' in err) == (2, True)
