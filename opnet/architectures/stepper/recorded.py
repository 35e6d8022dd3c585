"""The steps that a stepper tries on a record, the cheapest first, and how far in time each may answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data import split
from opnet.data.cases import Observations
from opnet.errors import RunFailed, UserError
from opnet.fit.loop import GradientDescent
from opnet.fit.plan import DataFit, Plan
from opnet.fit.stepper import fourier
from opnet.fit.stepper.frames import Frames, read_frames
from opnet.fit.stepper.modes import Modes
from opnet.fit.stepper.on_modes import (
    EXACT,
    MOST_FOR_POLYNOMIAL,
    Fit,
    States,
    linear_step,
    network_step,
    polynomial_step,
    refined,
    stabilised,
)
from opnet.fit.stepper.windows import later_limit, until
from opnet.model.frames import FrameOperator
from opnet.planning import recipes
from opnet.planning.facts import Facts
from opnet.planning.model import Candidate, Contest
from opnet.report.metrics import worst_error
from opnet.report.wording import percent

#: The frames that a state may join. A window's forcing is one polynomial, so a forced state spans few steps.
DELAYS, MOST_FORCED_DELAYS = (1, 2, 4, 8, 16, 32), 4
#: More delays are tried while they leave this share of the error. A nonlinear step takes two for half of it.
GAIN, CLEAR_GAIN = 0.9, 0.5
#: A state of so few numbers costs little, and may need many delays before any of them helps.
SMALL_STATE = 32
#: One run's step may leave out these shares of its first times, if that leaves this share of the error.
FORGOTTEN, FORGETTING_GAIN = (0.5, 0.75), 0.8
#: So many validation cases choose the size of a state.
CHECKED = 32
#: No more work goes into a closed-form step that is this many times worse than an earlier model.
HOPELESS = 3
#: Gradient steps seldom beat a fit this good, or one within this factor of the noise.
GOOD_ENOUGH, NEAR_NOISE = 2e-3, 2
#: The recorded steps that a network needs, and a Fourier network, which learns from every node of each.
FEWEST_FOR_NETWORK, FEWEST_FOR_FOURIER = 200, 32
#: The rest of its schedule divides a trial's error by about this at most.
TRAINING_GAIN = 25
#: Noise above this share is averaged over a stretch of so many steps.
NOISY, STRETCH = 2e-3, 4
#: A Fourier step's batch has about so many nodes. Fewer batches are taken once all hold the second number.
BATCH_NODES, TRAINED_NODES = 4096, 3e7
#: This share of the record's times is held back, to measure the error beyond a record.
HELD_BACK = 1 / 3
#: A step that is trained without them gets this share of its schedule.
HELD_BACK_SHARE = 0.15

Fitting = Callable[[States], Fit]


@dataclass(frozen=True)
class Tried:
    error: float
    fit: Fit
    fitting: Fitting


def _best(tried: list[Tried]) -> Tried:
    return min(tried, key=lambda own: own.error)


class Steps:
    """`checks` are the validation cases. Those of one long run are its last times, which `train` has too."""

    def __init__(self, choices: Choices, facts: Facts, frames: Frames, checks: Observations | None) -> None:
        train = frames.cases
        self.choices, self.facts, self.train, self.whole = choices, facts, train, train
        self.checks = (checks or train).take(slice(CHECKED))
        self.modes = Modes(frames, facts.signature)
        checked = read_frames(self.checks, frames.time, frames.width)
        self.inputs = {name: own.double() for name, own in self.checks.inputs.items()}
        self.wanted: Tensor = self.modes.of(checked.like(frames.start))
        self.one_run = bool(facts.stored and facts.stored.one_run)
        if self.one_run:
            self.train = split.until(train, frames.time, checked.start - frames.width / 2)
        self.count = len(frames) - (len(checked) if self.one_run else 0)
        #: Validation errors within this factor count as equal. One run's last times say the least.
        self.by_chance = 1 + max(0.01, len(self.checks) ** -2)
        self._states = cache(partial(States, self.modes, count=self.count))
        self.plan = Plan(facts.record_end)

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        choices, noise = self.choices, self.modes.noise
        asked = choices.given("model.branch")
        insisted = asked or choices.changed(["steps", "optimizer.name", "optimizer.lr"])
        tried = self._linear(contest.best, DELAYS if asked in (None, "linear") else DELAYS[:2])
        if asked in (None, "linear"):
            yield self._finished("linear", self._without_transient(_best(tried), contest.best), contest.best)
        if asked == "linear" or (not insisted and contest.best <= max(10 * EXACT, NEAR_NOISE * noise)):
            return
        polynomials = [] if asked == "fourier" else self._polynomial()
        tried = polynomials or tried
        if asked in (None, "polynomial") and polynomials:
            yield self._finished("polynomial", _best(tried), contest.best)
        elif asked == "polynomial":
            raise UserError(f"model.branch=polynomial takes {MOST_FOR_POLYNOMIAL} components at most.")
        floor = 0.0 if insisted else max(choices.peek("tolerance") or GOOD_ENOUGH, NEAR_NOISE * noise)
        if contest.best <= floor:
            return
        gain, single = math.inf if insisted else TRAINING_GAIN, self.states(1)
        if asked == "network" or (not asked and len(single.before) >= FEWEST_FOR_NETWORK):
            two = len(tried) > 1 and tried[1].error < CLEAR_GAIN * tried[0].error
            yield replace(self._network(self.states(2) if two else single), floor=floor, gain=gain)
        if asked in (None, "fourier") and fourier.on_a_grid(self.modes):
            if asked or len(single.before) >= FEWEST_FOR_FOURIER:
                yield replace(self._fourier(single), floor=floor, gain=gain)
        elif asked == "fourier":
            raise UserError(
                "model.branch=fourier needs values without gaps on a grid of one to three axes in space, "
                f"each {fourier.SHORTEST_AXIS} or more long."
            )

    def states(self, delays: int, since: int = 0) -> States:
        return self._states(delays, since=since)

    def _try(self, fitting: Fitting, delays: int, since: int = 0) -> Tried:
        fit = fitting(self.states(delays, since))
        return Tried(fit.error(self.inputs, self.wanted), fit, fitting)

    def _usable(self, delays: int, count: int | None = None, since: int = 0) -> bool:
        """Whether enough steps of so many frames were recorded, among the first `count`."""
        if self.modes.forced and delays > MOST_FORCED_DELAYS:
            return False
        recorded = self.modes.coefficients[:, since : count or self.count].isfinite().all(2)
        return 2 * delays <= recorded.shape[1] and int(recorded.unfold(1, delays + 1, 1).all(2).sum()) > 2

    def _linear(self, to_beat: float, delays: tuple[int, ...], since: int = 0) -> list[Tried]:
        """The best size of state for each number of delays."""
        tried: list[Tried] = []
        for count in filter(partial(self._usable, since=since), delays):
            ranks = self.states(count, since).ranks()
            own = [self._try(partial(linear_step, rank=rank), count, since) for rank in ranks]
            # A larger state must be better by more than chance, since its weak modes are the least stable.
            least = min(each.error for each in own)
            tried.append(next(each for each in own if each.error <= self.by_chance * least))
            stalled = len(tried) > 1 and least > min(GAIN * tried[-2].error, HOPELESS * to_beat)
            if least <= EXACT or (stalled and count * self.modes.coefficients.shape[2] > SMALL_STATE):
                break
        if not tried:
            raise UserError("model=stepper cannot learn from this record: it has too few consecutive times.")
        place = tried.index(best := _best(tried))
        if not since and EXACT < best.error < min(30 * self.modes.noise, HOPELESS * to_beat):
            best = self._altered(best, refined, 1.0)
        # Growth that the record does not demand would only spoil later times.
        tried[place] = self._altered(best, stabilised, self.by_chance)
        return tried

    def _without_transient(self, best: Tried, to_beat: float) -> Tried:
        """One run may have left its start behind, as when it settles on a cycle. No linear step fits both."""
        if not (self.modes.continued and self.modes.coefficients.isfinite().all()):
            return best
        for since in (int(share * self.count) for share in FORGOTTEN):
            if best.error > EXACT and self._usable(1, since=since):
                later = _best(self._linear(to_beat, DELAYS, since))
                best = later if later.error < FORGETTING_GAIN * best.error else best
        return best

    def _altered(self, tried: Tried, change: Callable[[Fit], Fit], slack: float) -> Tried:
        """With the change, unless that multiplies the error by more than `slack`."""
        error = (fit := change(tried.fit)).error(self.inputs, self.wanted)
        altered = Tried(error, fit, lambda states: change(tried.fitting(states)))
        return altered if error <= slack * tried.error else tried

    def _polynomial(self) -> list[Tried]:
        tried: list[Tried] = []
        for states in map(self.states, filter(self._usable, DELAYS[:2])):
            if states.strong + states.features.shape[1] > MOST_FOR_POLYNOMIAL:
                break
            tried.append(self._try(partial(polynomial_step, rank=states.strong), states.delays))
            if tried[-1].error <= GOOD_ENOUGH:
                break
        return tried

    def _finished(self, name: str, tried: Tried, to_beat: float) -> Candidate:
        # Fitted again to the whole record, it leaves out the same share of that.
        delays, since = tried.fit.states.delays, tried.fit.states.since * len(self.modes.frames) // self.count
        dtype = self.choices.pick("dtype", "float64", "errors add up over the steps")
        self.choices.note("model.branch", name, "the best step on whole validation cases")
        self.choices.note("state", f"{tried.fit.rank} components of {delays} frame(s)", "the same")

        def finished(fit: Fit, horizon: float) -> FrameOperator:
            return deepcopy(until(fit.operator(), horizon)).to(getattr(torch, dtype))

        def refit(_: Observations) -> FrameOperator:
            return finished(tried.fitting(States(self.modes, delays, since=since)), horizon)

        def learned_from(count: int) -> FrameOperator:
            if not self._usable(delays, count):
                raise RunFailed("Too few steps were recorded.")
            return tried.fitting(States(self.modes, delays, count)).operator()

        hopeful = tried.error < min(to_beat, later_limit(1.0, self.choices.peek("tolerance")))
        horizon, notes = self._horizon(learned_from if hopeful else None)
        if since:
            start = self.modes.frames.start + since * self.modes.frames.width
            notes = [f"The step is learned from t = {start:g} on. Earlier times spoil its forecasts."]
        plan, operator = replace(self.plan, notes=notes), finished(tried.fit, horizon)
        return Candidate(f"stepper/{name}", operator, plan, self.whole, refit=refit if self.one_run else None)

    def _tested_horizon(self) -> float:
        """The last time of the domain or of the test cases, as far as every forcing is given."""
        signature, stored = self.facts.signature, self.facts.stored
        end = signature.domain["t"][1]
        if stored and stored.test:
            forced = [signature.sensors[name]["t"][-1] for name in self.modes.forced]
            last = float(split.recorded_times(stored.test, self.modes.frames.time).max())
            # Where the test cases stop early, nothing measures the rest of the domain.
            end = max(min(end, self.facts.record_end or end), min([last, *forced]))
        return end

    def _horizon(self, learned_from: Callable[[int], FrameOperator] | None) -> tuple[float, list[str]]:
        """The last time to answer, and a note if that is past the domain and the test cases.

        It is later by some times if a step `learned_from` so many first frames answers the remaining ones.
        """
        frames, tested, held = self.modes.frames, self._tested_horizon(), int(HELD_BACK * self.count)
        kept, later = self.count - held, frames.end + held * frames.width
        if not learned_from or self.modes.forced or self.one_run or later <= tested:
            return tested, []
        try:
            early, end = until(learned_from(kept), frames.end), frames.start + (kept - 0.5) * frames.width
        except RunFailed:
            return tested, []
        error = worst_error(early, self.facts.signature, split.until(self.checks, frames.time, end))
        missed = worst_error(early, self.facts.signature, split.after(self.checks, frames.time, end))
        if not 0 < missed <= later_limit(error, self.choices.peek("tolerance")):
            return tested, []
        return later, [
            f"It also answers past the record, up to t = {later:g}. Learned without the record's last {held} "
            f"time(s), such a step had an error of {percent(missed)} there."
        ]

    def _network(self, states: States) -> Candidate:
        width = self.choices.pick("model.branch_width", 64, "the default for a step")
        depth = self.choices.pick("model.branch_depth", 3, "the default for a step")
        return self._untrained("network", network_step(states, width, depth).operator(), 3000, 128, False)

    def _fourier(self, states: States) -> Candidate:
        width = self.choices.pick("model.branch_width", 16, "the channels of a Fourier step")
        depth = self.choices.pick("model.branch_depth", 2, "the layers of a Fourier step")
        nodes = self.modes.frames.space.count
        batch = min(16, max(1, BATCH_NODES // nodes))
        steps = min(2500, max(1500, int(TRAINED_NODES / (batch * nodes))))
        operator = fourier.fourier_step(states, width, depth)
        return self._untrained("fourier", operator, steps, batch, batch * nodes >= BATCH_NODES)

    def _untrained(
        self, name: str, operator: FrameOperator, steps: int, batch: int, heavy: bool
    ) -> Candidate:
        choices, frames = self.choices, self.modes.frames
        choices.note("model.branch", name, "the best step on whole validation cases")
        choices.decisions.pop("state", None)
        sizes = recipes.magnitudes(self.facts.signature, self.train.inputs, operator.offsets, operator.scales)
        dtype = choices.pick("dtype", recipes.least_dtype(sizes), "what this step needs")
        operator = deepcopy(operator).to(getattr(torch, dtype))  # its parts are other candidates' too
        stretch = min(STRETCH, len(frames) // 3) if self.modes.noise > NOISY else 1
        data = DataFit(1.0, dict(operator.scales), max(1, batch // stretch), None, True, stretch=stretch)
        schedule = recipes.Schedule(steps, 1e-2, 6, heavy, {"refresh": 20}, linear=True)
        recipe = recipes.recipe(choices, operator, schedule, "the default for this step")
        plan = replace(self.plan, data=data, recipe=recipe)

        def learned_from(count: int) -> FrameOperator:
            early = split.until(self.train, frames.time, frames.start + (count - 0.5) * frames.width)
            short, copy = recipe.shortened(HELD_BACK_SHARE), deepcopy(operator)
            fitter = GradientDescent(replace(plan, recipe=short), None, early, choices.config["seed"], True)
            list(fitter.fit(copy, {"steps": short.steps}))
            return copy

        # That costs a second training, which `auto` does not spend on a step that may yet lose.
        horizon, notes = self._horizon(learned_from if choices.peek("model.name") else None)
        operator = until(operator, horizon).to(getattr(torch, dtype))
        return Candidate(f"stepper/{name}", operator, replace(plan, notes=notes), self.train)
