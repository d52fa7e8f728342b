"""The model behind the gateway: a running server, `vllm serve` as a child process, or transformers."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from sys3.config.serving import UPSTREAM_KEY_VARIABLE, ServeSettings
from sys3.core.manifest import MANIFEST_FILE, Manifest
from sys3.core.modes import Mode
from sys3.core.processes import start_child
from sys3.core.progress import note, warn
from sys3.core.prompts import prompt_ids
from sys3.core.thinking import END_OF_THINKING, START_OF_THINKING
from sys3.engines.base import Listener, LiveEngine
from sys3.engines.client import PROBE_CHAT, Client, served_cards
from sys3.engines.local import adapter_in, base_of
from sys3.engines.vllm import WITHOUT_NVCC, max_lora_rank, platform_arguments
from sys3.errors import UserError
from sys3.rollout.machine import Rollout, check_room
from sys3.serving.ledger import KEYS_VARIABLE
from sys3.types import Cause, Failure, Request, Segment

if TYPE_CHECKING:
    from sys3.engines.transformers import TransformersEngine

ADAPTER_NAME = "sys3-adapter"
"""An adapter's name in the vLLM that the gateway starts."""


@dataclass
class Upstream:
    """The engine of the gateway's own model, and what the gateway has learnt about it."""

    engine: LiveEngine
    others: Client | None = None
    """The engine for the upstream's other models, if they are let through."""
    cues: dict[str, Segment] = field(default_factory=dict)
    has_reasoning_parser: bool = False
    end_of_thinking_id: int | None = None
    """The id of </think>, up to which reasoning tokens are counted. None if the tag is not one token."""
    _encoding: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def prepare(self, modes: Sequence[Mode], task: str) -> None:
        """Finds out how the model thinks, and refuses modes that it cannot run."""
        if any(mode.thinking for mode in modes):
            if isinstance(self.engine, Client):
                self.has_reasoning_parser = await _parses_reasoning(self.engine)
            tag = await self.engine.encode(END_OF_THINKING)
            if isinstance(tag, Segment) and tag.ids and len(tag.ids) == 1:
                self.end_of_thinking_id = tag.ids[0]
        texts = {text for mode in modes if mode.budget for text in mode.cue_by_language(task).values()}
        await self.encode_cues(texts | Rollout.priced([], 0, modes, task=task).cue_texts)
        check_room(modes, self.cues)

    async def encode_cues(self, texts: set[str]) -> None:
        """Encodes those that are new. A cue is not encoded before it is needed, because that fails on some servers."""
        if texts - self.cues.keys():
            async with self._encoding:
                for text in texts - self.cues.keys():
                    self.cues[text] = await self.engine.cue(text, {})

    async def other_models(self, own_name: str) -> dict[str, int | None]:
        """The models that are let through, each with its context length. An adapter has that of its base."""
        cards = await self.others.model_cards() if self.others else []
        lengths = {card["id"]: card.get("max_model_len") for card in cards}
        others = (card for card in cards if card["id"] != own_name)
        return {card["id"]: lengths[card["id"]] or lengths.get(card.get("parent")) for card in others}

    async def close(self) -> None:
        for engine in filter(None, (self.engine, self.others)):
            await engine.close()


async def _parses_reasoning(client: Client) -> bool:
    """Probes for a reasoning parser. vLLM refuses a thinking budget without one; other servers count if they think."""
    reply = await client.generate(Request(PROBE_CHAT, 2, sampling={"thinking_token_budget": 8}))
    if isinstance(reply, Failure):
        return False
    return not reply.text or reply.text.startswith((START_OF_THINKING, "<mode:"))


def _root(card: Mapping[str, Any]) -> Path:
    """The folder or Hub name that vLLM says a model came from."""
    return Path(str(card.get("root") or card["id"]))


def _is_export(root: Path) -> bool:
    return os.path.isfile(root / MANIFEST_FILE)  # noqa: PTH113  Path.is_file raises for another user's folder.


def _pick_model(settings: ServeSettings, key: str, *preferences: Callable[[Any], object]) -> tuple[str, Path]:
    """The name and root of the upstream's model. --served_model_name is tried first, then each preference in turn."""
    url = str(settings.upstream)
    if not (cards := served_cards(url, key, UPSTREAM_KEY_VARIABLE)):
        raise UserError(f"{url}/models lists no models.")
    for prefers in (lambda card: card["id"] == settings.served_model_name, *preferences, bool):
        preferred = list(filter(prefers, cards))
        if len(set(map(_root, preferred))) == 1:
            return preferred[0]["id"], _root(preferred[0])
    names = ", ".join(card["id"] for card in cards)
    raise UserError(f"{url} serves several models. Give --served_model_name, one of: {names}.")


def find_untrained(settings: ServeSettings, key: str, collected: str | None) -> tuple[str, Path]:
    """The name and folder of the model behind a router. `collected` is the model that made the table."""
    name, root = str(settings.model), settings.model or Path()
    if settings.upstream:
        name, root = _pick_model(
            settings,
            key,
            lambda card: collected in (card["id"], card.get("root")),
            lambda card: not card.get("parent"),  # An adapter has a parent.
        )
    if _is_export(root):
        raise UserError(f"{root} is an export, which picks its own modes. Serve it without --router.")
    if collected and Path(collected).name not in (Path(name).name, root.name):
        warn(f"the table was collected from {collected}, and its figures may not hold for {name}.")
    return name, settings.model or root


def find_export(settings: ServeSettings, key: str) -> tuple[str, Path]:
    """The name of the trained model, and a folder on this machine with its manifest."""
    url, export = settings.upstream, settings.model
    if export and not url:
        return str(export), export
    name, root = _pick_model(
        settings,
        key,
        lambda card: export and _root(card).resolve() == export.resolve(),
        lambda card: _is_export(_root(card)),
    )
    if export is None and not _is_export(root):
        raise UserError(
            f"{url} serves '{root}', which has no readable {MANIFEST_FILE} from here. "
            "Add --model with a copy of the export folder; the weights may be left out."
        )
    if export and adapter_in(export) and root.name == Path(base_of(export)).name:
        fix = "Start vLLM with --enable-lora and --lora-modules."
        raise UserError(f"{url} serves '{name}' without {export}. {fix}")
    # A relative root is relative to the upstream's working folder, and may name something else here.
    if export and root.is_absolute() and _is_export(root) and Manifest.load(root) != Manifest.load(export):
        raise UserError(f"{url} serves {root}, whose modes or prices differ from those of {export}.")
    return name, export or root


def _flags(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        flag = key.replace("_", "-")
        text = value if isinstance(value, str) else json.dumps(value)
        yield {"true": f"--{flag}", "false": f"--no-{flag}"}.get(text.lower(), f"--{flag}={text}")


@contextmanager
def vllm_child(export: Path, key: str, flags: Mapping[str, Any]) -> Iterator[str]:
    """Starts vLLM, and yields its URL once it answers. vLLM requires `key`, so no local user can bypass a budget."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", base_of(export.absolute())]
    defaults = {**platform_arguments(), "enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    if adapter := adapter_in(export.absolute()):
        lora = {"lora_modules": f"{ADAPTER_NAME}={adapter}", "max_lora_rank": max_lora_rank(adapter)}
        defaults |= {"enable_lora": True, **lora}
    own = {"host": "127.0.0.1", "port": port, "disable_uvicorn_access_log": True}
    env = {name: os.environ[name] for name in os.environ.keys() - {KEYS_VARIABLE, UPSTREAM_KEY_VARIABLE}}
    note(f"Starting vLLM at {url}")
    child = start_child(
        [*command, *_flags({**defaults, **flags, **own})],
        env=WITHOUT_NVCC | env | {"VLLM_API_KEY": key},
        stdout=sys.stderr,
        # Out of reach of Ctrl-C, so that it outlives the requests that the gateway is finishing.
        start_new_session=True,
    )
    try:
        while child.poll() is None:
            with suppress(UserError):
                served_cards(url, key, UPSTREAM_KEY_VARIABLE)
                break
            time.sleep(0.5)
        else:
            raise UserError(f"vLLM exited with status {child.returncode} while starting; its log is above.")
        yield url
    finally:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


class LocalEngine:
    """Serves with transformers. Requests that arrive while one batch runs make up the next, and nothing streams."""

    honours: frozenset[str] | None = frozenset({"temperature", "top_p", "top_k", "min_p", "seed"})

    def __init__(self, engine: "TransformersEngine") -> None:
        self._engine = engine
        self._waiting: dict[object, Request] = {}
        self._results: dict[object, Segment | Failure] = {}
        self._lock = asyncio.Lock()

    async def generate(self, request: Request, listener: Listener | None = None) -> Segment | Failure:
        self._waiting[ticket := object()] = request
        async with self._lock:
            if ticket in self._waiting:
                batch, self._waiting = self._waiting, {}
                self._results |= await asyncio.to_thread(self._run, batch)
        if isinstance(result := self._results.pop(ticket), Segment) and listener:
            listener(result.text)
        return result

    def _checked(self, request: Request) -> Request | Failure:
        """The request with its prompt as token ids. Each is checked alone, so that a bad one cannot fail a batch."""
        sampling = {key: value for key, value in request.sampling.items() if key in (self.honours or ())}
        request = replace(request, sampling=sampling)
        if request.so_far.after_prompt:
            return request
        tokenizer, raw = self._engine.tokenizer, request.raw_prompt
        try:
            ids = tokenizer.encode(raw) if isinstance(raw, str) else raw
            ids = ids if raw else prompt_ids(tokenizer, [request])[0]
        except TemplateError as error:
            return Failure(f"does not fit the chat template: {error}", Cause.BAD_PROMPT, code="invalid_value")
        if not ids or max(ids) >= len(tokenizer):
            return Failure("must be tokens of the vocabulary.", Cause.BAD_PROMPT, code="invalid_value")
        if len(ids) > (limit := self._engine.settings.max_prompt_tokens):
            reason = f"takes {len(ids)} tokens; the limit is {limit}."
            return Failure(reason, Cause.BAD_PROMPT, code="context_length_exceeded")
        return replace(request, raw_prompt=ids)

    def _run(self, requests: Mapping[object, Request]) -> dict[object, Segment | Failure]:
        results: dict[object, Segment | Failure] = {}
        batches: defaultdict[object, dict[object, Request]] = defaultdict(dict)
        for ticket, request in requests.items():
            if isinstance(checked := self._checked(request), Failure):
                results[ticket] = checked
            else:
                # A seed gives the same reply again only in a batch of its own.
                batches[None if request.seed is None else ticket][ticket] = checked
        for batch in batches.values():
            try:
                samples = self._engine.generate(list(batch.values()))
            except Exception:
                logging.getLogger(__name__).exception("generation failed")
                samples = [Failure("failed; see the log", tokens=None)] * len(batch)
            results |= {t: s if isinstance(s, Failure) else s[0] for t, s in zip(batch, samples, strict=True)}
        return results

    async def cue(self, text: str, template_kwargs: Mapping[str, Any]) -> Segment:
        return self._engine.cue(text, template_kwargs)

    async def encode(self, text: str) -> Segment:
        return await asyncio.to_thread(self._engine.encode, text)

    async def healthy(self) -> bool:
        return True

    async def close(self) -> None:
        """Leaves the model loaded until the process exits, since a batch may still be running in its thread."""
