"""Wide tables take shortcuts, which must change nothing."""

import numpy as np
import pytest

from gtrain import InputError, load_graph
from gtrain.memory import limit
from gtrain.readers.align import load_like
from gtrain.readers.columns import numbers
from gtrain.readers.schema import Schema
from gtrain.readers.tables import delimited
from tests.readers.helpers import features_of, told, write

pd = pytest.importorskip("pandas")

COUNT = 30
RNG = np.random.default_rng(0)
KINDS = {
    "x{}": lambda: RNG.normal(size=COUNT).round(3),
    "count{}": lambda: RNG.integers(0, 5, COUNT),
    "flag{}": lambda: RNG.integers(0, 2, COUNT),
    "gaps{}": lambda: np.where(RNG.random(COUNT) < 0.2, np.nan, RNG.random(COUNT)),
    "tail{}": lambda: RNG.pareto(0.3, COUNT).clip(0, 1e9),
    "same{}": lambda: np.full(COUNT, 0.5),
    "row{}": lambda: RNG.permutation(COUNT),
    "shop{}_id": lambda: RNG.integers(0, 3, COUNT),
    "code{}": lambda: RNG.choice(["01", "02"], COUNT),
}
COLUMNS = {name.format(n): make() for name, make in KINDS.items() for n in range(9)}
NODES = pd.DataFrame({"id": range(COUNT), "label": RNG.choice(["a", "b"], COUNT), **COLUMNS})


@pytest.mark.parametrize("saving", [{}, {"na_rep": "NA", "quoting": 2}, {"sep": ";", "decimal": ","}])
def test_the_shortcuts_give_the_same_graph(saving, tmp_path, monkeypatch):
    write(tmp_path, nodes_csv=NODES.to_csv(index=False, **saving), edges_csv="src,dst\n0,1\n")
    monkeypatch.setattr(delimited, "_TOO_WIDE_FOR_ARROW", 10)
    monkeypatch.setattr(delimited, "_BLOCK", 5000)
    quick = load_graph(tmp_path)
    assert features_of(load_like(Schema.of(quick), tmp_path).graph).tolist() == features_of(quick).tolist()
    monkeypatch.undo()
    monkeypatch.setattr(numbers, "_WIDE", 1000)
    slow = load_graph(tmp_path)
    assert (told(quick), quick.target.encoders) == (told(slow), slow.target.encoders)


def test_a_wide_table_is_parsed_in_few_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(
        numbers, "plain_numbers", lambda v, own=numbers.plain_numbers: calls.append(1) or own(v)
    )
    monkeypatch.setattr("gtrain.readers.columns.encoders.read_marked", None)
    x = RNG.normal(size=(COUNT, 1000))
    nodes = pd.concat([NODES[["id", "label"]], pd.DataFrame(x)], axis=1)
    graph = load_graph({"nodes": nodes, "edges": pd.DataFrame({"src": [0], "dst": [1]})})
    np.testing.assert_allclose(features_of(graph), (x - x.mean(axis=0)) / x.std(axis=0), atol=1e-5)
    assert len(calls) < 10


def test_more_columns_than_the_bound_has_room_for(tmp_path):
    rows = [["id", "label", *range(2, 90_000)], ["a", "x", *[1] * 89_998]]
    write(tmp_path, nodes_csv=rows, edges_csv="src,dst\na,a\n")
    with pytest.raises(InputError, match="Reading the 90,000 columns"):
        load_graph(tmp_path, memory=limit.used() + (200 << 20))
