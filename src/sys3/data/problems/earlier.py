"""Mixes the problems of earlier rounds into a new one, so that the model neither forgets them nor does so unseen."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import get_args

from sys3.core.progress import note, warn
from sys3.core.run_folder import RunFolder
from sys3.core.types import Problem, Split
from sys3.data.problems.seen import Seen, mark, run_before, run_of, seen_before
from sys3.data.problems.settings import DataSettings
from sys3.data.problems.snapshot import SNAPSHOT, saved_problems

FEWEST_OLD_PROBLEMS = 200
"""In each split, so that even a handful of feedback cannot hide a large loss on the old traffic."""
_OF_A_ROUND = re.compile(r"round \d+: ")


def _runs(model: Path) -> Iterator[tuple[int, RunFolder]]:
    """Latest first, as far back as their folders are there."""
    run, later = run_of(model), math.inf
    # A folder that was used again holds a later round, and would close a circle.
    while run and (run.path / SNAPSHOT).exists() and (number := seen_before(run).rounds + 1) < later:
        yield number, run
        run, later = run_before(run), number


def _earlier_problems(model: Path) -> Iterator[Problem]:
    """Under ids and source names that say which round first had them."""
    for number, run in _runs(model):
        for problem in chain.from_iterable(saved_problems(run, split) for split in get_args(Split)):
            if _OF_A_ROUND.match(problem.source):
                yield problem
            else:
                source = f"round {number}: {problem.source or run.path.name}"
                yield replace(problem, id=f"round{number}-{problem.id}", source=source)


def old_problems(settings: DataSettings, model: Path, seen: Seen, new: Sequence[Problem]) -> list[Problem]:
    """Each stays in its split. Sources take turns, so that a large round does not crowd out a small one."""
    if not settings.old_per_new:
        return []
    by_template = settings.group_by_template
    asked, ids = {mark(problem) for problem in new}, {problem.id for problem in new}
    split_of = {mark(problem, by_template): problem.split for problem in new}
    pools: dict[Split | None, dict[str, list[Problem]]] = defaultdict(lambda: defaultdict(list))
    for problem in _earlier_problems(model):
        split, own = problem.split, mark(problem)
        if own in asked or problem.id in ids or split in seen.barred(problem, by_template):
            continue
        if not by_template or split_of.get(mark(problem, by_template), split) == split:
            asked.add(own)
            ids.add(problem.id)
            pools[split][problem.source].append(problem)
    old: list[Problem] = []
    for split, by_source in pools.items():
        wanted = math.ceil(settings.old_per_new * sum(problem.split == split for problem in new))
        in_turn = filter(None, chain.from_iterable(zip_longest(*by_source.values())))
        old += islice(in_turn, max(wanted, FEWEST_OLD_PROBLEMS))
    if old:
        note(f"{len(old):,} problems of earlier rounds join the {len(new):,} new ones; see old_per_new.")
    elif not next(_runs(model), None):
        warn(
            f"{model} lies outside its run folder, so no old problems are mixed in, and the model may forget "
            "them. List them in --data beside the new ones; --old_per_new 0 ends this warning."
        )
    return old
