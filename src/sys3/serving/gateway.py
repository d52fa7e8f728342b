"""Runs one choice of a request: takes each step that the episode derives, logs it, and calls the model.

Nothing here is cancelled when a client leaves. The request sees `caller.has_left` and ends in order, so that
every reservation is settled.
"""

import asyncio
import random
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple, cast

from sys3.engines.base import LiveEngine
from sys3.engines.client import CallFailed, CannotContinue
from sys3.rollout.drivers import roll_out_live
from sys3.serving.episode import Episode, Rules
from sys3.serving.ledger import Account
from sys3.serving.protocol import Answer, ApiError, Caller, Chat, engine_error
from sys3.serving.replay import close_abandoned
from sys3.serving.replies import Relay, ReplySplitter, split_turns
from sys3.serving.rollouts import rollout_for
from sys3.serving.routing import Routing
from sys3.serving.steps import Act, Observe, Reflect, Step, StopReason, ToolResult
from sys3.serving.store import Store
from sys3.serving.upstream import Upstream
from sys3.types import Cause, Failure, FinishReason, ToolCall, Trajectory

_TEXT_FIELDS = {"text", "written", "arguments"}
"""The fields of a step that --store_text false leaves out."""


class _Job(NamedTuple):
    """One choice of a request, while it is served."""

    account: str
    id: str
    chat: Chat
    caller: Caller
    episode: Episode


class _Sample(NamedTuple):
    """The result of one call of the model."""

    reply: Trajectory
    failure: Failure | None
    relay: Relay


def _exhausted(account: str) -> ApiError:
    fix = f"Raise it with: sys3 budget grant {account} TOKENS"
    return ApiError(429, "insufficient_quota", f"This key's token budget is exhausted. {fix}")


class Gateway:
    def __init__(
        self, rules: Rules, store: Store, upstream: Upstream, store_text: bool, routing: Routing | None = None
    ) -> None:
        self.rules, self.upstream = rules, upstream
        self._store, self._store_text, self._routing = store, store_text, routing
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._settled: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._granted_when_refused: dict[str, int] = {}
        self._running: set[str] = set()
        self._has_abandoned = False
        store.add_setup(rules.id, rules.setup)

    async def answer(self, account: str, id: str, chat: Chat, caller: Caller) -> Answer | ApiError:
        """Serves one choice. Errors are returned, except that a failure of the store is raised."""
        self._running.add(id)
        try:
            return await self._answer(account, id, chat, caller)
        except BaseException:
            self._has_abandoned = True
            self._settled[account].set()
            raise
        finally:
            self._running.discard(id)

    def close_abandoned(self) -> None:
        """Settles the requests that a failure of the store left open. It is tried again before each reservation."""
        if self._has_abandoned:
            close_abandoned(self._store, self._running)
            self._has_abandoned = False

    async def _answer(self, name: str, id: str, chat: Chat, caller: Caller) -> Answer | ApiError:
        if self._routing:
            chat = await self._routing.with_predictions(chat)
        with self._store.transaction():
            account = self._store.account(name)
            think = self.rules.think(account, chat.ask, random.random(), self._stored_prompt(chat))
            episode = Episode(self.rules, think)
            if self._is_refused_again(account, episode.act(account)):
                return _exhausted(name)
            self._store.append(name, id, think)

        job, samples = _Job(name, id, chat, caller, episode), []
        while True:
            act = await self._reserve(job)
            if act and not act.refused:
                samples.append(await self._sample(job, act))
                self._log(job, _observation(episode, samples[-1]))
                self._settled[name].set()
            reflect = await self._reflect(job)
            if reflect.stop:
                return self._result(job, reflect, samples)

    def _is_refused_again(self, account: Account, first_act: Act | None) -> bool:
        """Only a key's first refusal after each grant is logged, or an exhausted key could fill the disk."""
        if first_act is None or first_act.refused != StopReason.BUDGET:
            return False
        is_repeat = self._granted_when_refused.get(account.name) == account.granted
        self._granted_when_refused[account.name] = account.granted
        return is_repeat

    def _stored_prompt(self, chat: Chat) -> dict[str, Any] | None:
        if not self._store_text:
            return None
        if chat.repeat:
            return {"repeat": chat.repeat}  # The prompt is stored with the first choice.
        optional = {key: getattr(chat, key) for key in ("prefix", "constraint", "tools", "template_kwargs")}
        given = {key: value for key, value in (optional | {"prompt": chat.raw_prompt}).items() if value}
        return self.rules.sampling | chat.sampling | given | {"messages": chat.messages, "user": chat.user}

    def _log(self, job: _Job, step: Step) -> None:
        """Stores a step. The episode records it only afterwards, so that it never runs ahead of the log."""
        hidden = () if self._store_text else _TEXT_FIELDS & type(step).model_fields.keys()
        with self._store.transaction():
            self._store.append(job.account, job.id, step.model_copy(update=dict.fromkeys(hidden)))
        job.episode.record(step)

    async def _reserve(self, job: _Job) -> Act | None:
        """Reserves the next call, waiting in turn while other calls hold the budget. None if the client left."""
        async with self._queues[job.account]:
            while not job.caller.has_left:
                self.close_abandoned()
                with self._store.transaction():
                    if act := job.episode.act(self._store.account(job.account)):
                        self._store.append(job.account, job.id, act)
                if act:
                    job.episode.record(act)
                    return act
                self._settled[job.account].clear()
                await self._settled[job.account].wait()
        return None

    async def _sample(self, job: _Job, act: Act) -> _Sample:
        chat, episode, upstream = job.chat, job.episode, self.upstream
        engine = upstream.others if chat.ask.other_model and upstream.others else upstream.engine
        sampling = dict(chat.sampling)
        if (seed := sampling.pop("seed", None)) is not None:
            # The same seed would give every choice, and every further sample, the same reply.
            seed = (seed + len(episode.calls) + (chat.repeat << 16)) % 2**63
        if upstream.end_of_thinking_id is not None and chat.reasoning_field and not chat.ask.other_model:
            sampling["return_token_ids"] = True
        chat = replace(chat, sampling=sampling)
        rollout = rollout_for(chat, episode, act, self._routing, upstream.has_reasoning_parser)
        relay = Relay(engine, ReplySplitter(chat, rollout, upstream.has_reasoning_parser), job.caller)
        try:
            await upstream.encode_cues(rollout.cue_texts)
        except CallFailed as error:
            return _Sample(rollout.opening, replace(error.failure, text="", tokens=0), relay)
        except CannotContinue:
            failure = Failure("it cannot continue a reply, which this request needs.", Cause.STATUS, 400)
            return _Sample(rollout.opening, failure, relay)

        def log_call(call: ToolCall, so_far: Trajectory) -> None:
            self._log(job, episode.tool_use(call, so_far))

        async def log_result(call: ToolCall) -> None:
            if call.status and call.ran:
                self._log(job, ToolResult(status=call.status, text=call.result))

        # With think-or-answer, no reply is known to be the answer until the end, so none is streamed.
        is_streamed = job.caller.send and not chat.ask.think_or_answer
        listener = (lambda *_: not job.caller.has_left) if is_streamed else None
        reply, failed = await roll_out_live(
            cast(LiveEngine, relay), rollout, upstream.cues, seed, listener, log_result, log_call
        )
        return _Sample(reply, failed, relay)

    async def _reflect(self, job: _Job) -> Reflect:
        episode, halt = job.episode, StopReason.DISCONNECTED if job.caller.has_left else None
        if job.chat.ask.think_or_answer:
            # Comparing answers and looking ahead take long enough to stall other requests.
            step = await asyncio.to_thread(episode.reflect, halt)
        else:
            step = episode.reflect(halt)
        self._log(job, step)
        return step

    def _result(self, job: _Job, last: Reflect, samples: list[_Sample]) -> Answer | ApiError:
        if last.best_call is None:
            if last.stop == StopReason.BUDGET:
                return _exhausted(job.account)
            if samples and (failure := samples[-1].failure) and failure.cause != Cause.ABANDONED:
                return engine_error(failure)
            return ApiError(499, "disconnected", "The client left.")
        episode, (reply, _, relay) = job.episode, samples[last.best_call]
        call, parts = episode.calls[last.best_call], relay.splitter.split(reply)
        relay.catch_up(parts)
        # A forced head was sent in the prompt, but counts as part of the reply.
        head_tokens = samples[0].relay.splitter.rollout.opening.tokens
        reasoning_tokens = relay.splitter.reasoning_tokens(reply, self.upstream.end_of_thinking_id)
        return Answer(
            parts=parts,
            finish_reason=str(call.observe.finish_reason),
            stop_reason=str(last.stop),
            price=episode.price,
            mode=call.reading.mode,
            prompt_tokens=max(0, samples[0].reply.after_prompt[0].prompt_tokens - head_tokens),
            tokens=episode.tokens,
            reasoning_tokens=reasoning_tokens if job.chat.reasoning_field else 0,
            calls=len(episode.calls),
            ending=reply.ending,
            lowered_limit=episode.lowered_limit(call),
            details=_details(job.chat, reply),
        )


def _observation(episode: Episode, sample: _Sample) -> Observe:
    reply, failure = sample.reply, sample.failure
    text = Trajectory(reply.after_prompt).text
    if failure is None:
        finish = reply.segments[-1].finish_reason
        if episode.ask.answer_tokens or finish in (None, FinishReason.PAUSE):
            finish = reply.finish_reason
        earlier_turns, _ = split_turns(reply)
        return episode.observe(text, reply.tokens, finish, None, reply.ending, len(earlier_turns.text))
    tokens = failure.tokens
    if tokens is not None and (tokens or reply.after_prompt):  # A forced head is free if the model never ran.
        tokens += reply.tokens
    error = StopReason.DISCONNECTED if failure.cause == Cause.ABANDONED else StopReason.UPSTREAM_ERROR
    return episode.observe(text + failure.text, tokens, None, error)


def _details(chat: Chat, reply: Trajectory) -> dict[str, Any]:
    """The fields that vLLM adds to a reply when the client asks for them."""
    first, details = reply.after_prompt[0], dict[str, Any]()
    if chat.sampling.get("return_token_ids"):
        details |= {"token_ids": reply.ids, "prompt_token_ids": first.prompt_ids}
    if "prompt_logprobs" in chat.sampling:
        details["prompt_logprobs"] = first.details.get("prompt_logprobs")
    return details
