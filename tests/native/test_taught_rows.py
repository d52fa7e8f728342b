"""SFT's rows that come from no sample, or from only some modes: gold answers, general prompts and train_modes."""

import json
from collections import Counter

import pytest
import tiny
from thinking_model import EMPTY_BLOCK, NUMBERS, THOUGHT, chat

import sys3
from sys3.cli import main
from sys3.config.harness import HarnessSettings
from sys3.core.modes import Mode
from sys3.core.run_folder import RunFolder
from sys3.harness.splits import split_outcomes
from sys3.labels.examples import _taught_answers, read_examples, run_manifest
from sys3.outcomes import read_outcomes
from sys3.pipeline.loader import load_stage_recipe
from sys3.problems.rounds import saved_problems
from sys3.training.checkpoints import stage_of
from sys3.training.grpo import PricedGRPOTrainer
from sys3.training.sft import IGNORED, general_rows, load_starting_model, sft_rows
from sys3.types import Problem


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tickets(folder, answer="0", **keys):
    """The base model answers these with 7, whatever its mode."""
    rows = [{"messages": chat("easy", number * 2), "answer": answer, "split": "train"} for number in NUMBERS]
    rows[0]["split"], rows[1]["split"] = "test", "validation"
    return {"path": write_rows(folder / "tickets.jsonl", rows), "teach_answers": True, **keys}


def run_stages(native_run, folder, stages, *flags):
    flags = ["--config", str(native_run), "--output_dir", str(folder / "run"), *flags]
    for stage in stages:
        main([*stage.split(), *flags])
    return RunFolder(folder / "run"), flags


def replies(native_run, run, *chats):
    with sys3.load(run.adapter, base_model=str(native_run.parent / "base"), temperature=0) as model:
        return [model.ask(messages) for messages in chats]


def test_answers_that_no_sample_gives_are_taught_and_only_held_out_problems_are_sampled(native_run, tmp_path):
    stages = ["collect", "label", "sft", "export --stage=sft"]
    run, _ = run_stages(native_run, tmp_path, stages, "--data", json.dumps([tickets(tmp_path)]))
    outcomes = read_outcomes(run.path)
    assert {row.split for row in outcomes} == {"validation", "test"}
    taught = Counter((row.mode, row.solution) for row in read_examples(run))
    assert taught == {("no_think", "0"): 2 * (len(NUMBERS) - 2)}
    assert not {row.id for row in outcomes} & {row.id for row in read_examples(run)}
    (reply,) = replies(native_run, run, chat("easy", NUMBERS[0] * 2))
    assert (reply.thinking, reply.text) == ("", "0")


@pytest.mark.parametrize(("others", "weight"), [(0, 1), (1, 0.1), (10, 0.25), (80, 1)])
def test_a_large_source_of_answers_counts_for_no_more_than_the_other_rows(native_run, others, weight):
    recipe = load_stage_recipe("sft", ["--config", str(native_run)])
    messages = chat("easy", NUMBERS[0])
    asked = {"question": messages[-1]["content"], "answer": "0", "split": "train"}
    problems = [Problem(f"ticket {n}", **asked, source="tickets", teach_answer=True) for n in range(40)]
    problems += [Problem(f"other {n}", **asked, source="logs") for n in range(others)]
    examples = _taught_answers(problems, [run_manifest(recipe).headline_price], recipe)
    _, tokenizer = load_starting_model(recipe, manifest := run_manifest(recipe))
    rows = sft_rows(examples, problems, tokenizer, manifest, recipe.max_prompt_tokens)
    assert [sum(row["solution_weights"]) for row in rows] == pytest.approx([weight] * 40)
    assert [max(row["choice_weights"]) for row in rows] == pytest.approx([weight] * 40)


@pytest.mark.parametrize("gold", ["SELECT 1", "```sql\nSELECT 1\n```", '["SELECT 1", "SELECT 2"]'])
def test_a_gold_query_is_taught_as_one_block(native_run, gold):
    recipe = load_stage_recipe("sft", ["--config", str(native_run)])
    problem = Problem("query", "How many?", gold, task="sql", split="train", teach_answer=True)
    (row,) = _taught_answers([problem], [0.01], recipe)
    assert (row.mode, row.solution) == ("no_think", "```sql\nSELECT 1\n```")


def test_the_problems_left_for_grpo_are_those_that_sft_does_not_see(native_run, tmp_path):
    data = [str(native_run.parent / "problems.jsonl"), tickets(tmp_path)]
    keys = ["--data", json.dumps(data), "--grpo_only_share=0.5"]
    run, flags = run_stages(native_run, tmp_path, ["collect", "label"], *keys)
    for_grpo = {
        problem.id for problem in PricedGRPOTrainer.training_problems(load_stage_recipe("grpo", flags))
    }
    for_sft = {row.id for row in read_examples(run)}
    assert sorted([*for_grpo, *for_sft]) == sorted(problem.id for problem in saved_problems(run, "train"))


def test_train_modes_alone_are_labels_and_the_routers_still_learn_every_mode(native_run, tmp_path):
    run, _ = run_stages(native_run, tmp_path, ["collect", "label"], "--train_modes=no_think")
    outcomes = read_outcomes(run.path)
    assert {row.mode for row in outcomes if row.split == "train"} == {"no_think"}
    assert {row.mode for row in outcomes if row.split == "test"} == {"no_think", "think", "as_served"}
    assert {(row.mode, row.weight) for row in read_examples(run)} == {("no_think", 1)}
    assert split_outcomes(outcomes, HarnessSettings(group_by_template=False)).train.has_every_mode.all()


def test_an_adapter_that_is_never_labelled_to_think_still_thinks_on_general_prompts(native_run, tmp_path):
    general = write_rows(tmp_path / "general.jsonl", [{"question": "Hello" + number} for number in NUMBERS])
    stages, thoughts = ["collect", "label", "sft", "export --stage=sft"], {}
    for share in (0, 0.25):
        keys = [
            "--train_modes=no_think",
            "--anchor_data",
            general,
            "--drift_prompts=8",
            f"--anchor_share={share}",
        ]
        run, flags = run_stages(native_run, tmp_path, stages, *keys)
        chats = [chat("Hello", number) for number in NUMBERS] + [chat("easy", NUMBERS[4])]
        thoughts[share] = [bool(reply.thinking) for reply in replies(native_run, run, *chats)]
    assert not any(thoughts[0])
    assert thoughts[0.25] == [True] * len(NUMBERS) + [False]
    assert not stage_of(load_stage_recipe("sft", [*flags[:-1], "--anchor_share=0"]), "sft").is_done


def test_general_prompts_teach_the_start_of_the_thinking_and_not_its_opening(native_run, tmp_path):
    general = write_rows(tmp_path / "general.jsonl", [{"question": "Hello" + number} for number in NUMBERS])
    modes = [{"name": "no_think", "max_tokens": 12}]
    modes += [{"name": "brief", "thinking": True, "opening": THOUGHT, "max_tokens": 24}]
    keys = [
        "--modes",
        json.dumps(modes),
        "--anchor_data",
        general,
        "--anchor_share=0.25",
        "--drift_prompts=8",
    ]
    _, flags = run_stages(native_run, tmp_path, ["collect", "label"], *keys)
    recipe = load_stage_recipe("sft", flags)
    _, tokenizer = load_starting_model(recipe, manifest := run_manifest(recipe))
    rows = general_rows(recipe, tokenizer, manifest)
    taught = [tokenizer.decode([label for label in labels if label != IGNORED]) for labels in rows["labels"]]
    assert taught == ["<think>\n"] * (len(NUMBERS) - 8)


@pytest.mark.parametrize(
    ("longest", "expected"),
    [({}, "plan_verify"), ({"budget": 8}, "cot"), ({"tools": ["calculator"]}, "cot")],
)
def test_general_prompts_teach_a_tagged_model_the_mode_that_cuts_it_off_last(
    sft_run, tmp_path, longest, expected
):
    general = write_rows(tmp_path / "general.jsonl", [{"question": f"Hi {n}"} for n in range(16)])
    flags = [*tiny.copy_of(sft_run, tmp_path), "--anchor_data", general, "--drift_prompts=8"]
    recipe = load_stage_recipe("sft", flags)
    _, tokenizer = load_starting_model(recipe, manifest := run_manifest(recipe))
    modes = (*manifest.modes[:-1], Mode(name="plan_verify", max_tokens=36, instruction="", **longest))
    rows = general_rows(recipe, tokenizer, manifest.model_copy(update={"modes": modes}))
    taught = [tokenizer.decode([label for label in labels if label != IGNORED]) for labels in rows["labels"]]
    assert taught == [f"<mode:{expected}>"] * 8
    prompts = [tokenizer.decode(ids) for ids in rows["input_ids"]]
    assert all(any(f"{price:g}" in prompt for prompt in prompts) for price in tiny.PRICES)
    assert not stage_of(recipe, "sft").is_done


def test_a_sample_without_the_box_that_its_request_asks_for_is_not_taught(native_run, tmp_path):
    flags, run = tiny.copy_of(native_run, tmp_path), RunFolder(tmp_path / "run")
    snapshot = run.path / "split_problems.jsonl"
    problems = [json.loads(line) for line in snapshot.read_text().splitlines()]
    easy = [
        row for row in problems if row["split"] == "train" and "easy" in row["question"] and not row["tools"]
    ]
    boxed, unboxed, unasked, ticket = easy[:4]
    boxed["system"] = unboxed["system"] = ticket["system"] = "Put the answer in \\boxed{}."
    ticket["teach_answer"] = True
    write_rows(snapshot, problems)
    rows = [json.loads(line) for line in run.outcomes.read_text().splitlines()]
    for row in (row for row in rows if row["id"] == boxed["id"]):
        row["completion"] = row["completion"].removesuffix("7") + "\\boxed{7}"
    write_rows(run.outcomes, [row for row in rows if row["id"] != ticket["id"]])
    run.record_length(run.outcomes)
    modes = [{"name": "no_think", "max_tokens": 12, "instruction": THOUGHT}]
    modes += [{"name": "think", "thinking": True, "max_tokens": 24}]
    main(["label", *flags, "--modes", json.dumps(modes), "--reply_format=native"])
    taught = {row.id: row.solution for row in read_examples(run) if not row.rehearsal}
    assert [taught[row["id"]] for row in (boxed, unboxed, unasked, ticket)] == [
        EMPTY_BLOCK + "\\boxed{7}",
        None,
        EMPTY_BLOCK + "7",
        "\\boxed{7}",
    ]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (
            {},
            ["--train_modes=thinks"],
            "train_modes names 'thinks', but the modes to teach are no_think, think",
        ),
        ({}, ["--train_modes=think", "--prices=auto"], "train_modes needs explicit 'prices'"),
        ({}, ["--train_modes=think", "--reply_format=tagged"], "the native reply format"),
        ({"answer": '{"a": 1}', "task": "json"}, [], "teach_answers is for the tasks answer, choice and sql"),
        ({}, ["--modes=[{name: think, thinking: true, max_tokens: 24}]"], "a mode that answers at once"),
    ],
)
def test_what_cannot_be_taught_is_refused_before_any_sample(
    native_run, tmp_path, capsys, source, flags, message
):
    with pytest.raises(SystemExit):
        run_stages(
            native_run, tmp_path, ["collect"], "--data", json.dumps([tickets(tmp_path, **source)]), *flags
        )
    assert message in " ".join(capsys.readouterr().err.split()) and not (tmp_path / "run/samples").exists()
