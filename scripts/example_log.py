"""Writes the mixed traffic of examples/smollm3-3b: labelled requests from five public data sets.

python scripts/example_log.py DATA_FOLDER OUTPUT_FOLDER

Half of the requests carry their own workload's system prompt. The other half share one general system prompt,
and give the same instruction in the user's turn.
"""

import json
import random
import sys
from pathlib import Path

from sys3.config.data import Source
from sys3.problems import read_problems

# Each data set gives so many requests to a split. The test's come first, so that the others can grow.
REQUESTS = {"test": 50, "validation": 10, "train": 36}
# Their gold answers are taught directly, which is cheap. These are all the SQL questions that are left.
TAUGHT = {"banking77": 1200, "sql": 40}
GENERAL_PROMPT = "You are a helpful assistant."
SOURCES = {
    "gsm8k": ("gsm8k/train.jsonl", "Solve the word problem, and put the final answer in \\boxed{}."),
    "math": ("math500/math500_test.json", "Solve the problem, and put the final answer in \\boxed{}."),
    "banking77": (
        "banking77/test.csv",
        "Classify a bank's support ticket. The labels are: {labels}.\n"
        "Do not answer the ticket or give advice. Reply with the one label that fits it best, and nothing else.",
    ),
    "bfcl": ("bfcl", "Use the tools to serve the request. If none of them fits, say so."),
    "sql": ("sql/questions.jsonl", None),
}


def row_of(problem, name, is_general):
    instruction = problem.system
    if name == "sql":
        instruction += "\n\nAnswer the question with one SQLite query."
    system, question = instruction, problem.question
    if is_general:
        system, question = GENERAL_PROMPT, f"{instruction}\n\n{question}"
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    request = {"model": "HuggingFaceTB/SmolLM3-3B", "messages": messages, "temperature": 0.6}
    return {
        "id": f"{name}-{problem.id}",
        "workload": "general" if is_general else name,
        "request": request | ({"tools": problem.tools} if problem.tools else {}),
        "task": problem.task,
        "answer": problem.answer,
        "database": problem.row.get("database"),
    }


def main(data, output):
    for name, (path, instruction) in SOURCES.items():
        problems = read_problems(Source(path=f"{data}/{path}", system=instruction))
        # MATH's levels 4 and 5 and the schema of the database atis are too long for two CPU cores.
        problems = [p for p in problems if int(p.row.get("level", 1)) <= 3 and p.row.get("db") != "atis"]
        random.Random(0).shuffle(problems)
        for split, count in (REQUESTS | {"train": TAUGHT.get(name, REQUESTS["train"])}).items():
            rows = [row_of(problems.pop(), name, is_general=number % 2) for number in range(count)]
            Path(output, split).mkdir(parents=True, exist_ok=True)
            Path(output, split, f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
