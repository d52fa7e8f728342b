"""Runs rollouts on an engine. `roll_out` and `roll_out_in_waves` run many, and `roll_out_live` streams one."""

import asyncio
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from sys3.core.storage import fingerprint
from sys3.core.thinking import END_OF_THINKING
from sys3.core.tools import run_call
from sys3.engines.base import ContinuousEngine, Engine, Listener, LiveEngine
from sys3.errors import UserError
from sys3.rollout.machine import Cues, Rollout, check_room
from sys3.rollout.turns import observation, timeout_of
from sys3.types import Cause, Failure, Request, Segment, ToolCall, Trajectory

Item = TypeVar("Item")

CALLS_AT_ONCE = 16
WAVE_ITEMS, WAVE_SECONDS = 16, 300
"""A continuous engine's results are yielded once this many items have ended, or after this long."""


class Order(NamedTuple):
    """A request for `n` samples of each rollout. The rollouts must have the same prompt.

    Within a sample they share every token until one of them is cued or ends. So modes that differ only in their
    budget cost the longest mode's thinking once, and one answer each.
    """

    rollouts: Sequence[Rollout]
    n: int = 1
    seed: int | None = None
    so_far: Trajectory | None = None
    """A partial reply to continue. By default each rollout starts from its opening."""


Traces = list[list[Trajectory]]
"""An order's replies, by sample and then by rollout. Replies that the engine failed on are left out."""


@dataclass
class _Progress:
    """The state of one order."""

    order: Order
    ended: defaultdict[int, dict[int, Trajectory]] = field(default_factory=lambda: defaultdict(dict))
    """By sample, then by rollout."""
    failure: Failure | None = None
    open_requests: int = 0

    def result(self) -> Traces | Failure:
        # A sample keeps its short budgets even if a longer one failed. Dropping it would bias them to short replies.
        traces = [[ended[index] for index in sorted(ended)] for _, ended in sorted(self.ended.items())]
        # Complete samples come first, so that the rollouts' samples stay paired.
        return sorted(traces, key=len, reverse=True) or self.failure or Failure("the engine gave no reply")


class _Branch(NamedTuple):
    """The rollouts of one order that have written the same so far."""

    progress: _Progress
    samples: range
    replies: dict[int, Trajectory]
    """By the rollout's index in the order."""


def continuation_seed(seed: int | None, so_far: Trajectory, sample: int = 0) -> int | None:
    """A new seed for each continuation, since the same seed would repeat the first segment's random draws."""
    if seed is None or not so_far.after_prompt:
        return seed
    return int(fingerprint(seed, sample, so_far.tokens), 16) % 2**30


def engine_cues(engine: Engine, rollouts: Sequence[Rollout]) -> Cues:
    """Refuses an engine that cannot continue a reply, and a mode with no room to answer, before any work."""
    needed = {text: rollout.template_kwargs for rollout in rollouts for text in rollout.cue_texts}
    cues = {text: engine.cue(text, template_kwargs) for text, template_kwargs in needed.items()}
    check_room({mode.name: mode for rollout in rollouts for mode in rollout.modes}.values(), cues)
    return cues


@dataclass
class _Running(Generic[Item]):
    item: Item
    orders: list[_Progress]
    began: float

    @property
    def has_ended(self) -> bool:
        return not any(progress.open_requests for progress in self.orders)


class _Driver(Generic[Item]):
    """Steps branches through their rollouts, and sends the engine what they ask for."""

    def __init__(self, engine: Engine) -> None:
        self.running: list[_Running[Item]] = []
        self.slowest_seconds: float | None = None
        """The longest that an item has taken. None until one has ended."""
        self._engine = engine
        self._is_continuous = isinstance(engine, ContinuousEngine)
        self._cues: dict[str, Segment] = {}
        self._ready: list[_Branch] = []
        self._unsent: list[Request] = []
        self._asking: dict[int, _Branch] = {}
        """The branch that waits for each open request, by the request's id()."""

    def start(self, item: Item, orders: Sequence[Order]) -> None:
        self._cues |= engine_cues(self._engine, [rollout for order in orders for rollout in order.rollouts])
        started = [_Progress(order) for order in orders]
        for progress, order in zip(started, orders, strict=True):
            replies = {index: order.so_far or rollout.opening for index, rollout in enumerate(order.rollouts)}
            self._ready.append(_Branch(progress, range(order.n), replies))
        self.running.append(_Running(item, started, time.time()))

    def next_ended(self) -> list[tuple[Item, list[Traces | Failure]]]:
        """Works until some item has ended, or until all have if the engine is not continuous."""
        enough = 1 if self._is_continuous else len(self.running)
        self._step_ready_branches()
        while len(ended := [each for each in self.running if each.has_ended]) < enough:
            self._ask_engine()
            self._step_ready_branches()
        self.running = [each for each in self.running if not each.has_ended]
        self.slowest_seconds = max(self.slowest_seconds or 0, *(time.time() - each.began for each in ended))
        return [(each.item, [progress.result() for progress in each.orders]) for each in ended]

    def _forks(self, branch: _Branch) -> Iterator[tuple[_Branch, Request | ToolCall]]:
        """Splits a branch by what its rollouts need next."""
        order = branch.progress.order
        alike: defaultdict[object, dict[int, Request]] = defaultdict(dict)
        calling: defaultdict[ToolCall, dict[int, Trajectory]] = defaultdict(dict)
        for index, before in branch.replies.items():
            so_far, request = order.rollouts[index].step(before, self._cues)
            if request is None:
                branch.progress.ended[branch.samples[0]][index] = so_far
            elif isinstance(request, ToolCall):
                calling[request][index] = so_far
            else:
                # An answer under a schema cannot pause at another rollout's lower cap and go on.
                is_constrained = request.response_format and END_OF_THINKING in so_far.text
                own_cap = request.max_tokens if is_constrained else 0
                alike[so_far.segments, repr(request.sampling), tuple(request.stop), own_cap][index] = request
        yield from ((branch._replace(replies=replies), call) for call, replies in calling.items())
        for requests in alike.values():
            shortest = min(requests.values(), key=lambda request: request.max_tokens)
            shared = replace(
                shortest,
                n=len(branch.samples),
                seed=continuation_seed(order.seed, shortest.so_far, branch.samples[0]),
                may_continue=any(
                    r.may_continue or r.max_tokens > shortest.max_tokens for r in requests.values()
                ),
            )
            yield branch._replace(replies={index: r.so_far for index, r in requests.items()}), shared

    def _after_call(self, branch: _Branch, call: ToolCall) -> _Branch | None:
        rollouts, (first, so_far) = branch.progress.order.rollouts, next(iter(branch.replies.items()))
        step = rollouts[first].step_at(so_far)
        done = run_call(call, timeout_of(call, step))
        encoded = self._engine.encode(observation(done, step))
        if isinstance(encoded, Failure):
            branch.progress.failure = encoded
            return None
        replies = {
            i: rollouts[i].observed(reply, done, encoded, self._cues) for i, reply in branch.replies.items()
        }
        return branch._replace(replies=replies)

    def _step_ready_branches(self) -> None:
        """Runs tools until every branch has ended or needs the engine, which then gets the largest batch."""
        while needs := [fork for branch in self._ready for fork in self._forks(branch)]:
            for branch, need in needs:
                if isinstance(need, Request):
                    self._unsent.append(need)
                    self._asking[id(need)] = branch
                    branch.progress.open_requests += 1
            calls = [(branch, need) for branch, need in needs if isinstance(need, ToolCall)]
            with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
                self._ready = list(filter(None, pool.map(lambda pair: self._after_call(*pair), calls)))
        self._ready = []

    def _ask_engine(self) -> None:
        """Waits for every reply, or on a continuous engine for the first."""
        requests, self._unsent = self._unsent, []
        answered: Iterable[tuple[Request, list[Segment] | Failure]]
        if isinstance(self._engine, ContinuousEngine):
            answered = self._engine.advance(requests)
        else:
            answered = zip(requests, self._engine.generate(requests), strict=True)
        for request, result in answered:
            branch = self._asking.pop(id(request))
            branch.progress.open_requests -= 1
            if isinstance(result, Failure):
                branch.progress.failure = result
                continue
            rollouts = branch.progress.order.rollouts
            for sample, segment in zip(branch.samples, result, strict=False):
                replies = {
                    i: rollouts[i].extended(reply, request, segment) for i, reply in branch.replies.items()
                }
                self._ready.append(_Branch(branch.progress, range(sample, sample + 1), replies))


@dataclass
class _Wave(Generic[Item]):
    """Gathers the items that have ended, until they are yielded together."""

    size: int
    ended: list[tuple[Item, list[Traces | Failure]]] = field(default_factory=list)
    began: float = field(default_factory=time.time)
    follows_a_reply: bool = False
    """An item of an earlier wave got a reply."""

    @property
    def answered(self) -> int:
        """How many of its items got a reply."""
        return sum(any(not isinstance(result, Failure) for result in results) for _, results in self.ended)

    @property
    def places_held(self) -> int:
        """How many of its items count against `at_once`, so that a kill loses no more items than that.

        Failed items count only until the first reply, so an engine that refuses everything gets just one batch.
        """
        return self.answered if self.answered or self.follows_a_reply else len(self.ended)

    @property
    def is_due(self) -> bool:
        """Only replies count. Refusals come back first, and a wave of them would look like a dead engine."""
        is_late = time.time() - self.began > WAVE_SECONDS
        return self.answered >= (1 if is_late else self.size)


def roll_out_in_waves(
    engine: Engine,
    items: Iterable[Item],
    orders_of: Callable[[Item], Sequence[Order]],
    at_once: int,
    until: float = math.inf,
) -> Iterator[list[tuple[Item, list[Traces | Failure]]]]:
    """Works on `at_once` items at a time, and yields those that have ended, each with its orders' results.

    On a continuous engine items start as others end, so one long reply holds nothing up. On any other engine, a
    wave is a whole batch. After the first `at_once`, no item starts that might not end by the time `until`.
    An item that has started always ends, or long replies would be under-represented.
    """
    driver, waiting = _Driver[Item](engine), iter(items)
    wave = _Wave[Item](size=min(WAVE_ITEMS, math.ceil(at_once / 2)))
    while True:
        if driver.slowest_seconds is None or time.time() + driver.slowest_seconds < until:
            for item in itertools.islice(waiting, at_once - len(driver.running) - wave.places_held):
                driver.start(item, orders_of(item))
        if not driver.running:
            return
        try:
            wave.ended += driver.next_ended()
        except UserError:
            if wave.answered:
                yield wave.ended
            raise
        if wave.is_due or not driver.running:
            yield wave.ended
            wave = _Wave(wave.size, follows_a_reply=wave.follows_a_reply or wave.answered > 0)


def roll_out(engine: Engine, orders: Sequence[Order]) -> list[Traces | Failure]:
    """For each order its traces (`n`, or fewer if some failed), or why there are none."""
    (((_, results),),) = roll_out_in_waves(engine, [orders], lambda all_orders: all_orders, 1)
    return results


_TOOL_THREADS = ThreadPoolExecutor(256)
"""Separate from asyncio's own threads, which the local engine needs and a few slow tools would fill."""


async def roll_out_live(
    engine: LiveEngine,
    rollout: Rollout,
    cues: Cues,
    seed: int | None,
    listener: Listener | None,
    keep_call: Callable[[ToolCall], Awaitable[None]] | None = None,
    announce: Callable[[ToolCall, Trajectory], None] | None = None,
) -> tuple[Trajectory, Failure | None]:
    """Returns the trajectory, and the failure that cut it short, if any. The listener hears forced text too.

    `announce` gets each tool call before it runs. `keep_call` gets the call's raw result before the model does.
    """
    so_far, heard = rollout.opening, 0
    while True:
        so_far, request = rollout.step(so_far, cues)
        is_aside = isinstance(request, Request) and request.aside
        unheard = "" if is_aside else "".join(segment.shown for segment in so_far.segments[heard:])
        is_wanted = not listener or listener(unheard)
        if request is None:
            return so_far, None
        if not is_wanted and so_far.after_prompt:
            return so_far, Failure("nobody is listening", Cause.ABANDONED)
        if isinstance(request, ToolCall):
            heard, step = len(so_far.segments), rollout.step_at(so_far)
            if announce:
                announce(request, so_far)
            call = await asyncio.wrap_future(
                _TOOL_THREADS.submit(run_call, request, timeout_of(request, step))
            )
            if keep_call:
                await keep_call(call)
            if isinstance(encoded := await engine.encode(observation(call, step)), Failure):
                return so_far, encoded
            so_far = rollout.observed(so_far, call, encoded, cues)
            continue
        result = await engine.generate(
            replace(request, seed=continuation_seed(seed, so_far)), None if is_aside else listener
        )
        if isinstance(result, Failure):
            return so_far, result
        so_far = rollout.extended(so_far, request, result)
        heard = heard if is_aside else len(so_far.segments)
