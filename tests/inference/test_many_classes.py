import sys

import numpy as np
import pytest
from scipy.sparse import csr_array

from gtrain import load_graph
from gtrain.inference import correct_smooth, propagation
from gtrain.inference.needs import needs
from gtrain.inference.postprocess import fit_postprocessing
from gtrain.memory import limit, tables
from gtrain.models import build_model
from gtrain.runs import baselines
from tests.inference.disk import watching_memory
from tests.inference.test_postprocess import features_only, judge, propagating

MIB = 1 << 20


def with_words(nodes, classes, words):
    """Each node has its class's word and two random ones. Edges stay within a class."""
    rng, every = np.random.default_rng(0), np.arange(nodes)
    columns = np.column_stack([every % classes, rng.integers(classes, words, size=(nodes, 2))]).ravel()
    x = csr_array((np.ones(3 * nodes, np.float32), (every.repeat(3), columns)), (nodes, words))
    splits = {"train_idx": every[:-200], "val_idx": every[-200:-100], "test_idx": every[-100:]}
    edges = [every[classes:], every[:-classes]]
    return load_graph({"edge_index": edges, "x": x, "y": every % classes, **splits})


@pytest.mark.skipif(sys.platform != "linux", reason="private memory is read from /proc")
def test_5000_classes_and_many_words_stay_within_a_small_bound(monkeypatch):
    monkeypatch.setattr(propagation, "_MOST_STEPS", 1)
    monkeypatch.setattr(correct_smooth, "_CORRECT_ALPHAS", (0.9,))
    monkeypatch.setattr(baselines, "_ROUNDS", 1)
    monkeypatch.setattr(baselines, "_STEPS_OF_A_ROUND", 2)

    def after_training(graph):
        spreading, every = propagating(graph), np.arange(graph.target.count, dtype=np.int32)
        with tables.recycling():
            fit_postprocessing(
                spreading, tables.zeros(len(every), graph.num_outputs), smooth=True, calibrate=True
            )
            features_only(graph, every, spreading.judge)
            assert spreading.judge(spreading.logits(graph.splits["val"])) == 1

    after_training(with_words(600, 300, 400))  # which loads the kernels
    graph = with_words(5200, 5000, 25_000)  # a table takes 100 MiB, and a weight a word and class 480 MiB
    least = needs(build_model(graph, hidden=2), graph, MIB, spreading=True).memory
    least += baselines.weight_bytes(graph, graph.num_outputs)
    assert least < 200 * MIB
    limit.trim()
    with limit.bounded(bound := limit.used() + least), watching_memory() as seen:
        after_training(graph)
    assert max(seen) <= bound


def test_words_are_learned_through_a_hidden_layer_where_classes_are_many():
    graph = with_words(3000, 300, 2000)
    assert judge(graph, "test")(features_only(graph, graph.splits["test"], judge(graph))) > 0.9
