"""The keys of `sys3 eval`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from sys3.core.errors import UserError
from sys3.core.run_folder import RunFolder
from sys3.core.settings import OneOrMore
from sys3.eval.solver import Solver
from sys3.pipeline.loader import read_config
from sys3.pipeline.recipe import RunConfig


class EvalSettings(RunConfig):
    """Score a run (--config), trained models (--model), or an outcome table alone (--outcomes)."""

    model: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Run folders, checkpoints, exports or a URL. A run folder stands for every checkpoint in it."""
    outcomes: Path | None = None
    """The base model's outcome table, as JSONL, CSV or Parquet. Defaults to the run's."""
    served_name: str | None = None
    """The model's name at the URL, where the server lists more than one."""

    def solver_of(self, table: Path) -> Solver:
        """A run's own table was collected as its config says. With --outcomes, these settings go first."""
        run, collected = RunFolder(table if table.is_dir() else table.parent), {}
        if table in (run.path, run.outcomes) and (run.path / "run.json").is_file():
            with suppress(UserError):
                collected = read_config(str(run.config))
        given = self.model_dump(include=self.model_fields_set)
        # A folder's own word is no reason to run its code.
        trust = {"trust_remote_code": self.trust_remote_code}
        return Solver.of((collected | given if self.outcomes else given | collected) | trust)

    def at_prices_of(self, trained: Sequence[float], headline: float) -> Self:
        """Where these settings leave prices open, a trained model's own apply."""
        prices = list(trained) if self.prices == "auto" else sorted(set(self.prices))
        if self.headline_price is not None:
            headline = self.headline_price
        elif headline not in prices:
            headline = prices[(len(prices) - 1) // 2]
        return self.model_copy(update={"prices": sorted({*prices, headline}), "headline_price": headline})
