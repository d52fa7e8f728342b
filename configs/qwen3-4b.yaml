# Qwen3-4B on easy, medium and competition problems: no thinking, or thinking on a budget. With LoRA.
# Hardware: one 80 GB GPU (H100). It is sized by `sys3 doctor`, and has not been run.
output_dir: runs/qwen3-4b
model_name_or_path: Qwen/Qwen3-4B
data:
  - {path: 'gsm8k:train', max_problems: 300}
  - {path: 'math:train', max_problems: 300}
  - {path: 'di-zhang-fdu/AIME_1983_2024:train', name: aime, max_problems: 200}
test_data:
  - {path: 'gsm8k:test', max_problems: 120}
  - {path: math500, max_problems: 120}
  - {path: 'math-ai/amc23:test', name: amc-2023}
  - {path: 'MathArena/aime_2025:train', name: aime-2025}
  - {path: 'MathArena/hmmt_feb_2025:train', name: hmmt-2025}
max_hours: 10

# The sampling is what Qwen's model card advises with thinking and, in no_think, without it.
temperature: 0.6
top_p: 0.95
top_k: 20
modes:
  - name: no_think
    max_tokens: 4096
    instruction: &boxed Reason step by step, and end with the final answer in \boxed{}.
    temperature: 0.7
    top_p: 0.8
  # A reply that ends its thinking within the budget goes on to write up its solution, and needs room for that.
  - &think
    name: think_1k
    budget: 1000
    max_tokens: 2500
    thinking: true
    instruction: *boxed
    answer_cue: "\n</think>\n\nThe final answer is \\boxed{"
  - {<<: *think, name: think_4k, budget: 4000, max_tokens: 5500}
  - {<<: *think, name: think_16k, budget: 16000, max_tokens: 17500}
probe_at: [500, 1000, 2000, 3000, 4000, 6000, 8000, 12000]
probe_tokens: 128
prices: [5.0e-6, 2.0e-5, 8.0e-5]
headline_price: 2.0e-5

engine: vllm
max_prompt_tokens: 4096
k: 4
routing_k: 1
checkpoint_problems: 80
# Hopeless problems are labelled with the cheapest mode, and look like the hard ones that thinking solves.
label_weighting: stake
shorten: true
rehearsal: 0.2

sft:
  use_peft: true
  lora_r: 32
  lora_alpha: 64
  learning_rate: 2.0e-4
  lr_scheduler_type: cosine
  warmup_steps: 20
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 32
  save_steps: 50

grpo:
  use_peft: true
  lora_r: 32
  lora_alpha: 64
  # At 1e-5, most of the update is rounded away when it is merged into bfloat16.
  learning_rate: 5.0e-5
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 5
  num_generations: 8
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 64
  max_steps: 60
  save_steps: 20
  use_vllm: true
  vllm_mode: colocate
  vllm_gpu_memory_utilization: 0.55
