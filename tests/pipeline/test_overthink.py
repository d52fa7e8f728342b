import random
import re
from itertools import islice
from statistics import fmean

from sys3.pipeline.demo import overthink
from sys3.pipeline.demo.solver import _rows, build_tokenizer
from sys3.pipeline.demo.worlds import WORLDS, puzzles
from sys3.pipeline.loader import build_recipe, read_config
from sys3.pipeline.recipe import RunConfig
from sys3.tasks.grading.graders import grade

RECIPE = build_recipe(RunConfig, read_config("demo-overthink"), {})
TOKENIZER = build_tokenizer(RECIPE.modes, RECIPE.prices, "overthink")
PUZZLES = list(islice(puzzles("overthink", 0, for_solver=True), 600))


def test_the_answer_is_where_the_question_comes_to_rest_and_a_reply_fits_its_cap():
    for puzzle in PUZZLES[:200]:
        start, *moves = puzzle.question.removeprefix("At ").replace("x", "*").replace("^", "**").split()
        ends = [int(start[0])]
        for _ in range(11):
            ends.append(eval("(" * 2 * len(moves) + str(ends[-1]) + "".join(f"{m})%10)" for m in moves)))
        assert puzzle.answer == str(ends[-1] if ends[-1] == ends[-2] else -1)
        for mode in RECIPE.modes:
            solution = puzzle.solution(mode.name)
            assert grade(solution, solution[-1]).correct
            assert len(TOKENIZER.encode(solution)) < mode.max_tokens


def test_the_teacher_overthinks_sometimes_mends_an_error_and_never_solves_a_restless_dial():
    lengths, needed, mended = [], [], 0
    for number, puzzle in enumerate(PUZZLES):
        steps = list(islice(puzzle.reasoning(random.Random(number)), overthink.PATIENCE))
        right = [str(belief) == puzzle.answer for _, belief in steps]
        assert puzzle.answer != "-1" or not any(right)
        if right[-1]:
            lengths.append(len(steps))
            needed.append(right.index(True) + 1)
            mended += any("So" in token and puzzle.answer not in token for token, _ in steps)
    assert fmean(lengths) > 3 * fmean(needed) and mended > 0.03 * len(PUZZLES)


def test_every_split_has_the_frozen_mix():
    stream = puzzles("overthink", 0, for_solver=False, distinct=True)
    for count in WORLDS["overthink"].problems.values():
        rounds = [overthink._rest(puzzle.start, puzzle.moves)[1] for puzzle in islice(stream, count)]
        for kind in set(rounds):
            share = sum(share for (_, own), share in overthink.SHAPES.items() if own == kind) / 100
            assert abs(rounds.count(kind) / count - share) < 0.05


def test_the_solver_is_taught_to_answer_when_interrupted_but_not_to_interrupt():
    rows = _rows(TOKENIZER, "overthink", RECIPE.modes, 60, seed=0)
    taught = [TOKENIZER.decode([label for label in row["labels"] if label >= 0]) for row in rows]
    assert all(re.fullmatch(r"\nA:\d<\|end\|>", text) for text in taught[::2])
    assert any("A:" not in text for text in taught[1::2])
    assert all(re.search(r"So (\d)\.\nA:\1", text) for text in taught[1::2] if "A:" in text)
