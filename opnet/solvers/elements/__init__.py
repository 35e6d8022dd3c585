"""Adaptive finite elements, from NGSolve (Schöberl, 2014), for steady problems in space."""

from opnet.solvers.elements.solver import Elements

__all__ = ["Elements"]
