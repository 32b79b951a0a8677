"""Real training and inference on the meta device: no tensor is misplaced, and no step waits."""

import pytest
import torch

from gtrain import Callback, Trainer
from gtrain.dataloaders import Loader, NeighborSampler
from gtrain.graph.device_graph import keep_features
from gtrain.inference.exact import chunked_pass
from gtrain.memory import resident, transfer
from gtrain.models.registry import LAYERS
from tests.dataloaders.variants import SMALL
from tests.devices.cases import CASES, GRAPHS, around_steps, run
from tests.devices.stand_ins import META, meta
from tests.graphs import plain_graph
from tests.training.fixtures import small_model


def waits_in_steps(monkeypatch, case, room=1 << 30, callbacks=(), **options):
    """Return the operations of the second epoch's steps at which a GPU would make the host wait."""
    marks = []
    with meta(monkeypatch, room) as rules:

        def mark():
            marks.append(len(rules.waits))

        run(case, device="meta", val_every=0, callbacks=[*callbacks, around_steps(mark, mark)], **options)
    return rules.waits[slice(*marks)]


@pytest.mark.parametrize("case", CASES)
def test_no_step_waits(monkeypatch, case):
    assert not waits_in_steps(monkeypatch, case, model={"embeddings": "none"})


@pytest.mark.parametrize("name", ["labor", "cluster", "ibmb_node", "ladies"])
def test_no_sampler_waits(monkeypatch, name):
    assert not waits_in_steps(
        monkeypatch, "plain labels", sampler=SMALL[name], edge_dropout=0, feature_masking=0
    )


@pytest.mark.parametrize("options", [{"transforms": lambda batch: batch}, {"batch_bytes": 3000}, {"room": 0}])
def test_no_eager_step_waits_either(monkeypatch, options):
    assert not waits_in_steps(monkeypatch, "gat plain", **options)


def test_embeddings_wait_only_to_merge_their_rows(monkeypatch):
    assert set(waits_in_steps(monkeypatch, "sage typed", callbacks=[Callback(on_batch_end=id)])) == {
        "_coalesce"
    }


@pytest.mark.parametrize(
    "fault",
    [
        lambda state: state.loss,
        lambda state: bool(state.model.stages[0].layer.bias.isfinite().all()),
        lambda state: torch.ones(3).to(META),
    ],
)
def test_a_wait_is_noticed(monkeypatch, fault):
    assert waits_in_steps(monkeypatch, "sage plain", callbacks=[Callback(on_step_end=fault)])


def test_a_misplaced_tensor_is_noticed(monkeypatch):
    monkeypatch.setattr(transfer, "start_copy", lambda pinned, device: pinned)
    with pytest.raises(AssertionError, match="two devices"):
        waits_in_steps(monkeypatch, "sage plain")


@pytest.mark.parametrize(("kind", "room"), [("sparse", 1 << 30), ("plain", 0), ("typed", 1 << 30)])
@pytest.mark.parametrize("name", LAYERS)
def test_inference_ends_on_the_host(monkeypatch, name, kind, room):
    graph = GRAPHS[kind]()
    model = small_model(graph, name=name, label_inputs=True, residual=True)
    loader = Loader(graph, NeighborSampler(batch_size=8), "val")
    with meta(monkeypatch, room):
        results = Trainer(device="meta").inference(model, loader).logits, chunked_pass(model, graph, "val")
    assert [(logits.device.type, logits.shape) for logits in results] == [("cpu", (len(loader.nodes), 3))] * 2


@pytest.mark.parametrize(("room", "sent"), [(1 << 30, [(5,)]), (0, [(5, 7)])])
def test_only_an_index_is_sent_into_resident_features(monkeypatch, room, sent):
    graph = plain_graph()
    features = graph.target.features
    with meta(monkeypatch, room):
        keep_features(graph, META)
        rows = features.take(graph.splits["val"][:5]).to(META)
        assert rows.dense().is_meta
    assert [tensor.shape for _, tensor in transfer.tensors_in(rows)] == sent


def test_memory_bounds_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (9000, 20000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2000)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 1000)
    assert [resident.fits(size, META) for size in (5000, 5001)] == [True, False]
    with resident.bounded(3000):
        assert [resident.fits(size, META) for size in (1000, 1001)] == [True, False]
