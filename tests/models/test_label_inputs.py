from dataclasses import replace

import numpy as np
import pytest
import torch

from gtrain import InputError, Trainer, chunked_pass, load_graph
from gtrain.dataloaders import FullSampler, Loader, NeighborSampler
from gtrain.models import build_model, label_inputs
from tests.graphs import plain_arrays, plain_graph, typed_graph
from tests.reference import reference_logits, scrambled

GRAPHS = {
    "dense": plain_graph(directed=False),
    "sparse": plain_graph(directed=False, sparse=True),
    "featureless": load_graph(plain_arrays() | {"x": None}),
    "multi-label": typed_graph(multi_label=True),
}
graphs = pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)


def relabelled(graph, nodes):
    labels = graph.labels.copy()
    labels[nodes] = 1 - labels[nodes] if graph.multi_label else (labels[nodes] + 1) % 3
    return replace(graph, labels=labels)


@graphs
def test_held_out_nodes_see_the_training_labels_and_no_others(graph):
    model, val = scrambled(build_model(graph, hidden=8, label_inputs=True)), graph.splits["val"]
    logits = chunked_pass(model, graph)
    torch.testing.assert_close(logits[val], reference_logits(model, graph)[val], atol=1e-4, rtol=1e-4)
    assert torch.equal(chunked_pass(model, relabelled(graph, [*val, *graph.splits["test"]])), logits)


@graphs
def test_no_training_node_is_scored_while_it_sees_its_label(graph):
    model, trainer = scrambled(build_model(graph, hidden=8, label_inputs=True)), Trainer()

    def both_ways(graph):
        sampled = trainer.inference(model, Loader(graph, FullSampler(batch_size=4), "train", prefetch=0))
        return torch.stack([chunked_pass(model, graph, "train"), sampled.logits])

    before = both_ways(graph)
    for row, node in list(enumerate(graph.splits["train"]))[::4]:
        after = both_ways(relabelled(graph, [node]))
        assert torch.equal(after[:, row], before[:, row])
        torch.testing.assert_close(chunked_pass(model, graph, [node])[0], before[0, row])
    assert not torch.equal(both_ways(relabelled(graph, graph.splits["train"])), before)


@graphs
@pytest.mark.parametrize("sampler", [FullSampler(), NeighborSampler(batch_size=3)], ids=["full", "neighbor"])
def test_training_scores_only_hidden_labels_and_shows_some(graph, sampler):
    batch = label_inputs.hide_for_training(next(iter(Loader(graph, sampler))))
    targets = batch.input_nodes[batch.input_nodes < graph.target.count]
    shown = targets[np.diff(label_inputs.LabelColumns(4, None).shown(batch.inputs, targets).indptr) > 0]
    scored = batch.output_nodes[batch.scored]
    assert len(shown) >= len(scored) > 0
    assert set(shown) == set(targets) & set(graph.splits["train"]) - set(scored)


def test_labels_spread_where_features_tell_nothing():
    rng = np.random.default_rng(0)
    y = np.repeat(rng.integers(3, size=40), 10)
    src = np.arange(400).repeat(4)
    arrays = {"edge_index": [src, src // 10 * 10 + rng.integers(10, size=1600)], "x": np.ones(400), "y": y}
    graph, scores = load_graph(arrays), {}
    for shown in (False, True):
        model = build_model(graph, hidden=16, label_inputs=shown, dropout=0)
        Trainer(epoch_max=30, lr=0.02).train(model, Loader(graph, "full"))
        scores[shown] = Trainer().full_graph_inference(model, graph)["test"].accuracy
    assert scores[False] < 0.6
    assert scores[True] > 0.9


@pytest.mark.parametrize("sparse", [False, True])
def test_a_label_is_sized_by_the_training_features_and_saved_with_the_weights(sparse):
    graph, other = plain_graph(sparse=sparse), plain_graph(seed=1, sparse=sparse)
    x = graph.target.features.densified()[graph.splits["train"]]
    model, loaded = (build_model(g, label_inputs=True) for g in (graph, other))
    assert model.encoder.labels.size == pytest.approx(2 * x.square().sum(dim=1).mean().sqrt().item())
    assert loaded.encoder.labels.size != model.encoder.labels.size
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(chunked_pass(loaded, graph), chunked_pass(model, graph))


@graphs
def test_in_a_loop_of_ones_own_no_output_node_sees_its_label(graph):
    model = scrambled(build_model(graph, hidden=8, label_inputs=True)).eval()

    def first_batch(graph):
        return next(iter(Loader(graph, FullSampler(batch_size=4), "train", seed=0)))

    outputs = first_batch(graph).output_nodes
    others, before = np.setdiff1d(graph.splits["train"], outputs), model(first_batch(graph))
    assert torch.equal(model(first_batch(relabelled(graph, outputs))), before)
    assert not torch.equal(model(first_batch(relabelled(graph, others))), before)


def test_a_training_label_that_has_no_column_is_refused():
    model = build_model(plain_graph(), label_inputs=True)
    with pytest.raises(InputError, match="training nodes of the class '3'"):
        model.check_fits(plain_graph(classes=4))
