"""The demo graph: scikit-learn's 8 x 8 digits, each joined to its nearest neighbours."""

from gtrain.graph.build.raw import RawGraph
from gtrain.readers import arrays

NAME = "digits"
_NEIGHBOURS = 8
_DARKEST = 16


def read() -> RawGraph:
    from sklearn.datasets import load_digits
    from sklearn.neighbors import kneighbors_graph

    images, labels = load_digits(return_X_y=True)
    return arrays.read({"adj_t": kneighbors_graph(images, _NEIGHBOURS), "x": images / _DARKEST, "y": labels})
