"""Turns a checkpoint, adapter or full, into a plain Hugging Face model."""

import warnings
from pathlib import Path

import torch
from peft import PeftModel

from sys3.core.integrity import require_intact
from sys3.core.modes import Sampling
from sys3.core.regulator import Regulator
from sys3.core.run_folder import RunFolder
from sys3.core.storage import replacing
from sys3.engines.local import dtype_name, end_token_ids, load_model, load_tokenizer
from sys3.engines.transformers import generation_config
from sys3.training.mode_tokens import add_modes
from sys3.training.settings import TrainingSettings


def merge_checkpoint(
    settings: TrainingSettings, regulator: Regulator, stage: str, checkpoint: Path, target: Path
) -> None:
    """The base is found through the run folder, not the adapter's own record, so a copied run still merges."""
    base = settings.model_name_or_path if stage == "sft" else RunFolder.of(settings).model("sft")
    require_intact(checkpoint)
    tokenizer = load_tokenizer(checkpoint, settings)
    if (checkpoint / "adapter_config.json").exists():
        # In float32, so that each weight is rounded once.
        model = load_model(base, settings, "float32")
        if stage == "sft":
            add_modes(model, load_tokenizer(base, settings), regulator, Regulator.of(str(base)))
        with warnings.catch_warnings():
            # With tied embeddings PEFT saves the new rows twice, and warns of the copy that it does not need.
            warnings.filterwarnings(
                "ignore", r"Found unexpected adapter keys: \[[^,]*lm_head.token_adapter[^,]*\]"
            )
            model = PeftModel.from_pretrained(model, str(checkpoint), torch_device="cpu").merge_and_unload()
    else:
        model = load_model(checkpoint, settings, "float32")
    model.to(getattr(torch, dtype_name(settings)))
    model.config.use_cache = True
    model.generation_config = generation_config(
        settings.model_dump(include=set(Sampling.model_fields)),
        end_token_ids(base, tokenizer),
        tokenizer.pad_token_id,
    )
    with replacing(target) as scratch:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        regulator.save(scratch)
