"""Runs the regression check: asks the base model and one trained model, one after the other."""

from dataclasses import replace
from functools import partial

from sys3.core.manifest import trained_folder
from sys3.core.run_folder import RunFolder
from sys3.core.storage import model_identity
from sys3.engines.base import open_engine
from sys3.errors import UserError
from sys3.grading.scorer import Scorer, load_scorer
from sys3.harness.checkpoints import stored_replies
from sys3.harness.regression import (
    CHECKED,
    GREEDY,
    MOST_FAILURES,
    Pair,
    failed,
    general_prompts,
    harm_verdict,
    not_checked,
    plain_rollouts,
    priced_rollouts,
    why_unfit,
)
from sys3.harness.report import Regression, TableOf
from sys3.pipeline.candidates import Candidate, EvalSettings, is_url
from sys3.pipeline.recipe import Recipe
from sys3.training.export import scored_as
from sys3.types import Problem

BASE_REPLY_TOKENS = 96
"""The least room that the base model gets, however short the modes are."""


class _DoesNotApply(UserError):
    """The check cannot be made of this model, through no fault of the model's."""


def _scorer(settings: Recipe) -> Scorer:
    # The user's own function was written for the task's rows.
    return load_scorer(settings.model_copy(update={"grader": None, "scorer": None}))


def regression_prompts(settings: Recipe) -> list[Problem]:
    """Call it before any long work: it refuses a `regression_data` that cannot be read or scored."""
    problems = general_prompts(settings.regression_data or CHECKED, settings.skip_bad_rows)
    problems = problems[: settings.max_regression_prompts]
    _scorer(settings).check(problem for problem in problems if problem.task != "agreement")
    return problems


def _thinks(candidate: Candidate) -> bool:
    return any(mode.thinking for mode in candidate.manifest.modes)


def _pairs(settings: EvalSettings, candidate: Candidate, problems: list[Problem], price: float) -> list[Pair]:
    manifest, base_model, served = (
        candidate.manifest,
        settings.model_name_or_path,
        is_url(candidate.location),
    )
    if not problems:
        raise _DoesNotApply("max_regression_prompts is 0")
    if base_model is None:
        raise _DoesNotApply("name the base model with --model_name_or_path")
    if served and settings.engine != "openai":
        raise _DoesNotApply(
            "the model is behind a URL and its base is not. Run sys3 regression on its folder"
        )
    # Greedy replies differ only where the models do. Native thinking loops unless it is sampled.
    thinks = _thinks(candidate)
    sampling = {} if thinks else GREEDY
    room = max(BASE_REPLY_TOKENS, manifest.max_reply_tokens)
    plain = plain_rollouts(base_model, problems, room, sampling, thinks)
    priced = priced_rollouts(manifest, problems, price, sampling)
    if settings.engine != "openai":
        unfit = why_unfit(base_model, plain, settings)
    else:
        unfit = None if served else why_unfit(candidate.location, priced, settings)
    if unfit:
        # A toy model cannot read the bundled prompts. The user's own prompts are meant to fit.
        raise UserError(unfit) if settings.regression_data else _DoesNotApply(unfit)

    folder = RunFolder.of(settings).path / "general_replies"
    base = stored_replies(
        "the base model",
        list(zip(problems, plain, strict=True)),
        lambda _: open_engine(settings, plain[0].longest),
        folder / f"{scored_as(model_identity(settings.quantised_model or base_model), settings)}.jsonl",
    )
    trained = stored_replies(
        candidate.name,
        [(problem, replace(r, stock=served or r.stock)) for problem, r in zip(problems, priced, strict=True)],
        partial(candidate.open, settings),
        folder / f"{scored_as(candidate.identity, settings)}.jsonl" if candidate.identity else None,
    )
    return [Pair(p, b, t) for p, b, t in zip(problems, base, trained, strict=True) if b and t]


def check_regression(
    settings: EvalSettings, candidate: Candidate, problems: list[Problem], price: float
) -> Regression:
    """What keeps it from running is part of the result, so that the rest of a report is never lost to it."""
    try:
        pairs = _pairs(settings, candidate, problems, price)
        if (missing := len(problems) - len(pairs)) > MOST_FAILURES * len(problems):
            return failed(f"{missing:,} of the {len(problems):,} requests failed")
        against: TableOf = "previous" if trained_folder(settings.model_name_or_path) else "base"
        bundled = not settings.regression_data
        allowed, sampled = settings.max_accuracy_drop, _thinks(candidate)
        result = harm_verdict(pairs, _scorer(settings), allowed, bundled, against, sampled)
    except _DoesNotApply as error:
        return not_checked(str(error))
    except UserError as error:
        return failed(str(error))
    if candidate.drift is not None:
        result["text"] += (
            f" On other prompts, its answers' KL from the base model's is {candidate.drift:.3f} nats a token."
        )
    result["model"], result["price"] = candidate.name, price
    return result
