"""`sys3 simulate`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from sys3.eval.settings import HarnessSettings, PolicyNames
from sys3.pipeline.loader import load_settings

MAX_SAMPLES = 1_000_000


class SimulateSettings(HarnessSettings):
    """Runs the harness on a synthetic stream of easy, medium and hard tasks. Every figure is simulated."""

    tasks: PositiveInt = 2000
    """Tasks in the scored stream, and in the separate one that policies learn on."""
    k: PositiveInt = 8
    """Samples per task and mode."""
    signal: Literal["length", "word", "plan"] = "length"
    """What shows a task's difficulty: its length, roughly, or one word at equal length and digit count.
    With plan, the modes are 15 plans, and two words show which steps pay, how many and in what order."""
    policies: PolicyNames = Field(["thompson:none", "thompson", "router"])
    """As for `sys3 eval`. A bandit that is told the true difficulty is always added."""
    output_dir: Path | None = None
    """Where to write report.json and report.html."""

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        # The plan stream has five times the modes.
        limit = MAX_SAMPLES // 5 if self.signal == "plan" else MAX_SAMPLES
        if self.tasks * self.k > limit:
            raise ValueError(f"tasks × k may be at most {limit:,}")
        return self


def main(argv: Sequence[str]) -> None:
    settings = load_settings(SimulateSettings, argv)

    from sys3.eval.page import write_report
    from sys3.eval.simulation import simulate
    from sys3.eval.terminal import print_report

    report = simulate(settings, settings.tasks, settings.k, settings.signal)
    if settings.output_dir:
        write_report(report, settings.output_dir)
    print_report(report)
