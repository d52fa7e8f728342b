"""Loads a model, its tokenizer and its config."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sys3.config.engine import EngineSettings
from sys3.core.prompts import inert
from sys3.core.storage import require_intact
from sys3.errors import UserError

E = TypeVar("E", bound=EngineSettings)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@contextmanager
def _loading(name: object) -> Iterator[Any]:
    """Imports transformers, which is optional, and turns a failure to load `name` into a UserError."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        require_intact(Path(str(name)))
        if not isinstance(error, OSError | ValueError):
            raise
        raise UserError(f"cannot load the model '{name}': {str(error).splitlines()[0]}") from None


def adapter_in(name: object) -> Path | None:
    """The adapter's folder if `name` is a LoRA adapter, and otherwise None."""
    folder = Path(str(name)).expanduser()
    return folder if (folder / ADAPTER_CONFIG).is_file() else None


def base_of(name: object, settings: EngineSettings | None = None) -> str:
    """The model that an adapter goes onto. Any other model is its own base."""
    if not (adapter := adapter_in(name)):
        return str(name)
    if settings and settings.base_model:
        return settings.base_model
    require_intact(adapter)
    recorded = json.loads((adapter / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    # A base that lay in the run folder has moved with it.
    moved = (parent / Path(recorded).name for parent in adapter.resolve().parents[:2])
    is_lost = Path(recorded).is_absolute() and not Path(recorded).exists()
    return str(next(filter(Path.is_dir, moved), recorded)) if is_lost else recorded


def starting_point(settings: EngineSettings) -> str:
    """The model that a native run starts from: the base model, or the adapter inside an earlier round's export."""
    name = str(settings.model_name_or_path)
    return str(adapter_in(Path(name).expanduser() / "adapter") or name)


def untrained_base(settings: EngineSettings) -> str:
    """The model that a native run's adapter goes onto, in whichever round."""
    return base_of(starting_point(settings), settings)


def on_own_base(settings: E) -> E:
    """Settings under which the run's adapters load onto the run's base, wherever that lies now."""
    if settings.model_name_or_path is None:
        return settings
    return settings.model_copy(update={"base_model": untrained_base(settings)})


def dtype_name(settings: EngineSettings) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    import torch

    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if has_bf16 else "float32"


def load_tokenizer(name: object, settings: EngineSettings) -> Any:
    if name is None:
        raise UserError("'model_name_or_path' is required.")
    if (adapter := adapter_in(name)) and not (adapter / "tokenizer_config.json").is_file():
        name = base_of(name, settings)
    with _loading(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            str(name), trust_remote_code=settings.trust_remote_code
        )
    if not tokenizer.chat_template:
        raise UserError(f"'{name}' has no chat template. Use an instruction-tuned model.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if settings.prompt_date:
        # The keyword hides the template function of that name, which reads the clock.
        pinned = settings.prompt_date.strftime
        tokenizer.apply_chat_template = partial(tokenizer.apply_chat_template, strftime_now=pinned)
    return tokenizer


def can_spell(tokenizer: Any, text: str) -> bool:
    """Whether the text has no unknown token. A demo model's tokenizer knows only the words of its own task."""
    # Some tokenizers end a turn with their token for unknown text, so chat markers are made plain text.
    return tokenizer.unk_token_id not in tokenizer.encode(inert(text), add_special_tokens=False)


def load_model_config(name: object, settings: EngineSettings) -> Any:
    name = base_of(name, settings)
    with _loading(name) as transformers:
        return transformers.AutoConfig.from_pretrained(
            str(name), trust_remote_code=settings.trust_remote_code
        )


def context_length(name: object, settings: EngineSettings) -> int:
    return load_model_config(name, settings).get_text_config().max_position_embeddings


def load_model(name: object, settings: EngineSettings, dtype: str | None = None) -> Any:
    """For an adapter, returns its base with the adapter on, as a PEFT model that is ready to train."""
    if adapter := adapter_in(name):
        from peft import PeftModel

        base = load_model(base_of(name, settings), settings, dtype)
        with _loading(name):
            return PeftModel.from_pretrained(base, str(adapter), is_trainable=True, torch_device="cpu").eval()
    with _loading(name) as transformers:
        return transformers.AutoModelForCausalLM.from_pretrained(
            str(name),
            dtype=dtype or dtype_name(settings),
            attn_implementation=settings.attn_implementation,
            trust_remote_code=settings.trust_remote_code,
        )


def end_token_ids(name: object, tokenizer: Any) -> list[int]:
    """The tokenizer's end token, then any others that the model's generation config lists."""
    listed = None
    if not (Path(str(name)) / "generation_config.json").is_file():
        name = base_of(name)
    with _loading(name) as transformers, suppress(OSError):
        listed = transformers.GenerationConfig.from_pretrained(str(name)).eos_token_id
    others = [listed] if isinstance(listed, int) else listed or []
    return list(dict.fromkeys([tokenizer.eos_token_id, *others]))
