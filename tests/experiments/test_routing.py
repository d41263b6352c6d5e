import itertools

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import csgraph

import rlkit
from benchmarks.grid_maps import (
    build_grid_graph,
    generate_maze,
    generate_random_map,
    write_map,
    write_scenario,
)
from rlkit import InputError
from rlkit.envs.warehouse.picking import find_best_order
from rlkit.experiments.tools.routing import Router, compute_scenario_costs
from rlkit.experiments.zone_study import ZoneStudy, study_claims
from tests.support import ROOT

MOVING_AI = ROOT.parent / "shared/data/warehouse"
ROOM = "type octile\nheight 3\nwidth 5\nmap\n.....\n.@@@.\n.....\n"


def write_file(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def test_zone_study_claims_hold_on_1000_seeds():
    by_f, by_k = "EIJFBCG", "EIJKLHG"
    no_bonus, *through_k = study_claims(range(1000)).values()
    assert no_bonus.keys() == {by_f, by_k}
    assert min(no_bonus.values()) > 400
    assert all(routes == {by_k: 1000} for routes in through_k)


def test_zone_study_converges_to_closed_form():
    table = ZoneStudy(updates=20_000).q_tables("G", [0])[0]
    goal_value = 1000 / (1 - 0.75)
    assert table[6, 6] == pytest.approx(goal_value)
    assert table[2, 6] == pytest.approx(1 + 0.75 * goal_value)
    assert table[4, 8] == pytest.approx((1 - 0.75**6) / 0.25 + 0.75**6 * goal_value)
    assert np.count_nonzero(table) == 25


def test_cyclic_policy_returns_no_route():
    assert ZoneStudy({"JK": 2000}).routes("EG", range(20)) == [None] * 20
    assert ZoneStudy(updates=0).routes("EG", [0]) == [None]


@pytest.mark.skipif(not MOVING_AI.exists(), reason="needs the Moving AI files in ../shared/data")
@pytest.mark.parametrize("name", ["warehouse-10-20-10-2-1", "random-32-32-20"])
def test_moving_ai_scenario_costs_match_published(name, cli):
    layout, scenario = MOVING_AI / f"{name}.map", MOVING_AI / f"{name}-random-1.scen"
    *_, x, y, goal_x, goal_y, published = np.loadtxt(scenario, skiprows=1, usecols=range(2, 9)).T
    costs = cli("route", layout, "--scen", scenario, "--diagonal", "--json").json["costs"]
    np.testing.assert_allclose(costs, published, rtol=0, atol=1e-6)

    is_open = np.array([list(row) for row in layout.read_text().split()[7:]]) == "."
    starts, goals = (np.int64(b * is_open.shape[1] + a) for a, b in ((x, y), (goal_x, goal_y)))
    four_way = csgraph.dijkstra(build_grid_graph(is_open), indices=starts)[np.arange(len(x)), goals]
    assert cli("route", layout, "--scen", scenario, "--json").json["costs"] == four_way.tolist()


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize(
    "is_open", [generate_maze(100), generate_random_map(222), np.ones((5, 9), bool)], ids=len
)
def test_generated_maps_match_dijkstra(is_open, diagonal, tmp_path):
    scenario, starts, goals = write_scenario(tmp_path / "s", is_open, 20)
    costs = compute_scenario_costs(
        write_map(tmp_path / "f.map", is_open), scenario, diagonal=diagonal
    )
    expected = csgraph.dijkstra(build_grid_graph(is_open, diagonal), indices=starts)[
        range(20), goals
    ]
    np.testing.assert_allclose(costs, expected, rtol=1e-12)


AISLES = st.lists(
    st.tuples(
        st.integers(0, 7),
        st.integers(0, 7),
        st.sampled_from([0, 0, 1, 1, 2.5, 1e-9, 7, 1e9]),
        st.booleans(),
        st.sampled_from([False, False, False, True]),
    ),
    min_size=4,
    max_size=25,
)


def write_edge_list(directory, aisles):
    """Return the file's path, the adjacency matrix, and SciPy's all-pairs shortest costs."""
    moves = np.full((8, 8), np.inf)
    for source, target, cost, one_way, closed in aisles:
        for pair in [] if closed else [(source, target), (target, source)][: 2 - one_way]:
            moves[pair] = min(moves[pair], cost)
    rows = [*aisles, *((node, node, 1, False, False) for node in range(8))]
    text = "from,to,cost,one_way,closed\n" + "\n".join(",".join(map(str, row)) for row in rows)
    graph = csgraph.csgraph_from_dense(moves, null_value=np.inf)
    return write_file(directory / "floor.csv", text), moves, csgraph.dijkstra(graph)


@given(AISLES)
def test_random_directed_graphs_match_dijkstra(tmp_path_factory, aisles):
    path, moves, shortest = write_edge_list(tmp_path_factory.mktemp("graph"), aisles)
    for start, goal in itertools.product(range(8), repeat=2):
        if np.isinf(shortest[start, goal]):
            with pytest.raises(InputError, match=f"{goal} is unreachable from {start}"):
                rlkit.route(path, str(start), str(goal))
            continue
        result = rlkit.route(path, str(start), str(goal))
        visited = np.array(result.route, int)
        assert (visited[0], visited[-1]) == (start, goal)
        assert result.cost == pytest.approx(shortest[start, goal], rel=1e-12)
        assert result.cost == pytest.approx(moves[visited[:-1], visited[1:]].sum(), rel=1e-12)


@given(AISLES, st.lists(st.integers(1, 3), min_size=1, max_size=6))
def test_pick_order_matches_brute_force(tmp_path_factory, aisles, priorities):
    directory = tmp_path_factory.mktemp("picks")
    path, _, shortest = write_edge_list(
        directory, aisles + [(k, k + 1, 3, True, False) for k in range(7)]
    )
    picks = write_file(
        directory / "p",
        "location,priority\n" + "".join(f"{k},{p}\n" for k, p in enumerate(priorities, 1)),
    )
    tours = [
        (0, *order, 7)
        for order in itertools.permutations(range(1, len(priorities) + 1))
        if [priorities[k - 1] for k in order] == sorted(priorities)
    ]
    best = min(shortest[tour[:-1], tour[1:]].sum() for tour in tours)
    if np.isinf(best):
        with pytest.raises(InputError, match="unreachable"):
            rlkit.route(path, "0", "7", picks=picks)
    else:
        result = rlkit.route(path, "0", "7", picks=picks)
        assert result.cost == pytest.approx(best)
        assert tuple(map(int, result.stops)) in tours


def test_heuristic_order_matches_exact_order_above_limit(monkeypatch):
    rng = np.random.default_rng(0)
    points = rng.random((19, 2))
    costs = np.linalg.norm(points - points[:, None], axis=2) * rng.uniform(1, 1.3, (19, 19))
    groups = [[0], list(range(1, 18)), [18]]
    heuristic_order = find_best_order(costs, groups)
    monkeypatch.setattr("rlkit.envs.warehouse.picking.MAX_EXACT_STOPS", 17)
    assert heuristic_order == find_best_order(costs, groups)


def test_picks_on_one_way_ring_take_one_lap(cli, tmp_path):
    ring = "".join(f"n{k},n{(k + 1) % 90},yes\n" for k in range(90))
    write_file(tmp_path / "ring.csv", "from,to,one_way\n" + ring)
    write_file(tmp_path / "picks.csv", "location\n" + "".join(f"N{k}\n" for k in range(89, 0, -2)))
    result = cli(
        "route", "ring.csv", "--from", "n0", "--to", "n0", "--picks", "picks.csv", "--json"
    ).json
    assert (result["cost"], len(result["stops"])) == (90, 47)


def test_route_visits_via_and_writes_figure(cli, tmp_path):
    result = cli("route", "zones12", "--from", "e", "--to", "G", "--via", "K", "--json").json
    assert result == {"route": list("EIJKLHG"), "cost": 6, "stops": list("EKG")}
    write_file(tmp_path / "room.map", ROOM)
    write_file(tmp_path / "names.csv", "from,to\n$\\bad$,b\nb,c\nx,y")
    write_file(tmp_path / "picks.csv", "Location\n4,2\n(4; 0)\n")
    for arguments in (
        "zones12 --from A --to A",
        "room.map --from 0,0 --to 0,2 --picks picks.csv",
        "names.csv --from $\\bad$ --to c",
    ):
        assert cli("route", *arguments.split(), "--picture", "route.png").status == 0
        assert len(Image.open(tmp_path / "route.png").getcolors(10**6)) > 20


@pytest.mark.parametrize(
    ("override", "forward_cost", "backward_cost"),
    [("0,0;4,0;;yes;", 4, 8), ("1,0;3,0;;;x", 8, 8), ("0,0;4,0;6,5;;", 6.5, 6.5)],
)
def test_aisle_overrides_set_direction_closure_and_cost(
    override, forward_cost, backward_cost, tmp_path
):
    room = write_file(tmp_path / "room.map", ROOM)
    aisles = write_file(tmp_path / "aisles.csv", "from;to;cost;one_way;closed\n" + override)
    assert rlkit.route(room, "0,0", "4,0", aisles=aisles).cost == forward_cost
    assert rlkit.route(room, "4,0", "0,0", aisles=aisles).cost == backward_cost


def test_avoided_cell_blocks_diagonal_moves(tmp_path):
    square = write_file(tmp_path / "square.map", "...\n...\n...")
    assert rlkit.route(square, "0,0", "2,2", diagonal=True).cost == pytest.approx(2 * 2**0.5)
    assert rlkit.route(square, "0,0", "2,2", diagonal=True, avoid=["1,1"]).cost == 4


def test_corrupt_q_table_fails_verification():
    router = Router(gym.make("rlkit/Warehouse-v0").unwrapped.floor)
    router.find_leg(4, 6)
    router.learner.best_moves[9] = router.floor.find_moves([9, 8])[0]
    with pytest.raises(RuntimeError, match="failed verification"):
        router.extract_route(4)


@pytest.mark.parametrize(
    ("name", "text", "arguments", "message"),
    [
        ("a.map", ROOM, "--from 1,1 --to 0,0", "--from: the cell 1,1 is blocked"),
        ("a.map", ROOM, "--from 0,0 --to 5,0", "--to: the cell 5,0 is out of range"),
        ("a.map", ROOM, "--from 0,0 --to -1,0", "out of range"),
        ("a.map", ROOM, "--from 0,0 --to dock", "'dock' is unknown"),
        ("a.map", ROOM, "--from 0,0 --to 4,0 --avoid 4,0", "4,0 is unreachable from 0,0"),
        ("a.map", ".@.", "--from 0,0 --to 2,0", "2,0 is unreachable from 0,0"),
        ("a.map", ".@\n@.", "--from 0,0 --to 1,1 --diagonal", "unreachable"),
        (
            "a.map",
            ROOM + "....",
            "--from 0,0 --to 1,0",
            "a.map, line 8: got 4 cells; expected 5",
        ),
        ("a.map", ROOM + ".....", "--from 0,0 --to 1,0", "the header has height 3"),
        ("a.map", "..#", "--from 0,0 --to 1,0", "line 1: '#' is not a valid cell"),
        ("a.map", "", "--from 0,0 --to 1,0", "contains no map"),
        ("a.map", ROOM, "--scen a.map", "a.map, line 1: expected bucket"),
        ("a.map", ROOM, "--from 0,0", "Expected --from and --to"),
        ("a.csv", "from,to,cost\na,b,-1", "--from a --to b", "line 2: cost = '-1' is negative"),
        ("a.csv", "from,to,cost\na,b,1\nb,c,", "--from a --to b", "line 3: cost is empty"),
        ("a.csv", "from,to\nDock,b\ndock,c", "--from b --to c", "differ only in letter case"),
        ("a.csv", "from,to\nA,b\nA 2,b\nA.,c", "--from b --to c", "line 4: 'A.' and 'A' differ"),
        ("a.csv", "from,to\ndock,b", "--from dok --to b", "Did you mean 'dock'?"),
        ("a.csv", "from,to\na,b", "--from a --to b --diagonal", "need a .map"),
        (
            "a.csv",
            "from,to,location\na,b,c",
            "--from a --to b --picks a.csv",
            "line 2: the location 'c'",
        ),
    ],
)
def test_route_command_rejects_invalid_input(name, text, arguments, message, cli, tmp_path):
    status, out, err = cli(
        "route", write_file(tmp_path / name, text).name, *arguments.split(), "--json"
    )
    assert (status, out) == (2, "")
    assert message in err


def test_env_masks_invalid_actions_and_returns_move_costs(tmp_path):
    floor = write_file(
        tmp_path / "f.csv", "from,to,cost,one_way\na,b,2,\na,c,5,\na,d,1,1\nb,c,1,\na,e,1,"
    )
    env = gym.make("rlkit/Warehouse-v0", layout=floor, goal="c")
    assert env.action_space.n == 3
    assert {env.reset(seed=seed)[0] for seed in range(30)} == {0, 1, 4}
    assert env.reset(options={"start": "a"})[1]["action_mask"].tolist() == [1, 1, 1]
    steps = [env.step(action) for action in (0, 2, 1)]
    assert [step[:3] for step in steps] == [(1, -2, False), (1, -5, False), (2, -1, True)]
    assert steps[0][4]["action_mask"].tolist() == [1, 1, 0]
    assert steps[2][4]["is_success"]
    with pytest.raises(InputError, match="unreachable from d"):
        env.reset(options={"start": "d"})
    with pytest.raises(InputError, match="0 <= action < 3"):
        env.step(3)


def test_warehouse_q_learns_shortest_path_costs(tmp_path):
    layout = write_map(tmp_path / "f.map", generate_maze(5))
    overrides = {"env.layout": layout, "env.goal": "8,8"}
    run = rlkit.train(
        "warehouse-q", steps=40_000, out=tmp_path / "r", overrides=overrides, progress=False
    )
    costs = csgraph.dijkstra(build_grid_graph(generate_maze(5)), indices=80)[
        generate_maze(5).ravel()
    ]
    values = rlkit.load(run).q_values(np.arange(len(costs))).max(1)
    np.testing.assert_array_equal(values[:-1], -costs[:-1])


def test_env_excludes_one_way_dead_ends(tmp_path):
    layout = write_file(tmp_path / "f.csv", "from,to,cost,one_way\na,b,5,\nb,g,5,\na,z,1,yes")
    overrides = {"env.layout": layout, "agent.learning_rate": 0.5}
    run = rlkit.train("warehouse-q", out=tmp_path / "r", overrides=overrides, progress=False)
    np.testing.assert_allclose(rlkit.load(run).q_values(np.arange(2)).max(1), [-10, -5])
