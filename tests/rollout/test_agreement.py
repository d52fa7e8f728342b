"""The same problems, greedily, through every driver."""

import asyncio
import json
from importlib.resources import files

import budgets
import pytest
import tiny
import torch
import transformers
from stand_in import save_base

from sys3.cli import main
from sys3.config.engine import EngineSettings
from sys3.config.serving import ServeSettings
from sys3.core.prompts import prompt_ids
from sys3.core.run_folder import RunFolder
from sys3.engines.transformers import TransformersEngine
from sys3.harness import checkpoints
from sys3.labels.examples import run_manifest
from sys3.outcomes.collection import collect
from sys3.outcomes.table import read_outcomes
from sys3.pipeline.demo.solver import build_model
from sys3.problems.rounds import saved_problems
from sys3.rollout.machine import record
from sys3.serving import gateway
from sys3.serving.endpoints import ChatCompletion
from sys3.serving.episode import Rules
from sys3.serving.ledger import ANONYMOUS
from sys3.serving.protocol import Caller, ServerInfo
from sys3.serving.replay import replay
from sys3.serving.steps import Setup
from sys3.serving.store import open_store
from sys3.serving.upstream import LocalEngine, Upstream
from sys3.training.merge import add_modes
from sys3.types import NO_MODE, Ending


@pytest.fixture(scope="module")
def qwen_run(tmp_path_factory, shared):
    """Qwen3's real tokenizer. SFT is slow on its vocabulary, so the head of a random model is fitted to two replies."""
    folder = tmp_path_factory.mktemp("qwen")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        shared / "data/qwen3-tokenizer", eos_token="<|im_end|>"
    )
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen3.jinja").read_text()
    torch.manual_seed(0)
    model = build_model(
        tokenizer, vocab_size=151_936, hidden_size=16, initializer_range=0.5, tie_word_embeddings=False
    )
    save_base(model, tokenizer, folder / "base")
    path = budgets.labelled_run(folder, folder / "base")

    manifest = run_manifest(tiny.read_recipe(path))
    add_modes(model, tokenizer, manifest)
    states, targets = [], []
    problem = next(problem for problem in budgets.PROBLEMS if problem.split == "validation")
    for price, text in zip(
        budgets.PRICES, (f"<mode:brief>123456{budgets.CUE}7", "<mode:direct>7"), strict=True
    ):
        (prompt,) = prompt_ids(tokenizer, [tiny.priced_request(problem, price, manifest)])
        reply = [*tokenizer.encode(text), tokenizer.eos_token_id]
        states += (
            model.model(torch.tensor([prompt + reply])).last_hidden_state[0, len(prompt) - 1 : -1].detach()
        )
        targets += reply
    model.lm_head.weight.data.zero_().index_add_(0, torch.tensor(targets), torch.stack(states).pinverse().T)
    save_base(model, tokenizer, folder / "run/sft/model")
    manifest.save(folder / "run/sft/model")
    return path


@pytest.fixture(params=["budget_run", "qwen_run"])
def run(request):
    return request.getfixturevalue(request.param)


def facts(replies):
    return [
        (list(r.after_prompt[0].prompt_ids), r.ids, r.tokens, r.mode or NO_MODE, r.ending) for r in replies
    ]


def through_the_gateway(engine, manifest, cases, folder, monkeypatch):
    replies, drive = [], gateway.roll_out_live

    async def recording(*arguments):
        replies.append((await drive(*arguments))[0])
        return replies[-1], None

    async def serve(store):
        rules = Rules(
            Setup(model_version="v", manifest=manifest, estimates=None, rho=0.1, target_tokens=None)
        )
        front = gateway.Gateway(rules, store, Upstream(LocalEngine(engine)), True)
        for number, (problem, price) in enumerate(cases):
            body = json.dumps({"messages": problem.messages, "sys3": {"price": price}}).encode()
            (chat,) = ChatCompletion(body, ServerInfo(rules, "m", ServeSettings(model=folder))).chats
            pieces = []
            answer = await front.answer(ANONYMOUS, str(number), chat, Caller(pieces.append))
            assert (answer.parts.text, answer.tokens) == ("".join(p.text for p in pieces), replies[-1].tokens)
            assert (answer.sys3.get("ending") == "forced") == (replies[-1].ending == Ending.FORCED)

    monkeypatch.setattr(gateway, "roll_out_live", recording)
    with open_store(folder, create=True) as store:
        asyncio.run(serve(store))
        assert replay(store).fault is None
        assert store.account(ANONYMOUS).spent == sum(reply.tokens for reply in replies)
    return replies


def test_grpo_validation_evaluation_and_the_gateway_give_the_same_ids_cost_and_ending(
    run, tmp_path, monkeypatch
):
    trainer = tiny.grpo_trainer([*tiny.copy_of(run, tmp_path), "--top_k=0", "--grpo.top_k=1"])
    cases, manifest = trainer.validation.cases, trainer.manifest
    trainer.problems = [problem for problem, _ in cases]
    rollouts = trainer.roll_out([json.dumps([index, price, None]) for index, (_, price) in enumerate(cases)])
    expected = facts(rollouts["trajectory"])
    assert {(mode, ending) for *_, mode, ending in expected} >= {("direct", "finished"), ("brief", "forced")}

    cue = trainer.processing_class.encode(budgets.CUE)
    for reply, ids, mask in zip(
        rollouts["trajectory"], rollouts["completion_ids"], rollouts["env_mask"], strict=True
    ):
        untrained = [token for token, trains in zip(ids, mask, strict=True) if not trains]
        assert (untrained, len(ids)) == (cue if reply.ending == Ending.FORCED else [], reply.tokens)

    trainer.validate()
    assert facts(trainer.validation.replies) == expected

    engine = TransformersEngine.load(
        EngineSettings(model_name_or_path=str(tmp_path / "run/sft/model"), temperature=0)
    )
    assert facts(through_the_gateway(engine, manifest, cases, tmp_path / "state", monkeypatch)) == expected

    evaluated = []
    monkeypatch.setattr(checkpoints, "record", lambda reply: evaluated.append(reply) or record(reply))
    problems = saved_problems(RunFolder(tmp_path / "run"), "validation")
    *_, scored = checkpoints.checkpoint_outcomes(
        "sft", problems, manifest, tiny.read_recipe(run), lambda _: engine
    )
    assert facts(evaluated[: len(cases)]) == expected
    outcomes = [outcome for price in manifest.prices for outcome in scored.free[price]]
    assert [(o.tokens, o.mode, o.ending) for o in outcomes] == [each[2:] for each in expected]


def test_collection_gives_what_direct_calls_of_the_model_give(run, tmp_path):
    recipe = tiny.read_recipe(run, output_dir=tmp_path)
    engine = TransformersEngine.load(recipe)
    model, tokenizer = engine.model, engine.tokenizer
    collect(recipe, budgets.PROBLEMS[:3], lambda: engine)

    def greedy(ids, count):
        end = tokenizer.eos_token_id
        return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, eos_token_id=end)[
            0
        ].tolist()

    rows = iter(read_outcomes(tmp_path))
    for problem in budgets.PROBLEMS[:3]:
        for mode, row in zip(budgets.MODES, rows, strict=False):
            (prompt,) = prompt_ids(tokenizer, [tiny.instructed_request(problem, mode)])
            ids = greedy(prompt, mode.budget or mode.max_tokens)
            if mode.budget:
                ids += tokenizer.encode(budgets.CUE)
                ids = greedy(ids, len(prompt) + mode.max_tokens - len(ids))
            text = tokenizer.decode(ids[len(prompt) :]).removesuffix(tokenizer.eos_token).rstrip("\ufffd")
            assert (row.completion, row.tokens) == (text, len(ids) - len(prompt))


def test_sft_teaches_the_cue_and_the_report_scores_both_ways_of_serving(budget_run, tmp_path, monkeypatch):
    flags = [*tiny.copy_of(budget_run, tmp_path), "--policies", "router"]
    main(["eval", *flags])
    report = json.loads((tmp_path / "run/report.json").read_text())
    cued, stock = (report["prices"][0]["policies"][name] for name in ("sft", "sft:stock"))
    assert cued["mode_share"]["brief"] > 0.5
    assert (stock["cut_off"], stock["tokens"], stock["accuracy"]) == (0, cued["tokens"], cued["accuracy"])
    assert report["training_verdict"]["policy"] == "sft"

    monkeypatch.setattr(TransformersEngine, "load", lambda settings: pytest.fail("the engine started"))
    main(["eval", *flags])
    assert json.loads((tmp_path / "run/report.json").read_text()) == report


def test_trls_own_generation_gives_the_same_rollouts(budget_run, tmp_path):
    """It serves a vLLM server and FSDP. Any of TRL's generation options selects it here."""
    flags, found = [*tiny.copy_of(budget_run, tmp_path), "--grpo.top_k=1", "--generate_batch_size=5"], []
    for further in ([], ["--grpo.generation_kwargs", "{do_sample: false}"]):
        trainer = tiny.grpo_trainer([*flags, *further])
        trainer.validate()
        rollouts = trainer.roll_out(trainer.train_dataset["prompt"][:8])["trajectory"]
        found.append(facts([*rollouts, *trainer.validation.replies]))
    assert found[0] == found[1]
