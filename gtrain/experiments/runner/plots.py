"""Scores against time, as inline SVG. Time is on a log scale, since methods differ by factors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from gtrain.report import charts
from gtrain.report.markup import tag

_COLOURS = (
    "#2563c9",
    "#d9640a",
    "#1a9358",
    "#c92a4b",
    "#7c4dcc",
    "#0e9aa7",
    "#8a5a2b",
    "#d65db1",
    "#8a8f00",
    "#1d2430",
)
INK = len(_COLOURS) - 1  # the style of a line in the colour of text
_DASHES = ("none", "6 3", "2 3")
_WIDTH, _HEIGHT = 480, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 464, 28, 264
_RULE = "var(--rule)"
_SHORTEST = 1e-6  # seconds


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]  # seconds, and a score from 0 to 1
    style: int
    spread: float = 0.0  # drawn as a bar above and below each point

    @property
    def stroke(self) -> dict[str, str]:
        turn, colour = divmod(self.style, len(_COLOURS))
        return {"stroke": _COLOURS[colour], "stroke_dasharray": _DASHES[turn % len(_DASHES)]}


def against_time(title: str, caption: str, series: Sequence[Series], *, dots: bool) -> Element:
    """With `dots` the points are marked. Without, they are curves, and their steep start is cut off."""
    scores = [y + side * line.spread for line in series for _, y in line.points for side in (-1, 1)]
    if not dots:
        ends = [line.points[-1][1] for line in series]
        floor = min(ends) - max(0.1, (max(ends) - min(ends)) / 2)
        scores = [max(score, floor) for score in scores]
    up = charts.Axis.over([min(1.0, max(0.0, score)) for score in scores], _BOTTOM, _TOP, 0.01)
    shown = [(line, _from_above(line.points, up.ticks[0])) for line in series]
    ticks = _time_ticks([max(x, _SHORTEST) for _, points in shown for x, _ in points])
    across = charts.Axis([math.log(tick) for tick in ticks], _LEFT, _RIGHT)
    parts = [charts.text(title, 0, 12, "start", style="fill:var(--ink);font-size:13px;font-weight:600")]
    for value in up.ticks:
        parts.append(tag("path", d=f"M{_LEFT} {up.place(value):.1f}H{_RIGHT}", stroke=_RULE))
        parts.append(charts.text(f"{value:.0%}", _LEFT - 6, up.place(value) + 4, "end"))
    for tick, x in zip(ticks, map(across.place, across.ticks), strict=True):
        parts.append(tag("path", d=f"M{x:.1f} {_TOP}V{_BOTTOM}", stroke=_RULE))
        parts.append(charts.text(f"{tick:g}", x, _BOTTOM + 16))
    parts.append(charts.text(caption, (_LEFT + _RIGHT) / 2, _BOTTOM + 31))
    for line, points in reversed(shown):  # the first lies on top
        places = [(across.place(math.log(max(x, _SHORTEST))), up.place(y)) for x, y in points]
        reach = up.place(0) - up.place(line.spread)
        parts.append(tag("g", tag("title", line.name), *_marks(line, places, reach, dots)))
    return charts.svg(title, _WIDTH, _HEIGHT, parts)


def _from_above(points: Sequence[tuple[float, float]], floor: float) -> list[tuple[float, float]]:
    """Return the points from `floor` up, after the one at which a rising curve crosses it."""
    first = next(number for number, (_, y) in enumerate(points) if y >= floor - 1e-9)
    if not first:
        return list(points)
    (x0, y0), (x1, y1) = points[first - 1 : first + 1]
    return [(x0 + (x1 - x0) * (floor - y0) / (y1 - y0), floor), *points[first:]]


def _time_ticks(seconds: Sequence[float]) -> list[float]:
    low, high = min(seconds) / 1.05, max(seconds) * 1.05
    factors = (1, 2, 5) if high / low < 300 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    first = max((tick for tick in ticks if tick <= low), default=ticks[0])
    last = min((tick for tick in ticks if tick >= high), default=ticks[-1])
    return [tick for tick in ticks if first <= tick <= last]


def _marks(
    line: Series, places: Sequence[tuple[float, float]], reach: float, dots: bool
) -> Iterator[Element]:
    colour, path = line.stroke["stroke"], " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    yield tag("polyline", points=path, fill="none", stroke_width=1.7, stroke_linejoin="round", **line.stroke)
    for x, y in places if dots else places[-1:]:
        if reach:
            yield tag("path", d=f"M{x:.1f} {y - reach:.1f}v{2 * reach:.1f}", stroke=colour)
        yield _dot(line, x, y)


def _dot(line: Series, x: float, y: float) -> Element:
    colour = line.stroke["stroke"]
    return tag(
        "circle", cx=x, cy=y, r=3.2, stroke=colour, fill=colour if line.style < len(_COLOURS) else "#fff"
    )


def legend(series: Sequence[Series]) -> Element:
    def entry(line: Series) -> Element:
        stroke = tag("path", d="M0 5H28", stroke_width=1.7, **line.stroke)
        return tag(
            "span", tag("svg", stroke, _dot(line, 14, 5), viewBox="0 0 28 10", width=28), f" {line.name}"
        )

    return tag("div", *map(entry, series), style="display:flex;flex-wrap:wrap;gap:2px 20px;margin:4px 0 16px")
