"""Time each phase of a default one-epoch run, and print its scores, as one JSON line.

    python after_training.py STORE [--device cpu] [--epochs 1]

`after` is the sum of inference, final (Correct and Smooth, and calibration) and baselines. `rest` is what no
phase counts: the scores, the predictions file and the report. A run on a small random graph comes first,
so that most kernels are compiled. It calls public functions only, so it times any release.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gtrain


def warm_up(folder: Path, device: str) -> None:
    rng, nodes = np.random.default_rng(0), 20_000
    arrays = {
        "edge_index": rng.integers(nodes, size=(2, 5 * nodes)),
        "x": rng.random((nodes, 100), np.float32),
        "y": rng.integers(47, size=nodes),
    }
    gtrain.train(arrays, out=folder, device=device, sampler={"name": "cluster"}, train={"epoch_max": 1})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("graph", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        warm_up(Path(folder, "warm"), args.device)
        started, cpu_started = time.perf_counter(), time.process_time()
        options: dict[str, Any] = {"device": args.device, "train": {"epoch_max": args.epochs}}
        metrics = gtrain.train(args.graph, out=Path(folder, "run"), **options).metrics
        whole, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    phases = metrics["seconds"]
    after = phases["inference"] + phases["final"] + phases["baselines"]
    seconds = phases | {"after": after, "rest": whole - sum(phases.values()), "whole": whole, "cpu": cpu}
    models = {"final": metrics, "network": metrics["network"], **metrics["baselines"]}
    result = {
        "threads": torch.get_num_threads(),
        "seconds": {name: round(value, 1) for name, value in seconds.items()},
        "accuracy": {
            name: {split: round(scores[split]["accuracy"], 4) for split in ("val", "test")}
            for name, scores in models.items()
        },
        "correct_and_smooth": metrics["final"]["correct_and_smooth"],
        "peak_memory_mib": metrics["peak_memory_mib"],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
