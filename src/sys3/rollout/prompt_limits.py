"""Refuses prompts that would not fit, before any work."""

from collections.abc import Sequence

from sys3.config.engine import EngineSettings
from sys3.core.manifest import Manifest, require_no_mode_tokens
from sys3.core.modes import Mode
from sys3.core.prompts import prompt_ids
from sys3.engines.local import context_length, load_tokenizer
from sys3.errors import UserError
from sys3.rollout.machine import in_mode
from sys3.types import Problem

PRICE_LINE_TOKENS = 24
"""Room for the price line and the reply's head, so that a prompt accepted now also fits in training."""


def check_prompt_lengths(
    settings: EngineSettings, modes: Sequence[Mode], problems: Sequence[Problem]
) -> None:
    """Refuse a prompt past the limit, or one that leaves no room for a mode's cap, before any work."""
    if settings.engine == "openai":
        return

    tokenizer = load_tokenizer(settings.model_name_or_path, settings)
    if not (trained := Manifest.of(settings.model_name_or_path)):
        require_no_mode_tokens(tokenizer)
    context = context_length(settings.model_name_or_path, settings)
    for mode in modes:
        prompts = prompt_ids(tokenizer, (in_mode(problem, mode, trained).prompt for problem in problems))
        for problem, ids in zip(problems, prompts, strict=True):
            length = len(ids) + PRICE_LINE_TOKENS
            if length > settings.max_prompt_tokens:
                raise UserError(
                    f"problem {problem.id} needs {length} prompt tokens in mode '{mode.name}', past "
                    f"max_prompt_tokens = {settings.max_prompt_tokens}. Raise that key or remove the problem."
                )
            if length + mode.max_tokens > context:
                raise UserError(
                    f"problem {problem.id} ({length} prompt tokens) and the {mode.max_tokens} tokens of mode "
                    f"'{mode.name}' do not fit the model's context of {context}. Lower its max_tokens."
                )
