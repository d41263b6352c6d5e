"""Measures the cost of AIS files, land, current and sensor noise, on synthetic data."""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from benchmarks import synthetic_ais as ais
from benchmarks.command_speed import measure_command
from benchmarks.tables import print_table
from rlkit.registry import make_batched

NUM_ENVS, SIMULATED_SECONDS, ROUND_COUNT = 256, 1800, 5
SHIP_COUNT = 3000


def write_ais_file(path: Path, gigabytes: float) -> None:
    """Write reports every 10 s from ships on circular tracks, until the file has `gigabytes`."""
    generator = np.random.default_rng(0)
    centers = generator.uniform((-150, -100), (150, 100), (SHIP_COUNT, 2))
    radius, phase = generator.uniform(5, 30, SHIP_COUNT), generator.uniform(0, 7, SHIP_COUNT)
    ais.to_layout(ais.make_example_reports(), "danish").to_csv(path, index=False)
    with path.open("ab") as file:
        for start in range(0, 10**6, 1000):
            seconds = np.arange(start, start + 1000, 10)
            angle = phase + 12 / 3600 * seconds[:, None] / radius
            east, north = centers.T[:, None] + radius * np.array([np.sin(angle), np.cos(angle)])
            lon, lat = ais.to_lon_lat(east.ravel(), north.ravel())
            course = (np.degrees(angle.ravel()) + 90) % 360
            columns = {"mmsi": np.tile(220_000_000 + np.arange(SHIP_COUNT), len(seconds))}
            columns |= {"lat": lat.round(6), "lon": lon.round(6), "cog": course.round(1)}
            columns |= {"sog": 12.0, "heading": course.round(), "length": 100, "status": 0}
            table = ais.to_layout(pd.DataFrame(columns).assign(time=pd.NaT), "danish")
            times = (ais.NOON + pd.to_timedelta(seconds, "s")).strftime("%d/%m/%Y %H:%M:%S")
            table["# Timestamp"] = np.repeat(times, SHIP_COUNT)
            pl.from_pandas(table).write_csv(file, include_header=False)
            if file.tell() > gigabytes * 1e9:
                break


def measure_ais_file(directory: Path, gigabytes: float) -> list[str]:
    # Write in a subprocess, because a command's peak memory starts from that of its parent.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write_ais_file, path := directory / "day.csv", gigabytes).result()
    row = [f"{path.stat().st_size / 1e9:.2f} GB"]
    for flags in "", f"--own {ais.OWN}":
        seconds, megabytes = measure_command(f"rlkit score day.csv {flags}", directory)
        row.append(f"{seconds:.0f} s, {megabytes:.0f} MB")
    return row


def measure_steps(directory: Path) -> list[list[str]]:
    centers = [(-9, -9), (-8, 8), (0, 0), (9, -7), (8, 9)]
    islands = ([ais.make_island(*center, 2.5, 20_000)] for center in centers)
    variants = {
        "Open water": {},
        "A shore of 100,000 points": {"land": ais.write_land(directory / "land.json", *islands)},
        "A channel of 2 NM": {"channel_nm": 2},
        "Current and noise": {"current_kn": 1, "position_noise_nm": 0.01, "velocity_noise_kn": 0.1},
    }
    envs = [
        make_batched(task, NUM_ENVS, min_targets=3, max_targets=3, **settings)
        for settings in variants.values()
        for task in ("ship", "helm")
    ]
    seconds = np.zeros((ROUND_COUNT, len(envs)))
    for round_index, index in np.ndindex(seconds.shape):
        env, elapsed = envs[index], 0.0
        env.reset(env.all_ids, range(NUM_ENVS))
        controller = env.controllers[str(env.demonstrator)](env, None)
        for _ in range(step_count := SIMULATED_SECONDS // int(env.step_seconds)):
            actions, start = controller.act(env.all_ids), time.process_time()
            env.step(actions, env.all_ids)
            elapsed += time.process_time() - start
        seconds[round_index, index] = elapsed / (step_count * NUM_ENVS)
    rows = zip(variants, 1e6 * np.median(seconds, 0).reshape(-1, 2), strict=True)
    return [[name, f"{ship:.1f}", f"{helm:.1f}"] for name, (ship, helm) in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[0.5, 2])
    with tempfile.TemporaryDirectory() as directory:
        rows = [measure_ais_file(Path(directory), size) for size in parser.parse_args().gigabytes]
        print_table(["File", "List its encounters", "Score one ship"], rows)
        print_table(["Microseconds per step", "`ship`", "`helm`"], measure_steps(Path(directory)))


if __name__ == "__main__":
    main()
