"""Time gtrain on the work that peer.py states, with the same arguments. Prints one JSON line.

    python ours.py {sample,train,infer,fit} DIR [--model sage|gat] [--bf16] [--batches N]

`train` is the second of three epochs, so that it prefetches as much as it finds prefetched. With --command
it is timed by `gtrain train`, and so is `infer`; with --products, only their matrix products are timed. `fit`
takes gtrain's defaults, not the peers' recipe, and counts uncached preprocessing and training, but neither
compilation nor validation.
"""

import argparse
import itertools
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import products_alone
import torch

import gtrain
from gtrain.dataloaders import Loader, NeighborSampler
from gtrain.models import build_model

SAMPLER: dict[str, Any] = {"fanouts": [15, 10, 5], "batch_size": 1024}
MODEL = {"layers": 3, "hidden": 256, "heads": 4, "dropout": 0.5, "norm": "layer", "label_inputs": False}
WARM_UP = 3


def batches(args: argparse.Namespace) -> tuple[int, int]:
    """Return the batches of an epoch, and those to time."""
    epoch = math.ceil(len(np.load(args.graph / "train_idx.npy")) / SAMPLER["batch_size"])
    return epoch, min(args.batches or epoch, epoch)


def sample(args: argparse.Namespace) -> float:
    graph, (epoch, timed) = gtrain.load_graph(args.graph), batches(args)
    loader = Loader(graph, NeighborSampler(**SAMPLER), threads=torch.get_num_threads())
    list(itertools.islice(loader, WARM_UP))
    started = time.perf_counter()
    for _ in itertools.islice(loader, timed):
        pass
    return (time.perf_counter() - started) * epoch / timed


def train(args: argparse.Namespace) -> float:
    epoch, timed = batches(args)
    options = {"epoch_max": 3, "val_every": 0, "max_batches": timed}
    precision = "bf16" if args.bf16 else "fp32"
    if args.command:
        return command(args, precision, options)[0][1]["train_seconds"] * epoch / timed
    graph = gtrain.load_graph(args.graph)
    model, loader = build_model(graph, name=args.model, **MODEL), Loader(graph, NeighborSampler(**SAMPLER))
    trainer = gtrain.Trainer(
        device="cpu", precision=precision, **options | {"epoch_max": 1 if args.products else 3}
    )
    if args.products:
        return (
            products_alone.seconds(products_alone.shapes_of(lambda: trainer.train(model, loader)))
            * epoch
            / timed
        )
    return trainer.train(model, loader)[1]["train_seconds"] * epoch / timed


def infer(args: argparse.Namespace) -> float:
    if args.command:
        return command(args, "fp32", {"epoch_max": 1, "max_batches": 1})[1]["seconds"]["inference"]
    graph = gtrain.load_graph(args.graph)
    model = build_model(graph, name=args.model, **MODEL)
    if args.products:
        return products_alone.seconds(products_alone.shapes_of(lambda: gtrain.chunked_pass(model, graph)))
    gtrain.chunked_pass(model, graph)
    started = time.perf_counter()
    gtrain.chunked_pass(model, graph)
    return time.perf_counter() - started


def command(args: argparse.Namespace, precision: str, options: dict[str, Any]) -> tuple[Any, Any]:
    """Run `gtrain train`, and return its history and its metrics."""
    sections = {
        "sampler": {"name": "neighbor", **SAMPLER},
        "model": {"name": args.model, **MODEL},
        "train": options,
        "final": {"baselines": False, "correct_and_smooth": False},
    }
    keys = [f"{name}.{k}={json.dumps(v)}" for name, table in sections.items() for k, v in table.items()]
    with tempfile.TemporaryDirectory() as folder:
        start = [sys.executable, "-m", "gtrain", "train", str(args.graph), "--out", folder]
        subprocess.run(
            [*start, "adapt=false", "device=cpu", f"precision={precision}", *keys],
            check=True,
            stdout=sys.stderr,
        )
        lines = Path(folder, "history.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines], json.loads(Path(folder, "metrics.json").read_text())


def fit(args: argparse.Namespace) -> float:
    class Reached(gtrain.Callback):
        def on_epoch_end(self, state: Any) -> None:
            if (state.history[-1]["val_accuracy"] or 0) >= args.target:
                state.stop()

    final = {"baselines": False, "correct_and_smooth": False}
    for _ in range(2):  # the first run loads the compiled kernels
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GTRAIN_CACHE"] = str(Path(folder, "cache"))
            run = gtrain.train(args.graph, out=Path(folder, "run"), callbacks=[Reached()], final=final)
    if (run.history[-1]["val_accuracy"] or 0) < args.target:
        sys.exit(f"{args.target} was not reached in {len(run.history)} epochs")
    return run.metrics["seconds"]["prepare"] + sum(row["train_seconds"] for row in run.history)


def main() -> None:
    jobs = {job.__name__: job for job in (sample, train, infer, fit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("graph", type=Path)
    parser.add_argument("--model", choices=["sage", "gat"], default="sage")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--batches", type=int)
    parser.add_argument("--target", type=float, default=0.85)
    parser.add_argument("--command", action="store_true")
    parser.add_argument("--products", action="store_true")
    args = parser.parse_args()
    seconds = jobs[args.job](args)
    peak = max(resource.getrusage(w).ru_maxrss for w in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    figures = {"seconds": round(seconds, 3), "peak_mib": round(peak / 1024)}
    print(json.dumps({**vars(args), "graph": args.graph.name, **figures}))


if __name__ == "__main__":
    main()
