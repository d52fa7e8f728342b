"""The check for harm: general prompts, and whether the trained model answers them worse than its base."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sys3.config.data import Source
from sys3.config.engine import EngineSettings
from sys3.core.manifest import Manifest
from sys3.core.modes import Mode
from sys3.core.prompts import prompt_ids
from sys3.core.storage import fingerprint
from sys3.engines.local import can_spell, context_length, load_tokenizer
from sys3.errors import UserError
from sys3.grading import visible_text
from sys3.grading.scorer import Scorer
from sys3.harness.formatting import percent
from sys3.harness.intervals import paired_change
from sys3.harness.report import Harm, HarmedReply, Regression, Report, TableOf
from sys3.problems.entries import Entry, entry_of
from sys3.problems.rows import BadCell, Row
from sys3.problems.sources import read_entries
from sys3.rollout.machine import Rollout
from sys3.types import Ending, Failure, Problem, Trajectory

CHECKED = [Source(path=str(Path(__file__).with_name(name))) for name in ("checked.csv", "checked.jsonl")]
GREEDY = {"temperature": 0.0}


def _with_its_task(entry: Entry, source: Source) -> Problem:
    """Where answers are optional, every row is read with the task `answer`. Its shape may call for another task."""
    problem = entry.problem
    if problem.task == "answer" and not problem.logged:
        with suppress(BadCell):
            row = Row(problem.row, entry.row.place, entry.row.file)
            whole = entry_of(row, source, problem.source, needs_answer=True).problem
            if whole.task == "instructions" or (whole.task in ("json", "tool_call", "sql") and whole.answer):
                system = problem.system or whole.system
                return replace(whole, id=problem.id, system=system, workload=problem.workload)
    return problem


def general_prompts(sources: Sequence[Source], skip_bad_rows: bool = False) -> list[Problem]:
    """The distinct prompts, in hash order, so that any prefix is a fair sample. They need no answers."""
    problems = (_with_its_task(e, s) for s in sources for e in read_entries(s, False, skip_bad_rows))
    by_chat = {fingerprint(problem.messages): problem for problem in problems}
    return [by_chat[key] for key in sorted(by_chat)]


def plain_rollouts(
    model: str | None,
    problems: Sequence[Problem],
    max_tokens: int,
    sampling: Mapping[str, Any] = GREEDY,
    thinking: bool = False,
) -> list[Rollout]:
    """The base model as a user would ask it, with no instruction; an export, at its default price."""
    if trained := Manifest.of(model):
        return priced_rollouts(trained, problems, trained.headline_price, sampling)
    plain = Mode(name="plain", instruction="", thinking=thinking, max_tokens=max_tokens)
    return [replace(Rollout.instructed(problem, plain), sampling=sampling) for problem in problems]


def priced_rollouts(
    manifest: Manifest, problems: Sequence[Problem], price: float, sampling: Mapping[str, Any]
) -> list[Rollout]:
    return [Rollout.of_problem(problem, manifest, price, sampling=sampling) for problem in problems]


def why_unfit(model: object, rollouts: Sequence[Rollout], settings: EngineSettings) -> str | None:
    """Why the model's tokenizer or context cannot take these prompts. Loads no weights."""
    tokenizer = load_tokenizer(model, settings)
    context = context_length(model, settings)

    for rollout, ids in zip(rollouts, prompt_ids(tokenizer, (r.prompt for r in rollouts)), strict=True):
        text = rollout.messages[-1]["content"]
        if not can_spell(tokenizer, text):
            unknown = (word for word in text.split() if not can_spell(tokenizer, word))
            return f"its tokenizer cannot spell {next(unknown, text)[:60]!r}, which a prompt holds"
        if len(ids) > settings.max_prompt_tokens:
            size = f"{len(ids):,} tokens with its template and any tools"
            return f"the prompt {text[:60]!r} has {size}, past max_prompt_tokens"
        if len(ids) + rollout.longest > context:
            return f"{text[:60]!r} and a reply do not fit the model's context of {context:,}"
    return None


MIN_PROMPTS_TO_PASS = 20
ALLOWED_DRIFT = 0.25
"""Two good replies to an open prompt may have little in common."""
RELATED = 0.2
"""A reply has drifted if a smaller share of its words occur in the prompt or in the base model's reply."""
SUSPICIOUS = 0.1
"""A harm this far past what is allowed does not pass, even where it could be chance."""
WEAKEST_BASE = 0.25
MOST_FAILURES = 0.1
"""If a larger share of the replies or scores is missing, the check has failed."""
CANNED = 0.25
"""A reply that this share of the prompts get, word for word, does not depend on the prompt."""
SHORTEST_LOOP = 24
"""In characters, so that a million's zeros are no loop."""
SHOWN, SHOWN_CHARACTERS = 5, 400
HARMS = {
    "wrong": "wrong answers",
    "broken": "broken replies",
    "cut_off": "replies cut off at the cap",
    "stray_mode_tokens": "stray mode tokens",
    "drift": "unrelated replies",
}
CURE = "train again with a lower --max_drift, and prompts like those as --anchor_data"
_MODE_TOKEN = re.compile(r"<mode:[\w-]+>")
_LOOP = re.compile(r"(\w.{0,79}?)\1{5}", re.DOTALL)


class Pair(NamedTuple):
    problem: Problem
    base: Trajectory
    trained: Trajectory


def not_checked(why: str) -> Regression:
    text = f"The trained model was not checked outside its task: {why.rstrip('.')}."
    return Regression(kind="not_checked", text=text, prompts=0, harms={}, examples=[])


def failed(why: str) -> Regression:
    result = not_checked(why)
    result["kind"] = "failed"
    return result


def _text(reply: Trajectory) -> str:
    return visible_text(reply.last_turn, "stop") or ""


def _words(text: str) -> list[str]:
    """Scripts that use no spaces count by the character."""
    return re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+", text.casefold())


def _is_garbled(reply: Trajectory) -> bool:
    text = _text(reply)
    loops = any(len(found[0]) >= SHORTEST_LOOP for found in _LOOP.finditer(text))
    return loops or not _MODE_TOKEN.sub("", text).strip()


def _ignores_its_prompt(pairs: Sequence[Pair]) -> list[bool]:
    """Whether the trained model hands the prompt back or gives a canned reply, where its base did not."""
    base, trained = (Counter(_text(getattr(pair, side)) for pair in pairs) for side in ("base", "trained"))

    def ignores(pair: Pair, reply: Trajectory, counts: Counter[str]) -> bool:
        is_canned = not _is_garbled(reply) and counts[_text(reply)] > max(CANNED * len(pairs), SHOWN)
        return is_canned or _words(_text(reply)) == _words(pair.problem.question)

    return [ignores(pair, pair.trained, trained) and not ignores(pair, pair.base, base) for pair in pairs]


def _has_drifted(pair: Pair) -> bool:
    own, known = _words(_text(pair.trained)), set(_words(f"{pair.problem.question} {_text(pair.base)}"))
    return sum(word in known for word in own) < RELATED * len(own)


def _scores(replies: Sequence[tuple[Problem, Trajectory]], scorer: Scorer) -> np.ndarray:
    """Each reply's score, or NaN with no gold. No format was asked for, so a gold in words may stand anywhere."""
    scores, graded = np.full(len(replies), np.nan), {}
    for index, (problem, reply) in enumerate(replies):
        if problem.task == "answer" and re.fullmatch(r"[^\W\d](?:[^\W\d]|[ '.-])+", problem.answer):
            scores[index] = f" {' '.join(_words(problem.answer))} " in f" {' '.join(_words(_text(reply)))} "
        elif problem.task != "agreement" and (problem.answer or problem.task not in ("answer", "choice")):
            # Outside the task a reply needs no mode token.
            graded[index] = problem, replace(reply, mode=reply.mode or "plain")
    results = scorer(list(graded.values()))
    if len(failures := [r for r in results if isinstance(r, Failure)]) > MOST_FAILURES * len(results):
        raise UserError(f"{len(failures):,} replies could not be scored: {failures[0].reason}")
    for index, score in zip(graded, results, strict=True):
        scores[index] = np.nan if isinstance(score, Failure) else score
    return scores


def _faults(pairs: Sequence[Pair], scorer: Scorer) -> dict[str, np.ndarray]:
    """By harm, each prompt's figure for the base model and the trained one, or NaN."""
    right = _scores([(p.problem, reply) for p in pairs for reply in (p.base, p.trained)], scorer).reshape(
        -1, 2
    )
    faults: dict[str, ArrayLike] = {
        "wrong": 1 - right,
        # Where the base model ran on too, the prompt asks for a long reply and the limit is to blame.
        "broken": [
            (_is_garbled(p.base), _is_garbled(p.trained) or p.trained.ending == Ending.CAP != p.base.ending)
            for p in pairs
        ],
        "stray_mode_tokens": [
            [bool(_MODE_TOKEN.search(r.completion)) for r in (p.base, p.trained)] for p in pairs
        ],
        "drift": [
            (0, (ignores or _has_drifted(p)) and score != 1)
            for p, ignores, score in zip(pairs, _ignores_its_prompt(pairs), right[:, 1], strict=True)
        ],
    }
    return {name: np.array(values, dtype=float) for name, values in faults.items()}


def _harm(faults: np.ndarray, allowed: float) -> Harm:
    base, trained = faults.T
    return Harm(
        prompts=len(faults),
        base=float(base.mean()),
        trained=float(trained.mean()),
        change=paired_change(trained - base),
        allowed=allowed,
    )


def _examples(pairs: Sequence[Pair], faults: dict[str, np.ndarray]) -> list[HarmedReply]:
    examples = [
        HarmedReply(
            question=pair.problem.question[:SHOWN_CHARACTERS],
            base=pair.base.text[:SHOWN_CHARACTERS],
            trained=pair.trained.text[:SHOWN_CHARACTERS],
            harms=[name for name, values in faults.items() if values[index, 1] > values[index, 0]],
        )
        for index, pair in enumerate(pairs)
    ]
    return sorted((e for e in examples if e["harms"]), key=lambda example: -len(example["harms"]))[:SHOWN]


def _rises(harms: dict[str, Harm]) -> str:
    """Describes the two harms that exceed their allowance the most."""
    names = sorted(harms, key=lambda name: harms[name]["allowed"] - harms[name]["change"]["mean"])[:2]
    return " and ".join(
        f"{HARMS[name]} go from {percent(harms[name]['base'])} to {percent(harms[name]['trained'])}"
        for name in names
    )


def harm_verdict(
    asked: Sequence[Pair],
    scorer: Scorer,
    allowed: float,
    bundled: bool,
    against: TableOf = "base",
    sampled: bool = False,
) -> Regression:
    """`allowed` is the share of prompts that may get worse in each way.

    Sampled replies reach the cap by chance, so those are counted as a harm of their own, alike for both models. The
    other harms leave such prompts out, or the base model's cut replies would offset the trained model's losses.
    """
    is_cut = np.array([[sampled and r.ending == Ending.CAP for r in (p.base, p.trained)] for p in asked])
    if is_cut[:, 0].all():
        return not_checked(f"the {against} model reached the modes' max_tokens on every prompt")
    is_whole = ~is_cut.any(axis=1)
    pairs = [pair for pair, cuts in zip(asked, is_cut, strict=True) if not cuts.any()]
    faults = {"cut_off": is_cut.astype(float)} if is_cut.any() else {}
    for name, values in _faults(pairs, scorer).items() if pairs else ():
        faults[name] = np.full(is_cut.shape, np.nan)
        faults[name][is_whole] = values
    harms = {
        name: _harm(known, max(allowed, ALLOWED_DRIFT) if name == "drift" else allowed)
        for name, values in faults.items()
        if len(known := values[~np.isnan(values).any(axis=1)])
    }
    shown = {name: h for name, h in harms.items() if h["change"]["low"] > h["allowed"]}
    likely = {name: h for name, h in harms.items() if h["change"]["mean"] > h["allowed"] + SUSPICIOUS}
    on = f"on {len(asked):,} {'general prompts' if bundled else 'of your prompts'}"
    if len(pairs) < len(asked):
        on += f" ({len(pairs):,} of which both models finished within the cap)"
    result = Regression(
        kind="unclear",
        text="",
        prompts=len(asked),
        harms=harms,
        examples=_examples(asked, faults),
        against=against,
    )
    if shown:
        result["kind"], result["text"] = (
            "regressed",
            f"Training hurt other uses: {on}, the trained model's {_rises(shown)}.",
        )
    elif likely:
        result["text"] = (
            f"Training may have hurt other uses: {on}, the trained model's {_rises(likely)}, which could be chance."
        )
    elif bundled and "wrong" in harms and (right := 1 - harms["wrong"]["base"]) < WEAKEST_BASE:
        return not_checked(
            f"the {against} model itself answers only {percent(right)} of the bundled questions"
        )
    elif len(pairs) < MIN_PROMPTS_TO_PASS:
        result["text"] = (
            f"Too few other prompts to tell: no harm shows {on}, but it takes {MIN_PROMPTS_TO_PASS}."
        )
    else:
        unseen = max(harm["change"]["high"] for name, harm in harms.items() if name != "drift")
        result["kind"] = "passed"
        result["text"] = (
            f"No harm to other uses was found: {on}, the trained model does about as well as the {against} model. "
            f"A loss of up to {100 * unseen:.0f} points could go unseen."
        )
    return result


_WHY_HELD = {
    "regressed": "it got worse on other prompts. Send it this task alone, at price {price:g}, or " + CURE,
    "unclear": "the check for harm elsewhere is in doubt. Run it on more prompts, with --regression_data",
    "failed": "the check for harm elsewhere did not finish. Mend the cause, and run sys3 eval again",
}


def add_regression(report: Report, regression: Regression) -> None:
    """A model is not recommended while it may have got worse elsewhere, whatever it saves on the task."""
    report["regression"], advice = regression, report["recommendation"]
    if advice["kind"] != "ship_export":
        return
    if regression["kind"] in _WHY_HELD:
        why = _WHY_HELD[regression["kind"]].format(price=report["operating_point"]["price"])
        advice["kind"], advice["break_even_requests"] = "hold_export", None
        advice["text"] = f"Do not ship the trained model yet: it holds on this task, but {why}."
    elif regression["kind"] == "not_checked":
        advice["text"] += " Send it this task alone, since it was not checked on any other."
