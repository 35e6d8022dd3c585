"""Least-squares collocation on piecewise polynomials, over all coordinates at once."""

from opnet.solvers.collocation.solver import Collocation

__all__ = ["Collocation"]
