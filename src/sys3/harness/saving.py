"""Saves the routers and stop rules that a report scored, and tells the reader how to serve them."""

import math
import shlex
from pathlib import Path

import numpy as np

from sys3.core.manifest import trained_folder
from sys3.harness.report import OperatingPoint, Report, advises_untrained_option
from sys3.harness.results import Setup
from sys3.outcomes.journal import probe_room
from sys3.policies.features import HiddenStates, Solver
from sys3.policies.router import Router, RouterFit
from sys3.policies.saved import ROUTER_FOLDER, SavedRouter
from sys3.policies.stopping import Stop
from sys3.policies.table import PerWorkload, Table
from sys3.rollout.stopping import StopRule
from sys3.types import Ending


def _fit(router: Router, setup: Setup) -> RouterFit:
    splits = setup.splits.with_budgets()
    router.fit(splits.train or splits.test, splits.validation, setup.prices)
    return router.fitted


def _probe_room(mode: str, test: Table, solver: Solver) -> int:
    """What collection allowed a probe, or what one cost in another tool's table if that is more."""
    allowed = [probe_room(each, solver.probe_tokens) for each in solver.modes if each.name == mode]
    spent = [probe.tokens for outcome in test.samples_of(mode)["outcome"] for probe in outcome.probes or ()]
    return math.ceil(max([*allowed, *spent], default=0))


def _longest_reply(mode: str, test: Table) -> int:
    outcomes = test.samples_of(mode)["outcome"]
    return math.ceil(max((outcome.tokens for outcome in outcomes if outcome.ending != Ending.CAP), default=1))


class Saver:
    """Fits the routers and the stop rule again, and saves them.

    Fits are seeded, so what is saved is what was scored. After cross-validation, the saved fit uses all folds.
    """

    def __init__(self, solver: Solver, output_dir: Path) -> None:
        self.solver, self._folder = solver, output_dir / ROUTER_FOLDER
        self.states = HiddenStates(solver, output_dir / "replies") if solver.model_name_or_path else None

    def _saved(self, point: OperatingPoint, setup: Setup) -> SavedRouter:
        solver, splits, test = self.solver, setup.splits, setup.splits.test
        rooms = {mode: _probe_room(mode, test, solver) for mode in test.modes}
        fixed = {f"fixed:{mode}": StopRule(mode=mode) for mode in test.modes}
        for name, (mode, at) in splits.scored.budgets.items():
            fixed[f"fixed:{name}"] = StopRule(mode=mode, points=(at,), probe_tokens=rooms[mode])

        routers = {each.name: _fit(each, setup) for each in setup.policies if isinstance(each, Router)}
        stop = next((each for each in setup.policies if isinstance(each, Stop)), None)
        fitted = [*routers, *(["stop"] if stop else [])]
        is_saved, price = point["policy"] in (*fitted, *fixed), point["price"]
        if price is None or not (is_saved or price in setup.prices):
            price = setup.headline
        prices = sorted({*setup.prices, price})
        return SavedRouter(
            policy=point["policy"] if is_saved else [*fitted, f"fixed:{point['baseline']}"][0],
            price=price,
            is_recommended=is_saved and point["holds"],
            prices=tuple(prices),
            headline_price=setup.headline,
            solver=solver.with_columns_of(test.tasks),
            is_trained=bool(trained_folder(solver.model_name_or_path)),
            longest_replies={mode: _longest_reply(mode, test) for mode in test.modes},
            fixed=fixed,
            routers=routers,
            stop=tuple(stop.servable(splits.train or test, test, np.array(prices), rooms)) if stop else (),
        )

    def save(self, report: Report, setup: Setup) -> None:
        """Writes the router's folder, and ends the report's advice with how to serve it."""
        saved, advice = self._saved(report["operating_point"], setup), report["recommendation"]
        saved.save(self._folder)
        if not advises_untrained_option(report) or report["operating_point"]["policy"] == PerWorkload.name:
            return
        if not saved.is_recommended:
            advice["text"] += " sys3 scores it, but does not serve it."
        elif saved.obstacle:
            advice["text"] += f" sys3 cannot serve it as it is: {saved.obstacle}"
        else:
            advice["command"] = f"sys3 serve --router {shlex.quote(str(self._folder))} --upstream URL"
            advice["text"] += f" With the untrained model's server at URL, run: {advice['command']}"
