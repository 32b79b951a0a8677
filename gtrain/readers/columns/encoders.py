"""Fitted encoders, one for each kind of column. They are plain data, and none of them sees a label."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow.compute as pc
import scipy.sparse
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.ids import Ids
from gtrain.memory.arrow import even_chunks
from gtrain.readers.columns import tokens, vectors
from gtrain.readers.columns.column import TEXT, Column
from gtrain.readers.columns.dates import read_dates
from gtrain.readers.columns.numbers import read_marked
from gtrain.readers.config import DataConfig

_HEAVY_TAIL = 10  # standard deviations; a column that reaches further is compressed
_CYCLES = (365.2425, 7.0, 1.0)  # days


class Encoded(NamedTuple):
    """The features of one chunk of cells. An encoder yields at least one."""

    matrix: Any  # a dense or scipy matrix, with a row a cell
    fallbacks: int = 0  # unseen values or, among numbers, gaps that the encoder was not fitted on


def _way_out(column: Column) -> str:
    return f"Correct it, or set {column.set_kind('category')} (or text, or skip)."


class _Frozen(BaseModel):
    """The base of the encoders: immutable, and saved as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Scale(_Frozen):
    """Standardises numbers. A gap becomes the mean, and is marked in a column of its own."""

    mean: float = 0.0
    deviation: float = 1.0
    squeeze: tuple[float, float] | None = None  # the centre and unit of asinh, for heavy tails
    marks_gaps: bool = False

    @classmethod
    def fit(cls, numbers: Array) -> Self:
        known = np.sort(numbers[~np.isnan(numbers)])  # sorted, so that the order of rows cannot move a sum
        marks_gaps, squeeze = len(known) < len(numbers), None
        if ((known == 0) | (known == 1)).all():  # a rare flag would become huge
            return cls(marks_gaps=marks_gaps)
        mean, deviation = known.mean(), known.std()
        if max(mean - known[0], known[-1] - mean) > _HEAVY_TAIL * deviation:
            centre = float(np.median(known))
            squeeze = centre, float(np.median(np.abs(known[known != centre] - centre)))
            known = np.arcsinh((known - centre) / squeeze[1])
            mean, deviation = known.mean(), known.std()
        deviation = deviation if known[0] != known[-1] else 1.0
        return cls(mean=mean, deviation=deviation, squeeze=squeeze, marks_gaps=marks_gaps)

    def encode(self, numbers: Array) -> Encoded:
        gaps = np.isnan(numbers)
        if self.squeeze:
            numbers = np.arcsinh((numbers - self.squeeze[0]) / self.squeeze[1])
        scaled = np.where(gaps, 0, (numbers - self.mean) / self.deviation)
        if self.marks_gaps:
            return Encoded(np.column_stack([scaled, gaps]).astype(np.float32))
        return Encoded(scaled[:, None].astype(np.float32), int(gaps.sum()))


class Number(_Frozen):
    """A standardised number, with the decimal mark and the unit that the training data showed."""

    kind: Literal["number"] = "number"
    column: str
    scale: Scale
    decimal: str | None = None
    unit: str | None = None

    @classmethod
    def fit(cls, column: Column, cells: Array, config: DataConfig) -> Self:
        numbers, decimal = read_marked(column, config.decimal, units := set[str](), _way_out(column))
        scale = Scale.fit(numbers[cells])
        return cls(column=column.name, scale=scale, decimal=decimal, unit=min(units, default=None))

    def encode(self, column: Column, config: DataConfig) -> Iterator[Encoded]:
        units = {self.unit} if self.unit else set()
        numbers, _ = read_marked(column, config.decimal, units, "Correct it.", self.decimal)
        return (self.scale.encode(numbers[chunk]) for chunk in even_chunks(len(numbers), 16))


class Date(_Frozen):
    """The time itself, and its place in the year, the week and the day."""

    kind: Literal["date"] = "date"
    column: str
    scale: Scale
    day_first: bool | None
    has_times: bool

    @classmethod
    def fit(cls, column: Column, cells: Array, config: DataConfig) -> Self:
        days, day_first = read_dates(column, config.day_first, _way_out(column))
        has_times = bool((days[cells] % 1 > 0).any())
        return cls(column=column.name, scale=Scale.fit(days[cells]), day_first=day_first, has_times=has_times)

    def encode(self, column: Column, config: DataConfig) -> Iterator[Encoded]:
        days, _ = read_dates(column, self.day_first if config.day_first is None else config.day_first)
        return (self._encoded(days[chunk]) for chunk in even_chunks(len(days), 64))

    def _encoded(self, days: Array) -> Encoded:
        angles = 2 * np.pi * days[:, None] / np.array(_CYCLES if self.has_times else _CYCLES[:-1])
        scaled, fallbacks = self.scale.encode(days)
        waves = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        return Encoded(np.hstack([scaled, waves]).astype(np.float32), fallbacks)


class Category(_Frozen):
    """One column a value. An empty cell, and a value not seen in fitting, has none set."""

    kind: Literal["category"] = "category"
    column: str
    values: list[str]

    @classmethod
    def fit(cls, column: Column, cells: Array, config: DataConfig) -> Self:
        values, _ = tokens.commonest(column.take(cells), tokens.categories, 1, config.vocabulary)
        return cls(column=column.name, values=values)

    def encode(self, column: Column, config: DataConfig) -> Iterator[Encoded]:
        return _counts(column, tokens.categories, self.values)


class List(_Frozen):
    """One column an item, in rows of length 1."""

    kind: Literal["list"] = "list"
    column: str
    values: list[str]
    separator: str

    @classmethod
    def fit(cls, column: Column, cells: Array, config: DataConfig) -> Self:
        separator = tokens.separator_of(fitted := column.take(cells))
        cut = partial(tokens.folded_items, separator=separator)
        values, _ = tokens.commonest(fitted, cut, 1, config.vocabulary)
        return cls(column=column.name, values=values, separator=separator)

    def encode(self, column: Column, config: DataConfig) -> Iterator[Encoded]:
        cut = partial(tokens.folded_items, separator=self.separator)
        for counts, unseen in _counts(column, cut, self.values):
            counts.data[:] = 1
            yield Encoded(_of_length_one(counts), unseen)


class Vector(_Frozen):
    """Lists of numbers of one length, such as embeddings, used as they are."""

    kind: Literal["vector"] = "vector"
    column: str
    length: int
    separator: str
    decimal: str | None = None

    @classmethod
    def fit(cls, column: Column, cells: Array, config: DataConfig) -> Self:
        fitted = column.take(cells)
        separator = vectors.separator_of(fitted)
        first = fitted.first_filled(1000)
        lengths = [np.bincount(vectors.items(chunk, separator).cells) for chunk in first.chunks()]
        commas = separator != "," and pc.any(pc.match_substring_regex(column.text(), r"\d,\d")).as_py()
        return cls(
            column=column.name,
            length=vectors.usual_length(np.concatenate(lengths)),
            separator=separator,
            decimal=(config.decimal or "comma") if commas else "point",
        )

    def encode(self, column: Column, config: DataConfig) -> Iterator[Encoded]:
        for rows in even_chunks(len(column), 4 * self.length):  # an empty cell becomes a whole row too
            yield from (self._encoded(chunk, config) for chunk in column.cut(rows).chunks())

    def _encoded(self, column: Column, config: DataConfig) -> Encoded:
        values, cells = vectors.items(column, self.separator)
        if values.type == TEXT and (cut := max(pc.index(values, dots).as_py() for dots in ("...", "…"))) >= 0:
            raise column.fail(
                cells[cut], "is cut short by '...'. Save every number: call .tolist() first, or use Parquet."
            )
        lengths = np.bincount(cells, minlength=len(column))
        if len(bad := np.flatnonzero((lengths != self.length) & (lengths > 0))):
            hint = f", or set {column.set_kind('list')} (or skip)" if config.for_training else ""
            raise column.fail(bad[0], f"has {lengths[bad[0]]} numbers, not {self.length}. Correct it{hint}.")
        items = Column(column.name, values, column.source, column.rows[cells])
        numbers, _ = read_marked(items, None, set(), "Correct it.", self.decimal or "point")
        matrix = np.zeros((len(column), self.length), np.float32)
        matrix[lengths > 0] = np.nan_to_num(numbers).reshape(np.count_nonzero(lengths), self.length)
        return Encoded(matrix, int((lengths == 0).sum() + np.isnan(numbers).sum()))


class Text(_Frozen):
    """TF-IDF over the words that at least two cells share, with a logarithmic count and rows of length 1."""

    kind: Literal["text"] = "text"
    column: str
    words: list[str]
    weights: list[float]

    @classmethod
    def fit(cls, column: Column, cells: Array, config: DataConfig) -> Self:
        words, spread = tokens.commonest(column.take(cells), tokens.words, 2, config.vocabulary)
        weights = 1 + np.log((1 + len(cells)) / (1 + spread))
        return cls(column=column.name, words=words, weights=weights.round(6).tolist())

    def encode(self, column: Column, config: DataConfig) -> Iterator[Encoded]:
        weights = np.array(self.weights, np.float32)
        for counts, _ in _counts(column, tokens.words, self.words):  # rare words are the normal case
            counts.data = (1 + np.log(counts.data)) * weights[counts.indices]
            yield Encoded(_of_length_one(counts))


class TextModel(_Frozen):
    """Text embedded by a sentence-transformers model."""

    kind: Literal["text model"] = "text model"
    column: str
    model: str

    @classmethod
    def fit(cls, column: Column, cells: Array, config: DataConfig) -> Self:
        return cls(column=column.name, model=str(config.text_model))

    def encode(self, column: Column, config: DataConfig) -> Iterator[Encoded]:
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError:
            raise InputError("data.text_model needs the library sentence-transformers. Install it.") from None
        name = config.text_model or self.model
        try:
            model = SentenceTransformer(name)
        except (OSError, ValueError) as error:
            raise InputError(f"data.text_model={name!r} cannot be loaded: {error}") from None
        for chunk in map(column.cut, even_chunks(len(column), 1024)):
            matrix = model.encode(chunk.text().fill_null("").to_pylist(), normalize_embeddings=True)
            yield Encoded(np.asarray(matrix, np.float32) * chunk.filled[:, None])


Encoder = Number | Date | Category | List | Vector | Text | TextModel
KINDS: dict[str, type[Encoder]] = {
    "number": Number,
    "date": Date,
    "category": Category,
    "list": List,
    "vector": Vector,
    "text": Text,
}
ENCODERS = TypeAdapter(list[Annotated[Encoder, Field(discriminator="kind")]])


def _counts(column: Column, cut: Callable[[Column], tokens.Tokens], known: list[str]) -> Iterator[Encoded]:
    names = Ids.of(known).indexed()
    for chunk in column.chunks():
        codes = names.find((found := cut(chunk)).texts)
        yield Encoded(found.counts(codes, (len(chunk), len(known))), int((codes < 0).sum()))


def _of_length_one(matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    lengths = np.sqrt(matrix.multiply(matrix).sum(axis=1))
    matrix.data /= np.repeat(lengths, np.diff(matrix.indptr))
    return matrix
