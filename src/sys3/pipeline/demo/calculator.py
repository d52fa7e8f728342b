"""One exact sum or product, such as 347*26, with a calculator at hand.

Four kinds come equally often. Some need no working, long sums can be written out, and long products are
beyond a tiny model however it writes them.
"""

import random
import re
from dataclasses import dataclass
from typing import Self

KINDS = (("*", (10, 100)), ("+", range(1, 10)), ("+", range(100, 1000)), ("*", range(11, 100)))
"""A sign, and the numbers that may follow it."""
PRACTICE = {
    "direct": (0.25, 0.75, 0.12, 0.06),
    "written": (0.12, 0.4, 1.0, 0.06),
    "calculator": (0.2, 0.2, 0.2, 0.2),
}
"""By kind, the share of its lessons that the solver keeps: most of what is slow to learn but within reach."""
RESULT = re.compile(r"=(\d+>>)")


@dataclass(frozen=True)
class Calculation:
    left: int
    sign: str
    right: int

    @staticmethod
    def draw_shape(rng: random.Random) -> int:
        """The kind."""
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
