"""The cooling cube's solution: each of its eight sine modes decays at its own rate."""

import numpy as np


def solve(inputs, grid, constants):
    k, probes = np.pi * np.arange(1, 3), (np.arange(8) + 0.5) / 8
    analysis = np.sin(np.outer(k, probes)) / 4
    modes = np.einsum("nabc,ia,jb,kc->nijk", inputs["a"](probes, probes, probes), *[analysis] * 3)
    rates = constants["D"] * (k[:, None, None] ** 2 + k[:, None] ** 2 + k**2)
    decay, shapes = np.exp(-rates[..., None] * grid["t"]), [np.sin(np.outer(k, grid[axis])) for axis in "xyz"]
    return {"u": np.einsum("nijk,ijkt,ia,jb,kc->nabct", modes, decay, *shapes, optimize=True)}
