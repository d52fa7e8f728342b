"""The distill stage: on-policy self-distillation, which shortens thinking and anchors answers elsewhere.

The student answers training problems as it would when served. Its choice of mode and its answer are held
to an earlier state of the adapter. Its thinking is pulled towards that same earlier state asked to be brief. A share
of the rows are general prompts, whose answers are pulled towards the base model's. GRPO's trainer supplies the
rollouts, the validation and the checkpoints, and only the loss differs.
"""

import itertools
import json
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from safetensors.torch import load_file, save_file
from trl.trainer.utils import pad

from sys3.config.training import BriefRequest, TrainingSettings, rows_per_step
from sys3.core.manifest import Manifest
from sys3.core.modes import Mode
from sys3.core.progress import note
from sys3.core.prompts import prompt_ids
from sys3.core.reply_formats import ThinkingTemplate, usual_thinking_mode, with_native_heads
from sys3.core.run_folder import RunFolder
from sys3.core.storage import read_json_or_nothing, write_json
from sys3.engines.local import can_spell, load_model, load_tokenizer
from sys3.grading.base import is_judged
from sys3.labels.examples import read_examples
from sys3.problems.rounds import saved_problems
from sys3.rollout.drivers import Order
from sys3.rollout.machine import Rollout
from sys3.rollout.scoring import scored_outcomes
from sys3.training.grpo import PricedGRPOTrainer, leaves_a_choice
from sys3.training.merge import add_modes
from sys3.training.teachers import Anchor, Lesson, Target, Teachers, end_of_thinking, mean_over
from sys3.training.trainer_engine import rollout_sampling, trajectories
from sys3.training.validation import has_fallen
from sys3.types import Ending, Problem, Trajectory
from sys3.utility import utility

TRIALS_FILE, TEACHER_WEIGHTS = "teachers.json", "teacher.safetensors"
FEWEST_TRIAL_PROBLEMS = 8


class NothingToTeach(Exception):
    """No teacher is better than the model, and the model has not drifted."""


def brief_requests(settings: TrainingSettings) -> list[BriefRequest]:
    """Those to try. Only a native model is shortened this way, and a toy model cannot read the default ones."""
    if not (settings.is_native and settings.brief_requests):
        return []
    tokenizer = load_tokenizer(settings.model_name_or_path, settings)
    return [each for each in settings.brief_requests if can_spell(tokenizer, each.instruction + each.opening)]


class Trial(NamedTuple):
    """How the model does with its thinking held open."""

    accuracy: float
    tokens: float


def best_trial(unasked: Trial, asked: Sequence[Trial], price: float, max_accuracy_loss: float) -> int | None:
    """The index of the best teacher that is shorter than the model, worth more, and about as accurate."""

    def worth(trial: Trial) -> float:
        return utility(trial.accuracy, trial.tokens, price)

    fit = [
        index
        for index, trial in enumerate(asked)
        if trial.tokens < unasked.tokens
        and worth(trial) > worth(unasked)
        and not has_fallen(unasked.accuracy, trial.accuracy, max_accuracy_loss)
    ]
    return max(fit, key=lambda index: worth(asked[index]), default=None)


class DistillTrainer(PricedGRPOTrainer):
    stage = "distill"
    brief: Mode | None = None
    """The thinking mode with the chosen request to be brief."""

    @staticmethod
    def rows(
        problems: Sequence[Problem], anchor: Anchor | None, manifest: Manifest, settings: TrainingSettings
    ) -> Dataset:
        """Every problem at every price, shuffled, with general prompts spread evenly among them."""
        rng = random.Random(settings.seed)
        choosing = [index for index, problem in enumerate(problems) if leaves_a_choice(problem, manifest)]
        cases = [[index, price, False] for index in choosing for price in manifest.prices]
        rng.shuffle(cases)
        # A few problems are repeated until they fill a batch.
        cases *= math.ceil(rows_per_step(settings, "distill") / max(len(cases), 1))
        general = itertools.cycle(range(len(anchor.trained) if anchor else 0))
        per_case = settings.anchor_share / (1 - settings.anchor_share) if anchor else 0
        rows = []
        for number, case in enumerate(cases):
            due = int((number + 1) * per_case) - int(number * per_case)
            rows += [
                case,
                *([index, rng.choice(manifest.prices), True] for index in itertools.islice(general, due)),
            ]
        return Dataset.from_list([{"prompt": json.dumps(row)} for row in rows])

    @staticmethod
    def training_problems(settings: TrainingSettings) -> list[Problem]:
        return saved_problems(RunFolder.of(settings), "train")

    def make_teachers(self) -> Teachers:
        if self.manifest.is_native:
            return Teachers(self.model)
        # A tagged model has SFT merged into it, so its base has to be loaded beside it.
        name = self.settings.model_name_or_path
        base = load_model(name, self.settings)
        add_modes(base, load_tokenizer(name, self.settings), self.manifest, Manifest.of(name))
        return Teachers(self.model, base.to(self.model.device))

    def begin(self) -> None:
        """Scores the model, and picks its teacher. A resumed stage takes up the teacher that it had."""
        super().begin()
        folder = RunFolder.of(self.settings).path / self.stage
        requests = brief_requests(self.settings)
        if not (trials := read_json_or_nothing(folder / TRIALS_FILE)):
            trials = self._try_teachers(requests)
            self.accelerator.wait_for_everyone()
            if self.accelerator.is_main_process:
                write_json(folder / TRIALS_FILE, trials)
        if trials["chosen"] is not None:
            self.brief = self._asked_to_be_brief(requests[trials["chosen"]])
        elif self.state.global_step == 0 and not self.scores.excess_drift:
            raise NothingToTeach
        if self.state.global_step:
            self.teachers.earlier = load_file(
                folder / f"checkpoint-{self.state.global_step}" / TEACHER_WEIGHTS
            )
        else:
            self.teachers.refresh()

    def _asked_to_be_brief(self, request: BriefRequest) -> Mode:
        usual, tokenizer = usual_thinking_mode(self.manifest.modes), self.processing_class
        instruction = f"{usual.instruction_in('en', self.manifest.task)} {request.instruction}".strip()
        mode = usual.model_copy(
            update={"instruction": instruction, "opening": request.opening or usual.opening}
        )
        template = ThinkingTemplate.read(tokenizer)
        assert template
        return with_native_heads([mode], tokenizer, template)[0]

    def _forced_to_think(self, problem: Problem, mode: Mode, price: float) -> Rollout:
        return Rollout.of_problem(problem, self.manifest.model_copy(update={"modes": (mode,)}), price, mode)

    def _try_teachers(self, requests: Sequence[BriefRequest]) -> dict[str, Any]:
        """Tries each request on training problems that are labelled to think, since only thinking is shortened."""
        settings, price = self.settings, self.manifest.headline_price
        thinking = {mode.name for mode in self.manifest.modes if mode.thinking}
        labels = read_examples(RunFolder.of(settings))
        ids = {row.id for row in labels if row.mode in thinking and row.price == price and not row.rehearsal}
        problems = [p for p in self.problems if p.id in ids and is_judged(p)]
        problems = random.Random(settings.seed).sample(
            problems, min(len(problems), settings.teacher_problems)
        )
        if not requests or len(problems) < FEWEST_TRIAL_PROBLEMS:
            return {"chosen": None}
        modes = [usual_thinking_mode(self.manifest.modes), *map(self._asked_to_be_brief, requests)]
        cases = list(itertools.product(range(len(modes)), enumerate(problems)))
        own = cases[self.accelerator.process_index :: self.accelerator.num_processes]
        orders = [
            Order([self._forced_to_think(p, modes[m], price)], seed=settings.seed + n) for m, (n, p) in own
        ]
        replies = trajectories(self, orders, settings.generate_batch_size)
        outcomes = scored_outcomes(self.scorer, [(p, r) for (_, (_, p)), r in zip(own, replies, strict=True)])
        scored = gather_object([(m, o) for (m, _), o in zip(own, outcomes, strict=True) if o])
        by_mode = [[outcome for m, outcome in scored if m == index] for index in range(len(modes))]
        if not all(by_mode):
            return {"chosen": None}
        unasked, *asked = (
            Trial(fmean(o.correct for o in rows), fmean(o.tokens for o in rows)) for rows in by_mode
        )
        chosen = best_trial(unasked, asked, price, settings.max_accuracy_loss)
        if self.accelerator.is_main_process:
            names = ["unasked", *(repr(f"{r.instruction} {r.opening}".strip()) for r in requests)]
            for index, (name, trial) in enumerate(zip(names, [unasked, *asked], strict=True), -1):
                mark = " (the teacher)" if index == chosen else ""
                note(f"distill: {trial.accuracy:.1%} right on {trial.tokens:,.1f} tokens, {name}{mark}")
        return {"chosen": chosen, "problems": len(problems), "unasked": unasked._asdict()} | {
            "asked": [r.model_dump() | trial._asdict() for r, trial in zip(requests, asked, strict=True)]
        }

    def _case(self, prompt: str) -> tuple[Problem, float, bool]:
        index, price, is_general = json.loads(prompt)
        return (
            (self.anchor.trained if self.anchor and is_general else self.problems)[index],
            price,
            is_general,
        )

    def rollout_of(self, prompt: str) -> Rollout:
        (problem, price, is_general), sampling = self._case(prompt), rollout_sampling(self.args)
        if self.anchor and is_general:
            return self.anchor.rollout(problem, price, sampling=sampling)
        rollout = Rollout.of_problem(problem, self.manifest, price, sampling=sampling)
        cap = min(rollout.longest, self.settings.distill_tokens)
        return replace(rollout, max_tokens=cap, cuts_at_limit=True)

    def _task_lesson(self, problem: Problem, price: float, reply: Trajectory, is_wrong: bool) -> Lesson:
        prompt, ids, mask = list(reply.after_prompt[0].prompt_ids or ()), reply.ids, reply.loss_mask
        mode = next((mode for mode in self.manifest.modes if mode.name == reply.mode), None)
        # Native heads share their first tokens, so the token after a head also decides the mode.
        head = min(mode.head_tokens + 1 if mode and mode.native else 1, len(ids))
        # A request that names a lower price than the adapter's has asked for the longer thinking.
        shortens = self.brief and mode and mode.thinking and price >= self.manifest.headline_price
        answer = max(head, end_of_thinking(ids, self.processing_class)) if shortens else head
        kept = [1.0] * head + [0.0] * (answer - head) + mean_over(mask[answer:])
        targets = [Target("earlier", prompt, len(prompt), kept)]
        if self.brief and mode and answer > head and not is_wrong:
            asked = self._forced_to_think(problem, self.brief, price).prompt
            context = prompt_ids(self.processing_class, [asked])[0] + ids[mode.head_tokens : head]
            targets.append(Target("earlier", context, len(prompt) + head, mean_over(mask[head:answer])))
        return Lesson(prompt + ids, targets)

    def _general_lesson(self, anchor: Anchor, problem: Problem, reply: Trajectory) -> Lesson:
        lesson = anchor.lesson(problem, reply, self.processing_class)
        if self.manifest.is_native:
            return lesson
        # Unless its choice is held, a model that is pulled towards its base stops writing a mode token.
        prompt = list(reply.after_prompt[0].prompt_ids or ())
        return Lesson(lesson.ids, [*lesson.targets, Target("earlier", prompt, len(prompt), [1.0])])

    def _generate_and_score_completions(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """TRL's step that makes a batch. It needs the completions' lengths, and splits the lessons with them."""
        prompts = [row["prompt"] for row in inputs]
        cases, replies = list(map(self._case, prompts)), self.replies(prompts)
        ended = {
            row: (problem, reply)
            for row, ((problem, _, is_general), reply) in enumerate(zip(cases, replies, strict=True))
            if self.brief and not is_general and is_judged(problem) and reply.ending != Ending.CAP
        }
        scores = zip(ended, scored_outcomes(self.scorer, list(ended.values())), strict=True)
        wrong = {
            row for row, outcome in scores if outcome and outcome.correct < self.settings.min_solution_score
        }
        lessons = [
            self._general_lesson(self.anchor, problem, reply)
            if self.anchor and is_general
            else self._task_lesson(problem, price, reply, row in wrong)
            for row, ((problem, price, is_general), reply) in enumerate(zip(cases, replies, strict=True))
        ]
        self.state.num_input_tokens_seen += sum(gather_object([len(lesson.ids) for lesson in lessons]))
        self._metrics["train"]["num_tokens"] = [self.state.num_input_tokens_seen]
        self._metrics["train"]["tokens"].append(fmean(gather_object([reply.tokens for reply in replies])))
        mask = pad([torch.ones(len(reply.ids), dtype=torch.long) for reply in replies])
        return {"completion_ids": mask, "completion_mask": mask, "lessons": lessons}

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        lessons = inputs["lessons"]
        step = self.state.global_step
        is_first_pass = self._step % self.args.gradient_accumulation_steps == 0
        if self.brief and step and is_first_pass and step % self.settings.teacher_steps == 0:
            # A teacher that follows the student shortens further, but one that follows every step collapses.
            self.teachers.refresh()
        return self.teachers.divergence(model, lessons) / (
            len(lessons) * self.current_gradient_accumulation_steps
        )

    def save_model(self, output_dir: str, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.accelerator.is_main_process:
            save_file(self.teachers.earlier, f"{output_dir}/{TEACHER_WEIGHTS}")
