"""A reply format says how a reply names its mode. The text that does so is the reply's head.

tagged   <mode:cot>...                   A new token. It works on any model, and needs a merged export.
native   <think>\\nOkay, ...              The model's own choice after <think>. It adds no token and changes no
         <think>\\n\\n</think>\\n\\n...      template, so the result is a plain LoRA on the unchanged base.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from sys3.core.modes import AS_SERVED, Mode, NativeHead
from sys3.core.thinking import END_OF_THINKING, START_OF_THINKING
from sys3.errors import UserError
from sys3.types import Message

NO_THINK_SWITCH = "/no_think"
"""In a system prompt or the last user turn, it turns thinking off in Qwen3 and SmolLM3."""


def mode_token_count(modes: Sequence[Mode]) -> int:
    """How many tokens of a trained model's head are new to the vocabulary: 1 if tagged, and 0 if native."""
    return 0 if any(mode.native for mode in modes) else 1


def chosen_mode(text: str, modes: Sequence[Mode], verbatim: bool) -> Mode | None:
    """The mode that a reply has chosen, or None while the text does not tell.

    `verbatim` is false if a server's reasoning parser may have dropped an empty think block.
    """
    if any(mode.native for mode in modes):
        return _chosen_native_mode(text.lstrip(), modes, verbatim)
    return next((mode for mode in modes if text.startswith(mode.token)), None)


def usual_thinking_mode(modes: Sequence[Mode]) -> Mode:
    """The mode of a reply whose thinking starts with no known opening: the mode with none, or else the longest."""
    return max(modes, key=lambda mode: (mode.thinking, not mode.opening, mode.max_tokens))


def _chosen_native_mode(text: str, modes: Sequence[Mode], verbatim: bool) -> Mode | None:
    usual = usual_thinking_mode(modes)
    no_thinking = next((mode for mode in modes if not mode.thinking), usual)
    if START_OF_THINKING.startswith(text):
        return None
    if not text.startswith(START_OF_THINKING):
        if not verbatim and END_OF_THINKING not in text:
            return no_thinking
        if not any(mode.native and mode.native.opened_in_prompt for mode in modes):
            return None
    thinking = text.removeprefix(START_OF_THINKING).lstrip()
    if thinking.startswith(END_OF_THINKING):
        return no_thinking
    openings = {mode.opening: mode for mode in modes if mode.opening}
    if any(start.startswith(thinking) and start != thinking for start in [END_OF_THINKING, *openings]):
        return None
    written = [opening for opening in openings if thinking.startswith(opening)]
    return openings[max(written, key=len)] if written else usual


def turns_thinking_off(messages: Sequence[Message], template_kwargs: Mapping[str, Any]) -> bool:
    """Whether the request itself says not to think, which leaves the model no choice of mode."""
    system = [turn for turn in messages if turn["role"] == "system"]
    last_user = [turn for turn in messages if turn["role"] == "user"][-1:]
    switched = any(NO_THINK_SWITCH in str(turn["content"]) for turn in system + last_user)
    return switched or template_kwargs.get("enable_thinking") is False


@dataclass(frozen=True)
class ThinkingTemplate:
    """How a chat template starts a reply, with thinking on and off."""

    opened_in_prompt: bool
    """With thinking on, the prompt ends inside the think block."""
    after_thinking: str | None
    """The line breaks after the empty block that turns thinking off. None if thinking cannot be turned off."""

    @classmethod
    def read(cls, tokenizer: Any) -> Self | None:
        """None for a model that does not think."""

        def reply_start(enable_thinking: bool) -> str:
            chat = [{"role": "user", "content": "sys3-question"}]
            prompt = tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=enable_thinking
            )
            return str(prompt).rpartition("sys3-question")[2]

        on, off = reply_start(True), reply_start(False)
        _, closed, after_thinking = off.partition(END_OF_THINKING)
        opened = START_OF_THINKING in on
        if END_OF_THINKING in on or not (opened or closed):
            return None
        return cls(opened, after_thinking if closed else None)

    @property
    def empty_block(self) -> str:
        """What a reply writes in order not to think."""
        start = "" if self.opened_in_prompt else f"{START_OF_THINKING}\n\n"
        return start + END_OF_THINKING + ("\n\n" if self.after_thinking is None else self.after_thinking)

    def head_of(self, mode: Mode) -> str:
        if mode.name == AS_SERVED:
            return ""
        if not mode.thinking:
            return self.empty_block
        return ("" if self.opened_in_prompt else f"{START_OF_THINKING}\n") + (mode.opening or "")


def why_not_native(modes: Sequence[Mode]) -> str | None:
    """Why these modes cannot use the native format, or None if they can."""
    if not any(mode.thinking for mode in modes):
        return "no mode has thinking: true"
    for mode in modes:
        if mode.needs_rollout or mode.examples or mode.sampling:
            return f"mode '{mode.name}' has tools, steps, examples or sampling of its own"
    taught = [mode for mode in modes if mode.name != AS_SERVED]
    if len({(mode.thinking, mode.opening or "") for mode in taught}) < len(taught):
        return (
            "two modes start alike. Keep one that does not think, and give each thinking mode its own opening"
        )
    return None


def with_native_heads(modes: Sequence[Mode], tokenizer: Any, template: ThinkingTemplate) -> tuple[Mode, ...]:
    if template.after_thinking is None and not all(mode.thinking for mode in modes):
        raise UserError(
            "this model's chat template cannot turn thinking off. List thinking modes only, and give the "
            "shorter ones an opening."
        )

    def with_head(mode: Mode) -> Mode:
        text = template.head_of(mode)
        tokens = len(tokenizer.encode(text, add_special_tokens=False))
        head = NativeHead(text=text, tokens=tokens, opened_in_prompt=template.opened_in_prompt)
        return mode.model_copy(update={"native": head})

    return tuple(map(with_head, modes))
