"""Pairwise parametrisation: far fewer cases than the full product, and any two values still meet."""

from itertools import combinations, product

import pytest


def each_pair(**values):
    """Return a `parametrize` mark whose cases hold each pair of values of two arguments at least once."""
    columns = [list(its) for its in values.values()]
    rows = product(*(range(len(column)) for column in columns))
    pairs_of = {row: set(combinations(enumerate(row), 2)) for row in rows}
    left, cases = set().union(*pairs_of.values()), []
    while left:
        best = max(pairs_of, key=lambda row: len(pairs_of[row] & left))
        left -= pairs_of[best]
        cases.append([column[i] for column, i in zip(columns, best, strict=True)])
    return pytest.mark.parametrize(list(values), cases)
