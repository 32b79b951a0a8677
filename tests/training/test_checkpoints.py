import errno
import io
import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from gtrain import Callback, InputError, load_graph
from gtrain.dataloaders import NeighborSampler
from gtrain.training import archive, records
from tests.graphs import plain_arrays, plain_graph, same_weights, typed_graph
from tests.training.fixtures import BrokenOffError, break_off, fit, noting, script_scores, without_timings

BUSY = {"model": {"dropout": 0.4}, "epoch_max": 5, "lr": 0.2, "lr_patience": 0}
RUNS = {  # at these rates the validation loss rises at some epoch, with the kernels and with their twins
    "random": (plain_graph, {"lr": 0.3}),
    "fixed": (plain_graph, {"sampler": {"name": "ibmb_random", "batch_size": 8}}),
    "embeddings and average": (typed_graph, {"ema_decay": 0.7, "clip_norm": 1, "lr": 0.7}),
}


def assert_same(resumed, whole, folder):
    assert without_timings(resumed.history) == without_timings(whole.history)
    assert [
        json.loads(line) for line in (folder / records.HISTORY).read_text().splitlines()
    ] == resumed.history
    assert same_weights(resumed.weights, whole.weights)
    assert same_weights(load_file(folder / records.WEIGHTS), whole.weights)


def broken(folder, graph, callback, error=BrokenOffError, resume=False, **options):
    with pytest.raises(error):
        fit(graph, callbacks=[callback], keep={"out": folder, "resume": resume}, **options)


def resumed(folder, graph, **options):
    """Return the run, and the step that it went on from."""
    starts, callback = noting("on_train_start", lambda state: state.step)
    return fit(graph, callbacks=[callback], keep={"out": folder, "resume": True}, **options), starts[0]


def after_epoch(epoch):
    return break_off("on_epoch_end", lambda state: state.epoch == epoch)


@pytest.mark.parametrize("kind", RUNS)
def test_broken_off_after_any_epoch_a_run_ends_as_an_unbroken_one(tmp_path, kind):
    graph, options = RUNS[kind][0](), BUSY | RUNS[kind][1]
    whole = fit(graph, **options)
    assert len(set(whole.column("lr"))) > 1, "the schedule must act"
    for epoch in range(1, 6):
        broken(folder := tmp_path / str(epoch), graph, after_epoch(epoch), **options)
        run, step = resumed(folder, graph, **options)
        assert step >= 3 * epoch
        assert_same(run, whole, folder)


@pytest.mark.parametrize(
    "options",
    [
        {
            "model": {"dropout": 0.4, "norm": "batch", "label_inputs": True},
            "edge_dropout": 0.2,
            "val_steps": 3,
        },
        {"precision": "fp16", "ema_decay": 0.7, "schedule": "cosine", "warmup_steps": 3, "lr": 0.01},
        {
            "optimizer": "sgd",
            "optimizer_options": {"momentum": 0.5},
            "schedule": "MultiStepLR",
            "schedule_options": {"milestones": [1, 2]},
        },
    ],
)
def test_an_error_anywhere_in_an_epoch_loses_only_its_window(tmp_path, options):
    graph = typed_graph()
    options = BUSY | {"epoch_max": 3, "micro_batch": 2, "sampler": NeighborSampler(batch_size=3)} | options
    places = [
        ("on_batch_end", lambda state: state.batch == 4),
        ("on_step_end", lambda state: state.step == 3),
        ("on_epoch_start", lambda state: state.epoch == 2),
        ("on_step_start", lambda state: state.step == 6),
        ("on_step_end", lambda state: state.step == 8),
        ("on_validation_end", lambda state: state.epoch == 3),
    ]
    for hook, when in places:
        broken(tmp_path, graph, break_off(hook, when), resume=True, **options)
    run, step = resumed(tmp_path, graph, **options)
    assert step >= 9
    assert_same(run, fit(graph, **options), tmp_path)


def test_a_step_that_fails_halfway_is_not_saved(tmp_path, monkeypatch):
    graph, options = typed_graph(), BUSY | {"checkpoint_every": 1}
    whole = fit(graph, **options)

    def on_step_end(state):
        if state.step == 4:  # the dense weights move before the embeddings
            patch.setattr("gtrain.training.optim.row_adam.RowAdam._update", None)

    with monkeypatch.context() as patch:
        broken(tmp_path, graph, on_step_end, TypeError, **options)
    run, step = resumed(tmp_path, graph, **options)
    assert step == 3
    assert_same(run, whole, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_step_finish_and_saves(tmp_path, number):
    before, graph = signal.getsignal(number), plain_graph()
    send = Callback(on_batch_start=lambda state: state.step == 5 and signal.raise_signal(number))
    broken(tmp_path, graph, send, KeyboardInterrupt, **BUSY)
    assert signal.getsignal(number) is before
    run, step = resumed(tmp_path, graph, **BUSY)
    assert step == 6
    assert_same(run, fit(graph, **BUSY), tmp_path)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"checkpoint_every": 2}, [8, 16, 20]),
        ({"checkpoint_every": 0}, []),
        ({"checkpoint_every": 9, "checkpoint_minutes": 1e-12, "epoch_max": 1}, [1, 2, 3, 4, 4]),
    ],
)
def test_checkpoints_by_epochs_or_minutes(tmp_path, options, steps):
    seen, callback = noting("on_checkpoint", lambda state: state.step)
    run = fit(callbacks=[callback], keep={"out": tmp_path}, **{"epoch_max": 5, **options})
    assert seen == steps
    assert (tmp_path / records.CHECKPOINT).exists() == bool(steps)
    assert same_weights(load_file(tmp_path / records.WEIGHTS), run.weights)


def test_a_callbacks_own_state_and_its_stop_are_kept(tmp_path):
    def count(state):
        state.extra["epochs"] = state.extra.get("epochs", 0) + 1
        if state.extra["epochs"] == 3:
            state.stop()

    with pytest.raises(BrokenOffError):
        fit(epoch_max=9, callbacks=[count, after_epoch(2)], keep={"out": tmp_path})
    again = {"callbacks": [count], "keep": {"out": tmp_path, "resume": True}}
    assert [len(fit(epoch_max=most, **again).history) for most in (9, 9, 5)] == [3, 3, 5]


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    graph, options, real = plain_graph(), BUSY | {"checkpoint_every": 1}, Path.open

    class Filling(io.FileIO):
        def write(self, data):
            if super().write(data) and self.tell() > 9000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(state):
        if state.epoch == 3:
            patch.setattr(
                Path, "open", lambda p, mode, **o: Filling(p, "w") if mode == "wb" else real(p, mode, **o)
            )

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"checkpoint.safetensors cannot be written: No space"),
    ):
        fit(graph, callbacks=[fill], keep={"out": tmp_path}, **options)
    assert not list(tmp_path.glob(".*.partial"))
    run, step = resumed(tmp_path, graph, **options)
    assert step == 8
    assert_same(run, fit(graph, **options), tmp_path)


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-100], lambda data: b"", lambda data: data[:-9] + b"other end"]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog, spoil):
    graph, options, last = plain_graph(), BUSY | {"checkpoint_every": 1}, tmp_path / records.CHECKPOINT
    broken(tmp_path, graph, after_epoch(3), **options)
    last.write_bytes(spoil(last.read_bytes()))
    run, step = resumed(tmp_path, graph, **options)
    assert step == 8
    assert f"{last} is cut off or damaged" in caplog.text
    assert_same(run, fit(graph, **options), tmp_path)
    for file in tmp_path.glob("checkpoint*"):
        file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(InputError, match="no whole checkpoint before it"):
        resumed(tmp_path, graph, **options)


def test_history_and_weights_that_ran_ahead_are_rolled_back(tmp_path, monkeypatch):
    script_scores(monkeypatch, accuracy=[0.1, 0.2, 0.3, 0.1, 0.2])
    fit(checkpoint_every=1, keep={"out": tmp_path})
    (tmp_path / records.CHECKPOINT).unlink()
    with (tmp_path / records.HISTORY).open("a") as history:
        history.write('{"epoch": 4, "tra')
    broken(tmp_path, plain_graph(), break_off("on_train_start", lambda state: True), resume=True)
    assert [json.loads(line)["epoch"] for line in (tmp_path / records.HISTORY).read_text().splitlines()] == [
        1,
        2,
    ]
    assert same_weights(load_file(tmp_path / records.WEIGHTS), fit(epoch_max=2).weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"hidden": 4}}, "model.hidden was 8 and is now 4"),
        ({"lr": 0.5}, "train.lr was 0.003 and is now 0.5"),
        ({"clip_norm": 1}, "train.clip_norm was None and is now 1"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"sampler": NeighborSampler(batch_size=9)}, "sampler.batch_size was 8"),
        ({"graph": lambda a: a | {"x": a["x"] + 1}}, "the features' checksum"),
        ({"graph": lambda a: a | {"y": a["y"][::-1].copy()}}, "the labels' checksum"),
        ({"graph": lambda a: a | {"edge_index": a["edge_index"][:, 1:]}}, "the number of edges was"),
        ({"graph": lambda a: a | {"val_idx": a["val_idx"][1:]}}, "the split's checksum"),
        ({"epoch_max": 1}, "the run is at epoch 2"),
    ],
)
def test_other_data_or_settings_are_refused_and_nothing_changes(tmp_path, change, message):
    fit(epoch_max=2, keep={"out": tmp_path})
    files, change = {path: path.read_bytes() for path in tmp_path.iterdir()}, dict(change)
    graph = load_graph(change.pop("graph", dict)(plain_arrays()), directed=True)
    with pytest.raises(InputError, match=message):
        resumed(tmp_path, graph, **change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_a_folder_has_one_writer_and_is_not_overwritten(tmp_path):
    def intrude(state):
        with pytest.raises(InputError, match="Another run is writing"):
            resumed(tmp_path, plain_graph())
        state.extra["tried"] = True

    tried, last = noting("on_train_end", lambda state: state.extra)
    fit(epoch_max=1, callbacks=[intrude, last], keep={"out": tmp_path})
    assert tried == [{"tried": True}]
    with pytest.raises(InputError, match=r"not empty.*--resume"):
        fit(keep={"out": tmp_path})


def test_starting_from_another_runs_weights(tmp_path, caplog):
    source, (starts, callback) = (
        fit(keep={"out": tmp_path}),
        noting("on_train_start", lambda s: (s.step, s.model.state_dict()["stages.0.layer.weight"].clone())),
    )
    options = {"init_from": str(tmp_path), "callbacks": [callback], "epoch_max": 1}
    fit(**options)
    with pytest.raises(InputError, match=r"stages.1.layer.bias \(3 there, 2 here\).*init_partial"):
        fit(plain_graph(classes=2), **options)
    fit(plain_graph(classes=2), init_partial=True, **options)
    assert "Not taken from" in caplog.text
    assert "stages.1.layer.weight" in caplog.text
    assert [(step, weight.equal(source.weights["stages.0.layer.weight"])) for step, weight in starts] == [
        (0, True)
    ] * 2
    with pytest.raises(InputError, match="cannot be read"):
        fit(init_from=str(tmp_path / "absent"))


def test_an_archive_gives_back_what_it_was_given(tmp_path):
    plain = {"a": [(1, None), {2: float("inf")}], "tensor": Counter({3: 1}), "é": 0.1 + 0.2}
    tensors = [
        torch.tensor(True),
        torch.ones(3, 0),
        torch.randn(3, 2).T,
        torch.randn(5).bfloat16(),
        torch.arange(3),
    ]
    archive.write_tree(tmp_path / "a", {"plain": plain, "tensors": tensors}, 2)
    found = archive.read_tree(tmp_path / "a", 2)
    assert repr(found["plain"]) == repr(plain)
    torch.testing.assert_close(found["tensors"], tensors, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"has format 2.*Upgrade"):
        archive.read_tree(tmp_path / "a", 1)
    with pytest.raises(InputError, match="cannot hold the set at /extra"):
        archive.write_tree(tmp_path / "a", {"extra": {1}}, 1)
