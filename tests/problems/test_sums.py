import re
from collections import Counter

from sys3.config.loader import build_recipe, read_config
from sys3.config.recipe import Recipe
from sys3.problems import load_problems


def test_the_sums_recipe_fills_its_splits_with_right_answers_and_no_leak():
    problems = load_problems(build_recipe(Recipe, read_config("smollm2-sums"), {}))
    numbers = [tuple(sorted(map(int, re.findall(r"\d+", problem.question)))) for problem in problems]

    assert Counter(problem.split for problem in problems) == {"train": 600, "validation": 100, "test": 1500}
    assert [int(problem.answer) for problem in problems] == list(map(sum, numbers))
    assert len(set(numbers)) == len(problems)
