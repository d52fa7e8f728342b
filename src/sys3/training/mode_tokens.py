"""Turns a base model into an untrained regulator: one new token per mode, and the priced chat template.

A model that sys3 has trained keeps its tokens, and gets the template of the new prices.
"""

import re
from typing import Any

import torch
from transformers import AddedToken

from sys3.core.errors import UserError
from sys3.core.prompts import regulator_template
from sys3.core.regulator import Regulator, require_no_mode_tokens

_WRAPPED = re.compile(r"\{%- with messages = sys3\.messages.*?-%\}\n(.*)\{% endwith", re.DOTALL)


def mode_token_ids(tokenizer: Any, regulator: Regulator) -> list[int]:
    return tokenizer.convert_tokens_to_ids([mode.token for mode in regulator.modes])


def _wrap_again(tokenizer: Any, regulator: Regulator, trained: Regulator) -> None:
    if not (wrapped := _WRAPPED.search(tokenizer.get_chat_template())):
        raise UserError("the chat template of model_name_or_path is not the one that sys3 exported with it.")
    tokenizer.chat_template = wrapped[1] + "\n"
    # The token of a mode that is dropped stays in the vocabulary, so it must stay inert in users' text.
    modes = {mode.name: mode for mode in (*trained.modes, *regulator.modes)}
    every_mode = regulator.model_copy(update={"modes": tuple(modes.values())})
    tokenizer.chat_template = regulator_template(tokenizer, every_mode)


@torch.no_grad()
def add_modes(model: Any, tokenizer: Any, regulator: Regulator, trained: Regulator | None = None) -> None:
    """Changes both in place, the same way every time, so that an adapter can be loaded onto the result.

    `trained` is what an earlier round taught the model.
    """
    if trained:
        _wrap_again(tokenizer, regulator, trained)
        return
    require_no_mode_tokens(tokenizer)
    tokenizer.chat_template = regulator_template(tokenizer, regulator)
    known = len(tokenizer)
    # Not special, so that a stock server leaves the token in the reply.
    tokenizer.add_tokens(
        [AddedToken(mode.token, special=False, normalized=False) for mode in regulator.modes]
    )
    # Qwen3's matrix has spare rows, and resizing to the tokenizer would shrink it.
    if len(tokenizer) > model.get_input_embeddings().weight.size(0):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = mode_token_ids(tokenizer, regulator)
    generator = torch.Generator().manual_seed(0)
    for weight in {model.get_input_embeddings().weight: None, model.get_output_embeddings().weight: None}:
        # Rows as far apart as real ones: equal rows would give every mode the same probability.
        spread, mean = torch.std_mean(weight[:known].float(), dim=0)
        noise = torch.randn(len(ids), weight.size(1), generator=generator).to(weight.device)
        weight[ids] = (mean + spread * noise).to(weight.dtype)
