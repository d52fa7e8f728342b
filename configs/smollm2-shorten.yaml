# Shortens SmolLM2-360M-Instruct's own style of reasoning. Hardware: two CPU cores with bfloat16, or any GPU.
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/smollm2-shorten
# The problems and their splits are smollm2-words'.
data: mawps
system: Solve.
group_by_template: true
test_fraction: 0.4
validation_fraction: 0.08
max_test_problems: 700

# The bare question, greedy, is the base model at its best without examples.
modes:
  - {name: own, instruction: '', budget: 192, answer_cue: "\nThe answer is:", max_tokens: 206}
# An answer forced at 32 tokens is nearly always a guess, yet this price would teach it.
probe_at: [48, 64, 80, 100, 128]
prices: [0.014]
shorten: true
grpo_only_share: 0.3

engine: vllm
vllm_kwargs: {enforce_eager: true, block_size: 32}
dtype: bfloat16
max_prompt_tokens: 192
temperature: 0
k: 1
collect_batch_size: 192

sft:
  use_peft: true
  learning_rate: 7.0e-4
  warmup_steps: 5
  per_device_train_batch_size: 4
  train_sampling_strategy: batch_rebalance
  logging_steps: 10

grpo:
  use_vllm: true
  use_peft: true
  learning_rate: 3.0e-4
  # Below the usual 1, since sampling costs this model much of its accuracy.
  temperature: 0.7
  num_generations: 4
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 16
  # Two steps' rollouts at once, since small batches are slow to generate.
  steps_per_generation: 32
  max_steps: 20
  save_steps: 10
  logging_steps: 2
