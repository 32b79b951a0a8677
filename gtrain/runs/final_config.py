"""The `final.*` keys: what follows training."""

from typing import ClassVar

from gtrain.settings import Settings


class FinalConfig(Settings):
    section: ClassVar[str] = "final"

    baselines: bool = True
    """Score label propagation and a features-only model too, to show whether the graph helped."""
    correct_and_smooth: bool = True
    """Try Correct and Smooth, and keep it if the validation score improves."""
    calibrate: bool = True
    """Fit the temperature of the confidences on the validation nodes."""
