"""Looking at the known parts of the equations before anything is solved."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from opnet.numerics.simplices import lagrange, lattice
from opnet.problem.expression import Call, Leaf, Node, Reading, leaves, name_of, normal_axis, part_of
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.solvers.elements.discretisation import known
from opnet.solvers.elements.mesh import Mesh, measures
from opnet.solvers.landmarks import landmarks

#: Each expression is looked at in about so many points, and so many on the boundary.
DENSE, DENSE_BOUNDARY = 2**16, 2**13
#: An element is refined if interpolation there misses this share of the expression's whole variation.
MISSED = 1e-4
MOST_ROUNDS, MOST_ELEMENTS = 12, 4000
#: An expression that changes in time is looked at so many times.
TIMES = 6


def probe(node: Node, mesh: Mesh, case: Sample) -> np.ndarray:
    """An expression at each element's centre, with arbitrary values for the outputs."""
    problem, generator = mesh.geometry.problem, np.random.default_rng(0)
    given: dict[Leaf, torch.Tensor] = {}
    for leaf in leaves(node):
        if part := part_of(leaf):
            given[leaf] = torch.from_numpy(mesh.inside(part).astype(float))
        elif name_of(leaf) in problem.outputs:
            given[leaf] = torch.from_numpy(generator.uniform(0.5, 1, len(mesh)))
    centres = mesh.geometry.physical(mesh.points[mesh.vertices].mean(1))
    times = np.interp([0.382], [0, 1], problem.domain["t"]) if "t" in problem.domain else None
    return known(node, case, list(problem.domain), centres[None], given, times)[0]


def _known_parts(node: Node, problem: Problem) -> Iterator[Node]:
    """The largest expressions in it that vary in space and have only coordinates and inputs."""
    found = leaves(node)
    if any(
        name_of(leaf) in problem.outputs or part_of(leaf) or normal_axis(leaf) is not None for leaf in found
    ):
        for argument in node.arguments if isinstance(node, Call) else ():
            yield from _known_parts(argument, problem)
    elif any(_depends(leaf, problem, set(problem.domain) - {"t"}) for leaf in found):
        yield node


def _depends(leaf: Leaf, problem: Problem, coordinates: set[str]) -> bool:
    own = problem.inputs[name_of(leaf)].sensors if isinstance(leaf, Reading) else [leaf.name]
    return not coordinates.isdisjoint(own)


def _over_time(node: Node, problem: Problem, sample: Sample) -> tuple[Sample, np.ndarray | None]:
    """The cases, repeated for each time at which to look: some even ones, and those of any switches."""
    if "t" not in problem.domain:
        return sample, None
    start, end = problem.domain["t"]
    if not any(_depends(leaf, problem, {"t"}) for leaf in leaves(node)):
        return sample, np.full(len(sample), start)
    marks = landmarks(problem, sample, list(problem.domain).index("t"))[0][:, :TIMES].numpy()
    even = start + (end - start) * np.random.default_rng(0).random((len(sample), 1)) / TIMES
    times = np.hstack([marks + 1e-9 * (end - start), even + (end - start) * np.arange(TIMES) / TIMES])
    return sample.take(torch.arange(len(sample)).repeat_interleave(times.shape[1])), times.ravel()


def _missed(
    node: Node, mesh: Mesh, sample: Sample, corners: np.ndarray, degree: int, points: int
) -> np.ndarray:
    """Which of these simplices have a feature of the expression between their nodes."""
    size, sizes = corners.shape[1], measures(corners)
    repeated, times = _over_time(node, mesh.geometry.problem, sample)
    count = max(8, points // len(corners))
    dense = np.random.default_rng(len(corners)).dirichlet(np.ones(size), count)
    nodes = lattice(size - 1, degree).numpy() / degree
    places = np.concatenate([dense, nodes + 1e-9 * (1 / size - nodes)]) @ corners
    positions = mesh.geometry.physical(places.reshape(1, -1, mesh.dimensions))
    values = known(node, repeated, list(mesh.geometry.problem.domain), positions, times=times)
    seen, at_nodes = np.split(
        np.nan_to_num(values, posinf=0, neginf=0).reshape(len(values), len(corners), -1), [count], 2
    )
    misses = np.abs(seen - at_nodes @ lagrange(torch.from_numpy(dense), degree).numpy().T).max(2)
    mean = (seen.mean(2) @ sizes / sizes.sum())[:, None, None]
    variation = (np.abs(seen - mean) + MISSED * np.abs(mean)).mean(2) @ sizes
    # Over time, a source is judged by its strongest moment.
    variation = variation.reshape(len(sample), -1).max(1).repeat(len(values) // len(sample))
    return (misses * sizes > MISSED * variation[:, None]).any(0)


def resolving(mesh: Mesh, sample: Sample, degree: int) -> Mesh:
    """Refined until it sees the sources and coefficients. Two degrees on one mesh could both miss a spot."""
    problem = mesh.geometry.problem
    parts = {
        (node, e.place if e.kind == "boundary" else None): None
        for e in problem.equations
        for node in _known_parts(e.residual, problem)
    }
    for _ in range(MOST_ROUNDS):
        marked = np.zeros(len(mesh), dtype=bool)
        for node, place in parts:
            if place is None:
                marked |= _missed(node, mesh, sample, mesh.points[mesh.vertices], degree, DENSE)
            elif len(facets := mesh.facets[np.isin(mesh.pieces, mesh.pieces_at(place))]):
                missed = _missed(
                    node, mesh, sample, mesh.points[mesh.corners(facets)], degree, DENSE_BOUNDARY
                )
                marked[facets[missed, 0]] = True
        if not marked.any() or len(mesh) + 2**mesh.dimensions * marked.sum() > MOST_ELEMENTS:
            break
        mesh = mesh.refined(marked)
    return mesh
