"""Part of a batch: some of its output nodes, with exactly the edges and inputs that they had in it."""

from dataclasses import replace

import numpy as np

from gtrain.arrays import Array
from gtrain.graph.batch import Batch, Inputs, TypeInputs
from gtrain.graph.block import Block
from gtrain.kernels.sparse import row_entries


def part_of(batch: Batch, outputs: Array) -> Batch:
    """`outputs` are positions among the output nodes. All is done by position, since a node may repeat."""
    rows, blocks = outputs, []
    for block in reversed(batch.blocks):
        part, rows = _rows_of(block, rows)
        blocks.append(part)
    weights = None if batch.loss_weights is None else batch.loss_weights[outputs]
    return Batch(
        tuple(reversed(blocks)), _inputs_of(batch.inputs, rows), batch.output_nodes[outputs], weights
    )


def _rows_of(block: Block, rows: Array) -> tuple[Block, Array]:
    """Return the block of these rows, and where its sources lie in the old one."""
    indptr, entries = row_entries(block.indptr, rows)
    indices, others = block.indices[entries], np.zeros(block.num_sources, bool)
    others[indices], others[rows] = True, False
    sources = np.concatenate([rows, np.flatnonzero(others)])
    places = np.empty(block.num_sources, np.int32)
    places[sources] = np.arange(len(sources))
    edges, scale = (None if values is None else values[entries] for values in (block.edges, block.scale))
    nodes = block.nodes[sources]
    return replace(
        block, nodes=nodes, indptr=indptr, indices=places[indices], edges=edges, scale=scale
    ), sources


def _inputs_of(inputs: Inputs, rows: Array) -> Inputs:
    """Features are taken from the batch, not from the graph, since a transform may have changed them."""
    types = []
    for part in inputs.types:
        within = np.full(len(inputs.nodes), -1, np.int32)
        within[slice(None) if part.places is None else part.places] = np.arange(len(part.members))
        places = np.flatnonzero(within[rows] >= 0)
        if len(taken := within[rows[places]]):
            features = None if part.features is None else part.features.take(taken)
            types.append(TypeInputs(part.node_type, places, part.members[taken], features))
    return replace(inputs, nodes=inputs.nodes[rows], types=tuple(types))
