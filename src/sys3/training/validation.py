"""Scores the model being trained on validation problems, sampling as the export will."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from accelerate.utils import gather_object

from sys3.core.regulator import Regulator
from sys3.core.run_folder import RunFolder
from sys3.core.types import Problem, Trajectory
from sys3.core.utility import utility
from sys3.rollout.batch import Order
from sys3.rollout.machine import Rollout
from sys3.rollout.scoring import mostly_unscored, scored_outcomes
from sys3.training.accuracy_guard import AccuracyGuard
from sys3.training.settings import TrainingSettings
from sys3.training.summary import rollout_metrics
from sys3.training.trainer_engine import trajectories


class Validation:
    def __init__(self, settings: TrainingSettings, regulator: Regulator, problems: Sequence[Problem]) -> None:
        self.settings, self.regulator = settings, regulator
        self.cases = [(problem, price) for price in regulator.prices for problem in problems]
        self.guard = AccuracyGuard(
            RunFolder.of(settings), {p.id for p in problems}, settings.max_accuracy_loss
        )
        self.replies: list[Trajectory] = []
        self.seconds = 0.0
        """How long the last scoring took."""

    def score(self, trainer: Any) -> float | None:
        """Logs the figures at each price, and returns the mean utility over the grid. Every process calls it.

        None, and nothing logged, if most replies at some price could not be scored.
        """
        started, accelerator = time.monotonic(), trainer.accelerator
        own, modes = self.cases[accelerator.process_index :: accelerator.num_processes], self.regulator.modes
        # One seed for every checkpoint takes some sampling noise out of their comparison.
        orders = [
            Order(
                [Rollout.priced(p.messages, price, modes, lang=p.lang, task=p.task)],
                seed=self.settings.seed + number,
            )
            for number, (p, price) in enumerate(own)
        ]
        self.replies = trajectories(trainer, orders, self.settings.generate_batch_size)
        outcomes = scored_outcomes(
            trainer.scorer, [(p, t) for (p, _), t in zip(own, self.replies, strict=True)]
        )
        graded = gather_object([(price, o) for (_, price), o in zip(own, outcomes, strict=True)])
        by_price = {price: [o for at, o in graded if at == price] for price in self.regulator.prices}
        self.seconds = time.monotonic() - started
        if any(map(mostly_unscored, by_price.values())):
            return None
        rows: list[dict[str, Any]] = []
        for price, at_price in by_price.items():
            metrics = rollout_metrics([outcome for outcome in at_price if outcome], self.regulator)
            rows.append(
                {"stage": "grpo", "split": "validation", "step": trainer.state.global_step, "price": price}
                | {key: metrics[key] for key in ("accuracy", "tokens", "cut_off", "forced", "no_mode")}
                | {"utility": utility(metrics["accuracy"], metrics["tokens"], price)}
                | {"mode_share": {m.name: metrics[f"modes/{m.name}/share"] for m in modes}}
                | {"mode_tokens": {m.name: metrics.get(f"modes/{m.name}/tokens") for m in modes}}
            )
        lowest = min(rows, key=lambda row: row["price"])
        if accelerator.is_main_process:
            RunFolder.of(self.settings).log(rows)
            trainer.lost_accuracy = self.guard.refuses(lowest)
        means = {f"eval_{key}": fmean(row[key] for row in rows) for key in ("utility", "accuracy", "tokens")}
        means["eval_lowest_price_accuracy"] = lowest["accuracy"]
        # Not `trainer.log`, which would also flush the training metrics.
        trainer.callback_handler.on_log(trainer.args, trainer.state, trainer.control, means)
        return means["eval_utility"]
