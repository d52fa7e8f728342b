# SmolLM2-360M-Instruct on generated sums, with vLLM. Hardware: two CPU cores, or any GPU.
# It adds two numbers in its head and needs working for four, so there is something to route.
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/smollm2-sums
# Replaces the model's own long system prompt, which would be a third of every training row.
data: {path: generated-sums, system: Add.}
max_train_problems: 600
max_validation_problems: 100
max_test_problems: 1500

modes:
  - name: direct
    max_tokens: 8
    instruction: Answer only.
    examples:
      - {question: 'What is 34 + 57 + 18?', reply: 'Answer: 109'}
      - {question: 'What is 62 + 25?', reply: 'Answer: 87'}
  - name: cot
    max_tokens: 56
    instruction: Add one number at a time.
    examples:
      - {question: 'What is 34 + 57 + 18 + 46?', reply: "34 + 57 = 91\n91 + 18 = 109\n109 + 46 = 155\nAnswer: 155"}
      - {question: 'What is 62 + 25?', reply: "62 + 25 = 87\nAnswer: 87"}
prices: [0.015]

engine: vllm
# vLLM shares a prefix only in whole blocks, and its default block on CPU is longer than the examples.
vllm_kwargs: {enforce_eager: true, block_size: 32}
max_prompt_tokens: 256
# Greedy, so one sample says all.
temperature: 0
k: 1
collect_batch_size: 48
routing_k: 1

sft:
  use_peft: true
  learning_rate: 1.0e-3
  per_device_train_batch_size: 4
  num_train_epochs: 1
  logging_steps: 10

grpo:
  use_vllm: true
  use_peft: true
  learning_rate: 5.0e-5
  num_generations: 4
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 4
  max_steps: 4
  logging_steps: 1
