"""The path that a GPU takes, with real numbers, on a CPU whose copies land as late as a stream's may."""

import numpy as np
import pytest
import torch

from gtrain import InputError
from gtrain.dataloaders import BackgroundGenerator, Loader, NeighborSampler
from gtrain.graph.batch import targets
from gtrain.kernels import backend, streams, transfer
from gtrain.models.label_inputs import hide_outputs
from gtrain.models.sending import Sender
from gtrain.ranks import Ranks
from gtrain.training.row_adam import RowAdam
from gtrain.training.touched import coalesced
from gtrain.training.window import DivergedError
from tests.devices.cases import GRAPHS, RANDOM, REPEATABLE, run
from tests.devices.stand_ins import Late, Stream
from tests.graphs import same_weights
from tests.training.fixtures import BrokenOffError, break_off, noting, small_model, without_timings

CPU = torch.device("cpu")


@pytest.fixture
def late(monkeypatch):
    return Late(monkeypatch)


def test_an_item_is_copied_then_waited_for_then_recorded(late):
    with BackgroundGenerator(["as it is", torch.ones(2)], device=CPU) as items:
        text, tensor = items
    assert (text, tensor.tolist()) == ("as it is", [1, 1])
    assert [entry for entry in late.log if entry != "wait"] == ["device", "record", "copy", "record"]
    assert late.log[-1] == "wait"
    assert [(id(its), stream) for its, stream in late.recorded] == [(id(tensor), late.main)]


def test_a_source_may_reuse_its_buffer(late):
    buffer = torch.zeros(3)
    items = BackgroundGenerator((buffer.fill_(number) for number in range(6)), prefetch=4, device=CPU)
    assert [item.tolist() for item in items] == [[number] * 3 for number in range(6)]


def test_without_a_thread_there_is_no_side_stream(late):
    assert next(BackgroundGenerator([torch.ones(1)], prefetch=0, device=CPU)).item() == 1
    assert not late.log


def test_a_missing_gpu_is_refused():
    with pytest.raises(InputError, match="device=cuda:99"):
        BackgroundGenerator([], device="cuda:99")


def test_chosen_rows_are_sent(late):
    table, rows = torch.randn(9, 4).bfloat16(), np.array([7, 0, 7], np.int32)
    assert torch.equal(transfer.send(table, CPU, rows), table[[7, 0, 7]])


@pytest.mark.parametrize("case", REPEATABLE)
def test_training_gives_the_numbers_of_the_cpu(monkeypatch, case):
    expected = run(case, val_sampler="neighbor")
    late = Late(monkeypatch)
    found = run(case, val_sampler="neighbor", backend="torch")
    for row, wanted in zip(*map(without_timings, (found.history, expected.history)), strict=True):
        assert row == pytest.approx(wanted, rel=1e-3)
    assert late.recorded


def test_a_missing_wait_is_noticed(late, monkeypatch):
    monkeypatch.setattr(Stream, "wait_event", lambda *_: None)
    with pytest.raises(DivergedError):
        run("weighted loss", backend="torch")


def test_each_tensor_is_recorded_for_each_batch_that_reads_it(late, monkeypatch):
    received, receive = [], streams.Shipment.receive
    monkeypatch.setattr(streams.Shipment, "receive", lambda it: received.append(it) or receive(it))
    run("whole graph", backend="torch", val_every=0)
    first, second = ({*map(id, shipment.tensors)} for shipment in received if shipment.tensors)
    (side,) = late.sides
    assert first | second == {id(tensor) for tensor, _ in side.copies}
    assert first | second == {id(tensor) for tensor, _ in late.recorded}
    assert len(first & second) >= 9  # the graph's matrices were sent once, and serve both epochs


@pytest.mark.parametrize("case", [name for name in RANDOM if name.split()[0] in ("plain", "sparse", "rgat")])
def test_draws_on_the_prefetch_thread_survive_a_resumption(late, tmp_path, case):
    whole, keep = run(case, backend="torch"), {"out": tmp_path / "run"}
    stop = break_off("on_step_end", lambda state: state.step == 5)
    with pytest.raises(BrokenOffError):
        run(case, backend="torch", keep=keep, callbacks=[stop])
    resumed = run(case, backend="torch", keep=keep | {"resume": True})
    assert same_weights(resumed.weights, whole.weights)
    assert without_timings(resumed.history) == without_timings(whole.history)


@pytest.mark.parametrize("kind", GRAPHS)
def test_sent_label_inputs_hide_what_is_scored(late, kind):
    graph = GRAPHS[kind]()
    model = small_model(graph, label_inputs=True, input_norm="l2").eval()
    loader = Loader(graph, NeighborSampler(batch_size=8), "train")
    with (
        backend.using("torch"),
        loader.feed(2, False, [0], ahead=Sender(model, training=False).ahead) as ahead,
        loader.feed(2, False, [0]) as plain,
    ):
        for sent, batch in zip(ahead.next_epoch()[1], plain.next_epoch()[1], strict=True):
            assert sent.inputs.sent is not None
            assert torch.equal(model(sent), model(hide_outputs(batch)))


def test_another_model_does_not_read_what_was_sent(late):
    graph = GRAPHS["sparse"]()
    student, teacher = small_model(graph, name="sage"), small_model(graph, name="gcn", input_norm="l1")
    batch = next(iter(Loader(graph, NeighborSampler(batch_size=8))))
    sent = Sender(student, training=True).ahead.prepare(batch, torch.Generator())
    with backend.using("torch"):
        assert torch.equal(teacher(sent), teacher(batch))
    assert torch.equal(targets(sent, CPU)[1], torch.from_numpy(batch.labels))


def test_a_batch_that_finds_no_room_ahead_is_left_to_its_step(late, monkeypatch):
    expected, copy = run("sage typed", backend="torch"), transfer._start_copy

    def full_aside(pinned, device):
        if torch.cuda.current_stream().aside:
            raise torch.OutOfMemoryError
        return copy(pinned, device)

    monkeypatch.setattr(transfer, "_start_copy", full_aside)
    assert same_weights(run("sage typed", backend="torch").weights, expected.weights)


def test_a_loss_that_is_read_late_is_placed_and_never_saved(late, tmp_path):
    seen, counting = noting("on_checkpoint", lambda state: state.step)

    def on_step_end(state):
        if state.step == 5:
            state.model.stages[0].layer.bias.data.fill_(torch.nan)

    with pytest.raises(DivergedError, match=r"Epoch 2, after batch 4: The loss of batch 2 was nan"):
        run(
            "sage plain",
            backend="torch",
            checkpoint_every=1,
            callbacks=[counting, on_step_end],
            keep={"out": tmp_path / "run"},
        )
    assert seen == [4]


def test_callbacks_read_the_same_losses(monkeypatch):
    (expected, on_cpu), (found, on_device) = (noting("on_batch_end", lambda state: state.loss) for _ in "12")
    run("window", callbacks=[on_cpu])
    Late(monkeypatch)
    run("window", callbacks=[on_device], backend="torch")
    assert found == pytest.approx(expected, rel=1e-3)


class Mirrored(Ranks):
    """The first of two ranks that have the same batches."""

    size = 2

    def gather(self, what, value):
        return [value, value]

    def add_up(self, tensor):
        tensor *= 2


def test_ranks_add_their_losses_on_the_device(monkeypatch):
    monkeypatch.setattr("gtrain.training.trainer.join", Mirrored)
    expected = run("sage plain", val_every=0)
    Late(monkeypatch)
    found = run("sage plain", val_every=0, backend="torch")
    for name in ("train_loss", "train_accuracy"):
        assert found.column(name) == pytest.approx(expected.column(name), rel=1e-3)


def test_rows_are_merged_as_torch_does():
    rows = torch.randint(30, (1, 50))
    gradient = torch.sparse_coo_tensor(rows, torch.randn(50, 4), (40, 4), check_invariants=True)
    found, expected = coalesced(gradient, len(rows.unique())), gradient.coalesce()
    assert torch.equal(found.indices(), expected.indices())
    torch.testing.assert_close(found.values(), expected.values())


@pytest.mark.parametrize("factor", [1.0, torch.inf])
def test_embeddings_skip_a_step_that_overflows(late, factor):
    table = torch.nn.Embedding(5, 2, sparse=True)
    before, scaler = table.weight.detach().clone(), torch.amp.GradScaler("cpu")
    optimiser = RowAdam(table.parameters(), lr=0.1, weight_decay=0.1, decoupled=True)
    scaler.scale(factor * table(torch.tensor([1, 3])).sum()).backward()
    scaler.unscale_(optimiser)
    with backend.using("torch"):
        scaler.step(optimiser)
    moved = [False, factor == 1, False, factor == 1, False]
    assert (table.weight != before).any(dim=1).tolist() == moved
    assert optimiser.state[table.weight]["steps"].flatten().tolist() == moved
