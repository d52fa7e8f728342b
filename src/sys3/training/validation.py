"""Watches GRPO and distillation: validation at each checkpoint, and warnings of the usual ways that they go wrong.

Guessing can raise utility at high prices, so accuracy is watched at the lowest price, where
users expect the model's best.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from peft import LoraConfig
from safetensors import safe_open
from transformers import TrainerCallback

from sys3.config.training import TrainingSettings
from sys3.core.manifest import Manifest
from sys3.core.progress import warn
from sys3.core.run_folder import RunFolder, upstream_of
from sys3.labels.rules import MeanOutcome, best_utility
from sys3.outcomes.table import without_completions
from sys3.rollout.drivers import Order
from sys3.rollout.machine import Rollout
from sys3.rollout.scoring import mostly_unscored, scored_outcomes
from sys3.training.checkpoints import Scores
from sys3.training.trainer_engine import trajectories
from sys3.types import NO_MODE, Ending, Outcome, Problem, Trajectory
from sys3.utility import utility


def _means(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {
        "accuracy": fmean(outcome.correct for outcome in outcomes),
        "tokens": fmean(outcome.tokens for outcome in outcomes),
        "cut_off": fmean(outcome.finish_reason == "length" for outcome in outcomes),
        "forced": fmean(outcome.ending == Ending.FORCED for outcome in outcomes),
    }


def rollout_metrics(outcomes: Sequence[Outcome], manifest: Manifest) -> dict[str, float]:
    metrics = _means(outcomes) | {"no_mode": fmean(outcome.mode == NO_MODE for outcome in outcomes)}
    for mode in manifest.modes:
        own = [outcome for outcome in outcomes if outcome.mode == mode.name]
        figures = {"share": len(own) / len(outcomes)} | (_means(own) if own else {})
        metrics |= {f"modes/{mode.name}/{name}": value for name, value in figures.items()}
    return metrics


def price_metrics(outcomes: Sequence[Outcome], prices: Sequence[float]) -> dict[str, float]:
    """Accuracy and length at each price, and within each mode there. `prices` has one entry an outcome."""
    groups = defaultdict(list)
    for outcome, price in zip(outcomes, prices, strict=True):
        groups[f"prices/{price:g}"].append(outcome)
        if outcome.mode != NO_MODE:
            groups[f"prices/{price:g}/{outcome.mode}"].append(outcome)
    means = {group: _means(own) for group, own in groups.items()}
    return {
        f"{group}/{name}": means[group][name] for group in sorted(means) for name in ("accuracy", "tokens")
    }


class Validation:
    def __init__(self, settings: TrainingSettings, manifest: Manifest, problems: Sequence[Problem]) -> None:
        self.settings, self.manifest = settings, manifest
        self.cases = [(problem, price) for price in manifest.prices for problem in problems]
        self.guard = AccuracyGuard(
            RunFolder.of(settings), {p.id for p in problems}, settings.max_accuracy_loss
        )
        self.replies: list[Trajectory] = []

    def score(self, trainer: Any) -> Scores:
        """Logs the figures at each price, and returns their mean utility. Every process calls it.

        Nothing is logged or returned if most replies at some price could not be scored.
        """
        accelerator = trainer.accelerator
        own, modes = self.cases[accelerator.process_index :: accelerator.num_processes], self.manifest.modes
        # One seed for every checkpoint takes some sampling noise out of their comparison.
        orders = [
            Order(
                [Rollout.of_problem(p, self.manifest, price)],
                seed=self.settings.seed + number,
            )
            for number, (p, price) in enumerate(own)
        ]
        self.replies = trajectories(trainer, orders, self.settings.generate_batch_size)
        outcomes = scored_outcomes(
            trainer.scorer, [(p, t) for (p, _), t in zip(own, self.replies, strict=True)]
        )
        graded = gather_object([(price, o) for (_, price), o in zip(own, outcomes, strict=True)])
        by_price = {price: [o for at, o in graded if at == price] for price in self.manifest.prices}
        if any(map(mostly_unscored, by_price.values())):
            return Scores()
        rows: list[dict[str, Any]] = []
        for price, at_price in by_price.items():
            metrics = rollout_metrics([outcome for outcome in at_price if outcome], self.manifest)
            rows.append(
                {
                    "stage": trainer.stage,
                    "split": "validation",
                    "step": trainer.state.global_step,
                    "price": price,
                }
                | {key: metrics[key] for key in ("accuracy", "tokens", "cut_off", "forced", "no_mode")}
                | {"utility": utility(metrics["accuracy"], metrics["tokens"], price)}
                | {"mode_share": {m.name: metrics[f"modes/{m.name}/share"] for m in modes}}
                | {"mode_tokens": {m.name: metrics.get(f"modes/{m.name}/tokens") for m in modes}}
            )
        lowest = min(rows, key=lambda row: row["price"])
        if accelerator.is_main_process:
            RunFolder.of(self.settings).log(rows)
        lost_accuracy = accelerator.is_main_process and self.guard.refuses(lowest)
        means = {f"eval_{key}": fmean(row[key] for row in rows) for key in ("utility", "accuracy", "tokens")}
        means["eval_lowest_price_accuracy"] = lowest["accuracy"]
        # Not `trainer.log`, which would also flush the training metrics.
        trainer.callback_handler.on_log(trainer.args, trainer.state, trainer.control, means)
        return Scores(means["eval_utility"], lost_accuracy)


def has_fallen(before: float, after: float, allowed: float) -> bool:
    """No margin is added for sampling noise: on 80 problems, one standard error would let seven more points go."""
    return round(before - after, 9) > allowed


class AccuracyGuard:
    def __init__(self, folder: RunFolder, problem_ids: Collection[str], allowed: float) -> None:
        self._folder, self._ids, self._allowed = folder, problem_ids, allowed

    def refuses(self, row: Mapping[str, Any]) -> bool:
        """Whether a checkpoint is less accurate than SFT's model or distill's. `row` is its lowest price's."""
        if row["step"] == 0:
            self._compare_with_base(row)
            return False
        # From the log, since a resumed run does not score its start again.
        stages = {row["stage"], upstream_of(self._folder, row["stage"])}
        starts = [(stage, "validation", 0, row["price"]) for stage in stages]
        for old in self._folder.logged():
            if (old["stage"], old["split"], old["step"], old.get("price")) in starts and self._fell(
                old["accuracy"], row
            ):
                warn(
                    f"{row['stage']} step {row['step']}: {_drop(row, old['accuracy'])} before, so this "
                    f"checkpoint will not be exported. Lower {row['stage']}.learning_rate or "
                    "the dearest price, or raise max_accuracy_loss."
                )
                return True
        return False

    def _fell(self, before: float, row: Mapping[str, Any]) -> bool:
        return has_fallen(before, row["accuracy"], self._allowed)

    def _compare_with_base(self, row: Mapping[str, Any]) -> None:
        by_mode = defaultdict(list)
        for outcome in without_completions(self._folder.outcomes):
            if outcome.id in self._ids:
                by_mode[outcome.mode].append((outcome.correct, outcome.tokens))
        means = {mode: MeanOutcome(*map(fmean, zip(*rows, strict=True))) for mode, rows in by_mode.items()}
        if means and self._fell(means[mode := best_utility(means, row["price"])].accuracy, row):
            warn(
                f"after SFT, {_drop(row, means[mode].accuracy)} for the untrained model in '{mode}'. "
                "Train SFT longer, or set label_weighting: stake."
            )


def _drop(row: Mapping[str, Any], before: float) -> str:
    return f"accuracy at the lowest price, {row['price']:g}, is {row['accuracy']:.1%} against {before:.1%}"


MATRICES, ROWS = 8, 256
"""How many weight matrices are sampled from a model, and how many rows are read of each."""
LOW_SHARE = 0.5

Change = tuple[torch.Tensor, torch.Tensor]
"""Weights, and their update, in float32."""


def surviving_share(changes: list[Change], dtype: torch.dtype) -> float | None:
    """The rounded update's length along the true one, as a share of it. None if nothing has changed."""
    kept = sum((((start + update).to(dtype).float() - start) * update).sum() for start, update in changes)
    whole = sum(update.square().sum() for _, update in changes)
    return float(kept / whole) if whole else None


def _matrices(folder: Path, stack: ExitStack) -> dict[str, Any]:
    files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("*.safetensors"))]
    slices = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
    return {name: part for name, part in slices.items() if len(part.get_shape()) == 2}


def _changes(start: Path, checkpoint: Path) -> Iterator[Change]:
    """Read from the files, which are the same however the trainer holds its weights."""
    is_adapter = (checkpoint / "adapter_config.json").exists()
    with ExitStack() as stack:
        before, after = _matrices(start, stack), _matrices(checkpoint, stack)

        def saved_as(name: str, factor: str = "B") -> str:
            return (
                f"base_model.model.{name.removesuffix('weight')}lora_{factor}.weight" if is_adapter else name
            )

        names = [name for name in before if saved_as(name) in after]
        for name in names[:: max(1, len(names) // MATRICES)]:
            weights, trained = before[name][:ROWS].float(), after[saved_as(name)][:ROWS].float()
            if is_adapter:
                lora = LoraConfig.from_pretrained(str(checkpoint))
                scale = lora.lora_alpha / (math.sqrt(lora.r) if lora.use_rslora else lora.r)
                yield weights, scale * trained @ after[saved_as(name, "A")][:].float()
            else:
                yield weights, trained - weights


class Rounding(TrainerCallback):
    """Logs `update_survival` at each checkpoint, and warns once if it is low."""

    def __init__(self, folder: RunFolder, dtype: str) -> None:
        self.folder, self.dtype, self.warned = folder, dtype, False

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.dtype == "float32" or not state.is_world_process_zero:
            return
        step = state.global_step
        start = self.folder.model(upstream_of(self.folder, "grpo"))
        changes = list(_changes(start, Path(args.output_dir) / f"checkpoint-{step}"))
        if (share := surviving_share(changes, getattr(torch, self.dtype))) is None:
            return
        self.folder.log([{"stage": "grpo", "split": "train", "step": step, "update_survival": share}])
        # An update grows with its steps, so the first few say nothing.
        if share < LOW_SHARE and step >= state.max_steps / 4 and not self.warned:
            self.warned = True
            warn(
                f"grpo step {step}: only {share:.0%} of the update so far survives rounding to {self.dtype}, in "
                "which the model is sampled and exported. Raise grpo.learning_rate."
            )


LOG_PROB_GAP = "sampling/sampling_logp_difference/mean"
WINDOW = 3
"""Log lines that a warning rests on; one batch is too noisy."""


def findings(recent: Sequence[Mapping[str, Any]], first_gap: float | None) -> dict[str, str]:
    """What is wrong in these training log lines, by kind."""

    def mean(key: str) -> float:
        return fmean([line[key] for line in recent if line.get(key) is not None] or [0])

    found = {}
    shares = [key for key in recent[-1] if key.startswith("modes/") and key.endswith("/share")]
    for key in shares:
        if len(shares) > 1 and mean(key) > 0.95:
            found["collapse"] = (
                f"mode collapse: '{key.split('/')[1]}' takes {mean(key):.0%} of the choices over all prices. If "
                "the labels were mixed, set rollout_modes: forced, which keeps trying every mode."
            )
    if mean("cut_off") > 0.2:
        found["cut_off"] = (
            f"{mean('cut_off'):.0%} of replies pass their mode's cap and count as wrong. Raise the modes' max_tokens."
        )
    if mean("no_mode") > 0.05:
        found["no_mode"] = (
            f"{mean('no_mode'):.0%} of replies start with no mode token. Train SFT longer, or raise "
            "sft.learning_rate or mode_loss_weight."
        )
    if mean("frac_reward_zero_std") > 0.9:
        found["no_signal"] = (
            f"{mean('frac_reward_zero_std'):.0%} of groups have equal rewards and give no gradient. Raise "
            "grpo.num_generations, or use problems that the model sometimes solves and sometimes misses."
        )
    if first_gap is not None and mean(LOG_PROB_GAP) > max(0.05, min(3 * first_gap, 0.15)):
        found["gap"] = (
            f"the trainer's and vLLM's log-probabilities differ by {mean(LOG_PROB_GAP):.3f} a token (at first "
            f"{first_gap:.3f}), so vLLM may be sampling from stale weights. Try grpo.vllm_enable_sleep_mode: "
            "false, or a lower grpo.learning_rate."
        )
    return found


class Guards(TrainerCallback):
    """Warns once each time that a condition begins."""

    def __init__(self) -> None:
        self.recent: deque[Mapping[str, Any]] = deque(maxlen=WINDOW)
        self.first_gap: float | None = None
        self.active: dict[str, str] = {}

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "reward" not in logs or not state.is_world_process_zero:
            return
        self.recent.append(dict(logs))
        if self.first_gap is None:
            self.first_gap = logs.get(LOG_PROB_GAP)
        if len(self.recent) == WINDOW:
            found = findings(self.recent, self.first_gap)
            for kind in found.keys() - self.active.keys():
                warn(f"grpo step {state.global_step}: {found[kind]}")
            self.active = found
