"""How a chat template writes a new turn and a tool's call, read off the template by rendering small chats."""

import json
import re
from typing import Any

from jinja2 import TemplateError

from sys3.core.settings import Settings

_REPLY, _SAID = "sys3-reply", "sys3-said"
_CALL = {"name": "sys3_tool", "arguments": {"a": 1}}
_SCHEMA = {"name": "sys3_tool", "description": "", "parameters": {"type": "object", "properties": {}}}


class CallMarkers(Settings):
    """Around a call's JSON, and around its result up to the model's next turn."""

    opening: str
    closing: str
    before_result: str
    after_result: str


class ChatFormat(Settings):
    """Stored with a mode, so that a rollout needs no tokenizer."""

    end: str
    """The token with which the model ends its turn."""
    before_user: str
    after_user: str
    calls: CallMarkers | None = None
    """None unless the template writes a call as JSON between two tags."""


def read_chat_format(tokenizer: Any, thinking: bool) -> ChatFormat:
    def rendered(*turns: dict[str, Any], **more: Any) -> str:
        chat = [{"role": "user", "content": "?"}, *turns]
        return str(
            tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=thinking, **more
            )
        )

    plain = rendered({"role": "assistant", "content": _REPLY}, {"role": "user", "content": _SAID})
    between, _, after_user = plain.partition(_REPLY)[2].partition(_SAID)
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    end = next((token for token in added if between.startswith(token)), tokenizer.eos_token)
    try:
        with_call = rendered(
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _CALL}]},
            {"role": "tool", "name": _CALL["name"], "content": _SAID},
            tools=[{"type": "function", "function": _SCHEMA}],
        )
    except TemplateError:
        with_call = ""
    found = re.search(
        rf"(<[^<>\s]+>)\s*{re.escape(json.dumps(_CALL))}\s*(</[^<>\s]+>)(.*?){_SAID}(.*)",
        with_call,
        re.DOTALL,
    )
    calls = found and CallMarkers(**dict(zip(CallMarkers.model_fields, found.groups(), strict=True)))
    return ChatFormat(end=end, before_user=between.removeprefix(end), after_user=after_user, calls=calls)
