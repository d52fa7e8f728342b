"""The keys of `sys3 eval`, the models that it scores, an earlier round's among them, and how each is started."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import Field, NonNegativeInt

from sys3.config.engine import check_url, environment
from sys3.config.harness import HarnessSettings
from sys3.config.stages import STAGES
from sys3.core.manifest import MANIFEST_FILE, Manifest, trained_folder
from sys3.core.modes import AS_SERVED, NO_THINK, Sampling
from sys3.core.progress import warn
from sys3.core.run_folder import RunFolder, read_stamp, result_of, upstream_of
from sys3.core.settings import OneOrMore, S, validate
from sys3.core.storage import fingerprint, model_identity, read_json_or_nothing
from sys3.engines.base import Engine, open_engine
from sys3.engines.local import adapter_in, on_own_base
from sys3.errors import UserError
from sys3.harness.checkpoints import scored_problems
from sys3.harness.comparison import PREVIOUS, ScoredModel, compare_by_source
from sys3.harness.report import Report
from sys3.labels.examples import labelled_manifest
from sys3.pipeline.loader import build_recipe, read_config
from sys3.pipeline.recipe import RunConfig
from sys3.policies.features import Solver
from sys3.problems.rounds import SEEN_FILE, SNAPSHOT, Seen, incomplete_record, seen_before, unseen_in
from sys3.training.checkpoints import MARKER, Checkpoint, whole_checkpoints
from sys3.training.export import scored_as
from sys3.types import CheckpointOutcomes, Outcome, Problem


def run_of_table(table: Path) -> RunFolder | None:
    """The run whose folder or outcome table this path is, if any."""
    run = RunFolder(table if table.is_dir() else table.parent)
    return run if table in (run.path, run.outcomes) and run.exists else None


def with_keys_of_run(settings: S, table: Path) -> S:
    """If the table is a run's, that run's prices, baseline and other report keys fill those that are not set.

    Its `policies` are not taken, since they can name code to run.
    """
    if not (run := run_of_table(table)) or not run.config.is_file():
        return settings
    try:
        stored, labelled = read_config(str(run.config)), read_stamp(run, "label")
    except UserError as error:
        warn(f"the run's own settings are not used: {error}")
        return settings
    given = settings.model_dump(exclude_unset=True)
    if "prices" in given:
        stored.pop("headline_price", None)
    wanted = {*HarnessSettings.model_fields, "adaptive"} - {"policies"} - given.keys()
    keys = {key: stored[key] for key in wanted & stored.keys() & type(settings).model_fields.keys()}
    merged = keys | given
    if isinstance(keys.get("prices"), list) and given.get("headline_price") is not None:
        keys["prices"] = sorted({*keys["prices"], given["headline_price"]})
    if labelled and merged.get("prices") == "auto" and merged.get("headline_price") is None:
        keys |= {key: labelled[key] for key in ("prices", "headline_price")}
    checked = validate(RunConfig, keys)
    return settings.model_copy(update={key: getattr(checked, key) for key in keys})


class EvalSettings(RunConfig):
    """Score a run (--config), trained models (--model), or an outcome table alone (--outcomes)."""

    model: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Run folders, checkpoints, exports or a URL. A run folder stands for every checkpoint in it."""
    outcomes: Path | None = None
    """The base model's outcome table, as JSONL, CSV or Parquet, or an audit's folder. Defaults to the run's."""
    served_name: str | None = None
    """The model's name at the URL, where the server lists more than one."""
    speed_requests: NonNegativeInt = 64
    """With an adapter at the URL, so many test requests are timed on it and on its base. 0 turns that off."""

    @property
    def audit(self) -> RunFolder | None:
        """The audit that `outcomes` names, if any."""
        if self.outcomes is None:
            return None
        folder = RunFolder(self.outcomes if self.outcomes.is_dir() else self.outcomes.parent)
        return folder if (folder.path / SNAPSHOT).exists() and not folder.exists else None

    def at_url(self, url: str, name: str) -> Self:
        return self.model_copy(update={"engine": "openai", "base_url": url, "model_name_or_path": name})

    def solver_of(self, table: Path) -> Solver:
        """A run's own table was collected as its config says. With --outcomes, these settings go first."""
        collected = {}
        if run := run_of_table(table):
            with suppress(UserError):
                collected = read_config(str(run.config))
        given = self.model_dump(include=self.model_fields_set)
        # trust_remote_code is never taken from a stored config, which anyone may have written.
        trust = {"trust_remote_code": self.trust_remote_code}
        return Solver.of((collected | given if self.outcomes else given | collected) | trust)

    def at_prices_of(self, trained: Sequence[float], headline: float) -> Self:
        """Where these settings leave prices open, a trained model's own apply."""
        prices = list(trained) if self.prices == "auto" or len(trained) == 1 else sorted(set(self.prices))
        if self.headline_price is not None:
            headline = self.headline_price
        elif headline not in prices:
            headline = prices[(len(prices) - 1) // 2]
        return self.model_copy(update={"prices": sorted({*prices, headline}), "headline_price": headline})


def is_url(model: str) -> bool:
    return model.startswith(("http://", "https://"))


class ServedModel(NamedTuple):
    name: str
    base: str | None
    """For an adapter, the name under which the server has its base."""


def served_model(url: str, name: str | None) -> ServedModel:
    """With no name, the server's only model or its only adapter."""
    from sys3.engines.client import served_cards

    try:
        cards = served_cards(check_url(url), environment("OPENAI_API_KEY"), "OPENAI_API_KEY")
    except ValueError as error:
        raise UserError(f"the model's URL {error}.") from None
    except UserError:
        if name is None:
            raise
        cards = []  # A server need not list its models.
    bases = {card["id"]: card.get("parent") for card in cards}
    likely = [name] if name else [each for each, base in bases.items() if base] or list(bases)
    if len(likely) != 1:
        raise UserError(f"{url} serves {len(bases)} models. Name one with --served_name.")
    return ServedModel(likely[0], bases.get(likely[0]))


def enclosing_run(model: str) -> RunFolder | None:
    if is_url(model):
        return None
    if not Path(model).is_dir():
        raise UserError(f"--model {model} is neither a folder nor a URL.")
    path = Path(model).resolve()
    return next((RunFolder(p) for p in [path, *path.parents[:2]] if RunFolder(p).exists), None)


def _own_recipe(run: RunFolder) -> RunConfig:
    """A trainer's checkpoint records neither its modes nor its base, which may differ from the scored run's."""
    return build_recipe(RunConfig, read_config(str(run.config)), {})


@dataclass(frozen=True)
class Candidate:
    name: str
    location: str
    """A model folder, a trainer checkpoint or a URL."""
    manifest: Manifest
    identity: str | None
    """Changes with the weights. A served model has none, so its replies are never reused."""
    notes: tuple[str, ...] = ()
    """What a reader of the report should know about it."""
    step: int | None = None
    """The GRPO step whose validation figures, in the run being scored, describe these weights."""
    drift: float | None = None
    """Its answers' KL from the base model's, where training measured that."""

    def open(self, recipe: EvalSettings, stack: ExitStack) -> Engine:
        location = self.location
        self.manifest.require_trusted_tools(recipe.trust_remote_code, recipe.modes)
        if is_url(location):
            name = recipe.served_name or served_model(location, None).name
            return open_engine(recipe.at_url(location, name), self.manifest.max_reply_tokens)
        if (Path(location) / MARKER).exists():
            from sys3.training.merge import save_stage_model

            stage = Path(location).resolve().parent
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=stage, prefix=".merged-"))
            location = str(Path(scratch) / "model")
            save_stage_model(
                _own_recipe(RunFolder(stage.parent)),
                self.manifest,
                stage.name,
                Path(self.location),
                Path(location),
            )
        engine = recipe.engine
        if engine == "openai":
            # The URL serves the base model; weights on disk run where GRPO ran them.
            engine = "vllm" if recipe.grpo.get("use_vllm") else "transformers"
        if adapter_in(location) and recipe.output_dir and Path(location).is_relative_to(recipe.output_dir):
            recipe = on_own_base(recipe)
        local = recipe.model_copy(update={"engine": engine, "model_name_or_path": location})
        return open_engine(local, self.manifest.max_reply_tokens)


def _notes(run: RunFolder) -> tuple[str, ...]:
    """Why a stage kept the model that it began with, or was cut short."""
    stamps = {stage: read_stamp(run, stage) for stage in STAGES}
    notes = [stamp["note"] for stamp in stamps.values() if "note" in stamp]
    if stamps["grpo"].get("step") == 0 and "note" not in stamps["grpo"]:
        notes.append("The sft model is kept, since no checkpoint of grpo was better.")
    return (*notes, *["GRPO was stopped early by max_hours."] * (stamps["grpo"].get("done") is False))


def _kept_step(run: RunFolder, stage: str) -> int | None:
    """GRPO validates the model that it starts from as its step 0."""
    if stage == "grpo":
        return read_stamp(run, stage)["step"]
    return 0 if stage == upstream_of(run, "grpo") else None


def _drift(run: RunFolder, stage: str) -> float | None:
    """Of the model that a stage kept, as measured by any stage that kept that model or began from it."""
    measured = {(row["stage"], row["step"]): row["drift"] for row in run.logged() if "drift" in row}
    stamps = {each: read_stamp(run, each) for each in STAGES}
    result = stamps[stage]["result"]
    ends = [(each, stamp["step"]) for each, stamp in stamps.items() if stamp.get("result") == result]
    starts = [(each, 0) for each, stamp in stamps.items() if stamp.get("upstream") == result]
    return next((measured[key] for key in [*ends, *starts] if key in measured), None)


def stage_results(run: RunFolder) -> list[Candidate]:
    """The model that each finished stage ended with."""
    finished = [stage for stage in STAGES if "result" in read_stamp(run, stage)]
    return [
        Candidate(
            stage,
            str(run.model(stage)),
            Manifest.load(run.model(stage)),
            result_of(run, stage),
            _notes(run) if stage == finished[-1] else (),
            _kept_step(run, stage),
            _drift(run, stage),
        )
        for stage in finished
    ]


def _of_checkpoint(checkpoint: Checkpoint, manifest: Manifest) -> Candidate:
    stage = checkpoint.path.resolve().parent.name
    step = checkpoint.step if stage == "grpo" else None
    return Candidate(
        f"{stage}@{checkpoint.step}", str(checkpoint.path), manifest, checkpoint.identity, step=step
    )


def _whole_run(run: RunFolder, manifest: Manifest) -> list[Candidate]:
    results, found = {candidate.name: candidate for candidate in stage_results(run)}, []
    for stage in STAGES:
        kept_step = read_stamp(run, stage).get("step")
        found += [
            _of_checkpoint(c, manifest) for c in whole_checkpoints(run.path / stage) if c.step != kept_step
        ]
        found += [results[stage]] if stage in results else []
    return found


def _is_kept_by(run: RunFolder, stage: str, model: Path) -> bool:
    """Whether the model is what the stage ended with, and no export of an earlier try."""
    if stage not in STAGES or not (result := read_stamp(run, stage).get("result")):
        return False
    exported_as = read_json_or_nothing(model / "origin.json").get("scored_as")
    return exported_as in (None, scored_as(result, Manifest.load(model)))


def _stands_for(model: str, run: RunFolder | None, manifest: Manifest | None) -> list[Candidate]:
    """What one `--model` value stands for. `manifest` is the run's, for models that store none."""
    path, home = Path(model), enclosing_run(model)
    if not is_url(model) and (path / MANIFEST_FILE).is_file():
        name = path.resolve().parent.name if path.resolve().name == "model" else path.resolve().name
        stage = read_json_or_nothing(path / "origin.json").get("stage", name)
        step = _kept_step(home, stage) if home and _is_kept_by(home, stage, path) else None
        return [Candidate(name, model, Manifest.load(path), model_identity(model), step=step)]
    if home and not (run and home.path == run.path.resolve()):
        run, manifest = home, labelled_manifest(_own_recipe(home), home)
    if run is None or manifest is None:
        raise UserError(
            f"nothing says which modes and prices {model} was trained with. Give a folder that holds "
            f"{MANIFEST_FILE}, or add --config RUN/config.yaml."
        )
    if is_url(model):
        # A stock server passes no price to an adapter, which would answer alike at every price.
        prices = (manifest.headline_price,) if manifest.is_native else manifest.prices
        return [Candidate("served", model, manifest.model_copy(update={"prices": prices}), None)]
    if RunFolder(path).exists:
        found = _whole_run(RunFolder(path), manifest)
    else:
        named = [c for c in whole_checkpoints(path.resolve().parent) if c.path == path.resolve()]
        found = [_of_checkpoint(c, manifest) for c in named or whole_checkpoints(path)]
    if not found:
        raise UserError(f"{model} holds no trained model or whole checkpoint.")
    return found


def find_candidates(
    models: Sequence[str], run: RunFolder | None, manifest: Manifest | None
) -> list[Candidate]:
    """Models that would share a name, such as two runs' exports, are named by their paths."""
    found: dict[str, Candidate] = {}
    for model in models:
        # Another run's validation figures are of other weights.
        is_own = run and Path(model).resolve().is_relative_to(run.path.resolve())
        found |= {
            c.location: c if is_own else replace(c, step=None) for c in _stands_for(model, run, manifest)
        }
    uses = Counter(candidate.name for candidate in found.values())
    return [c if uses[c.name] == 1 else replace(c, name=c.location) for c in found.values()]


def is_exported(candidate: Candidate, run: RunFolder | None, settings: EvalSettings) -> bool:
    origin = read_json_or_nothing(run.export / "origin.json") if run else {}
    own = candidate.name, scored_as(candidate.identity, settings)
    return own == (origin.get("stage"), origin.get("scored_as"))


def shipped(candidates: Sequence[Candidate], run: RunFolder | None, settings: EvalSettings) -> Candidate:
    """The one that advice is about: the run's export if it is among them, or else the last."""
    return next((c for c in candidates if is_exported(c, run, settings)), candidates[-1])


def lasting_identity(model: Path) -> str:
    """Unlike the hash of its files, an export's survives being exported again by a newer sys3."""
    return read_json_or_nothing(model / "origin.json").get("scored_as") or model_identity(str(model))


class Previous(NamedTuple):
    candidate: Candidate
    settings: EvalSettings
    """With its own sampling, the prices that it knows, and no forced modes: the outcome table has those."""


def previous_model(settings: EvalSettings, run: RunFolder) -> Previous | None:
    """The model that an earlier round trained, if any. `settings.prices` must be a list, not auto."""
    model = trained_folder(settings.model_name_or_path)
    if model is None or not seen_before(run).rounds:
        return None
    manifest = Manifest.load(model)
    known = [p for p in settings.prices if manifest.prices[0] <= float(p) <= manifest.prices[-1]]
    own = manifest.model_dump(include={*Sampling.model_fields, "headline_price"})
    return Previous(
        Candidate(PREVIOUS, str(model), manifest, lasting_identity(model)),
        settings.model_copy(update=own | {"prices": [*known, manifest.headline_price], "routing_k": 0}),
    )


def round_notes(settings: EvalSettings, run: RunFolder) -> list[str]:
    """What the report of a later round must say."""
    seen = seen_before(run)
    notes = [
        f"This is round {seen.rounds + 1}. Its fixed modes are the previous model's, each forced by its token."
    ]
    if trained_folder(settings.model_name_or_path) is None:
        notes.append(
            "The previous model is no longer at model_name_or_path, so its own choices are not scored."
        )
    return notes if seen.complete else [*notes, incomplete_record("the previous model")]


def add_comparison(report: Report, previous: Previous, shipped: str, run: RunFolder, output: Path) -> None:
    """The model `shipped` against the previous one, from the figures per problem in `output`."""
    report["previous"] = {
        "identity": previous.candidate.identity,
        "headline_price": previous.settings.headline_price,
        "caveats": [] if seen_before(run).complete else [incomplete_record("the previous model")],
    }
    models = (ScoredModel.of_report(name, report, output, name) for name in (PREVIOUS, shipped))
    report["previous"]["sources"] = compare_by_source(*models)


def _unseen(problems: list[Problem], kept: list[Problem], trained: Path) -> list[Problem]:
    if not kept:
        raise UserError(f"{trained} was trained or validated on every one of these test problems.")
    if count := len(problems) - len(kept):
        warn(f"{trained} was trained or validated on {count:,} test problems; they are left out.")
    return kept


def _audited_problems(
    audit: RunFolder, outcomes: Sequence[Outcome], settings: EvalSettings, run: RunFolder | None
) -> list[Problem]:
    """An audit has no splits, so any of its requests that the run did not see can test the run's model."""
    rows = [replace(row, split="test", completion=None) for row in outcomes]
    problems = scored_problems(rows, audit)
    if run:
        problems = _unseen(problems, unseen_in(run, problems, settings.group_by_template), run.path)
    problems.sort(key=lambda problem: fingerprint(problem.id))
    return problems[: settings.max_test_problems or None]


def fair_problems(
    settings: EvalSettings,
    run: RunFolder | None,
    outcomes: Sequence[Outcome],
    candidates: Sequence[Candidate],
) -> list[Problem]:
    """The table's test problems, without any that a candidate was trained or validated on."""
    audit = settings.audit
    problems = _audited_problems(audit, outcomes, settings, run) if audit else scored_problems(outcomes, run)
    for record in filter(Path.is_file, (Path(each.location) / SEEN_FILE for each in candidates)):
        seen = Seen.load(record)
        problems = _unseen(problems, [each for each in problems if not seen.barred(each)], record.parent)
    return problems


def in_audit_modes(found: CheckpointOutcomes, manifest: Manifest) -> CheckpointOutcomes:
    """An audit has none of the model's modes, so a reply counts under the setting that thinks as it did."""
    names = {mode.name: AS_SERVED if mode.thinking else NO_THINK for mode in manifest.modes}
    free = {
        price: [replace(reply, mode=names.get(reply.mode, reply.mode)) for reply in replies]
        for price, replies in found.free.items()
    }
    return replace(found, free=free, further_modes=(NO_THINK,))
