"""One small graph, written in each format by that format's own library."""

import gzip
import shutil
import zipfile

import networkx
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
import scipy.sparse

from tests.readers.helpers import features_of, labels_of, pairs_of

pd = pytest.importorskip("pandas")

COUNT = 30
_rng = np.random.default_rng(0)
Y = np.arange(COUNT) % 3
X = (_rng.normal(size=(COUNT, 2)) + Y[:, None]).round(2)
PAIRS = np.unique(_rng.integers(COUNT - 1, size=(2, 70)), axis=1)  # the last node has no edge
ADJ = scipy.sparse.coo_array((np.ones(PAIRS.shape[1]), tuple(PAIRS)), (COUNT, COUNT))
NODES = pd.DataFrame({"id": range(COUNT), "label": Y, "a": X[:, 0], "b": X[:, 1]})
EDGES = pd.DataFrame({"src": PAIRS[0], "dst": PAIRS[1]})


def assert_is_the_sample(graph):
    """Columns are standardised and matrices are not, so features are compared standardised."""

    def standard(x):
        return (x - x.mean(axis=0)) / x.std(axis=0)

    assert graph.num_nodes == COUNT
    assert pairs_of(graph) == {(str(a), str(b)) for a, b in PAIRS.T}
    labels = labels_of(graph)
    assert labels == {str(node): str(label) for node, label in enumerate(Y)}
    np.testing.assert_allclose(standard(features_of(graph)), standard(X[list(map(int, labels))]), atol=1e-4)


def network():
    graph = networkx.DiGraph()
    graph.add_nodes_from(
        (n, {"class": int(Y[n]), "a": float(a), "b": float(b)}) for n, (a, b) in enumerate(X)
    )
    graph.add_edges_from(PAIRS.T.tolist())
    return graph


def tables(folder):
    folder.mkdir(parents=True, exist_ok=True)
    NODES.to_csv(folder / "nodes.csv", index=False)
    EDGES.to_csv(folder / "edges.csv", index=False)
    return folder


def zipped(file, members):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file


def _by_networkx(name, writer):
    def write(folder):
        writer(network(), folder / name)
        return folder / name

    return write


def _graphml_in_a_folder(folder):
    networkx.write_graphml(network(), folder / "shops.graphml")
    return folder


def _mat(**names):
    def write(folder):
        values = {
            "adj": ADJ.tocsc(),
            "x": X,
            "y": Y[:, None],
            "one_hot": scipy.sparse.csc_array(np.eye(3)[Y]),
        }
        scipy.io.savemat(folder / "g.mat", {name: values[key] for key, name in names.items()})
        return folder / "g.mat"

    return write


def _mat_version_4(folder):
    scipy.io.savemat(folder / "g.mat", {"A": ADJ.toarray(), "X": X, "y": Y * 1.0}, format="4")
    return folder


def _matrix_market(folder):
    scipy.io.mmwrite(folder / "graph.mtx", ADJ, field="pattern")
    NODES.to_csv(folder / "nodes.csv", index=False)
    return folder


def _only_matrices(folder):
    scipy.io.mmwrite(folder / "edges.mtx", ADJ)
    scipy.io.mmwrite(folder / "features.mtx", X)
    NODES[["id", "label"]].to_csv(folder / "labels.csv", index=False)
    return folder


def _zip_of(write):
    def write_zip(folder):
        (inner := folder / "packed/graph").mkdir(parents=True)
        write(inner)
        shutil.make_archive(folder / "graph", "zip", inner.parent)
        shutil.rmtree(inner.parent)
        return folder / "graph.zip"

    return write_zip


def _zipped_tables(folder):
    NODES.to_csv(folder / "nodes.csv.zip", index=False)
    EDGES.to_csv(folder / "edges.csv.zip", index=False)
    return folder


def _parquet_parts(folder):
    pyarrow.parquet.write_to_dataset(pa.Table.from_pandas(NODES), folder / "nodes.parquet", ["label"])
    (folder / "edges").mkdir()
    (folder / "edges/_SUCCESS").touch()
    for number, part in enumerate([EDGES[:0], EDGES[:20], EDGES[20:][["dst", "src"]]]):
        part.to_parquet(folder / f"edges/part-{number}.parquet", index=False)
    return folder


def _csv_parts(folder):
    (folder / "nodes").mkdir()
    NODES[:9].to_csv(folder / "nodes/part-0.csv", index=False)
    NODES[9:].to_csv(folder / "nodes/part-1.csv.gz", index=False, header=False)
    EDGES[["dst", "src"]][:0].to_csv(folder / "edges_1.csv", index=False)
    EDGES[["dst", "src"]][:20].to_csv(folder / "edges_2.csv", index=False, header=False)
    EDGES[20:].to_csv(folder / "edges_10.csv", index=False)
    return folder


def geom_gcn(folder):
    rows = [f"{n}\t{X[n, 0]},{X[n, 1]}\t{Y[n]}\n" for n in reversed(range(COUNT))]
    (folder / "out1_node_feature_label.txt").write_text("node_id\tfeature\tlabel\n" + "".join(rows))
    EDGES.to_csv(folder / "out1_graph_edges.txt", sep="\t", index=False, header=["node_id", "node_id"])
    for split in range(2):
        part = (np.arange(COUNT) // 3 + split) % 3
        masks = {f"{name}_mask": np.uint8(part == n) for n, name in enumerate(["train", "val", "test"])}
        np.savez(folder / f"g_split_0.6_0.2_{split}.npz", **masks)
    return folder


def _pyg_root(folder):
    for name in ("raw", "processed"):
        (folder / "g" / name).mkdir(parents=True)
    (folder / "g/processed/data.pt").touch()
    np.savez(folder / "g/raw/g.npz", edges=PAIRS.T, node_features=X, node_labels=Y)
    return folder


def _npy(folder):
    for name, array in {"edge_index": PAIRS, "x": X, "y": Y}.items():
        np.save(folder / name, array)


def _gzipped_gml(folder):
    (folder / "g.txt.gz").write_bytes(gzip.compress("\n".join(networkx.generate_gml(network())).encode()))
    return folder / "g.txt.gz"


# Each writes into an empty folder, and returns what to give as the data.
WRITERS = {
    "graphml": _by_networkx("g.graphml", networkx.write_graphml),
    "graphml as .xml": _by_networkx("g.xml", networkx.write_graphml),
    "graphml in a folder": _graphml_in_a_folder,
    "gml": _by_networkx("g.gml", networkx.write_gml),
    "gml, gzipped": _gzipped_gml,
    "gexf": _by_networkx("g.gexf", networkx.write_gexf),
    "mat": _mat(adj="Network", x="Attributes", y="Label"),
    "mat, one-hot": _mat(adj="network", x="features", one_hot="group"),
    "mat, version 4": _mat_version_4,
    "matrix market": _matrix_market,
    "matrix market alone": _only_matrices,
    "zip of tables": _zip_of(tables),
    "zip of arrays": _zip_of(_npy),
    "zip of a root": _zip_of(_pyg_root),
    "zip of graphml": _zip_of(_graphml_in_a_folder),
    "zipped tables": _zipped_tables,
    "parquet parts": _parquet_parts,
    "csv parts": _csv_parts,
    "geom-gcn": geom_gcn,
    "pyg root": _pyg_root,
}
