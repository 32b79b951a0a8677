"""Made-up tables with two node types: shops with columns, and owners known only from the edges."""

import csv

import numpy as np

KINDS = ("bakery", "florist", "grocer")
RELATIONS = ("type", "to", "a.b", "http://example.org/v#near")
SETTINGS = {
    "model": {"name": "rgcn", "hidden": 4, "layers": 2, "label_inputs": True},
    "train": {"epoch_max": 2},
    "final": {"baselines": False},
}
GRAPH_TOML = """
target = "shop"
[nodes.shop]
file = "shops.csv"
id = "id"
label = "kind"
features = { size = "number", street = "category" }
[[edges]]
file = "owns.csv"
relation = "to"
src = { type = "owner", column = "owner" }
dst = { type = "shop", column = "shop" }
"""
RELATION_TOML = """
[[edges]]
file = "near{number}.csv"
relation = "{name}"
src = {{ type = "shop", column = "a" }}
dst = {{ type = "shop", column = "b" }}
"""


def shop_rows(count=90):
    """Neighbours are mostly of one kind. Owners and shops share the ids 0, 1, 2 and so on."""
    rng = np.random.default_rng(0)
    shops = [
        [str(n), KINDS[n % 3], round(n % 3 + rng.normal(), 2), rng.choice(["high", "low", "mill"])]
        for n in range(count)
    ]
    tables = {"shops": shops, "owns": [[str(n % 12), str(n)] for n in range(count)]}
    for number in range(len(RELATIONS)):
        starts = rng.integers(count, size=count // 2)
        ends = (starts + 3 * rng.integers(1, count // 3, size=len(starts))) % count
        tables[f"near{number}"] = [[str(a), str(b)] for a, b in zip(starts, ends, strict=True)]
    return tables


def grown(tables):
    """Add a component of its own, with a street and an owner that are new."""
    more = {
        "shops": [["x", "bakery", 0.1, "harbour"], ["y", "tailor", 2.0, "high"], ["z", "", 1.0, "low"]],
        "owns": [["newcomer", "x"], ["newcomer", "y"]],
        "near0": [["x", "z"]],
    }
    return {name: rows + more.get(name, []) for name, rows in tables.items()}


def write_shops(folder, tables, shuffled=False):
    folder.mkdir(parents=True)
    headers = {"shops": ["id", "kind", "size", "street"], "owns": ["owner", "shop"]}
    for name, rows in tables.items():
        order = np.random.default_rng(1).permutation(len(rows)) if shuffled else range(len(rows))
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [headers.get(name, "ab"), *(rows[n] for n in order)]
            )
    parts = [RELATION_TOML.format(number=number, name=name) for number, name in enumerate(RELATIONS)]
    (folder / "graph.toml").write_text(GRAPH_TOML + "".join(reversed(parts) if shuffled else parts))
    return folder
