"""What the integrator asks of a discretisation in space."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from opnet.problem.expression import Reading
from opnet.solvers.marching.evolution import Evolution
from opnet.solvers.marching.survey import Detail
from opnet.solvers.marching.terms import Array

Slopes = Sequence[dict[Reading, Array]]
"""For the interior equations and then the conditions, the slope in each reading: (cases, points), or 1."""

Solve = Callable[[Array], Array]
"""Takes residuals, (shifts, cases, size), to the states that have them in the linearised equations."""


class Space(ABC):
    """A state is a vector of `size` numbers that holds every output. Leading axes are passed through."""

    evolution: Evolution
    size: int
    #: The collocation points on each coordinate in space.
    points: list[Array]
    #: (size, outputs): takes a squared state to each output's mean square.
    weights: Array
    #: (outputs, size): the states in which one output is 1 everywhere and the others are 0.
    ones: Array
    #: The operations that one state costs in a Newton iteration, and one matrix in a factorisation.
    iteration_work: float
    factor_work: float
    #: Whether cases gain by sharing a factorisation, and how many iterations a step may take with one.
    pools, iterations = True, 14

    def norms(self, states: Array) -> Array:
        """Each output's root mean square."""
        return np.sqrt(np.square(states) @ self.weights)

    def levels(self, states: Array) -> Array:
        """The states in which each output is everywhere at its mean."""
        return states @ (self.ones.T * self.weights) @ self.ones

    @abstractmethod
    def arrange(self, values: Array) -> Array:
        """Values on the grid of `points`, (stages, cases, *grid), in the order of an equation's rows."""

    @abstractmethod
    def read(self, rates: Sequence[Array]) -> Callable[[Reading], Array]:
        """The readings of states, given with their derivatives in time. Each is (stages, cases, points)."""

    @abstractmethod
    def rows(self, residuals: Sequence[Array], states: Array) -> Array:
        """The residuals of the interior equations and the conditions, as one vector like a state."""

    @abstractmethod
    def factor(self, slopes: Slopes, shifts: Array) -> Solve:
        """Factor the linearised equations, with each of `shifts`, (count, cases or 1), in place of d/dt."""

    @property
    @abstractmethod
    def samples(self) -> list[Array]:
        """The grid on which `interpolate` takes values."""

    @abstractmethod
    def interpolate(self, values: Array) -> Array:
        """The states that have these values, (cases, outputs, *samples)."""

    @abstractmethod
    def values(self, states: Array, output: int, grid: Sequence[Array], orders: Sequence[int]) -> Array:
        """An output or a derivative of it on any grid: (..., *grid)."""

    @abstractmethod
    def quadrature(self) -> list[tuple[Array, Array]]:
        """On each coordinate, points other than the collocation points, and their weights for a mean."""

    @abstractmethod
    def tails(self, states: Array) -> list[Array]:
        """On each coordinate, the size of the last terms of each piece's series: (cases, outputs, pieces)."""

    @abstractmethod
    def refined(self, excess: Sequence[Array]) -> Space:
        """A finer space, given how many times too large each piece's tail is."""

    @abstractmethod
    def resolving(self, details: Sequence[Detail]) -> Space:
        """A space at least as fine, in which no detail of the known terms falls between the points."""

    @abstractmethod
    def coarser(self) -> Space:
        """A slightly coarser space with other points, against which to check a solution."""
