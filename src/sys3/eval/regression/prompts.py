"""General prompts: those that the check scores, and others for SFT to replay. Both files are model-written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sys3.core.modes import Mode
from sys3.core.prompts import inert, prompt_ids
from sys3.core.regulator import Regulator
from sys3.core.storage import fingerprint
from sys3.core.types import Problem
from sys3.data.problems.settings import Source
from sys3.data.problems.sources import read_entries
from sys3.engines.local import load_model_config, load_tokenizer
from sys3.engines.settings import EngineSettings
from sys3.rollout.machine import Rollout

CHECKED, REPLAYED = (Source(path=str(Path(__file__).with_name(f"{n}.csv"))) for n in ("checked", "replayed"))
GREEDY = {"temperature": 0.0}


def general_prompts(sources: Sequence[Source], skip_bad_rows: bool = False) -> list[Problem]:
    """Distinct ones, in hash order, so that any prefix is a fair sample. They need no answers."""
    problems = (e.problem for s in sources for e in read_entries(s, False, skip_bad_rows))
    by_chat = {fingerprint(problem.messages): problem for problem in problems}
    return [by_chat[key] for key in sorted(by_chat)]


def plain_rollouts(
    model: str | None, problems: Sequence[Problem], max_tokens: int, sampling: Mapping[str, Any] = GREEDY
) -> list[Rollout]:
    """The base model as a user would ask it, with no instruction or thinking; an export, at its default price."""
    if trained := Regulator.of(model):
        return priced_rollouts(trained, problems, trained.headline_price, sampling)
    plain = Mode(name="plain", instruction="", max_tokens=max_tokens)
    return [replace(Rollout.instructed(problem, plain), sampling=sampling) for problem in problems]


def priced_rollouts(
    regulator: Regulator, problems: Sequence[Problem], price: float, sampling: Mapping[str, Any]
) -> list[Rollout]:
    return [
        Rollout.priced(p.messages, price, regulator.modes, lang=p.lang, task=p.task, sampling=sampling)
        for p in problems
    ]


def why_unfit(model: object, rollouts: Sequence[Rollout], settings: EngineSettings) -> str | None:
    """Why the model's tokenizer or context cannot take these prompts. Loads no weights."""
    tokenizer = load_tokenizer(model, settings)
    context = load_model_config(model, settings).get_text_config().max_position_embeddings

    def can_spell(text: str) -> bool:
        # Some tokenizers end a turn with their token for unknown text, so it is read with no template.
        return tokenizer.unk_token_id not in tokenizer.encode(inert(text), add_special_tokens=False)

    for rollout, ids in zip(rollouts, prompt_ids(tokenizer, (r.prompt for r in rollouts)), strict=True):
        text = rollout.messages[-1]["content"]
        if not can_spell(text):
            unknown = (word for word in text.split() if not can_spell(word))
            return f"its tokenizer cannot spell {next(unknown, text)[:60]!r}, which a prompt holds"
        if len(ids) > settings.max_prompt_tokens:
            return f"{text[:60]!r} has {len(ids):,} tokens, past max_prompt_tokens = {settings.max_prompt_tokens}"
        if len(ids) + rollout.longest > context:
            return f"{text[:60]!r} and a reply do not fit the model's context of {context:,}"
    return None
