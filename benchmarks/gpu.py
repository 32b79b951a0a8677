"""Run the GPU tests, and time gtrain beside gpu_baseline.py on the products-sized graph.

    python benchmarks/gpu.py DIR [--skip-tests] [--graph arxiv] [--device cpu]

DIR gets the graph and its store if it lacks them, while the tests run. Each figure is from a process of its
own. An epoch is the median of three warm ones. `--device cpu` only shows that the script works.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
SAMPLER = {"name": "neighbor", "fanouts": [15, 10, 5], "batch_size": 1024}
MODEL = {"layers": 3, "hidden": 256, "dropout": 0.5, "norm": "layer", "label_inputs": False}
# Each row's job for gtrain and for the baseline, its model and its precision.
ROWS = {
    "GraphSAGE epoch, bf16": ("train", "train", "sage", "bf16"),
    "GraphSAGE epoch, fp32": ("train", "train", "sage", "fp32"),
    "GAT epoch, bf16": ("train", "train", "gat", "bf16"),
    "Exact inference, logits left on the device": ("infer", "infer", "sage", "fp32"),
    "Exact inference, logits copied to the host": ("infer_to_host", "infer", "sage", "fp32"),
    "GraphSAGE epoch, bf16, `memory` at half the graph's files": ("bounded", "train", "sage", "bf16"),
}


def ours(args: argparse.Namespace) -> float:
    import logging

    import torch

    import gtrain
    from gtrain.dataloaders import Loader
    from gtrain.inference.layerwise import device_pass
    from gtrain.inference.needs import USUAL_CHUNK
    from gtrain.kernels.backend import using
    from gtrain.models import build_model
    from gtrain.models.model import evaluating

    logging.basicConfig(level=logging.INFO)  # shows why a step is eager, if it is
    job, name, precision = args.job
    graph, backend = gtrain.load_graph(store(args)), "auto" if args.device == "cuda" else "torch"
    model = build_model(graph, name=name, **MODEL).to(args.device)
    if job in ("train", "bounded"):
        files = sum((args.folder / args.graph / f).stat().st_size for f in ("edge_index.npy", "x.npy"))
        memory = files // 2 if job == "bounded" and args.device == "cuda" else None
        options = {"device": args.device, "precision": precision, "backend": backend, "memory": memory}
        history = gtrain.Trainer(**options, epoch_max=4, val_every=0).train(model, Loader(graph, SAMPLER))
        if memory is not None and (peak := torch.cuda.max_memory_allocated()) > memory:
            sys.exit(f"The peak of {peak:,} bytes passed memory={memory:,}.")
        print(f"{job}: {torch.cuda.max_memory_reserved() >> 20:,} MiB reserved at most", file=sys.stderr)
        return statistics.median(row["train_seconds"] for row in history[1:])
    times = []
    for _ in range(4):
        started = time.perf_counter()
        with using(backend), evaluating(model):
            if job == "infer":
                stages, one_pass = list(model.each_stage()), [(graph.labelled, None)]
                logits = device_pass(model, graph, stages, None, one_pass, USUAL_CHUNK)
            else:
                logits = gtrain.chunked_pass(model, graph)
        float(logits[-1, -1])  # waits for the device
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def store(args: argparse.Namespace) -> Path:
    return args.folder / f"{args.graph}.store"


def python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def prepare(args: argparse.Namespace) -> None:
    if not (args.folder / args.graph).exists():
        python(HERE / "make_graph.py", args.graph, args.folder / args.graph)
    if not store(args).exists():
        python("-m", "gtrain", "import", args.folder / args.graph, "--out", store(args))


def whole_command(args: argparse.Namespace) -> str:
    """The second of two runs, which finds the kernels and the partition cached."""
    for _ in range(2):
        with tempfile.TemporaryDirectory() as out:
            started = time.perf_counter()
            python(
                "-m",
                "gtrain",
                "train",
                store(args),
                "--out",
                out,
                "train.epoch_max=2",
                f"device={args.device}",
            )
            seconds, metrics = (
                time.perf_counter() - started,
                json.loads(Path(out, "metrics.json").read_text()),
            )
    phases = ", ".join(f"{name} {its:.1f}" for name, its in metrics["seconds"].items())
    return f"{seconds:.1f} s ({phases}); test accuracy {metrics['test']['accuracy']:.1%}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--graph", default="products")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    args, status = parser.parse_args(), 0
    if args.job:
        print(ours(args))
        return 0
    with ThreadPoolExecutor() as pool:
        prepared = pool.submit(prepare, args)
        if not args.skip_tests:
            workers = ["-n", "6"] if importlib.util.find_spec("xdist") else []
            tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda", *workers]
            status = subprocess.run(tests, cwd=HERE.parent, check=False).returncode
        prepared.result()
    print("| Work | gtrain, s | Baseline, s | Times faster |\n|---|---|---|---|")
    place, baselines = ["--graph", args.graph, "--device", args.device], dict[tuple[str, ...], float]()
    for row, (job, their_job, model, precision) in ROWS.items():
        try:
            if (key := (their_job, model, precision)) not in baselines:
                options = "--model", model, "--precision", precision, "--device", args.device
                printed = python(HERE / "gpu_baseline.py", their_job, args.folder / args.graph, *options)
                baselines[key] = json.loads(printed)["seconds"]
            seconds = float(python(__file__, args.folder, *place, "--job", job, model, precision))
            print(
                f"| {row} | {seconds:.3g} | {baselines[key]:.3g} | {baselines[key] / seconds:.1f} |",
                flush=True,
            )
        except subprocess.CalledProcessError:
            print(f"| {row} | failed | | |", flush=True)
            status = 1
    print(f"\nNo settings, two epochs, the whole command: {whole_command(args)}")
    return status


if __name__ == "__main__":
    sys.exit(main())
