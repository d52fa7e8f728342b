"""The vocabulary that every stage shares."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import dropwhile, takewhile
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

Split = Literal["train", "validation", "test"]

NO_MODE = "(none)"
"""The mode recorded for a trained model's reply that does not start with a mode token."""


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    PAUSE = "pause"
    """Only for a segment: the engine reached one of `Request.stop`."""


class Ending(StrEnum):
    FINISHED = "finished"
    FORCED = "forced"
    """The budget ran out, and the model answered after the cue."""
    CAP = "cap"


class Author(StrEnum):
    MODEL = "model"
    FORCED = "forced"
    TOOL = "tool"


class CallStatus(StrEnum):
    """Each value but OK is also the text that the model reads as the call's result."""

    OK = "ok"
    ERROR = "tool_error"
    TIMEOUT = "tool_timeout"
    TOO_LONG = "tool_result_too_long"
    UNKNOWN_TOOL = "unknown_tool"
    INVALID_ARGUMENT = "invalid_tool_argument"
    CALLS_SPENT = "tool_calls_spent"
    UNREAD_RESULT = "tool_result_unread"


@dataclass(frozen=True, slots=True)
class ToolCall:
    written: str
    """As the model wrote it."""
    tool: str = ""
    """The tool's name in the recipe: calculator, or file.py:function."""
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    status: CallStatus | None = None
    """None for a call that the guards have let through, until it has run."""
    result: str = ""
    """The raw result. The model reads a copy in which chat markers are broken."""

    @property
    def ran(self) -> bool:
        return self.status in (CallStatus.OK, CallStatus.ERROR, CallStatus.TIMEOUT, CallStatus.TOO_LONG)


class Message(TypedDict):
    role: str
    content: str
    tool_calls: NotRequired[list[dict[str, Any]]]
    """As OpenAI's API has them: each call's arguments are a string of JSON."""
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


@dataclass(frozen=True, slots=True)
class LoggedReply:
    """What the user's server answered. It is a sample of the baseline, and never a gold answer."""

    text: str
    """With any thinking in <think> tags, and any calls as `tool_call_text` writes them."""
    tokens: int | None = None
    prompt_tokens: int | None = None
    finish_reason: FinishReason = FinishReason.STOP


def tool_call_text(name: str, arguments: Any) -> str:
    """A call that a server has parsed, as text. Stored replies then look alike on every engine."""
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    question: str
    answer: str
    split: Split | None = None
    lang: str = "en"
    system: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The source row as read, for custom graders."""
    task: str = "answer"
    """A name in TASKS, or a user's function. For choice, `question` ends in options such as "A. text" and `answer`
    is a letter. For tasks such as json or code, `answer` is the row's reference as written, or empty."""
    source: str = field(default="", compare=False)
    """A short name for where it came from."""
    history: tuple[Message, ...] = field(default=(), hash=False)
    """The turns between the system prompt and `question`."""
    tool_turns: tuple[Message, ...] = field(default=(), hash=False)
    """The turns after `question`: the model's earlier calls, and their results."""
    tools: tuple[Mapping[str, Any], ...] = field(default=(), hash=False)
    response_format: Mapping[str, Any] | None = field(default=None, hash=False)
    """`tools` and `response_format` are as OpenAI's API has them."""
    sampling: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The request's own temperature, top_p, stop, tool_choice and the like. They override the recipe's."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The request's own chat_template_kwargs."""
    logged: bool = False
    """It is a request from a log, so sys3 adds no built-in instruction or answer format to it."""
    logged_reply: LoggedReply | None = field(default=None, compare=False, repr=False)
    workload: str = field(default="", compare=False)
    """The name of the traffic that it belongs to: by default, its system prompt, tools and schema."""
    weight: float = field(default=1.0, compare=False)
    """How many requests of the real traffic it stands for."""
    teach_answer: bool = field(default=False, compare=False)
    """It is a training problem that is not collected, since SFT is taught `answer` as its whole reply."""

    @property
    def messages(self) -> list[Message]:
        system = [Message(role="system", content=self.system)] if self.system else []
        return [*system, *self.history, Message(role="user", content=self.question), *self.tool_turns]


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of a reply with one author."""

    text: str
    """Mode tokens and think tags are kept; the end token is not."""
    tokens: int
    """Its cost: every token of it, hidden reasoning and the end token included, and its `fee`."""
    finish_reason: FinishReason | None = None
    author: Author = Author.MODEL
    ids: Sequence[int] | None = field(default=None, compare=False, repr=False)
    prompt_ids: Sequence[int] | None = field(default=None, compare=False, repr=False)
    """All that the model read before this segment. Ids and log-probabilities are None if the engine gives none."""
    logprobs: Sequence[float | None] | None = field(default=None, compare=False, repr=False)
    prompt_tokens: int = field(default=0, compare=False, repr=False)
    details: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """A server's `logprobs` and `prompt_logprobs`, for a client of the gateway that asked for them."""
    call: ToolCall | None = None
    """The call whose result this segment is."""
    fee: int = 0
    """The tool's stated cost, which takes no room under a mode's cap."""
    opens_turn: bool = False
    """It ends the model's turn and opens its next: a plan's next step, or a result in the template's format."""

    @property
    def shown(self) -> str:
        """The text to show a user, without the chat template's markers."""
        return "\n\n" if self.opens_turn else self.text


Reply = Segment
"""The public name of a segment."""


class Insertion(NamedTuple):
    """The characters of a completion that are a tool's result, or the turn that asks for a plan's next step."""

    start: int
    end: int
    author: Author


@dataclass(frozen=True, slots=True)
class Trajectory:
    """A reply, whole or so far."""

    segments: tuple[Segment, ...] = ()
    mode: str | None = None
    """None if a trained model has not opened with a mode token."""
    ending: Ending | None = None

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @property
    def completion(self) -> str:
        """The text after the mode token."""
        return self.text.removeprefix(mode_token(self.mode) if self.mode else "")

    @property
    def last_turn(self) -> str:
        """The part of the completion that holds the answer: all of it, unless a later turn was opened."""
        turn = [*takewhile(lambda segment: not segment.opens_turn, reversed(self.segments))]
        return self.completion if len(turn) == len(self.segments) else "".join(s.text for s in turn[::-1])

    @property
    def insertions(self) -> list[Insertion]:
        """The spans that SFT never trains on. A cue is not one, since the model must learn to write it."""
        found, start = [], len(self.completion) - len(self.text)
        for segment in self.segments:
            if segment.author == Author.TOOL or segment.opens_turn:
                found.append(Insertion(start, start + len(segment.text), segment.author))
            start += len(segment.text)
        return found

    @property
    def tokens(self) -> int:
        """Its cost. Forced tokens and tools' results are charged like sampled ones."""
        return sum(segment.tokens for segment in self.segments)

    @property
    def fees(self) -> int:
        return sum(segment.fee for segment in self.segments)

    @property
    def calls(self) -> list[ToolCall]:
        """Every tool call, refused calls included."""
        return [segment.call for segment in self.segments if segment.call]

    @property
    def finish_reason(self) -> FinishReason:
        return FinishReason.LENGTH if self.ending == Ending.CAP else FinishReason.STOP

    @property
    def after_prompt(self) -> tuple[Segment, ...]:
        """The segments from the first that the model wrote. A forced head before it counts as prompt."""
        return tuple(dropwhile(lambda segment: segment.author != Author.MODEL, self.segments))

    @property
    def ids(self) -> list[int]:
        return [token for segment in self.after_prompt for token in segment.ids or ()]

    @property
    def loss_mask(self) -> list[int]:
        """1 for each of `ids` that the model wrote."""
        return [
            int(segment.author == Author.MODEL) for segment in self.after_prompt for _ in segment.ids or ()
        ]


def mode_token(name: str) -> str:
    return f"<mode:{name}>"


@dataclass(frozen=True, slots=True)
class Request:
    """Asks an engine for `n` continuations of one chat's reply. The engine applies the chat template."""

    messages: Sequence[Message]
    max_tokens: int
    n: int = 1
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    so_far: Trajectory = Trajectory()
    seed: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The sampling parameters that differ from the engine's own."""
    max_tokens_after: Mapping[str, int] = field(default_factory=dict)
    """A lower limit for a sample that opens with one of these mode tokens."""
    may_continue: bool = False
    """A later request may go on from the sample, so its token ids are wanted."""
    raw_prompt: str | Sequence[int] | None = None
    """Text or token ids that the model reads in place of the chat, with no template."""
    stop: Sequence[str] = ()
    """The engine pauses with the token that completes one of these, which the text keeps. It may pause sooner."""
    aside: bool = False
    """True for a probe. The rollout may drop the sample and the cue before it, so they are not streamed yet."""
    tools: Sequence[Mapping[str, Any]] = ()
    """The caller's own tools. The model may call them, and the caller runs them."""
    response_format: Mapping[str, Any] | None = None

    def limit_for(self, text: str) -> int:
        return next(
            (n for token, n in self.max_tokens_after.items() if text.startswith(token)), self.max_tokens
        )

    @property
    def known_prompt_ids(self) -> list[int] | None:
        """The chat and the reply so far, as sampled: text can split into other tokens when it is read again."""
        written = self.so_far.after_prompt
        if self.raw_prompt and not isinstance(self.raw_prompt, str):
            return [*self.raw_prompt, *self.so_far.ids]
        if not written or written[0].prompt_ids is None or any(segment.ids is None for segment in written):
            return None
        return [*written[0].prompt_ids, *self.so_far.ids]


class Cause(StrEnum):
    BAD_PROMPT = "bad_prompt"
    STATUS = "status"
    """The server answered with an error status."""
    UNREACHABLE = "unreachable"
    TIMEOUT = "timeout"
    BROKEN = "broken"
    """The connection dropped, or the reply was garbled."""
    UNUSABLE = "unusable"
    """Trying again would not help."""
    ABANDONED = "abandoned"
    """The listener wanted no more."""


@dataclass(frozen=True, slots=True)
class Failure:
    """What an engine or a scorer could not do: a missing cell, never a wrong answer."""

    reason: str
    cause: Cause = Cause.UNUSABLE
    status: int = 0
    code: str | None = None
    retry_after: float = 0.0
    text: str = ""
    """What had been generated before the failure."""
    tokens: int | None = 0
    """The cost of `text`, or None if that is unknown."""


@dataclass(frozen=True, slots=True)
class Probe:
    """What a forced answer gave after `at` tokens of a trace, and the `tokens` that this answer took."""

    at: int
    tokens: float
    correct: float
    answer: str | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """One sample of one problem in one mode: a row of the outcome table."""

    id: str
    mode: str
    correct: float
    """True or False, or a score between 0 and 1."""
    tokens: float
    question: str | None = None
    answer: str | None = None
    split: Split | None = None
    completion: str | None = None
    finish_reason: str | None = None
    extra: Mapping[str, Any] | None = None
    """The row's other columns."""
    ending: str | None = None
    """finished, forced (the answer cue was appended at the budget) or cap."""
    trace: str | None = None
    """Equal on the rows of one problem that were cut from one sampled trace."""
    probes: Sequence[Probe] | None = None
    """In order of `at`."""
    extracted: str | None = None
    """The answer that the reply gave, for votes."""
    prompt_tokens: float | None = None
    """The length of the prompt that this mode was asked with."""


@dataclass(frozen=True, slots=True)
class CheckpointOutcomes:
    """A trained model's graded replies to held-out problems, keyed by the price in the prompt."""

    name: str
    free: Mapping[float, Sequence[Outcome]]
    """The model chose; `mode` is its choice or NO_MODE."""
    forced: Mapping[float, Sequence[Outcome]]
    """Every mode forced in turn. Holds at least the headline price."""
    validation_step: int | None = None
    """The GRPO step whose validation figures describe these weights. The SFT model is step 0."""
    adapter_price: float | None = None
    """For a model that ships as an adapter: the one price that the adapter serves."""
    further_modes: Sequence[str] = ()
    """Modes that its replies may have even if the outcome table lacks them."""
