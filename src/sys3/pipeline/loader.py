"""Builds a command's settings from its recipe, its flags, and the keys that the model or an earlier round gives."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from sys3.config.collection import CollectSettings, LabelSettings, SampledModes
from sys3.config.data import DataSettings, TaskSettings
from sys3.config.engine import EngineSettings, HttpSettings
from sys3.config.harness import HarnessSettings, ScoringSettings
from sys3.config.stages import STAGES, checked_section, into_sections
from sys3.config.training import TrainingSettings
from sys3.core.chat_format import read_chat_format
from sys3.core.manifest import Manifest, trained_folder
from sys3.core.migrations import KEYS_THAT_A_RUN_KEEPS, upgraded_config
from sys3.core.modes import AS_SERVED, Mode, ModeSettings, Sampling
from sys3.core.progress import note
from sys3.core.run_folder import CONFIG_FORMAT, LAST_CONFIG_KEYS, RunFolder
from sys3.core.settings import PriceSettings, S, Settings, validate
from sys3.engines.local import load_tokenizer
from sys3.errors import UserError, suggest
from sys3.pipeline.launch import bundled, recipe_names
from sys3.pipeline.recipe import R, Recipe, RunConfig
from sys3.pipeline.reply_format import with_heads, with_reply_format
from sys3.problems.rounds import run_of, seen_by


def with_chat_formats(settings: S) -> S:
    """Fills in `chat_format` for the modes with tools or steps. Only those make it load the tokenizer."""
    if not (isinstance(settings, ModeSettings) and isinstance(settings, EngineSettings)):
        return settings

    def filled(mode: Mode, opens_turn: bool = False) -> Mode:
        if mode.steps:
            steps = tuple(filled(step, number > 0) for number, step in enumerate(mode.steps))
            return mode.model_copy(update={"steps": steps})
        needs_it = opens_turn or (mode.tools and mode.tool_format != "inline")
        if mode.chat_format or not needs_it or settings.model_name_or_path is None:
            return mode
        try:
            chat = read_chat_format(load_tokenizer(settings.model_name_or_path, settings), mode.thinking)
        except UserError as error:
            other_way = "" if opens_turn else " With tool_format: inline, it does not."
            raise UserError(
                f"{error}\nMode '{mode.name}' needs the model's chat template.{other_way}"
            ) from None
        if mode.tool_format == "template" and not chat.calls:
            raise UserError(
                f"the model's chat template writes no tool call as JSON between two tags. Give mode "
                f"'{mode.name}' tool_format: inline."
            )
        return mode.model_copy(update={"chat_format": chat})

    modes = tuple(map(filled, settings.modes))
    return settings if modes == settings.modes else settings.model_copy(update={"modes": modes})


_OF_ONE_ROUND = re.compile(
    r"(validation_|test_)?data|(validation|test)_fraction|(max_\w+|admission)_problems|skip_bad_rows|output_dir"
    r"|grpo_only_share|prompt_date|replayed_in_sft|split_ignores_passages|anchor_share|train_modes"
)
"""The keys that the next round of training does not inherit."""


def _run_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that the next round inherits from a run's config."""
    keys = {key: value for key, value in config.items() if not _OF_ONE_ROUND.fullmatch(key)}
    # A key that names the mode as_served is dropped, since an adapter has no such mode.
    keys = {key: value for key, value in keys.items() if value != AS_SERVED}
    if keys.get("engine") == "openai":
        # That server holds the earlier round's starting model, and not the model that is now trained again.
        keys |= {"engine": "vllm" if keys["grpo"].get("use_vllm") else "transformers", "base_url": None}
    return keys


def _model_keys(manifest: Manifest, given: Mapping[str, Any]) -> dict[str, Any]:
    keys = manifest.model_dump(mode="json", exclude={"task"})
    prices = validate(PriceSettings, {"prices": given.get("prices", "auto")}).prices
    if prices != "auto" and manifest.headline_price not in prices:
        keys["headline_price"] = None
    return keys


def _lies_in(model: Path, folder: object) -> bool:
    """Whether a run in the folder would write over the model."""
    home, model = Path(str(folder)).resolve(), model.resolve()
    return any(model.is_relative_to(home / part) for part in ("adapter", "export", *STAGES)) or model == home


def _next_folder(model: Path) -> str:
    run = run_of(model)
    home = run.path if run else model.resolve()
    return str(home.with_name(re.sub(r"-round\d+$", "", home.name) + f"-round{seen_by(model).rounds + 1}"))


def with_inherited(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """When a trained model is trained again, adds its keys beneath the config's. With no config, its run's is used."""
    given = {**values, **overrides}
    name = str(given.get("model_name_or_path"))
    if RunFolder(Path(name).expanduser()).exists:
        raise UserError(f"{name} is a run folder. To train its model again, give {Path(name) / 'export'}.")
    if (model := trained_folder(name)) is None:
        return dict(values)
    run = run_of(model)
    recipe = _run_keys(read_config(str(run.config))) if run and run.config.is_file() and not values else {}
    manifest = Manifest.load(model)
    if "modes" not in given:
        trust = validate(EngineSettings, {"trust_remote_code": given.get("trust_remote_code", False)})
        manifest.require_trusted_tools(trust.trust_remote_code)
    keys = recipe | _model_keys(manifest, given) | dict(values) | {"demo_solver_steps": 0}
    if given.get("output_dir") is None or _lies_in(model, given["output_dir"]):
        if overrides.get("output_dir"):
            raise UserError(f"a run in {given['output_dir']} would overwrite {name}. Use another output_dir.")
        keys["output_dir"] = _next_folder(model)
    return keys


class _UniqueKeyLoader(yaml.SafeLoader):
    """YAML lets a repeated key silently win, which hides an edit made further up."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is set twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def is_a_runs_config(path: Path) -> bool:
    return path.name == "config.yaml" and RunFolder(path.parent).exists


def read_config(name: str, extending: tuple[Path, ...] = ()) -> dict[str, Any]:
    path = Path(name) if Path(name).is_file() else bundled("configs") / f"{name}.yaml"
    if not path.is_file():
        names = recipe_names()
        raise UserError(
            f"'{name}' is neither a file nor a recipe ({', '.join(names)}).{suggest(name, names)}"
        )
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold 'key: value' lines.")
    is_a_runs_own = is_a_runs_config(path)
    lacking = [key for key in LAST_CONFIG_KEYS if is_a_runs_own and key not in values]
    if values.pop("format", CONFIG_FORMAT) != CONFIG_FORMAT:
        raise UserError(f"{path} was written by a newer sys3; this one reads format {CONFIG_FORMAT}.")
    if lacking:
        raise UserError(
            f"{path} is cut short: it lacks '{lacking[0]}'. Delete it, and give the run's recipe as --config."
        )
    if is_a_runs_own:
        values = _moved_to(path.parent, upgraded_config(values))
    values = {str(key): value for key, value in values.items()}
    return _extended(values, path, extending) if "extends" in values else values


def _extended(values: dict[str, Any], path: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    """Lays `values` over the recipe that `extends` names. The stages' sections are merged key by key."""
    if path.resolve() in extending:
        raise UserError(f"{path} extends itself.")
    name = str(values.pop("extends"))
    beside = path.parent / name
    parent = read_config(str(beside) if beside.is_file() else name, (*extending, path.resolve()))
    if "data" in values and not beside.is_file():
        parent = _without_held_out_data(parent)
    both = [s for s in STAGES if isinstance(parent.get(s), dict) and isinstance(values.get(s), dict)]
    return parent | values | {stage: parent[stage] | values[stage] for stage in both}


def _without_held_out_data(values: dict[str, Any]) -> dict[str, Any]:
    """Drops a bundled recipe's held-out data, or a model trained on the user's problems would be judged on it."""
    return {key: value for key, value in values.items() if key not in ("validation_data", "test_data")}


def _moved_to(run_folder: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Points the paths in a run's config at the folder's present place, in case it was copied or moved."""
    old = Path(values.get("output_dir") or run_folder)

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: move(inner) if key in ("source", "path") else inner for key, inner in value.items()}
        if isinstance(value, list):
            return [move(inner) for inner in value]
        if isinstance(value, str) and Path(value).is_relative_to(old):
            moved = run_folder / Path(value).relative_to(old)
            return str(moved) if moved.exists() else value
        return value

    paths = ("model_name_or_path", "data", "validation_data", "test_data")
    return values | {key: move(values[key]) for key in paths if key in values} | {"output_dir": run_folder}


def _flag_value(key: str, words: list[str]) -> Any:
    """Words stay text for pydantic to convert, so that a path named 007 or no is not reinterpreted."""
    if len(words) != 1:
        return words or True
    if words[0] == "null" or words[0].startswith(("[", "{")):
        try:
            return yaml.safe_load(words[0])
        except yaml.YAMLError:
            raise UserError(f"--{key}: {words[0]!r} is not a valid list or mapping.") from None
    return words[0]


def parse_flags(argv: Sequence[str], positional: Sequence[str] = ()) -> dict[str, Any]:
    """Bare words before the first flag fill the `positional` keys in order."""
    words: dict[str, list[str]] = {}
    unfilled = list(positional)
    current = None
    for word in argv:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            current = words.setdefault(key.replace("-", "_"), [])
            current.extend([value] if equals else [])
        elif current is not None:
            current.append(word)
        elif unfilled:
            words[unfilled.pop(0)] = [word]
        else:
            raise UserError(f"unexpected argument '{word}'. Settings are given as --key value.")
    return {key: _flag_value(key, value) for key, value in words.items()}


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A dotted key such as grpo.learning_rate changes one key of a section."""
    merged = dict(values)
    for key, value in overrides.items():
        section, dot, rest = key.partition(".")
        if dot:
            inner = merged.get(section) or {}
            if not isinstance(inner, Mapping):
                raise UserError(f"--{key}: '{section}' is not a section of keys.")
            value = with_overrides(inner, {rest: value})
        merged[section] = value
    return merged


COMMON_KEYS = (
    *("model_name_or_path", "data", "output_dir", "max_hours", "max_accuracy_drop"),
    *("modes", "prices", "engine", "k", "pilot"),
)
"""A command that takes a whole recipe lists these first, and then the others by stage."""
_HEADINGS = {
    DataSettings: "Problems",
    TaskSettings: "Grading",
    Sampling: "Sampling",
    EngineSettings: "The model",
    HttpSettings: "A model behind a URL",
    CollectSettings: "Collection",
    SampledModes: "Collection",
    PriceSettings: "Prices",
    LabelSettings: "Labels",
    TrainingSettings: "Training",
    HarnessSettings: "The report",
    ScoringSettings: "The report",
}


def _heading_of(key: str) -> str:
    if key in COMMON_KEYS:
        return "Most runs need only these"
    return next(
        (heading for group, heading in _HEADINGS.items() if key in group.__annotations__), "Other keys"
    )


def help_text(cls: type[Settings]) -> str:
    lines = [textwrap.dedent(cls.__doc__ or "").strip(), ""]
    lines += [
        "--config FILE_OR_RECIPE",
        f"    A YAML file of these keys, or one of: {', '.join(recipe_names())}.",
    ]
    groups = {"": list(cls.model_fields)}
    if issubclass(cls, Recipe):
        groups = {heading: [] for heading in (_heading_of(COMMON_KEYS[0]), *_HEADINGS.values(), "Other keys")}
        for key in dict.fromkeys([*COMMON_KEYS, *cls.model_fields]):
            groups[_heading_of(key)] += [key] if key in cls.model_fields else []
    for heading, keys in groups.items():
        lines += ["", f"{heading}:"] if heading else []
        for key in keys:
            field = cls.model_fields[key]
            shown = isinstance(field.default, str | int | float | Path)
            lines.append(f"--{key}" + (f" (default {field.default})" if shown else ""))
            lines += textwrap.wrap(
                field.description or "", 100, initial_indent="    ", subsequent_indent="    "
            )
    return "\n".join(lines)


def _stored_config(output_dir: object) -> dict[str, Any]:
    """The config of the run in that folder, or {} if that run has sampled nothing yet."""
    run = RunFolder(Path(str(output_dir)))
    has_work = run.outcomes.exists() or any(run.samples.glob("*.jsonl"))
    if output_dir and run.exists and run.config.is_file() and has_work:
        # A damaged config is written again.
        with suppress(UserError):
            return read_config(str(run.config))
    return {}


def _as_the_run_began(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A bundled recipe's keys, or the stored run's if the recipe's reply format has changed since it began."""
    stored = _stored_config(overrides.get("output_dir", values.get("output_dir")))
    began_as = stored.get("reply_format")
    if began_as and values.get("reply_format", began_as) != began_as and "reply_format" not in overrides:
        note("This run began in another reply format than its recipe now has, so it keeps its own config.")
        return stored
    return values


def read_arguments(
    cls: type[Settings], argv: Sequence[str], positional: Sequence[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys of the config file, and the overrides. Answers `--help` and exits."""
    if "--help" in argv or "-h" in argv:
        print(help_text(cls))
        raise SystemExit(0)
    overrides = parse_flags(argv, positional)
    if "hours" in overrides and "max_hours" in cls.model_fields:
        overrides["max_hours"] = overrides.pop("hours")
    config = overrides.pop("config", None)
    if config is not None and not isinstance(config, str):
        raise UserError("--config takes one file or recipe name.")
    values = read_config(config) if config else {}
    if config and not Path(config).is_file():
        values = _without_held_out_data(values) if "data" in overrides else values
    if config and (not Path(config).is_file() or Path(config).resolve().parent == bundled("configs")):
        values = _as_the_run_began(values, overrides)
    return with_inherited(values, overrides) if issubclass(cls, Recipe) else values, overrides


def load_settings(cls: type[S], argv: Sequence[str], positional: Sequence[str] = ()) -> S:
    """A command's settings. Any recipe serves as the config: its keys for other commands are passed over."""
    values, overrides = read_arguments(cls, argv, positional)
    if issubclass(cls, Recipe):
        recipe = build_recipe(cls, values, overrides)
        return recipe.with_demo_inputs() if isinstance(recipe, RunConfig) else recipe
    values = into_sections(values, [*cls.model_fields, *RunConfig.model_fields], STAGES)
    own = {
        key: value
        for key, value in values.items()
        if key in cls.model_fields or key not in RunConfig.model_fields
    }
    return with_chat_formats(validate(cls, with_overrides(own, overrides)))


def build_recipe(
    cls: type[R], values: Mapping[str, Any], overrides: Mapping[str, Any], stages: Sequence[str] = STAGES
) -> R:
    """A TRL key outside a section applies to each stage that has it; as an override, only among `stages`."""
    values = into_sections(values, cls.model_fields, STAGES)
    overrides = into_sections(overrides, cls.model_fields, stages)
    for stage in STAGES:
        if isinstance(overrides.get(stage), Mapping):
            overrides = {f"{stage}.{key}": value for key, value in overrides.pop(stage).items()} | overrides
    recipe = with_chat_formats(validate(cls, with_overrides(values, overrides)))
    recipe = recipe.model_copy(
        update={stage: checked_section(stage, getattr(recipe, stage)) for stage in STAGES}
    )
    stored = _stored_config(recipe.output_dir)
    if recipe.prompt_date is None:
        first_day = date.fromisoformat(str(stored.get("prompt_date") or date.today()))
        recipe = recipe.model_copy(update={"prompt_date": first_day})
    kept = (stored.keys() & KEYS_THAT_A_RUN_KEEPS) - recipe.model_fields_set
    recipe = recipe.model_copy(update={key: stored[key] for key in kept})
    recipe = with_reply_format(recipe, stored)
    if isinstance(recipe, RunConfig) and recipe.output_dir and not recipe.chooses_modes:
        recipe = recipe.with_admitted_modes(RunFolder.of(recipe))
    return recipe


def load_stage_recipe(stage: str, argv: Sequence[str]) -> RunConfig:
    """For a training stage, where a bare `--learning_rate` means that stage's."""
    recipe = build_recipe(RunConfig, *read_arguments(RunConfig, argv), stages=[stage])
    return with_heads(recipe.with_demo_inputs())
