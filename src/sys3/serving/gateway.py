"""Runs one request: takes each step that the episode derives, stores it, and calls the model.

Nothing here is cancelled when a client leaves. The request sees `client.left` and ends in order, so every
reservation is settled.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from sys3.core.regulator import Regulator
from sys3.core.types import Cause, Ending, Failure, Trajectory
from sys3.engines.base import LiveEngine
from sys3.rollout.live import roll_out_live
from sys3.rollout.machine import Cues, Rollout
from sys3.serving.episode import Episode, Rules
from sys3.serving.ledger import Refusals
from sys3.serving.protocol import Answer, ApiError, Chat, engine_error
from sys3.serving.replay import close_abandoned
from sys3.serving.steps import Act, Reflect, StopReason
from sys3.serving.store import Store


@dataclass(slots=True)
class Caller:
    send: Callable[[str], None] | None = None
    """Takes the answer's text piece by piece, where that is possible."""
    left: bool = False


class _Relay:
    """Passes a reply on as it is written, without its mode token."""

    def __init__(
        self,
        regulator: Regulator,
        client: Caller,
    ) -> None:
        self._regulator = regulator
        self._client = client
        self._held: str | None = ""

    def __call__(self, text: str) -> bool:
        if self._held is not None:
            held = self._held = self._held + text
            if any(mode.token != held and mode.token.startswith(held) for mode in self._regulator.modes):
                return not self._client.left
            self._held, text = None, self._regulator.split_reply(held)[1]
        if text and self._client.send:
            self._client.send(text)
        return not self._client.left


def _exhausted(name: str) -> ApiError:
    fix = f"Raise it with: sys3 budget grant {name} TOKENS"
    return ApiError(429, "insufficient_quota", f"This key's token budget is exhausted. {fix}")


class Gateway:
    def __init__(self, rules: Rules, store: Store, engine: LiveEngine, cues: Cues, store_text: bool) -> None:
        self.rules = rules
        self.engine = engine
        self._cues = cues
        self._store = store
        self._store_text = store_text
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._settled: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._alive: set[str] = set()
        self._refusals = Refusals()
        self._has_abandoned = False
        with store.transaction():
            store.add_setup(rules.id, rules.setup)

    async def answer(self, name: str, id: str, chat: Chat, client: Caller) -> Answer | ApiError:
        """Serve a request on the account `name`. Raises only if the store fails."""
        self._alive.add(id)
        try:
            return await self._answer(name, id, chat, client)
        except BaseException:
            self._has_abandoned = True
            self._settled[name].set()
            raise
        finally:
            self._alive.discard(id)

    def close_abandoned(self) -> None:
        """Free what failed requests still hold, as soon as the store can be written again."""
        if self._has_abandoned:
            close_abandoned(self._store, self._alive)
            self._has_abandoned = False

    async def _answer(self, name: str, id: str, chat: Chat, client: Caller) -> Answer | ApiError:
        sampling = self.rules.sampling | chat.sampling
        prompt = {"messages": chat.messages, "user": chat.user, **sampling} if self._store_text else None
        with self._store.transaction():
            account = self._store.account(name)
            think = self.rules.think(account, chat.ask, random.random(), prompt)
            episode = Episode(self.rules, think)
            if self._refusals.is_repeat(account, episode.act(account)):
                return _exhausted(name)
            self._store.append(name, id, think)
        results: list[tuple[Trajectory, Failure | None]] = []
        while True:
            act = await self._act(name, id, episode, client)
            if act and not act.refused:
                results.append(await self._call(episode, act, chat, client))
                self._observe(name, id, episode, *results[-1])
            reflect = await self._reflect(name, id, episode, client)
            if reflect.stop:
                return self._result(name, episode, reflect, results)

    async def _act(self, name: str, id: str, episode: Episode, client: Caller) -> Act | None:
        """Reserve the next call, waiting in turn while other calls hold the budget."""
        async with self._queues[name]:
            while not client.left:
                self.close_abandoned()
                with self._store.transaction():
                    act = episode.act(self._store.account(name))
                    if act:
                        self._store.append(name, id, act)
                if act:
                    episode.record(act)
                    return act
                self._settled[name].clear()
                await self._settled[name].wait()
        return None

    async def _call(
        self, episode: Episode, act: Act, chat: Chat, client: Caller
    ) -> tuple[Trajectory, Failure | None]:
        regulator, sampling = self.rules.setup.regulator, dict(chat.sampling)
        seed = sampling.pop("seed", None)
        rollout = Rollout.priced(
            chat.messages,
            episode.price,
            regulator.modes,
            self.rules.modes.get(act.mode or ""),
            lang=chat.ask.lang,
            task=regulator.task,
            sampling=sampling,
            max_tokens=act.tokens,
        )
        # The same seed would give the same vote again.
        seed = None if seed is None else (seed + len(episode.calls)) % 2**63
        # With think-or-answer, no reply is known to be the answer until the end.
        live = client.send is not None and not chat.ask.think_or_answer
        return await roll_out_live(
            self.engine, rollout, self._cues, seed, _Relay(regulator, client) if live else None
        )

    def _observe(
        self, name: str, id: str, episode: Episode, reply: Trajectory, failure: Failure | None
    ) -> None:
        text = Trajectory(reply.after_prompt).text
        if failure is None:
            step = episode.observe(text, reply.tokens, reply.segments[-1].finish_reason, None, reply.ending)
        else:
            left = failure.cause == Cause.ABANDONED
            # A forced mode token is free if the model never ran.
            ran = failure.tokens or reply.after_prompt
            tokens = None if failure.tokens is None else reply.tokens + failure.tokens if ran else 0
            error = StopReason.DISCONNECTED if left else StopReason.UPSTREAM_ERROR
            step = episode.observe(text + failure.text, tokens, None, error)
        with self._store.transaction():
            self._store.append(name, id, step if self._store_text else step.model_copy(update={"text": None}))
        episode.record(step)
        self._settled[name].set()

    async def _reflect(self, name: str, id: str, episode: Episode, client: Caller) -> Reflect:
        halt = StopReason.DISCONNECTED if client.left else None

        def derive() -> Reflect:
            return episode.reflect(episode.read(), halt)

        # Comparing answers and looking ahead take long enough to stall other requests.
        step = await asyncio.to_thread(derive) if episode.ask.think_or_answer else derive()
        with self._store.transaction():
            self._store.append(name, id, step)
        episode.record(step)
        return step

    def _result(
        self, name: str, episode: Episode, last: Reflect, results: list[tuple[Trajectory, Failure | None]]
    ) -> Answer | ApiError:
        if last.best_call is not None:
            call = episode.calls[last.best_call]
            mode, text = episode.split(call)
            return Answer(
                text=text,
                finish_reason=str(call.observe.finish_reason),
                # A forced mode token was sent in the prompt, but counts as part of the reply.
                prompt_tokens=max(0, results[0][0].after_prompt[0].prompt_tokens - bool(episode.ask.mode)),
                mode=mode,
                price=episode.price,
                tokens=episode.tokens,
                stop_reason=str(last.stop),
                calls=len(episode.calls),
                forced=call.observe.ending == Ending.FORCED,
            )
        if last.stop == StopReason.BUDGET:
            return _exhausted(name)
        if results and (failure := results[-1][1]) and failure.cause != Cause.ABANDONED:
            return engine_error(failure)
        return ApiError(499, "disconnected", "The client left.")
