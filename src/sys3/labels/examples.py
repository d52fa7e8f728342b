"""SFT examples: each label with a correct solution in its mode, stored in the run folder."""

import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sys3.config.collection import LabelSettings
from sys3.core.instructions import wording_of
from sys3.core.manifest import Manifest
from sys3.core.migrations import mode_fingerprint
from sys3.core.modes import AS_SERVED, Mode, ModeSettings
from sys3.core.progress import warn
from sys3.core.reply_formats import usual_thinking_mode
from sys3.core.run_folder import RunFolder, Stage, read_stamp
from sys3.core.storage import long_fingerprint, read_jsonl, write_jsonl
from sys3.errors import UserError
from sys3.grading.base import has_real_score
from sys3.grading.sql import gold_sql_reply
from sys3.labels.rules import MeanOutcome, cell_means, label_problems, run_prices
from sys3.labels.shortening import shortened_tables
from sys3.outcomes.table import SpooledText, iter_outcomes, spooled_outcomes, unread_completion
from sys3.problems.rounds import saved_problems
from sys3.problems.splits import grpo_only
from sys3.types import Ending, Outcome, Problem
from sys3.utility import utility

NEARLY_ALL = 0.9
FEW_SOLUTIONS = 0.25
LEAST_ANSWER_WEIGHT = 0.1
"""So that a handful of other rows cannot count for as much as thousands of taught answers."""
BOX = "\\boxed{"
SOLVE_MORE = "Check max_tokens and the grading, give the modes worked examples, or use easier problems."
_DEFAULTS_LEFT_OUT = (("weight", 1), ("solution_weight", 1), ("insertions", ()))


@dataclass(frozen=True)
class SftRow:
    id: str
    price: float
    mode: str
    solution: str | SpooledText | None
    """None where the labelled mode has no correct sample: the row then trains the head alone."""
    rehearsal: bool = False
    """Not a label: the row is given its head, and trains the solution alone."""
    weight: float = 1.0
    """The label's weight in SFT's loss."""
    insertions: Sequence[Sequence[Any]] = ()
    """The values of each `Insertion` in the solution."""
    solution_weight: float = 1.0

    @classmethod
    def solved_by(cls, outcome: Outcome, price: float, rehearsal: bool = False) -> "SftRow":
        insertions = (outcome.extra or {}).get("insertions", ())
        return cls(
            outcome.id, price, outcome.mode, unread_completion(outcome), rehearsal, insertions=insertions
        )

    @property
    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if (key, value) not in _DEFAULTS_LEFT_OUT}


def _correct_solutions(train: Sequence[Outcome], min_score: float) -> dict[tuple[str, str], list[Outcome]]:
    solutions = defaultdict(list)
    for outcome in train:
        if outcome.correct >= min_score and unread_completion(outcome):
            solutions[outcome.id, outcome.mode].append(outcome)
    return solutions


def make_examples(
    train: Sequence[Outcome], prices: Sequence[float], rule: str, seed: int, min_score: float = 1
) -> list[SftRow]:
    """A trained model reads no instruction or examples, so its labels are not charged for a mode's prompt."""
    solutions, examples = _correct_solutions(train, min_score), []
    for label in label_problems(train, prices, rule, prompt_token_weight=0):
        rng = random.Random(f"{seed} {label.id} {label.price}")
        if found := solutions.get((label.id, label.mode)):
            examples.append(SftRow.solved_by(rng.choice(found), label.price))
        else:
            examples.append(SftRow(label.id, label.price, label.mode, None))
    return examples


def make_rehearsals(
    train: Sequence[Outcome], labelled: Sequence[SftRow], share: float, seed: int, min_score: float = 1
) -> list[SftRow]:
    """Solutions in the modes that a problem is never labelled with.

    Without them a mode decays on the problems that it is not chosen for. Forcing it then fails, GRPO has
    no working alternative to find, and routing looks better than it is against the weakened fixed modes.
    """
    taught = {(example.id, example.mode) for example in labelled}
    prices = sorted({example.price for example in labelled})
    rehearsals = []
    for (problem, mode), found in _correct_solutions(train, min_score).items():
        rng = random.Random(f"{seed} {problem} {mode}")
        if (problem, mode) not in taught and rng.random() < share:
            price = rng.choice(prices)
            rehearsals.append(SftRow.solved_by(rng.choice(found), price, rehearsal=True))
    return rehearsals


def _stakes(means: Mapping[str, Mapping[str, MeanOutcome]], labelled: Sequence[SftRow]) -> list[float]:
    """For each label, the utility between its problem's best mode and its worst."""
    stakes = []
    for row in labelled:
        utilities = [utility(mean.accuracy, mean.tokens, row.price) for mean in means[row.id].values()]
        stakes.append(max(utilities) - min(utilities))
    return stakes


def _with_skipped_modes(train: Sequence[Outcome]) -> dict[str, dict[str, MeanOutcome]]:
    """Adaptive collection skips a mode that cannot win. It counts as equally right, and no shorter.

    Left out, an easy problem would have no stake, and the model would learn only where to think.
    """
    usual = {
        mode: statistics.fmean(row.tokens for row in train if row.mode == mode)
        for mode in {row.mode for row in train}
    }
    means = cell_means(train)
    for cells in means.values():
        best = max(cells.values(), key=lambda cell: cell.accuracy)
        for mode in usual.keys() - cells.keys():
            cells[mode] = MeanOutcome(best.accuracy, max(usual[mode], best.tokens))
    return means


def weighted_by_stake(train: Sequence[Outcome], labelled: Sequence[SftRow]) -> list[SftRow]:
    """Weights each label by what the worst choice would lose. At each price the weights average 1."""
    stakes, by_price = _stakes(_with_skipped_modes(train), labelled), defaultdict(list)
    for row, stake in zip(labelled, stakes, strict=True):
        by_price[row.price].append(stake)
    means = {price: statistics.fmean(own) for price, own in by_price.items()}
    return [
        replace(row, weight=stake / means[row.price]) if means[row.price] else row
        for row, stake in zip(labelled, stakes, strict=True)
    ]


def thinned_by_stake(train: Sequence[Outcome], labelled: Sequence[SftRow], seed: int) -> list[SftRow]:
    """Keeps each label with a chance equal to what the worst choice would lose. The others only rehearse.

    A model that cannot tell hopeless problems from the rest learns the commonest label, which is the cheapest
    mode, though a wrong cheap reply saves little and a missed answer costs much.
    """
    rows = []
    for row, stake in zip(labelled, _stakes(cell_means(train), labelled), strict=True):
        if random.Random(f"{seed} {row.id} {row.price} stake").random() < stake:
            rows.append(row)
        elif row.solution:
            rows.append(replace(row, rehearsal=True))
    return rows


def labels_and_rows(
    train: Sequence[Outcome], prices: Sequence[float], settings: LabelSettings
) -> tuple[list[SftRow], list[SftRow]]:
    """Every label, and the rows that SFT is taught."""
    seed, min_score, labels, rows = settings.seed, settings.min_solution_score, [], []
    tables = [(prices, train)]
    if settings.shorten:
        shortened = shortened_tables(train, settings.taught_modes, prices, min_score)
        tables = [([price], table) for price, table in shortened.items()]
    for own_prices, table in tables:
        labels += (own := make_examples(table, own_prices, settings.label_rule, seed, min_score))
        if not settings.choices:
            # With no choice to learn, a row without a solution teaches nothing.
            rows += [row for row in own if row.solution]
        elif settings.label_weighting == "equal":
            rows += own
        else:
            # A native row is short, so none is dropped to save time.
            rows += (
                weighted_by_stake(table, own) if settings.is_native else thinned_by_stake(table, own, seed)
            )
        rows += make_rehearsals(table, own, settings.rehearsal, seed, min_score)
    return labels, rows


def _warn_of_missing_solutions(rows: Sequence[SftRow], modes: Iterable[str]) -> None:
    taught = [row.mode for row in rows if row.solution]
    if len(taught) < FEW_SOLUTIONS * len(rows):
        warn(
            f"only {len(taught)} of SFT's {len(rows)} rows have a correct solution. The rest train the mode "
            f"token alone, and the model may learn to repeat it. {SOLVE_MORE}"
        )
    for mode in modes:
        if mode not in taught:
            warn(
                f"SFT has no correct '{mode}' solution to learn from, so that mode will not work. {SOLVE_MORE}"
            )


def label_mix(examples: Iterable[SftRow]) -> dict[float, dict[str, float]]:
    """By price, each mode's share of the labels."""
    counts: dict[float, Counter[str]] = defaultdict(Counter)
    for example in examples:
        counts[example.price][example.mode] += 1
    return {price: {mode: n / count.total() for mode, n in count.items()} for price, count in counts.items()}


def _labels_fingerprint(
    settings: LabelSettings, outcomes: Iterable[Outcome], rows: Sequence[SftRow], headline: float
) -> str:
    caps = [mode_fingerprint(mode) for mode in settings.modes]
    train = saved_problems(RunFolder.of(settings), "train")
    problems = [(p.question, p.answer, p.system, *p.history) for p in train]
    # Tests or a rubric can change GRPO's reward and leave every label as it was.
    scorings = {each for o in outcomes if o.split == "train" and (each := (o.extra or {}).get("scored_by"))}
    # The insertions follow from the solution.
    taught = [replace(row, insertions=()).stored for row in rows]
    return long_fingerprint(taught, caps, problems, headline, *sorted(scorings))


def _still_thinking(
    unjudged: Sequence[Outcome], prices: Sequence[float], settings: LabelSettings
) -> list[SftRow]:
    """Rows that keep a native model thinking, at every price, where no task could judge its replies."""
    mode = usual_thinking_mode(settings.taught_modes).name
    replies: dict[str, str | SpooledText | None] = {}
    for outcome in unjudged:
        if outcome.split == "train" and outcome.mode == mode and not replies.get(outcome.id):
            replies[outcome.id] = unread_completion(outcome) if outcome.ending == Ending.FINISHED else None
    return [SftRow(problem, price, mode, reply) for problem, reply in replies.items() for price in prices]


def _asks_for_a_box(problem: Problem) -> bool:
    return BOX in f"{problem.system} {problem.question}"


def _in_the_asked_form(train: Sequence[Outcome], problems: Sequence[Problem]) -> list[Outcome]:
    """Takes the text from samples that lack the box which their request asks for, so that none is a target.

    A mode's instruction can crowd out the request's. The grader still finds the answer, but a client would not.
    """
    boxed = {problem.id for problem in problems if _asks_for_a_box(problem)}
    return [
        replace(row, completion=None) if row.id in boxed and BOX not in (row.completion or "") else row
        for row in train
    ]


def direct_mode(settings: ModeSettings) -> str:
    """The name of the mode that `teach_answers` teaches."""
    direct = [mode for mode in settings.taught_modes if not (mode.thinking or mode.needs_rollout)]
    if not direct:
        raise UserError("teach_answers needs a mode that answers at once, with no thinking, tools or steps.")
    return min(direct, key=lambda mode: mode.max_tokens).name


def _gold_reply(problem: Problem) -> str:
    if problem.task == "sql":
        return gold_sql_reply(problem.answer)
    return BOX + problem.answer + "}" if _asks_for_a_box(problem) else problem.answer


def _taught_answers(
    problems: Sequence[Problem], prices: Sequence[float], settings: LabelSettings
) -> list[SftRow]:
    """Rows whose whole reply is the gold answer, for the sources with `teach_answers`.

    Such rows are cheap, so a source may have far more than all the others. It is then weighted down to their
    number, or SFT would learn little else.
    """
    kept_for_grpo = {problem.id for problem in grpo_only(problems, settings.grpo_only_share)}
    for_sft = [problem for problem in problems if problem.id not in kept_for_grpo]
    taught = [problem for problem in for_sft if problem.teach_answer]
    weights = {}
    for source, count in Counter(problem.source for problem in taught).items():
        others = len(for_sft) - count
        weights[source] = max(LEAST_ANSWER_WEIGHT, others / count) if 0 < others < count else 1.0
    return [
        SftRow(
            problem.id,
            price,
            direct_mode(settings),
            _gold_reply(problem),
            weight=weights[problem.source],
            solution_weight=weights[problem.source],
        )
        for problem in taught
        for price in prices
    ]


def label_run(settings: LabelSettings, **details: Any) -> tuple[list[SftRow], Manifest]:
    """Label the run's training problems and store the result, with `details` in its stamp."""
    stage = Stage.of(RunFolder.of(settings), "label")
    outcomes = spooled_outcomes(stage.folder.outcomes)
    found, listed = {outcome.mode for outcome in outcomes}, {mode.name for mode in settings.modes}
    if not (set(settings.train_modes) or listed) <= found <= listed:
        raise UserError(
            f"the table has modes {sorted(found)} but the recipe {sorted(listed)}. Run `sys3 collect`."
        )
    names = settings.train_modes or {mode.name for mode in settings.taught_modes}
    # Their scores are placeholders, which must set neither the prices nor the labels' weights.
    unjudged = [outcome for outcome in outcomes if settings.is_native and not has_real_score(outcome.extra)]
    unjudged_ids = {outcome.id for outcome in unjudged}
    outcomes = [outcome for outcome in outcomes if outcome.mode in names and outcome.id not in unjudged_ids]
    train = [outcome for outcome in outcomes if outcome.split == "train"]
    problems = saved_problems(stage.folder, "train")
    can_train = train or any(problem.teach_answer for problem in problems)
    if unjudged and not (can_train and any(outcome.split == "test" for outcome in outcomes)):
        raise UserError(
            "no training problem or no test problem could be judged, so an adapter could not be trained and "
            "checked. Add labels or more requests, or set judge.model and judge.base_url."
        )
    if not can_train:
        raise UserError(f"{stage.folder.outcomes} has no rows in the train split.")
    prices, headline = run_prices(outcomes, settings, read_stamp(stage.folder, "label"))
    if settings.is_native and settings.has_own_instructions:
        train = _in_the_asked_form(train, problems)
    examples, taught = labels_and_rows(train, prices, settings)
    answers = _taught_answers(problems, prices, settings)
    examples += answers
    taught += _still_thinking(unjudged, prices, settings) + answers
    if not (taught or settings.choices):
        raise UserError(f"no training problem has a correct solution for SFT to learn. {SOLVE_MORE}")
    write_jsonl(stage.folder.labels, (row.stored for row in taught))
    if not settings.is_native:
        _warn_of_missing_solutions(taught, sorted(listed))
    if not settings.choices and len(taught) < FEW_SOLUTIONS * len(examples):
        cut = ", once cut for their price" if settings.shorten else ""
        warn(f"only {len(taught)} of {len(examples)} labels have a correct solution{cut}. {SOLVE_MORE}")
    wordings = {problem.id: wording_of(problem) for problem in problems}
    task = statistics.mode(wordings.get(row.id, "answer") for row in train or answers)
    stage.finish(
        _labels_fingerprint(settings, train, taught, headline),
        prices=prices,
        headline_price=headline,
        task=task,
        **details,
    )
    return examples, run_manifest(settings)


def labelled_manifest(settings: LabelSettings, folder: RunFolder) -> Manifest | None:
    """The recipe's modes and sampling, with the prices that the run was labelled at."""
    stamp = read_stamp(folder, "label")
    if not stamp:
        return None
    modes = settings.uninstructed_modes if settings.is_native else settings.modes
    taught = [mode for mode in modes if mode.name != AS_SERVED]
    own = settings.model_dump(include=set(Manifest.model_fields)) | {"modes": taught}
    labelled = {key: value for key, value in stamp.items() if key in ("prices", "headline_price", "task")}
    return Manifest.model_validate(own | labelled)


def run_manifest(settings: LabelSettings) -> Manifest:
    """What the recipe's run trains towards."""
    folder = RunFolder.of(settings)
    manifest = labelled_manifest(settings, folder)
    if manifest is None or (
        settings.prices != "auto" and tuple(sorted(set(settings.prices))) != manifest.prices
    ):
        raise UserError(
            f"{folder.path} has no labels at these prices. Run `sys3 label` with the same config."
        )
    return manifest


def read_examples(folder: RunFolder) -> list[SftRow]:
    return [SftRow(**row) for row in read_jsonl(folder.labels)]


def _require_no_insertions(table: Path, modes: Sequence[Mode], examples: Sequence[SftRow]) -> None:
    """An earlier release did not mark them, and SFT would learn to write a tool's results itself."""
    plans, solutions = {mode.name for mode in modes if mode.steps}, {row.solution for row in examples}
    for row in iter_outcomes(table):
        if row.completion in solutions and (row.mode in plans or (row.extra or {}).get("tool_calls")):
            raise UserError(
                "these labels do not mark tools' results or plans' turns. Run `sys3 collect` and `sys3 label` "
                "with the same config, which samples nothing again."
            )


def verified_examples(settings: LabelSettings) -> list[SftRow]:
    """A folder that recorded no hash of the file has the labels' fingerprint to check them by."""
    folder = RunFolder.of(settings)
    examples, stamp = read_examples(folder), read_stamp(folder, "label")
    if any(mode.needs_rollout for mode in settings.modes) and not any(row.insertions for row in examples):
        _require_no_insertions(folder.outcomes, settings.modes, examples)
    table = iter_outcomes(folder.outcomes)
    if (
        "files" not in stamp
        and _labels_fingerprint(settings, table, examples, stamp["headline_price"]) != stamp["result"]
    ):
        raise UserError(
            f"{folder.labels} is not what `sys3 label` wrote for these modes and problems. Run it again."
        )
    return examples
