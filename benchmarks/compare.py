"""Run gtrain, DGL and PyG in turn on the same work, and print how many times faster gtrain is.

    python benchmarks/compare.py DIR [--graph arxiv products] [--work sage gat] [--peers dgl]

DIR keeps the graphs and the peers, which are made and installed (with micromamba) if they are missing.
Run it on an idle machine: times drift, so only ratios of runs taken in turn mean anything.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
# Much of the peers' time is page faults, which these settings of glibc's allocator avoid.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
# For a peer that runs out of memory with those: fewer faults, and nothing is kept. It needs glibc 2.35.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
VARIANTS = {"": {}, " tuned": TUNED, " huge pages": HUGE_PAGES}
WORK = {
    "sample": ("An epoch of sampling", ["sample"]),
    "sage": ("GraphSAGE epoch, fp32", ["train"]),
    "sage_bf16": ("GraphSAGE epoch, bf16", ["train", "--bf16"]),
    "gat": ("GAT epoch, fp32", ["train", "--model", "gat"]),
    "infer": ("Exact inference, fp32", ["infer"]),
    "fit": ("Time to 85% validation accuracy", ["fit", "--target", "0.85"]),
}
USUAL_WORK = {
    "arxiv": ["sample", "sage", "sage_bf16", "gat", "infer"],
    "products": ["sample", "sage", "infer"],
    "wordnet": ["fit"],
}
OUTRUN = 1.5  # a peer that takes so many times as long as the other, as installed, runs only once
Contender = tuple[list[str], dict[str, str]]  # a command, and what it adds to the environment
Round = dict[str, dict[str, float]]  # each contender's seconds and peak_mib


def prepare(args: argparse.Namespace, name: str) -> Path:
    graph = args.folder / name
    if not (graph / "test_idx.npy").exists():
        if name == "wordnet":
            sys.exit(f"Make {graph} with make_wordnet.py first.")
        subprocess.run([sys.executable, HERE / "make_graph.py", name, graph], check=True, stdout=sys.stderr)
    if not all((args.folder / peer / "bin" / "python").exists() for peer in args.peers):
        subprocess.run(["sh", HERE / "install_peers", args.folder], check=True, stdout=sys.stderr)
    return graph


def own_contenders(args: argparse.Namespace, job: str) -> dict[str, Contender]:
    ours = [sys.executable, str(HERE / "ours.py")]
    found: dict[str, Contender] = {"gtrain": (ours, {})}
    if job in ("train", "infer"):
        found["products alone"] = ([*ours, "--products"], {})
        found |= {"gtrain command": ([*ours, "--command"], {})} if args.command else {}
    return found


def peer_contenders(folder: Path, peers: list[str], variant: str = "") -> dict[str, Contender]:
    starts = {peer: [str(folder / peer / "bin" / "python"), str(HERE / "peer.py"), peer] for peer in peers}
    return {peer + variant: (start, VARIANTS[variant]) for peer, start in starts.items()}


def in_turn(field: dict[str, Contender], arguments: list[str]) -> Round:
    """A contender that the system kills, for want of memory, is left out."""
    taken = {}
    for name, (start, environment) in field.items():
        command = [*start, *arguments]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        if done.returncode == -signal.SIGKILL and name != "gtrain":
            print(f"{name} was killed, probably for want of memory.", file=sys.stderr)
        elif done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
        else:
            taken[name] = json.loads(done.stdout.splitlines()[-1])
    return taken


def run_rounds(args: argparse.Namespace, graph: Path, work: str) -> list[Round]:
    job, *flags = WORK[work][1]
    arguments = [job, str(graph), *flags, *(["--batches", str(args.batches)] if job == "train" else [])]
    field = own_contenders(args, job)
    first = in_turn(field | peer_contenders(args.folder, args.peers), arguments)
    times = {peer: first[peer]["seconds"] for peer in args.peers if peer in first}
    close = [peer for peer in times if times[peer] < OUTRUN * min(times.values())]
    field |= peer_contenders(args.folder, close)
    for variant in () if args.as_installed else (" tuned", " huge pages"):
        first |= in_turn(tuned := peer_contenders(args.folder, close, variant), arguments)
        field |= {name: contender for name, contender in tuned.items() if name in first}
        close = [peer for peer in close if peer + variant not in first]
    return [first, *(in_turn(field, arguments) for _ in range(args.repeats - 1))]


def figures(rounds: list[Round], name: str, key: str = "seconds") -> list[float]:
    return [taken[name][key] for taken in rounds if name in taken]


def ratio(rounds: list[Round], name: str, over: str = "gtrain") -> str:
    ratios = [
        taken[name]["seconds"] / taken[over]["seconds"] for taken in rounds if {name, over} <= set(taken)
    ]
    return f"{median(ratios):.2f}" if ratios else ""


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table_head(*cells: str) -> str:
    return f"\n{row(*cells)}\n{'|---' * len(cells)}|"


def print_details(title: str, rounds: list[Round]) -> None:
    for name in rounds[0]:
        times, peak = figures(rounds, name), max(figures(rounds, name, "peak_mib"))
        each = ", ".join(f"{value:.2f}" for value in times)
        print(row(title, name, f"{median(times):.2f}", each, ratio(rounds, name), f"{peak:,}"), flush=True)


def summary(title: str, rounds: list[Round], peers: list[str]) -> str:
    ran = [peer for peer in peers if peer in rounds[0]]
    faster = min(ran, key=lambda peer: median(figures(rounds, peer)), default="")
    tuned = ratio(rounds, f"{faster} tuned") or ratio(rounds, f"{faster} huge pages")
    return row(title, faster, ratio(rounds, faster), tuned, ratio(rounds, "gtrain", "products alone"))


def usual_work(graph: str) -> list[str]:
    from llvmlite.binding import get_host_cpu_features

    native = any(get_host_cpu_features().get(feature) for feature in ("avx512bf16", "amx-bf16"))
    return [work for work in USUAL_WORK[graph] if native or work != "sage_bf16"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--graph", nargs="+", choices=USUAL_WORK, default=["arxiv", "products"])
    parser.add_argument("--work", nargs="+", choices=WORK, help="by default, all that suits graph and CPU")
    parser.add_argument("--peers", nargs="+", choices=["dgl", "pyg"], default=["dgl", "pyg"])
    parser.add_argument("--batches", type=int, default=10, help="scale an epoch up from so many; 0 for all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--command", action="store_true", help="time `gtrain train` as well as Python")
    parser.add_argument("--as-installed", action="store_true", help="leave out the tuned allocator")
    args = parser.parse_args()
    graphs, lines = [prepare(args, name) for name in args.graph], []
    print(table_head("Work", "Trainer", "Seconds", "Each round", "Times gtrain's", "Peak MiB"))
    for graph in graphs:
        for work in args.work or usual_work(graph.name):
            title, rounds = f"{graph.name}: {WORK[work][0]}", run_rounds(args, graph, work)
            print_details(title, rounds)
            lines.append(summary(title, rounds, args.peers))
    print(table_head("Work", "Faster peer", "Times faster", "Than tuned", "Times the products alone"))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
