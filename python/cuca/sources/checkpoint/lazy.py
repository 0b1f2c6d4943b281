"""Tensors that are read and rearranged a few rows at a time, so that none is ever whole."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]
Order = NDArray[np.intp]


@dataclass(frozen=True)
class Lazy:
    """All axes but the last count as rows, so a vector is one row."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Rows]  # (first, count) -> [count, columns]

    @classmethod
    def of(cls, vector: Rows) -> Lazy:
        return cls(vector.shape, lambda first, count: vector[None])

    @classmethod
    def stack(cls, matrices: Sequence[Lazy]) -> Lazy:
        """[matrices, rows, columns], from matrices of one shape."""
        return replace(cls.join(matrices), shape=(len(matrices), *matrices[0].shape))

    @classmethod
    def join(cls, matrices: Sequence[Lazy]) -> Lazy:
        """One below the other."""
        if len({matrix.shape[-1] for matrix in matrices}) > 1:
            raise ValueError("matrices of unequal widths cannot be joined")
        starts = [0, *accumulate(matrix.height for matrix in matrices)]

        def rows(first: int, count: int) -> Rows:
            parts = []
            for index in range(bisect_right(starts, first) - 1, bisect_left(starts, first + count)):
                start, end = max(first, starts[index]), min(first + count, starts[index + 1])
                parts.append(matrices[index].rows(start - starts[index], end - start))
            return np.concatenate(parts)

        return cls((starts[-1], matrices[0].shape[-1]), rows)

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1])

    def map(self, change: Callable[[Rows], Rows]) -> Lazy:
        return replace(self, rows=lambda first, count: change(self.rows(first, count)))

    def take(self, order: Order) -> Lazy:
        """The rows that `order` names. Its shape is that of the result's leading axes."""

        def rows(first: int, count: int) -> Rows:
            wanted = order.ravel()[first : first + count]
            runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
            return np.concatenate([self.rows(int(run[0]), len(run)) for run in runs])

        return Lazy((*order.shape, self.shape[-1]), rows)

    def transposed(self) -> Lazy:
        """A matrix, or each of a stack. This reads a whole one at a time."""
        *count, height, width = self.shape

        def matrix(index: int) -> Lazy:
            return Lazy((width, height), lambda at, n: whole_matrix(self, index).T[at : at + n])

        matrices = [matrix(index) for index in range(math.prod(count))]
        return replace(Lazy.join(matrices), shape=(*count, width, height))


@lru_cache(maxsize=1)
def whole_matrix(stack: Lazy, index: int) -> Rows:
    """The latest is kept, since every few rows of its transpose need all of it."""
    return stack.rows(index * stack.shape[-2], stack.shape[-2])
