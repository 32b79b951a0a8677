"""New data, lined up with the graph that a model was trained on."""

from pathlib import Path

import numpy as np
import pytest

from gtrain import InputError, load_graph
from gtrain.graph.store import open_store, write_store
from gtrain.readers.align import load_like
from gtrain.readers.schema import Schema
from tests.graphs import plain_arrays, typed_graph
from tests.readers.helpers import EDGES, NODES, edges_of, features_of, labels_of, node_names, told, write
from tests.readers.test_typed import FILES, TOML, TURTLE

SAMPLES = Path(__file__).parents[1] / "graph/samples"


def schema_of(folder, data, **options):
    graph = load_graph(data, **options)
    Schema.of(graph).save(folder)
    return graph, Schema.load(folder)


def test_grown_and_shuffled_tables(tmp_path):
    old, schema = schema_of(tmp_path, write(tmp_path / "old", nodes_csv=NODES, edges_csv=EDGES))
    rows = [NODES[0], ["new", "", "", "900", "Rome", "2031-01-01"], *reversed(NODES[1:])]
    write(tmp_path / "new", nodes_csv=[[row[0], *row[:2:-1]] for row in rows], edges_csv=EDGES)
    graph, fallbacks, (trained,) = load_like(schema, tmp_path / "new")
    assert trained.tolist() == [-1, *range(11, -1, -1)]
    assert features_of(graph)[:0:-1].tolist() == features_of(old).tolist()
    assert fallbacks == {"unseen values in 'city'": 1}
    assert (graph.classes, graph.num_outputs, labels_of(graph)) == (old.classes, 2, {})
    assert edges_of(graph) == edges_of(old)
    with pytest.raises(InputError, match="no column 'opened'"):
        load_like(schema, write(tmp_path / "new", nodes_csv=[row[:-1] for row in rows]))


def test_new_classes_follow_the_trained_ones(tmp_path):
    _, schema = schema_of(tmp_path, plain_arrays() | {"y": np.array(["b", "c"] * 30)})
    graph, fallbacks, _ = load_like(schema, plain_arrays() | {"y": np.array(["c", "a"] * 30)})
    assert (graph.classes, graph.labels[:2].tolist(), graph.num_outputs) == (("b", "c", "a"), [1, 2], 2)
    assert fallbacks == {"nodes of an unseen class": 30}
    with pytest.raises(InputError, match=r"5 feature columns.*trained with 7"):
        load_like(schema, plain_arrays(width=5))


def test_relations_keep_their_numbers(tmp_path):
    old, schema = schema_of(tmp_path, write(tmp_path / "old", graph_toml=TOML, **FILES))
    new = {"visits_csv": "what,how,who\n5,type,1\n0,hacked,1\n", "links_csv": "a,b\n0,5\n5,0\n"}
    graph, fallbacks, trained = load_like(schema, write(tmp_path / "new", graph_toml=TOML, **FILES | new))
    assert graph.relations == old.relations
    assert {relation for _, relation, _ in edges_of(graph)} == {"type", "~type", "to", "~to"}
    assert fallbacks == {"edges of the unseen relation 'hacked', left out": 1}
    assert trained[1].tolist() == [0, -1]


def test_what_was_symmetric_in_training_is_mirrored(tmp_path):
    head = "src,relation,dst\n"
    rows = head + "s0,near,s1\ns1,near,s0\ns0,owns,s2\ns2,owned,s0\n"
    _, schema = schema_of(tmp_path, write(tmp_path / "d", nodes_csv=NODES, edges_csv=rows))
    graph = load_like(schema, write(tmp_path / "d", edges_csv=head + "s3,near,s4\ns5,owns,s6\n")).graph
    assert set(edges_of(graph)) == {
        ("s3", "near", "s4"),
        ("s4", "near", "s3"),
        ("s5", "owns", "s6"),
        ("s6", "owned", "s5"),
    }
    with pytest.raises(InputError, match="knows only"):
        load_like(schema, write(tmp_path / "d", edges_csv=EDGES))


def test_a_knowledge_graph_without_its_labels(tmp_path):
    pytest.importorskip("pyoxigraph")
    keys = {"label_predicate": "team", "drop_relations": "member"}
    old, schema = schema_of(tmp_path, write(tmp_path / "old", kg_ttl=TURTLE), **keys)
    new = write(
        tmp_path / "new", kg_ttl="@prefix : <http://e.org/> . :di a :Person ; :knows :bob . :bob a :Person ."
    )
    graph, _, trained = load_like(schema, new)
    assert graph.relations == old.relations
    assert [t.count for t in graph.node_types] == [2, 1, 0]
    assert list(graph.target.ids) == ["http://e.org/di", "http://e.org/bob"]
    assert list(old.target.ids.take(trained[0][1:])) == ["http://e.org/bob"]


def test_saved_file_names_and_feature_indices(tmp_path):
    files = {"shops_csv": "id,kind\na,x\nb,y\n", "edges_csv": "src,dst\na,b\n"}
    keys = {"nodes": "shops.csv", "label": "kind", "feature_file": "words.json"}
    _, schema = schema_of(
        tmp_path, write(tmp_path / "old", words_json='{"a": [0], "b": [2]}', **files), **keys
    )
    graph, fallbacks, _ = load_like(
        schema, write(tmp_path / "new", words_json='{"a": [1, 7], "b": []}', **files)
    )
    assert features_of(graph).tolist() == [[0, 1, 0], [0, 0, 0]]
    assert sum(fallbacks.values()) == 1


def test_a_store_must_have_the_same_encoders(tmp_path):
    old, schema = schema_of(tmp_path, write(tmp_path / "old", nodes_csv=NODES, edges_csv=EDGES))
    new = write(tmp_path / "new", nodes_csv=NODES[:9], edges_csv=EDGES[:2])
    write_store(old, tmp_path / "same")
    write_store(load_graph(new), tmp_path / "other")
    write_store(load_like(schema, new).graph, tmp_path / "like")
    assert told(load_like(schema, tmp_path / "same").graph) == told(old)
    assert features_of(load_like(schema, tmp_path / "like").graph).tolist() == features_of(old)[:8].tolist()
    with pytest.raises(InputError, match="import --like"):
        load_like(schema, tmp_path / "other")


def test_a_built_graph_with_another_layout_is_rebuilt():
    old = typed_graph(multi_label=True)
    graph = load_like(Schema.of(old), typed_graph(multi_label=True, weighted=True)).graph
    assert graph.relations == old.relations and graph.edge_weights is None
    assert set(edges_of(graph)) == set(edges_of(typed_graph(multi_label=True, weighted=True)))


def test_the_first_format_still_opens():
    schema, stored = Schema.load(SAMPLES / "run-1"), open_store(SAMPLES / "store-1")
    graph, fallbacks, trained = load_like(schema, SAMPLES / "tables")
    assert {e["kind"] for e in schema.node_types[0].encoders} == {
        "number",
        "category",
        "list",
        "vector",
        "text",
        "date",
    }
    assert told(graph) == told(stored) and not fallbacks
    assert np.concatenate(trained).tolist() == [0, 1, 2, 0, 1] and len(node_names(graph)) == 5
