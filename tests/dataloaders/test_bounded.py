"""Samplers' preparations under a memory bound."""

import sys

import numpy as np
import pytest

from gtrain import InputError
from gtrain.dataloaders import Loader, cache
from gtrain.memory import limit, spill
from tests.dataloaders.variants import SMALL, epoch
from tests.graphs import plain_graph, typed_graph

PREPARED = {
    name: SMALL[name] for name in ("cluster", "saint", "shadow", "ibmb_node", "ibmb_batch", "ibmb_random")
}
PREPARED["saint by nodes"] = {"name": "saint", "method": "node", "batch_size": 8, "coverage": 5}


@pytest.mark.parametrize("name", PREPARED)
def test_batches_are_the_same_with_every_array_on_disk(name, monkeypatch, tmp_path):
    graph, spilled, on_disk = typed_graph(directed=True, weighted=True), [], spill.on_disk
    expected = epoch(Loader(graph, PREPARED[name], seed=0))
    monkeypatch.setattr(limit, "fits", lambda size: False)
    monkeypatch.setattr(spill, "on_disk", lambda *given: spilled.append(given) or on_disk(*given))
    monkeypatch.setenv("GTRAIN_CACHE", str(tmp_path))
    assert epoch(Loader(graph, PREPARED[name], seed=0)) == expected and spilled


@pytest.mark.parametrize("name", [*PREPARED, "full"])
def test_a_preparation_with_no_room_is_refused_with_the_amount(name):
    loader = Loader(plain_graph(), PREPARED.get(name, name))
    with limit.bounded(1 << 20), pytest.raises(InputError, match=r"needs memory=\d+MiB or more"):
        loader.prepare(2, training=True)


@pytest.mark.skipif(sys.platform != "linux", reason="private memory is read from /proc")
def test_cached_arrays_take_no_private_memory():
    before = limit.used()
    for _ in ("made", "found"):
        arrays = cache.cached({}, lambda: {"a": np.ones(48 << 20, np.uint8)})
        assert arrays["a"].sum() == 48 << 20 and limit.used() - before < 16 << 20
