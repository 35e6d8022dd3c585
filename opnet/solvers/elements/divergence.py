"""The equations as users write them, rearranged as a divergence of fluxes plus a source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple, cast

import numpy as np
from scipy.optimize import linear_sum_assignment

from opnet.errors import UserError
from opnet.fields import Field
from opnet.geometry.domain import spatial_axes
from opnet.problem.equations import Equation
from opnet.problem.expression import (
    Call,
    Node,
    Reading,
    Symbol,
    call,
    differentiate,
    inside,
    leaves,
    part_of,
    partial,
    substitute,
    walk,
)
from opnet.problem.problem import Problem
from opnet.solvers.solver import Unsolved

Probe = Callable[[Node], np.ndarray]
"""An expression's value in each element, for one case and for arbitrary values of the outputs."""


class Balance(NamedTuple):
    """`diff(fluxes[0], x) + diff(fluxes[1], y) + source = 0`, with slopes in space at most in each."""

    fluxes: tuple[Node, ...]
    source: Node


def total(nodes: Iterable[Node]) -> Node:
    return reduce(lambda a, b: call("+", a, b), nodes, cast(Node, 0.0))


class System:
    """`balances` has each unknown's equation. `explicit` has other outputs, such as stresses, as formulas.

    An unknown is `primary` if its equation has a flux. The others are `multipliers`, such as a pressure.
    `axes` are those of space, and `time_orders` has each unknown's highest derivative in time.
    """

    def __init__(self, problem: Problem, probe: Probe) -> None:
        self.problem, self.probe = problem, probe
        self.coordinates = list(problem.domain)
        self.axes = spatial_axes(self.coordinates)
        self.time = self.coordinates.index("t") if "t" in self.coordinates else None
        self.explicit: dict[str, Node] = {}
        inner = [equation for equation in problem.equations if equation.kind == "residual"]
        for equation in list(inner):
            if self.holds(equation) == 1.0 and self._take_explicit(self.written(equation)):
                inner.remove(equation)
        unknowns = [name for name in problem.outputs if name not in self.explicit]
        split = {equation: self._split(equation) for equation in inner}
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

    def reading(self, name: str, *axes: int) -> Reading:
        every = range(len(self.coordinates))
        return Reading(Field(name, tuple(map(axes.count, every))), (None,) * len(every))

    def rate(self, name: str, order: int) -> Reading:
        """An output's derivative in time."""
        return self.reading(name, *[cast(int, self.time)] * order)

    def time_order(self, reading: Reading) -> int:
        return 0 if self.time is None else reading.field.orders[self.time]

    def readings(self, node: Node) -> list[Reading]:
        """Those of its leaves that are outputs or their derivatives."""
        outputs = self.problem.outputs
        return [leaf for leaf in leaves(node) if isinstance(leaf, Reading) and leaf.field.name in outputs]

    def order(self, node: Node) -> int:
        """Its highest derivative of an output in space, or -1 if it has no output."""
        orders = (sum(leaf.field.orders) - self.time_order(leaf) for leaf in self.readings(node))
        return max(orders, default=-1)

    def written(self, equation: Equation) -> Node:
        """The equation in the unknowns alone, each read wherever the equation holds."""
        node = equation.residual if equation.written is None else equation.written
        replacements = {}
        for leaf in self.readings(node):
            name, orders = leaf.field
            axes = _repeated(orders)
            if name in self.explicit:
                along = [Symbol(self.coordinates[axis]) for axis in axes]
                replacements[leaf] = reduce(lambda a, x: call("diff", a, x), along, self.explicit[name])
            else:
                replacements[leaf] = self.reading(name, *axes)
        return substitute(node, replacements)

    def expanded(self, node: Node) -> Node:
        """With each `diff` worked out, on each side of any jump."""
        if not isinstance(node, Call):
            return node
        arguments = [self.expanded(argument) for argument in node.arguments]
        if node.function == "diff":
            return self._along(arguments[0], self.coordinates.index(cast(Symbol, arguments[1]).name))
        return call(node.function, *arguments)

    def _along(self, node: Node, axis: int) -> Node:
        axes_of = {name: item.axes for name, item in self.problem.inputs.items()}
        axes_of |= dict.fromkeys(self.problem.outputs, tuple(range(len(self.coordinates))))
        return differentiate(node, axis, self.coordinates[axis], axes_of, across_steps=True)

    def _has_slope(self, node: Node, name: str) -> bool:
        return any(leaf.field.name == name and self.order(leaf) for leaf in self.readings(node))

    def _jumps(self, node: Node) -> bool:
        """Whether it has a material, or a step at a place that is known beforehand."""
        for part in walk(node):
            if isinstance(part, Reading) and part_of(part):
                return True
            known_step = isinstance(part, Call) and part.function == "step" and not self.readings(part)
            if known_step and any(self._along(cast(Call, part).arguments[0], a) != 0.0 for a in self.axes):
                return True
        return False

    def holds(self, equation: Equation) -> Node:
        """1 where an equation in the interior holds, and 0 elsewhere."""
        mask: Node = inside(equation.part, len(self.coordinates)) if equation.part else 1.0
        for axis, (low, high) in equation.spans.items():
            x = Symbol(self.coordinates[axis])
            if [low, high] != self.problem.domain[x.name]:
                within = call("*", call("step", call("-", x, low)), call("step", call("-", high, x)))
                mask = call("*", mask, within)
        return mask

    def _take_explicit(self, written: Node) -> bool:
        """Solve the equation for an output that it holds as a plain term, if it has first order at most."""
        node = self.expanded(written)
        if self.order(node) > 1:
            return False
        for name in self._without_second_derivative():
            own = self.reading(name)
            slope = partial(node, own)
            differentiated = any(leaf.field.name == name and leaf != own for leaf in self.readings(node))
            if differentiated or self.readings(slope) or not np.all(self.probe(slope)):
                continue
            formula = call("/", call("-", 0.0, substitute(node, {own: 0.0})), slope)
            earlier = [leaf for other in self.explicit.values() for leaf in self.readings(other)]
            if any(leaf.field.name == name and leaf != own for leaf in earlier):
                continue
            self.explicit = {key: substitute(other, {own: formula}) for key, other in self.explicit.items()}
            self.explicit[name] = formula
            return True
        return False

    def _without_second_derivative(self) -> list[str]:
        readings = [leaf for equation in self.problem.equations for leaf in equation.readings]
        second = {leaf.field.name for leaf in readings if self.order(leaf) > 1}
        return [name for name in self.problem.outputs if name not in second]

    def _split(self, equation: Equation) -> tuple[Balance, bool]:
        """The equation's balance, and whether a factor stood outside any of its divergences."""
        terms: dict[Symbol, tuple[int, Node]] = {}

        def marked(node: Node) -> Node:
            """With a symbol in place of each term that is to be integrated by parts."""
            if isinstance(node, Reading) and self.order(node) > 1:
                *others, axis = sorted(_repeated(node.field.orders), key=lambda axis: axis != self.time)
                flux: Node = self.reading(node.field.name, *others)
            elif isinstance(node, Call) and node.function == "diff":
                flux = self.expanded(node.arguments[0])
                axis = self.coordinates.index(cast(Symbol, node.arguments[1]).name)
                if axis == self.time:
                    return marked(self._along(flux, axis))
                if self.order(flux) < 1 and not self._jumps(flux):
                    return self._along(flux, axis)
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
            source = call("-", source, call("*", self._along(factor, axis), flux))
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


def _repeated(orders: Sequence[int]) -> list[int]:
    """Each axis, as often as it is differentiated along."""
    return [axis for axis, order in enumerate(orders) for _ in range(order)]


def _ambiguous(equation: Equation) -> Unsolved:
    return Unsolved(
        f"equation '{equation.name}' does not say which flux is continuous between materials; write the "
        "coefficient inside the derivative, as in diff(k * T_x, x)"
    )
