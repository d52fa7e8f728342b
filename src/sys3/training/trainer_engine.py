"""The model that GRPO is training, as an engine: its rollouts and its validation go through the batch driver."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

from accelerate.utils import gather_object
from trl.generation import vllm_generation
from trl.models import unwrap_model_for_generation

from sys3.config.engine import EngineSettings
from sys3.engines.base import Engine
from sys3.engines.local import dtype_name
from sys3.engines.tokens import Job, Sample, TokenEngine
from sys3.engines.transformers import TransformersEngine, generation_config
from sys3.engines.vllm import VllmEngine
from sys3.errors import UserError
from sys3.rollout.drivers import Order, roll_out
from sys3.types import Failure, Trajectory

ROLLOUT_KEYS = frozenset({"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})
SHARED_VLLM_KEYS = ("enforce_eager", "block_size")
"""The others in vllm_kwargs may assume that vLLM has the card to itself."""


class _TrlEngine(TokenEngine):
    """Generation that all processes must join: a vLLM server, tensor parallelism, FSDP, or TRL's own options.

    TRL's call has one cap for the batch, so a sample that passes its own mode's is cut back to it.
    """

    def __init__(self, trainer: Any, batch_size: int) -> None:
        super().__init__(trainer.processing_class, trainer.settings, trainer.eos_token_ids)
        self._trainer, self._batch_size = trainer, batch_size

    def _set(self, sampling: Mapping[str, Any], cap: int) -> None:
        if self._trainer.use_vllm:
            keys = {"min_p": None, "repetition_penalty": 1.0} | {
                key: sampling[key] for key in ROLLOUT_KEYS & sampling.keys()
            }
            vars(self._trainer.vllm_generation).update(keys, max_completion_length=cap)
        else:
            config = generation_config(sampling, self.end_ids, self.tokenizer.pad_token_id)
            args = self._trainer.args
            config.update(cache_implementation=args.cache_implementation, **args.generation_kwargs or {})
            config.update(max_new_tokens=cap)
            self._trainer.generation_config = config

    def sample(self, jobs: Sequence[Job]) -> list[list[Sample]]:
        return self.join(jobs)[0]

    def join(self, jobs: Sequence[Job]) -> tuple[list[list[Sample]], bool]:
        """Takes part in one round. Also says whether any process had work."""
        rows: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        for index, job in enumerate(jobs):
            rows[repr(job.sampling), job.max_tokens] += [index] * job.n
        # Every process makes the same calls, with a filler where it has no prompt.
        wanted = gather_object([(kind, jobs[own[0]], len(own)) for kind, own in rows.items()])
        results: list[list[Sample]] = [[] for _ in jobs]
        for kind, like in {kind: like for kind, like, _ in wanted}.items():
            most = max(count for other, _, count in wanted if other == kind)
            size = most if self._trainer.use_vllm else self._batch_size
            self._set(like.sampling, like.max_tokens)
            for start in range(0, most, size):
                batch = rows[kind][start : start + size]
                prompts = [jobs[index].prompt for index in batch] or [like.prompt]
                completions, logprobs, _ = self._trainer._generate_single_turn(prompts, None, {}, 1)
                for row, index in enumerate(batch):
                    limit = jobs[index].limit_for(completions[row])
                    results[index].append(
                        Sample(list(completions[row][:limit]), logprobs and logprobs[row][:limit])
                    )
        return results, bool(wanted)


def rollout_sampling(args: Any) -> dict[str, Any]:
    """GRPO has one sampling, whatever the mode."""
    return {key: value for key in sorted(ROLLOUT_KEYS) if (value := getattr(args, key)) is not None}


@contextmanager
def shielded_from_vllm(model: Any) -> Iterator[None]:
    """Start vLLM inside this block.

    vLLM runs an architecture that it lacks, such as SmolLM3's, on transformers' own class, and rewrites that
    class's constructor and call. Afterwards the rewritten call serves vLLM's instance alone.
    """
    decoder_class = type(model.get_decoder())
    own_init, own_call = decoder_class.__init__, decoder_class.__call__
    yield
    vllms_call = decoder_class.__call__

    def call(decoder: Any, *args: Any, **kwargs: Any) -> Any:
        return (vllms_call if hasattr(decoder, "vllm_config") else own_call)(decoder, *args, **kwargs)

    if vllms_call is not own_call:
        decoder_class.__init__, decoder_class.__call__ = own_init, call


def vllm_as_in_collection(settings: EngineSettings) -> AbstractContextManager[Any]:
    """Inside this block TRL starts vLLM with the recipe's dtype and SHARED_VLLM_KEYS, for which it has no keys.

    Left to itself, vLLM rounds a float32 model to 16 bits, and on a CPU it compiles for minutes in each stage.
    """
    if not hasattr(vllm_generation, "LLM"):
        return nullcontext()
    shared = {key: value for key, value in settings.vllm_kwargs.items() if key in SHARED_VLLM_KEYS}
    return patch.object(
        vllm_generation, "LLM", partial(vllm_generation.LLM, dtype=dtype_name(settings), **shared)
    )


@contextmanager
def _colocated_vllm(trainer: Any) -> Iterator[Engine]:
    generation = trainer.vllm_generation
    if generation._llm_weights_sleeping or trainer._last_loaded_step != trainer.state.global_step:
        generation.sync_weights()
        trainer._last_loaded_step = trainer.state.global_step
    if generation.enable_sleep_mode:
        generation.llm.wake_up(tags=["kv_cache"])
    yield VllmEngine(
        generation.llm, trainer.processing_class, trainer.settings, trainer.eos_token_ids, logprobs=True
    )
    if generation.enable_sleep_mode:
        generation.llm.sleep(level=2)
        generation._llm_weights_sleeping = True


@contextmanager
def opened_engine(trainer: Any, batch_size: int) -> Iterator[Engine]:
    """Every process enters it together. `batch_size` is how many sequences transformers may decode at once."""
    args = trainer.args
    if trainer.use_vllm:
        together = (
            args.vllm_mode == "server"
            or args.vllm_tensor_parallel_size > 1
            or args.vllm_structured_outputs_regex
        )
    else:
        sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        together = sharded or args.use_transformers_continuous_batching or args.cache_implementation
    if together or args.generation_kwargs:
        engine = _TrlEngine(trainer, batch_size)
        yield engine
        while engine.join([])[1]:
            pass
    elif trainer.use_vllm:
        with _colocated_vllm(trainer) as colocated:
            yield colocated
    else:
        settings = trainer.settings.model_copy(update={"generate_batch_size": batch_size})
        was_training = trainer.model.training
        trainer.model.eval()
        with unwrap_model_for_generation(
            trainer.model_wrapped,
            trainer.accelerator,
            gradient_checkpointing_kwargs=args.gradient_checkpointing_kwargs,
        ) as model:
            yield TransformersEngine(model, trainer.processing_class, settings, trainer.eos_token_ids)
        trainer.model.train(was_training)


def trajectories(trainer: Any, orders: Sequence[Order], batch_size: int) -> list[Trajectory]:
    """Each order's samples, in order."""
    with opened_engine(trainer, batch_size) as engine:
        results = roll_out(engine, orders)
    found = [reply for result in results if not isinstance(result, Failure) for (reply,) in result]
    if len(found) != sum(order.n for order in orders):
        raise UserError(
            "vLLM aborted some rollouts; its own error is above. Run the same command again to continue."
        )
    return found
