"""The tables of a layout, read into one graph."""

from pathlib import Path

from gtrain.errors import InputError
from gtrain.graph.build.raw import PLAIN_RELATION, PLAIN_TYPE, Nodes, RawGraph
from gtrain.graph.ids import Ids
from gtrain.memory.arena import need, release
from gtrain.readers.arrays import check_split_index
from gtrain.readers.config import DataConfig, ForPrediction
from gtrain.readers.tables.edges import EdgeReader
from gtrain.readers.tables.knowledge import warn_of_leaks, with_types
from gtrain.readers.tables.layout import Layout
from gtrain.readers.tables.nodes import TypeReader
from gtrain.readers.tables.readings import Readings
from gtrain.readers.tables.targets import Targets

_WORK, _WORK_A_BYTE = (
    200 << 20,
    32,
)  # of memory for the run at hand: at most, and for each byte of short files


def read_layout(layout: Layout, config: DataConfig) -> RawGraph:
    check_split_index(config.split_index, 1)
    _check_room_to_read(layout)
    readings = Readings(config.readings if isinstance(config, ForPrediction) else None)
    keys = {name: "target" if name == layout.target else f"type {name}" for name in layout.nodes}
    types = {
        name: TypeReader(name, spec, config, readings, keys[name]) for name, spec in layout.nodes.items()
    }
    reader = EdgeReader({name: nodes.numbering for name, nodes in types.items()}, config)
    alone = len(layout.edges) == 1
    for spec in layout.edges:
        between = f"edges/{keys[spec.src.type]}/{keys[spec.dst.type]}/"
        relation = f"{between}{spec.relation or ''}/"
        file = spec.file.name.partition(".")[0] if isinstance(spec.file, Path) else ""
        renamed_from = relation if spec.relation else between if alone else None
        reader.read(spec, readings.of(relation + file, renamed_from), alone=alone)
    edges = reader.finish()
    release()  # or the text of the edges would count towards the peak
    if any(name != layout.target for name, _, _ in reader.label_rows):
        raise InputError(f"data.label_predicate must leave nodes of the type {layout.target!r}.")
    targets = Targets(types[layout.target], [rows[1:] for rows in reader.label_rows])
    splits = targets.splits()
    labels, classes = targets.labels(splits)
    nodes = [  # with plain ids, which keep no hash table
        Nodes(len(t.numbering), t.features(), Ids(t.numbering.ids.arrow), name) for name, t in types.items()
    ]
    for found in types.values():
        found.numbering.report()
    raw = RawGraph(
        nodes, edges, labels, splits, classes, layout.target, targets.times(labels), readings.as_data()
    )
    has_relations = any(e.name != PLAIN_RELATION for e in edges)
    if config.for_training and (has_relations or len(types) > 1):
        warn_of_leaks(raw)
    only_triples = list(types) == [PLAIN_TYPE] and nodes[0].features is None
    return with_types(raw, config) if only_triples and has_relations else raw


def _check_room_to_read(layout: Layout) -> None:
    given = [source for spec in (*layout.nodes.values(), *layout.edges) for _, source in spec]
    size = sum(source.stat().st_size for source in given if isinstance(source, Path) and source.is_file())
    need(min(_WORK, _WORK_A_BYTE * size), "Reading these tables")
