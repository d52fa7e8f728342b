"""Runs the training path on this GPU, at Qwen3-4B's full shape with random weights. Nothing is downloaded.

    python scripts/cuda_check.py [--parts PART ...] [--minutes M] [--small] [--KEY VALUE ...]

It starts from the native recipe qwen3-4b-thinking, whose keys it also takes. Each part is a process of its own
(cuda_check_parts.py), so that its peak memory is its own. It needs 50 GB of disk in the temporary folder.
bench_training.py compares the speed with stock TRL's.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Any

import yaml

from sys3.core.progress import note
from sys3.core.run_folder import RunFolder
from sys3.errors import UserError, exit_on_user_error
from sys3.pipeline.estimates import stage_peak
from sys3.pipeline.loader import build_recipe, parse_flags, read_config, with_overrides
from sys3.pipeline.recipe import Recipe
from sys3.pipeline.survey import KNOWN_SHAPES, RunSize, Shape, card_like, gib

NEEDS = {
    "sft": "model",
    "distill": "sft",
    "grpo": "sft",
    "export": "grpo",
    "demo": None,
    "serve": "export",
}
"""The parts in order, each with the one that it builds on."""
LOG_PROB_GAP = "sampling/sampling_logp_difference/mean"
PROMPT_TOKENS = 18
"""More than any prompt here takes, with its head."""


@dataclass(frozen=True)
class Size:
    shape: Shape
    row_tokens: int
    rollout_tokens: int
    sft_steps: int
    rollout_passes: int
    demo_flags: str


FULL = Size(
    KNOWN_SHAPES["qwen3-4b"],
    row_tokens=1024,
    rollout_tokens=256,
    sft_steps=12,
    rollout_passes=8,
    demo_flags="--grpo.max_steps 30 --max_test_problems 1000",
)
SMALL = Size(
    Shape(2, 64, 128, 2, 1, 32, vocabulary=151_936, context=4096),
    row_tokens=40,
    rollout_tokens=4,
    sft_steps=2,
    rollout_passes=1,
    demo_flags="--demo_solver_steps 5 --max_steps 2 --max_train_problems 64 --max_validation_problems 8 "
    "--max_test_problems 8 --sft_check_replies 0",
)


def stage_recipes(size: Size, folder: Path, overrides: dict[str, Any]) -> dict[str, Recipe]:
    """The recipe for SFT, and the one for GRPO, whose shorter caps keep a step to seconds."""
    has_vllm = find_spec("vllm") is not None
    values = with_overrides(
        read_config("qwen3-4b-thinking"),
        {
            **{"output_dir": folder / "run", "model_name_or_path": str(folder / "base"), "max_hours": None},
            # Random weights never learn to end a reply.
            "sft_check_replies": 0,
            **{"k": 1, "prices": [1e-5], "checkpoint_problems": 8 if has_vllm else 0},
            **{"sft.max_steps": size.sft_steps, "sft.gradient_accumulation_steps": 1},
            **{"grpo.max_steps": 4, "grpo.save_steps": 2, "grpo.use_vllm": has_vllm},
            "grpo.gradient_accumulation_steps": size.rollout_passes,
            **{"sft.per_device_train_batch_size": 8, "grpo.per_device_train_batch_size": 8},
            **{"sft_reply_tokens": size.row_tokens, "distill_tokens": size.rollout_tokens},
            # No request shortens a random model, so it is the anchor that must have something to teach.
            **{"max_drift": 1e-12, "drift_prompts": 2, "teacher_problems": 8},
            **{"distill.max_steps": 2, "distill.gradient_accumulation_steps": 1},
        },
    )
    recipes = {}
    for stage, cap in (("sft", size.row_tokens - PROMPT_TOKENS), ("grpo", size.rollout_tokens)):
        modes = [mode | {"max_tokens": cap} for mode in values["modes"]]
        # SFT is timed on rows of one length, so it gets no general prompts.
        own = {"modes": modes} | ({"anchor_share": 0} if stage == "sft" else {})
        recipes[stage] = build_recipe(
            Recipe, values | own, {"logging_steps": 1, "warmup_steps": 0} | overrides
        )
    return recipes


@dataclass
class Check:
    size: Size
    folder: Path
    recipes: dict[str, Recipe]
    deadline: float
    status: dict[str, str] = field(default_factory=dict)
    results: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """By part, what each of its processes measured."""

    def start(self, part: str, **options: Any) -> str:
        recipe = self.recipes["grpo" if part in ("distill", "grpo") else "sft"]
        config, job, result = (self.folder / name for name in ("recipe.yaml", "job.json", "result.json"))
        config.write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
        options |= {"shape": vars(self.size.shape), "row_tokens": self.size.row_tokens}
        job.write_text(json.dumps({"part": part, "demo_flags": self.size.demo_flags.split(), **options}))
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        child = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("cuda_check_parts.py")), str(self.folder)],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": first_gpu, "HF_HUB_OFFLINE": "1"},
            stdout=2,
            start_new_session=True,
        )
        try:
            if exit_status := child.wait(self.deadline - time.monotonic()):
                return f"FAILED with status {exit_status}; its error is above"
        except subprocess.TimeoutExpired:
            return "not finished: out of time (--minutes)"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        self.results.setdefault(part, []).append(json.loads(result.read_text()))
        return "passed"

    def run(self, part: str) -> str:
        if part in self.status:
            return self.status[part]
        needed = NEEDS.get(part)
        if part == "serve" and not find_spec("vllm"):
            status = "not run: vLLM is not installed"
        elif needed and self.run(needed) != "passed":
            status = f"not run: it needs {needed}"
        elif time.monotonic() >= self.deadline:
            status = "not run: out of time (--minutes)"
        else:
            note(f"== {part}")
            status = self.start(part, stop_after_save=part == "grpo")
            if part == "grpo" and status == "passed":
                note("== grpo, resumed")
                status = self.start(part, must_resume=True)
        self.status[part] = status
        return status

    def estimate(self, stage: str) -> str:
        device = self.results["model"][0]
        if not device["memory"]:
            return "-"
        work = RunSize(self.size.shape, {}, 1, PROMPT_TOKENS, PROMPT_TOKENS, {})
        return gib(stage_peak(self.recipes[stage], stage, work, card_like(device["name"], device["memory"])))

    def print_speeds(self) -> None:
        row = "{:<11} {:>12} {:>10} {:>9} {:>12} {:>18}".format
        print(row("", "tokens/step", "tokens/s", "s/step", "peak memory", "doctor's estimate"))
        for part in ("sft", "distill", "grpo"):
            processes = self.results.get(part, [])
            # A process's first step compiles kernels.
            if steps := [step for process in processes for step in process["steps"][1:]]:
                tokens, seconds = (median(step[key] for step in steps) for key in ("tokens", "seconds"))
                peak = max(process["peak_memory"] for process in processes)
                figures = f"{tokens:,.0f}", f"{tokens / seconds:,.0f}", f"{seconds:.2f}"
                estimate = self.estimate(part) if part in self.recipes else "-"
                print(row(part, *figures, gib(peak) if peak else "-", estimate))

    def print_report(self) -> None:
        if "model" in self.results:
            shape, device = self.size.shape, self.results["model"][0]["name"]
            print(f"{shape.layers} layers of width {shape.hidden} on {device}, random weights.")
            print(f"SFT rows of {self.size.row_tokens} tokens; rollouts of {self.size.rollout_tokens}.\n")
            self.print_speeds()
            print()
        for part, run in (("grpo", "run"), ("demo", "demo")):
            rows = RunFolder(self.folder / run).logged()
            if gaps := [row[LOG_PROB_GAP] for row in rows if LOG_PROB_GAP in row]:
                moved = any(row.get("grad_norm") for row in rows if row["stage"] == "grpo")
                print(
                    f"{part}: trainer and vLLM log-probabilities differ by {fmean(gaps):.4f} a token, and by "
                    f"{gaps[-1]:.4f} at the end. The weights {'changed' if moved else 'did not change'} meanwhile."
                )
        for part in self.results.values():
            if "summary" in part[-1]:
                print(part[-1]["summary"])
        if not self.recipes["grpo"].grpo["use_vllm"]:
            self.status["vllm"] = "not run: rollouts used transformers, so there is no log-probability gap"
        for part in dict.fromkeys([*self.status, *NEEDS]):
            print(f"{part:<11} {self.status.get(part, 'not run: not in --parts')}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--parts", nargs="+", choices=list(NEEDS), default=list(NEEDS))
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after this long and report")
    parser.add_argument("--small", action="store_true", help="a narrow model, which also runs on CPU")
    options, rest = parser.parse_known_args()
    deadline = time.monotonic() + 60 * options.minutes
    import torch

    if not (options.small or torch.cuda.is_available()):
        raise UserError("no GPU is visible. --small runs the same code on the CPU.")
    size = SMALL if options.small else FULL
    with tempfile.TemporaryDirectory(prefix="sys3-cuda-check-") as scratch:
        check = Check(size, Path(scratch), stage_recipes(size, Path(scratch), parse_flags(rest)), deadline)
        for part in NEEDS:
            if part in options.parts:
                check.run(part)
        check.print_report()
    if any(status.startswith("FAILED") for status in check.status.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
