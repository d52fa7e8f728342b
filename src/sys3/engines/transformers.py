"""The transformers engine: runs wherever torch does."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sys3.config.engine import EngineSettings
from sys3.core.progress import count_generations
from sys3.engines.local import adapter_in, end_token_ids, load_model, load_tokenizer
from sys3.engines.tokens import Job, Sample, TokenEngine

SHORTEST_ROUND = 4


def generation_config(sampling: Mapping[str, Any], end_ids: Sequence[int], pad_id: int) -> Any:
    """Sets every sampling key, so that none comes from the base model's own defaults."""
    from transformers import GenerationConfig

    samples = sampling["temperature"] > 0
    keys = {"repetition_penalty": 1.0, **(sampling if samples else {})}
    return GenerationConfig(do_sample=samples, eos_token_id=list(end_ids), pad_token_id=pad_id, **keys)


@contextmanager
def decoding_attention() -> Iterator[None]:
    """Rules out cuDNN, torch's first choice on an H100: it compiles each shape, and each token makes a new one."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@decoding_attention()
def complete(model: Any, jobs: Sequence[Job], config: Any) -> list[list[int]]:
    """Returns the samples of all jobs, in order. The jobs must have the same `n`.

    Replies differ greatly in length, and `generate` keeps finished rows in the batch until the last one ends.
    So `generate` is called in rounds, and finished rows are dropped between rounds.
    """
    import torch

    prompts, n = [job.prompt for job in jobs], jobs[0].n
    width = max(map(len, prompts))
    ids = torch.tensor([[config.pad_token_id] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
    cache = None
    if n > 1 and width > 1:
        # The samples of one prompt share its forward pass.
        with torch.no_grad():
            cache = model(
                input_ids=ids[:, :-1],
                attention_mask=mask[:, :-1],
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, :-1],
                use_cache=True,
                logits_to_keep=1,
            ).past_key_values
        cache.batch_repeat_interleave(n)
    ids, mask = ids.repeat_interleave(n, 0), mask.repeat_interleave(n, 0)
    rows, end_ids = torch.arange(len(ids), device=ids.device), ids.new_tensor(config.eos_token_id)
    limits = ids.new_tensor([job.max_tokens for job in jobs]).repeat_interleave(n)
    config, completions = copy.copy(config), {}
    config.update(use_cache=True, return_dict_in_generate=True)
    while len(rows):
        made = ids.size(1) - width
        config.max_new_tokens = min(max(SHORTEST_ROUND, made // 2), int(limits.max()) - made)
        output = model.generate(
            input_ids=ids, attention_mask=mask, past_key_values=cache, generation_config=config
        )
        replies, cache = output.sequences[:, width:], output.past_key_values
        if not made:
            limits = ids.new_tensor(
                [jobs[row // n].limit_for(first) for row, first in enumerate(replies.tolist())]
            )
        is_end = torch.isin(replies, end_ids)
        lengths = torch.where(is_end.any(1), is_end.int().argmax(1) + 1, replies.size(1)).minimum(limits)
        done = is_end.any(1) | (lengths >= limits)
        for row, reply, length in zip(
            *(part[done].tolist() for part in (rows, replies, lengths)), strict=True
        ):
            completions[row] = reply[:length]
            count_generations(1)
        rows, ids, limits = rows[~done], output.sequences[~done], limits[~done]
        mask = torch.nn.functional.pad(mask[~done], (0, replies.size(1) - made), value=1)
        cache.batch_select_indices(~done)
    return [completions[row] for row in range(len(completions))]


class TransformersEngine(TokenEngine):
    def __init__(self, model: Any, tokenizer: Any, settings: EngineSettings, end_ids: Sequence[int]) -> None:
        super().__init__(tokenizer, settings, end_ids)
        self.model = model

    @classmethod
    def load(cls, settings: EngineSettings) -> "TransformersEngine":
        import torch
        from transformers import GenerationConfig

        name = settings.model_name_or_path
        tokenizer = load_tokenizer(name, settings)
        model = load_model(name, settings).to("cuda" if torch.cuda.is_available() else "cpu")
        # The adapter's layers stay in place. Merging them would round the update away in bfloat16.
        model = model.get_base_model() if adapter_in(name) else model
        model.generation_config = GenerationConfig()
        return cls(model, tokenizer, settings, end_token_ids(name, tokenizer))

    def close(self) -> None:
        import torch

        self.model = None
        torch.cuda.empty_cache()

    def sample(self, jobs: Sequence[Job]) -> list[list[Sample]]:
        """A batch is seeded by its first job."""
        import torch

        samples: dict[int, list[Sample]] = {}
        device = self.model.device
        for batch in self._batches(jobs):
            first = jobs[batch[0]]
            config = generation_config(
                first.sampling, [*self.end_ids, *first.stop_ids], self.tokenizer.pad_token_id
            )
            with torch.random.fork_rng(
                [device] if device.type == "cuda" else [], enabled=first.seed is not None
            ):
                if first.seed is not None:
                    torch.manual_seed(first.seed)
                completions = map(Sample, complete(self.model, [jobs[index] for index in batch], config))
            samples |= {index: list(itertools.islice(completions, first.n)) for index in batch}
        return [samples[index] for index in range(len(jobs))]

    def _batches(self, jobs: Sequence[Job]) -> Iterator[list[int]]:
        """Groups the jobs' indices by sampling parameters, and sorts them by cap and length to save padding."""
        kinds = defaultdict(list)
        for index, job in sorted(enumerate(jobs), key=lambda pair: (pair[1].max_tokens, len(pair[1].prompt))):
            kinds[job.n, repr(job.sampling), job.stop_ids].append(index)
        for (n, *_), indices in kinds.items():
            size = max(1, self.settings.generate_batch_size // n)
            yield from (indices[start : start + size] for start in range(0, len(indices), size))
