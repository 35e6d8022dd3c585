"""A linear problem's discrete equations, projected on a few solved cases (Rozza et al., 2008)."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from opnet.problem.inputs import Sample
from opnet.solvers.elements.factors import as_csr
from opnet.solvers.elements.family import Family

#: A mixture of the cases that is this much weaker than the strongest is rounding.
ROUNDING = 1e-9


class Galerkin:
    """`cases` has each output as (cases, nodes). `modes` are at most `most` mixtures of them, in that form.

    The first `lifts` modes carry the fixed values. The others vanish there, and come strongest first.
    """

    def __init__(self, family: Family, cases: Mapping[str, Tensor], most: int) -> None:
        self.equations = equations = family.equations
        states = family.answers.states(cases)
        rows = torch.cat([own / (own.norm() or 1.0) for own in cases.values()], 1).numpy()
        scaled = np.diag(1 / np.linalg.norm(rows, axis=1).clip(np.finfo(float).tiny))

        held = scaled @ states[:, equations.fixed]
        mixtures, strengths, along = np.linalg.svd(
            np.pad(held, ((0, 0), (0, len(held)))), full_matrices=False
        )
        self.lifts = lifts = int((strengths > ROUNDING * np.linalg.norm(scaled @ states)).sum())
        self.to_lifts, free = along[:lifts, : held.shape[1]], mixtures.T[lifts:] @ scaled
        weights, sizes, _ = np.linalg.svd(np.transpose(np.linalg.qr((free @ rows).T, mode="r")))
        kept = min(most, int((sizes > ROUNDING).sum()))
        mixing = np.concatenate(
            [
                (mixtures[:, :lifts] / strengths[:lifts]).T @ scaled,
                (weights[:, :kept] / sizes[:kept]).T @ free,
            ]
        )
        self.states = np.ascontiguousarray((mixing @ states).T)
        self.modes = {name: torch.from_numpy(mixing) @ own for name, own in cases.items()}

    def systems(self, sample: Sample) -> Tensor:
        """(cases, modes, modes + 1): each case's matrix for the modes' coefficients, and its right side."""
        equations, form = self.equations, self.equations.new_jacobian(condense=False)
        tests, systems = self.states[:, self.lifts :].T, []
        for case in equations.cases(sample):
            equations.load(case)
            load = -equations.residuals(np.zeros(equations.size))
            matrix = as_csr(form.Assemble())
            fixed = np.column_stack([np.eye(self.lifts, self.states.shape[1]), self.to_lifts @ case.fixed])
            systems.append(
                np.vstack([fixed, np.column_stack([tests @ (matrix @ self.states), tests @ load])])
            )
        return torch.from_numpy(np.stack(systems))
