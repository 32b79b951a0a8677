"""Show that a change leaves results as they were, bit for bit, on this CPU and with this many threads.

    python fixed_seeds.py FILE

It runs each sampler with each layer on a plain and a typed graph, and a few runs with other settings. The
first time, it writes their losses and digests of their predictions to FILE. After that, it compares them.
"""

import hashlib
import itertools
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import gtrain

SAMPLERS = ("neighbor", "full", "labor", "ladies", "cluster", "saint", "shadow")
IBMB = ("ibmb_node", "ibmb_batch", "ibmb_random")
LAYERS = ("gcn", "sage", "gat", "rgcn", "rgat", "mlp")
NODES = 300


def source(kind: str) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(NODES, 6)).astype(np.float32), rng.integers(3, size=NODES)
    x[np.arange(NODES), y] += 1.5
    ends = rng.integers(NODES, size=(2, 2400))
    ends = ends[:, (y[ends[0]] == y[ends[1]]) | (rng.random(2400) < 0.2)]
    labels = {"several": (x[:, :3] > 0.7).astype(int), "binary": y % 2}.get(kind, y)
    arrays = {"edge_index": ends, "x": x, "y": labels}
    if kind != "typed":
        return arrays
    papers = {"id": np.arange(NODES), "label": y} | {f"x{i}": x[:, i] for i in range(6)}
    writes = {"src": rng.integers(80, size=600), "dst": rng.integers(NODES, size=600)}
    cites = {"src": ends[0], "dst": ends[1]}
    edges = [
        {"file": pa.table(table), "relation": name, "src": {"type": src}, "dst": {"type": "paper"}}
        for name, table, src in (("cites", cites, "paper"), ("writes", writes, "author"))
    ]
    return {"target": "paper", "nodes": {"paper": {"file": pa.table(papers)}}, "edges": edges}


def runs() -> Iterator[tuple[str, dict[str, Any]]]:
    for kind, sampler, layer in itertools.product(("plain", "typed"), SAMPLERS + IBMB, LAYERS):
        yield kind, {"sampler": sampler, "model": layer, "final": {"baselines": layer == "sage"}}
    for kind in ("plain", "typed", "several", "binary"):
        yield kind, {}
        yield kind, {"model": {"label_inputs": True, "norm": "batch"}, "eval_sampler": "neighbor"}
        yield kind, {"train.class_weights": "balanced", "train.label_smoothing": 0.1, "sampler": "neighbor"}


def result(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        options = {"device": "cpu", "model.hidden": 16, "train.epoch_max": 3, **settings}
        run = gtrain.train(source(kind), out=Path(folder, "run"), **options)
        again = gtrain.load_run(run.path).predict(source(kind)).to_pydict()
        predictions = (run.path / "predictions.csv").read_bytes() + json.dumps(again).encode()
    scores = {
        key: run.metrics.get(key) for key in ("val", "test", "network", "baselines", "final", "majority")
    }
    losses = [[row["train_loss"], row["val_loss"]] for row in run.history]
    return {"losses": losses, "predictions": hashlib.sha256(predictions).hexdigest(), **scores}


def main() -> int:
    logging.getLogger("gtrain").setLevel(logging.ERROR)
    file = Path(sys.argv[1])
    found = json.loads(json.dumps({f"{kind} {keys}": result(kind, keys) for kind, keys in runs()}))
    if not file.exists():
        file.write_text(json.dumps(found, indent=1))
        print(f"Recorded {len(found)} runs.")
        return 0
    recorded = json.loads(file.read_text())
    changed = {name: [k for k, v in its.items() if found[name][k] != v] for name, its in recorded.items()}
    for name in filter(changed.get, changed):
        print(f"{name}: {', '.join(changed[name])}")
    print(f"{sum(map(bool, changed.values()))} of {len(recorded)} runs differ.")
    return any(changed.values())


if __name__ == "__main__":
    sys.exit(main())
