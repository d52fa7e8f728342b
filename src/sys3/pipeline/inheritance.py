"""The keys that a run takes over when it starts from a trained model."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sys3.core.errors import UserError
from sys3.core.regulator import Regulator, trained_folder
from sys3.core.settings import PriceSettings, validate
from sys3.data.problems.seen import run_of, seen_by
from sys3.engines.settings import EngineSettings

_OF_ONE_ROUND = re.compile(
    r"(validation_|test_)?data|(validation|test)_fraction|(max_\w+|admission)_problems|skip_bad_rows|output_dir"
    r"|grpo_only_share"
)


def _run_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: value for key, value in config.items() if not _OF_ONE_ROUND.fullmatch(key)}
    if keys.get("engine") == "openai":
        # That server holds the model before this one.
        keys |= {"engine": "vllm" if keys["grpo"].get("use_vllm") else "transformers", "base_url": None}
    return keys


def _model_keys(regulator: Regulator, given: Mapping[str, Any]) -> dict[str, Any]:
    keys = regulator.model_dump(mode="json", exclude={"task"})
    prices = validate(PriceSettings, {"prices": given.get("prices", "auto")}).prices
    if prices != "auto" and regulator.headline_price not in prices:
        keys["headline_price"] = None
    return keys


def _lies_in(model: Path, folder: object) -> bool:
    """Whether a run in the folder would write over the model."""
    home, model = Path(str(folder)).resolve(), model.resolve()
    return any(model.is_relative_to(home / part) for part in ("export", "sft", "grpo")) or model == home


def _next_folder(model: Path) -> str:
    run = run_of(model)
    home = run.path if run else model.resolve()
    return str(home.with_name(re.sub(r"-round\d+$", "", home.name) + f"-round{seen_by(model).rounds + 1}"))


def with_inherited(
    values: Mapping[str, Any], overrides: Mapping[str, Any], read_config: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """A config's keys over those of the model that it starts from. With no config, its run's recipe serves."""
    given = {**values, **overrides}
    name = str(given.get("model_name_or_path"))
    if (Path(name).expanduser() / "run.json").is_file():
        raise UserError(f"{name} is a run folder. To train its model again, give {Path(name) / 'export'}.")
    if (model := trained_folder(name)) is None:
        return dict(values)
    run = run_of(model)
    recipe = _run_keys(read_config(str(run.config))) if run and run.config.is_file() and not values else {}
    regulator = Regulator.load(model)
    if "modes" not in given:
        trust = validate(EngineSettings, {"trust_remote_code": given.get("trust_remote_code", False)})
        regulator.require_trusted_tools(trust.trust_remote_code)
    keys = recipe | _model_keys(regulator, given) | dict(values) | {"demo_solver_steps": 0}
    if given.get("output_dir") is None or _lies_in(model, given["output_dir"]):
        if overrides.get("output_dir"):
            raise UserError(f"a run in {given['output_dir']} would overwrite {name}. Use another output_dir.")
        keys["output_dir"] = _next_folder(model)
    return keys
