"""The training loss: that of the kind of label or the user's own, with smoothing and weights."""

from torch import Tensor

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.graph import Graph
from gtrain.memory.transfer import send
from gtrain.training import plugins
from gtrain.training.config import TrainConfig


class Objective:
    """Sums the losses of a batch's scored nodes."""

    def __init__(self, config: TrainConfig, graph: Graph, nodes: Array) -> None:
        """`nodes` are the training nodes, whose labels alone decide the class weights."""
        self.own = None if config.loss is None else plugins.load(config.loss, "train.loss")
        self._kind, self._smoothing, self._class_weights = graph.examples.kind, config.label_smoothing, None
        if config.class_weights is not None:
            labels = graph.labels[nodes[graph.labelled[nodes]]]
            self._class_weights = self._kind.class_weights(config.class_weights, labels, self.own is not None)

    def total(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        """Return the weighted sum of the nodes' losses. `weights` are the sampler's."""
        if self._class_weights is not None:
            self._class_weights = send(self._class_weights, labels.device)
            if (of_classes := self._kind.node_weights(labels, self._class_weights)) is not None:
                weights = of_classes if weights is None else weights * of_classes
        if self.own is None:
            losses = self._kind.losses(logits, labels, self._smoothing, self._class_weights)
        else:
            losses = self.own(logits, labels)
        if not isinstance(losses, Tensor) or losses.shape not in ((), (len(labels),)):
            found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise InputError(f"train.loss must return a tensor of {len(labels)} losses, not {found}.")
        if losses.ndim == 0 and weights is not None:
            raise InputError(
                "train.loss returned one number, but the nodes have weights. "
                "Return a loss for each node, as reduction='none' does."
            )
        losses = losses.expand(len(labels))  # one number is taken for their mean
        return (losses if weights is None else losses * weights).sum()
