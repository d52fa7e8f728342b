"""The steps that the gateway logs.

The steps are the gateway's own, and have nothing to do with the model's thinking. A request logs these:

    Think      sets the request's price
    Act        reserves tokens for one call of the model. Any ToolUse and ToolResult steps come next
    Observe    records the reply, and charges for it
    Reflect    ends the request, or under think-or-answer names the mode of another Act

Logs must open in every later release: add fields with defaults, and never rename or remove one.
"""

from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter

from sys3.core.manifest import Manifest
from sys3.rollout.stopping import StopRule
from sys3.serving.estimates import Estimates
from sys3.types import CallStatus, Ending, FinishReason

GRADER_VERSION = 3
"""Raise this when answers are extracted or compared differently. Replay trusts the stored votes of other versions."""


class StopReason(StrEnum):
    SINGLE_PASS = "single_pass"
    NO_GAIN = "no_gain"
    NO_OPTIONS = "no_options"
    BUDGET = "budget"
    MAX_TOKENS = "max_tokens"
    UPSTREAM_ERROR = "upstream_error"
    DISCONNECTED = "disconnected"
    INTERRUPTED = "interrupted"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())


class RoutingPolicy(Record):
    """The policy in front of an untrained model."""

    policy: str
    rules: tuple[StopRule, ...]
    """One for each of the manifest's prices. A router has none."""
    budgets: dict[str, StopRule] = Field(default_factory=dict)
    """The router's choices that are a mode under a budget. Their names look like think@512."""


class Setup(Record):
    """All that a gateway's decisions depend on, besides the steps themselves."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    model_version: str
    manifest: Manifest = Field(validation_alias="regulator", serialization_alias="regulator")
    """Stored logs call the manifest `regulator`."""
    estimates: Estimates | None
    rho: float
    target_tokens: float | None
    tool_schemas: dict[str, dict[str, Any]] = Field(default_factory=dict)
    route: RoutingPolicy | None = None
    grader_version: int = 1


class Ask(Record):
    """The part of a request that decisions depend on."""

    price: float | None = None
    mode: str | None = None
    max_tokens: int | None = None
    think_or_answer: bool = False
    lang: str = "en"
    """Decides whether 1.250 and 1250 are one answer."""
    answer_tokens: int = 0
    """Room beyond the mode's cap, for a schema's answer or a client's tool call. For another model, its whole cap."""
    other_model: str | None = None
    """The name of the requested model, if that is one of the upstream's other models."""
    predictions: dict[str, tuple[float, float]] | None = None
    """A router's predicted success and tokens for each mode. Empty under a stop rule, and None with no routing."""


class Grant(Record):
    kind: Literal["grant"] = "grant"
    tokens: PositiveInt


class Target(Record):
    """Sets a key's own target of tokens per request. None restores the gateway's target."""

    kind: Literal["target"] = "target"
    tokens: PositiveFloat | None


class Think(Record):
    kind: Literal["think"] = "think"
    setup: str
    model_version: str
    ask: Ask
    target: float | None
    rho: float
    draw: float
    """A uniform random number, which picks between two adjacent trained prices."""
    price: float
    trained_price: float
    """The nearest trained price, which is what the model is shown."""
    prompt: dict[str, Any] | None = None
    """The messages and sampling parameters, unless storing text is off."""


class Act(Record):
    kind: Literal["act"] = "act"
    mode: str | None
    """None lets the model choose."""
    tokens: NonNegativeInt
    """The reservation: the most that the call can cost."""
    refused: StopReason | None = None


class ToolUse(Record):
    """A call that the model wrote, stored before the tool runs."""

    kind: Literal["tool_call"] = "tool_call"
    mode: str
    step: NonNegativeInt
    """The step of the mode's plan, counted from 0."""
    tool: str
    written: str | None
    arguments: dict[str, Any] | None
    """Like `written`, None under --store_text false."""
    refused: CallStatus | None
    fee: NonNegativeInt
    spent: NonNegativeInt
    """The act's cost before this call."""
    at: NonNegativeInt
    """The length of the reply's text at the end of the call."""
    unread: bool
    """True if the model has written nothing since the previous call's result."""


class ToolResult(Record):
    """What a tool returned, stored before the model reads it."""

    kind: Literal["tool_result"] = "tool_result"
    status: CallStatus
    text: str | None


class Observe(Record):
    kind: Literal["observe"] = "observe"
    text: str | None
    tokens: NonNegativeInt | None
    """As the model's server counted them, plus a forced mode token. None if it gave no count."""
    finish_reason: FinishReason | None
    error: StopReason | None
    released: NonNegativeInt
    """The act's reservation, which this step gives back."""
    charged: NonNegativeInt
    ending: Ending | None = None
    last_turn: NonNegativeInt = 0
    """Where in `text` the turn that answers begins."""


class Reflect(Record):
    kind: Literal["reflect"] = "reflect"
    mode: str | None
    vote: NonNegativeInt | None
    """The reply's answer, numbered as answers first appear in this request."""
    gains: dict[str, float]
    next_mode: str | None
    stop: StopReason | None
    best_call: int | None
    """The call, counted from 0, whose reply is the answer so far."""
    tokens: NonNegativeInt
    """The request's cost so far."""
    trained_price: float


Step = Grant | Target | Think | Act | ToolUse | ToolResult | Observe | Reflect
STEP: TypeAdapter[Step] = TypeAdapter(Annotated[Step, Field(discriminator="kind")])
