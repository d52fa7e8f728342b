# SmolLM2-360M-Instruct on school word problems, with vLLM. Hardware: two CPU cores with bfloat16, or any GPU.
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/smollm2-words
data: mawps
# Replaces the model's own long system prompt, which would be a third of every training row.
system: Solve.
# The set repeats its questions with other numbers.
group_by_template: true
test_fraction: 0.4
validation_fraction: 0.08
max_test_problems: 700

modes:
  - name: direct
    max_tokens: 12
    instruction: Answer only.
    examples:
      - {question: &pens 'A box holds 6 pens. Lan buys 3 boxes and loses 4 pens. How many pens are left?', reply: 'Answer: 14'}
      - {question: &stamps 'Omar had 52 stamps. He gave some away and has 37 now. How many did he give away?', reply: 'Answer: 15'}
      - {question: &rolls 'A baker puts 48 rolls into 6 equal bags. How many rolls are in each bag?', reply: 'Answer: 8'}
      - {question: &pages 'Mia read 14 pages on Monday and 25 pages on Tuesday. How many pages did she read in all?', reply: 'Answer: 39'}
  - &equations
    name: equations
    max_tokens: 64
    instruction: Show the sums.
    examples:
      - {question: *pens, reply: "6 * 3 = 18\n18 - 4 = 14\nAnswer: 14"}
      - {question: *stamps, reply: "52 - 37 = 15\nAnswer: 15"}
      - {question: *rolls, reply: "48 / 6 = 8\nAnswer: 8"}
      - {question: *pages, reply: "14 + 25 = 39\nAnswer: 39"}
  # About two equations, cut from the same trace.
  - {<<: *equations, name: brief, budget: 24, answer_cue: "\nAnswer:", max_tokens: 36}
# About where `direct` and `brief` tie on the training problems.
prices: [0.014]
# Half of the problems are solved in no mode. At full weight their labels would teach `direct` everywhere.
label_weighting: stake
# `equations` and `brief` have mostly the same solutions.
rehearsal: 0.3
mode_loss_weight: 0.3

engine: vllm
# vLLM shares a prefix only in whole blocks, and its default block on CPU is longer than the examples.
vllm_kwargs: {enforce_eager: true, block_size: 32}
dtype: bfloat16
max_prompt_tokens: 448
# Greedy, which is the base model at its best. One sample then says all.
temperature: 0
k: 1
collect_batch_size: 96
routing_k: 1

sft:
  use_peft: true
  learning_rate: 7.0e-4
  warmup_steps: 5
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 2
  # Not group_by_length: a row's length tells its mode, so each batch would pull the choice its own way.
  train_sampling_strategy: batch_rebalance
  num_train_epochs: 1
  gradient_checkpointing: false
  logging_steps: 10

# A sixth of the default's rows, to suit a CPU, so more of them are general and the rate is higher.
anchor_share: 0.5
distill:
  learning_rate: 5.0e-4
  lr_scheduler_type: linear
  gradient_accumulation_steps: 3
  max_steps: 48
  save_steps: 24

grpo:
  gradient_checkpointing: false
  use_vllm: true
  use_peft: true
  learning_rate: 5.0e-5
  num_generations: 4
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 4
  max_steps: 4
  logging_steps: 1
