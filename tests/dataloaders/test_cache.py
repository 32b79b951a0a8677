import logging
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numba.core import event

from gtrain.dataloaders import Loader, cache, node_sets
from tests.dataloaders.variants import SMALL, epoch
from tests.graphs import plain_graph, typed_graph

FIXED = [SMALL[name] for name in ("ibmb_node", "ibmb_batch", "ibmb_random")] + [
    {"name": "cluster", "parts": 5}
]
each_fixed = pytest.mark.parametrize("sampler", FIXED, ids=lambda sampler: sampler["name"])


def files():
    return sorted(Path(os.environ["GTRAIN_CACHE"]).rglob("*.npy"))


def first_epoch(graph, sampler, nodes="train", **options):
    return epoch(Loader(graph, sampler, nodes, **{"seed": 0, "hops": 2, **options}))


@each_fixed
@pytest.mark.parametrize("make", [plain_graph, typed_graph])
def test_fixed_batches_are_built_once(sampler, make, monkeypatch):
    built = first_epoch(make(), sampler)
    monkeypatch.delattr(node_sets, "_packed")
    assert first_epoch(make(), sampler) == built
    monkeypatch.setattr(node_sets, "_MOST_KEPT_BYTES", 0)
    assert first_epoch(make(), sampler) == built


@each_fixed
def test_fixed_batches_are_views_of_one_array(sampler):
    blocks = [block for batch in Loader(plain_graph(), sampler) for block in batch.blocks]
    assert len(blocks) > 4 and len({id(block.indices.base) for block in blocks}) == 1


@pytest.mark.parametrize("name", ["cluster", "saint", "shadow", "ibmb_node", "ibmb_batch", "ibmb_random"])
def test_nothing_is_taken_from_another_graph_or_other_settings(name, monkeypatch, tmp_path):
    graph, sampler = plain_graph(weighted=True), SMALL[name]
    other = {"cluster": {"parts": 4}, "saint": {"coverage": 3}}.get(name, {"restart": 0.9})
    jobs = [
        lambda: first_epoch(graph, sampler),
        lambda: first_epoch(graph, sampler | other),
        lambda: first_epoch(graph, sampler, hops=3),
        lambda: first_epoch(graph, sampler, seed=1),
        lambda: first_epoch(graph, sampler, inductive=True),
        lambda: first_epoch(graph, sampler, "val"),
        lambda: first_epoch(graph, sampler, graph.splits["train"]),
        lambda: first_epoch(replace(graph, splits=plain_graph(1).splits), sampler),
        lambda: first_epoch(replace(graph, edge_weights=graph.edge_weights**4), sampler),
        lambda: first_epoch(graph.keep_edges(np.arange(graph.num_edges) % 4 > 0), sampler),
    ]
    for number, (job, shared) in enumerate([(job, job()) for job in jobs]):
        monkeypatch.setenv("GTRAIN_CACHE", str(tmp_path / str(number)))
        assert job() == shared


def flip_a_byte(content):
    return content[:-99] + bytes([content[-99] ^ 1]) + content[-98:]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:-40], flip_a_byte])
def test_a_damaged_file_is_made_anew(damage, caplog):
    arrays = {"a": np.arange(100)}
    cache.cached({}, lambda: arrays)
    (path,) = files()
    path.write_bytes(damage(path.read_bytes()))
    assert np.array_equal(cache.cached({}, lambda: arrays)["a"], arrays["a"]) and "damaged" in caplog.text
    assert np.array_equal(cache.cached({}, None)["a"], arrays["a"])


def test_a_file_under_another_name_is_not_trusted():
    for key in (1, 2):
        cache.cached({"key": key}, lambda key=key: {"a": np.array(key)})
    first, second = files()
    first.write_bytes(second.read_bytes())
    assert [cache.cached({"key": k}, lambda k=k: {"a": np.array(k)})["a"] for k in (1, 2)] == [1, 2]


def test_a_folder_that_cannot_be_written_costs_only_time(monkeypatch, tmp_path):
    expected = first_epoch(plain_graph(), "ibmb_node")
    (tmp_path / "file").touch()
    monkeypatch.setenv("GTRAIN_CACHE", str(tmp_path / "file"))
    assert first_epoch(plain_graph(), "ibmb_node") == expected


def test_a_nearly_full_disk_is_left_to_the_run(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "gtrain")
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=3 << 20))
    assert cache.cached({}, lambda: {"a": np.ones(2 << 20, np.uint8)})["a"].sum() == 2 << 20
    assert not files() and "takes 3MiB" in caplog.text


def test_the_least_recently_used_files_make_room(monkeypatch):
    made = []

    def use(key):
        cache.cached({"key": key}, lambda: made.append(key) or {"a": np.zeros(1000)})
        for path in files():
            os.utime(path, (0, path.stat().st_mtime - 100))

    monkeypatch.setattr(cache, "_MOST_BYTES", 30_000)
    for key in "abacab":
        use(key)
    assert made == ["a", "b", "c", "b"] and len(files()) == 2


def test_a_hit_reports_the_time_of_making_it_with_no_cache(monkeypatch):
    now = [0.0]

    def slowly(seconds, inner=dict):
        inner()
        now[0] += seconds
        return {}

    def use(key):
        return cache.cached({"key": key}, lambda: slowly(3, lambda: cache.cached({}, lambda: slowly(10))))

    monkeypatch.setattr(cache.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(cache, "_savings", [])
    assert [(use(key), cache.seconds_saved()) for key in "abb"] == [({}, 0), ({}, 10), ({}, 23)]


def test_compiling_is_not_counted_as_making(monkeypatch):
    now = [0.0]

    def make():
        with event.trigger_event("numba:compiler_lock"):
            now[0] += 20
        now[0] += 3
        return {}

    monkeypatch.setattr(cache.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(event, "timer", lambda: now[0])
    monkeypatch.setattr(cache, "_savings", [])
    for _ in range(2):
        cache.cached({}, make)
    assert cache.seconds_saved() == 3
