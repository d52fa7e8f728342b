"""SFT on labelled examples, and a check that the trained model can still end a reply.

A row's loss is `mode_loss_weight` × its label's weight × the loss of the head that names its mode, plus the mean
loss of its solution. A batch's loss is the mean over rows. Under the usual mean over tokens, the choice of mode
would be one token in thousands.
"""

import itertools
import math
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from peft import get_peft_model
from trl import SFTTrainer

from sys3.config.training import TrainingSettings
from sys3.core.manifest import Manifest
from sys3.core.modes import Mode
from sys3.core.progress import progress_bar
from sys3.core.prompts import priced_template, special_tokens
from sys3.core.reply_formats import ThinkingTemplate, usual_thinking_mode
from sys3.core.run_folder import RunFolder
from sys3.core.thinking import END_OF_THINKING
from sys3.engines.local import adapter_in, base_of, load_model, load_tokenizer, starting_point
from sys3.engines.tokens import checked_prompt_ids
from sys3.engines.transformers import TransformersEngine
from sys3.errors import UserError
from sys3.labels.examples import SftRow, read_examples
from sys3.problems.rounds import saved_problems
from sys3.rollout.drivers import Order, roll_out
from sys3.rollout.machine import Rollout
from sys3.training.arguments import lora_config, training_dtype
from sys3.training.forward import score_tokens
from sys3.training.merge import add_modes, mode_token_ids
from sys3.training.resumable import ResumableTrainer
from sys3.training.teachers import anchor_prompts
from sys3.types import Author, Ending, Failure, Insertion, Problem, Segment, Trajectory

IGNORED = -100
MOST_GENERAL_ROWS = 72
"""So that a large anchor_data does not outweigh the task's labels."""
_PART_OF_A_WORD = re.compile(r"\s+[^\W\d_]+\Z")


def load_starting_model(settings: TrainingSettings, manifest: Manifest) -> tuple[Any, Any]:
    """The model that SFT starts from and its tokenizer, with the reply format and any adapter in place."""
    name = starting_point(settings)
    tokenizer = load_tokenizer(base_of(name, settings), settings)
    model = load_model(name, settings, training_dtype(settings, "sft"))
    torch.manual_seed(settings.seed)
    if manifest.is_native:
        tokenizer.chat_template = priced_template(tokenizer, manifest)
        return model if adapter_in(name) else get_peft_model(model, lora_config(settings, "sft")), tokenizer
    add_modes(model, tokenizer, manifest, Manifest.of(name))
    ids = mode_token_ids(tokenizer, manifest)
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    # PEFT follows tied weights by itself.
    layers = [embeddings] if embeddings.weight is head.weight else [embeddings, head]
    new_rows = {name: ids for name, module in model.named_modules() if module in layers}
    if lora := lora_config(settings, "sft", trainable_token_indices=new_rows):
        torch.manual_seed(settings.seed)
        bias = head.bias
        model = get_peft_model(model, lora)
        # TRL's fused head reads this, and PEFT's wrapper does not pass it on.
        model.get_output_embeddings().bias = bias
    return model, tokenizer


class _Solutions:
    """Turns a stored reply into the token ids and labels that follow its head."""

    def __init__(self, tokenizer: Any, manifest: Manifest) -> None:
        self.tokenizer = tokenizer
        self.encode = partial(tokenizer.encode, add_special_tokens=False)
        new_tokens = [mode.token for mode in manifest.modes if not mode.native]
        self.control_ids = set(tokenizer.convert_tokens_to_ids([*special_tokens(tokenizer), *new_tokens]))
        template = None if manifest.is_native else ThinkingTemplate.read(tokenizer)
        self.empty_block = template.empty_block if template else ""

    def _segments(self, example: SftRow, mode: Mode, rollout: Rollout) -> list[Segment]:
        """The solution, parted at what the rollout inserted."""
        text, segments, start = str(example.solution), [], 0
        for each in itertools.starmap(Insertion, example.insertions):
            inserted = Segment(text[each.start : each.end], 0, author=Author(each.author))
            segments += [Segment(text[start : each.start], 0), inserted]
            start = each.end
        last = text[start:].removeprefix(mode.head) if mode.native else text[start:]
        if mode.budget:
            reasoning, cue, answer = last.rpartition(mode.cue_in(rollout.lang, rollout.task))
            # A budget cuts anywhere, and a model taught to break off in mid-word would do so unasked.
            if cue and len(self.encode(text[:start] + reasoning)) >= mode.budget - 1:
                last = _PART_OF_A_WORD.sub("", reasoning) + cue + answer
        first, *rest = [*segments, Segment(last, 0)]
        # A reasoning parser takes a reply with no </think> for thinking, and gives the client no content.
        needs_block = not mode.each_step[0].thinking and END_OF_THINKING not in text
        return [Segment(self.empty_block + first.text, 0) if needs_block else first, *rest]

    def tokens(self, example: SftRow, mode: Mode, rollout: Rollout) -> tuple[list[int], list[int]]:
        """The ids and their labels. Both are empty for a reply that could never count as right."""
        ids: list[int] = []
        labels: list[int] = []
        for segment in self._segments(example, mode, rollout):
            new = self.encode(segment.text)
            if segment.author == Author.MODEL and not self.control_ids.isdisjoint(new):
                return [], []
            # A step's turn starts with the end token of the one before, which is the model's to write.
            own = {Author.MODEL: len(new), Author.FORCED: 1, Author.TOOL: 0}[segment.author]
            ids, labels = ids + new, labels + new[:own] + [IGNORED] * (len(new) - own)
        # Text can take more tokens when read again than when it was sampled; past the cap it would be wrong.
        end = self.tokenizer.eos_token_id
        return ([*ids, end], [*labels, end]) if len(ids) < mode.max_tokens else ([], [])


def _choice_weights(head: list[int], other_heads: Sequence[list[int]], length: int) -> list[float]:
    """For the first `length` tokens of a reply that choose its mode.

    The tokens up to the one that parts this head from the others count in full. The rest of the head shares one
    token's weight, or spelling out an opening would drown the choice.
    """
    shared = [end for end in range(len(head) + 1) if any(head[:end] == other[:end] for other in other_heads)]
    deciding = min(max(shared, default=0) + 1, length)
    return [1.0] * deciding + [1 / (length - deciding) for _ in range(length - deciding)]


def sft_rows(
    examples: Sequence[SftRow],
    problems: Sequence[Problem],
    tokenizer: Any,
    manifest: Manifest,
    limit: int,
    reply_tokens: int | None = None,
) -> Dataset:
    """With `reply_tokens`, a longer solution stops there with no end token, so it is not taught as a whole one."""
    by_id, modes = (
        {problem.id: problem for problem in problems},
        {mode.name: mode for mode in manifest.modes},
    )
    rollouts = [Rollout.of_problem(by_id[example.id], manifest, example.price) for example in examples]
    prompts = checked_prompt_ids(tokenizer, [rollout.prompt for rollout in rollouts], limit)
    solutions, rows = _Solutions(tokenizer, manifest), []
    heads = {name: solutions.encode(mode.head) for name, mode in modes.items()}
    for example, rollout, prompt in zip(examples, rollouts, prompts, strict=True):
        if rollout.opening.mode:
            continue  # The request turns thinking off, so it has no choice to learn.
        mode, solution, labels = modes[example.mode], list[int](), list[int]()
        if example.solution:
            solution, labels = solutions.tokens(example, mode, rollout)
        if example.rehearsal and not solution:
            continue
        head = heads[mode.name]
        ids = [*prompt, *head, *solution[:reply_tokens]]
        labels = [IGNORED] * len(prompt) + head + labels[:reply_tokens]
        # Where another mode's head goes on from this one, the next token is part of the choice.
        is_open = any(
            other.head != mode.head and other.head.startswith(mode.head) for other in modes.values()
        )
        choice_end = min(len(prompt) + len(head) + is_open, len(ids))
        other_heads = [each for name, each in heads.items() if name != mode.name]
        weights = _choice_weights(head, other_heads, choice_end - len(prompt))
        choice = [0.0] * len(prompt) + [example.weight * weight for weight in weights]
        if example.rehearsal:
            labels[:choice_end], choice = [IGNORED] * choice_end, [0.0] * choice_end
        taught = [label != IGNORED for label in labels[choice_end:]]
        token_weight = example.solution_weight / max(sum(taught), 1)
        rows.append(
            {
                "input_ids": ids,
                "labels": labels,
                "length": len(ids),
                "choice_weights": choice + [0.0] * len(taught),
                "solution_weights": [0.0] * choice_end + [each * token_weight for each in taught],
            }
        )
    return Dataset.from_list(rows)


def _native_general_modes(modes: Sequence[Mode]) -> list[Mode]:
    """The mode that thinks, and then those that do not. Empty where there is no such choice to teach.

    No opening is taught: from so many rows that hold nothing else, its words leak into the model's answers.
    """
    usual = usual_thinking_mode(modes)
    head = usual.head.removesuffix(usual.opening or "")
    # Where the prompt opens the thinking, there is no head to teach.
    if not (usual.native and head) or all(mode.thinking for mode in modes):
        return []
    plain = usual.model_copy(update={"native": usual.native.model_copy(update={"text": head})})
    return [plain, *(mode for mode in modes if not mode.thinking)]


def _tagged_general_modes(modes: Sequence[Mode]) -> list[Mode]:
    """The first is the mode that a stock server can run and that lets the model write longest."""
    return sorted(modes, key=lambda mode: (mode.needs_rollout, -(mode.budget or mode.max_tokens)))


def general_rows(settings: TrainingSettings, tokenizer: Any, manifest: Manifest) -> Dataset:
    """Heads that leave the model as much room on general prompts as its base has.

    A model whose labels mostly name a cheap mode would otherwise choose that mode on every other task too. It would
    then stop thinking there, or be cut off at that mode's cap.
    """
    modes = (_native_general_modes if manifest.is_native else _tagged_general_modes)(manifest.modes)
    prompts = anchor_prompts(settings)[settings.drift_prompts :][:MOST_GENERAL_ROWS] if modes else []
    prices = itertools.cycle([manifest.headline_price] if manifest.is_native else manifest.prices)
    examples = [SftRow(problem.id, next(prices), modes[0].name, None) for problem in prompts]
    if not examples:
        return Dataset.from_list([])
    manifest = manifest.model_copy(update={"modes": tuple(modes)})
    return sft_rows(examples, prompts, tokenizer, manifest, settings.max_prompt_tokens)


def _with_weights(collate: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """TRL's batch, with each token's weights padded or packed just as its label is."""
    batch = collate(rows) | {"rows": torch.tensor(len(rows))}
    for key in ("choice_weights", "solution_weights"):
        batch[key] = collate([row | {"labels": row[key]} for row in rows])["labels"].clamp(min=0)
    return batch


class ModeSFTTrainer(ResumableTrainer, SFTTrainer):
    loss_is_scaled_for_ga = False

    def __init__(self, *args: Any, mode_loss_weight: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mode_loss_weight = mode_loss_weight
        self.args.remove_unused_columns = False
        self.data_collator: Any = partial(_with_weights, self.data_collator)

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Any:
        """The step's mean rows per micro-batch. Dividing by it weights rows equally, however they are split."""
        if not batch_samples:
            return None
        rows = sum(batch["rows"].to(device) for batch in batch_samples)
        return self.accelerator.reduce(rows / len(batch_samples), "mean")

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        inputs = dict(inputs)
        choice_weights, solution_weights, rows = map(
            inputs.pop, ("choice_weights", "solution_weights", "rows")
        )
        rows = rows if num_items_in_batch is None else num_items_in_batch
        input_ids, trained = inputs.pop("input_ids"), inputs.pop("labels") != IGNORED
        mask = inputs.pop("attention_mask", None)
        outputs = score_tokens(model, input_ids, trained, **inputs)
        losses = -outputs.log_probs[0].float()
        mode_loss = (losses * choice_weights[trained]).sum() / rows
        solution_loss = (losses * solution_weights[trained]).sum() / rows

        is_mode = choice_weights[trained] > 0
        tokens = input_ids.numel() if mask is None else mask.sum()
        measured = [
            mode_loss,
            solution_loss,
            outputs.is_top1[0][is_mode].sum(),
            is_mode.sum(),
            rows * 0 + tokens,
        ]
        gathered = self.accelerator.gather(torch.stack([value.detach().float() for value in measured])[None])
        *means, right_choices, choices, mean_tokens = gathered.mean(0).tolist()
        for name, value in zip(("mode_loss", "solution_loss"), means, strict=True):
            self._metrics["train"][name].append(value)
        if choices:
            self._metrics["train"]["mode_accuracy"].append(right_choices / choices)
        self._total_train_tokens += round(mean_tokens * len(gathered))
        self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return self.mode_loss_weight * mode_loss + solution_loss


AT_ONCE = 8
ENOUGH = 0.1
"""The share of whole replies that GRPO can build on. Asking ends as soon as it is reached."""
SHOWN, SHOWN_CHARACTERS = 3, 200


def _diagnosis(replies: Sequence[Trajectory], folder: RunFolder) -> str:
    no_mode = sum(reply.mode is None for reply in replies)
    cut_off = sum(reply.mode is not None and reply.ending == Ending.CAP for reply in replies)
    examples = read_examples(folder)
    solved = sum(bool(example.solution) for example in examples)
    if solved < len(examples) / 2:
        cause = (
            f"Only {solved:,} of its {len(examples):,} rows had a correct solution, so it learnt to name modes and "
            "not how to go on. Check max_tokens and the grading, give the modes examples, or use easier problems"
        )
    elif no_mode > cut_off:
        cause = "It has not learnt to name its mode. Train SFT longer, or change sft.learning_rate"
    else:
        cause = (
            "It has not learnt to stop. Lower sft.learning_rate, train longer, or raise the modes' max_tokens"
        )
    shown = "".join(f"\n  {reply.text[:SHOWN_CHARACTERS]!r}" for reply in replies[:SHOWN])
    return (
        f"SFT left a model that cannot answer: of {len(replies)} replies, {cut_off} were cut off at their cap "
        f"and {no_mode} named no mode. {cause}. Replies began:{shown}\n"
        "GRPO will not start, and nothing is exported. To go on regardless, set sft_check_replies: 0."
    )


def check_sft_model(settings: TrainingSettings, manifest: Manifest) -> None:
    folder = RunFolder.of(settings)
    problems = saved_problems(folder, "validation") or saved_problems(folder, "train")
    cases = zip(itertools.cycle(problems), itertools.cycle(manifest.prices))
    orders = [
        Order(
            [Rollout.of_problem(replace(p, response_format=None, sampling={}), manifest, price)],
            seed=settings.seed + number,
        )
        for number, (p, price) in enumerate(itertools.islice(cases, settings.sft_check_replies))
    ]
    merged = settings.model_copy(update={"model_name_or_path": str(folder.model("sft"))})
    replies: list[Trajectory] = []
    with closing(TransformersEngine.load(merged)) as engine, progress_bar("check sft", len(orders)) as bar:
        for start in range(0, len(orders), AT_ONCE):
            results = roll_out(engine, orders[start : start + AT_ONCE])
            replies += [result[0][0] for result in results if not isinstance(result, Failure)]
            bar.update(len(results))
            whole = sum(reply.mode is not None and reply.ending != Ending.CAP for reply in replies)
            if whole >= math.ceil(ENOUGH * len(orders)):
                return
    raise UserError(_diagnosis(replies, folder))
