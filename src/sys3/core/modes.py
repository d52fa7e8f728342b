"""Modes are data: a name, a cap, perhaps a budget, tools or steps, and the prompt that draws the mode."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    field_validator,
    model_serializer,
    model_validator,
)

from sys3.core.chat_format import CallMarkers, ChatFormat
from sys3.core.instructions import (
    ANSWER_FORMAT,
    BUILT_IN_MODES,
    answer_format,
    built_in_cues,
    built_in_instructions,
    how_to_call,
)
from sys3.core.settings import OneOrMore, Settings
from sys3.core.thinking import END_OF_THINKING
from sys3.core.tools import ToolSettings
from sys3.errors import suggest
from sys3.types import mode_token

AS_SERVED = "as_served"
"""The mode that leaves the base model to itself. It is a native run's baseline, and is never taught."""
NO_THINK = "no_think"
"""What an audit, and a run that lists no modes, call the mode that has thinking off."""
DEFAULT_TOOL_CALLS = 4
TURN_TOKENS = 16
"""Room for a chat template's markers around a user's turn."""


def budget_for_cap(max_tokens: int) -> int:
    """The budget of a mode that should think as long as it can. The last eighth of the cap is for the answer."""
    return max_tokens * 7 // 8


def _in_language(text: str | Mapping[str, str], lang: str) -> str:
    """The text in `lang`, or else in the first language listed."""
    return text if isinstance(text, str) else text.get(lang, next(iter(text.values())))


LOWEST_TEMPERATURE = 1e-10
"""Dividing by much less overflows the logits."""


def _usable(temperature: float) -> float:
    if 0 < temperature < LOWEST_TEMPERATURE:
        raise ValueError(f"must be 0, for greedy decoding, or at least {LOWEST_TEMPERATURE:g}")
    return temperature


Temperature = Annotated[NonNegativeFloat, AfterValidator(_usable)]


class Sampling(Settings):
    temperature: Temperature = 0.7
    """For collection, evaluation and the export. GRPO rollouts have their own, grpo.temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling; 1 turns it off."""
    top_k: NonNegativeInt = 0
    """Top-k sampling; 0 turns it off."""


class WorkedExample(Settings):
    question: str
    reply: str


class NativeHead(Settings):
    """The text with which a reply in the native format chooses its mode. Stored, so rollouts need no tokenizer."""

    text: str
    tokens: NonNegativeInt
    opened_in_prompt: bool = False
    """The chat template writes <think> itself, so `text` goes on from there."""


class Mode(Settings):
    name: str = Field(pattern=r"^[A-Za-z0-9_-]+$")
    max_tokens: PositiveInt
    """The cap on the tokens after the reply's head, the end token included."""
    instruction: str | dict[str, str] | None = None
    """One text, or one per language. The three default names have built-in ones."""
    examples: tuple[WorkedExample, ...] = ()
    thinking: bool = False
    """Draw this mode with the model's native thinking turned on."""
    budget: PositiveInt | None = None
    """Tokens of reasoning after which the answer cue is appended."""
    answer_cue: str | dict[str, str] | None = None
    """One text, or one per language."""
    temperature: Temperature | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: NonNegativeInt | None = None
    tools: Annotated[tuple[ToolSettings, ...], OneOrMore] = ()
    max_tool_calls: PositiveInt | None = None
    tool_format: Literal["inline", "template"] | None = None
    """By default the chat template's own, if it has one."""
    steps: tuple["Mode", ...] = ()
    """Makes the mode a plan: these modes run in order, each in a turn of its own, and the last one answers."""
    chat_format: ChatFormat | None = None
    """Read from the model when a recipe is loaded, for the modes that need it."""
    opening: str | None = None
    """Text that starts its thinking. The model learns to write it, and pays for it."""
    native: NativeHead | None = None
    """Read from the model when a recipe in the native format is loaded."""

    @model_validator(mode="before")
    @classmethod
    def _room_for_every_step(cls, keys: Any) -> Any:
        steps = keys.get("steps") if isinstance(keys, Mapping) and "max_tokens" not in keys else None
        if not steps:
            return keys
        if not isinstance(steps, list | tuple) or any(isinstance(step, str) for step in steps):
            raise ValueError(
                "steps must be a list of modes, or of their names, and none may be a plan itself"
            )
        first, *later = TypeAdapter(tuple[Mode, ...]).validate_python(steps)
        # No token is shorter than a byte.
        turns = (TURN_TOKENS + len(step.instruction_in("en").encode()) + step.max_tokens for step in later)
        return {**keys, "max_tokens": first.max_tokens + sum(turns)}

    @field_validator("opening")
    @classmethod
    def _whole_tokens(cls, opening: str | None) -> str | None:
        """Strips the opening, since a space at its end would be a token that the model never writes."""
        return (opening or "").strip() or None

    @model_validator(mode="after")
    def _is_a_plan_or_a_mode(self) -> Self:
        own = [
            key
            for key in self.model_dump(exclude_defaults=True)
            if key not in ("name", "max_tokens", "steps")
        ]
        if self.steps and own:
            raise ValueError(f"'{self.name}' is a plan, so '{own[0]}' belongs on its steps")
        if any(step.steps for step in self.steps):
            raise ValueError(f"a step of '{self.name}' is a plan itself; list its steps instead")
        if any(step.instruction == "" for step in self.steps[1:]):
            raise ValueError(f"each later step of '{self.name}' needs an instruction, which opens its turn")
        if not self.tools and (self.max_tool_calls or self.tool_format):
            raise ValueError(f"mode '{self.name}' lists no tools")
        if len({tool.called for tool in self.tools}) < len(self.tools):
            raise ValueError(f"two tools of mode '{self.name}' have one name")
        return self

    @model_validator(mode="after")
    def _has_instruction(self) -> Self:
        is_built_in = self.name in BUILT_IN_MODES or self.tools or self.steps
        if self.instruction == {} or (self.instruction is None and not is_built_in):
            raise ValueError(f"mode '{self.name}' needs an instruction (it may be the empty string)")
        if self.opening and not self.thinking:
            raise ValueError(f"an opening starts a mode's thinking, so '{self.name}' needs thinking: true")
        return self

    @model_validator(mode="after")
    def _can_answer(self) -> Self:
        if self.budget is None:
            return self
        if self.budget >= self.max_tokens:
            raise ValueError(
                f"mode '{self.name}' needs max_tokens above its budget, as room for the cue and the answer"
            )
        if self.answer_cue == {} or not all(cue.strip() for cue in self.cues):
            raise ValueError(f"the answer_cue of mode '{self.name}' is empty")
        if self.thinking and not all(END_OF_THINKING in cue for cue in self.cues):
            raise ValueError(f"mode '{self.name}' thinks, so its answer_cue must hold {END_OF_THINKING}")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_additions(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out the keys that are not set, so that a new key changes no stored fingerprint."""
        keys = dump(self).items()
        return {k: v for k, v in keys if v not in (None, (), []) or k in ("instruction", "examples")}

    @property
    def each_step(self) -> tuple["Mode", ...]:
        """A plan's steps. Any other mode is its own only step."""
        return self.steps or (self,)

    @property
    def call_limit(self) -> int:
        return self.max_tool_calls or DEFAULT_TOOL_CALLS

    @property
    def call_markers(self) -> CallMarkers | None:
        """The chat template's markers for tool calls, or None if the mode uses the inline format."""
        uses_template = self.tools and self.chat_format and self.tool_format != "inline"
        return self.chat_format.calls if uses_template and self.chat_format else None

    @property
    def max_cost(self) -> int:
        """The mode's cap plus the most that its tools can charge."""
        fees = (s.call_limit * max(tool.cost for tool in s.tools) for s in self.each_step if s.tools)
        return self.max_tokens + sum(fees)

    @property
    def needs_rollout(self) -> bool:
        """Whether the mode has tools or steps, neither of which stock vLLM can run."""
        return bool(self.tools or self.steps)

    @property
    def sampling(self) -> dict[str, Any]:
        return {key: value for key in Sampling.model_fields if (value := getattr(self, key)) is not None}

    def cue_by_language(self, task: str = "answer") -> dict[str, str]:
        if self.answer_cue is None:
            closing = f"\n{END_OF_THINKING}" if self.thinking else ""
            return {lang: closing + cue for lang, cue in built_in_cues(task).items()}
        return {"en": self.answer_cue} if isinstance(self.answer_cue, str) else self.answer_cue

    @property
    def cues(self) -> list[str]:
        """Every text that a rollout may force in this mode, where the task is not known."""
        return list(self.cue_by_language().values()) if self.budget else []

    def cue_in(self, lang: str, task: str = "answer") -> str:
        return _in_language(self.cue_by_language(task), lang)

    @property
    def token(self) -> str:
        return mode_token(self.name)

    @property
    def head(self) -> str:
        """The text with which a trained model's reply chooses this mode."""
        return self.native.text if self.native else self.token

    @property
    def head_tokens(self) -> int:
        return self.native.tokens if self.native else 1

    def instruction_in(self, lang: str, task: str = "answer") -> str:
        if self.steps:
            return self.steps[0].instruction_in(lang, task)
        method = self.name if self.name in BUILT_IN_MODES else "cot"
        texts = built_in_instructions(method, task) if self.instruction is None else self.instruction
        text = _in_language(texts, lang).replace(ANSWER_FORMAT, answer_format(lang, task))
        shows_a_call = any("<<" in shown for shown in (text, *(e.reply for e in self.examples)))
        if not self.tools or self.call_markers or shows_a_call:
            return text
        return f"{how_to_call(self.tools, lang)}\n{text}".strip()


def _with_empty_instruction(mode: Any) -> Any:
    """A thinking model's modes are drawn by turning thinking on or off, so they need no instruction."""
    is_plain = isinstance(mode, Mapping) and not (mode.get("tools") or mode.get("steps"))
    return {"instruction": "", **mode} if is_plain and mode.get("name") not in BUILT_IN_MODES else mode


class ModeSettings(Settings):
    modes: tuple[Mode, ...] = (
        Mode(name="direct", max_tokens=32),
        Mode(name="cot", max_tokens=512),
        Mode(name="plan_verify", max_tokens=1536),
    )
    """The modes, each with name, max_tokens, instruction, examples, thinking, opening, budget,
    answer_cue, temperature, top_p, top_k, tools, max_tool_calls and tool_format; or, for a plan, name and steps."""

    @property
    def taught_modes(self) -> tuple[Mode, ...]:
        """Every mode but the baseline `as_served`."""
        return tuple(mode for mode in self.modes if mode.name != AS_SERVED)

    @property
    def max_reply_tokens(self) -> int:
        return max(mode.head_tokens + mode.max_tokens for mode in self.modes)

    @property
    def is_native(self) -> bool:
        return any(mode.native for mode in self.modes)

    @property
    def has_own_instructions(self) -> bool:
        """Whether the modes' instructions differ. They are then used only in collection, and never in serving."""
        return len({mode.instruction_in("en") for mode in self.modes}) > 1

    @property
    def uninstructed_modes(self) -> tuple[Mode, ...]:
        """The modes as an adapter is asked: with the instruction that they all share, or else with none."""
        cleared = {"instruction": ""} if self.has_own_instructions else {}
        return tuple(mode.model_copy(update=cleared) for mode in self.modes)

    @property
    def choices(self) -> tuple[Mode, ...]:
        """The modes that routing is measured over. A lone mode leaves nothing to choose."""
        return self.taught_modes if len(self.taught_modes) > 1 else ()

    @field_validator("modes", mode="before")
    @classmethod
    def _steps_by_name(cls, modes: Any) -> Any:
        if not isinstance(modes, list | tuple):
            return modes
        if any(isinstance(mode, Mapping) and mode.get("thinking") for mode in modes):
            modes = list(map(_with_empty_instruction, modes))
        named = {str(m.get("name")) if isinstance(m, Mapping) else getattr(m, "name", ""): m for m in modes}

        def found(step: Any) -> Any:
            if isinstance(step, str) and step not in named:
                raise ValueError(f"the step '{step}' is not among the modes.{suggest(step, named)}")
            return named[step] if isinstance(step, str) else step

        return [
            {**mode, "steps": [found(step) for step in mode["steps"]]}
            if isinstance(mode, Mapping) and isinstance(mode.get("steps"), list | tuple)
            else mode
            for mode in modes
        ]

    @field_validator("modes")
    @classmethod
    def _distinct(cls, modes: tuple[Mode, ...]) -> tuple[Mode, ...]:
        if not modes or len({mode.name for mode in modes}) < len(modes):
            raise ValueError("list one or more modes with different names")
        return modes
