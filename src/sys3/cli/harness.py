"""The harness's commands: compare, modes, regression, simulate and live."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from sys3.config.harness import HarnessSettings, LiveSettings, PolicyNames
from sys3.core.manifest import trained_folder
from sys3.core.progress import note
from sys3.core.run_folder import RunFolder
from sys3.core.settings import FolderSettings, GroupingSettings, PriceSettings, Settings
from sys3.core.storage import locked, read_json, read_json_or_nothing
from sys3.errors import UserError
from sys3.harness.comparison import PER_PROBLEM_FILE, PREVIOUS, ScoredModel, print_comparison
from sys3.harness.tables import print_regression, print_report
from sys3.labels.examples import labelled_manifest
from sys3.labels.rules import training_grid
from sys3.outcomes.table import spooled_outcomes
from sys3.pipeline.candidates import (
    EvalSettings,
    enclosing_run,
    find_candidates,
    is_url,
    lasting_identity,
    shipped,
    with_keys_of_run,
)
from sys3.pipeline.launch import run_here
from sys3.pipeline.loader import build_recipe, load_settings, read_arguments, read_config
from sys3.pipeline.regression import check_regression, regression_prompts
from sys3.problems.files import print_rows


class CompareSettings(Settings):
    """sys3 compare A B: what B saves and loses against A, on the test problems that they have in common.

    If B was trained from A's export, those are all of B's test problems, and each source gets a verdict.
    """

    a: Path
    """A run folder, its export, or a folder that sys3 eval wrote a model's report to."""
    b: Path
    """The model to compare with A, named in the same way."""


def _report_folder(path: Path) -> Path:
    return path.resolve().parent if (path / "origin.json").is_file() else path


def _as_previous(path: Path, later: Path) -> ScoredModel | None:
    """The model as the run that started from it has scored it, if `later` is such a run or its export."""
    folder, model = _report_folder(later), path if trained_folder(str(path)) else RunFolder(path).export
    previous = read_json_or_nothing(folder / "report.json").get(PREVIOUS)
    if previous and previous["identity"] == lasting_identity(model) and (folder / PER_PROBLEM_FILE).is_file():
        return ScoredModel.read(str(path), folder, PREVIOUS)
    return None


def _scored_model(path: Path) -> ScoredModel:
    origin = read_json(path / "origin.json") if (path / "origin.json").is_file() else {}
    run = RunFolder(_report_folder(path))
    report = run.path / "report.json"
    if not report.is_file():
        raise UserError(
            f"{path} is not a scored run or its export. Score a model with sys3 eval --model FOLDER "
            "--output_dir REPORT, and compare that REPORT."
        )
    if origin and read_json(report).get("scored_as", {}).get(origin["stage"]) != origin["scored_as"]:
        raise UserError(f"{report} is not about the model in {path}. Run sys3 eval on its run first.")
    if not (run.path / PER_PROBLEM_FILE).is_file():
        if not run.exists:
            raise UserError(f"the report in {path} has no model's figures per problem. Run sys3 eval on one.")
        note(f"{run.path} has no figures per problem yet; scoring its stored replies again.")
        with redirect_stdout(sys.stderr):
            run_here("eval/regret.py", ["--config", str(run.config)])
    return ScoredModel.read(str(path), run.path, origin.get("stage"))


def compare_command(argv: Sequence[str]) -> None:
    settings = load_settings(CompareSettings, argv, positional=["a", "b"])
    a, b = settings.a, settings.b
    print_comparison(_as_previous(a, b) or _scored_model(a), _as_previous(b, a) or _scored_model(b))


class AdmissionSettings(FolderSettings, PriceSettings, GroupingSettings):
    """Print a JSON line per mode: whether it earns its place, and its gain. Test problems are not used."""

    outcomes: Path | None = None
    """The outcome table, as JSONL, CSV or Parquet. Defaults to the run's."""
    folds: int = Field(5, ge=2, le=100)
    """Cross-validation folds."""


def modes_command(argv: Sequence[str]) -> None:
    settings = load_settings(AdmissionSettings, argv, positional=["outcomes"])
    if (table := settings.outcomes or settings.output_dir) is None:
        raise UserError("give --outcomes FILE, or the config of a run that has collected its table.")
    settings = with_keys_of_run(settings, table)

    # Imported late, since scikit-learn and matplotlib take seconds to load.
    from sys3.harness.admission import admit_modes

    outcomes, notes = spooled_outcomes(table), list[str]()
    prices, grouped = training_grid(outcomes, settings)[0], settings.group_by_template is not False
    print_rows(admit_modes(outcomes, prices, settings.folds, settings.seed, notes, grouped))
    for text in notes:
        note(text)


class RegressionSettings(EvalSettings):
    """sys3 regression MODEL: did training hurt anything else? The check of sys3 eval, by itself.

    MODEL is a run folder, an export, a checkpoint, or with --config RUN/config.yaml the URL that serves it.
    """

    price: NonNegativeFloat | None = None
    """Defaults to the price that the run's report chose, or else to the model's own default."""


def regression_command(argv: Sequence[str]) -> None:
    values, overrides = read_arguments(RegressionSettings, argv, positional=["model"])
    settings = build_recipe(RegressionSettings, values, overrides)
    if not (models := settings.model or ([str(settings.output_dir)] if settings.output_dir else [])):
        raise UserError("name a run folder or an export: sys3 regression runs/mine")
    if (run := enclosing_run(models[-1])) and not values:
        settings = build_recipe(RegressionSettings, read_config(str(run.config)), overrides)
    if not run and is_url(models[-1]) and settings.output_dir and RunFolder(settings.output_dir).exists:
        run = RunFolder(settings.output_dir)
    found = find_candidates(models, run, labelled_manifest(settings, run) if run else None)
    candidate, problems = shipped(found, run, settings), regression_prompts(settings)
    report = read_json_or_nothing(run.path / "report.json") if run else {}
    prices = settings.price, report.get("regression", {}).get("price"), candidate.manifest.headline_price
    price = candidate.manifest.checked_price(next(price for price in prices if price is not None))
    if settings.output_dir is None:
        raise UserError("'output_dir' is required for a model outside its run. The replies are kept there.")
    with locked(settings.output_dir, "regression"):
        print_regression(check_regression(settings, candidate, problems, price))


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


def simulate_command(argv: Sequence[str]) -> None:
    settings = load_settings(SimulateSettings, argv)

    from sys3.harness.page import write_report
    from sys3.harness.simulation import simulate

    report = simulate(settings, settings.tasks, settings.k, settings.signal)
    if settings.output_dir:
        write_report(report, settings.output_dir)
    print_report(report)


def live_command(argv: Sequence[str]) -> None:
    settings = load_settings(LiveSettings, argv, positional=["count"])

    from sys3.harness.live import print_live, run_live

    print_live(*run_live(settings))
