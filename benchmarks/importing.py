"""Time `gtrain import` on made-up tables, and watch its private memory from outside (Linux only).

Ids are text, and there is a node for every ten edge rows.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

_AT_ONCE = 1_000_000
_PLAIN = pyarrow.csv.WriteOptions(quoting_style="none")
_SECONDS_BETWEEN_LOOKS = 0.005


def ids(numbers: np.ndarray) -> pa.Array:
    scrambled = numbers * 2_654_435_761 % 2**32  # one to one, and in no helpful order
    return pc.binary_join_element_wise("customer", pa.array(scrambled).cast(pa.string()), "-")


def node_rows(nodes: int, columns: int) -> Iterator[pa.Table]:
    rng = np.random.default_rng(0)
    for start in range(0, nodes, _AT_ONCE):
        count = min(_AT_ONCE, nodes - start)
        scores = {f"score{number}": rng.random(count).round(6) for number in range(columns)}
        yield pa.table({"id": ids(start + np.arange(count)), "label": rng.integers(10, size=count), **scores})


def edge_rows(rows: int, nodes: int) -> Iterator[pa.Table]:
    rng = np.random.default_rng(1)
    for start in range(0, rows, _AT_ONCE):
        src, dst = rng.integers(nodes, size=(2, min(_AT_ONCE, rows - start)))
        yield pa.table({"src": ids(src), "dst": ids(dst)})


def write(file: Path, parts: Iterator[pa.Table]) -> None:
    first = next(parts)
    with (
        pyarrow.csv.CSVWriter(file, first.schema, write_options=_PLAIN)
        if file.suffix == ".csv"
        else pyarrow.parquet.ParquetWriter(file, first.schema)
    ) as writer:
        writer.write_table(first)
        for part in parts:
            writer.write_table(part)


def private_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE))) / 2**10


def measure(folder: Path, settings: list[str]) -> tuple[float, float]:
    """Return the seconds and the peak private MiB of the whole command."""
    store, started, peak = folder.with_suffix(".store"), time.perf_counter(), 0.0
    command = subprocess.Popen([sys.executable, "-m", "gtrain", "import", folder, "--out", store, *settings])
    while command.poll() is None:
        peak = max(peak, private_mib(command.pid))
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    seconds = time.perf_counter() - started
    if command.returncode:
        sys.exit("The import failed.")
    shutil.rmtree(store)
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the tables are made, and kept for the next time")
    parser.add_argument("--rows", type=int, default=20_000_000, help="of the edge table")
    parser.add_argument("--columns", type=int, default=1, help="of numbers, in the node table")
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--memory", help="the bound, such as 700MiB")
    args = parser.parse_args()
    if not (folder := args.folder / f"{args.rows}x{args.columns}-{args.format}").exists():
        (aside := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        write(aside / f"nodes.{args.format}", node_rows(args.rows // 10, args.columns))
        write(aside / f"edges.{args.format}", edge_rows(args.rows, args.rows // 10))
        aside.rename(folder)
    seconds, mib = measure(folder, [f"memory={args.memory}"] if args.memory else [])
    size = sum(file.stat().st_size for file in folder.iterdir()) / 2**20
    print(f"{size:,.0f} MiB of tables: {seconds:.1f} s, peak private memory {mib:,.0f} MiB")


if __name__ == "__main__":
    main()
