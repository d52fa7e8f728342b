"""What a model is distilled towards, and the loss: the reverse KL over the whole vocabulary, on its own samples.

There are two teachers. `base` is the untrained model, which anchors the answers to general prompts. `earlier` is
an earlier state of the adapter, which keeps the choice of mode as it is and, asked to be brief, shortens thinking.

The anchor holds only the answers to its general prompts, so the model stays free to think less about them.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from accelerate.utils import extract_model_from_parallel, gather_object
from torch.nn.functional import linear
from trl.trainer.utils import maybe_gather_lm_head_ctx, pad

from sys3.config.data import Source
from sys3.config.training import TrainingSettings
from sys3.core.manifest import Manifest
from sys3.core.prompts import prompt_ids
from sys3.core.thinking import END_OF_THINKING, START_OF_THINKING
from sys3.engines.local import load_tokenizer, untrained_base
from sys3.errors import UserError
from sys3.harness.regression import CHECKED, general_prompts, plain_rollouts, why_unfit
from sys3.rollout.drivers import Order
from sys3.rollout.machine import Rollout
from sys3.training.forward import hidden_states_at
from sys3.training.trainer_engine import trajectories
from sys3.types import Problem, Trajectory

TeacherName = Literal["base", "earlier"]
CHUNK_TOKENS = 256
"""Logits are computed for this many tokens at once: 150 MB a copy with Qwen3's vocabulary."""


class Target(NamedTuple):
    """A stretch of a lesson's tokens, and the teacher that the student should match there."""

    teacher: TeacherName
    context: list[int]
    """What the teacher reads in place of everything before `start`."""
    start: int
    weights: list[float]
    """Each token's weight in the loss, from `start` on."""


class Lesson(NamedTuple):
    ids: list[int]
    """The student's prompt, and its own reply."""
    targets: list[Target]


def mean_over(mask: Sequence[int]) -> list[float]:
    """Weights that average the marked tokens, so that a long reply counts no more than a short one."""
    return [marked / max(sum(mask), 1) for marked in mask]


def end_of_thinking(ids: Sequence[int], tokenizer: Any) -> int:
    """The number of a reply's tokens up to and including </think>, or of all of them if it has none."""
    return bisect_left(range(len(ids)), True, key=lambda end: END_OF_THINKING in tokenizer.decode(ids[:end]))


class _ForwardInput(NamedTuple):
    ids: list[int]
    predicted: list[int]
    """The indices of the tokens whose distributions are wanted."""


def _predicted(target: Target, start: int) -> list[int]:
    return [start + offset for offset, weight in enumerate(target.weights) if weight]


def _hidden_states(model: Any, inputs: Sequence[_ForwardInput]) -> torch.Tensor:
    """The states that predict each input's tokens, joined in order."""
    rows = [torch.tensor(each.ids[: max(each.predicted, default=1)]) for each in inputs]
    input_ids = pad(rows).to(next(model.parameters()).device)
    pairs = [(row, index - 1) for row, each in enumerate(inputs) for index in each.predicted]
    positions = tuple(input_ids.new_tensor(pairs).view(-1, 2).T)
    with hidden_states_at(model, positions) as kept:
        # An empty index asks for no logits.
        model(input_ids=input_ids, use_cache=False, logits_to_keep=input_ids.new_zeros(0))
    return kept[0]


def _logit_scale(config: Any) -> float:
    """Some model families scale the output layer's result, each under a key of its own."""
    if scaling := getattr(config, "logits_scaling", None):
        return scaling if config.model_type == "hyperclovax" else 1 / scaling
    keys = ("logit_scale", "output_multiplier", "lm_head_multiplier")
    return next(filter(None, (getattr(config, key, None) for key in keys)), 1)


def _logits(states: torch.Tensor, head: Any, config: Any) -> torch.Tensor:
    logits = linear(states.to(head.weight.dtype), head.weight, head.bias).float()
    if (scale := _logit_scale(config)) != 1:
        logits = logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


def reverse_kl(
    states: torch.Tensor, head: Any, teacher_states: torch.Tensor, teacher_head: Any, config: Any
) -> torch.Tensor:
    """KL(student ‖ teacher) at each token. The forward KL would make self-distillation collapse.

    Each chunk's gradient is worked out while its logits exist, so that the backward pass does not compute them
    again. It reaches `states` alone, since the output layer is frozen.
    """
    divergences, gradients = [], []
    chunks = zip(states.detach().split(CHUNK_TOKENS), teacher_states.split(CHUNK_TOKENS), strict=True)
    with maybe_gather_lm_head_ctx(head.weight, head.bias, teacher_head.weight, teacher_head.bias):
        for own, taught in chunks:
            with torch.enable_grad():
                logits = _logits(own.requires_grad_(), head, config)
            with torch.no_grad():
                log_probs = logits.log_softmax(-1)
                probs = log_probs.exp()
                log_ratios = log_probs.sub_(_logits(taught, teacher_head, config).log_softmax(-1))
                divergences.append(torch.linalg.vecdot(probs, log_ratios))
                logit_gradients = log_ratios.sub_(divergences[-1][:, None]).mul_(probs)
            gradients += torch.autograd.grad(logits, own, logit_gradients)
    # The second term equals zero, and passes the gradient on to `states`.
    return torch.cat(divergences) + ((states - states.detach()) * torch.cat(gradients)).sum(-1)


class Teachers:
    def __init__(self, student: Any, base: Any = None) -> None:
        """`student` has a LoRA. With no `base`, the base model is the student with that LoRA off."""
        self._student, self._base = student, base
        self._adapter = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}
        self.earlier: dict[str, torch.Tensor] = {}
        """The snapshot of the adapter that serves as the teacher `earlier`."""

    def refresh(self) -> None:
        self.earlier = {name: weight.detach().clone() for name, weight in self._adapter.items()}

    def _swap_weights(self) -> None:
        for name, weight in self._adapter.items():
            weight.data, self.earlier[name] = self.earlier[name].to(weight.device), weight.data

    @contextmanager
    def _model(self, teacher: TeacherName) -> Iterator[Any]:
        if teacher == "earlier":
            self._swap_weights()
            try:
                yield self._student
            finally:
                self._swap_weights()
        elif self._base is not None:
            yield self._base
        else:
            with self._student.disable_adapter():
                yield self._student

    def divergence(self, student: Any, lessons: Sequence[Lesson]) -> torch.Tensor:
        """The sum of the lessons' weighted KL. `student` may be the trainer's wrapper of the model."""
        targets = [(lesson, target) for lesson in lessons for target in lesson.targets if any(target.weights)]
        # A target that covers a head alone is read apart from the long ones, so that it is not padded to them.
        batches: defaultdict[tuple[TeacherName, bool], dict[int, _ForwardInput]] = defaultdict(dict)
        for number, (lesson, target) in enumerate(targets):
            is_whole = len(lesson.ids) - 1 in _predicted(target, target.start)
            batches[target.teacher, is_whole][number] = _ForwardInput(
                target.context + lesson.ids[target.start :], _predicted(target, len(target.context))
            )
        # The output layer is the costly part for short rows, so it is read once for all the targets that share it.
        numbers_of: defaultdict[Any, list[int]] = defaultdict(list)
        states_of = defaultdict(list)
        for (teacher, _), inputs in batches.items():
            with torch.no_grad(), self._model(teacher) as model:
                numbers_of[model.get_output_embeddings()] += inputs
                states_of[model.get_output_embeddings()].append(_hidden_states(model, list(inputs.values())))

        own = [
            _ForwardInput(lesson.ids, [index for t in lesson.targets for index in _predicted(t, t.start)])
            for lesson in lessons
        ]
        student_states = _hidden_states(student, own)
        head = extract_model_from_parallel(student).get_output_embeddings()
        config = self._student.config.get_text_config()
        weights = [[weight for weight in target.weights if weight] for _, target in targets]
        by_target = student_states.split(list(map(len, weights)) or [0])
        # Every process must go back through its model, even one that has nothing to learn from.
        total = 0 * student_states.float().sum()
        for teacher_head, numbers in numbers_of.items():
            states = torch.cat([by_target[number] for number in numbers])
            per_token = reverse_kl(states, head, torch.cat(states_of[teacher_head]), teacher_head, config)
            total = total + (per_token * per_token.new_tensor([w for n in numbers for w in weights[n]])).sum()
        return total


BUNDLED_PROMPTS = Source(path=str(Path(__file__).with_name("anchor_prompts.csv")))
REPLY_TOKENS = 96


def anchor_prompts(settings: TrainingSettings) -> list[Problem]:
    """Empty where there is no anchor. The prompts of the check for harm are left out, so that they stay unseen."""
    if not settings.anchor_share:
        return []
    checked, given = (
        general_prompts(sources, settings.skip_bad_rows)
        for sources in (settings.regression_data or CHECKED, settings.anchor_data or [BUNDLED_PROMPTS])
    )
    asked_by_check = {problem.question.casefold() for problem in checked}
    prompts = [problem for problem in given if problem.question.casefold() not in asked_by_check]
    if len(prompts) <= settings.drift_prompts:
        raise UserError(
            f"anchor_data has {len(prompts)} prompts that the check for harm does not ask, and needs more than "
            f"drift_prompts = {settings.drift_prompts}, which are held out."
        )
    unfit = why_unfit(settings.model_name_or_path, plain_rollouts(None, prompts, REPLY_TOKENS), settings)
    if unfit and settings.anchor_data:
        raise UserError(f"anchor_data cannot be used with this model: {unfit}.")
    # A toy model cannot read the bundled prompts.
    return [] if unfit else prompts


class Anchor:
    def __init__(self, settings: TrainingSettings, manifest: Manifest, prompts: Sequence[Problem]) -> None:
        self._settings, self._manifest = settings, manifest
        self.held_out, self.trained = prompts[: settings.drift_prompts], prompts[settings.drift_prompts :]
        self._base = untrained_base(settings) if manifest.is_native else settings.model_name_or_path
        self._tokenizer = load_tokenizer(self._base, settings)

    def rollout(self, problem: Problem, price: float, **more: Any) -> Rollout:
        """A native model is made to answer at once, since its thinking would teach nothing here."""
        manifest = self._manifest
        forced = min(manifest.modes, key=lambda mode: mode.thinking) if manifest.is_native else None
        rollout = Rollout.of_problem(problem, manifest, price, forced, **more)
        return replace(rollout, max_tokens=REPLY_TOKENS, cuts_at_limit=False)

    def lesson(self, problem: Problem, reply: Trajectory, tokenizer: Any) -> Lesson:
        """`tokenizer` is the student's."""
        (asked,) = plain_rollouts(self._base, [problem], REPLY_TOKENS, thinking=True)
        (context,) = prompt_ids(self._tokenizer, [replace(asked.prompt, so_far=self._forced(reply))])
        prompt, ids, mask = list(reply.after_prompt[0].prompt_ids or ()), reply.ids, reply.loss_mask
        mode = next((mode for mode in self._manifest.modes if mode.name == reply.mode), None)
        if (mode and mode.native and mode.thinking) or START_OF_THINKING in tokenizer.decode(ids):
            thinking = end_of_thinking(ids, tokenizer)
            mask = [marked and index >= thinking for index, marked in enumerate(mask)]
        # The first token of a tagged reply is its choice of mode, which only a model of an earlier round can read.
        # If it names no mode, it is the start of the answer, and the base has to read it too.
        head = int(not self._manifest.is_native)
        context += ids[:head] if asked.mode_tokens or mode is None else []
        return Lesson(prompt + ids, [Target("base", context, len(prompt) + head, mean_over(mask[head:]))])

    @staticmethod
    def _forced(reply: Trajectory) -> Trajectory:
        return Trajectory(reply.segments[: len(reply.segments) - len(reply.after_prompt)])

    @torch.no_grad()
    def drift(self, trainer: Any, teachers: Teachers) -> float:
        """The KL of the held-out prompts' answers from the base model's, in nats a token. Every process calls it."""
        accelerator, price = trainer.accelerator, self._manifest.headline_price
        own = self.held_out[accelerator.process_index :: accelerator.num_processes]
        orders = [Order([self.rollout(p, price)], seed=self._settings.seed + n) for n, p in enumerate(own)]
        replies = trajectories(trainer, orders, self._settings.generate_batch_size)
        lessons = [self.lesson(p, r, trainer.processing_class) for p, r in zip(own, replies, strict=True)]
        answered = [lesson for lesson in lessons if any(lesson.targets[0].weights)]
        each = gather_object([teachers.divergence(trainer.model, [lesson]).item() for lesson in answered])
        return sum(each) / max(len(each), 1)
