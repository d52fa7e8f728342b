"""Collection, rollouts and stock serving against real vLLM. Without vLLM these fail; they never skip."""

import itertools
import json
import subprocess
import sys
from contextlib import closing

import budgets
import openai
import pytest
import thinking_model
import tiny
import torch
from real_vllm.stock import stock_vllm
from serving.rig import serving
from tiny import priced_request

from sys3.cli import main
from sys3.config.engine import EngineSettings
from sys3.core.manifest import Manifest
from sys3.core.modes import Mode
from sys3.core.prompts import prompt_ids
from sys3.core.run_folder import RunFolder, read_stamp
from sys3.engines.base import open_engine
from sys3.outcomes.table import read_outcomes
from sys3.rollout.drivers import Order, roll_out
from sys3.rollout.machine import Rollout
from sys3.training.validation import LOG_PROB_GAP
from sys3.types import Ending, Request

pytestmark = pytest.mark.vllm

PROBLEMS = list(tiny.arithmetic(6, 2, 4))
SYS3 = [sys.executable, "-m", "sys3"]


def assert_greedy_rollouts_equal_those_of_transformers(engine, export):
    """Free and forced, with a cue, with a cap that `direct` passes, with a tool, and in two steps."""
    # `brief` writes "a,b,c", which these markers make a call.
    markers = {"opening": "a", "closing": "c", "before_result": "", "after_result": ","}
    chat = {"end": "", "before_user": "\n", "after_user": ":", "calls": markers}
    calling = Mode(name="brief", max_tokens=36, tools="calculator", chat_format=chat)
    again = Mode(name="again", max_tokens=3, instruction="So", chat_format=chat)
    plan = Mode(name="direct", steps=[budgets.MODES[0], again])
    tight = [budgets.MODES[0].model_copy(update={"max_tokens": 2}), budgets.MODES[1]]
    orders = [
        Order([Rollout.priced(problem.messages, price, modes, forced, sampling={"temperature": 0})])
        for problem in PROBLEMS[:2]
        for price in budgets.PRICES
        for modes, forced in [(budgets.MODES, None), (budgets.MODES, budgets.MODES[1]), (tight, None)]
    ]
    orders += [
        Order(
            [
                Rollout.priced(
                    PROBLEMS[0].messages, budgets.PRICES[0], [mode], mode, sampling={"temperature": 0}
                )
            ]
        )
        for mode in (calling, plan)
    ]
    ours, expected = (
        [(r.text, r.ids, r.tokens, r.ending) for ((r,),) in roll_out(each, orders)]
        for each in (engine, open_engine(EngineSettings(model_name_or_path=export), 16))
    )
    assert ours == expected
    assert {ending for *_, ending in ours} == set(Ending)
    assert "invalid_tool_argument" in ours[-2][0]
    assert "\nSo:" in ours[-1][0]


def test_collection_on_vllm_gives_the_table_that_transformers_gives(tmp_path):
    (tmp_path / "problems.jsonl").write_text(
        "".join(
            json.dumps({"question": p.question, "answer": p.answer, "split": p.split}) + "\n"
            for p in PROBLEMS
        )
    )
    recipe = tiny.write_recipe(
        tmp_path,
        data=str(tmp_path / "problems.jsonl"),
        temperature=0,
        vllm_kwargs={"enforce_eager": True},
        modes=[mode.model_dump() for mode in (*tiny.MODES, budgets.MODES[1])],
    )
    main(["collect", "--config", str(recipe)])
    on_vllm = ["--engine", "vllm", "--output_dir", str(tmp_path / "vllm")]
    subprocess.run([*SYS3, "collect", "--config", str(recipe), *on_vllm], check=True)
    assert len(read_outcomes(tmp_path / "vllm")) == len(PROBLEMS) * 4 * 2
    assert read_outcomes(tmp_path / "vllm") == read_outcomes(tmp_path / "run")


def test_seeded_requests_that_overflow_one_scheduling_step_are_all_served(budget_run):
    small_steps = {"enforce_eager": True, "max_num_batched_tokens": 128, "max_num_seqs": 32}
    base = str(budget_run.parent / "run/export")
    settings = EngineSettings(
        model_name_or_path=base, engine="vllm", max_prompt_tokens=64, vllm_kwargs=small_steps
    )
    chats = [[{"role": "user", "content": problem.question * 3}] for problem in PROBLEMS]
    with closing(open_engine(settings, 16)) as engine:
        results = engine.generate([Request(chat, 4, n=2, seed=seed) for seed, chat in enumerate(chats)])
        assert_greedy_rollouts_equal_those_of_transformers(engine, base)
    assert [len(replies) for replies in results] == [2] * len(PROBLEMS)


def test_after_an_optimiser_step_vllm_samples_from_the_new_weights(budget_run, tmp_path):
    flags = [*tiny.copy_of(budget_run, tmp_path), "--use_vllm", "--use_peft", "--learning_rate", "2e-2"]
    subprocess.run([*SYS3, "grpo", *flags, "--max_steps", "3", "--save_steps", "2"], check=True)
    run = RunFolder(tmp_path / "run")
    rows = [row for row in run.logged() if row["stage"] == "grpo"]
    gaps = [row[LOG_PROB_GAP] for row in rows if LOG_PROB_GAP in row]
    assert len(gaps) == 3
    assert any(row["forced"] for row in rows if LOG_PROB_GAP in row)
    # vLLM has the trainer's float32. Rounding to bfloat16, as TRL would have it, gives 0.001 to 0.005.
    assert max(gaps) < 5e-4
    assert {row["step"] for row in rows if row["split"] == "validation"} == {0, 2, 3}

    # Stale weights would have shown: the steps moved the model far more than that.
    from peft import PeftModel

    engine = open_engine(EngineSettings(model_name_or_path=str(run.model("sft"))), 1)
    ids = torch.tensor(prompt_ids(engine.tokenizer, [priced_request(PROBLEMS[0], 0.01, tiny.MANIFEST)]))
    before = engine.model(ids).logits.log_softmax(-1)
    after = PeftModel.from_pretrained(engine.model, run.path / "grpo/checkpoint-2")(ids).logits.log_softmax(
        -1
    )
    assert (after - before).abs().mean() > 0.2


def test_one_adapter_goes_through_distill_and_grpo_on_smollm3s_architecture(tmp_path):
    """vLLM runs that architecture through its Transformers back end, which takes weights by another path."""
    keys = {"brief_requests": [{"instruction": thinking_model.BRIEF}], "checkpoint_problems": 0}
    flags = ["--config", str(thinking_model.write_recipe(tmp_path, True, "smollm3", **keys))]
    for command in ("collect", "label", "sft"):
        main([command, *flags])
    flags += [
        "--grpo.use_vllm",
        "--distill.max_steps=10",
        "--distill.learning_rate=2e-3",
        "--distill.logging_steps=1",
    ]
    flags += ["--grpo.num_generations=2", "--grpo.per_device_train_batch_size=48"]
    for command in ("distill", "grpo"):
        subprocess.run([*SYS3, command, *flags], check=True)
    run = RunFolder(tmp_path / "run")
    assert read_stamp(run, "grpo")["upstream"] == read_stamp(run, "distill")["result"]
    (step,) = (row for row in run.logged() if LOG_PROB_GAP in row and "loss" in row)
    # The base always thinks, so vLLM has sampled from the adapter.
    assert step["modes/no_think/share"] > 0 and step[LOG_PROB_GAP] < 0.02


@pytest.fixture
def stock_server(sft_run, tmp_path):
    main(["export", *tiny.copy_of(sft_run, tmp_path), "--stage", "sft", "--temperature", "0"])
    with stock_vllm(tmp_path / "run/export") as client:
        yield client


def test_budgets_over_http_and_through_the_gateway(budget_run, budget_server, tmp_path):
    export = budget_run.parent / "run/export"
    local = open_engine(EngineSettings(model_name_or_path=str(export), temperature=0), 16)
    # The manifest alone, with a cap that `direct` passes.
    manifest = Manifest.load(export)
    modes = (manifest.modes[0].model_copy(update={"max_tokens": 2}), manifest.modes[1])
    url, name = str(budget_server.base_url), budget_server.models.list().data[0].id
    with closing(
        open_engine(EngineSettings(engine="openai", base_url=url, model_name_or_path=name), 16)
    ) as engine:
        assert_greedy_rollouts_equal_those_of_transformers(engine, str(export))

    manifest.model_copy(update={"modes": modes}).save(tmp_path / "manifest")
    ended = {}
    with serving(tmp_path, "--upstream", url, "--model", tmp_path / "manifest") as gateway:
        for problem, price in itertools.product(PROBLEMS[:4], budgets.PRICES):
            [[[expected]]] = roll_out(local, [Order([Rollout.priced(problem.messages, price, modes)])])
            asked = {
                "model": name,
                "messages": problem.messages,
                "extra_body": {"sys3": {"price": price}},
            }
            whole = gateway.client().chat.completions.create(**asked)
            chunks = list(gateway.client().chat.completions.create(**asked, stream=True))
            streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert whole.choices[0].message.content == streamed == expected.completion
            assert whole.sys3["tokens"] == chunks[-1].sys3["tokens"] == expected.tokens
            assert gateway.steps(whole.id)[2]["ending"] == expected.ending
            ended[expected.ending] = asked | {"extra_body": {"chat_template_kwargs": {"price": price}}}
    assert gateway.replay().fault is None
    assert ended.keys() >= {Ending.FORCED, Ending.CAP}

    alone = budget_server.chat.completions.create(**ended[Ending.FORCED]).choices[0]
    assert (budgets.CUE in alone.message.content, alone.finish_reason) == (True, "stop")


def test_stock_vllm_serves_the_export_as_it_was_evaluated(stock_server, tmp_path):
    export = str(tmp_path / "run/export")
    engine = open_engine(EngineSettings(model_name_or_path=export, temperature=0), 1)

    def ask(messages, **body):
        body = {"return_token_ids": True} | body
        return stock_server.chat.completions.create(model=export, messages=messages, extra_body=body)

    for price, body in [
        (0.01, {}),
        (0.2, {"reasoning_effort": "low"}),
        (0.05, {"chat_template_kwargs": {"price": 0.05}}),
    ]:
        for problem in PROBLEMS[:4]:
            request = priced_request(problem, price, tiny.MANIFEST)
            served, ((expected,),) = ask(request.messages, **body), engine.generate([request])
            assert [served.prompt_token_ids] == prompt_ids(engine.tokenizer, [request])
            assert (served.choices[0].message.content, served.usage.completion_tokens) == (
                expected.text,
                expected.tokens,
            )
            assert expected.text.startswith("<mode:")

    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "1+2"}]},
        {"role": "assistant", "content": "<mode:direct>\nA:3"},
        {"role": "user", "content": "3+4"},
    ]
    assert engine.tokenizer.decode(ask(chat).prompt_token_ids) == (
        "<|system|>Be brief.<|user|>1+2<|assistant|><mode:direct>\nA:3<|end|>"
        "<|user|>3+4\n\nToken price: 0.01<|assistant|>"
    )
    with pytest.raises(openai.BadRequestError, match="trained range"):
        ask(chat, chat_template_kwargs={"price": 5})

    models = ["--model", export, str(stock_server.base_url)]
    main(["eval", *models, "--temperature", "0", "--output_dir", str(tmp_path / "report")])
    for entry in json.loads((tmp_path / "report/report.json").read_text())["prices"]:
        local, served = entry["policies"]["export"], entry["policies"]["served"]
        assert (served["utility"], served.get("routing")) == (local["utility"], local.get("routing"))
