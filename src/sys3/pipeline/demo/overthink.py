"""Repeat some moves on a dial of ten positions until a round ends where it began. The answer is that position.

    At 3: x2 +1 %7
    From 3: x2=6 +1=7 %7=0
    From 0: x2=0 +1=1 %7=1 ...

The question shows how long a round is, and only the work shows how many it takes. One dial in five never rests;
its answer is -1, which the solver does not know to say.

The solver's teacher reasons as reasoning models do. It slips now and then, sometimes jumps to a conclusion, and
seldom trusts one: it checks the last round or starts over, which mends some errors and mostly repeats itself.
"""

import itertools
import operator
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Self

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

PIECES = (
    *MOVES,
    *(form.format(at) for form in ("At {}:", "\nFrom {}:", "={}", "\nSo {}.") for at in range(10)),
    *(CHECK, RESTART),
)
INTERRUPTION = re.compile(r"(?<=.)(?<!So \d\.)(\nA:)")
"""The solver learns to answer after such a cue, and not to write it."""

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
    start: int
    moves: Moves
    luck: int = field(default=0, compare=False)
    """Seeds the teacher, which answers one question in many ways."""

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
