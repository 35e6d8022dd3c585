"""Adaptive finite elements, from NGSolve (Schöberl, 2014), for problems in a plane or a solid."""

from opnet.solvers.elements.solver import Elements

__all__ = ["Elements"]
