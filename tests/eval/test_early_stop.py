"""Scoring ends early for a model that is shown to lose too much accuracy, and for no other."""

import time

import numpy as np
import pytest
from chat_server import chat_server, completion
from harness_worlds import World

from sys3.config.harness import HarnessSettings
from sys3.core.manifest import Manifest
from sys3.engines.base import open_engine
from sys3.harness import checkpoints
from sys3.harness.checkpoints import LOOKS, AccuracyFloor, checkpoint_outcomes
from sys3.harness.intervals import TAIL
from sys3.harness.splits import split_outcomes
from sys3.pipeline.candidates import EvalSettings
from sys3.types import Outcome, Problem

PRICE = 0.001
MANIFEST = Manifest(modes=[{"name": "direct", "max_tokens": 32}], prices=[PRICE], headline_price=PRICE)


def floor_of(world, count, rng, drop=0.01):
    listed = world.problems(count, rng)
    table = split_outcomes(world.sample(listed, 1, rng, "test"), HarnessSettings()).scored
    return AccuracyFloor(table, 1, drop), [Problem(id, text, "7", "test") for id, text, _ in listed]


@pytest.mark.parametrize(("one_in", "scored_on"), [(3, LOOKS[0]), (400, 400)])
def test_only_a_shown_loss_ends_scoring_and_a_second_scoring_agrees(one_in, scored_on, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "PROMPTS_AT_ONCE", 32)
    floor, problems = floor_of(World(((1, 1, 1),)), 400, np.random.default_rng(0))
    missed = {problem.question for problem in problems[::one_in]}

    def respond(body):
        # Wrong replies come last, so a look that did not wait for them would see no loss.
        is_wrong = body["messages"][-1]["content"].splitlines()[0] in missed
        time.sleep(0.02 * is_wrong)
        return completion(f"<mode:direct>Answer: {8 if is_wrong else 7}")

    with chat_server(respond, ["m"]) as server:
        settings = EvalSettings(engine="openai", base_url=server.url, model_name_or_path="m", routing_k=0)

        def score(floor=floor):
            (found,) = checkpoint_outcomes(
                "m",
                problems,
                MANIFEST,
                settings,
                lambda _: open_engine(settings, 33),
                tmp_path / "replies.jsonl",
                stock=True,
                floor=floor,
            )
            return found.free[PRICE]

        first = score()
        assert len(first) == scored_on <= len(server.calls) <= scored_on + 96
        assert all(reply.correct == (reply.question not in missed) for reply in first)
        server.respond = lambda body: pytest.fail("every reply that is needed is stored")
        assert score() == first

        # Replies that are stored already, as by other GPUs' shards, all count.
        server.respond = respond
        assert len(score(floor=None)) == len(score()) == len(problems)


def test_a_model_that_loses_just_what_is_allowed_is_rarely_stopped():
    rng, looks, stopped = np.random.default_rng(0), LOOKS[:2], 0
    floor, problems = floor_of(World(((0.7, 0.7, 0.7),)), looks[-1], rng, drop=0.02)
    for _ in range(200):
        # Each answer is the baseline's, but for rare changes whose mean is exactly the allowed drop.
        before = floor.table.success[:, 1]
        flips = rng.random(len(before)) < np.where(before, 0.1 / before.mean(), 0.08 / (1 - before.mean()))
        replies = [
            Outcome(task.id, "direct", bool(right) != flip, 5)
            for task, right, flip in zip(floor.table.tasks, before, flips, strict=True)
        ]
        replies = [replies[index] for index in rng.permutation(len(problems))]
        stopped += any(floor.is_broken_by(replies[:size], TAIL / len(looks)) for size in looks)
    assert stopped <= 2 * TAIL * 200
