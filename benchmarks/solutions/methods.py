"""Classical methods behind the benchmark problems' solutions. They share no code with opnet.

Arrays have their cases on the first axis, and time starts at 0.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
from numpy.polynomial import legendre
from scipy import fft
from scipy.integrate import odeint, solve_bvp
from scipy.interpolate import CubicSpline
from scipy.linalg import eigh
from scipy.special import roots_jacobi

# Every resolution grows with this and every tolerance shrinks, to show how far a solution has converged.
REFINEMENT = 1.0


def refined(count: int) -> int:
    return round(count * REFINEMENT)


def tabulated(function: Callable, end: float, count: int = 1000) -> CubicSpline:
    """An input over time as a spline, which is far cheaper to call at every step."""
    times = np.linspace(0, end, refined(count))
    return CubicSpline(times, function(times), axis=1)


def march(
    rate: Callable, start: np.ndarray, times: np.ndarray, size: float | np.ndarray, tolerance: float = 1e-9
) -> np.ndarray:
    """(cases, unknowns, times) for `state' = rate(t, state)`. `size` is how large the unknowns get."""
    tolerance, band = tolerance / REFINEMENT**6, start.shape[1] - 1
    states, report = odeint(
        lambda state, t: rate(t, state.reshape(start.shape)).ravel(),
        start.ravel(),
        [0, *times],
        rtol=tolerance,
        atol=tolerance * np.broadcast_to(size, start.shape).ravel(),
        ml=band,
        mu=band,
        hmax=times[-1] / 100,
        mxstep=100_000,
        full_output=True,
    )
    if "successful" not in report["message"]:
        raise RuntimeError(report["message"])
    return states[1:].T.reshape(*start.shape, -1)


def initial_value(
    rate: Callable, start: Mapping, times: np.ndarray, size: Sequence[float], tolerance: float = 1e-9
) -> dict:
    """A system of ODEs by name: `rate(t, *unknowns)` gives their rates, in the order of `start`."""
    first = np.column_stack(np.broadcast_arrays(*start.values())).astype(float)
    states = march(
        lambda t, state: np.column_stack(rate(t, *state.T)), first, times, np.array(size), tolerance
    )
    return dict(zip(start, states.swapaxes(0, 1), strict=True))


def boundary_value(slopes: Callable, ends: Callable, guess: Sequence[float], length: float) -> Callable:
    """One case of `y' = slopes(*y)` with `ends(y(0), y(length)) = 0`, as a function of position."""
    mesh = np.linspace(0, length, 50)
    found = solve_bvp(
        lambda _, y: np.array(slopes(*y)),
        lambda *y: np.array(ends(*y)),
        mesh,
        np.outer(guess, np.ones_like(mesh)),
        tol=1e-6 / REFINEMENT**6,
        max_nodes=100_000,
    )
    if not found.success:
        raise RuntimeError(found.message)
    return found.sol


class Line:
    """Spectral elements between `edges`. Unknowns lie at `nodes`, and integrals are sums over `gauss`."""

    def __init__(self, edges: Sequence[float], degree: int) -> None:
        self.edges, self.degree = np.array(edges, dtype=float), refined(degree)
        lobatto = np.r_[-1, roots_jacobi(self.degree - 1, 1, 1)[0], 1]
        gauss, weights = legendre.leggauss(self.degree + 2)
        self.cardinal = np.linalg.inv(legendre.legvander(lobatto, self.degree))
        self.nodes = np.r_[self._in_every_element(lobatto[:-1]), edges[-1]]
        self.gauss = self._in_every_element(gauss)
        self.weights = np.outer(np.diff(edges) / 2, weights).ravel()
        self.value, self.slope = self.basis(self.gauss), self.basis(self.gauss, 1)

    def _in_every_element(self, unit: np.ndarray) -> np.ndarray:
        return np.concatenate([low + (high - low) * (unit + 1) / 2 for low, high in pairwise(self.edges)])

    def basis(self, x: np.ndarray, order: int = 0) -> np.ndarray:
        """The matrix from values at the nodes to their derivative of this order at `x`."""
        element = np.searchsorted(self.edges[1:-1], x)
        half = np.diff(self.edges)[element] / 2
        local = legendre.legval((x - self.edges[element]) / half - 1, legendre.legder(self.cardinal, order))
        matrix = np.zeros((len(x), len(self.nodes)))
        columns = element[:, None] * self.degree + np.arange(self.degree + 1)
        np.put_along_axis(matrix, columns, (local / half**order).T, axis=1)
        return matrix

    def load(self, density: float | np.ndarray = 1.0) -> np.ndarray:
        """Each node's share of a density given at the Gauss points. Of a capacity, it is the lumped mass."""
        return (density * self.weights) @ self.value

    def inflow(self, flux: np.ndarray) -> np.ndarray:
        """What a flux at the Gauss points brings to each node, with nothing crossing the two ends."""
        return (flux * self.weights) @ self.slope

    def stiffness(self, conductivity: float | np.ndarray = 1.0) -> np.ndarray:
        return self.inflow(conductivity * self.slope.T)

    def modes(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues and eigenvectors of `-u''` between insulated ends."""
        return eigh(self.stiffness(), np.diag(self.load()))


def along_axes(values: np.ndarray, *matrices: np.ndarray) -> np.ndarray:
    """Apply one matrix along each axis after the cases'."""
    return reduce(lambda done, matrix: np.tensordot(done, matrix, (1, 1)), matrices, values)


def harmonics(function: Callable, wave: Callable, *lengths: float) -> tuple[np.ndarray, list[np.ndarray]]:
    """A function's coefficients in products of `np.sin` or `np.cos` half-waves, and their wavenumbers."""
    count, points = refined(12), refined(200)  # With few points, a rough function's detail would be aliased.
    unit, orders = (np.arange(points) + 0.5) / points, np.arange(count) + (wave is np.sin)
    fit = np.linalg.pinv(wave(np.pi * np.outer(unit, orders)))
    values = function(*(unit * length for length in lengths))
    return along_axes(values, *[fit] * len(lengths)), [np.pi * orders / length for length in lengths]


def march_periodic(
    rate: Callable, start: Callable, period: float, positions: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """(cases, positions, times) for `u' = rate(u, slope, curvature)` on a ring, by Fourier collocation."""
    count = 2 * refined(48) + 1
    turn = 2j * np.pi * np.fft.fftfreq(count, period / count)
    spectrum = np.fft.fft(np.eye(count)) / count

    def derivative(x: np.ndarray, order: int) -> np.ndarray:
        return np.ascontiguousarray((spectrum * turn**order @ np.exp(np.outer(turn, x))).real)

    nodes = np.arange(count) * period / count
    slope, curvature, first = derivative(nodes, 1), derivative(nodes, 2), start(nodes)
    states = march(lambda _, u: rate(u, u @ slope, u @ curvature), first, times, np.abs(first).max())
    return derivative(positions, 0).T @ states


class Torus:
    """Fourier modes on a periodic box. Spectra are (cases, *modes), and `k` has each axis's wavenumbers."""

    def __init__(self, lengths: Sequence[float], count: int) -> None:
        count = refined(count)
        self.axes = tuple(range(1, 1 + len(lengths)))
        self.nodes = np.ix_(*(np.arange(count) * length / count for length in lengths))
        self.k = np.ix_(*(2 * np.pi * fft.fftfreq(count, length / count) for length in lengths))

    def spectrum(self, values: np.ndarray) -> np.ndarray:
        return fft.fftn(values, axes=self.axes, norm="forward")

    def values(self, spectrum: np.ndarray) -> np.ndarray:
        return fft.ifftn(spectrum, axes=self.axes, norm="forward")

    def march(
        self, linear: np.ndarray, rest: Callable, start: np.ndarray, times: np.ndarray, step: float
    ) -> Iterator[np.ndarray]:
        """The spectrum at each time, for `v' = linear * v + rest(v)`, by ETDRK4 (Cox and Matthews, 2002)."""
        v = start
        for span in np.diff(times, prepend=0):
            steps = math.ceil(span / step * REFINEMENT)
            h = span / max(steps, 1)
            decay, half = np.exp(h * linear / 2), h / 2 * _phi(h * linear / 2)[0]
            one, two, three = (h * phi for phi in _phi(h * linear))
            for _ in range(steps):
                at_start = rest(v)
                midway = decay * v + half * at_start
                at_middle = rest(midway)
                corrected = rest(decay * v + half * at_middle)
                at_end = rest(decay * midway + half * (2 * corrected - at_start))
                v = decay**2 * v + (one - 3 * two + 4 * three) * at_start
                v += (2 * two - 4 * three) * (at_middle + corrected) + (4 * three - two) * at_end
            yield v

    def on_grid(self, spectra: Iterable[np.ndarray], *positions: np.ndarray) -> np.ndarray:
        """(cases, *positions, times), from a spectrum for each time."""
        waves = [np.exp(1j * np.outer(x, k)) for x, k in zip(positions, self.k, strict=True)]
        return np.stack([along_axes(spectrum, *waves) for spectrum in spectra], axis=-1)


def _phi(z: np.ndarray) -> list[np.ndarray]:
    """The first three weights of exponential integrators, by their series where the formulas cancel."""
    small = np.abs(z) < 0.5
    near, far = np.where(small, z, 0), np.where(small, 1, z)
    weights, formula = [], np.exp(far)
    for order in (1, 2, 3):
        formula = (formula - 1 / math.factorial(order - 1)) / far
        series = np.polyval([1 / math.factorial(order + power) for power in range(14, -1, -1)], near)
        weights.append(np.where(small, series, formula))
    return weights
