"""Real training and inference on the meta device: no tensor is misplaced, and no step waits."""

import pytest
import torch

from gtrain import Callback, Trainer
from gtrain.dataloaders import Loader, NeighborSampler
from gtrain.graph.batch import features_kept
from gtrain.inference.chunked import chunked_pass
from gtrain.kernels import resident, transfer
from gtrain.models.registry import LAYERS
from tests.devices.cases import CASES, GRAPHS, around_steps, run
from tests.devices.stand_ins import META, meta
from tests.graphs import plain_graph
from tests.training.fixtures import small_model


def in_steps(monkeypatch, case, room=1 << 30, callbacks=(), **options):
    """Return the waits of the second epoch's steps, and the number of copies that they made themselves."""
    marks = []
    with meta(monkeypatch, room) as rules:

        def mark():
            marks.append((len(rules.waits), rules.sends))

        run(case, device="meta", val_every=0, callbacks=[*callbacks, around_steps(mark, mark)], **options)
    (start, sent_before), (stop, sent) = marks
    return rules.waits[start:stop], sent - sent_before


@pytest.mark.parametrize("case", CASES)
def test_steps_neither_wait_nor_copy(monkeypatch, case):
    assert in_steps(monkeypatch, case) == ([], 0)


def test_features_that_do_not_fit_are_sent_ahead_too(monkeypatch):
    assert in_steps(monkeypatch, "plain labels", room=0) == ([], 0)


@pytest.mark.parametrize("options", [{"transforms": lambda batch: batch}, {"batch_bytes": 3000}])
def test_what_cannot_be_sent_ahead_is_sent_without_waiting(monkeypatch, options):
    waits, sends = in_steps(monkeypatch, "gat plain", **options)
    assert not waits
    assert sends


@pytest.mark.parametrize(
    "fault",
    [
        lambda state: state.loss,
        lambda state: bool(state.model.stages[0].layer.bias.isfinite().all()),
        lambda state: torch.ones(3).to(META),
    ],
)
def test_a_wait_is_noticed(monkeypatch, fault):
    assert in_steps(monkeypatch, "sage plain", callbacks=[Callback(on_batch_end=fault)])[0]


def test_the_wait_of_torchs_own_coalesce_is_noticed(monkeypatch):
    monkeypatch.setattr("gtrain.training.touched.merge_rows", lambda *_: None)
    assert set(in_steps(monkeypatch, "sage typed")[0]) == {"_coalesce"}


def test_a_misplaced_tensor_is_noticed(monkeypatch):
    monkeypatch.setattr(transfer, "_start_copy", lambda pinned, device: pinned)
    with pytest.raises(AssertionError, match="two devices"):
        in_steps(monkeypatch, "sage typed")


@pytest.mark.parametrize(("kind", "room"), [("sparse", 1 << 30), ("plain", 0), ("typed", 1 << 30)])
@pytest.mark.parametrize("name", LAYERS)
def test_inference_ends_on_the_host(monkeypatch, name, kind, room):
    graph = GRAPHS[kind]()
    model = small_model(graph, name=name, label_inputs=True, residual=True)
    loader = Loader(graph, NeighborSampler(batch_size=8), "val")
    with meta(monkeypatch, room):
        assert 0 <= Trainer(device="meta").inference(model, loader).accuracy <= 1
        logits = chunked_pass(model, graph, "val")
    assert logits.is_cpu
    assert logits.shape == (len(loader.nodes), 3)


@pytest.mark.parametrize(("room", "sent"), [(1 << 30, [(5,)]), (0, [(5, 7)])])
def test_only_an_index_is_sent_into_resident_features(monkeypatch, room, sent):
    graph = plain_graph()
    features = graph.target.features
    with meta(monkeypatch, room), features_kept(graph, META), transfer.noting() as tensors:
        assert features.take(graph.splits["val"][:5]).to(META).dense().is_meta
    assert [tensor.shape for tensor in tensors] == sent


def test_memory_bounds_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (9000, 20000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2000)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 1000)
    assert [resident.fits(size, META) for size in (5000, 5001)] == [True, False]
    with resident.bounded(3000):
        assert [resident.fits(size, META) for size in (1000, 1001)] == [True, False]
