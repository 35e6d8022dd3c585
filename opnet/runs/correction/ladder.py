"""Solvers for one problem at falling tolerances, each set up when it is first needed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from opnet.config.choices import Choices
from opnet.errors import UserError
from opnet.planning.facts import find_solver
from opnet.problem.source import Source
from opnet.solvers.solver import FIRST_LOOK, Solver, Unsolved
from opnet.trust import require_settings

#: No solver aims below rounding.
TIGHTEST = 1e-13
#: From one solver to the next, the aim falls by a factor in this range. So many are set up to find one.
LEAST_STEP, MOST_STEP, SEARCHES = 3.0, 100.0, 3
#: A solver that is this far from its aim has taken all of its budget, and a finer aim would not help.
STALLED = 30
#: Within this factor of the usual aim, a looser solver of high order saves less than it costs to set up.
NEAR_USUAL = 30.0


class Ladder:
    """`usual` is the aim with which the run's own cases were solved."""

    def __init__(self, config: Mapping, source: Source, usual: float, trust: bool) -> None:
        self.config, self.source, self.usual, self.trust = config, source, usual, trust
        self._rungs: dict[float, tuple[Solver | None, str]] = {}

    def finer(self, need: float, last: Solver | None, finest: float, unchecked: bool) -> Solver | None:
        """A solver whose error is near `need`, or as near as may be. None if it is no better than `last`.

        If its cases will go `unchecked`, the worst that they could be is to be near `need`.
        """
        if last and last.tolerance <= finest:
            return None
        aim, best, cause = min(need, last.tolerance / LEAST_STEP if last else FIRST_LOOK), None, ""
        for search in range(SEARCHES):
            aim = max(finest, self._rounded(aim))
            solver, cause = self._rung(aim)
            if solver is None:
                aim = aim / MOST_STEP if search < SEARCHES - 2 else min(aim / MOST_STEP, self.usual)
                continue
            best, aim = solver, min(aim, solver.tolerance)
            excess = solver.error / need * (solver.beyond_draws if unchecked else 1)
            if aim <= finest or excess <= 1 or solver.error > STALLED * aim:
                break
            aim /= min(max(excess, LEAST_STEP), MOST_STEP)
        if not (best or last):
            raise Unsolved(cause)
        return None if best and last and best.error >= last.error else best

    def _rounded(self, aim: float) -> float:
        """So that other questions find the same solvers."""
        if self.usual <= aim <= NEAR_USUAL * self.usual and aim < FIRST_LOOK:
            return self.usual
        return 10 ** (math.floor(2 * math.log10(aim + TIGHTEST)) / 2)

    def _rung(self, aim: float) -> tuple[Solver | None, str]:
        usual, _ = self._rungs.get(self.usual, (None, ""))
        if usual and usual.takes_shapes and aim >= self.usual:
            return usual, ""
        if aim not in self._rungs:
            try:
                solver, cause = own_solver(self.config, self.source, aim, self.trust)
            except UserError as error:
                solver, cause = None, str(error)
            self._rungs[aim] = solver, cause
            if solver:
                self._rungs[solver.tolerance] = solver, cause
        return self._rungs[aim]


def own_solver(config: Mapping, source: Source, aim: float | None, trust: bool) -> tuple[Solver | None, str]:
    """One of opnet's solvers, which measure their own error, or failing that the one that `config` names."""
    name, target = config["solver"]["name"], config["solver"]["_target_"]
    own = {"name": "auto" if target or name == "reference" else name, "_target_": None}
    # Collocation remembers its survey of a source, so that is not copied without need.
    plain = source
    if source.problem.reference:
        plain = replace(source, problem=replace(source.problem, reference=None))
    solver, cause = find_solver(Choices({**config, "solver": own}), plain, aim)
    if solver or not (target or source.problem.reference):
        return solver, cause
    require_settings(config, trust)
    return find_solver(Choices(config), source)
