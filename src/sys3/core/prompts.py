"""The prompt format. Every stage gets its token ids from `prompt_ids`.

An untrained model is steered by a mode's instruction. A trained one gets the bare problem, and the
chat template from `priced_template` adds the price. That template is saved with the weights, so
training, evaluation and a stock server all run the same code.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from sys3.core.instructions import wording_of
from sys3.core.manifest import Manifest
from sys3.core.modes import Mode
from sys3.core.reply_formats import ThinkingTemplate
from sys3.core.thinking import END_OF_THINKING, START_OF_THINKING
from sys3.types import Message, Problem, Request

PRICE_LABEL = "Token price:"
_COMMON_MARKERS = re.compile(r"<\|[\w-]{1,40}\|>|</?think>|<mode:[\w-]+>")
_ANY_MARKER = re.compile(r"<[^\s<>]{1,60}>|\[/?[A-Z_]{3,30}\]")
INERT_PRICE_LABEL = "Token cost -"


def _broken(marker: str) -> str:
    """Still readable, but no longer the string that the tokenizer turns into a control token."""
    return f"{marker[0]} {marker[1:]}"


def inert(text: str) -> str:
    """Breaks the control markers that most models share, since a remote server's tokenizer is unknown."""
    return _COMMON_MARKERS.sub(lambda found: _broken(found[0]), text)


def inert_result(text: str) -> str:
    """Breaks every tag in a tool's result, which reaches the model as token ids with no template between."""
    return _ANY_MARKER.sub(lambda found: _broken(found[0]), text).replace(PRICE_LABEL, INERT_PRICE_LABEL)


def price_text(price: float) -> str:
    return f"{price:.12f}".rstrip("0").rstrip(".")


def instructed_chat(problem: Problem, mode: Mode) -> list[Message]:
    """The chat that asks an untrained model to answer in `mode`, with the mode's examples and instruction."""
    mode = mode.each_step[0]
    instruction = mode.instruction_in(problem.lang, wording_of(problem))

    def ask(question: str) -> Message:
        text = inert(question)
        return Message(role="user", content=f"{text}\n\n{instruction}" if instruction else text)

    system = problem.messages[:1] if problem.system else []
    worked = [
        turn for e in mode.examples for turn in (ask(e.question), Message(role="assistant", content=e.reply))
    ]

    def as_text(turns: Iterable[Message]) -> list[Message]:
        return [{**turn, "content": inert(turn["content"])} for turn in turns]

    return [
        *system,
        *worked,
        *as_text(problem.history),
        ask(problem.question),
        *as_text(problem.tool_turns),
    ]


def special_tokens(tokenizer: Any) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def as_vllm_renders(tool: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM hands a template these keys in this order, with null for a missing one, however the client wrote them."""
    given = tool["function"]
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    strict = {} if given.get("strict") is None else {"strict": given["strict"]}
    return {"type": "function", "function": function | strict}


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """The API has a call's arguments as a string of JSON. Templates, as vLLM calls them, get the object."""
    arguments = call["function"].get("arguments") or {}
    with suppress(ValueError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return call | {"function": call["function"] | {"arguments": arguments}}


def prompt_ids(tokenizer: Any, requests: Iterable[Request]) -> list[list[int]]:
    """Each request's prompt, followed by its reply so far."""
    special = special_tokens(tokenizer)
    texts = []
    for request in requests:
        messages: list[dict[str, Any]] = [dict(message) for message in request.messages]
        for message in messages:
            for marker in special:
                message["content"] = str(message["content"]).replace(marker, _broken(marker))
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        kwargs = dict(request.template_kwargs)
        if request.tools:
            kwargs["tools"] = [*map(as_vllm_renders, request.tools), *kwargs.get("tools", ())]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **kwargs)
        texts.append(text + request.so_far.text)
    return tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []


_BEFORE_BASE_TEMPLATE = """\
{%- set sys3 = namespace(price=@HEADLINE@, messages=[], text='', reply=none, last_user=-1) -%}
{%- if price is defined and price is not none -%}
    {%- set sys3.price = price | float(-1) -%}
{%- elif reasoning_effort is defined and reasoning_effort is not none -%}
    {%- if reasoning_effort not in @EFFORTS@ -%}
        {{- raise_exception('reasoning_effort must be one of ' ~ @EFFORTS@ | join(', ')) -}}
    {%- endif -%}
    {%- set sys3.price = @EFFORTS@[reasoning_effort] -%}
{%- endif -%}
{%- if not @PRICES@[0] <= sys3.price <= @PRICES@[-1] -%}
    {{- raise_exception('price must be within the trained range, ' ~ @PRICES@[0] ~ ' to ' ~ @PRICES@[-1]) -}}
{%- endif -%}
{#- The model has only seen the trained prices, so it is shown the nearest. -#}
{%- set sys3_price = @PRICE_TEXTS@[@BOUNDARIES@ | select('lt', sys3.price) | list | length] -%}
{%- for turn in messages if not (turn['content'] is string or turn['content'] is none) -%}
    {{- raise_exception('message content must be text') -}}
{%- endfor -%}
{%- for turn in messages -%}
    {%- if turn['role'] == 'user' -%}{%- set sys3.last_user = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- for turn in messages -%}
    {%- set sys3.text = turn['content'] or '' -%}
    {%- for marker, inert in @CHAT_MARKERS@ + ([] if turn['role'] == 'assistant' else @OWN_MARKERS@) -%}
        {%- set sys3.text = sys3.text | replace(marker, inert) -%}
    {%- endfor -%}
    {%- if loop.index0 == sys3.last_user and sys3_price -%}
        {%- set sys3.text = sys3.text ~ @PRICE_LINE@ ~ sys3_price -%}
    {%- endif -%}
    {%- if loop.last and turn['role'] == 'assistant' and not add_generation_prompt -%}
        {#- Kept from the base template, which may drop or precede the mode token. -#}
        {%- set sys3.reply = sys3.text -%}
    {%- else -%}
        {%- set sys3.messages = sys3.messages + [dict(turn, content=sys3.text)] -%}
    {%- endif -%}
{%- endfor -%}
{%- set sys3_no_think = enable_thinking is defined and enable_thinking is false -%}
{%- with messages = sys3.messages, enable_thinking = not (@NATIVE@ and sys3_no_think),
         add_generation_prompt = add_generation_prompt or sys3.reply is not none -%}
"""
_AFTER_BASE_TEMPLATE = """\
{% endwith -%}
{%- if sys3_no_think and add_generation_prompt -%}{{- @NO_THINK_HEAD@ -}}{%- endif -%}
{%- if sys3.reply is not none -%}{{- sys3.reply ~ eos_token -}}{%- endif -%}"""


def _no_think_head(tokenizer: Any, manifest: Manifest) -> str:
    """The end of a tagged model's prompt under enable_thinking=false. A native model's own template writes it."""
    template = None if manifest.is_native else ThinkingTemplate.read(tokenizer)
    plain = next((mode.token for mode in manifest.modes if not mode.each_step[0].thinking), "")
    return plain + template.empty_block if template else ""


def priced_template(tokenizer: Any, manifest: Manifest) -> str:
    """The base model's chat template, wrapped to add the price and to keep users' text inert."""
    own_markers = [mode.token for mode in manifest.modes] + [START_OF_THINKING, END_OF_THINKING]
    # An adapter is served with the base's own template, so its price is the one that has no line.
    unstated = manifest.headline_price if manifest.is_native else None
    constants = {
        "HEADLINE": manifest.headline_price,
        "EFFORTS": manifest.effort_prices,
        "PRICES": manifest.prices,
        "PRICE_TEXTS": [price != unstated and price_text(price) for price in manifest.prices],
        "BOUNDARIES": manifest.price_boundaries,
        "CHAT_MARKERS": [(marker, _broken(marker)) for marker in special_tokens(tokenizer)],
        "OWN_MARKERS": [(marker, _broken(marker)) for marker in own_markers]
        + [(PRICE_LABEL, INERT_PRICE_LABEL)],
        "PRICE_LINE": f"\n\n{PRICE_LABEL} ",
        "NATIVE": manifest.is_native,
        "NO_THINK_HEAD": _no_think_head(tokenizer, manifest),
    }
    before, after = (
        re.sub(r"@(\w+)@", lambda name: json.dumps(constants[name[1]], ensure_ascii=False), part)
        for part in (_BEFORE_BASE_TEMPLATE, _AFTER_BASE_TEMPLATE)
    )
    # Jinja drops a template's last newline, which it would keep in the middle of ours.
    return before + tokenizer.get_chat_template().removesuffix("\n") + after
