"""An optimiser step of SFT, distillation and GRPO, beside stock TRL's on the same tokens, weights and LoRA.

python scripts/bench_training.py MODEL [--parts sft distill grpo] [--prompts 48 192] [--reply 64] [--dtype bfloat16]

MODEL is a name, a folder, or qwen3-4b:LAYERS[:WIDTH] for random weights of that model's shape. Each of --prompts is
a row. Replies are fixed beforehand, so no time goes to generation. Each side is a process of its own, so that its
peak memory is its own. A useful token is one that carries a loss. On a CPU, speeds are for one core.
"""

import argparse
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import stand_in
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl.experimental.sdft import SDFTConfig, SDFTTrainer

from sys3.pipeline.survey import KNOWN_SHAPES
from sys3.training.forward import fastest_products
from sys3.training.grpo import PricedGRPOTrainer
from sys3.training.sft import ModeSFTTrainer
from sys3.training.teachers import Lesson, Target, Teachers, mean_over

ON_GPU, HEAD_TOKENS, BRIEF_TOKENS = torch.cuda.is_available(), 3, 16
clock = time.perf_counter if ON_GPU else time.process_time


def load(name, dtype):
    known, *sizes = name.split(":")
    if sizes:
        sizes = dict(zip(("layers", "hidden"), map(int, sizes), strict=False))
        tokenizer = stand_in.stand_in_tokenizer()
        model = stand_in.random_qwen(replace(KNOWN_SHAPES[known], **sizes), tokenizer).to(dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(name)
    return get_peft_model(model, LoraConfig("CAUSAL_LM", r=8, target_modules="all-linear")), tokenizer


def sft(ours, model, tokenizer, keys, prompts, reply):
    rows = [{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply} for prompt in prompts]
    for row, prompt in zip(rows * ours, prompts, strict=False):
        row["choice_weights"] = row["solution_weights"] = mean_over([0] * len(prompt) + [1] * len(reply))
    config = trl.SFTConfig(**keys, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
    trainer, more = (ModeSFTTrainer, {"mode_loss_weight": 1}) if ours else (trl.SFTTrainer, {})
    return trainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **more)


def grpo(ours, model, tokenizer, keys, prompts, reply):
    class Unpadded(trl.GRPOTrainer):
        """sys3's trainer differs from TRL's, once the rollouts are made, in this one pass."""

        _get_per_token_logps_and_entropies = PricedGRPOTrainer._get_per_token_logps_and_entropies

    def rollouts(*_):
        return {"prompt_ids": prompts, "completion_ids": [reply] * len(prompts), "logprobs": None}

    def reward(completions, **_):
        return [float(row) for row in range(len(completions))]

    config, rows = (
        trl.GRPOConfig(**keys, num_generations=len(prompts)),
        Dataset.from_dict({"prompt": ["a"] * 64}),
    )
    trainer = Unpadded if ours else trl.GRPOTrainer
    return trainer(model, reward, config, rows, processing_class=tokenizer, rollout_func=rollouts)


def distill(ours, model, tokenizer, keys, prompts, reply):
    if ours:
        trainer, teachers = sft(False, model, tokenizer, keys, prompts, reply), Teachers(model)

        def loss(student, inputs, **_):
            teachers.refresh()
            prompt = inputs["input_ids"][inputs["attention_mask"].bool()].tolist()[: -len(reply)]
            head = Target("earlier", prompt, len(prompt), [1.0] * HEAD_TOKENS)
            context, weights = (
                prompt + [1] * BRIEF_TOKENS + reply[:HEAD_TOKENS],
                mean_over([1] * len(reply[HEAD_TOKENS:])),
            )
            rest = Target("earlier", context, len(prompt) + HEAD_TOKENS, weights)
            return teachers.divergence(student, [Lesson(prompt + reply, [head, rest])])

        trainer.compute_loss = loss
        return trainer
    texts = ["".join(random.choices(stand_in.FILLER, k=n)) for n in (*map(len, prompts), BRIEF_TOKENS)]
    rows = Dataset.from_dict({"prompt": texts[:-1], "privileged_context": texts[-1:] * len(prompts)})
    loss = {"distillation_mode": "full_logits", "distillation_alpha": 1.0, "teacher_model_kind": "base"}
    config = SDFTConfig(
        **keys, **loss, num_generations=1, max_prompt_length=None, max_completion_length=len(reply)
    )
    trainer = SDFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    trainer._generate = lambda asked: (asked, [reply] * len(asked))
    return trainer


def measure(options, part, ours):
    """Seconds a step, and peak bytes."""
    model, tokenizer = load(options.model, getattr(torch, options.dtype))
    rng = random.Random(0)
    *prompts, reply = (
        [rng.randrange(256, 9999) for _ in range(n)] for n in (*options.prompts, options.reply)
    )
    keys = {
        "output_dir": tempfile.mkdtemp(),
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not ON_GPU,
    }
    keys |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(prompts), "max_steps": 1}
    keys |= {"bf16": options.dtype == "bfloat16", "gradient_checkpointing": ON_GPU}
    trainer = globals()[part](ours, model, tokenizer, keys, prompts, reply)
    trainer.remove_callback(PrinterCallback)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again, without what loading took.
    with fastest_products(options.dtype) if ours else nullcontext():
        for _ in range(1 + ON_GPU):  # A GPU's first step compiles kernels.
            began = clock()
            trainer.train()
    status = Path("/proc/self/status").read_text()
    peak = (
        torch.cuda.max_memory_reserved() if ON_GPU else 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    )
    return clock() - began, peak, model.num_parameters()


def matrix_speed():
    """Operations a second, in the faster of float32 and, where the hardware has it, bfloat16."""
    seconds = []
    for dtype in (torch.float32, *[torch.bfloat16] * (ON_GPU or torch.cpu._is_avx512_bf16_supported())) * 3:
        matrix = torch.randn([8192 if ON_GPU else 2048] * 2, dtype=dtype, device="cuda" if ON_GPU else "cpu")
        began = clock()
        (matrix @ matrix)[0, 0].item()
        seconds.append(clock() - began)
    return 2 * len(matrix) ** 3 / min(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--parts", nargs="+", default=["sft", "distill", "grpo"])
    parser.add_argument("--sides", nargs="+", default=["sys3", "stock"])
    parser.add_argument("--prompts", nargs="+", type=int, default=[48, 192])
    parser.add_argument("--reply", type=int, default=64)
    parser.add_argument("--dtype", default="bfloat16")
    options, limit = parser.parse_args(), matrix_speed()
    print(f"Matrix products reach {limit / 1e9:,.0f} GFLOP/s.")
    useful = options.reply * len(options.prompts)
    for part in options.parts:
        for side in options.sides:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak, weights = process.submit(measure, options, part, side == "sys3").result()
            # The work of a plain step: every weight at every token, forward and back, and forward for a teacher.
            share = (
                (6 if part == "distill" else 4) * weights * (sum(options.prompts) + useful) / seconds / limit
            )
            figures = f"{useful / seconds:8.2f} useful tokens/s {peak / 2**30:6.1f} GiB {share:5.0%} of matrix speed"
            print(f"{part:<8} {side:<6} {figures}", flush=True)
