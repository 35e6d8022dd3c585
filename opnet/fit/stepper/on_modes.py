"""Steps on the POD coefficients of recorded frames: linear, polynomial, or a network.

The linear one is dynamic mode decomposition with control (Proctor, Brunton and Kutz, 2016) on delayed frames.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from opnet.fit.regression.polynomial import fit_polynomial
from opnet.fit.regression.ridge import Targets, fit_linear, linear_error
from opnet.fit.regression.snapshots import CUT, SMALLEST_CASE
from opnet.fit.soap import Soap
from opnet.fit.stepper.forcing import WindowEncoder, by_window
from opnet.fit.stepper.modes import MOST_STATES, Modes
from opnet.fit.stepper.windows import encoded, regression, telling_rows
from opnet.model.branches import Encoder, Gated
from opnet.model.frames import FrameOperator
from opnet.model.part import Part
from opnet.model.regressors import LinearBranch
from opnet.model.stepper import Continuation, Rollout
from opnet.model.steps import Increment, Leading, Step, Then
from opnet.numerics.pca import leading_modes
from opnet.numerics.subsample import subsample

#: A state is taken from so many numbers of its frames at most, and a polynomial reads so many.
MOST_JOINED, MOST_FOR_POLYNOMIAL = 384, 12
#: A rollout may go this much farther from the mean than any recorded state. Linear growth needs no teaching.
REACH, LINEAR_REACH = 2.0, 20.0
#: A linear step without forcing gives so many frames, by the powers of its matrix.
FRAMES_A_STEP = 4
#: Whole rollouts are fitted by so many steps at most, within these operations and passes through a step.
ITERATIONS, MOST_WORK, MOST_PASSES, FITTED_CASES = 300, 2e10, 3e4, 128
#: Their first rate, as a share of the error.
RATE = 0.03
#: A fit this good is at the rounding of stored data. A nonlinear step leaves out components weaker than WEAK.
EXACT, WEAK = 1e-6, 1e-4


class States:
    """The principal components of so many consecutive frames, among the first `count`.

    A step learns from those `since` a given frame.
    """

    def __init__(self, modes: Modes, delays: int, count: int | None = None, since: int = 0) -> None:
        self.modes, self.delays, self.since = modes, delays, since
        self.frames = modes.coefficients[:, :count]
        strengths = self.frames.square().nanmean((0, 1))
        used = strengths.argsort(descending=True)[: MOST_JOINED // delays]
        joined = self.frames[..., used].unfold(1, delays, 1).mT.flatten(2)
        whole = joined[:, since:][joined[:, since:].isfinite().all(2)]
        mean = whole.mean(0)
        vectors = leading_modes(whole[subsample(len(whole), MOST_STATES)], mean, 1.0, CUT).vectors
        weights = vectors.new_zeros(delays, len(strengths), vectors.shape[1])
        weights[:, used] = vectors.unflatten(0, (delays, -1))
        self.join = LinearBranch(weights.flatten(0, 1), -mean @ vectors)

        states = (joined - mean) @ vectors
        self.run = states[0] if modes.continued else None
        self.spreads = states[:, since:].square().nanmean((0, 1)).sqrt().clamp(min=1e-30)
        self.farthest = float(states.norm(dim=2).nan_to_num().max())
        self.encoder = self._encoder(states[:, 0])
        features, steps = self.encoder(modes.inputs, states.shape[1])[1], states.shape[1] - 1
        parts = states[:, :-1], features[:steps].transpose(0, 1), states[:, 1:], self.frames[:, :steps]
        recorded = (parts[0] + parts[2]).isfinite().all(2).T
        recorded[:since] = False
        #: A row for each recorded step: its state, its features, the next state, and its first frame.
        self.before, self.features, self.after, self.first = (own.transpose(0, 1)[recorded] for own in parts)

    def _encoder(self, first: Tensor) -> WindowEncoder:
        modes, nothing = self.modes, Encoder({}, {}).double()
        steady = modes.encoding(modes.steady).encoder() if modes.steady else nothing
        forcing = modes.forcing(self.delays)
        terms = by_window(forcing(modes.inputs, self.frames.shape[1]), len(first))
        varying = encoded(terms, ["t", "place"], 10 * EXACT).encoder() if terms else nothing
        return WindowEncoder(*self._start(first), steady, forcing, varying)

    def _start(self, first: Tensor) -> tuple[Part, Part]:
        """The two parts that map the inputs to the `first` states."""
        modes, known = self.modes, first.isfinite().all(1).nonzero()[:, 0]
        if modes.frames.starts and self.delays == 1:
            duals = torch.block_diag(*(own / len(own) for own in modes.vectors.values()))
            return modes.start_fields(), LinearBranch(duals @ self.join.weights, self.join.bias)
        if not modes.inputs or len(known) < 3:
            mean = first.nanmean(0)
            return Encoder({}, {}).double(), LinearBranch(0 * mean[None], mean)
        first, encoding = first[known], modes.encoding(list(modes.inputs)).take(known)
        targets = Targets([first], [torch.ones_like(first[:, 0])], torch.finfo(first.dtype).eps)
        if modes.forced:
            # A later forcing cannot act on the start, though it may tell of it, as when it is periodic.
            early = modes.encoding_until(modes.frames.start + self.delays * modes.frames.width).take(known)
            encoding = min(early, encoding, key=lambda own: linear_error(own.features, targets))
        linear = fit_linear(encoding, targets)
        missed = (linear(encoding.features) - first).norm(dim=1).mean() / self.spreads.norm()
        if missed > max(EXACT, 2 * modes.noise) and encoding.features.shape[1] <= MOST_FOR_POLYNOMIAL:
            return encoding.encoder(), fit_polynomial(encoding, targets)
        return encoding.encoder(), linear

    def ranks(self) -> list[int]:
        """The sizes of state to try for a linear step: a ladder, and where the components fall steeply."""
        most = min(len(self.spreads), max(1, len(self.before) - self.features.shape[1] - 2))
        drops = (self.spreads[:-1] / self.spreads[1:])[:most].argsort()[-2:]
        return sorted({math.ceil(most * 0.75**rung) for rung in range(20)} | set((1 + drops).tolist()))

    @property
    def strong(self) -> int:
        """How many components a nonlinear step keeps."""
        return int((self.spreads >= WEAK * self.spreads[0]).sum().clamp(max=64))

    def known(self, rank: int) -> Tensor:
        return torch.cat([self.before[:, :rank], self.features], dim=1)


@dataclass(frozen=True, eq=False)
class Fit:
    """`advance` maps a state and features to the next state, and `read` maps a state to its frame."""

    states: States
    advance: Part
    read: LinearBranch
    #: Maps the first state as the inputs give it to the one that is rolled out.
    begin: Part
    #: For a run that is continued: the states that replace the rollout's own, (windows, rank).
    recorded: Tensor | None = None

    @classmethod
    def of(cls, states: States, rank: int, advance: Part) -> Fit:
        read = _least_squares(states.before[:, :rank], states.first)
        recorded = None if states.run is None else states.run[:, :rank].clone()
        return cls(states, advance, read, Leading(rank), recorded)

    @property
    def rank(self) -> int:
        return len(self.read.weights)

    def error(self, inputs: dict[str, Tensor], wanted: Tensor) -> float:
        """That of whole rollouts, against coefficients as (cases, frames, modes), which may have gaps."""
        state, features = self.states.encoder(inputs, wanted.shape[1])
        state, first = self.begin(state), 0
        if self.recorded is not None and state.isfinite().all():  # or else the record's start has no answer
            first = int(self.recorded.isfinite().all(1).nonzero()[-1])
            state = self.recorded[first, None]
        return float(_missed(state, features[first:], self.advance, self.read, wanted[:, first:]))

    def operator(self) -> FrameOperator:
        states, rank, linear = self.states, self.rank, isinstance(self.advance, LinearBranch)
        encoder = states.encoder.replaced(first=Then(states.encoder.first, self.begin))
        join = LinearBranch(states.join.weights[:, :rank].clone(), states.join.bias[:rank].clone())
        between = self._between() if linear and not (states.modes.forced or states.since) else None
        step = Step(self.advance, between or Then(Leading(rank), self.read), join, rank, states.delays)
        rollout = Rollout(step, (LINEAR_REACH if linear else REACH) * states.farthest)
        if self.recorded is not None:
            opening = states.frames[0, : states.since].clone()
            rollout = Continuation(step, rollout.reach, opening, self.recorded[states.since :])
        return states.modes.operator(encoder, rollout, FRAMES_A_STEP if between else 1)

    def _between(self) -> LinearBranch | None:
        """The frames at fractions of a step, from the eigenvalues; None if the matrix lacks eigenvectors."""
        weights = _matrix(self.advance)
        # The features and a constant are carried along unchanged.
        matrix = torch.cat([weights, torch.eye(len(weights)).to(weights)[:, self.rank :]], dim=1)
        values, vectors = torch.linalg.eig(matrix)
        read = pad(self.read.weights, (0, 0, 0, len(matrix) - self.rank))
        read[-1] = self.read.bias
        shapes = torch.linalg.solve_ex(vectors, read.to(vectors)).result
        shares = [number / FRAMES_A_STEP for number in range(FRAMES_A_STEP + 1)]
        *frames, last = ((vectors * values**share @ shapes).real for share in shares)
        if not (last - matrix @ read).norm() + (frames[0] - read).norm() <= EXACT * read.norm():
            return None
        return _affine(torch.cat(frames, dim=1))


def linear_step(states: States, rank: int) -> Fit:
    return Fit.of(states, rank, _least_squares(states.known(rank), states.after[:, :rank]))


def polynomial_step(states: States, rank: int) -> Fit:
    known = states.known(rank)
    rows = telling_rows(known, len(states.frames))
    advance = regression(known[rows], [states.after[rows, :rank]], known.new_ones(len(rows)), linear=False)[0]
    return Fit.of(states, rank, advance)


def network_step(states: States, width: int, depth: int) -> Fit:
    """Untrained. Weak components are lifted halfway to the strongest."""
    rank = states.strong
    network = Gated(rank + states.features.shape[1], rank, width, depth)
    for weights in (network.direct.weight, *network.layers[-1].parameters()):
        torch.nn.init.zeros_(weights)
    spread, change = states.known(rank).std(0), (states.after - states.before)[:, :rank].std(0)
    spread = torch.cat([(own * own.max()).sqrt() for own in spread.tensor_split([rank]) if len(own)])
    advance = Increment(network, torch.where(spread > 0, spread, 1), (change * change.max()).sqrt())
    return Fit.of(states, rank, advance)


def stabilised(fit: Fit) -> Fit:
    """A linear step with its growing modes made neutral."""
    weights = _matrix(fit.advance)
    values, vectors = torch.linalg.eig(weights[: fit.rank])
    excess = vectors * (values - values / values.abs().clamp(min=1))
    weights[: fit.rank] -= torch.linalg.solve_ex(vectors, excess, left=False).result.real.nan_to_num(0, 0, 0)
    return replace(fit, advance=_affine(weights))


def refined(fit: Fit) -> Fit:
    """A linear step fitted to whole trajectories. Noise in the states biases a fit to single steps."""
    fit = replace(fit, recorded=None)
    states, some = fit.states, subsample(len(fit.states.frames), FITTED_CASES)
    wanted, spread = states.frames[some], states.spreads[: fit.rank]
    inputs = {name: own[some] for name, own in states.modes.inputs.items()}
    state, features = states.encoder(inputs, wanted.shape[1])
    state, start = state[:, : fit.rank], fit.error(inputs, wanted)
    maps = [torch.eye(fit.rank + 1, fit.rank).to(state), _matrix(fit.advance), _matrix(fit.read)]
    # Each map changes in proportion to the error, with its arguments counted in their own spreads.
    units = [
        start / pad(own, (0, 1), value=1)[:, None]
        for own in (spread, torch.cat([spread, torch.ones(features.shape[2])]), spread)
    ]
    units[1] = units[1] / wanted.shape[1]
    changes = [torch.zeros_like(own, requires_grad=True) for own in maps]

    def moved() -> list[LinearBranch]:
        return [_affine(own + unit * change) for own, unit, change in zip(maps, units, changes, strict=True)]

    work = 6 * wanted.shape[:2].numel() * sum(own.numel() for own in changes)
    iterations = int(min(ITERATIONS, MOST_WORK / work, MOST_PASSES / wanted.shape[1]))
    optimizer = Soap(changes, 0.0)
    for number in range(iterations):
        with torch.enable_grad():
            begin, advance, read = moved()
            loss = _missed(begin(state), features, advance, read, wanted)
        for change, gradient in zip(changes, torch.autograd.grad(loss, changes), strict=True):
            change.grad = gradient.nan_to_num(0, 0, 0)
        optimizer.param_groups[0]["lr"] = RATE * (1 - number / iterations)
        optimizer.step()
    with torch.no_grad():
        begin, advance, read = moved()
    return replace(fit, advance=advance, read=read, begin=Then(fit.begin, begin))


def _missed(state: Tensor, features: Tensor, advance: Part, read: Part, wanted: Tensor) -> Tensor:
    """The mean error of the rollouts, each relative to its case."""
    states = [state]
    if isinstance(advance, LinearBranch):  # one operation a step, since a record may have thousands
        matrix, of_features = advance.weights.tensor_split([state.shape[1]])
        for drive in features[:-1] @ of_features + advance.bias:
            states.append(torch.addmm(drive, states[-1], matrix))
    else:
        for own in features[:-1]:
            states.append(advance(torch.cat([states[-1], own], dim=1)))
    misses = (read(torch.stack(states, dim=1)) - wanted.nan_to_num()).where(wanted.isfinite(), 0)
    misses, sizes = (own.flatten(1).norm(dim=1) for own in (misses, wanted.nan_to_num()))
    sizes = sizes.clamp(min=SMALLEST_CASE * float(sizes.mean()) or 1.0)
    return (misses / sizes).mean().nan_to_num(math.inf, math.inf)


def _least_squares(known: Tensor, wanted: Tensor) -> LinearBranch:
    """By the normal equations, which serve since principal components are nearly orthogonal."""
    design = pad(known, (0, 1), value=1)
    sizes = design.norm(dim=0).clamp(min=1e-300)
    design = design / sizes
    inverse = torch.linalg.pinv(design.T @ design, rtol=1e-13, hermitian=True)
    weights = inverse @ (design.T @ wanted)
    weights += inverse @ (design.T @ (wanted - design @ weights))  # a second pass wins back the digits lost
    return _affine(weights / sizes[:, None])


def _affine(weights: Tensor) -> LinearBranch:
    """The last row is the bias."""
    return LinearBranch(weights[:-1].clone(), weights[-1].clone())


def _matrix(affine: Part) -> Tensor:
    return torch.cat([affine.get_buffer("weights"), affine.get_buffer("bias")[None]])
