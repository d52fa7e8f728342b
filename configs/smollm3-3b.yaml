# SmolLM3-3B on mixed traffic: a LoRA adapter that answers these requests without thinking, and still thinks on general prompts.
# Hardware: two CPU cores and 20 GB, or any GPU. docs/results.md has its commands, time and figures on a CPU.
# `python scripts/example_log.py DATA_FOLDER mixed` writes the logs.
output_dir: runs/smollm3-3b
model_name_or_path: HuggingFaceTB/SmolLM3-3B
data:
  - mixed/train/gsm8k.jsonl
  - mixed/train/math.jsonl
  - mixed/train/bfcl.jsonl
  # Its own replies wrap each query in a long explanation, and most of them are wrong.
  - {path: mixed/train/sql.jsonl, teach_answers: true}
  # Without thinking, the model gets under a third of the tickets right, so its own samples would teach little.
  - {path: mixed/train/banking77.jsonl, teach_answers: true}
validation_data: mixed/validation
test_data: mixed/test

reply_format: native
# Left to itself the model often skips its thinking, so the baseline `as_served` is collected beside these.
modes:
  - {name: no_think, max_tokens: 1536}
  - {name: think, thinking: true, max_tokens: 1536, budget: 1344}
# An audit shows no gain from thinking on the other four workloads, so `think` is taught on general prompts alone.
# For your own data, set this to [] unless your audit shows the same.
train_modes: [no_think]
prices: [1.0e-4]

engine: vllm
# vLLM shares a prefix only in whole blocks, and its default block on CPU is longer than these prompts.
vllm_kwargs: {enforce_eager: true, block_size: 32}
dtype: bfloat16
temperature: 0.6
max_prompt_tokens: 1536
k: 1
routing_k: 0
checkpoint_problems: 0
sft_check_replies: 0
# Whole replies, which keep the labels from spoiling the other workloads.
sft_reply_tokens: 512
rehearsal: 0
# No label says to think, so there is no thinking to shorten. The adapter is still anchored if it drifts.
brief_requests: []
drift_prompts: 4
max_regression_prompts: 24

sft:
  lora_r: 8
  lora_alpha: 16
  # Two matrices in each of the top 12 of the 36 layers, since a CPU is slow both to train and to serve more.
  lora_target_modules: '.*\.(2[4-9]|3[0-5])\..*(o|down)_proj'
  learning_rate: 1.0e-3
  warmup_steps: 4
  num_train_epochs: 2
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 32
  logging_steps: 1

distill: {max_steps: 4, gradient_accumulation_steps: 4, logging_steps: 1}

grpo:
  use_vllm: true
  num_generations: 4
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 8
  max_steps: 1
  logging_steps: 1
