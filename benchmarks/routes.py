"""Made-up jobs of any size for each model, for `python -m benchmarks wide routes`.

Each function writes its files in a folder and returns the overrides that train on them.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import yaml
from scipy import fft


def _stored(folder: Path, model: str, inputs: str, coords: str, **arrays: np.ndarray) -> str:
    np.savez(folder / "cases.npz", **arrays)
    roles = f"data.inputs=[{inputs}] data.outputs=[u] data.coords=[{coords}]"
    return f"problem=dataset data.train={folder / 'cases.npz'} {roles} model={model}"


def _posed(folder: Path, model: str, **problem: object) -> str:
    (folder / "posed.yaml").write_text(yaml.safe_dump(problem, sort_keys=False))
    return f"problem={folder / 'posed.yaml'} model={model}"


def plume(folder: Path, cases: int = 200, points: int = 2000, inputs: int = 4) -> str:
    """A plume on scattered nodes, whose place, width and strength each depend on all the inputs."""
    random = np.random.default_rng(0)
    p, (x, y) = random.uniform(-1, 1, (cases, inputs)), random.uniform(0, 1, (2, points))
    a, b, c = (p @ random.normal(size=(inputs, 3)) / inputs**0.5).T[..., None]
    u = np.exp(0.3 * c - 8 * (x - 0.5 - 0.1 * a) ** 2 - 8 * np.exp(0.3 * b) * (y - 0.5) ** 2)
    return _stored(folder, "pod", "p", "x,y", p=p, u=u.astype("f"), x=x, y=y)


def swirl(folder: Path, cases: int = 150, side: int = 24, times: int = 30) -> str:
    """Random waves that drift and diffuse on a torus."""
    x, t, k = np.arange(side) / side, np.linspace(0, 1, times), fft.fftfreq(side, 1 / side)
    squares = k[:, None] ** 2 + k**2
    start = fft.fft2(np.random.default_rng(0).normal(size=(cases, side, side))) * (squares <= 10)
    rates = -0.1 * squares - 1j * np.pi * (k[:, None] + 0.4 * k)
    u = np.stack([fft.ifft2(start * np.exp(rates * time)).real.astype("f") for time in t], axis=1)
    return _stored(folder, "stepper", "u0", "t,x,y", u0=u[:, 0], u=u, t=t, x=x, y=x)


def blur(folder: Path, cases: int = 200, side: int = 20) -> str:
    """A rough field, squashed and then smoothed."""
    x, k = np.linspace(0, 1, side), np.arange(side)
    squares = k[:, None] ** 2 + k**2
    noise = np.random.default_rng(0).normal(size=(cases, side, side))
    a = side * fft.idctn(noise / (9 + squares), axes=(1, 2), norm="ortho")
    u = fft.idctn(fft.dctn(np.tanh(3 * a), axes=(1, 2)) / (1 + squares / 20), axes=(1, 2))
    return _stored(folder, "fno", "a", "x,y", a=a.astype("f"), u=u.astype("f"), x=x, y=x)


def rod(folder: Path, inputs: int = 3) -> str:
    """A radiating rod whose conductivity is a series with so many random terms."""
    series = " + ".join(f"a{n} * cos({n} * pi * x) / {n}" for n in range(1, inputs + 1))
    return _posed(
        folder,
        "projected",
        domain={"x": [0, 1]},
        inputs={f"a{n}": {"range": [-0.5, 0.5]} for n in range(1, inputs + 1)},
        outputs=["u"],
        equations=[f"-diff(exp({series}) * u_x, x) + 5 * u**4 = 10", "u(0) = 0", "u(1) = 0"],
    )


def pendulum(folder: Path, span: int = 20) -> str:
    """A damped pendulum under a random torque."""
    torque = {"over": ["t"], "sensors": 5 * span + 1, "family": "gaussian_process", "length": 1, "std": 0.2}
    return _posed(
        folder,
        "stepper",
        domain={"t": [0, span]},
        inputs={"f": torque},
        outputs=["u"],
        equations=["u_tt + 0.5 * u_t + sin(u) = f", "u(0) = 0", "u_t(0) = 0"],
    )


def inclusions(folder: Path, inputs: int = 2) -> str:
    """A heated plate with a row of disks, each of its own conductivity."""
    numbers = range(inputs)
    conductivity = " + ".join(f"(k{n} - 1) * inside(d{n})" for n in numbers)
    return _posed(
        folder,
        "mesh",
        domain={"x": [0, inputs], "y": [0, 1]},
        inputs={f"k{n}": {"range": [0.5, 4]} for n in numbers},
        parts={f"d{n}": f"disk({n + 0.5}, 0.5, 0.3)" for n in numbers},
        define={"k": f"1 + {conductivity}"},
        outputs=["u"],
        equations=["-diff(k * u_x, x) - diff(k * u_y, y) = 1", {"eq": "u = 0", "boundary": "rest"}],
    )


def warming(folder: Path, span: int = 1) -> str:
    """A plate with a hole whose rim is warmed and cooled in turn."""
    return _posed(
        folder,
        "mesh",
        domain={"x": [0, 1], "y": [0, 1], "t": [0, span]},
        inputs={"k": {"range": [0.5, 1]}},
        parts={"hole": "disk(0.4, 0.5, 0.2)"},
        shape="domain - hole",
        outputs=["u"],
        equations=[
            "u_t = k * (u_xx + u_yy)",
            {"eq": "u = 1 - cos(6 * t)", "boundary": "hole"},
            {"eq": "u_n = -u", "boundary": "rest"},
            "u(x, y, 0) = 0",
        ],
    )


#: Each job, with each of its sizes ten times larger.
LARGER: dict[Callable[..., str], dict[str, int]] = {
    plume: {"cases": 2000, "points": 20_000, "inputs": 40},
    swirl: {"cases": 1500, "side": 76, "times": 300},
    blur: {"cases": 2000, "side": 63},
    rod: {"inputs": 30},
    pendulum: {"span": 200},
    inclusions: {"inputs": 20},
    warming: {"span": 10},
}
