"""What two ranks do in one launch. Run as a module, each saves what it saw in every scenario."""

import os
import pickle
import signal
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import gtrain
from gtrain import Callback
from gtrain.dataloaders import NeighborSampler
from gtrain.dataloaders.registry import make_sampler
from gtrain.distributed.ranks import join
from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph
from gtrain.inference import layerwise
from gtrain.inference.exact import exact_inference
from gtrain.kernels import backend
from gtrain.memory import spill
from gtrain.runs.train import start
from tests.graphs import plain_graph, typed_graph
from tests.inference.disk import all_on_disk, watching_memory
from tests.training.fixtures import SMALL, break_off, fit, noting, small_model, step_gradients

RANK = int(os.environ.get("RANK", 0))
_calls = count()


def uneven_graph():
    """Nine training and five validation papers. Only the batch with paper 0 reaches the editors."""
    rng = np.random.default_rng(0)
    nodes = [
        Nodes(16, rng.normal(size=(16, 4)), name="paper"),
        Nodes(6, name="author"),
        Nodes(2, name="editor"),
    ]
    edges = [
        Edges(rng.integers(6, size=24), np.arange(24) % 16, None, "writes", "author", "paper"),
        Edges(np.arange(2), np.zeros(2, int), None, "edits", "editor", "paper"),
    ]
    splits = {"train": np.arange(9), "val": np.arange(9, 14), "test": np.arange(14, 16)}
    return build_graph(RawGraph(nodes, edges, np.arange(16) % 2, splits, target="paper"), directed=False)


def one_batch_labelled(batch):
    kept = batch.graph.splits["train"][0] in batch.output_nodes
    return replace(batch, loss_weights=np.full(len(batch.output_nodes), kept, np.float32))


UNEVEN = {"model": {"name": "rgcn", "layers": 2}, "sampler": NeighborSampler(batch_size=4)}
# A graph, the batches of a rank's window, and other options.
GRADIENTS = {
    "uneven": (uneven_graph, 1, UNEVEN),
    "long windows": (typed_graph, 2, {"sampler": NeighborSampler(batch_size=3), "clip_norm": 0.1}),
    "one batch": (typed_graph, 1, {"sampler": make_sampler("full"), "ema_decay": 0.5}),
    "loss weights": (plain_graph, 1, {"sampler": make_sampler("saint"), "class_weights": "balanced"}),
    "unlabelled parts": (plain_graph, 1, {"transforms": one_batch_labelled}),
    "batch norm": (plain_graph, 1, {"model": {"norm": "batch"}, "max_batches": 3}),
    "split batches": (typed_graph, 1, {"batch_bytes": 2000, "groups": {"stages.0": {"freeze": True}}}),
    "fp16": (plain_graph, 1, {"sampler": make_sampler("full"), "precision": "fp16"}),
}
INFERENCE = {
    "gcn": (plain_graph, {"name": "gcn", "layers": 3}, None),
    "rgcn": (typed_graph, {"name": "rgcn", "label_inputs": True, "residual": True}, None),
    "one node": (typed_graph, {"name": "gat"}, [7]),
}
NOISY = {
    "model": {"name": "rgcn", "dropout": 0.5, "label_inputs": True, "norm": "batch"},
    "sampler": NeighborSampler(batch_size=4),
    "edge_dropout": 0.2,
    "ema_decay": 0.9,
}
COMMAND = SMALL | {
    "model.dropout": 0.5,
    "train.checkpoint_every": 1,
    "train.transforms": "tests.training.scenarios:die_once",
    "eval_sampler.name": "neighbor",
    "eval_sampler.batch_size": 4,
}


def die_once(batch):
    if RANK == 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and next(_calls) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return batch


def gradients(name, ranks):
    graph, window, options = GRADIENTS[name]
    return step_gradients(graph(), **options, micro_batch=window * 2 // ranks, epoch_max=2, optimizer="sgd")


def inference(name):
    graph, options, nodes = INFERENCE[name]
    builder = "listed_block" if backend.compiled(torch.device("cpu")) else "full_block"
    rows, real = [], getattr(layerwise, builder)
    setattr(layerwise, builder, lambda graph, part: rows.append(len(part)) or real(graph, part))
    with (ranks := join()).together():
        logits = exact_inference(ranks, small_model(graph(), **options), graph(), nodes, chunk_bytes=3000)
    setattr(layerwise, builder, real)
    return logits, sum(rows)


def spilled():
    """Return logits that only rank 1 spilled, and the private bytes taken to join 64 MiB on disk."""
    with all_on_disk() if RANK else nullcontext():
        logits = inference(next(iter(INFERENCE)))[0].clone()
    table = torch.from_numpy(spill.on_disk((1 << 14, 1 << 10), np.float32)).fill_(RANK)
    with (ranks := join()).together(), watching_memory() as seen:
        ranks.join_rows(table, [0, 1 << 13, 1 << 14])
    return logits, float(table.mean()), max(seen) - seen[0]


def uneven(folder):
    seen, on_batch = noting(
        "on_batch_end", lambda s: (s.epoch, s.current.output_nodes, s.current.input_nodes)
    )
    counted, on_epoch = noting("on_epoch_end", lambda state: state.tally.count)
    run = fit(
        uneven_graph(),
        **UNEVEN,
        val_sampler=NeighborSampler(batch_size=2),
        metrics={"nodes": lambda logits, labels: len(labels)},
        callbacks=[on_batch, on_epoch],
        keep={"out": folder / f"uneven{RANK}"},
    )
    return {"weights": run.weights, "history": run.history, "batches": seen, "counted": counted}


def statistics(batches):
    """Return the weights after one step, with batch norm. Its two batches have 20 and 10 nodes."""
    options = {"sampler": NeighborSampler(batch_size=20), "epoch_max": 1, "val_every": 0}
    return fit(model={"norm": "batch", "layers": 2}, max_batches=batches, **options).weights


def masks():
    drawn = []
    fit(epoch_max=2, transforms=lambda batch: drawn.append(float(torch.rand(()))) or batch)
    return drawn[-4:]  # a rehearsal may come first


def on_rank(rank, hook, when, act):
    return Callback(**{hook: lambda state: state.rank == rank and when(state) and act(state)})


def noisy(*callbacks, **keep):
    torch.manual_seed(RANK)
    model = small_model(typed_graph(), **NOISY["model"])
    with torch.no_grad():
        next(model.parameters()).add_(RANK)  # rank 0's weights are the ones that count
    run = fit(typed_graph(), **NOISY | {"model": model}, callbacks=callbacks, keep=keep)
    return run.weights, run.history


def resumed(folder, name, callback):
    out = folder / f"{name}{RANK}"  # rank 1 cannot see rank 0's folder
    return outcome(partial(noisy, callback, out=out)), noisy(out=out, resume=True)


def stopped(rank, hook, when, **keep):
    ends, on_end = noting("on_train_end", lambda state: (state.step, state.stop_reason))
    run = fit(
        callbacks=[on_rank(rank, hook, when, lambda s: s.stop("enough")), on_end],
        checkpoint_every=1,
        keep=keep,
    )
    return ends[0], run.weights


def drifting(state):
    state.optimisation.optimisers[0].param_groups[0]["lr"] = 0.1


def whole_run(folder):
    reads, maps = [], []

    def load(*given, **keys):
        reads.append(given)
        return gtrain.load_graph(*given, **keys)

    def on_train_start(state):
        maps.extend(
            line for line in Path("/proc/self/maps").read_text().splitlines() if "indices.npy" in line
        )

    out = folder / f"whole{RANK}"
    run = start(folder / "data", COMMAND, out=out, load=load, callbacks=[on_train_start])
    again = gtrain.train(out=out, resume=True)
    return {"reads": len(reads), "maps": maps, "metrics": run.metrics, "again": again.metrics}


def scenarios(folder):
    def signalled(number):
        return lambda state: os.kill(os.getpid(), number)

    def in_step(state):
        return state.step == 4

    failing = break_off("on_batch_end", lambda state: state.rank == 1 and in_step(state))
    return {
        **{f"gradients, {name}": partial(gradients, name, 2) for name in GRADIENTS},
        **{f"inference, {name}": partial(inference, name) for name in INFERENCE},
        "spilled": spilled,
        "uneven": partial(uneven, folder),
        "statistics of one": partial(statistics, 1),
        "statistics of two": partial(statistics, 2),
        "masks": masks,
        "unbroken": noisy,
        "error": partial(resumed, folder, "error", failing),
        "SIGTERM": partial(
            resumed, folder, "term", on_rank(1, "on_step_end", in_step, signalled(signal.SIGTERM))
        ),
        "SIGINT": partial(
            resumed, folder, "int", on_rank(0, "on_batch_end", in_step, signalled(signal.SIGINT))
        ),
        "stop, on_train_start": partial(stopped, 1, "on_train_start", lambda state: True),
        "stop, on_step_end": partial(stopped, 1, "on_step_end", lambda state: state.step == 3),
        "stop, on_epoch_end": partial(stopped, 1, "on_epoch_end", lambda state: True),
        "stop, on_checkpoint": partial(stopped, 0, "on_checkpoint", lambda s: True, out=folder / "stopped"),
        "nan": partial(fit, loss=lambda x, y: cross_entropy(x, y) * (np.nan if RANK else 1)),
        "other seed": partial(fit, seed=RANK),
        "other data": partial(fit, plain_graph(RANK)),
        "other limit": partial(fit, epoch_max=2 + RANK),
        "drift": partial(fit, callbacks=[on_rank(1, "on_train_start", lambda state: True, drifting)]),
        "used folder": partial(gtrain.train, folder / "data", out=folder / "data"),
        "largest batches": lambda: fit(find_batch_size=True, batch_bytes=20_000 >> RANK).weights,
        "whole run": partial(whole_run, folder),
    }


def outcome(work):
    try:
        return work()
    except (Exception, KeyboardInterrupt) as error:
        return error


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    folder = Path(sys.argv[1])
    found = {name: outcome(work) for name, work in scenarios(folder).items()}
    dying = on_rank(1, "on_step_end", lambda state: state.step == 4, lambda state: os._exit(0))
    (folder / f"{RANK}.pickle").write_bytes(pickle.dumps(found))
    found["lost"] = outcome(partial(noisy, dying, out=folder / "lost"))
    (folder / f"{RANK}.pickle").write_bytes(pickle.dumps(found))
