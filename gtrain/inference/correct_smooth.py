"""Correct and Smooth, autoscaled (Huang et al. 2020): spread the training errors, and then the answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gtrain.graph.graph import Graph
from gtrain.graph.pieces import pieces_of
from gtrain.inference import tables
from gtrain.inference.spreading import TINY, Spreader, as_logits, label_rows, with_mass

_STEPS = 10
# The mildest come first, and win a tie.
_CORRECT_ALPHAS, _SCALES, _SMOOTH_ALPHAS = (0.5, 0.9), (0.5, 1.0), (0.0, 0.2, 0.4, 0.6, 0.75, 0.9)
_TRACE = 0.1  # of the network's probability stays, where a correction would take a class to zero or below
_FAINTEST = 1e-4  # a spread error below this is not scaled up in full, since it may be rounding alone


@dataclass(frozen=True)
class CorrectAndSmooth:
    correct_alpha: float
    correction: float  # the L1 length of each node's correction; kept, so that new nodes cannot change it
    smooth_alpha: float
    steps: int = _STEPS

    @property
    def hops(self) -> int:
        """How far away a node's logits can still change an answer."""
        return self.steps * (bool(self.correction) + bool(self.smooth_alpha))

    def apply(self, spreader: Spreader, logits: Tensor) -> Tensor:
        """Return new logits for all target nodes. Those of training nodes have seen their own labels."""
        graph = spreader.graph
        guesses, errors = _guesses_and_errors(graph, logits)
        if self.correction:
            spread = spreader.spread(errors, [self.correct_alpha], self.steps)[0]
            guesses.add_(_directions(graph, spread), alpha=self.correction)
            del spread
        del errors
        smooth = spreader.spread(guesses, [self.smooth_alpha], self.steps)[0]
        del guesses
        return _as_logits(graph, smooth, logits)


def choose(spreader: Spreader, logits: Tensor, merit: Callable[[Tensor], float]) -> CorrectAndSmooth:
    """Return the settings whose logits for the validation nodes have the most `merit`."""
    graph = spreader.graph
    own = tables.taken(logits, graph.splits["val"])
    tried = _candidates(spreader, logits)
    return max(tried, key=lambda pair: merit(_as_logits(graph, pair[1], own)))[0]


def _candidates(spreader: Spreader, logits: Tensor) -> Iterator[tuple[CorrectAndSmooth, Tensor]]:
    """Smoothing is linear, so the guesses and the corrections are smoothed apart, and added at each scale."""
    graph, val = spreader.graph, spreader.graph.splits["val"]
    guesses, errors = _guesses_and_errors(graph, logits)
    total = sum(float(errors[span].abs().sum()) for span in pieces_of(errors))
    mean_error = total / len(graph.splits["train"])
    plain = spreader.spread(guesses, _SMOOTH_ALPHAS, _STEPS, val)
    del guesses
    for smooth_alpha, rows in zip(_SMOOTH_ALPHAS[1:], plain[1:], strict=True):
        yield CorrectAndSmooth(0.0, 0.0, smooth_alpha), rows
    for alpha, spread in zip(_CORRECT_ALPHAS, spreader.spread(errors, _CORRECT_ALPHAS, _STEPS), strict=True):
        added = spreader.spread(_directions(graph, spread), _SMOOTH_ALPHAS, _STEPS, val)
        for size in (scale * mean_error for scale in _SCALES):
            for smooth_alpha, rows, more in zip(_SMOOTH_ALPHAS, plain, added, strict=True):
                yield (
                    CorrectAndSmooth(alpha, size, smooth_alpha),
                    tables.mapped(partial(torch.add, alpha=size), rows, more),
                )


def _as_logits(graph: Graph, spread: Tensor, own: Tensor) -> Tensor:
    return tables.mapped(partial(as_logits, trace=_TRACE, multi_label=graph.multi_label), spread, own)


def _guesses_and_errors(graph: Graph, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return probabilities with the training labels put in, and the errors that this put right."""

    def shares(rows: Tensor) -> Tensor:
        return (with_mass(rows.sigmoid()) if graph.multi_label else rows.softmax(dim=1)).clamp_min_(TINY)

    train, labels = graph.splits["train"], partial(label_rows, graph, classes=logits.shape[1])
    guesses = tables.mapped(shares, logits)
    errors = tables.put(tables.zeros(*guesses.shape), train, lambda some: labels(some) - guesses[some])
    return tables.put(guesses, train, labels), errors


def _directions(graph: Graph, spread: Tensor) -> Tensor:
    """Scale spread errors to length 1, in place. Training nodes are right already."""
    spread /= torch.linalg.vector_norm(spread, 1, dim=1, keepdim=True).clamp_min(_FAINTEST)
    return spread.index_fill_(0, torch.from_numpy(graph.splits["train"]).long(), 0)
