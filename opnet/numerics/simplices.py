"""Polynomials on triangles and tetrahedra, held by their values at Lagrange nodes (Silvester, 1969)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from itertools import permutations, product

import numpy as np
import torch
from torch import Tensor

#: In time, cases are polynomials with so many terms on each piece.
TIME_TERMS = 5


@cache
def lattice(dimensions: int, degree: int) -> Tensor:
    """A simplex's nodes, (nodes, dimensions + 1): their barycentric coordinates times the degree.

    The vertices come first, in order, so that node `i` is the one whose coordinate `i` is largest.
    """
    rows = [row for row in product(range(degree, -1, -1), repeat=dimensions + 1) if sum(row) == degree]
    return torch.tensor(sorted(rows, key=lambda row: degree not in row))


def subdivision(dimensions: int, degree: int) -> np.ndarray:
    """The straight simplices between an element's nodes (Freudenthal, 1942), as rows of their numbers."""
    numbers = {
        tuple(sums): n for n, sums in enumerate(lattice(dimensions, degree).cumsum(1)[:, :-1].tolist())
    }
    starts, orders = product(range(degree), repeat=dimensions), permutations(np.eye(dimensions, dtype=int))
    paths = (list(map(tuple, np.cumsum([start, *order], 0))) for start, order in product(starts, orders))
    return np.array([[numbers[node] for node in path] for path in paths if set(path) <= numbers.keys()])


def lagrange(barycentric: Tensor, degree: int) -> Tensor:
    """Each node's polynomial at these points: (..., dimensions + 1) to (..., nodes)."""
    # With the nodes first, each product runs over contiguous points, which is several times as fast.
    scaled = degree * barycentric.movedim(-1, 0).contiguous()
    factors = [torch.ones_like(scaled)]
    for step in range(degree):
        factors.append(factors[-1] * (scaled - step) / (step + 1))
    table, nodes = torch.stack(factors, dim=1), lattice(len(scaled) - 1, degree)
    values = table[0][nodes[:, 0]]
    for vertex in range(1, nodes.shape[1]):
        values = values * table[vertex][nodes[:, vertex]]
    return values.movedim(0, -1)


@dataclass(frozen=True, eq=False)
class Simplices:
    """How a mesh's elements are joined. All cases of a problem share it, even where their shapes differ.

    `elements` is (elements, nodes of one): node numbers in the order of `lattice`. Neighbours share nodes,
    except across the edge of a material, where an output such as a stress may jump. An element's vertices
    may run either way round. `facets` is (facets, 2) and lists the whole boundary: an element, and the vertex
    of it that is opposite. `boundaries` has the rows of `facets` on each part's surface and on "rest", and
    `regions` has the elements in each part. `time` is the place of t among the coordinates, if there is one.
    """

    degree: int
    elements: Tensor
    facets: Tensor
    boundaries: dict[str, Tensor]
    regions: dict[str, Tensor]
    time: int | None = None

    def is_steady_like(self, other: Simplices) -> bool:
        return self.time is None and self.elements.equal(other.elements)


@dataclass(frozen=True, eq=False)
class InTime:
    """Time is cut at `breaks`, and cases are held at each piece's Chebyshev points.

    `modes` has each output's functions of space, (modes, nodes). They are orthogonal, of one size, and sum to
    one, so that a case's coefficients on them have the same mean and spread as its values at the nodes.
    """

    breaks: Tensor
    modes: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class ElementValues:
    """Solved cases on one mesh. Positions and outputs are polynomials of its degree in each element.

    `positions` is (1 or cases, nodes, dimensions), in physical units, and so elements may be curved.
    `values` has each output as (cases, nodes), with NaN for a case that was not solved. With `time`, it has
    them as (cases, times, modes).
    """

    simplices: Simplices
    positions: Tensor
    values: dict[str, Tensor]
    time: InTime | None = None
