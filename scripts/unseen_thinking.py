"""Counts how often a served model starts to think, on kinds of request that examples/smollm3-3b was not trained on.

python scripts/unseen_thinking.py DATA_FOLDER BASE_URL MODEL...

Start the server without a reasoning parser, so that the thinking tags stay in each reply.
The requests carry the example's general system prompt. The puzzles need the extra `gym`.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import reasoning_gym
from example_log import GENERAL_PROMPT

from sys3.problems import read_problems

PUZZLES = ["family_relationships", "leg_counting", "letter_counting", "number_sequence"]
REQUESTS = 32
"""How many exam questions are asked, and how many puzzles."""
OPENING_TOKENS = 6
"""A reply that skips its thinking closes the empty block within this many tokens."""


def questions_by_kind(data):
    exam = random.Random(0).sample(read_problems(f"{data}/mmlu-pro-qwen3/cs_nothink.json"), REQUESTS)
    puzzles = [reasoning_gym.create_dataset(name, size=REQUESTS // len(PUZZLES), seed=0) for name in PUZZLES]
    return {
        "exam questions": [problem.question for problem in exam],
        "puzzles": [entry["question"] for entries in puzzles for entry in entries],
    }


def starts_thinking(base_url, model, question):
    question = f"{question.strip()}\n\nPut the final answer in \\boxed{{}}."
    messages = [{"role": "system", "content": GENERAL_PROMPT}, {"role": "user", "content": question}]
    request = {"model": model, "messages": messages, "temperature": 0.6, "max_tokens": OPENING_TOKENS}
    response = httpx.post(f"{base_url}/chat/completions", json=request, timeout=None).raise_for_status()
    opening = response.json()["choices"][0]["message"]["content"]
    return "<think>" in opening and "</think>" not in opening


def main(data, base_url, *models):
    for kind, questions in questions_by_kind(data).items():
        for model in models:
            with ThreadPoolExecutor(REQUESTS) as pool:
                thinking = sum(pool.map(partial(starts_thinking, base_url, model), questions))
            print(f"{model} thinks on {thinking} of {len(questions)} {kind}.", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
