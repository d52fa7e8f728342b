"""The native format on the chat templates of real thinking models, with scripted replies."""

from datetime import date
from importlib.resources import files

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from tiny import ScriptedEngine
from transformers import Qwen3Config

from sys3.config.engine import EngineSettings
from sys3.core.manifest import Manifest
from sys3.core.modes import AS_SERVED, Mode
from sys3.core.prompts import priced_template, prompt_ids
from sys3.core.reply_formats import ThinkingTemplate, chosen_mode, with_native_heads
from sys3.core.run_folder import record_run
from sys3.engines.local import load_tokenizer
from sys3.errors import UserError
from sys3.labels.examples import SftRow, weighted_by_stake
from sys3.pipeline.demo.solver import build_thinking_tokenizer
from sys3.pipeline.launch import recipe_names
from sys3.pipeline.loaded import LoadedModel
from sys3.pipeline.loader import load_settings, read_config
from sys3.pipeline.recipe import Recipe, RunConfig
from sys3.policies.router import shipping_price
from sys3.rollout.drivers import Order, roll_out
from sys3.rollout.machine import Rollout
from sys3.training.sft import IGNORED, sft_rows
from sys3.types import Ending, Outcome, Problem, Request

NO_THINK = Mode(name="no_think", instruction="", max_tokens=20)
THINK = Mode(name="think", instruction="", thinking=True, budget=30, max_tokens=70)
BRIEF = Mode(name="brief", instruction="", thinking=True, opening="In short,", max_tokens=40)
PROBLEM = Problem("p", "2+2", "4", system="Add.")


def tokenizer_with(template):
    tokenizer = build_thinking_tokenizer()
    tokenizer.chat_template = files("trl").joinpath(f"chat_templates/{template}.jinja").read_text("utf-8")
    return tokenizer


def manifest_for(tokenizer, modes=(NO_THINK, THINK, BRIEF)):
    modes = with_native_heads(modes, tokenizer, ThinkingTemplate.read(tokenizer))
    return Manifest(modes=modes, prices=(0.001, 0.01), headline_price=0.001)


def reply_to(tokenizer, rollout, *texts):
    """The trajectory in which the model writes these texts, one for each call of the engine."""
    replies = iter([*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts)
    (((reply,),),) = roll_out(ScriptedEngine(tokenizer, lambda _: next(replies)), [Order([rollout])])
    return reply


QWEN3 = tokenizer_with("qwen3")
MANIFEST = manifest_for(QWEN3)


@pytest.mark.parametrize(
    ("template", "heads"),
    [
        ("qwen3", ["<think>\n\n</think>\n\n", "<think>\n", "<think>\nIn short,"]),
        ("qwen3_5_think", ["</think>\n\n", "", "In short,"]),
    ],
)
def test_heads_go_on_from_the_templates_own_prompt(template, heads):
    assert [mode.head for mode in manifest_for(tokenizer_with(template)).modes] == heads


@pytest.mark.parametrize("template", ["qwen3_thinking_2507", "deepseek_r1_distill"])
def test_a_model_that_cannot_stop_thinking_chooses_among_openings(template):
    tokenizer = tokenizer_with(template)
    with pytest.raises(UserError, match="cannot turn thinking off"):
        manifest_for(tokenizer)
    assert [mode.head for mode in manifest_for(tokenizer, (THINK, BRIEF)).modes] == ["", "In short,"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_instruct_2507", "llama3_2"])
def test_a_model_that_does_not_think_is_told_apart(template):
    assert ThinkingTemplate.read(tokenizer_with(template)) is None


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_one_prompt_serves_every_mode_before_training_after_it_and_on_the_stock_template(template):
    tokenizer = tokenizer_with(template)
    manifest = manifest_for(tokenizer)
    (stock,) = prompt_ids(tokenizer, [Request(PROBLEM.messages, 1)])
    collected = prompt_ids(tokenizer, [Rollout.instructed(PROBLEM, mode).prompt for mode in manifest.modes])
    assert collected == [stock + tokenizer.encode(mode.head) for mode in manifest.modes]
    tokenizer.chat_template = priced_template(tokenizer, manifest)
    shipped, dearer = prompt_ids(
        tokenizer, [Rollout.of_problem(PROBLEM, manifest, p).prompt for p in manifest.prices]
    )
    assert shipped == stock and "Token price: 0.01" in tokenizer.decode(dearer)
    off = tokenizer.apply_chat_template(
        PROBLEM.messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert off.endswith("<think>\n\n</think>\n\n")


@given(st.sampled_from(MANIFEST.modes), st.text("abc \n", min_size=1).map("x{}".format), st.integers(0, 40))
def test_a_reply_is_never_taken_for_another_mode_however_little_has_arrived(mode, rest, arrived):
    text = mode.head + rest
    assert chosen_mode(text, MANIFEST.modes, verbatim=True) == mode
    assert chosen_mode(text[:arrived], MANIFEST.modes, verbatim=True) in (mode, None)


def test_a_loaded_adapter_is_asked_with_the_prompt_that_it_was_trained_on():
    manifest = manifest_for(
        QWEN3, [m.model_copy(update={"instruction": "Be exact."}) for m in (NO_THINK, THINK)]
    )
    engine = ScriptedEngine(QWEN3, lambda _: [*QWEN3.encode("<think>\nso</think>4"), QWEN3.eos_token_id])
    answer = LoadedModel(manifest, engine).ask("2+2")
    trained_on = Rollout.of_problem(Problem("", "2+2", ""), manifest, 0.001).prompt
    assert [engine.jobs[0].prompt] == prompt_ids(QWEN3, [trained_on])
    assert (answer.mode, answer.thinking, answer.text) == ("think", "so", "4")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_a_loaded_adapter_answers_a_question_that_turns_thinking_off(template):
    tokenizer = tokenizer_with(template)
    engine = ScriptedEngine(tokenizer, lambda _: [*tokenizer.encode("4"), tokenizer.eos_token_id])
    answer = LoadedModel(manifest_for(tokenizer), engine).ask("2+2 /no_think")
    assert (answer.mode, answer.text) == ("no_think", "4")


def test_a_reply_with_no_think_block_names_no_mode_unless_a_parser_dropped_the_block():
    rollout = Rollout.of_problem(PROBLEM, MANIFEST, 0.001)
    assert reply_to(QWEN3, rollout, "4").mode is None
    assert MANIFEST.split_reply("4") == (MANIFEST.modes[0], "4")


def test_a_forced_head_is_charged_and_its_budget_counts_from_its_end():
    think = MANIFEST.modes[1]
    reply = reply_to(QWEN3, Rollout.instructed(PROBLEM, think), "x" * 50, "4")
    assert reply.completion == f"<think>\n{'x' * 30}{think.cue_in('en')}4"
    assert (reply.ending, reply.tokens) == (Ending.FORCED, len(QWEN3.encode(reply.completion)) + 1)


def test_the_models_own_choice_gets_no_cue_since_a_stock_server_gives_none():
    reply = reply_to(QWEN3, Rollout.of_problem(PROBLEM, MANIFEST, 0.001), "<think>\n" + "x" * 99)
    assert (reply.mode, reply.ending) == ("think", Ending.CAP)


def test_an_adapters_whole_reply_stands_though_it_passed_its_own_modes_cap():
    text = "<think>\n\n</think>\n\n" + "x" * (NO_THINK.max_tokens + 9)
    reply = reply_to(QWEN3, Rollout.of_problem(PROBLEM, MANIFEST, 0.001), text)
    assert (reply.mode, reply.ending) == ("no_think", Ending.FINISHED)


def test_thinking_that_the_prompt_opened_and_nothing_closed_is_no_answer():
    tokenizer = tokenizer_with("qwen3_5_think")
    rollout = Rollout.of_problem(PROBLEM, manifest_for(tokenizer), 0.001)
    assert reply_to(tokenizer, rollout, "so 4").ending == Ending.CAP
    assert reply_to(tokenizer, rollout, "so</think>4").ending == Ending.FINISHED


@pytest.mark.parametrize(
    "request_keys", [{"template_kwargs": {"enable_thinking": False}}, {"system": "/no_think"}]
)
def test_a_request_that_turns_thinking_off_is_obeyed_and_teaches_no_choice(request_keys):
    problem = Problem("p", "2+2", "4", **request_keys)
    for rollout in (
        Rollout.instructed(problem, MANIFEST.modes[1]),
        Rollout.of_problem(problem, MANIFEST, 0.001),
    ):
        assert reply_to(QWEN3, rollout, "4").completion == "4"
    assert len(sft_rows([SftRow("p", 0.001, "think", "4")], [problem], QWEN3, MANIFEST, 99)) == 0


def taught(row):
    return QWEN3.decode([label for label in row["labels"] if label != IGNORED])


def test_sft_teaches_the_head_at_its_weight_and_never_ends_a_reply_that_it_cut():
    examples = [
        SftRow("p", 0.001, "think", "<think>\nabcdefgh</think>4", weight=3),
        SftRow("p", 0.001, "no_think", "<think>\n\n</think>\n\n4"),
    ]
    cut, whole = sft_rows(examples, [PROBLEM], QWEN3, MANIFEST, 99, reply_tokens=4)
    assert (taught(cut), taught(whole)) == ("<think>\nabcd", "<think>\n\n</think>\n\n4<|im_end|>")
    # `brief` goes on from the head of `think`, so the token after that head is part of the choice.
    assert [weight for weight in cut["choice_weights"] if weight] == [3, 3, 3]
    assert sum(cut["solution_weights"]) == pytest.approx(1)


def test_spelling_out_an_opening_counts_as_one_token_of_the_choice():
    manifest = manifest_for(QWEN3, (NO_THINK, BRIEF))
    (row,) = sft_rows([SftRow("p", 0.001, "brief", None, weight=3)], [PROBLEM], QWEN3, manifest, 99)
    start, line_break, *opening = (weight for weight in row["choice_weights"] if weight)
    assert taught(row) == "<think>\nIn short," and len(opening) > 1
    assert (start, line_break, sum(opening)) == pytest.approx((3, 3, 3))


def test_sft_moves_a_cue_out_of_the_middle_of_a_word():
    cue = THINK.cue_in("en")
    forced, finished = ("so we add the two numbers toge", "so we add")
    rows = sft_rows(
        [SftRow("p", 0.001, "think", f"<think>\n{text}{cue}4") for text in (forced, finished)],
        [PROBLEM],
        QWEN3,
        MANIFEST,
        99,
    )
    assert [taught(row).partition(cue)[0] for row in rows] == [
        "<think>\nso we add the two numbers",
        "<think>\nso we add",
    ]


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_labels_are_weighted_by_their_stake_and_none_is_dropped(is_adaptive):
    table = [Outcome("easy", "no_think", 1, 10)]
    table += [] if is_adaptive else [Outcome("easy", "think", 1, 110)]
    table += [Outcome("hard", "no_think", 0, 10), Outcome("hard", "think", 1, 110)]
    labels = [SftRow("easy", 0.001, "no_think", None), SftRow("hard", 0.001, "think", None)]
    assert [row.weight for row in weighted_by_stake(table, labels)] == pytest.approx([0.2, 1.8])


@pytest.mark.parametrize(("spare", "skips"), [(0.01, {"labels"}), (0.1, {"labels", "sums"})])
def test_the_adapters_price_follows_the_accuracy_that_the_user_can_spare(spare, skips):
    """Thinking costs 1,000 tokens. It mends no labels, a tenth of the sums, and most proofs."""
    mended, table = {"labels": 0, "sums": 0.1, "proofs": 0.7}, []
    for number in range(600):
        kind, split = list(mended)[number % 3], "validation" if number % 4 == 0 else "train"
        row = {"question": f"{kind} {kind} number {number}", "split": split}
        table += [Outcome(f"p{number}", "no_think", 1 - mended[kind], 10, **row)]
        table += [Outcome(f"p{number}", "think", 1, 1010, **row)]
    price = shipping_price(table, spare, seed=0)
    assert {kind for kind, gain in mended.items() if gain < 1000 * price} == skips


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    dated = tokenizer_with("qwen3")
    dated.chat_template = "{{ strftime_now('%d %B %Y') }}" + dated.chat_template
    dated.save_pretrained(folder)
    Qwen3Config(max_position_embeddings=40_960).save_pretrained(folder)
    return folder


def recipe_of(model, folder, modes=(NO_THINK, THINK), **keys):
    listed = {"modes": [mode.model_dump(mode="json") for mode in modes]} if modes else {}
    values = {"model_name_or_path": str(model), "output_dir": str(folder / "run"), **listed, **keys}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(values))
    return load_settings(Recipe, ["--config", str(folder / "recipe.yaml")])


@pytest.mark.parametrize("modes", [(NO_THINK, THINK), None])
def test_a_new_run_on_a_thinking_model_is_native_with_the_model_as_served_for_a_baseline(
    model, tmp_path, modes
):
    recipe = recipe_of(model, tmp_path, modes)
    assert (recipe.reply_format, recipe.baseline, recipe.agreement_mode) == ("native", AS_SERVED, AS_SERVED)
    assert [mode.head for mode in recipe.modes] == ["<think>\n\n</think>\n\n", "<think>\n", ""]
    assert recipe.sft["use_peft"] and recipe.modes[-1].budget == (THINK.budget if modes else 7168)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"modes": (NO_THINK, THINK.model_copy(update={"temperature": 0.1}))}, "sampling of its own"),
        ({"modes": (THINK, THINK.model_copy(update={"name": "more"}))}, "start alike"),
        ({"sft": {"use_peft": False}}, "use_peft is false"),
        ({"grpo": {"lora_r": 4}}, "continues SFT's LoRA"),
    ],
)
def test_what_native_cannot_do_is_tagged_by_default_and_refused_by_name(model, tmp_path, keys, cause):
    assert recipe_of(model, tmp_path, **keys).reply_format == "tagged"
    with pytest.raises(UserError, match=cause):
        recipe_of(model, tmp_path, reply_format="native", **keys)


@pytest.mark.parametrize(("others", "served"), [("", ""), ("Stop.", ""), ("Go on.", "Go on.")])
def test_the_baseline_gets_an_instruction_only_if_every_mode_shares_it(model, tmp_path, others, served):
    modes = [NO_THINK.model_copy(update={"instruction": others})]
    modes += [THINK.model_copy(update={"instruction": "Go on."})]
    assert recipe_of(model, tmp_path, modes).reply_format == ("native" if served else "tagged")
    recipe = recipe_of(model, tmp_path, modes, reply_format="native")
    assert [mode.instruction for mode in recipe.modes] == [others, "Go on.", served]
    assert recipe.taught_reply_tokens == (recipe.sft_reply_tokens if served else None)


def test_the_baseline_has_the_room_of_the_longest_mode(model, tmp_path):
    baseline = recipe_of(model, tmp_path, (NO_THINK.model_copy(update={"max_tokens": 800}), BRIEF)).modes[-1]
    assert (baseline.name, baseline.budget, baseline.max_tokens) == (AS_SERVED, 700, 800)


def start_run(recipe):
    record_run(recipe)
    (recipe.output_dir / "outcomes.jsonl").touch()


def test_a_start_that_failed_on_a_wrong_name_does_not_decide_the_format(model, tmp_path):
    record_run(recipe_of("misspelt", tmp_path, modes=None))
    assert recipe_of(model, tmp_path, modes=None).reply_format == "native"


@pytest.mark.parametrize("name", recipe_names())
def test_every_bundled_recipe_loads(name, model):
    own_model = [] if name.startswith("demo") else ["--model_name_or_path", str(model)]
    recipe = load_settings(RunConfig, ["--config", name, *own_model])
    assert recipe.reply_format == read_config(name).get("reply_format", "tagged")


def test_a_schema_waits_for_the_end_of_the_thinking_and_is_never_paused(monkeypatch):
    monkeypatch.setattr(ScriptedEngine, "name", "vllm")
    problem = Problem("p", "2+2", "4", response_format={"type": "json_object"})
    think, whole = MANIFEST.modes[1], [*QWEN3.encode('so</think>{"sum": 4}'), QWEN3.eos_token_id]
    short = think.model_copy(update={"name": "short", "budget": 4, "max_tokens": 10})
    engine = ScriptedEngine(QWEN3, lambda prompt: whole[3:] if prompt[-1] == whole[2] else whole)
    (((cut, reply),),) = roll_out(
        engine, [Order([Rollout.instructed(problem, mode) for mode in (short, think)])]
    )
    assert (cut.ending, reply.completion) == (Ending.CAP, '<think>\nso</think>{"sum": 4}')
    assert [bool(job.response_format) for job in engine.jobs] == [False, True, True]


def test_a_run_from_before_the_native_format_stays_tagged_even_under_its_recipes_name(model, tmp_path):
    start_run(recipe_of(model, tmp_path, reply_format="tagged", grpo={"learning_rate": 1e-5}))
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace("reply_format: tagged\n", ""))
    assert recipe_of(model, tmp_path).reply_format == "tagged"
    by_name = load_settings(Recipe, ["--config", "qwen3-4b", "--output_dir", str(tmp_path / "run")])
    assert (by_name.reply_format, by_name.grpo["learning_rate"]) == ("tagged", 1e-5)


def test_midnight_changes_no_prompt(model, tmp_path):
    start_run(recipe_of(model, tmp_path, prompt_date="2020-02-29"))
    resumed = recipe_of(model, tmp_path)
    for settings, day in ((resumed, date(2020, 2, 29)), (EngineSettings(), date.today())):
        tokenizer = load_tokenizer(model, settings)
        (prompt,) = prompt_ids(tokenizer, [Request(PROBLEM.messages, 1)])
        assert tokenizer.decode(prompt).startswith(day.strftime("%d %B %Y"))


def test_a_recipe_extends_another(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: qwen3-4b\ndata: mine.csv\ngrpo: {max_steps: 7}\n")
    mine, parent = read_config(str(tmp_path / "mine.yaml")), read_config("qwen3-4b")
    assert mine["grpo"] == parent["grpo"] | {"max_steps": 7} and mine["modes"] == parent["modes"]
    assert "test_data" not in mine
    (tmp_path / "mine.yaml").write_text("extends: mine.yaml\n")
    with pytest.raises(UserError, match="extends itself"):
        read_config(str(tmp_path / "mine.yaml"))
