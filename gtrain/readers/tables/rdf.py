"""N-Triples and Turtle, as a table of subjects, predicates and objects."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gtrain.errors import InputError
from gtrain.memory.arrow import check_reader_room
from gtrain.readers.columns.column import TEXT
from gtrain.readers.files import open_bytes, suffix
from gtrain.readers.tables.table import Table

SUFFIXES = (".nt", ".ttl")
_OPENING = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*(?:@prefix|@base|(?i:prefix) \S*: *<"
    rb"|(?:<[^\s>]+>|_:\S+) +<[^\s>]+> .*\.\s)"
)
_MADE_UP = re.compile(r"_:[0-9a-f]{24,32}")  # the parser's random name for an anonymous node
_AT_ONCE = 1 << 17
_NO_PARENT = "", ""
_ANONYMOUS_BYTES = 500  # that are kept of each such node until the file ends

Triple = tuple[str, str, str]


def matches(file: Path, head: bytes) -> bool:
    return suffix(file) in SUFFIXES or _OPENING.match(head) is not None


class _Anonymous:
    """Names each `[ ... ]` after what points to it, so that it is the same node in a file that has grown."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._counts = Counter[tuple[str, str]]()

    def renamed(self, rows: list[Triple]) -> list[Triple]:
        terms = dict.fromkeys(term for row in rows for term in row[::2] if term.startswith("_:"))
        if not (made_up := list(filter(_MADE_UP.fullmatch, terms))):
            return rows
        count = len(self._names) + len(made_up)  # the tables may double with these
        check_reader_room(_ANONYMOUS_BYTES * count // 2, f"Naming the first {count:,} anonymous nodes")
        parents = {to: (subject, predicate) for subject, predicate, to in rows if to in terms}
        for term in made_up:
            chain: dict[str, None] = {}
            while _MADE_UP.fullmatch(term) and term not in self._names and term not in chain:
                chain[term] = None
                term = parents.get(term, _NO_PARENT)[0]
            for link in reversed(chain):
                self._name(link, *parents.get(link, _NO_PARENT))
        return [(self._names.get(s, s), predicate, self._names.get(o, o)) for s, predicate, o in rows]

    def _name(self, term: str, subject: str, predicate: str) -> None:
        place = self._names.get(subject, subject), predicate
        self._counts[place] += 1
        digest = hashlib.blake2b(repr((place, self._counts[place])).encode(), digest_size=10)
        self._names[term] = f"_:[{digest.hexdigest()}]"


def read_triples(file: Path) -> Iterator[Table]:
    """Yield chunks of triples. An IRI is its bare text; a literal keeps its quotes, so they never collide."""
    try:
        import pyoxigraph
    except ImportError:
        raise InputError(f"{file} is RDF, which needs a library: pip install pyoxigraph") from None
    anonymous = _Anonymous()

    def name(term: Any) -> str:
        return term.value if isinstance(term, pyoxigraph.NamedNode) else str(term)

    with open_bytes(file, progress=True) as stream:
        if stream.read(3) != b"\xef\xbb\xbf":
            stream.seek(0)
        # N-Triples is a subset of Turtle. The base is fixed so that ids do not depend on the file's place.
        triples = pyoxigraph.parse(stream, pyoxigraph.RdfFormat.TURTLE, base_iri="file:///", lenient=True)
        count = 0
        while True:
            try:
                rows = [
                    (name(t.subject), t.predicate.value, name(t.object)) for t in islice(triples, _AT_ONCE)
                ]
            except SyntaxError as error:
                raise InputError(
                    f"{file} is no valid N-Triples or Turtle: {error.msg}. Is it cut off?"
                ) from None
            if not rows and not count:
                raise InputError(f"{file} holds no triples. Export it again.")
            if not rows:
                return
            arrays = [pa.array(column, TEXT) for column in zip(*anonymous.renamed(rows), strict=True)]
            numbers = np.arange(count, count := count + len(rows)) + 1
            yield Table.of(str(file), ["subject", "predicate", "object"], arrays, numbers)


def local_name(iri: str) -> str:
    return re.split(r"[#/:]", iri)[-1] or iri


def literal_value(term: str) -> str:
    """Return what stands between the quotes of a literal, and any other term as it is."""
    found = re.fullmatch(r'"(.*)"(?:\^\^<[^>]*>|@[\w-]+)?', term)
    return re.sub(r'\\(["\\])', r"\1", found[1]) if found else term


def is_called(iri: str, name: str) -> bool:
    """Whether a user's `name` means this relation or class: in full, or by the last part of its IRI."""
    return bool(name) and (name.strip("<>") == iri or name == iri or (":" in iri and local_name(iri) == name))
