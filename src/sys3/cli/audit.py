"""`sys3 audit`: replays logged requests on a server, in a few settings that need no training."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from sys3.config.collection import AUDIT_DIR, CollectSettings
from sys3.config.data import DataSettings, Sources, TaskSettings
from sys3.config.engine import HttpSettings, environment
from sys3.config.harness import HarnessSettings
from sys3.core.modes import AS_SERVED, NO_THINK, Mode, Sampling, budget_for_cap
from sys3.core.progress import note, warn
from sys3.core.run_folder import RunFolder
from sys3.core.settings import GroupingSettings, OneOrMore, Settings
from sys3.core.storage import fingerprint, write_json
from sys3.core.thinking import END_OF_THINKING, split_thinking
from sys3.engines.base import Engine
from sys3.engines.client import CannotContinue, served_cards
from sys3.engines.http import SOLVER_KEY, HttpEngine
from sys3.errors import UserError, suggest
from sys3.outcomes.collection import ThinkingStaysOn, collect
from sys3.outcomes.journal import collection_lock
from sys3.outcomes.table import spooled_outcomes
from sys3.pipeline.loader import load_settings
from sys3.problems.rounds import save_problems
from sys3.problems.splits import load_problems
from sys3.types import Problem
from sys3.utility import PROMPT_TOKEN_WEIGHT

BRIEF = "brief"
CHARACTERS_PER_TOKEN = 4
GUESSED_REPLY_TOKENS = 1000
GUESSED_ANSWER_TOKENS = 150


class _AuditKeys(Settings):
    """A base class of their own puts these keys first in --help."""

    data: Sources = Field(min_length=1)
    """Request logs: files or folders, or mappings with path, labels and workloads."""
    model_name_or_path: str | None = None
    """The name that the model is served under. Defaults to the server's only base model."""
    output_dir: Path = AUDIT_DIR
    """Holds the replies and the result."""
    max_accuracy_drop: float = Field(0.05, ge=0, lt=1)
    """The loss that a setting must be shown to stay within, as a share: 0.05 is five points."""
    requests_per_workload: PositiveInt = 200
    """Distinct requests to replay. A smaller max_accuracy_drop needs more."""
    max_workloads: PositiveInt = 10
    """Audit only so many workloads, those with the most requests."""
    budgets: Annotated[list[PositiveInt], OneOrMore] = Field([256, 1024])
    """The thinking budgets to try, in tokens. The default is 256 and 1024, and [] tries none."""
    brief_instruction: str = Field(
        "Think briefly, in a few short sentences, before you answer.", min_length=1
    )
    """The request to be brief, which is added to the user's message."""
    max_tokens: int = Field(8192, ge=64)
    """The cap on one reply, or half of the server's context if that is less."""
    k: PositiveInt = 2
    """Samples per request and setting."""
    prompt_token_weight: float = Field(PROMPT_TOKEN_WEIGHT, ge=0, le=100)
    """What a prompt token costs, in completion tokens."""
    max_missing_share: float = Field(0.01, ge=0, le=1)
    """The audit ends in an error when the server failed on a larger share of the samples."""
    dry_run: bool = False
    """Only say how many tokens the audit would spend."""
    skip_bad_rows: bool = False
    """Name each broken row and go on without it, instead of stopping at the first."""
    same_model: bool | None = None
    """For when the served model seems to have changed: true keeps the stored samples, and false does not."""
    regrade: bool = False
    """Grade the stored replies again."""
    seed: NonNegativeInt = 0
    """Seeds the sampling."""


class AuditSettings(GroupingSettings, TaskSettings, Sampling, HttpSettings, _AuditKeys):
    """
    sys3 audit --data logs/ --base_url http://localhost:8000/v1

    Shows where a served model's tokens go, and what turning thinking off, asking for brevity or a thinking
    budget would save and lose in each workload. Run it again to continue.
    """

    def shared_with(self, other: type[Settings]) -> dict[str, object]:
        return {key: value for key, value in self if key in other.model_fields}


def with_served_model(settings: AuditSettings) -> AuditSettings:
    """Asks the server for the model's name and the length of its context."""
    if not (url := settings.base_url or environment("OPENAI_BASE_URL")):
        raise UserError(
            "'base_url' is required: the address of your server, such as http://localhost:8000/v1."
        )
    cards = {card["id"]: card for card in served_cards(url, environment(SOLVER_KEY), SOLVER_KEY)}
    base_models = [name for name, card in cards.items() if not card.get("parent")]
    name = settings.model_name_or_path or environment("SYS3_SOLVER_MODEL")
    if name is None and len(base_models) != 1:
        raise UserError(
            f"give --model_name_or_path, which is one of the server's models: {list(cards)[:20]}."
        )
    if (name := name or base_models[0]) not in cards and cards:
        raise UserError(
            f"{url} serves no model named '{name}'.{suggest(name, cards)} It has {list(cards)[:20]}."
        )
    max_tokens, context = settings.max_tokens, cards.get(name, {}).get("max_model_len")
    if context and "max_tokens" not in settings.model_fields_set:
        max_tokens = min(max_tokens, context // 2)
    return settings.model_copy(update={"base_url": url, "model_name_or_path": name, "max_tokens": max_tokens})


def audit_modes(settings: AuditSettings, with_budgets: bool = True) -> list[Mode]:
    """The baseline comes first. The budgets are cut from its traces, so each costs only its answer."""

    def mode(name: str, instruction: str = "", thinking: bool = True, **keys: Any) -> Mode:
        return Mode(
            name=name, instruction=instruction, thinking=thinking, max_tokens=settings.max_tokens, **keys
        )

    # Thinking that nears the cap is made to answer, or the baseline would look worse than it is.
    last_budget = budget_for_cap(settings.max_tokens) if with_budgets else None
    budgets = [budget for budget in sorted(set(settings.budgets)) if budget < (last_budget or 0)]
    return [
        mode(AS_SERVED, budget=last_budget),
        mode(NO_THINK, thinking=False),
        mode(BRIEF, instruction=settings.brief_instruction, budget=last_budget),
        # The cue is what vLLM's thinking_token_budget forces.
        *(mode(f"budget_{budget}", budget=budget, answer_cue=END_OF_THINKING) for budget in budgets),
    ]


def _sample(workload: Sequence[Problem], size: int) -> list[Problem]:
    """Priority sampling: a much repeated request is always drawn, and a larger sample contains every smaller one."""

    def priority(problem: Problem) -> float:
        return problem.weight * 16**16 / (1 + int(fingerprint("audit", problem.id), 16))

    ranked = sorted(workload, key=priority, reverse=True)
    least_weight = priority(ranked[size]) if len(ranked) > size else 0.0
    weights = [max(problem.weight, least_weight) for problem in ranked[:size]]
    scale = sum(problem.weight for problem in workload) / sum(weights)
    return [replace(problem, weight=weight * scale) for problem, weight in zip(ranked, weights, strict=False)]


class Workload(NamedTuple):
    name: str
    distinct_requests: int
    sample: list[Problem]
    """The requests to replay. Their weights add up to the workload's requests."""

    @property
    def requests(self) -> int:
        return round(sum(problem.weight for problem in self.sample))


def read_workloads(settings: AuditSettings) -> list[Workload]:
    """The busiest workloads, busiest first."""
    groups = defaultdict(list)
    data = DataSettings.model_validate(settings.shared_with(DataSettings) | {"model_name_or_path": None})
    for problem in load_problems(data):
        name = problem.workload or problem.source
        groups[name].append(replace(problem, workload=name, split=None))
    workloads = [
        Workload(name, len(problems), _sample(problems, settings.requests_per_workload))
        for name, problems in sorted(groups.items())
    ]
    workloads.sort(key=lambda workload: workload.requests, reverse=True)
    if rest := workloads[settings.max_workloads :]:
        share = sum(each.requests for each in rest) / sum(each.requests for each in workloads)
        note(
            f"{len(rest):,} smaller workloads, with {share:.0%} of the requests, are left out (max_workloads)."
        )
    return workloads[: settings.max_workloads]


def spending_text(workloads: Sequence[Workload], settings: AuditSettings) -> str:
    problems, modes = [problem for each in workloads for problem in each.sample], audit_modes(settings)
    expected = prompts = 0.0
    for problem in problems:
        logged = problem.logged_reply
        answer: float = GUESSED_ANSWER_TOKENS
        if logged:
            answer = len(split_thinking(logged.text).answer) / CHARACTERS_PER_TOKEN
        reply = min((logged and logged.tokens) or GUESSED_REPLY_TOKENS, settings.max_tokens)
        # The baseline and the request to be brief may both think in full. The other settings add an answer each.
        expected += settings.k * (2 * reply + (len(modes) - 2) * min(answer, reply))
        prompt = len(str([problem.messages, problem.tools])) / CHARACTERS_PER_TOKEN
        prompts += settings.k * len(modes) * ((logged and logged.prompt_tokens) or prompt)
    most = settings.k * len(modes) * len(problems) * settings.max_tokens
    guess = min(GUESSED_REPLY_TOKENS, settings.max_tokens)
    is_counted = 2 * sum(bool(p.logged_reply and p.logged_reply.tokens) for p in problems) > len(problems)
    basis = "by the log's own counts" if is_counted else f"if a reply takes {guess:,}"
    return (
        f"The audit replays {len(problems):,} requests on {settings.model_name_or_path}, with k = {settings.k} in "
        f"each of {len(modes)} settings. It will spend about {round(expected, -2):,.0f} completion tokens "
        f"({basis}; never more than {most:,}) and {round(prompts, -2):,.0f} prompt tokens. Replies that "
        f"{settings.output_dir} already holds are not asked for again."
    )


def _open_engine(collection: CollectSettings) -> Engine:
    engine = HttpEngine(collection)
    try:
        has_budget = any(mode.budget for mode in collection.modes)
        cue = engine.cue(END_OF_THINKING, {"enable_thinking": True}) if has_budget else None
        if cue and len(cue.ids or ()) > 1:
            raise CannotContinue(f"{END_OF_THINKING} is not a token of this model")
    except UserError:
        engine.close()
        raise
    return engine


def replay(workloads: Sequence[Workload], settings: AuditSettings) -> list[Mode]:
    """Fills the audit's outcome table. Returns the modes in it: those that the server and the model allow."""
    if RunFolder(settings.output_dir).exists:
        raise UserError(
            f"{settings.output_dir} holds a run, whose table would be replaced. Use another output_dir."
        )
    # Mixed, so that the checks of the first batch see every workload.
    problems = sorted((p for each in workloads for p in each.sample), key=lambda p: fingerprint(p.id))
    modes = audit_modes(settings, with_budgets=bool(settings.budgets))
    own = {"engine": "openai", "agreement_mode": AS_SERVED, "audit_dir": None}
    with collection_lock(settings.output_dir, 0, 1):
        while True:
            keys = settings.shared_with(CollectSettings) | own | {"modes": modes}
            collection = CollectSettings.model_validate(keys)
            try:
                judged = collect(collection, problems, partial(_open_engine, collection))
                # With these, `sys3 eval` can score an adapter on the same requests.
                save_problems(
                    RunFolder(settings.output_dir), (replace(each, split="test") for each in judged)
                )
                return modes
            except CannotContinue:
                warn(
                    "budgets are not tried, since this server cannot end this model's thinking part of the way."
                )
                modes = audit_modes(settings, with_budgets=False)
            except ThinkingStaysOn:
                warn("thinking off is not tried, since this model or server thinks even when told not to.")
                modes = [mode for mode in modes if mode.thinking]


def audit_command(argv: Sequence[str]) -> None:
    settings = with_served_model(load_settings(AuditSettings, argv, positional=["data"]))
    workloads = read_workloads(settings)
    note(spending_text(workloads, settings))
    if settings.dry_run:
        return
    modes = replay(workloads, settings)

    # Imported late, since the statistics take seconds to load.
    from sys3.harness.audit import audit_report, print_audit

    sizes = {workload.name: workload.distinct_requests for workload in workloads}
    harness = HarnessSettings.model_validate(settings.shared_with(HarnessSettings))
    report = audit_report(spooled_outcomes(settings.output_dir), modes, sizes, harness)
    write_json(settings.output_dir / "report.json", {"model": settings.model_name_or_path, **report})
    print_audit(report, modes)
