"""The device's samplers give the host's batches, edge for edge, so what holds for those holds for them."""

import numpy as np
import pytest
import torch

from gtrain import load_graph
from gtrain.dataloaders import Loader, NeighborSampler
from gtrain.dataloaders.device.hops import runs_on_device
from gtrain.dataloaders.device.sampling import DeviceSampler
from gtrain.dataloaders.feed import BatchSource
from gtrain.graph.device_graph import DeviceGraph
from gtrain.kernels import backend
from gtrain.models.label_inputs import hide_for_training, hide_on_device
from gtrain.models.registry import LAYERS
from tests.devices.cases import GRAPHS
from tests.graphs import plain_arrays, plain_graph, same_weights, typed_graph
from tests.training.fixtures import fit, small_model

SAMPLERS = {
    "neighbor": {"name": "neighbor", "fanouts": [3, 2], "batch_size": 8},
    "by relation": {"name": "neighbor", "fanouts": [1, 2], "per_relation": True, "batch_size": 7},
    "all": {"name": "neighbor", "fanouts": [-1, 0], "batch_size": 8},
    "labor": {"name": "labor", "fanouts": [2, 3], "batch_size": 8},
    "labor by relation": {"name": "labor", "fanouts": [1, -1], "per_relation": True, "batch_size": 8},
    "cluster": {"name": "cluster", "parts": 8, "parts_per_batch": 2},
    "full": {"name": "full", "batch_size": 9},
}
KINDS = {**GRAPHS, "edgeless": lambda: plain_graph(edges=0), "weighted": lambda: typed_graph(weighted=True)}


def both_sides(graph, sampler, device, padded, hops=2, numbers=True, hides=False):
    """Yield the device's batch and the host's, through three epochs."""
    loader = Loader(graph, sampler, seed=5)
    resolved, task = loader.task(hops, True)
    assert runs_on_device(resolved, task)
    labels = {"shown": torch.from_numpy(graph.examples.training_labels).to(device), "finish": hide_on_device}
    options = {"padded": padded, "numbers_last_hop": numbers, **(labels if hides else {})}
    options["on_host"] = lambda job: job.batch()
    source = BatchSource(DeviceSampler(DeviceGraph.of(graph, device), resolved, task, hops, **options), 0)
    with (
        loader.feed(hops, True, range(3), source=source) as ours,
        loader.feed(hops, True, range(3)) as theirs,
    ):
        for _ in range(3):
            yield from zip(ours.next_epoch()[1], theirs.next_epoch()[1], strict=True)


def real(nodes):
    count = int((nodes >= 0).sum())
    assert (nodes[count:] == -1).all()
    return nodes[:count].tolist()


@pytest.mark.parametrize("padded", [False, True], ids=["exact", "padded"])
@pytest.mark.parametrize("kind", ["plain", "weighted", "edgeless"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_batches_are_the_hosts(request, device, name, kind, padded):
    graphs = request.getfixturevalue("graphs") if device.type == "cpu" else None
    for ours, theirs in both_sides(KINDS[kind](), SAMPLERS[name], device, padded):
        assert real(ours.output_nodes) == theirs.output_nodes.tolist() and ours.count == theirs.count
        assert ours.labels[: ours.count].tolist() == theirs.labels.tolist()
        for block, host in zip(ours.blocks, theirs.blocks, strict=True):
            assert real(block.nodes) == host.nodes.tolist()
            assert block.indptr[: len(host.indptr)].tolist() == host.indptr.tolist()
            assert block.indptr[-1] == host.num_edges
            assert block.indices[: host.num_edges].tolist() == host.indices.tolist()
            assert block.edge_relations()[: host.num_edges].tolist() == host.relations.tolist()
            estimates = block.estimates(True, block.entry_rows())[: host.num_edges].tolist()
            assert estimates == pytest.approx(host.estimates(host.graph.edge_weights))
    assert graphs is None or bool(graphs.replays) == padded


def test_a_batch_past_its_capacity_is_sampled_again_whole(graphs):
    """A hub is an output node of one batch in an epoch, and has many times the edges of any other."""
    arrays = plain_arrays(nodes=400, edges=300)
    spokes = np.stack([np.arange(400), np.full(400, arrays["train_idx"][0])])
    graph = load_graph(arrays | {"edge_index": np.hstack([arrays["edge_index"], spokes])}, directed=True)
    sampler = NeighborSampler(fanouts=[-1], batch_size=20)
    pairs = list(both_sides(graph, sampler, torch.device("cpu"), padded=True, hops=1))
    assert pairs[0][0].blocks[0].num_edges < 400 < max(theirs.blocks[0].num_edges for _, theirs in pairs)
    assert all(real(ours.inputs.nodes) == theirs.input_nodes.tolist() for ours, theirs in pairs)
    assert 1 < graphs.captures < 6


@pytest.mark.parametrize("kind", ["plain", "sparse", "weighted"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_padded_batch_gives_the_hosts_logits(request, device, name, kind):
    if device.type == "cpu":
        request.getfixturevalue("graphs")
    graph = KINDS[kind]()
    model, ours = (small_model(graph, name=name, norm="batch", residual=True, input_norm="l2") for _ in "12")
    pairs = both_sides(graph, SAMPLERS["by relation"], device, True, model.hops)
    for (batch, host), _ in zip(pairs, range(6), strict=False):
        with backend.using("torch"):
            found = ours.to(device)(batch)[: batch.count].cpu()
        torch.testing.assert_close(found, model(host), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", ["sage", "gcn"])
def test_the_last_hop_needs_no_numbering(name):
    model = small_model(graph := plain_graph(weighted=True), name=name)
    for batch, host in both_sides(graph, SAMPLERS["neighbor"], torch.device("cpu"), False, numbers=False):
        with backend.using("torch"):
            found = model(batch)
        torch.testing.assert_close(found, model(host))


@pytest.mark.parametrize("kind", ["plain", "multi-label"])
@pytest.mark.parametrize("name", ["neighbor", "cluster"])
def test_only_training_labels_are_shown_and_none_that_is_scored(request, device, name, kind):
    if device.type == "cpu":
        request.getfixturevalue("graphs")
    graph, scored_at = KINDS[kind](), []
    for batch, host in both_sides(graph, SAMPLERS[name], device, padded=True, hides=True):
        scored = set(batch.output_nodes[batch.weights > 0].tolist())
        is_shown = batch.graph.examples.kind.known(batch.inputs.shown)
        shown = batch.inputs.nodes[is_shown].tolist()
        assert set(shown) == set(host.input_nodes) & set(graph.splits["train"]) - scored
        assert batch.inputs.shown[is_shown].tolist() == graph.labels[shown].tolist()
        assert len(scored) == batch.count == hide_for_training(host).count
        scored_at.append((batch.weights > 0).nonzero()[:, 0].tolist())
    assert any(places != list(range(len(places))) for places in scored_at)  # not just the first of each batch


@pytest.mark.parametrize("name", ["neighbor", "labor", "cluster"])
def test_test_labels_do_not_reach_the_weights(graphs, name):
    arrays = plain_arrays()
    changed = arrays["y"].copy()
    changed[arrays["test_idx"]] = np.arange(len(arrays["test_idx"])) % 5
    options = {"model": {"label_inputs": True}, "sampler": SAMPLERS[name], "backend": "torch", "epoch_max": 2}
    first, second = (fit(load_graph(arrays | {"y": y}), **options) for y in (arrays["y"], changed))
    assert same_weights(first.weights, second.weights) and graphs.replays
