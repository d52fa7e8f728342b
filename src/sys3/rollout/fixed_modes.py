"""How collection gets a reply in one mode: by its instruction, or from a trained model by its token."""

from sys3.core.modes import Mode
from sys3.core.regulator import Regulator
from sys3.core.types import Problem
from sys3.rollout.machine import Rollout


def in_mode(problem: Problem, mode: Mode, trained: Regulator | None) -> Rollout:
    """A trained model is shown its own headline price, so a run's prices can change with nothing sampled anew."""
    if trained is None:
        return Rollout.instructed(problem, mode)
    return Rollout.priced(
        problem.messages, trained.headline_price, [mode], mode, lang=problem.lang, task=problem.task
    )
