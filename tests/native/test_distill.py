"""The distill stage: it shortens where a teacher is better, anchors where the model has drifted, and else rests."""

import copy
import json
import random
import shutil
from collections import Counter

import pytest
import thinking_model
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from thinking_model import BLUNT, BRIEF, EMPTY_BLOCK, NUMBERS, THOUGHT, chat, greedy_reply
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import sys3
from sys3.cli import main
from sys3.core.run_folder import RunFolder, read_stamp, upstream_of
from sys3.harness.report import headline
from sys3.labels.examples import run_manifest
from sys3.outcomes import read_outcomes
from sys3.pipeline.candidates import stage_results
from sys3.pipeline.loader import load_stage_recipe
from sys3.training.arguments import distill_arguments
from sys3.training.checkpoints import Checkpoint, Scores, best_checkpoint
from sys3.training.distill import DistillTrainer, Trial, best_trial
from sys3.training.on_policy import build_trainer, why_start_is_better
from sys3.training.teachers import Lesson, Target, Teachers

DISTILL = {"max_steps": 16, "learning_rate": 2e-3, "save_steps": 8}
DISTILL |= {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    requests = [{"instruction": BLUNT}, {"instruction": BRIEF}]
    return thinking_model.finished_run(
        tmp_path_factory.mktemp("distilled"), True, brief_requests=requests, distill=DISTILL, teacher_steps=12
    )


def copied(recipe, folder):
    shutil.copytree(recipe.parent / "run", folder / "run")
    return RunFolder(folder / "run"), ["--config", str(recipe), "--output_dir", str(folder / "run")]


def drifts(run, stage):
    return [row["drift"] for row in run.logged() if row["stage"] == stage and "drift" in row]


def general_prompts(folder):
    """Like the task's, with numbers that it does not have."""
    rows = [{"question": f"hard{a}{b}"} for a in NUMBERS[:6] for b in NUMBERS[:4]]
    (folder / "general.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--anchor_data", str(folder / "general.jsonl"), "--anchor_share=0.5", "--drift_prompts=8"]


def test_sft_alone_teaches_what_a_modes_own_instruction_draws_and_serves_it_unasked(distilled, tmp_path):
    modes = [{"name": "no_think", "max_tokens": 12}]
    modes += [{"name": "think", "thinking": True, "instruction": BRIEF, "max_tokens": 24}]
    flags = ["--config", str(distilled), "--output_dir", str(tmp_path), "--modes", json.dumps(modes)]
    for command in (["collect"], ["label"], ["sft"], ["export", "--stage=sft"]):
        main([*command, *flags, "--reply_format=native", "--sft_reply_tokens=1"])
    thoughts = Counter((row.mode, THOUGHT in row.completion) for row in read_outcomes(tmp_path))
    assert thoughts["as_served", True] > thoughts["as_served", False] and not thoughts["think", True]

    adapter = RunFolder(tmp_path).adapter
    with sys3.load(adapter, base_model=str(distilled.parent / "base"), temperature=0) as model:
        easy, hard = (model.ask(chat(kind, NUMBERS[4])) for kind in ("easy", "hard"))
    assert (easy.thinking, easy.text, hard.thinking, hard.text) == ("", "7", "Let", "7")
    assert not any(BRIEF in (adapter / name).read_text() for name in ("README.md", "sys3.json"))


def test_the_adapter_thinks_as_briefly_as_its_teacher_and_keeps_its_choice(distilled):
    run, base = RunFolder(distilled.parent / "run"), distilled.parent / "base"
    trials = json.loads((run.path / "distill/teachers.json").read_text())
    blunt, brief = trials["asked"]
    assert trials["chosen"] == 1 and blunt["accuracy"] < 0.2 and brief["tokens"] < trials["unasked"]["tokens"]

    tokenizer = AutoTokenizer.from_pretrained(base)
    for folder, thought in ((run.model("sft"), THOUGHT), (run.adapter, "Let")):
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        assert (
            greedy_reply(model, tokenizer, chat("hard", NUMBERS[4])) == f"<think>\n{thought}\n</think>\n\n7"
        )
        assert greedy_reply(model, tokenizer, chat("easy", NUMBERS[4])) == EMPTY_BLOCK + "7"
    scores = headline(json.loads((run.path / "report.json").read_text()))["policies"]
    assert scores["distill"]["utility"] > scores["sft"]["utility"]
    assert upstream_of(run, "grpo") == "distill"


def test_a_teacher_that_is_worse_teaches_nothing_and_grpo_starts_from_sft(distilled, tmp_path, capsys):
    run, flags = copied(distilled, tmp_path)
    flags += ["--brief_requests", json.dumps([{"instruction": BLUNT}])]
    main(["run", *flags])
    assert not run.model("distill").exists() and upstream_of(run, "grpo") == "sft"
    report = json.loads((run.path / "report.json").read_text())
    assert "distill" not in headline(report)["policies"]
    assert any("Nothing was distilled" in note for note in report["notes"])
    capsys.readouterr()
    main(["run", *flags])
    assert capsys.readouterr().err.count("already done") == 3


def test_turning_the_stage_off_sets_its_work_aside(distilled, tmp_path):
    run, flags = copied(distilled, tmp_path)
    main(["distill", *flags, "--brief_requests=[]"])
    assert (run.path / "stale/distill-1/model").is_dir() and upstream_of(run, "grpo") == "sft"


def test_a_resumed_stage_has_the_teacher_that_it_had(distilled, tmp_path, monkeypatch):
    run, flags = copied(distilled, tmp_path)
    stamp = read_stamp(run, "distill")
    (run.path / "distill/stage.json").write_text(json.dumps({k: stamp[k] for k in ("upstream", "settings")}))
    shutil.rmtree(run.path / "distill/checkpoint-16")
    saved, seen, begin = (
        load_file(run.path / "distill/checkpoint-8/teacher.safetensors"),
        {},
        DistillTrainer.begin,
    )

    def watched(trainer):
        begin(trainer)
        seen.update(trainer.teachers.earlier)

    monkeypatch.setattr(DistillTrainer, "begin", watched)
    monkeypatch.delattr(DistillTrainer, "_try_teachers")
    main(["distill", *flags])
    assert seen.keys() == saved.keys() and all(torch.equal(seen[name], saved[name]) for name in saved)
    assert (run.path / "distill/checkpoint-16").is_dir() and read_stamp(run, "distill")["done"]


def test_the_anchor_draws_a_drifted_adapter_back(distilled, tmp_path):
    run, flags = copied(distilled, tmp_path)
    # An update twice as large stands for an SFT that went too far.
    adapter = run.model("sft") / "adapter_model.safetensors"
    weights = {name: 1.4 * weight for name, weight in load_file(adapter).items()}
    save_file(weights, adapter)
    stamp = read_stamp(run, "sft")
    (run.path / "sft/stage.json").write_text(json.dumps({k: v for k, v in stamp.items() if k != "files"}))
    main(["distill", *flags, "--brief_requests=[]", *general_prompts(tmp_path)])
    start, *_, end = drifts(run, "distill")
    assert start > 0.05 and end < start / 4
    assert upstream_of(run, "grpo") == "distill"


def test_a_grpo_checkpoint_that_has_drifted_is_not_kept(distilled, tmp_path, capsys):
    run, flags = copied(distilled, tmp_path)
    wild = ["--grpo.learning_rate=0.3", "--grpo.temperature=3", "--checkpoint_problems=0"]
    main(["grpo", *flags, *general_prompts(tmp_path), *wild])
    start, end = drifts(run, "grpo")
    assert end > max(start, 0.05) and read_stamp(run, "grpo")["step"] == 0
    assert "stayed as close to the base model" in capsys.readouterr().err


def test_a_tagged_model_is_anchored_to_its_base_and_grpo_goes_on_from_there(sft_run, tmp_path):
    flags, run = tiny.copy_of(sft_run, tmp_path), RunFolder(tmp_path / "run")
    rows = "".join(json.dumps({"question": f"Hi {n}"}) + "\n" for n in range(24))
    (tmp_path / "general.jsonl").write_text(rows)
    flags += ["--anchor_data", str(tmp_path / "general.jsonl"), "--anchor_share=0.5", "--drift_prompts=8"]
    flags += ["--distill", json.dumps(DISTILL | {"max_steps": 8}), "--checkpoint_problems=0"]
    main(["distill", *flags])
    start, end = drifts(run, "distill")
    assert end < start / 2
    main(["grpo", *flags, "--max_steps=1"])
    assert read_stamp(run, "grpo")["upstream"] == read_stamp(run, "distill")["result"]

    # GRPO does not measure a tagged model's drift, so the report has it only if GRPO kept the model as it was.
    assert [each.drift for each in stage_results(run)] == [start, end, None]
    stamp = read_stamp(run, "grpo")
    (stamp_file,) = (
        path for path in (run.path / "grpo").glob("*.json") if stamp["result"] in path.read_text()
    )
    stamp_file.write_text(json.dumps(stamp | {"result": stamp["upstream"], "step": 0}))
    assert stage_results(run)[-1].drift == end


def test_the_base_reads_a_tagged_reply_without_its_mode_and_the_choice_is_held(
    sft_run, tmp_path, monkeypatch
):
    (tmp_path / "general.csv").write_text("question\n" + "".join(f"Hi {n}\n" for n in range(24)))
    flags = [*tiny.copy_of(sft_run, tmp_path), "--anchor_data", str(tmp_path / "general.csv")]
    recipe = load_stage_recipe("distill", [*flags, "--distill", json.dumps(DISTILL)])
    trainer = build_trainer(recipe, run_manifest(recipe), distill_arguments(recipe), DistillTrainer)
    tokenizer = trainer.processing_class
    answer = [*tokenizer.encode("123", add_special_tokens=False), tokenizer.eos_token_id]
    tiny.script_rollouts(
        monkeypatch, trainer, [[tokenizer.convert_tokens_to_ids("<mode:cot>"), *answer], answer]
    )
    rows = [{"prompt": json.dumps([index, 0.01, True])} for index in range(2)]
    lessons = trainer._generate_and_score_completions(rows)["lessons"]
    for problem, lesson in zip(trainer.anchor.trained[:2], lessons, strict=True):
        base, choice = lesson.targets
        plain = tokenizer.decode(base.context + lesson.ids[base.start :])
        assert problem.question in plain and "<mode" not in plain and plain.endswith(tokenizer.decode(answer))
        assert (choice.teacher, choice.start, choice.weights) == ("earlier", base.start - 1, [1.0])


@pytest.mark.parametrize("seed", range(4))
def test_the_loss_and_its_gradient_are_those_of_the_dense_reverse_kl(seed, monkeypatch):
    monkeypatch.setattr("sys3.training.teachers.CHUNK_TOKENS", 4)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    student = get_peft_model(
        tiny.base_model()[0], LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    teachers, trained = Teachers(student), [p for p in student.parameters() if p.requires_grad]
    teachers.refresh()
    earlier = copy.deepcopy(student)
    with torch.no_grad():
        for weight in trained:
            weight += 0.1 * torch.randn_like(weight)

    def tokens():
        return [rng.randrange(20) for _ in range(rng.randint(2, 7))]

    lessons = []
    for _ in range(3):
        prompt, head, rest = tokens(), tokens(), tokens()
        weights = [[rng.choice([0, rng.random()]) for _ in part] for part in (head, rest)]
        second = Target(rng.choice(["base", "earlier"]), tokens(), len(prompt + head), weights[1])
        lessons.append(
            Lesson(prompt + head + rest, [Target("earlier", prompt, len(prompt), weights[0]), second])
        )

    def log_probs(model, ids, start, count):
        return model(input_ids=torch.tensor([ids])).logits[0, start - 1 : start - 1 + count].log_softmax(-1)

    expected = 0
    for lesson in lessons:
        for teacher, context, start, weights in lesson.targets:
            own = log_probs(student, lesson.ids, start, len(weights))
            with torch.no_grad(), earlier.disable_adapter() if teacher == "base" else torch.no_grad():
                taught = log_probs(earlier, context + lesson.ids[start:], len(context), len(weights))
            expected += ((own.exp() * (own - taught)).sum(-1) * torch.tensor(weights)).sum()
    found = teachers.divergence(student, lessons)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, trained) for loss in (found, expected)), atol=1e-5, rtol=1e-3
    )
    nothing = teachers.divergence(student, [Lesson([1, 2, 3], [Target("base", [1], 2, [0])])])
    assert nothing == 0 and nothing.requires_grad


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("granite", {"logits_scaling": 0.1}),
        ("cohere", {"logit_scale": 8.0}),
        ("gemma2", {"final_logit_softcapping": 0.3, "head_dim": 16}),
    ],
)
def test_the_loss_is_on_the_logits_that_the_model_itself_gives(family, keys):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, vocab_size=20, num_hidden_layers=1, **sizes, **keys)
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    student, ids = get_peft_model(AutoModelForCausalLM.from_config(config), lora), [3, 1, 4, 1, 5, 9]
    own = student(input_ids=torch.tensor([ids])).logits[0, 1:-1].log_softmax(-1)
    with torch.no_grad(), student.disable_adapter():
        base = student(input_ids=torch.tensor([ids])).logits[0, 1:-1].log_softmax(-1)
    expected = (own.exp() * (own - base)).sum()
    found = Teachers(student).divergence(student, [Lesson(ids, [Target("base", ids[:2], 2, [1] * 4)])])
    trained = [weight for weight in student.parameters() if weight.requires_grad]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)
    gradients = (torch.autograd.grad(loss, trained) for loss in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


def test_a_teacher_must_be_shorter_worth_more_and_about_as_accurate():
    unasked, price = Trial(0.8, 1000), 1e-3
    unfit = [Trial(0.5, 10), Trial(0.9, 1001), Trial(0.79, 995)]
    assert best_trial(unasked, unfit, price, 0.02) is None
    assert best_trial(unasked, [*unfit, Trial(0.8, 700), Trial(0.79, 600)], price, 0.02) == 4


def test_drift_outranks_utility_and_an_unscored_checkpoint_ranks_last(tmp_path):
    scores = [
        Scores(0.9, excess_drift=0.2),
        Scores(0.5, excess_drift=0),
        Scores(0.4, excess_drift=0),
        Scores(),
    ]
    checkpoints = [Checkpoint(tmp_path, step, each) for step, each in enumerate(scores)]
    assert best_checkpoint(checkpoints).step == 1
    assert best_checkpoint(checkpoints[::3]).step == 0


def test_less_drift_does_not_excuse_lost_accuracy():
    start, worse = Scores(0.5, excess_drift=0.02), Scores(0.3, lost_accuracy=True, excess_drift=0.019)
    assert start.rank > worse.rank and "accuracy" in why_start_is_better(start, worse)
