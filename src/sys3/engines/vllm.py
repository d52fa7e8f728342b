"""vLLM in this process."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sys3.config.engine import EngineSettings
from sys3.core.manifest import trained_folder
from sys3.core.progress import count_generations
from sys3.engines.local import (
    ADAPTER_CONFIG,
    adapter_in,
    base_of,
    context_length,
    dtype_name,
    end_token_ids,
    load_tokenizer,
)
from sys3.engines.tokens import Job, Sample, TokenEngine
from sys3.errors import UserError
from sys3.types import Failure, Request, Segment

WITHOUT_NVCC = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
"""FlashInfer's sampler compiles at start-up, which a machine with only a driver cannot do."""


def prepare_vllm_environment() -> None:
    """Call before importing vLLM, which reads these once."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    # Asking torch about the GPU initialises CUDA, which a forked worker cannot use.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    for name, value in WITHOUT_NVCC.items():
        os.environ.setdefault(name, value)


def start_up_advice(error: Exception, share_key: str) -> str | None:
    """What to change if vLLM could not start with the share of the GPU that `share_key` gives it."""
    text = str(error)
    if "Free memory on device" in text:
        return (
            f"the GPU has less free memory than vLLM asks for. Stop what else uses it, or lower {share_key}."
        )
    if "No available memory for the cache" in text or "larger than the available KV cache" in text:
        return (
            f"vLLM's share of the GPU cannot hold the weights and one longest reply. Raise {share_key}, or "
            "lower the modes' max_tokens."
        )
    if "Engine core initialization failed" in text:
        return (
            f"vLLM could not start; its own error is above. If that is about memory, change {share_key} or "
            "lower the modes' max_tokens. `sys3 doctor` checks the driver and the card."
        )
    return None


def platform_arguments() -> dict[str, Any]:
    import torch

    # On CPU, vLLM's engine dies when it splits the prompt of a seeded request.
    return {} if torch.cuda.is_available() else {"enable_chunked_prefill": False}


def max_lora_rank(adapter: Path) -> int:
    """The smallest rank limit that vLLM accepts and that holds this adapter. It is never below vLLM's default."""
    rank = json.loads((adapter / ADAPTER_CONFIG).read_bytes())["r"]
    return max(16, 2 ** math.ceil(math.log2(rank)))


def llm_arguments(settings: EngineSettings, max_model_len: int) -> dict[str, Any]:
    name, lora = settings.model_name_or_path, {}
    if adapter := adapter_in(name):
        lora = {"enable_lora": True, "max_lora_rank": max_lora_rank(adapter)}
    base = base_of(name, settings)
    return {
        # A merged model has weights of its own.
        "model": base if trained_folder(base) else settings.quantised_model or base,
        **lora,
        "dtype": dtype_name(settings),
        "trust_remote_code": settings.trust_remote_code,
        "max_model_len": max_model_len,
        "enable_prefix_caching": True,
        # Otherwise the model's own generation_config.json supplies sampling defaults.
        "generation_config": "vllm",
        **platform_arguments(),
    } | settings.vllm_kwargs


def _structured_outputs(response_format: Mapping[str, Any]) -> Any:
    from vllm.sampling_params import StructuredOutputsParams

    schema = (response_format.get("json_schema") or {}).get("schema")
    return StructuredOutputsParams(json=schema) if schema else StructuredOutputsParams(json_object=True)


@dataclass
class _RunningJob:
    job: Job
    request: Request | None = None
    samples: dict[int, Sample] = field(default_factory=dict)
    """The samples that have ended, by number. An aborted sample has no ids."""

    @property
    def distinct(self) -> int:
        """How many samples to generate. Greedy samples would all be equal, so one stands for them all."""
        return 1 if self.job.sampling["temperature"] == 0 else self.job.n

    def whole_samples(self) -> list[Sample]:
        samples = (self.samples[number % self.distinct] for number in range(self.job.n))
        return [sample for sample in samples if sample.ids]


class _RunningSample(NamedTuple):
    of: _RunningJob
    number: int
    so_far: Sample


class VllmEngine(TokenEngine):
    name = "vllm"

    def __init__(
        self,
        llm: Any,
        tokenizer: Any,
        settings: EngineSettings,
        end_ids: Sequence[int],
        logprobs: bool = False,
    ) -> None:
        super().__init__(tokenizer, settings, end_ids)
        self.llm, self.logprobs = llm, logprobs
        self.lora_request: Any = None
        self._running: dict[str, _RunningSample] = {}
        """By vLLM's request id."""

    @classmethod
    def load(cls, settings: EngineSettings, max_reply_tokens: int) -> "VllmEngine":
        prepare_vllm_environment()
        from vllm import LLM

        name = settings.model_name_or_path
        tokenizer = load_tokenizer(name, settings)
        longest = min(context_length(name, settings), settings.max_prompt_tokens + max_reply_tokens)
        try:
            llm = LLM(**llm_arguments(settings, longest))
        except (RuntimeError, ValueError) as error:
            if advice := start_up_advice(error, "vllm_kwargs.gpu_memory_utilization"):
                raise UserError(advice) from None
            raise
        engine = cls(llm, tokenizer, settings, end_token_ids(name, tokenizer))
        if adapter := adapter_in(name):
            from vllm.lora.request import LoRARequest

            engine.lora_request = LoRARequest("adapter", 1, str(adapter))
        return engine

    def _submit(self, running: _RunningSample) -> None:
        """vLLM has one limit per request, so a sample first runs to the lowest of the modes' caps.

        `_step` submits the sample again if the mode that it chose has a higher cap.
        """
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        job, ids = running.of.job, running.so_far.ids
        limit = job.limit_for(ids) if ids else min([job.max_tokens, *job.max_tokens_after.values()])
        sampling = SamplingParams(
            max_tokens=limit - len(ids),
            seed=None if job.seed is None else job.seed + running.number + (job.n if ids else 0),
            stop_token_ids=[*self.end_ids, *job.stop_ids],
            detokenize=False,
            logprobs=0 if self.logprobs else None,
            structured_outputs=job.response_format and _structured_outputs(job.response_format),
            output_kind=RequestOutputKind.FINAL_ONLY,
            **job.sampling,
        )
        request_id, prompt = str(next(self.llm.request_counter)), {"prompt_token_ids": job.prompt + ids}
        self.llm.llm_engine.add_request(request_id, prompt, sampling, lora_request=self.lora_request)
        self._running[request_id] = running

    def _start(self, job: Job, request: Request | None = None) -> _RunningJob:
        running = _RunningJob(job, request)
        for number in range(running.distinct):
            self._submit(_RunningSample(running, number, Sample([])))
        return running

    def _step(self) -> list[_RunningJob]:
        """One step of vLLM's scheduler. Returns the jobs that it ended."""
        ended = []
        for output in self.llm.llm_engine.step():
            running, (new,) = self._running.pop(output.request_id), output.outputs
            job, before = running.of.job, running.so_far
            logprobs = new.logprobs and [
                *(before.logprobs or ()),
                *(at[token].logprob for token, at in zip(new.token_ids, new.logprobs, strict=True)),
            ]
            sample = Sample([*before.ids, *new.token_ids], logprobs)
            at_lowest_limit = new.finish_reason == "length" and job.max_tokens_after and not before.ids
            if at_lowest_limit and len(sample.ids) < job.limit_for(sample.ids):
                self._submit(running._replace(so_far=sample))
                continue
            is_whole = new.finish_reason in ("stop", "length")
            running.of.samples[running.number] = sample if is_whole else Sample([])
            count_generations(1)
            if len(running.of.samples) == running.of.distinct:
                ended.append(running.of)
        return ended

    def sample(self, jobs: Sequence[Job]) -> list[list[Sample]]:
        started = [self._start(job) for job in jobs]
        while self._running:
            self._step()
        return [running.whole_samples() for running in started]

    def advance(self, new: Sequence[Request]) -> list[tuple[Request, list[Segment] | Failure]]:
        for request, job in zip(new, self._jobs(new), strict=True):
            self._start(job, request)
        ended: list[_RunningJob] = []
        while self._running and not ended:
            ended = self._step()
        return [(r.request, self._result(r.request, r.job, r.whole_samples())) for r in ended if r.request]

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
