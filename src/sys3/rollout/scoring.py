"""Turns trajectories into outcomes. The table, GRPO's reward, validation and the report all come through here."""

from collections.abc import Sequence

from sys3.core.progress import warn
from sys3.grading import extract_answer
from sys3.grading.answers.comparison import plainly_spelt
from sys3.grading.scorer import Scorer
from sys3.types import NO_MODE, Failure, Outcome, Problem, Trajectory


def outcome_of(problem: Problem, trajectory: Trajectory, correct: float, trace: str | None = None) -> Outcome:
    return Outcome(
        id=problem.id,
        mode=trajectory.mode or NO_MODE,
        correct=bool(correct) if correct in (0, 1) else correct,
        tokens=trajectory.tokens,
        question=problem.question,
        answer=problem.answer,
        split=problem.split,
        completion=trajectory.completion,
        finish_reason=trajectory.finish_reason.value,
        ending=trajectory.ending and trajectory.ending.value,
        trace=trace,
    )


def answer_in(reply: Trajectory, problem: Problem) -> str | None:
    """The reply's answer, found with no gold answer. Stop rules compare texts, so $1,000.00 is spelt 1000."""
    if problem.task not in ("answer", "choice", "agreement"):
        return None
    task = "choice" if problem.task == "choice" else "answer"
    found = extract_answer(
        reply.completion, problem.lang, reply.finish_reason, question=problem.question, task=task
    )
    return plainly_spelt(found or "", problem.lang) or None


def mostly_unscored(outcomes: Sequence[Outcome | None]) -> bool:
    """Whether most replies failed to be scored. The remainder is then biased, as cut-off replies never fail."""
    return 2 * outcomes.count(None) > len(outcomes)


def scored_outcomes(scorer: Scorer, replies: Sequence[tuple[Problem, Trajectory]]) -> list[Outcome | None]:
    """Scores each reply. Where the scorer fails, the outcome is None and a warning is given."""
    scores = scorer(replies)
    if failed := [score for score in scores if isinstance(score, Failure)]:
        warn(
            f"{len(failed):,} of {len(scores):,} replies could not be scored, and are left out, not counted "
            f"as wrong: {failed[0].reason}."
        )
    return [
        None if isinstance(score, Failure) else outcome_of(problem, trajectory, score)
        for (problem, trajectory), score in zip(replies, scores, strict=True)
    ]
