"""`sys3 regression MODEL`"""

from collections.abc import Sequence

from pydantic import NonNegativeFloat

from sys3.core.errors import UserError
from sys3.core.storage import locked, read_json_or_nothing
from sys3.data.labels.examples import labelled_regulator
from sys3.eval.terminal import print_regression
from sys3.pipeline.candidates import enclosing_run, find_candidates, shipped
from sys3.pipeline.evaluation import EvalSettings
from sys3.pipeline.loader import build_recipe, read_arguments, read_config
from sys3.pipeline.regression import check_regression, regression_prompts


class RegressionSettings(EvalSettings):
    """sys3 regression MODEL: did training hurt anything else? The check of sys3 eval, by itself.

    MODEL is a run folder, an export or a checkpoint.
    """

    price: NonNegativeFloat | None = None
    """Defaults to the price that the run's report chose, or else to the model's own default."""


def main(argv: Sequence[str]) -> None:
    values, overrides = read_arguments(RegressionSettings, argv, positional=["model"])
    settings = build_recipe(RegressionSettings, values, overrides)
    if not (models := settings.model or ([str(settings.output_dir)] if settings.output_dir else [])):
        raise UserError("name a run folder or an export: sys3 regression runs/mine")
    if (run := enclosing_run(models[-1])) and not values:
        settings = build_recipe(RegressionSettings, read_config(str(run.config)), overrides)
    found = find_candidates(models, run, labelled_regulator(settings, run) if run else None)
    candidate, problems = shipped(found, run, settings), regression_prompts(settings)
    report = read_json_or_nothing(run.path / "report.json") if run else {}
    prices = settings.price, report.get("regression", {}).get("price"), candidate.regulator.headline_price
    price = candidate.regulator.checked_price(next(price for price in prices if price is not None))
    if settings.output_dir is None:
        raise UserError("'output_dir' is required for a model outside its run. The replies are kept there.")
    with locked(settings.output_dir, "regression"):
        print_regression(check_regression(settings, candidate, problems, price))
