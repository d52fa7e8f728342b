# Do a calculator or a second look pay for SmolLM2-360M-Instruct on school word problems? Run `sys3 collect`, then `sys3 modes`.
# Hardware: two CPU cores with bfloat16, or any GPU.
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/smollm2-tools
data: mawps
system: Solve.
group_by_template: true
test_fraction: 0.4
validation_fraction: 0.08
max_train_problems: 450
max_test_problems: 50

modes:
  - name: direct
    max_tokens: 12
    instruction: Answer only.
    examples:
      - {question: &pens 'A box holds 6 pens. Lan buys 3 boxes and loses 4 pens. How many pens are left?', reply: 'Answer: 14'}
      - {question: &stamps 'Omar had 52 stamps. He gave some away and has 37 now. How many did he give away?', reply: 'Answer: 15'}
      - {question: &rolls 'A baker puts 48 rolls into 6 equal bags. How many rolls are in each bag?', reply: 'Answer: 8'}
      - {question: &pages 'Mia read 14 pages on Monday and 25 pages on Tuesday. How many pages did she read in all?', reply: 'Answer: 39'}
  - name: equations
    max_tokens: 64
    instruction: Show the sums.
    examples:
      - {question: *pens, reply: "6 * 3 = 18\n18 - 4 = 14\nAnswer: 14"}
      - {question: *stamps, reply: "52 - 37 = 15\nAnswer: 15"}
      - {question: *rolls, reply: "48 / 6 = 8\nAnswer: 8"}
      - {question: *pages, reply: "14 + 25 = 39\nAnswer: 39"}
  - name: calculator
    max_tokens: 80
    tools: [calculator]
    instruction: Show the sums.
    examples:
      - {question: *pens, reply: "<<6 * 3 =18>>\n<<18 - 4 =14>>\nAnswer: 14"}
      - {question: *stamps, reply: "<<52 - 37 =15>>\nAnswer: 15"}
      - {question: *rolls, reply: "<<48 / 6 =8>>\nAnswer: 8"}
      - {question: *pages, reply: "<<14 + 25 =39>>\nAnswer: 39"}
  - name: checked
    steps:
      - equations
      - {name: check, max_tokens: 64, instruction: 'Check the sums against the question, mend any mistake, and answer again.'}
prices: [0.002, 0.005, 0.014]

engine: vllm
vllm_kwargs: {enforce_eager: true, block_size: 32}
dtype: bfloat16
max_prompt_tokens: 448
temperature: 0
k: 1
collect_batch_size: 96
