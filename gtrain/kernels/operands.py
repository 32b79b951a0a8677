"""What all three implementations of the operations agree on."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from gtrain.arrays import Array
from gtrain.kernels.sparse import Matrix

EPSILON = 1e-5  # of the norms
SLOPE = 0.2  # of the leaky ReLU


@dataclass(frozen=True, eq=False)
class AttentionEdges:
    """The edges that attention runs over. Every row of `matrix` has an entry above 0."""

    matrix: Matrix
    kinds: Array | Tensor | None = None  # int32, of each entry


class Root(IntEnum):
    """What becomes of a destination's own row. BESIDE and ADDED are each other's adjoint."""

    NONE = 0  # A x
    BESIDE = 1  # [A x | x]
    ADDED = -1  # A u + v, for x = [u | v]
