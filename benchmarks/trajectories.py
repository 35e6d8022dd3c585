"""Stored trajectories of evolutions from random starts, learned with no settings; and the string's record.

    python -m benchmarks trajectories                  every set
    python -m benchmarks trajectories burgers --write  only make the set's files

The sets are solved here, by a Fourier method that shares no code with opnet. Each is two .npz files, with the
start `u0` as (cases, *space), `u` as (cases, times, *space), and the coordinates.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import fft

from benchmarks import measure

Arrays = dict[str, np.ndarray]
TEST_CASES = 60


def march(
    start: np.ndarray, linear: np.ndarray, nonlinear: Callable, times: np.ndarray, steps: int
) -> np.ndarray:
    """Spectra at even times after 0, by so many Runge-Kutta steps each with an integrating factor."""
    step, now, frames = times[0] / steps, start, []
    half = np.exp(linear * step / 2)
    for _ in times:
        for _ in range(steps):
            first = nonlinear(now)
            second = nonlinear(half * (now + step / 2 * first))
            third = nonlinear(half * now + step / 2 * second)
            fourth = nonlinear(half * (half * now + step * third))
            now = half * (half * (now + step / 6 * first) + step / 3 * (second + third)) + step / 6 * fourth
        frames.append(now)
    return np.stack(frames, axis=1)


def on_ring(cases: int, seed: int, diffusivity: float, source: Callable) -> Arrays:
    """Solved on 384 points of a unit ring and kept on 128. `source` takes values and wave numbers."""
    x, t, modes = np.arange(384) / 384, np.arange(1, 21) / 20, np.arange(1, 9)
    cosines, sines = 0.3 * np.random.default_rng(seed).standard_normal((2, cases, 8)) / modes
    phases, k = 2 * np.pi * np.outer(modes, x), 2 * np.pi * np.arange(193)
    start = cosines @ np.cos(phases) + sines @ np.sin(phases)
    spectra = march(fft.rfft(start), -diffusivity * k**2, lambda now: source(fft.irfft(now), k), t, 25)
    return {"u0": start[:, ::3], "u": fft.irfft(spectra)[..., ::3], "t": t, "x": x[::3]}


def allen_cahn(cases: int, seed: int) -> Arrays:
    return on_ring(cases, seed, 0.001, lambda u, k: fft.rfft(5 * u * (1 - u * u)))


def burgers(cases: int, seed: int) -> Arrays:
    return on_ring(cases, seed, 0.01, lambda u, k: -0.5j * k * fft.rfft(u * u))


def navier_stokes(cases: int, seed: int) -> Arrays:
    """Vorticity on a unit torus at viscosity 0.001, stirred as in Li et al. (2021); kept on 32 x 32."""
    x, t = np.arange(64) / 64, np.arange(1.0, 11.0)
    kx, ky = 2 * np.pi * fft.fftfreq(64, 1 / 64)[:, None], 2 * np.pi * np.arange(33)
    squares, diagonal = kx**2 + ky**2, 2 * np.pi * (x[:, None] + x)
    stream = 1 / np.where(squares > 0, squares, np.inf)
    kept = np.maximum(abs(kx), ky) <= 2 * np.pi * 21  # the two-thirds rule
    stirring = fft.rfft2(0.1 * (np.sin(diagonal) + np.cos(diagonal)))

    def transport(now: np.ndarray) -> np.ndarray:
        u, v = fft.irfft2(1j * ky * stream * now), fft.irfft2(-1j * kx * stream * now)
        # Basdevant's form takes four transforms, where the plain one takes five.
        return stirring + kept * (kx * ky * fft.rfft2(v * v - u * u) + (kx**2 - ky**2) * fft.rfft2(u * v))

    noise = fft.rfft2(np.random.default_rng(seed).standard_normal((cases, 64, 64)))
    start = noise * 64 * 7**1.5 * (squares + 49) ** -1.25 * (kept & (squares > 0))
    spectra = np.concatenate(
        [march(some, -0.001 * squares, transport, t, 8) for some in np.array_split(start, 1 + cases // 4)]
    )
    u0, u = (fft.irfft2(own)[..., ::2, ::2] for own in (start, spectra))
    return {"u0": u0, "u": u, "t": t, "x": x[::2], "y": x[::2]}


#: Each set's solver and training cases, and its targets: the error, and R over the time.
SETS = {
    "allen_cahn": (allen_cahn, 240, 5e-4, 40),
    "burgers": (burgers, 240, 9e-4, 30),
    "navier_stokes": (navier_stokes, 120, None, None),
}


def write(name: str, folder: Path, seed: int = 0) -> tuple[Path, Path]:
    """The training and the test file, which are made unless they are there."""
    solve, cases = SETS[name][:2]
    paths = folder / f"{name}_{seed}_train.npz", folder / f"{name}_{seed}_test.npz"
    if not all(path.exists() for path in paths):
        folder.mkdir(parents=True, exist_ok=True)
        arrays = solve(cases + TEST_CASES, seed)
        for path, own in zip(paths, (slice(cases), slice(cases, None)), strict=True):
            np.savez(path, **arrays | {key: arrays[key][own].astype(np.float32) for key in ("u0", "u")})
    return paths


def from_files(name: str, out: Path, seed: int) -> tuple[measure.Trained, float, str]:
    train, test = write(name, out, seed)
    settings = [f"data.train={train}", f"data.test={test}", "data.inputs=u0", "data.outputs=u"]
    truth = np.load(test)
    settings.append(f"data.coords=[{','.join(axis for axis in 'txy' if axis in truth)}]")
    run = measure.train(["problem=dataset", *settings, f"seed={seed}"], out / f"{name}_{seed}")
    if not run.answers:
        return run, np.inf, run.complaint
    found, refusal = measure.answer(run.folder, {"u0": truth["u0"]})
    return run, measure.case_errors(found["u"], truth["u"]).mean(), refusal


def string(out: Path, seed: int) -> tuple[measure.Trained, float, str]:
    """The error beyond the record, against the sum of the modes."""
    settings = ["problem=wave", "loss=data", "model=stepper", f"seed={seed}", f"data.seed={seed}"]
    run = measure.train(settings, out / f"wave_{seed}")
    if not run.answers:
        return run, np.inf, run.complaint
    k, x, t = np.arange(1, 11), np.linspace(0, 1, 101), np.linspace(0.25, 0.5, 38)
    amplitudes = np.random.default_rng(seed).standard_normal((TEST_CASES, 10)) * k**-1.5
    start = amplitudes @ np.sin(np.pi * np.outer(k, np.linspace(0, 1, 128)))
    truth = np.einsum(
        "ck,kx,kt->cxt", amplitudes, np.sin(np.pi * np.outer(k, x)), np.cos(np.pi * np.outer(k, t))
    )
    found, refusal = measure.answer(run.folder, {"a": start}, grid={"x": x, "t": t})
    return run, measure.case_errors(found["u"], truth).mean(), refusal


def main() -> None:
    parser = measure.table_parser(__doc__, [0, 1, 2])
    parser.add_argument("names", nargs="*", default=["wave", *SETS], help=f"of wave, {', '.join(SETS)}")
    parser.add_argument("--write", action="store_true", help="make the files in --out, and train nothing")
    arguments = parser.parse_args()
    if arguments.write:
        for name in filter(SETS.__contains__, arguments.names):
            for seed in arguments.seeds:
                print(*write(name, arguments.out or Path(), seed))
        return
    (out, unit), remarks = measure.prepare(arguments), {}
    measure.print_head("Set", "Seed", "Route", "Error", "Reported", "Time")
    for name in arguments.names:
        target, speedup = (1e-5, 150) if name == "wave" else SETS[name][2:]
        for seed in arguments.seeds:
            run, error, remarks[name] = string(out, seed) if name == "wave" else from_files(name, out, seed)
            reported = run.metrics.get("extrapolation") or run.metrics.get("interpolation") or np.nan
            errors = f"{error:.1e}" + (f" ({target:.0e})" if target else ""), f"{reported:.1e}"
            time = measure.timing(run.seconds, unit, speedup)
            measure.print_row(name, str(seed), run.metrics.get("route", run.status), *errors, time)
    measure.print_remarks(remarks)
