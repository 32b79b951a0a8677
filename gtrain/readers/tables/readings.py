"""What the first read worked out about each table. It is saved, and later data is read by it."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter

LabelForm = Literal["cells", "marks", "one-hot"]


class Reading(BaseModel):
    """How one table is read. A reader follows the fields that are set, and fills in the others."""

    model_config = ConfigDict(extra="forbid")

    header: list[str] | None = None  # its first names; empty for a table without a header
    columns: dict[str, str] = {}  # by role: id, label, src, dst, relation or weight
    rivals: list[str] = []  # features that are called like a label
    decimal: str | None = None  # of edge weights
    unit: str | None = None
    decimals: list[str | None] = []  # for each column of a feature matrix
    indices: bool | None = None  # whether a JSON map lists feature indices, and not the features themselves
    labels: LabelForm | None = None  # how several columns give the labels


READINGS = TypeAdapter(dict[str, Reading])


class Readings:
    """The readings of all tables of a graph, each under a key that says what the table is for."""

    def __init__(self, trained: Mapping[str, Any] | None) -> None:
        self._trained = READINGS.validate_python(trained or {})
        self._own: dict[str, Reading] = {}

    def of(self, key: str, renamed_from: str | None = None) -> Reading:
        """Copy training's reading for `key`, or for the only key that starts with `renamed_from`."""
        near = [name for name in self._trained if renamed_from and name.startswith(renamed_from)]
        trained = self._trained.get(key) or (self._trained[near[0]] if len(near) == 1 else Reading())
        self._own[key] = trained.model_copy(deep=True)
        return self._own[key]

    def as_data(self) -> dict[str, Any]:
        found = READINGS.dump_python(self._own, exclude_defaults=True)
        return {key: reading for key, reading in found.items() if reading}
