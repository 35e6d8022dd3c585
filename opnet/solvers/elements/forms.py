"""The weak form and its Jacobian, as NGSolve's forms.

Each balance is integrated by parts. On the boundary its normal flux `f` becomes `f - G H^-1 B`, where `B` are
the conditions, and `G` and `H` the derivatives of `f` and `B` with respect to the unknowns' normal slopes.
That is the natural form of flux, Robin, traction and outflow conditions, however they are written.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ngsolve
import numpy as np
from ngsolve import CF, IfPos

from opnet.problem.expression import (
    ARITHMETIC,
    Call,
    Leaf,
    Node,
    Reading,
    call,
    name_of,
    normal_axis,
    part_of,
    partial,
)
from opnet.solvers.elements.conditions import Conditions, Side
from opnet.solvers.elements.mesh import Mesh

#: Nitsche's (1971) penalty on a value that is not imposed at the nodes, in units of degree**2 / element size.
PENALTY = 20.0
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **ARITHMETIC,
    **{name: getattr(ngsolve, name) for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "sinh", "cosh")},
    **{name: getattr(ngsolve, name) for name in ("asin", "acos", "atan", "atan2", "erf")},
    "tanh": lambda x: 1 - 2 / (ngsolve.exp(2 * x) + 1),
    "sech": lambda x: 1 / ngsolve.cosh(x),
    "abs": lambda x: IfPos(x, x, -x),
    "step": lambda x: IfPos(-x, 0, 1),
    "min": lambda a, b: IfPos(a - b, b, a),
    "max": lambda a, b: IfPos(a - b, a, b),
}

Term = tuple[Any, Node, Any]
"""A factor, an expression and a test function. The factor is held fixed in the Jacobian."""

Product = tuple[Any, Any]
"""A coefficient, and the test function or the pair of trial and test functions that it multiplies."""


def _summed(products: list[Product]) -> Any:
    """NGSolve evaluates an integrand once for each of its test and trial functions, but a cache only once."""
    coefficients, functions = zip(*products, strict=True)
    return ngsolve.fem.CacheCF(CF(coefficients).Compile()) * CF(functions)


def mass(space: Any) -> Any:
    products = [u * v for u, v in zip(*space.TnT(), strict=True)]
    return sum(products[1:], products[0]) * ngsolve.dx


class Forms:
    """`residual` and `jacobian` are taken at `state`, for the inputs in `scalars` and `functions`.

    In time, `derivatives` are the state and its rates, `jacobians` has one form for each, and t is a scalar.
    """

    def __init__(self, conditions: Conditions, mesh: Mesh, degree: int) -> None:
        self.conditions, self.system, self.mesh, self.degree = conditions, conditions.system, mesh, degree
        self.curved, self.length = mesh.curved(degree), mesh.geometry.length
        self.names = list(self.system.balances)
        # A multiplier has one degree less (Taylor and Hood, 1973).
        self.degrees = [degree - (name in self.system.multipliers) for name in self.names]
        self.space = ngsolve.FESpace([ngsolve.H1(self.curved, order=own) for own in self.degrees])
        readings = [leaf for e in self.system.problem.equations for leaf in self.system.readings(e.residual)]
        order = max(*self.system.time_orders.values(), *map(self.system.time_order, readings))
        self.derivatives = [ngsolve.GridFunction(self.space) for _ in range(order + 1)]
        self.scalars: dict[Leaf, Any] = {}
        self.functions: dict[Leaf, Any] = {}
        self._translated: dict[Node, Any] = {}
        self._trials, tests = self.space.TnT()
        self._tests = dict(zip(self.names, tests, strict=True))

        self.residual, steady = ngsolve.LinearForm(self.space), self.system.time is None
        self.jacobians = [ngsolve.BilinearForm(self.space, condense=steady) for _ in self.derivatives]
        self.jacobian = self.jacobians[0]
        #: The coefficients of the Jacobian.
        self.slopes: list[Node] = []
        kinds = (ngsolve.SEGM, ngsolve.TRIG, ngsolve.TET)[: mesh.dimensions]
        # Rules on tetrahedra grow fast with their order, and this one still keeps the order of convergence.
        orders = {kind: 2 * degree + (-1 if kind == ngsolve.TET else 1) for kind in kinds}
        rules = {kind: ngsolve.IntegrationRule(kind, order) for kind, order in orders.items()}
        self._add(self._inner_terms(), ngsolve.dx(intrules=rules))
        for side in conditions.sides:
            if side.free:
                mask, elements = self._marked(mesh.facets[np.isin(mesh.pieces, side.pieces)])
                measure = ngsolve.dx(element_boundary=True, intrules=rules, definedonelements=elements)
                self._add(self._side_terms(side, mask), measure)
        formulas = [
            self.system.explicit.get(name, self.system.reading(name)) for name in self.system.problem.outputs
        ]
        self.outputs = CF(tuple(map(self.translated, formulas))).Compile()
        #: For the state and each rate but the last, the initial values against the test functions.
        self.initial = [ngsolve.LinearForm(self.space) for _ in range(order)]
        for rate, value in conditions.initial.items():
            integrand = self.translated(value) * self._tests[rate.field.name]
            self.initial[self.system.time_order(rate)] += integrand * ngsolve.dx(intrules=rules)

    def new_jacobian(self, condense: bool) -> Any:
        """The same form, with a matrix of its own."""
        form = ngsolve.BilinearForm(self.space, condense=condense)
        for integrator in self.jacobian.integrators:
            form.Add(integrator)
        return form

    def translated(self, node: Node) -> Any:
        """An expression as one of NGSolve's coefficient functions."""
        if isinstance(node, float):
            return CF(node)
        if node not in self._translated:
            self._translated[node] = self._call(node) if isinstance(node, Call) else self._leaf(node)
        return self._translated[node]

    def _call(self, node: Call) -> Any:
        base, power = node.arguments[0], node.arguments[-1]
        if node.function == "**" and isinstance(power, float) and power.is_integer():
            return self.translated(base) ** int(power)
        return FUNCTIONS[node.function](*map(self.translated, node.arguments))

    def _leaf(self, leaf: Leaf) -> Any:
        name, coordinates = name_of(leaf), list(self.mesh.geometry.bounds)
        if name in coordinates:
            axis = coordinates.index(name)
            return (
                float(self.mesh.geometry.origin[axis]) + self.length * (ngsolve.x, ngsolve.y, ngsolve.z)[axis]
            )
        if not isinstance(leaf, Reading):
            return self.scalars.setdefault(leaf, ngsolve.Parameter(0.0))
        if name in self.names:
            return self._derivative(self.derivatives[self.system.time_order(leaf)].components, leaf)
        if (along := normal_axis(leaf)) is not None:
            return ngsolve.specialcf.normal(self.mesh.dimensions)[self.system.axes.index(along)]
        if part := part_of(leaf):
            indicator = ngsolve.GridFunction(ngsolve.L2(self.curved, order=0))
            indicator.vec.FV().NumPy()[:] = self.mesh.inside(part)
            return indicator
        return self.functions.setdefault(
            leaf, ngsolve.GridFunction(ngsolve.H1(self.curved, order=self.degree))
        )

    def _derivative(self, functions: Any, reading: Reading) -> Any:
        name, orders = reading.field
        function = functions[self.names.index(name)]
        along = [orders[axis] for axis in self.system.axes]
        return ngsolve.grad(function)[along.index(1)] / self.length if any(along) else function

    def _add(self, terms: list[Term], measure: Any) -> None:
        values: list[Product] = []
        changes: list[list[Product]] = [[] for _ in self.jacobians]
        for factor, node, test in terms:
            if node != 0.0:
                values.append((factor * self.translated(node), test))
            for leaf in self.system.readings(node):
                self.slopes.append(slope := partial(node, leaf))
                trial = self._derivative(self._trials, leaf)
                changes[self.system.time_order(leaf)].append((factor * self.translated(slope), trial * test))
        for form, products in zip([self.residual, *self.jacobians], [values, *changes], strict=True):
            if products:
                form += _summed(products) * measure

    def _inner_terms(self) -> list[Term]:
        terms: list[Term] = []
        for name, (fluxes, source) in self.system.balances.items():
            test = self._tests[name]
            terms += [(-1.0, flux, ngsolve.grad(test)[axis]) for axis, flux in enumerate(fluxes)]
            terms.append((self.length, source, test))
        return terms

    def _marked(self, facets: np.ndarray) -> tuple[Any, Any]:
        """A function that is 1 on these facets and 0 on all others, and their elements."""
        mask = ngsolve.GridFunction(ngsolve.FacetFESpace(self.curved, order=0))
        for element, opposite in facets.tolist():
            for facet in self.curved[ngsolve.ElementId(element)].facets:
                if all(
                    vertex.nr != self.mesh.vertices[element, opposite]
                    for vertex in self.curved[facet].vertices
                ):
                    mask.vec[mask.space.GetDofNrs(facet)[0]] = 1
        return mask, ngsolve.BitArray(np.isin(np.arange(len(self.mesh)), facets[:, 0]).tolist())

    def _matrix(self, rows: list[list[Node]]) -> Any:
        return CF(
            tuple(self.translated(node) for row in rows for node in row), dims=(len(rows), len(rows[0]))
        )

    def _side_terms(self, side: Side, mask: Any) -> list[Term]:
        system, slope = self.system, self.conditions.normal_slope
        fluxes = [self.conditions.normal_flux(name) for name in side.free]
        stiffness = self._matrix([[slope(flux, name) for name in side.free] for flux in fluxes])
        rows: list[list[Node]] = []
        parts: list[list[tuple[Any, Node]]] = []
        for node in side.weak:
            read = [leaf.field.name for leaf in system.readings(node)]
            if system.order(node):
                rows.append([slope(node, name) for name in side.free])
                parts.append([(1.0, node)])
            elif set(read) & set(system.primary):
                rows.append([partial(node, system.reading(name)) for name in side.free])
                parts.append([(PENALTY * self.degree**2 / (self.length * ngsolve.specialcf.mesh_size), node)])
            else:
                # A given pressure, added to its constraint, is a condition on the normal stress.
                constraint = system.balances[read[0]].source
                rows.append([slope(constraint, name) for name in side.free])
                pushes = self._matrix([[self.conditions.push(read[0], name)] for name in side.free])
                weight = (self._matrix(rows[-1:]) * ngsolve.Inv(stiffness) * pushes)[0, 0]
                parts.append(
                    [(1.0, constraint), (weight, call("/", node, partial(node, system.reading(read[0]))))]
                )
        gains = stiffness * ngsolve.Inv(self._matrix(rows))
        terms: list[Term] = []
        for i, name in enumerate(side.free):
            terms.append((mask, fluxes[i], self._tests[name]))
            for k, condition in enumerate(parts):
                terms += [
                    (IfPos(mask, -gains[i, k] * w, 0), node, self._tests[name]) for w, node in condition
                ]
        return terms
