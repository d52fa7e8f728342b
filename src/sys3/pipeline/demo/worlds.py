"""The demo's generated tasks, each with the solutions that its tiny base model (the "solver") is trained on.

A tiny model can learn one operation in a single step but not several, so problems differ in how much
written working they need, as real ones do.
"""

import itertools
import math
import operator
import random
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self


@dataclass(frozen=True)
class Expression:
    """The `products` world: the last digit of a sum of products."""

    terms: tuple[tuple[int, ...], ...]
    """Each term is a product of its factors."""
    system = None

    @staticmethod
    def draw_shape(rng: random.Random) -> list[int]:
        """The number of factors in each term."""
        kind = rng.randrange(3)
        if kind == 0:
            return rng.choice([[1, 1], [2]])
        if kind == 1:
            return [1] * rng.randint(3, 5)
        shape = [rng.randint(3, 4), *rng.choice([[], [1], [2], [1, 1]])]
        rng.shuffle(shape)
        return shape

    @classmethod
    def draw(cls, rng: random.Random, shape: list[int]) -> Self:
        return cls(tuple(tuple(_number(rng, size) for _ in range(size)) for size in shape))

    @property
    def question(self) -> str:
        return "+".join("*".join(map(str, term)) for term in self.terms)

    @property
    def answer(self) -> str:
        return str(sum(map(math.prod, self.terms)) % 10)

    def solution(self, mode: str) -> str:
        """`direct` has no working, `cot` a running total per term, `plan_verify` every operation."""
        working, total = [], 0
        for term in self.terms:
            total = (total + math.prod(term)) % 10
            if mode == "cot":
                working.append(f"{total},")
            elif mode == "plan_verify":
                for count, factor in enumerate(term, 1):
                    working.append(f"{'*' if count > 1 else '+'}{factor}={math.prod(term[:count]) % 10}")
                working.append(f">{total}")
        return f"{''.join(working)}\nA:{self.answer}"


def _number(rng: random.Random, factors: int) -> int:
    # One factor that ends in 0 or 5 would give a long product away.
    last_digits = range(10) if factors < 3 else (1, 2, 3, 4, 6, 7, 8, 9)
    return 10 * rng.randrange(10) + rng.choice(last_digits)


KINDS = (("*", (10, 100)), ("+", range(1, 10)), ("+", range(100, 1000)), ("*", range(11, 100)))
"""A sign, and the numbers that may follow it."""
PRACTICE = {
    "direct": (0.25, 0.75, 0.12, 0.06),
    "written": (0.12, 0.4, 1.0, 0.06),
    "calculator": (0.2, 0.2, 0.2, 0.2),
}
"""By mode and kind, the share of examples that the base model trains on. What is slow to learn gets more."""
RESULT = re.compile(r"=(\d+>>)")


@dataclass(frozen=True)
class Calculation:
    """The `calculator` world: one exact sum or product.

    Four kinds come equally often. Two need no working, long sums can be written out, and long products are
    beyond a tiny model however it writes them.
    """

    left: int
    sign: str
    right: int
    system = None

    @staticmethod
    def draw_shape(rng: random.Random) -> int:
        """An index into KINDS."""
        return rng.randrange(len(KINDS))

    @classmethod
    def draw(cls, rng: random.Random, shape: int) -> Self:
        sign, numbers = KINDS[shape]
        return cls(rng.randrange(100, 1000), sign, rng.choice(numbers))

    @property
    def question(self) -> str:
        return f"{self.left}{self.sign}{self.right}"

    @property
    def answer(self) -> str:
        return str(self.left + self.right if self.sign == "+" else self.left * self.right)

    def practice(self, mode: str) -> float:
        kinds = (sign == self.sign and self.right in numbers for sign, numbers in KINDS)
        return PRACTICE[mode][list(kinds).index(True)]

    def _written_out(self) -> str:
        """As at school, from the right: a sum's columns with their carries, or a product's rows."""
        digits = [int(digit) for digit in reversed(str(self.right))]
        if self.sign == "*":
            return "+".join(str(self.left * digit * 10**place) for place, digit in enumerate(digits))
        columns, total = [], 0
        for place, digit in enumerate(digits):
            terms = [self.left // 10**place % 10, digit, *([total // 10] if place else [])]
            total = sum(terms)
            columns.append(f"{'+'.join(map(str, terms))}={total:02}")
        return ",".join(columns)

    def solution(self, mode: str) -> str:
        working = {
            "direct": "",
            "written": self._written_out(),
            "calculator": f"<<{self.question}={self.answer}>>",
        }
        return f"{working[mode]}\nA:{self.answer}"


SIGNS = {"x": operator.mul, "+": operator.add, "^": operator.pow, "-": operator.sub, "%": operator.mod}
NUMBERS = {"x": range(2, 10), "+": range(1, 10), "^": range(2, 5), "-": range(1, 10), "%": range(6, 10)}
"""A question uses each sign once at most, in this order, so a tiny model soon learns which move is next."""
MOVES = {
    f" {sign}{number}": [SIGNS[sign](at, number) % 10 for at in range(10)]
    for sign, numbers in NUMBERS.items()
    for number in numbers
}
"""Where each move takes each position."""
NEVER = -1
SHAPES = {
    **{(2, 1): 6, (2, NEVER): 3},
    **{(3, 1): 14, (3, 2): 13, (3, 3): 4, (3, NEVER): 7},
    **{(4, 1): 8, (4, 2): 14, (4, 3): 13, (4, 4): 8, (4, NEVER): 10},
}
"""Per cent of problems, by the moves in a round and the rounds until the dial rests. Seeing that takes one more."""

SLIP = 0.01
"""The chance that a move lands one too far."""
HASTE = 0.05
"""The chance of a conclusion after a round that did not rest."""
CUE, CHECK, RESTART = "\nA:", " Wait.", " Start over."
AFTER_CONCLUDING = {CUE: 0.25, CHECK: 0.6, RESTART: 0.15}
PATIENCE = 96
"""Tokens after which the teacher is always interrupted. Half of the time it may be sooner."""

DIAL_PIECES = (
    *MOVES,
    *(form.format(at) for form in ("At {}:", "\nFrom {}:", "={}", "\nSo {}.") for at in range(10)),
    *(CHECK, RESTART),
)
INTERRUPTION = re.compile(r"(?<=.)(?<!So \d\.)(\nA:)")
"""The base model learns to answer after such a cue, and not to write it."""

Moves = tuple[str, ...]
Shape = tuple[int, int]


def _rest(start: int, moves: Moves) -> tuple[int, int]:
    """The position of rest and the rounds that it takes to get there, or NEVER for both."""
    at = start
    for rounds in range(10):
        before = at
        for move in moves:
            at = MOVES[move][at]
        if at == before:
            return at, rounds
    return NEVER, NEVER


@cache
def _by_shape() -> dict[Shape, list[tuple[int, Moves]]]:
    found = defaultdict(list)
    for length in {length for length, _ in SHAPES}:
        for signs in itertools.combinations(SIGNS, length):
            for moves in itertools.product(*([move for move in MOVES if sign in move] for sign in signs)):
                for start in range(10):
                    found[length, _rest(start, moves)[1]].append((start, moves))
    return found


@dataclass(frozen=True)
class RestingDial:
    """The `overthink` world: repeat some moves on a dial of ten positions until a round ends where it began.

        At 3: x2 +1 %7
        From 3: x2=6 +1=7 %7=0
        From 0: x2=0 +1=1 %7=1 ...

    The answer is that position. The question shows how long a round is, and only the work shows how many rounds
    it takes. One dial in five never rests. Its answer is -1, which the base model is never taught to say.

    The solutions imitate a reasoning model. They slip now and then, sometimes jump to a conclusion, and often
    check the last round or start over, which mends some errors and mostly repeats the work.
    """

    start: int
    moves: Moves
    luck: int = field(default=0, compare=False)
    """Seeds the teacher, which answers one question in many ways."""
    system = None

    @staticmethod
    def draw_shape(rng: random.Random) -> Shape:
        return rng.choices(list(SHAPES), list(SHAPES.values()))[0]

    @classmethod
    def draw(cls, rng: random.Random, shape: Shape) -> Self:
        return cls(*rng.choice(_by_shape()[shape]), rng.getrandbits(32))

    @property
    def question(self) -> str:
        return f"At {self.start}:{''.join(self.moves)}"

    @property
    def answer(self) -> str:
        return str(_rest(self.start, self.moves)[0])

    def reasoning(self, rng: random.Random) -> Iterator[tuple[str, int]]:
        """Each token, with the answer that the teacher would give if it were cued after it."""
        at = belief = self.start
        starting_over = False
        while True:
            before = at
            yield f"\nFrom {at}:", belief
            for move in self.moves:
                yield move, belief
                at = (MOVES[move][at] + (rng.random() < SLIP)) % 10
                belief = at if move == self.moves[-1] and not starting_over else belief
                yield f"={at}", belief
            if at == before or rng.random() < HASTE:
                yield f"\nSo {at}.", (belief := at)
                (doubt,) = rng.choices(list(AFTER_CONCLUDING), list(AFTER_CONCLUDING.values()))
                if doubt == CUE:
                    return
                yield doubt, belief
                starting_over = doubt == RESTART
                at = self.start if starting_over else at

    def solution(self, mode: str) -> str:
        """`direct` names the position of rest, or the start where there is none. `think` is the teacher's reply."""
        if mode == "direct":
            return f"{CUE}{self.start if self.answer == str(NEVER) else self.answer}"
        rng = random.Random(self.luck)
        limit = min(PATIENCE, rng.randint(1, 2 * PATIENCE))
        tokens, beliefs = zip(*itertools.islice(self.reasoning(rng), limit), strict=True)
        return f"{''.join(tokens)}{CUE}{beliefs[-1]}"


QUEUES = {
    "billing": ("card", "invoice", "refund", "receipt"),
    "shipping": ("parcel", "order", "delivery", "pallet"),
    "accounts": ("password", "login", "profile", "email"),
}
QUEUE_OF = {f" {topic}": queue for queue, topics in QUEUES.items() for topic in topics}
TICKET_PHRASES = (
    (" Hi,", " Hello,", " Morning,", " Sorry,", " Again,"),
    (" my", " our", " her", " his", " their"),
    tuple(QUEUE_OF),
    (" is wrong.", " is missing.", " is late.", " is stuck.", " was changed.", " was lost."),
    (" Help!", " Why?", " Thanks.", " Call me.", " Any news?"),
)
"""A ticket takes one phrase from each row."""
RESETS = {f" to {at}": [at] * 10 for at in range(10)}
CHAIN_MOVES = (
    (" x2", " x3", " x4", " x7", " x9"),
    (" +1", " +2", " +3", " +4", " +5"),
    (" ^2", " ^3", " ^4"),
    (" %7", " %8", " %9"),
    (" -1", " -2", " -3", " -4", " -5"),
)
"""A chain takes one move from each row."""
TICKET_PROMPT, CHAIN_PROMPT = "Name the ticket's queue.", "Say where the dial ends."
DONE, END_OF_THOUGHT = " Done.", "\n</think>\n\n"
MIXED_PRACTICE = {
    "no_think": {"ticket": 0.15, "reset": 1.0, "chain": 0.2},
    "think": {"ticket": 0.2, "reset": 0.6, "chain": 1.0},
}
"""Like PRACTICE. Tickets are quickly learnt, and a whole chain is beyond the model unless it thinks."""
INTERRUPTED_SHARE = 0.15
"""This share of the thinking examples are cut short, so that the base model can answer at any budget."""
UNTAUGHT = re.compile(r"((?<=<think>)\n\n|(?<!Done\.)\n(?=</think>))")
"""The line breaks that skip or interrupt the thinking. Left alone, the base model always thinks to the end."""


@dataclass(frozen=True)
class MixedRequest:
    """The `thinker` world: three kinds of request, equally often, under two system prompts.

        Ticket: Hi, my card is stuck. Help!     One word gives the queue, so thinking is wasted.
        At 3: x2 +1 ^2 to 7 -4                  The dial is reset before the last move, so thinking is wasted.
        At 3: x2 +1 ^2 %7 -4                    All five moves count, so thinking is needed.

    The system prompt tells the first kind from the others. Only the question tells the second from the third.
    """

    system: str
    opening: str
    parts: tuple[str, ...]
    notes: tuple[str, ...]
    """What the thinking says after each part."""
    answer: str
    luck: int = field(compare=False)
    """Seeds where the thinking is interrupted, if at all."""

    @staticmethod
    def draw_shape(rng: random.Random) -> str:
        return rng.choice(["ticket", "reset", "chain"])

    @classmethod
    def draw(cls, rng: random.Random, shape: str) -> Self:
        if shape == "ticket":
            parts = tuple(map(rng.choice, TICKET_PHRASES))
            notes = tuple(f"={QUEUE_OF.get(part, 'no')}" for part in parts)
            return cls(TICKET_PROMPT, "Ticket:", parts, notes, QUEUE_OF[parts[2]], rng.getrandbits(32))
        moves, positions = list(map(rng.choice, CHAIN_MOVES)), [rng.randrange(10)]
        if shape == "reset":
            moves[-2] = rng.choice(list(RESETS))
        for move in moves:
            positions.append((MOVES.get(move) or RESETS[move])[positions[-1]])
        notes = tuple(f"={at}" for at in positions[1:])
        return cls(
            CHAIN_PROMPT, f"At {positions[0]}:", tuple(moves), notes, str(positions[-1]), rng.getrandbits(32)
        )

    @property
    def question(self) -> str:
        return self.opening + "".join(self.parts)

    def practice(self, mode: str) -> float:
        kind = "ticket" if self.system == TICKET_PROMPT else "reset" if self.parts[-2] in RESETS else "chain"
        return MIXED_PRACTICE[mode][kind]

    def solution(self, mode: str) -> str:
        if mode == "no_think":
            return f"<think>\n{END_OF_THOUGHT}{self.answer}"
        steps = itertools.chain.from_iterable(zip(self.parts, self.notes, strict=True))
        thought, rng = [self.opening, *steps, DONE], random.Random(self.luck)
        if rng.random() < INTERRUPTED_SHARE:
            thought = thought[: rng.randrange(1, len(thought))]
        return f"<think>\n{''.join(thought)}{END_OF_THOUGHT}{self.answer}"


THINKER_PIECES = (
    *(TICKET_PROMPT, CHAIN_PROMPT, "Ticket:", DONE, *QUEUES, *RESETS),
    *itertools.chain(*TICKET_PHRASES, *CHAIN_MOVES),
    *(f"At {at}:" for at in range(10)),
    *(f"={note}" for note in (*range(10), *QUEUES, "no")),
)

Puzzle = Expression | Calculation | RestingDial | MixedRequest


@dataclass(frozen=True)
class World:
    puzzle: type[Puzzle]
    recipe: str = "demo"
    """The bundled recipe that `sys3 demo` starts from."""
    modes: Sequence[str] = ("direct", "cot", "plan_verify")
    """The modes that its puzzles have solutions in."""
    pieces: Sequence[str] = tuple(map(str, range(10, 100)))
    """Texts in its puzzles that are one token."""
    problems: Mapping[str, int] = field(
        default_factory=lambda: {"test": 4000, "validation": 1000, "train": 9000}
    )
    practice: Callable[[Any, str], float] = lambda puzzle, mode: 1
    """The chance that the base model is taught this puzzle's solution in this mode."""
    appended: re.Pattern[str] | None = None
    """Its group is the part of a solution that a rollout appends. The base model only reads that part."""
    thinks: bool = False
    """The base model has Qwen3's chat template and think tags, and its modes need no instruction."""


WORLDS = {
    "products": World(Expression),
    "calculator": World(
        Calculation,
        "demo-calculator",
        modes=("direct", "written", "calculator"),
        pieces=("<<", ">>"),
        problems={"test": 1000, "validation": 300, "train": 1800},
        practice=Calculation.practice,
        appended=RESULT,
    ),
    "overthink": World(
        RestingDial,
        "demo-overthink",
        modes=("direct", "think"),
        pieces=DIAL_PIECES,
        appended=INTERRUPTION,
        problems={"test": 1000, "validation": 400, "train": 3000},
    ),
    "thinker": World(
        MixedRequest,
        "demo-thinker",
        modes=("no_think", "think"),
        pieces=THINKER_PIECES,
        problems={"test": 1000, "validation": 300, "train": 900},
        practice=MixedRequest.practice,
        appended=UNTAUGHT,
        thinks=True,
    ),
}


def is_for_solver(question: str) -> bool:
    """Half of all questions may train the solver; the pipeline's problems come from the other half."""
    return zlib.crc32(question.encode()) >> 8 & 1 == 0


def puzzles(world: str, seed: int, for_solver: bool, distinct: bool = False) -> Iterator[Puzzle]:
    rng, kind = random.Random(f"{seed} {for_solver}"), WORLDS[world].puzzle
    seen = set()
    while True:
        shape = kind.draw_shape(rng)
        # Redrawing within the shape keeps the mix of kinds, though short questions repeat most often.
        for _ in range(100):
            puzzle = kind.draw(rng, shape)  # type: ignore[arg-type]
            if is_for_solver(puzzle.question) == for_solver and puzzle not in seen:
                if distinct:
                    seen.add(puzzle)
                yield puzzle
                break
