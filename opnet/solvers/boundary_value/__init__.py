"""Boundary-value problems in one coordinate, by Gauss collocation on a mesh of each case's own."""

from opnet.solvers.boundary_value.solver import BoundaryValue

__all__ = ["BoundaryValue"]
