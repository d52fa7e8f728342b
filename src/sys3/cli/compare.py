"""`sys3 compare A B`"""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from sys3.core.errors import UserError
from sys3.core.progress import note
from sys3.core.regulator import trained_folder
from sys3.core.run_folder import RunFolder
from sys3.core.settings import Settings
from sys3.core.storage import read_json, read_json_or_nothing
from sys3.eval.comparison import PER_PROBLEM_FILE, PREVIOUS, ScoredModel, print_comparison
from sys3.pipeline.launch import run_here
from sys3.pipeline.loader import load_settings
from sys3.pipeline.previous import lasting_identity


class CompareSettings(Settings):
    """sys3 compare A B: what B saves and loses against A, on the test problems that they have in common.

    If B was trained from A's export, those are all of B's test problems, and each source gets a verdict.
    """

    a: Path
    """A run folder, its export, or a folder that sys3 eval wrote a model's report to."""
    b: Path
    """The same."""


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
        if not (run.path / "run.json").is_file():
            raise UserError(f"the report in {path} has no model's figures per problem. Run sys3 eval on one.")
        note(f"{run.path} has no figures per problem yet; scoring its stored replies again.")
        with redirect_stdout(sys.stderr):
            run_here("eval/regret.py", ["--config", str(run.config)])
    return ScoredModel.read(str(path), run.path, origin.get("stage"))


def main(argv: Sequence[str]) -> None:
    settings = load_settings(CompareSettings, argv, positional=["a", "b"])
    a, b = settings.a, settings.b
    print_comparison(_as_previous(a, b) or _scored_model(a), _as_previous(b, a) or _scored_model(b))
