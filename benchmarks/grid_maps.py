"""Generated grid maps and their SciPy graphs, for benchmarks and tests."""

from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array, csgraph, csr_array

from rlkit.arrays import Bools


def generate_random_map(side: int, seed: int = 0, blocked: float = 0.2) -> Bools:
    """Return a map with random obstacles, keeping only its largest connected component."""
    labels, _ = ndimage.label(np.random.default_rng(seed).random((side, side)) > blocked)
    is_open: Bools = labels == np.bincount(labels[labels > 0]).argmax()
    return is_open


def generate_maze(rooms: int, seed: int = 0) -> Bools:
    """Return a maze whose corridors form a random spanning tree of `rooms` x `rooms` cells."""
    lattice = build_grid_graph(np.ones((rooms, rooms), bool))
    lattice.data += np.random.default_rng(seed).random(lattice.nnz)
    sources, targets = csgraph.minimum_spanning_tree(lattice).nonzero()
    is_open = np.zeros((2 * rooms - 1,) * 2, bool)
    is_open[::2, ::2] = True
    is_open[sources // rooms + targets // rooms, sources % rooms + targets % rooms] = True
    return is_open


def write_map(path: Path, is_open: Bools) -> Path:
    rows = ["".join(row) for row in np.where(is_open, ".", "@")]
    path.write_text(
        "type octile\nheight {}\nwidth {}\nmap\n".format(*is_open.shape) + "\n".join(rows)
    )
    return path


def write_scenario(
    path: Path, is_open: Bools, pairs: int, seed: int = 0
) -> tuple[Path, list[int], list[int]]:
    """Write random pairs. Return `path`, and the starts and goals as `build_grid_graph` nodes."""
    height, width = is_open.shape
    starts, goals = np.random.default_rng(seed).choice(np.flatnonzero(is_open), (2, pairs)).tolist()
    rows = [
        f"0\tfloor.map\t{width}\t{height}\t{a % width}\t{a // width}\t{b % width}\t{b // width}\t0"
        for a, b in zip(starts, goals, strict=True)
    ]
    path.write_text("version 1\n" + "\n".join(rows))
    return path, starts, goals


def build_grid_graph(is_open: Bools, diagonal: bool = False) -> csr_array:
    """Return the weighted adjacency matrix, in which cell X,Y is node `Y * width + X`."""
    nodes = np.arange(is_open.size).reshape(is_open.shape)
    horizontal, vertical = is_open[:, :-1] & is_open[:, 1:], is_open[:-1] & is_open[1:]
    edges = [
        (nodes[:, :-1][horizontal], nodes[:, 1:][horizontal], 1.0),
        (nodes[:-1][vertical], nodes[1:][vertical], 1.0),
    ]
    if diagonal:
        square = horizontal[:-1] & horizontal[1:]
        edges.append((nodes[:-1, :-1][square], nodes[1:, 1:][square], 2**0.5))
        edges.append((nodes[:-1, 1:][square], nodes[1:, :-1][square], 2**0.5))
    sources, targets, costs = np.hstack([np.broadcast_arrays(*edge) for edge in edges])
    graph = coo_array(
        (costs, (sources.astype(np.int32), targets.astype(np.int32))), shape=(is_open.size,) * 2
    )
    return (graph + graph.T).tocsr()
