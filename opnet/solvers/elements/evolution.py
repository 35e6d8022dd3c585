"""Problems in time: a mesh and a tolerance for the steps that suit all cases, and those cases on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from threading import Event
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from opnet.fields import midpoints
from opnet.numerics.simplices import ElementValues
from opnet.problem.inputs import Sample
from opnet.solvers.elements.answers import Nodal
from opnet.solvers.elements.discretisation import Discretisation
from opnet.solvers.elements.family import LANES, Effort, Family, likely_cases
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.elements.radau import History, Radau
from opnet.solvers.elements.recording import Recorder
from opnet.solvers.elements.refinement import Trial
from opnet.solvers.elements.starts import Starts
from opnet.solvers.solver import Solution, Unsolved

#: In two dimensions, in three, and for a flow, whose pressure needs the degree. A mesh with a large error is
#: still used, since a wake's phase may drift while its forces are right; the run's verdict has that error.
PLANE, SOLID, FLOW = (
    Effort(degree, 1000, enough, largest=1e5, accepted=0.5)
    for degree, enough in ((4, 1e-3), (3, 5e-3), (5, 1e-3))
)
#: The operations that all cases may take at the check's degree: once the error is low enough, until then, and
#: while it is over the next number. One case is allowed no more than if there were so many.
BUDGETS, USELESS, FEWEST_CASES = (8e10, 1.4e12, 6e12), 5e-2, 4
#: A flow is first marched at this degree, to see where it needs elements. The mesh may then grow this much.
SCOUT_DEGREE, SCOUT_GROWTH = 3, 1.8
#: A march's work grows as this power of the degree.
DEGREE_COST = 2.4
#: The cases that validate and test a surrogate.
OTHER_CASES = 40
#: The steps' tolerance is at first this, and then this share of the last mesh's error, down to the goal.
FIRST_TOLERANCE, STEP_SHARE = 1e-2, 0.5
#: All steps together may drift by this share of that error.
DRIFT_SHARE = 0.025
#: The check marches with a tolerance that is this much tighter, and so with other steps.
TIGHTER = 3.0
#: The two are compared at so many times. Quantities are, at the second number.
COMPARED, QUANTITY_TIMES = 24, 5
#: A sudden start makes a layer that no mesh resolves at first. This share of the time is left out of the
#: error, as long as that changes it by less than the factor.
EARLY, EARLY_FACTOR = 0.01, 10
#: A case is kept to this share of the mesh's error.
KEPT_SHARE = 0.1
#: Where kinks differ from case to case, the cases share so many even pieces of time.
EVEN_PIECES = 64
#: So many cases are marched before they are compressed.
BATCH = 8
#: A march's many small operations take as long as so many times their number would in one factorisation.
OVERHEAD = 2

Result = TypeVar("Result")


class MarchedTrial(Trial):
    """Errors are taken over space and time. They include the steps', since the check takes shorter ones."""

    tolerance: float

    def run(self, sample: Sample, starts: Starts) -> None:
        self._begin(sample)
        self.histories: dict[int, list[History]] = {}
        self.radau = Radau(self.equations, self.scales.of_unknowns, self.tolerance)
        check = Radau(self.finer, self.scales.of_unknowns, self.tolerance / TIGHTER, staggered=True)
        for i in range(len(sample)):
            inputs = sample.take(torch.tensor([i]))
            try:
                own, better = _together([partial(radau.march, inputs) for radau in (self.radau, check)])
            except Unsolved as cause:
                self.cause = f": {cause}"
                continue
            times, shares = _looks(better.track.times)
            rough = self.equations.along(*own.moments(self.equations, times), self.points)
            values = self.finer.along(*better.moments(self.finer, times), self.finer_points)
            if not self.sound:
                state = better.states(times[-1:], len(self.finer.initial))[0]
                self._check_conditions(state, check.pencil.undetermined())
            whole = self._compare(rough, values, shares)
            late = self._compare(rough, values, shares * (shares.cumsum() > EARLY), steers=False)
            if whole and late:
                self._note(
                    i, whole._replace(misses=late.misses.clip(whole.misses / EARLY_FACTOR, whole.misses))
                )
                self.histories[i] = [own, better]

    def meshes(self) -> tuple[Sample, list[ElementValues], list[float] | None]:
        start, end = self.equations.system.problem.domain["t"]
        times = np.linspace(start, end, QUANTITY_TIMES + 1)[1:]
        # Only the short piece before each of these times is read.
        breaks = np.sort(np.append(times, times - 1e-4 * (end - start)))
        meshes = []
        pairs = zip(*self.histories.values(), strict=True)
        for equations, histories in zip((self.equations, self.finer), pairs, strict=True):
            recorder = Recorder(equations, breaks, 1e-9)
            meshes.append(
                recorder.joined([recorder.kept(recorder.read(equations, own)) for own in histories])
            )
        return self.sample.take(torch.tensor(list(self.histories))), meshes, times.tolist()

    def states(self) -> dict[int, np.ndarray]:
        return {i: _snapshots(own) for i, (own, _) in self.histories.items()}


def _together(jobs: Sequence[Callable[[Event], Result]]) -> list[Result]:
    """Each on a core of its own, if there are enough. When one fails or is interrupted, all give up."""
    abandoned = Event()
    with ThreadPoolExecutor(min(len(jobs), torch.get_num_threads())) as pool:
        futures = [pool.submit(job, abandoned) for job in jobs]
        try:
            for future in as_completed(futures):
                future.result()
        finally:
            abandoned.set()
    return [future.result() for future in futures]


def _looks(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Times that are half even and half where the steps crowd, and the share of all time that each has."""
    progress = ((ends - ends[0]) / np.ptp(ends) + np.linspace(0, 1, len(ends))) / 2
    marks = np.interp(np.linspace(0, 1, 2 * COMPARED + 1), progress, ends)
    return marks[1::2], np.diff(marks[::2]) / np.ptp(ends)


def _snapshots(history: History) -> np.ndarray:
    """The states at even times."""
    return history.states(midpoints(history.stops[[0, -1]].tolist(), COMPARED).numpy(), 0)[:, 0]


class Evolution(Family):
    def _effort(self) -> Effort:
        system = self.conditions.system
        if len(system.axes) == 3:
            return SOLID
        return FLOW if any(not system.time_orders[name] for name in system.multipliers) else PLANE

    def _most_unknowns(self, trial: Trial, error: float) -> float:
        dearer = ((self.effort.degree + 1) / trial.finer.degree) ** DEGREE_COST
        budget = BUDGETS[2 if error > USELESS and dearer == 1 else int(error > self.effort.enough)]
        cases = likely_cases(self.problem) + OTHER_CASES if self.problem.inputs else FEWEST_CASES
        growth = budget / (cases * dearer * max(trial.finer.work, 1.0) / len(trial.errors))
        if dearer > 1 and error > self.effort.enough:
            growth = max(growth, SCOUT_GROWTH)
        return min(trial.equations.size * growth, self.effort.largest)

    def _trial(self, mesh: Mesh, last: Trial | None) -> Trial:
        degree = SCOUT_DEGREE if self.effort == FLOW and not last else self.effort.degree
        if last and last.equations.degree < degree and max(last.strict) < USELESS:
            mesh = last.mesh
        trial = MarchedTrial(self.conditions, mesh, degree, self.scales, self.stages)
        trial.tolerance = FIRST_TOLERANCE
        if isinstance(last, MarchedTrial):
            steps, error = (
                max((len(own.track.times) for own, _ in last.histories.values()), default=1),
                min(last.strict),
            )
            # A step's end is wrong by about the square of its last term, and in a wave those errors add up.
            wanted = min(STEP_SHARE * error, np.sqrt(DRIFT_SHARE * error / steps))
            trial.tolerance = min(last.tolerance, max(wanted, self.effort.slack * self.tolerance))
            last.histories.clear()
        return trial

    def _adopt(self, trial: Trial) -> None:
        assert isinstance(trial, MarchedTrial)
        # A single case that could not be refined enough is answered by its check, which is the better.
        better = not self.problem.inputs and self.error > self.effort.enough
        histories = [pair[better] for pair in trial.histories.values()]
        self.equations = trial.finer if better else trial.equations
        self.marchers = [trial.radau]
        tolerance = KEPT_SHARE * min(self.error, self.effort.enough)
        self.recorder = Recorder(self.equations, _shared_breaks(histories), tolerance)
        self.answers, self.cost = self.recorder.answers, OVERHEAD * self.cost
        #: The one case of a problem without inputs, which the trial has already marched.
        self.only = None if self.problem.inputs else (histories[0], self.error_of(*trial.states().values()))

    def _marched(self, sample: Sample) -> Iterator[Nodal | None]:
        first = self.marchers[0]
        while len(self.marchers) < min(LANES, len(sample)):
            self.marchers.append(Radau(self.twin(), first.scales, first.tolerance))

        def run(radau: Radau, cases: Tensor, abandoned: Event) -> list[Nodal | None]:
            found: list[Nodal | None] = [None] * len(cases)
            for i, case in enumerate(cases):
                with suppress(Unsolved):
                    history = radau.march(sample.take(case[None]), abandoned)
                    found[i] = self._recorded(radau.equations, history, self.error_of(_snapshots(history)))
            return found

        for batch in torch.arange(len(sample)).split(BATCH):
            lanes = zip(self.marchers, batch.tensor_split(len(self.marchers)), strict=True)
            for found in _together([partial(run, *lane) for lane in lanes]):
                yield from found

    def _recorded(self, equations: Discretisation, history: History, error: float) -> Nodal:
        case = self.recorder.read(equations, history)
        return case._replace(error=max(error, case.error))

    def solve(self, sample: Sample) -> Solution:
        cases = [self._recorded(self.equations, *self.only)] if self.only else self._marched(sample)
        return self.solution([self.recorder.kept(own) for own in cases])

    def _joined(self, cases: Sequence[Nodal | None]) -> tuple[ElementValues, list[Tensor]]:
        axes = list(self.answers.axes)
        axes.insert(list(self.problem.domain).index("t"), torch.from_numpy(self.recorder.breaks))
        return self.recorder.joined(cases), axes


def _shared_breaks(histories: Sequence[History]) -> np.ndarray:
    """The ends of all their steps. Where their stops differ, those steps say little of any other case's."""
    first = histories[0].stops
    if all(np.array_equal(own.stops, first) for own in histories):
        return np.unique(np.concatenate([own.track.times for own in histories]))
    common = [stop for stop in first if all(stop in own.stops for own in histories)]
    even = np.linspace(first[0], first[-1], EVEN_PIECES + 1)
    after = np.add.outer(common[:-1], (even[1] - even[0]) * 2.0 ** -np.arange(1, 7)).ravel()
    breaks = np.unique(np.concatenate([common, even, after]).clip(max=first[-1]))
    return breaks[np.diff(breaks, prepend=-np.inf) > 1e-9 * np.ptp(even)]
