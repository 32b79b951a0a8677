"""Time the benchmark's work on a GPU as a careful PyG user would write it. Prints one JSON line.

    python gpu_baseline.py {train,infer} DIR [--precision fp32|tf32|bf16] [--model sage|gat]

It stands in for DGL and pyg-lib where they cannot be installed. Graph and features lie on the device,
neighbours are drawn there without replacement, each layer is a bipartite block for PyG's own layer, and
Adam is fused. `train` is the median of three warm epochs; `infer` is a warm, unchunked, exact pass.
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric import nn

FANOUTS, BATCH, WIDTH, HEADS = [15, 10, 5], 1024, 256, 4
Blocks = list[tuple[Tensor, int]]


def draw(indptr: Tensor, indices: Tensor, nodes: Tensor, fanout: int) -> tuple[Tensor, Tensor]:
    """Return sources, and their destinations' places in `nodes`: one from each of `fanout` equal strides."""
    start = indptr[nodes, None]
    degree = indptr[nodes + 1, None] - start
    slot = torch.arange(fanout, device=nodes.device)
    offset = (torch.rand(len(nodes), 1, device=nodes.device) * degree).long().minimum(degree - 1)
    place = torch.where(degree > fanout, (slot * degree + offset) // fanout, slot)
    dst, kept = (slot < degree).nonzero(as_tuple=True)
    return indices[(start + place)[dst, kept]], dst


def sample(indptr: Tensor, indices: Tensor, nodes: Tensor, local: Tensor) -> tuple[Tensor, Blocks]:
    blocks = []
    for fanout in FANOUTS:
        src, dst = draw(indptr, indices, nodes, fanout)
        local[src] = -1
        local[nodes] = torch.arange(len(nodes), device=nodes.device)
        new = src[local[src] < 0].unique()
        local[new] = torch.arange(len(nodes), len(nodes) + len(new), device=nodes.device)
        blocks.append((torch.stack([local[src], dst]), len(nodes)))
        nodes = torch.cat([nodes, new])
    return nodes, blocks[::-1]


class Net(torch.nn.Module):
    def __init__(self, model: str, features: int, classes: int) -> None:
        super().__init__()
        shapes = [(features, WIDTH, HEADS), (WIDTH, WIDTH, HEADS), (WIDTH, classes, 1)]
        self.convs = torch.nn.ModuleList(
            nn.SAGEConv(i, o) if model == "sage" else nn.GATConv(i, o // h, h, add_self_loops=False)
            for i, o, h in shapes
        )
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, h: Tensor, blocks: Blocks) -> Tensor:
        for layer, (edges, rows) in enumerate(blocks):
            h = self.convs[layer]((h, h[:rows]), edges, size=(len(h), rows))
            if layer < 2:
                h = torch.nn.functional.dropout(self.norms[layer](h).relu(), 0.5, self.training)
        return h


def seconds_of(work: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["train", "infer"])
    parser.add_argument("graph", type=Path)
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="fp32")
    parser.add_argument("--model", choices=["sage", "gat"], default="sage")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = args.precision == "tf32"
    names = ("edge_index", "x", "y", "train_idx")
    (rows, indices), x, y, train = (
        torch.from_numpy(np.load(args.graph / f"{n}.npy")).to(args.device) for n in names
    )
    # The edges are symmetric, and sorted by row.
    indptr = torch.searchsorted(rows, torch.arange(len(x) + 1, device=args.device))
    local = torch.empty_like(y)
    net = Net(args.model, x.shape[1], int(y.max()) + 1).to(args.device)
    optimizer = torch.optim.Adam(net.parameters(), 3e-3, fused=True)
    autocast = torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16")

    def epoch() -> None:
        for seeds in train[torch.randperm(len(train), device=args.device)].split(BATCH):
            nodes, blocks = sample(indptr, indices, seeds, local)
            with autocast:
                loss = torch.nn.functional.cross_entropy(net(x[nodes], blocks), y[seeds])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    if args.job == "train":
        seconds = seconds_of(epoch, args.device)
    else:
        matrix = torch.sparse_csr_tensor(indptr, indices, torch.ones(len(indices), device=args.device))
        with torch.no_grad():
            seconds = seconds_of(lambda: net.eval()(x, [(matrix, len(x))] * 3), args.device)
    print(json.dumps({**vars(args), "graph": args.graph.name, "seconds": round(seconds, 4)}))


if __name__ == "__main__":
    main()
