"""The equations as users write them, rearranged as a divergence of fluxes plus a source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
from scipy.optimize import linear_sum_assignment

from opnet.errors import UserError
from opnet.problem.equations import Equation
from opnet.problem.expression import (
    Call,
    Node,
    Reading,
    Symbol,
    call,
    leaves,
    part_of,
    partial,
    substitute,
    total,
    walk,
)
from opnet.problem.problem import Problem
from opnet.problem.substitution import Substitution, repeated
from opnet.solvers.solver import Unsolved

Probe = Callable[[Node], np.ndarray]
"""An expression's value in each element, for one case and for arbitrary values of the outputs."""


class Balance(NamedTuple):
    """`diff(fluxes[0], x) + diff(fluxes[1], y) + source = 0`, with slopes in space at most in each."""

    fluxes: tuple[Node, ...]
    source: Node


class System(Substitution):
    """`balances` has the equation of each unknown, which is an output without a formula.

    An unknown is `primary` if its equation has a flux. The others are `multipliers`, such as a pressure.
    `time_orders` has each unknown's highest derivative in time.
    """

    def __init__(self, problem: Problem, probe: Probe) -> None:
        super().__init__(problem, lambda node: bool(np.all(probe(node))))
        self.probe = probe
        unknowns = [name for name in problem.outputs if name not in self.explicit]
        split = {equation: self._split(equation) for equation in self.remaining}
        fluxes = [flux for balance, _ in split.values() for flux in balance.fluxes]
        self.primary = [name for name in unknowns if any(self._has_slope(flux, name) for flux in fluxes)]
        self.multipliers = [name for name in unknowns if name not in self.primary]
        if not self.primary:
            raise Unsolved("finite elements need an equation of second order")
        self.balances = self._paired(split)
        terms = [node for fluxes, source in self.balances.values() for node in (*fluxes, source)]
        read = [leaf for node in terms for leaf in self.readings(node)]
        self.time_orders = {
            name: max((self.time_order(leaf) for leaf in read if leaf.field.name == name), default=0)
            for name in self.balances
        }
        self._check_direction()
        zeros = {self.reading(name): 0.0 for name in unknowns}
        #: Whether some flux vanishes or is not finite where the unknowns are zero.
        self.degenerate = not all(self._diffuses(name, zeros) for name in self.primary)

    def _has_slope(self, node: Node, name: str) -> bool:
        return any(leaf.field.name == name and self.order(leaf) for leaf in self.readings(node))

    def _jumps(self, node: Node) -> bool:
        """Whether it has a material, or a step at a place that is known beforehand."""
        for part in walk(node):
            if isinstance(part, Reading) and part_of(part):
                return True
            known_step = isinstance(part, Call) and part.function == "step" and not self.readings(part)
            if known_step and any(self.along(cast(Call, part).arguments[0], a) != 0.0 for a in self.axes):
                return True
        return False

    def _split(self, equation: Equation) -> tuple[Balance, bool]:
        """The equation's balance, and whether a factor stood outside any of its divergences."""
        terms: dict[Symbol, tuple[int, Node]] = {}

        def marked(node: Node) -> Node:
            """With a symbol in place of each term that is to be integrated by parts."""
            if isinstance(node, Reading) and self.order(node) > 1:
                *others, axis = sorted(repeated(node.field.orders), key=lambda axis: axis != self.time)
                flux: Node = self.reading(node.field.name, *others)
            elif isinstance(node, Call) and node.function == "diff":
                flux = self.expanded(node.arguments[0])
                axis = self.coordinates.index(cast(Symbol, node.arguments[1]).name)
                if axis == self.time:
                    return marked(self.along(flux, axis))
                if self.order(flux) < 1 and not self._jumps(flux):
                    return self.along(flux, axis)
            else:
                return call(node.function, *map(marked, node.arguments)) if isinstance(node, Call) else node
            terms[symbol := Symbol(f"(term {len(terms)})")] = axis, flux
            return symbol

        node = marked(self.written(equation))
        fluxes: dict[int, Node] = dict.fromkeys(self.axes, 0.0)
        source, scaled = substitute(node, dict.fromkeys(terms, 0.0)), False
        for symbol, (axis, flux) in terms.items():
            factor = partial(node, symbol)
            if self.order(flux) > 1:
                raise Unsolved(
                    f"equation '{equation.name}' is above second order, the finite elements' limit"
                )
            if self.order(factor) > 0 or set(leaves(factor)) & set(terms):
                raise Unsolved(
                    f"finite elements need equation '{equation.name}' as a divergence, as in diff(k * T_x, x)"
                )
            if self._jumps(factor):
                raise _ambiguous(equation)
            fluxes[axis] = call("+", fluxes[axis], call("*", factor, flux))
            source = call("-", source, call("*", self.along(factor, axis), flux))
            scaled = scaled or factor not in (1.0, -1.0)
        return Balance(tuple(fluxes.values()), source), scaled

    def _diffusivities(self, balance: Balance, name: str) -> np.ndarray:
        """(axes, elements): how each flux grows with an unknown's slope along the same axis."""
        pairs = zip(self.axes, balance.fluxes, strict=True)
        slopes = [partial(flux, self.reading(name, axis)) for axis, flux in pairs]
        return np.nan_to_num(np.stack([self.probe(slope) for slope in slopes]))

    def _diffuses(self, name: str, values: dict[Reading, float]) -> bool:
        try:
            return substitute(self.balances[name].fluxes[0], values) != 0.0
        except UserError:
            return False

    def _check_direction(self) -> None:
        """Diffusion that runs backwards has no solution that a mesh could converge to."""
        for name in self.primary:
            if order := self.time_orders[name]:
                inertia = self.probe(partial(self.balances[name].source, self.rate(name, order)))
                if (inertia > 0).any():
                    raise Unsolved(f"{name} diffuses backwards in time; check the signs in its equation")

    def _paired(self, split: dict[Equation, tuple[Balance, bool]]) -> dict[str, Balance]:
        """Give each unknown its equation, in each set of elements where the same equations hold."""
        equations = list(split)
        holds = np.stack([self.probe(self.holds(equation)) > 0 for equation in equations], axis=1)
        owned: dict[str, dict[Equation, float]] = {name: {} for name in [*self.primary, *self.multipliers]}
        for row in np.unique(holds, axis=0):
            here = (holds == row).all(1)
            present = [equation for equation, held in zip(equations, row, strict=True) if held]
            diffusive = [e for e in present if any(self.order(flux) > 0 for flux in split[e][0].fluxes)]
            if len(present) != len(owned) or len(diffusive) != len(self.primary):
                names = ", ".join(f"'{equation.name}'" for equation in present) or "none"
                raise Unsolved(
                    f"finite elements need one equation for each of {', '.join(owned)} everywhere, of second "
                    f"order for {', '.join(self.primary)}; somewhere the equations are: {names}"
                )
            table = np.array(
                [
                    [self._diffusivities(split[e][0], name)[:, here] for name in self.primary]
                    for e in diffusive
                ]
            )
            strength = np.abs(table).max(3).min(2)
            for i, j in zip(*linear_sum_assignment(np.log(strength + 1e-300), maximize=True), strict=True):
                if not strength[i, j] or (table[i, j].min(0) * table[i, j].max(0) < 0).any():
                    raise Unsolved(f"equation '{diffusive[i].name}' is not elliptic, as finite elements need")
                owned[self.primary[j]][diffusive[i]] = float(np.sign(table[i, j].sum()))
            constraints = [equation for equation in present if equation not in diffusive]
            for name, equation in zip(self.multipliers, constraints, strict=True):
                if any(self._has_slope(split[equation][0].source, other) for other in self.multipliers):
                    raise Unsolved(f"equation '{equation.name}' is transport without diffusion")
                owned[name][equation] = 1.0
        return {name: self._joined(signs, split) for name, signs in owned.items()}

    def _joined(self, signs: dict[Equation, float], split: dict[Equation, tuple[Balance, bool]]) -> Balance:
        """One balance from those of several regions, between which the flux is continuous."""
        differ = len({split[equation][0].fluxes for equation in signs}) > 1
        rows: list[Sequence[Node]] = []
        for equation, sign in signs.items():
            (fluxes, source), scaled = split[equation]
            if differ and scaled:
                raise _ambiguous(equation)
            weight = call("*", sign, self.holds(equation))
            rows.append([call("*", weight, node) for node in (*fluxes, source)])
        *joined, source = map(total, zip(*rows, strict=True))
        return Balance(tuple(joined), source)


def _ambiguous(equation: Equation) -> Unsolved:
    return Unsolved(
        f"equation '{equation.name}' does not say which flux is continuous between materials; write the "
        "coefficient inside the derivative, as in diff(k * T_x, x)"
    )
