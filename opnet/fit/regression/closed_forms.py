"""The branches that are fitted to recorded cases in closed form, each on the scale that suits it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch

from opnet.data.cases import Observations, Signature
from opnet.fit.regression.encoding import Encoding, encode, over_decades
from opnet.fit.regression.kernel import TUNING_CASES, fit_kernel
from opnet.fit.regression.polynomial import Regression, fit_polynomial
from opnet.fit.regression.ridge import Targets, fit_linear
from opnet.fit.regression.snapshots import fixed_basis, moving_basis
from opnet.model.operator import Operator
from opnet.model.part import Part
from opnet.numerics.subsample import subsample

BRANCHES: dict[str, Callable[[Encoding, Targets], Part]] = {
    "linear": fit_linear,
    "polynomial": fit_polynomial,
    "kernel": fit_kernel,
}
#: With more features than this, a kernel does better than a polynomial.
MOST_FOR_POLYNOMIAL = 16
#: A parameter leaves the scale on which it was drawn only for an error of this share or less.
RESCALED = 0.7


class ClosedForms:
    """Some cases' modes, on a `moving` mesh or on fixed nodes, and any branch to go with them."""

    def __init__(
        self, signature: Signature, cases: Observations, moving: bool, modes: int | None, dtype: torch.dtype
    ) -> None:
        self.signature, self.inputs, self.dtype = signature, cases.inputs, dtype
        self.plain = encode(cases.inputs, signature)
        self.basis = moving_basis(cases, modes) if moving else fixed_basis(cases, self.plain, modes)
        self.targets = Targets(self.basis.coefficients, self.basis.sizes, torch.finfo(dtype).eps)
        self.few_features = self.plain.features.shape[1] <= MOST_FOR_POLYNOMIAL

    def fit(self, branch: str) -> Operator:
        encoding = self.plain if branch == "linear" else self.encoding
        operator = self.basis.operator(encoding.encoder(), BRANCHES[branch](encoding, self.targets))
        return operator.to(self.dtype)

    @cached_property
    def encoding(self) -> Encoding:
        """With logarithms of the parameters that span decades, as they were drawn or as they fit better."""
        marks = over_decades(self.inputs, self.signature)
        best = encode(self.inputs, self.signature, marks) if marks else self.plain
        wide = over_decades(self.inputs, self.signature, evenly=False) if self.few_features else {}
        for name, marked in wide.items():
            for entry in marked.flatten().nonzero():
                switched = best.logarithmic.get(name, torch.zeros_like(marked)).clone()
                switched.view(-1)[entry] ^= True
                tried = encode(self.inputs, self.signature, best.logarithmic | {name: switched})
                if self._error(tried) < RESCALED * self._error(best):
                    best = tried
        return best

    def _error(self, encoding: Encoding) -> float:
        some = subsample(len(encoding.features), TUNING_CASES)
        whole = Regression(encoding.features[some], self.targets.take(some), float("inf")).cells()[0]
        return float(whole.errors.mean())
