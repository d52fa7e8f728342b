"""The rollout: given a trajectory so far, ask for a generation or end. It does no I/O.

Nothing else builds a request, counts a cost or decides that a reply is over.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any

from sys3.core.errors import UserError
from sys3.core.instructions import BUILT_IN_CUES
from sys3.core.modes import END_OF_THINKING, Mode
from sys3.core.prompts import instructed_chat
from sys3.core.types import Author, Ending, FinishReason, Message, Problem, Request, Segment, Trajectory

Cues = Mapping[str, Segment]
"""Each cue's text, as the engine's tokens."""


@dataclass(frozen=True)
class Rollout:
    messages: Sequence[Message]
    template_kwargs: Mapping[str, Any]
    modes: Sequence[Mode]
    """The one mode that was asked for, or those that the model chooses among."""
    opening: Trajectory
    """Empty, or a forced mode token. It names the mode unless the model is to choose."""
    lang: str = "en"
    mode_tokens: int = 1
    """0 for an untrained model, which has none."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Overrides the engine's and the mode's."""
    max_tokens: int | None = None
    """A caller's own limit on the cost."""
    stock: bool = False
    """As stock vLLM serves it: no cue, no sampling by mode, and only the longest cap stops it."""
    task: str = "answer"
    """With `lang`, it picks the built-in cue."""

    @classmethod
    def instructed(cls, problem: Problem, mode: Mode) -> "Rollout":
        """Of an untrained model."""
        kwargs = {"enable_thinking": mode.thinking}
        return cls(
            instructed_chat(problem, mode),
            kwargs,
            [mode],
            Trajectory(mode=mode.name),
            problem.lang,
            0,
            task=problem.task,
        )

    @classmethod
    def priced(
        cls,
        messages: Sequence[Message],
        price: float,
        modes: Sequence[Mode],
        forced: Mode | None = None,
        **more: Any,
    ) -> "Rollout":
        """Of a trained model, which chooses among `modes` unless one is `forced`."""
        if forced is None:
            return cls(messages, {"price": price}, modes, Trajectory(), **more)
        opening = Trajectory((Segment(forced.token, 1, author=Author.FORCED),), forced.name)
        return cls(messages, {"price": price}, [forced], opening, **more)

    @property
    def prompt(self) -> Request:
        """A request with the prompt that the model first reads."""
        return Request(self.messages, self.longest, 1, self.template_kwargs, self.opening)

    @property
    def longest(self) -> int:
        """The most that it can cost."""
        cap = self.mode_tokens + max(mode.max_tokens for mode in self.modes)
        return min(cap, self.max_tokens or cap)

    @property
    def cue_texts(self) -> set[str]:
        return {mode.cue_in(self.lang, self.task) for mode in self.modes if mode.budget and not self.stock}

    def step(self, so_far: Trajectory, cues: Cues) -> tuple[Trajectory, Request | None]:
        """The trajectory, with the cue if that is due, and what to generate next. With no request, it has ended."""
        mode = self._mode_of(so_far)
        if so_far.ending or so_far.tokens >= self._cap(mode):
            return self._ended(so_far), None
        pause = self._pause(mode, so_far, cues) if so_far.tokens or mode else self._first_pause(cues)
        if mode and pause <= so_far.tokens:
            return self.step(
                replace(so_far, segments=(*so_far.segments, cues[mode.cue_in(self.lang, self.task)])), cues
            )
        choosing = not so_far.tokens and not mode
        return so_far, Request(
            self.messages,
            pause - so_far.tokens,
            template_kwargs=self.template_kwargs,
            so_far=so_far,
            sampling=self._sampling(mode),
            max_tokens_after={m.token: self._cap(m) for m in self.modes if choosing and self._cap(m) < pause},
            may_continue=pause < self._cap(mode),
        )

    def extended(self, so_far: Trajectory, request: Request, segment: Segment) -> Trajectory:
        """With the engine's reply to `request`, which may have asked for fewer tokens than `step` did."""
        longer = self._with((*so_far.segments, segment))
        # An engine that stops short of what was asked has run out of context.
        is_last = segment.finish_reason == FinishReason.STOP or segment.tokens != request.limit_for(
            segment.text
        )
        return self._ended(longer) if is_last else longer

    def recalled(
        self, text: str, tokens: int, finish_reason: str, parts: Sequence[Sequence[Any]] = ()
    ) -> Trajectory:
        """The trajectory of which `record` gave these values."""
        segments, start = [*self.opening.segments], 0
        for author, characters, cost in parts or [(Author.MODEL, len(text), tokens)]:
            segments.append(Segment(text[start : start + characters], cost, author=Author(author)))
            start += characters
        segments[-1] = replace(segments[-1], finish_reason=FinishReason(finish_reason))
        return self._ended(self._with(tuple(segments)))

    def as_far_as_stock(self, trajectory: Trajectory) -> Trajectory:
        """What stock vLLM would have written alike. It has no ending if the rollout stepped in."""
        mode = self._mode_of(trajectory)
        if mode and mode.sampling:
            return Trajectory((Segment(mode.token, 1),), mode.name)
        own = tuple(takewhile(lambda segment: segment.author == Author.MODEL, trajectory.segments))
        stopped = own[-1].finish_reason != FinishReason.STOP and trajectory.tokens < self.longest
        return Trajectory(own, trajectory.mode) if stopped or own != trajectory.segments else trajectory

    def _with(self, segments: tuple[Segment, ...]) -> Trajectory:
        chosen = next((mode.name for mode in self.modes if segments[0].text.startswith(mode.token)), None)
        return Trajectory(segments, self.opening.mode or chosen)

    def _mode_of(self, trajectory: Trajectory) -> Mode | None:
        return next((mode for mode in self.modes if mode.name == trajectory.mode), None)

    def _cap(self, mode: Mode | None) -> int:
        return (
            min(self.mode_tokens + mode.max_tokens, self.longest) if mode and not self.stock else self.longest
        )

    def _sampling(self, mode: Mode | None) -> dict[str, Any]:
        return {**(mode.sampling if mode and not self.stock else {}), **self.sampling}

    def _pause(self, mode: Mode | None, so_far: Trajectory, cues: Cues) -> int:
        """The cost at which the cue falls due, or else the cap."""
        cap = self._cap(mode)
        if mode is None or mode.budget is None or self.stock:
            return cap
        cue = cues[mode.cue_in(self.lang, self.task)]
        # A caller's lower limit comes out of the reasoning, so that the answer keeps its room.
        due = max(self.mode_tokens + 1, cap - (mode.max_tokens - mode.budget))
        is_answering = (END_OF_THINKING if mode.thinking else cue.text.strip()) in so_far.text
        return cap if is_answering or due + cue.tokens >= cap else due

    def _first_pause(self, cues: Cues) -> int:
        """While the mode is unknown, go no further than any mode's cue or own sampling allows."""
        if any(self._sampling(mode) != self._sampling(None) for mode in self.modes):
            return 1
        pauses = [(self._pause(mode, self.opening, cues), self._cap(mode)) for mode in self.modes]
        return min((pause for pause, cap in pauses if pause < cap), default=self.longest)

    def _ended(self, trajectory: Trajectory) -> Trajectory:
        mode = self._mode_of(trajectory)
        too_long = mode is not None and trajectory.tokens > self.mode_tokens + mode.max_tokens
        if too_long or trajectory.segments[-1].finish_reason != FinishReason.STOP:
            return replace(trajectory, ending=Ending.CAP)
        cued = any(segment.author == Author.FORCED for segment in trajectory.after_prompt)
        return replace(trajectory, ending=Ending.FORCED if cued else Ending.FINISHED)


def check_room(modes: Iterable[Mode], cues: Cues) -> None:
    """Refuse a mode whose every forced answer would be cut off."""
    for mode in modes:
        texts = {text for task in BUILT_IN_CUES for text in mode.cue_by_language(task).values()}
        for cue in (cues[text] for text in sorted(texts) if text in cues):
            if mode.budget and mode.budget + cue.tokens + 2 > mode.max_tokens:
                raise UserError(
                    f"mode '{mode.name}' has no room to answer: its budget of {mode.budget} and its cue of "
                    f"{cue.tokens} tokens fill its max_tokens of {mode.max_tokens}. Raise max_tokens."
                )


def record(trajectory: Trajectory) -> dict[str, Any]:
    """A trajectory as it is stored: raw, without its ids and without a forced mode token."""
    written = Trajectory(trajectory.after_prompt)
    values = {
        "text": written.text,
        "tokens": written.tokens,
        "finish_reason": written.segments[-1].finish_reason,
    }
    runs = [(author, Trajectory(tuple(run))) for author, run in groupby(written.segments, lambda s: s.author)]
    parts = [(author, len(run.text), run.tokens) for author, run in runs]
    return values | ({"parts": parts} if len(parts) > 1 else {})
