"""A rollout under a stop rule: at set points it asks for an answer, then keeps that or reasons on.

Asking is called a probe. A probe that is not kept is removed from the text, but its cost stays in the trajectory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import takewhile
from typing import Any

import numpy as np

from sys3.core.modes import Mode
from sys3.core.settings import Settings
from sys3.rollout.machine import Cues, Rollout
from sys3.rollout.scoring import answer_in
from sys3.types import Author, FinishReason, Problem, Request, Segment, ToolCall, Trajectory

NO_ANSWER = -1


def answer_signs(probed: np.ndarray, answers: np.ndarray) -> list[np.ndarray]:
    """The features from which a stop rule predicts whether the latest answer will stand.

    Both arguments have the shape (traces, points), and equal answers have equal numbers. For each point, returns
    one row for each trace probed there. The row says how long the answer has held, how many answers there have
    been, what share of the probes gave this answer, and whether it is missing.
    """
    count = len(answers)
    last, held, distinct, signs = np.full(count, NO_ANSWER), np.zeros(count), np.zeros(count), []
    for point, here in enumerate(probed.T):
        answer, read = answers[here, point], probed[here, : point + 1]
        given = (read & (answers[here, : point + 1] == answer[:, None])).sum(axis=1)
        held[here] = np.where((answer == last[here]) & (answer != NO_ANSWER), held[here] + 1, 1)
        distinct[here] += given == 1
        last[here] = answer
        steady = [1 / held[here], np.log(held[here]), np.log(distinct[here]), given / read.sum(axis=1)]
        signs.append(np.column_stack([*steady, answer == NO_ANSWER]))
    return signs


class StopRule(Settings):
    """A stop rule, fitted for one price. Each tuple has one entry per point. With no points, the rule never stops."""

    mode: str
    points: tuple[int, ...] = ()
    slopes: tuple[tuple[float, ...], ...] = ()
    """Empty for a fixed budget, which stops whatever the answer."""
    intercepts: tuple[float, ...] = ()
    probe_tokens: int = 0
    """The most that one probe may cost, with its cue."""

    @property
    def most_probe_tokens(self) -> int:
        return len(self.points) * self.probe_tokens

    def probing(self, mode: Mode, at: int) -> Mode:
        """A probe is the mode with the point as its budget."""
        return mode.model_copy(update={"budget": at, "max_tokens": at + self.probe_tokens})

    def stops(self, answers: Sequence[str | None]) -> bool:
        """Whether to stop with the last answer, given the answers of all probes so far."""
        if not self.slopes:
            return True
        numbers = np.array([[NO_ANSWER if each is None else answers.index(each) for each in answers]])
        (signs,), point = answer_signs(np.ones(numbers.shape, bool), numbers)[-1], len(answers) - 1
        return bool(signs @ self.slopes[point] + self.intercepts[point] > 0)


@dataclass(frozen=True, slots=True)
class _DiscardedProbe(Segment):
    answer: str | None = None


def _discarded(so_far: Trajectory) -> list[_DiscardedProbe]:
    return [segment for segment in so_far.segments if isinstance(segment, _DiscardedProbe)]


def _written(so_far: Trajectory) -> Trajectory:
    return replace(so_far, segments=tuple(s for s in so_far.segments if not isinstance(s, _DiscardedProbe)))


def _caught_up(so_far: Trajectory, written: Trajectory) -> Trajectory:
    """Appends to `so_far` the new segments of `written`, which holds no discarded probes."""
    return replace(written, segments=so_far.segments + written.segments[len(_written(so_far).segments) :])


def _before_cue(so_far: Trajectory) -> Trajectory:
    return Trajectory(tuple(takewhile(lambda s: s.author != Author.FORCED, so_far.segments)), so_far.mode)


def _is_cued_at(written: Trajectory, at: int) -> bool:
    return _before_cue(written).tokens == at < written.tokens


def _values(rollout: Rollout) -> dict[str, Any]:
    return {field.name: getattr(rollout, field.name) for field in fields(Rollout)}


@dataclass(frozen=True, kw_only=True)
class StoppingRollout(Rollout):
    """The rollout of an untrained model in one mode, which has no tools or steps."""

    rule: StopRule
    problem: Problem

    @property
    def longest(self) -> int:
        return min(self._unlimited, self.max_tokens or self._unlimited)

    @property
    def _unlimited(self) -> int:
        return self.modes[0].max_tokens + self.rule.most_probe_tokens

    @property
    def cue_texts(self) -> set[str]:
        return {self.modes[0].cue_in(self.lang, self.task)}

    def step(self, so_far: Trajectory, cues: Cues) -> tuple[Trajectory, Request | ToolCall | None]:
        if so_far.ending:
            return so_far, None
        written, at = _written(so_far), self._next_point(so_far)
        if at is not None and written.tokens >= at:
            cued, request = self._plain(so_far, at).step(written, cues)
            # A reply that has begun its answer gets no cue, and goes on undisturbed.
            if isinstance(request, Request) and _is_cued_at(cued, at):
                so_far = _caught_up(so_far, cued)
                return so_far, replace(request, so_far=so_far, aside=True)
        written, request = self._plain(so_far).step(written, cues)
        so_far = _caught_up(so_far, written)
        if not isinstance(request, Request):
            return so_far, request
        if at is not None and 0 < at - written.tokens < request.max_tokens:
            request = replace(request, max_tokens=at - written.tokens, may_continue=True)
        return so_far, replace(request, so_far=so_far)

    def extended(self, so_far: Trajectory, request: Request, segment: Segment) -> Trajectory:
        written, at = _written(so_far), self._next_point(so_far)
        if at is None or not _is_cued_at(written, at):
            return _caught_up(so_far, self._plain(so_far).extended(written, request, segment))
        probing = self._plain(so_far, at)
        written = probing.extended(written, request, segment)
        if written.tokens >= probing.longest:
            written, _ = probing.step(written, {})
        probed = _caught_up(so_far, written)
        return self._kept_or_discarded(probed, at) if probed.ending else probed

    def _kept_or_discarded(self, probed: Trajectory, at: int) -> Trajectory:
        answer = answer_in(probed, self.problem)
        before = _before_cue(probed)
        cost = _DiscardedProbe("", probed.tokens - before.tokens, FinishReason.LENGTH, ids=(), answer=answer)
        resumed = replace(before, segments=(*before.segments, cost))
        is_last_chance = self._last_chance(resumed) <= at
        return (
            probed if is_last_chance or self.rule.stops([p.answer for p in _discarded(resumed)]) else resumed
        )

    def _left(self, so_far: Trajectory) -> int:
        return self.longest - sum(probe.tokens for probe in _discarded(so_far))

    def _last_chance(self, so_far: Trajectory) -> int:
        """The latest point at which a caller's lower limit leaves room to answer."""
        is_limited = self.longest < self._unlimited
        return max(self._left(so_far) - self.rule.probe_tokens, 1) if is_limited else self._unlimited

    def _next_point(self, so_far: Trajectory) -> int | None:
        """Where to probe next. None after the last point, and from the mode's own budget on."""
        at = min([*self.rule.points[len(_discarded(so_far)) :], self._last_chance(so_far)])
        return at if at < (self.modes[0].budget or self.modes[0].max_tokens) else None

    def _plain(self, so_far: Trajectory, at: int | None = None) -> Rollout:
        """The ordinary rollout of the reply, or of the probe `at` a point, within the tokens that are left."""
        modes = self.modes if at is None else [self.rule.probing(self.modes[0], at)]
        return replace(Rollout(**_values(self)), modes=modes, max_tokens=self._left(so_far))


def under_rule(rollout: Rollout, rule: StopRule, problem: Problem) -> Rollout:
    """Adds the rule to `rollout`, which must come from `Rollout.instructed` in the rule's mode."""
    return StoppingRollout(**_values(rollout), rule=rule, problem=problem) if rule.points else rollout
