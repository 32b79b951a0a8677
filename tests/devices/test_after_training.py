"""Correct and Smooth, calibration and the baselines on the meta device, and on a GPU."""

import pytest
import torch

from gtrain.inference.correct_smooth import CorrectAndSmooth
from gtrain.inference.metrics import ValidationScores, evaluate
from gtrain.inference.postprocess import Postprocessing, fit_postprocessing
from gtrain.inference.propagation import PropagationBaseline
from gtrain.inference.spreading import LabelPropagation
from gtrain.memory import resident, tables
from gtrain.report.details import report_details
from tests.devices.stand_ins import META, meta
from tests.graphs import plain_graph, typed_graph
from tests.inference.test_postprocess import communities, features_only, judge, noisy_logits


def after_training(graph, logits, device, monitor="accuracy"):
    test, val = graph.splits["test"], ValidationScores(graph, graph.splits["val"], monitor)
    propagation = PropagationBaseline(LabelPropagation(graph, device), val)
    logits = tables.moved(logits, propagation.spreader.device)
    _, final = fit_postprocessing(propagation, logits, smooth=True, calibrate=True)
    report_details(graph, test, final)
    found = [tables.taken(final, test), propagation.logits(test), features_only(graph, test, val, device)]
    return found, [evaluate(graph, test, rows).accuracy for rows in found]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("room", "device"), [(1 << 30, META), (1000, tables.HOST)], ids=["room", "no room"])
def test_no_tensor_is_misplaced_and_the_host_stands_in_without_room(monkeypatch, multi_label, room, device):
    monkeypatch.setattr("gtrain.runs.baselines._STEPS_OF_A_ROUND", 1)
    graph = typed_graph(multi_label=multi_label, weighted=True)
    with meta(monkeypatch, room):
        found, _ = after_training(graph, noisy_logits(graph, 1), META, "roc_auc" if multi_label else "loss")
    assert [rows.device for rows in found] == [device] * 3


def test_no_iteration_waits_for_the_device(monkeypatch):
    monkeypatch.setattr("gtrain.runs.baselines._ROUNDS", 1)
    graph = plain_graph(weighted=True)
    logits, val = torch.empty(graph.target.count, 3, device=META), graph.splits["val"]
    with meta(monkeypatch) as rules:
        for array in (graph.indptr, graph.indices, graph.edge_weights, graph.target.features.table):
            resident.copy_of(array, META)  # as training leaves them
        rules.waits.clear()
        Postprocessing(CorrectAndSmooth(0.9, 1.0, 0.5)).apply(LabelPropagation(graph, META), logits)
        features_only(graph, val, judge(graph).sample(0), META)
        assert rules.waits == []
        graph.examples.kind.fit_temperature(tables.taken(logits, val), graph.labels[val])
        assert len(rules.waits) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("multi_label", [False, True])
def test_a_gpu_answers_as_the_host_does(multi_label, recwarn):
    graph = communities(multi_label=multi_label)
    logits = noisy_logits(graph, 1)
    expected, scores = after_training(graph, logits, tables.HOST)
    found, on_gpu = after_training(graph, logits, torch.device("cuda"))
    assert all(rows.is_cuda for rows in found)
    torch.testing.assert_close([rows.cpu() for rows in found[:2]], expected[:2], atol=0.02, rtol=0.01)
    assert on_gpu == pytest.approx(scores, abs=0.03)
    assert not recwarn.list
