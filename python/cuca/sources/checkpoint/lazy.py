"""Tensors that are read and rearranged a few rows at a time, so that none is ever whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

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
        height = matrices[0].height

        def rows(first: int, count: int) -> Rows:
            parts = []
            for index in range(first // height, -(-(first + count) // height)):
                start = max(first - index * height, 0)
                end = min(first + count - index * height, height)
                parts.append(matrices[index].rows(start, end - start))
            return np.concatenate(parts)

        return cls((len(matrices), *matrices[0].shape), rows)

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
        """Each matrix of a stack. This reads a whole one at a time."""
        count, height, width = self.shape

        def matrix(index: int) -> Lazy:
            return Lazy(
                (width, height), lambda at, n: self.rows(index * height, height).T[at : at + n]
            )

        return Lazy.stack([matrix(index) for index in range(count)])
