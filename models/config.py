"""The `model.*` keys."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import Field, field_serializer

from gtrain.graph.block import Normalisation
from gtrain.settings import Count, Probability, Settings, import_path


class ModelConfig(Settings):
    section: ClassVar[str] = "model"

    name: str | Callable[..., Any] = "sage"
    """The layer: gcn, sage, gat, rgcn, rgat, mlp, or your own as `package.module:Name`."""
    layers: Count = 2
    """Layers, which is also the hops that a prediction looks at."""
    hidden: Count = 256
    """The width between layers."""
    heads: Count = 4
    """Attention heads of gat and rgat, which share `hidden`. The output layer has one."""
    dropout: Probability = 0.5
    """Dropout between layers."""
    input_norm: Literal["none", "l1", "l2"] = "none"
    """Scale each node's features to length 1 by this norm."""
    input_dropout: Probability = 0.0
    """Dropout of the input features and embeddings."""
    attention_dropout: Probability = 0.0
    """Dropout of attention weights."""
    norm: Literal["none", "layer", "batch"] = "layer"
    """The norm between layers."""
    residual: bool = False
    """Add each hidden layer's input to its output, through a linear map where the widths differ."""
    classifier: bool = False
    """Keep all layers `hidden` wide, and classify with a linear map after them."""
    adjacency: Normalisation = "symmetric"
    """How gcn normalises A + I: symmetric, random_walk or none."""
    bases: Count | None = None
    """Build rgcn's relation weights from this many shared matrices."""
    embeddings: Literal["all", "non_target", "none"] = "all"
    """Which featureless nodes learn a vector of their own: all, non_target or none. The others of a type
    share one."""
    label_inputs: bool = False
    """Show training labels to the model, except those of the nodes being scored."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for a layer of your own."""

    def embeds(self, node_type: int) -> bool:
        """Return whether the nodes of this type have embeddings, if they have no features."""
        return self.embeddings == "all" or (self.embeddings == "non_target" and node_type > 0)

    @field_serializer("name")
    def _as_text(self, name: Any) -> str:
        return (
            name
            if isinstance(name, str)
            else import_path(name if hasattr(name, "__qualname__") else type(name))
        )
