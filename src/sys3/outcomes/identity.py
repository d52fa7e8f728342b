"""What a sample depends on. Samples are reused only while all of it is unchanged, on any machine."""

from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from filelock import FileLock

from sys3.config.collection import CollectSettings
from sys3.config.engine import environment
from sys3.core.manifest import trained_folder
from sys3.core.modes import Mode
from sys3.core.storage import fingerprint, model_identity, read_json_or_nothing, write_json
from sys3.errors import UserError
from sys3.rollout.machine import Rollout
from sys3.types import Problem

MODELS_FILE = "models.json"
_VLLM_KEYS_THAT_CHANGE_REPLIES = ("quantization", "kv_cache_dtype", "revision", "tokenizer", "hf_overrides")


def _model_name(settings: CollectSettings) -> str | None:
    return settings.model_name_or_path or environment("SYS3_SOLVER_MODEL")


def solver_key(settings: CollectSettings) -> str:
    """The model and its sampling. A server's address is left out, since it changes between restarts."""
    sampling = (settings.temperature, settings.top_p, settings.top_k, settings.seed)
    if settings.engine == "openai":
        return fingerprint(_model_name(settings), sampling, settings.plain_api, settings.extra_body)
    vllm_kwargs = settings.vllm_kwargs if settings.engine == "vllm" else {}
    loading = {key: vllm_kwargs[key] for key in _VLLM_KEYS_THAT_CHANGE_REPLIES if key in vllm_kwargs}
    if settings.quantised_model:
        loading["model"] = model_identity(settings.quantised_model)
    return fingerprint(model_identity(settings.model_name_or_path or ""), sampling, settings.dtype, loading)


def _model_marks(settings: CollectSettings) -> dict[str, str]:
    """Facts that change when the weights behind a served name or a Hub name do, such as the Hub's revision.

    A local folder has none, since `solver_key` hashes its files.
    """
    name = settings.model_name_or_path or ""
    if settings.engine == "openai":
        from sys3.engines.http import HttpEngine

        # Stored samples can be graded with no server.
        with suppress(UserError), closing(HttpEngine(settings)) as engine:
            return engine.model_marks()
    elif not Path(name).expanduser().is_dir() and "revision" not in settings.vllm_kwargs:
        with suppress(ImportError, ValueError):
            from huggingface_hub import try_to_load_from_cache

            if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
                return {"revision": Path(config).parent.name}
    return {}


@dataclass(frozen=True)
class _KnownModel:
    """A model that has stood behind the recipe's name."""

    solver: str
    """The `solver_key`, which knows only the name."""
    key: str
    """What the model's samples are stored under."""
    marks: dict[str, str]
    portable_key: str
    """Equal for the same weights and sampling, whichever engine or served name they run under."""

    def changes(self, marks: dict[str, str]) -> str:
        differing = [name for name, value in marks.items() if self.marks.get(name, value) != value]
        return ", and ".join(
            f"its {name} was {self.marks[name]} and is now {marks[name]}" for name in differing
        )


def _known_models(folder: Path) -> list[_KnownModel]:
    """The models that the folder holds samples of, with the most recently used last."""
    return [_KnownModel(**values) for values in read_json_or_nothing(folder / MODELS_FILE).get("models", ())]


class ModelPin:
    """Ties a run's samples to one model, since the weights behind a served name or a Hub name can be replaced.

    A mark also changes with a server's version or flags, so the user decides whether the samples still serve.
    """

    def __init__(self, settings: CollectSettings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        solver, marks = solver_key(settings), _model_marks(settings)
        earlier = [model for model in reversed(_known_models(folder)) if model.solver == solver]
        if same := next((model for model in earlier if not model.changes(marks)), None):
            self._model = same
        elif earlier and settings.same_model is None:
            raise UserError(
                f"the model behind the name '{_model_name(settings)}' may not be the one that gave the samples in "
                f"{folder}: {earlier[0].changes(marks)}. If its weights are the same, add --same_model true to "
                "keep the samples. If not, add --same_model false to collect new ones."
            )
        else:
            # Samples stored before any mark was recorded are taken to be the first model's.
            key = solver
            if earlier:
                key = earlier[0].key if settings.same_model else fingerprint(solver, marks)
            weights = model_identity(marks.get("root") or _model_name(settings) or "")
            sampling = settings.temperature, settings.top_p, settings.top_k, settings.extra_body
            self._model = _KnownModel(solver, key, marks, fingerprint(weights, sampling))
        self._record(marks)

    @property
    def key(self) -> str:
        return self._model.key

    def _record(self, marks: dict[str, str]) -> None:
        known = _known_models(self._folder)
        others = [model for model in known if model != self._model]
        self._model = replace(self._model, marks=self._model.marks | marks)
        if known == [*others, self._model] or not (self._model.marks or self._settings.engine == "openai"):
            return
        with FileLock(self._folder / ".record.lock"):  # Shards start together.
            write_json(self._folder / MODELS_FILE, {"models": [*map(asdict, others), asdict(self._model)]})

    def require_unchanged(self) -> None:
        """Retries outlast a server's restart, so each batch is checked before it is stored."""
        marks = {} if self._settings.same_model else _model_marks(self._settings)
        if changes := self._model.changes(marks):
            raise UserError(
                f"the model behind the name '{_model_name(self._settings)}' changed during collection: {changes}. "
                "The last batch is not stored. Run the same command again."
            )
        self._record(marks)

    def key_in(self, other_folder: Path) -> str | None:
        """What another folder stores this model's samples under, if it has any."""
        alike = (
            model for model in reversed(_known_models(other_folder)) if not model.changes(self._model.marks)
        )
        return next((model.key for model in alike if model.portable_key == self._model.portable_key), None)


def prompt_key(rollout: Rollout) -> str:
    """A hash of the prompt and its caps. Optional parts are hashed only if set, so that older keys still match."""
    (mode,) = rollout.modes
    parts: list[object] = [rollout.messages, mode.max_tokens, rollout.template_kwargs]
    if mode.needs_rollout:
        # A tool's cost changes no sample, so the stored ones are priced again.
        without_cost = {"tools": {"__all__": {"cost"}}}
        parts += [
            [step.model_dump(mode="json", exclude=without_cost) for step in mode.each_step],
            sorted(rollout.cue_texts),
        ]
    elif mode.budget or mode.sampling:
        parts.append((mode.budget, sorted(rollout.cue_texts), mode.sampling))
    own_fields = rollout.tools, rollout.response_format, rollout.sampling, rollout.max_tokens
    if any(own_fields):
        parts.append(own_fields)
    if head := rollout.opening.completion:
        parts.append(head)
    return fingerprint(*parts)


def prompt_keys(rollout: Rollout, problem: Problem, settings: CollectSettings) -> list[str]:
    """The prompt's key, and any older one. Format 1 had no tasks, so it worded every prompt as for `answer`."""
    keys = [prompt_key(rollout)]
    is_reworded = problem.task == "choice" or (settings.grader and problem.task != "answer")
    if is_reworded and not rollout.mode_tokens:
        keys.append(prompt_key(Rollout.instructed(replace(problem, task="answer"), rollout.modes[0])))
    return keys


def ladders_of(settings: CollectSettings) -> dict[str, str]:
    """Maps each mode's name to the name of its ladder: the group of modes that are cut from one trace.

    A plan shares its start with the mode of its first step, and with other plans.
    Modes with no budget or plan among them are sampled apart, since that needs no server that can continue a reply.
    A trained model's modes are sampled apart too, since their replies differ from the first token.
    """
    modes = settings.modes
    if trained_folder(settings.model_name_or_path):
        return {mode.name: mode.name for mode in modes}

    def drawn_by(mode: Mode) -> tuple[object, ...]:
        first = mode.each_step[0]
        return (
            first.name if first.instruction is None else (first.instruction,),
            first.examples,
            first.thinking,
            first.native,
            first.sampling,
            first.tools,
            first.call_markers,
            {tool.name for step in mode.each_step if step.call_markers for tool in step.tools},
        )

    return {
        mode.name: next(
            (rung.name for rung in modes if (rung.budget or rung.steps) and drawn_by(rung) == drawn_by(mode)),
            mode.name,
        )
        for mode in modes
    }


def request_seed(seed: int, problem_id: str, mode: str, first_sample: int) -> int:
    """Below 2**30, so that an engine can add a sample's offset and still fit any server's range."""
    return int(fingerprint(seed, problem_id, mode, first_sample), 16) % 2**30


def shard_of(problem_id: str, num_shards: int) -> int:
    return int(fingerprint("shard", problem_id), 16) % num_shards
