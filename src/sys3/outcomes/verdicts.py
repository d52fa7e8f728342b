"""Scores the replies of a collection, against the gold answers or else against the baseline mode's replies.

A verdict that the outcome table already holds is kept while nothing behind it has changed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, islice
from pathlib import Path
from typing import Any, NamedTuple

from sys3.config.collection import CollectSettings
from sys3.core.instructions import answer_format, wording_of
from sys3.core.modes import AS_SERVED
from sys3.core.progress import warn
from sys3.errors import UserError, suggest
from sys3.grading import visible_text
from sys3.grading.agreement import majority, task_of
from sys3.grading.base import NOT_JUDGED, compared_as, named, with_reference
from sys3.grading.scorer import final_text, load_scorer
from sys3.outcomes.journal import Cell, ReplyKey
from sys3.outcomes.table import stored_rows, table_row
from sys3.rollout.scoring import answer_in, outcome_of
from sys3.types import Failure, Problem, Trajectory

SCORED_AT_ONCE = 1024
"""Replies whose text is held together."""
CONSTANT_SHARE, CONSTANT_PROBLEMS = 0.9, 8
"""A warning is given if one answer is the reference for this share of a workload of at least so many problems."""
_GRADED_FROM = ("question", "answer", "lang", "completion", "finish_reason", "grader", "scored_by")


class _Attempt(NamedTuple):
    """A reply or a probe that has no score yet."""

    cell: Cell
    key: ReplyKey
    problem: Problem
    """With the reference that this sample is compared with."""
    reply: Trajectory


class _Votes(NamedTuple):
    """The baseline's answers to one problem."""

    task: str
    """The task that read them, and that compares them."""
    answers: list[str | None]
    """One for each sample, and then the logged reply's. None where a reply gave no answer."""


def _baseline_mode(settings: CollectSettings) -> int:
    """The index of the mode named by `agreement_mode`, or `as_served`, or the last of those with the largest cap."""
    names = [mode.name for mode in settings.modes]
    chosen = settings.agreement_mode or (AS_SERVED if AS_SERVED in names else None)
    if chosen is None:
        return max(range(len(names)), key=lambda index: (settings.modes[index].max_tokens, index))
    if chosen not in names:
        raise UserError(f"agreement_mode: there is no mode '{chosen}'.{suggest(chosen, names)}")
    return names.index(chosen)


def _verdict_key(row: Mapping[str, Any], probe: Mapping[str, Any] | None = None) -> int:
    """A hash of all that the verdict on a row, or on one of its probes, depends on."""
    of_probe = [probe["characters"], probe["text"], probe["tokens"]] if probe else []
    return hash((*map(row.get, _GRADED_FROM), *of_probe))


def _stored_verdicts(table: Path) -> dict[int, tuple[float, str | None]]:
    """The score and the answer of each row and probe, by its key."""
    verdicts = {}
    for row in stored_rows(table):
        with suppress(KeyError, TypeError):
            verdicts[_verdict_key(row)] = row["correct"], row.get("extracted")
            for probe in row.get("probes", ()):
                verdicts[_verdict_key(row, probe)] = probe["correct"], probe["answer"]
    return verdicts


class Verdicts:
    """Fills in each cell's `scores`. A problem with no gold is "voted": the baseline's majority is its reference."""

    def __init__(self, settings: CollectSettings, problems: Sequence[Problem]) -> None:
        """Refuses problems that could not be scored."""
        self._settings, self._scorer = settings, load_scorer(settings)
        self._baseline = _baseline_mode(settings)
        self._scorer.check(problems)
        voted = list(filter(self.is_voted, problems))
        if settings.k < 2 and voted and not any(problem.logged_reply for problem in voted):
            raise UserError(
                "problems with no gold answer need k of 2 or more, since no sample is compared with itself."
            )
        tasks = {wording_of(problem) for problem in problems if not self._scorer.is_users(problem)}
        for task in sorted(task for task in tasks if "\\boxed" not in answer_format("en", task)):
            for mode in (mode for mode in settings.modes if "\\boxed" in mode.instruction_in("en", task)):
                warn(
                    f"mode '{mode.name}' asks for \\boxed{{}} on the task {task}. In its instruction, "
                    "{answer_format} stands for the request that suits each task."
                )
        self.by_users_code = any(map(self._scorer.is_users, problems))
        self._names_sources = len({problem.source for problem in problems}) > 1
        self._references: dict[tuple[str, int], Problem] = {}
        self._baseline_traces: dict[str, Sequence[str]] = {}
        self._has_older_votes = False
        self._inputs_of: dict[Problem, str | None] = {}

    def is_voted(self, problem: Problem) -> bool:
        return self._scorer.needs_baseline(problem)

    def _baseline_texts(self, cells: Sequence[Cell]) -> list[str | None]:
        baseline, logged = cells[self._baseline], cells[0].problem.logged_reply
        texts = [final_text(baseline.replies[number]) for number in range(self._settings.k)]
        return [*texts, visible_text(logged.text, logged.finish_reason)] if logged else texts

    def _votes(self, cells: Sequence[Cell], task: str) -> _Votes:
        problem = with_reference(cells[0].problem, "", task)
        read = self._scorer.task_of(problem).answer_in
        return _Votes(task, [text and read(problem, text) for text in self._baseline_texts(cells)])

    def _exact_votes(self, cells: Sequence[Cell]) -> _Votes | None:
        """None where the baseline's replies are prose, which no test of equality can compare."""
        problem, texts = cells[0].problem, list(filter(None, self._baseline_texts(cells)))
        if problem.task == "judge" and self._settings.judge.is_set:
            return None
        tasks = [task_of(problem, texts)]
        # After a tool's result, a reply without a call is the answer to the user, and its words matter.
        if problem.task not in ("answer", "agreement", "judge") and not problem.tool_turns:
            tasks.insert(0, problem.task)
        for task in tasks:
            votes = self._votes(cells, "agreement" if task in ("answer", "choice") else task)
            if task != "judge" and (any(votes.answers) or not texts):
                return votes
        return None

    def _is_free_text(self, problem: Problem, votes: _Votes | None) -> bool:
        """Whether it is prose, or the baseline never repeats itself, as with a summary inside JSON."""
        if votes is None or (votes.task == "agreement" and not problem.logged):
            return votes is None
        same = self._scorer.task_of(with_reference(problem, "", votes.task)).same
        pairs = list(combinations(filter(None, votes.answers), 2))
        return bool(pairs) and not any(same(problem, *pair) for pair in pairs)

    def _set_reference(self, cells: Sequence[Cell], votes: _Votes) -> None:
        """Sample n of every mode is compared with the majority of the baseline's samples other than n.

        So no reply is compared with itself, and the baseline's own score is how often it agrees with itself.
        """
        problem, k = cells[0].problem, self._settings.k
        name = votes.task if len(votes.answers) > 1 else NOT_JUDGED
        task = self._scorer.task_of(with_reference(problem, "", name))
        self._baseline_traces[problem.id] = [cells[self._baseline].replies.trace(n) for n in range(k)]
        for n in range(k):
            others = votes.answers[:n] + votes.answers[n + 1 :]
            self._references[problem.id, n] = with_reference(problem, majority(task, problem, others), name)
        voted = with_reference(problem, majority(task, problem, votes.answers), name)
        for index, cell in enumerate(cells):
            cell.problem = voted
            if name == NOT_JUDGED:
                # Placeholders, which the report leaves out. They make labels and routers keep the baseline.
                numbers = range(min(k, len(cell.replies)))
                cell.scores = dict.fromkeys(numbers, index == self._baseline)
                cell.scores |= {(n, probe.at): False for n in numbers for probe in cell.probes(n)}

    def _set_workload_references(self, name: str, workload: Sequence[Sequence[Cell]]) -> None:
        problems, exact = [cells[0].problem for cells in workload], list(map(self._exact_votes, workload))
        has_judge = self._settings.judge.is_set
        # Where the baseline cannot match itself, no mode can match it less, so a broken mode would look as good.
        if 2 * sum(map(self._is_free_text, problems, exact)) > len(workload):
            if not has_judge and problems[0].task == "agreement" and not problems[0].logged:
                raise UserError(
                    f"the task agreement compares whole answers, but most replies to {name} are free text, such "
                    f"as those to {named(problems[0])}. Set judge.model and judge.base_url to have them compared."
                )
            exact = [None] * len(workload)
        for cells, votes in zip(workload, exact, strict=True):
            self._set_reference(cells, votes or self._votes(cells, "judge" if has_judge else NOT_JUDGED))
        if None in exact and not has_judge:
            warn(
                f"{exact.count(None):,} of the {len(workload):,} problems of {name} are not judged, since their "
                "replies are free text. Set judge.model and judge.base_url to have them compared."
            )
        references = Counter(cells[0].problem.answer for cells in workload)
        ((answer, count),) = references.most_common(1)
        if answer and len(workload) >= CONSTANT_PROBLEMS and count >= CONSTANT_SHARE * len(workload):
            warn(
                f"the baseline gives one answer, {answer[:60]!r}, to {count:,} of the {len(workload):,} problems "
                f"of {name}. A model that always said so would agree with it, so agreement shows little there."
            )

    def set_references(self, voted: Iterable[Sequence[Cell]]) -> None:
        """Takes the cells of each problem that has no gold answer, once all have been sampled."""
        workloads, k = defaultdict(list), self._settings.k
        for cells in voted:
            baseline, problem = cells[self._baseline], cells[0].problem
            if len(baseline.replies) >= k:
                workloads[problem.workload or problem.source].append(cells)
                continue
            failure = Failure(f"their reference needs all {k} samples of '{baseline.mode.name}'")
            for cell in cells:
                cell.scores = dict.fromkeys(range(len(cell.replies)), failure)
        for name, workload in workloads.items():
            self._set_workload_references(repr(name[:60]) if name else "the data", workload)

    def _as_scored(self, cell: Cell, number: int) -> Problem:
        return self._references.get((cell.problem.id, number), cell.problem)

    def _answer(self, cell: Cell, reply: Trajectory) -> str | None:
        """The reply's answer, for votes."""
        problem, task = cell.problem, compared_as(cell.problem) or cell.problem.task
        if self._scorer.is_users(problem) or task == "judge" or not (text := final_text(reply)):
            return None
        if task in ("answer", "choice"):
            return answer_in(reply, problem)
        return self._scorer.task_of(problem).answer_in(problem, text)

    def _score_attempts(self, attempts: Iterator[_Attempt]) -> list[Failure]:
        failures = []
        while batch := list(islice(attempts, SCORED_AT_ONCE)):
            scores = self._scorer([(attempt.problem, attempt.reply) for attempt in batch])
            for (cell, key, _, reply), score in zip(batch, scores, strict=True):
                cell.scores[key], cell.extracted[key] = score, self._answer(cell, reply)
            failures += [score for score in scores if isinstance(score, Failure)]
        return failures

    def score(self, cells: Iterable[tuple[Cell, int]]) -> None:
        """Scores the given number of each cell's replies, and their probes."""
        wanted = [(cell, n) for cell, count in cells for n in range(min(count, len(cell.replies)))]
        self._score_attempts(
            _Attempt(cell, n, self._as_scored(cell, n), cell.replies[n])
            for cell, n in wanted
            if n not in cell.scores
        )
        failed = self._score_attempts(
            _Attempt(cell, (n, probe.at), self._as_scored(cell, n), probe.reply(cell.replies[n]))
            for cell, n in wanted
            for probe in cell.probes(n)
            if (n, probe.at) not in cell.scores and not isinstance(cell.scores[n], Failure)
        )
        if failed:
            warn(
                f"{len(failed):,} probes could not be scored, and are left out until you run the same "
                f"command again: {failed[0].reason}."
            )

    def _graded_row(self, cell: Cell, number: int, score: float) -> dict[str, Any]:
        problem, scored_as, reply = cell.problem, self._as_scored(cell, number), cell.replies[number]
        trace = cell.replies.trace(number)
        if self._has_older_votes and trace not in self._baseline_traces.get(problem.id, ()):
            scored_as = problem
        if scored_as not in self._inputs_of:
            self._inputs_of[scored_as] = self._scorer.verdict_inputs(scored_as)
        return table_row(
            outcome_of(problem, reply, score, trace),
            problem,
            source=self._names_sources and problem.source,
            grader=self._settings.grader,
            scored_by=self._inputs_of[scored_as],
            compared_as=compared_as(problem),
            extracted=cell.extracted.get(number),
            tool_calls=sum(call.ran for call in reply.calls),
            insertions=list(map(list, reply.insertions)),
        )

    def row(self, cell: Cell, number: int, score: float) -> dict[str, Any]:
        row = self._graded_row(cell, number, score)
        if cell.probing:
            row["probes"] = [
                {"at": at, "tokens": tokens, "correct": correct, "answer": cell.extracted.get((number, at))}
                | {"characters": characters, "text": text}
                for at, characters, text, tokens, _ in cell.probes(number)
                if not isinstance(correct := cell.scores[number, at], Failure)
            ]
        if prompt_tokens := cell.replies.prompt_tokens(number):
            row["prompt_tokens"] = prompt_tokens
        return row

    def reuse_stored(self, cells: Sequence[Cell], table: Path) -> None:
        """Takes over the table's verdicts, so that a newer grader makes no finished run stale."""
        kept = [] if self._settings.regrade else [c for c in cells if not self._scorer.is_users(c.problem)]
        if not kept or not (stored := _stored_verdicts(table)):
            return
        if any(cell.problem.task == "agreement" and compared_as(cell.problem) for cell in kept):
            # Tables without this column scored the other modes against the baseline's whole majority.
            self._has_older_votes = not any("compared_as" in row for row in stored_rows(table))
        for cell, number in ((each, n) for each in kept for n in range(len(each.replies))):
            row = self._graded_row(cell, number, False)
            if number not in cell.scores and (verdict := stored.get(_verdict_key(row))):
                cell.scores[number], answer = verdict
                cell.extracted[number] = answer or self._answer(cell, cell.replies[number])
            for probe in cell.probes(number):
                if verdict := stored.get(_verdict_key(row, probe._asdict())):
                    cell.scores[number, probe.at], cell.extracted[number, probe.at] = verdict
