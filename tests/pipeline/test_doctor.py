import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from peft import get_peft_model
from stand_in import random_qwen, stand_in_tokenizer
from tiny import arithmetic, labelled_run, make_base, read_recipe
from torch.utils.flop_counter import FlopCounterMode

from sys3.cli import main
from sys3.engines.vllm import prepare_vllm_environment
from sys3.errors import UserError
from sys3.pipeline import doctor as examination
from sys3.pipeline import doctor as machine_checks
from sys3.pipeline import estimates as footprint
from sys3.pipeline.doctor import examine
from sys3.pipeline.estimates import efforts, training_operations
from sys3.pipeline.launch import recipe_names
from sys3.pipeline.loader import load_settings
from sys3.pipeline.recipe import Recipe
from sys3.pipeline.survey import CARDS, GIB, KNOWN_SHAPES, RunSize, Shape, card_like, survey
from sys3.serving import upstream as child
from sys3.training.arguments import lora_config

H100, RTX_4090 = CARDS["H100"], CARDS["4090"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Problems, and Qwen3's configs and a tokenizer with no weights beside them."""
    folder, tokenizer = tmp_path_factory.mktemp("doctor"), stand_in_tokenizer()
    for name, shape in KNOWN_SHAPES.items():
        random_qwen(shape, tokenizer, "meta").config.save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / "qwen3-4b")
    rows = [{"question": p.question, "answer": p.answer, "split": p.split} for p in arithmetic(400, 20, 200)]
    (folder / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "tiny").mkdir()
    make_base(folder / "tiny")
    return folder


@pytest.fixture
def flags(files, tmp_path):
    def of(*further, name="qwen3-4b-gsm8k"):
        own = {"data": files / "problems.jsonl", "test_data": "[]", "output_dir": tmp_path / "run"}
        # A path that does not exist stands for a model that cannot be fetched.
        own["model_name_or_path"] = tmp_path / "absent/Qwen3-4B"
        own |= dict(zip(further[::2], further[1::2], strict=True))
        return ["--config", name, *(f"--{key}={value}" for key, value in own.items())]

    return of


def recipe_of(flags):
    return load_settings(Recipe, flags)


def faults(findings, topic):
    return [finding for finding in findings if finding.topic == topic and finding.level != "ok"]


@pytest.mark.parametrize("name", list(KNOWN_SHAPES))
def test_weight_counts_are_those_of_the_real_modules(files, name):
    config = transformers.AutoConfig.from_pretrained(files / name)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shape = Shape.of(config)
    assert shape == KNOWN_SHAPES[name]
    assert shape.weights == pytest.approx(model.num_parameters(), rel=1e-4)
    adapted = get_peft_model(model, lora_config(Recipe(sft={"use_peft": True, "lora_r": 32}), "sft"))
    assert shape.lora_weights(32) == adapted.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize("name", [name for name in recipe_names() if name.startswith("qwen")])
def test_each_recipe_fits_its_card_and_a_night(flags, tmp_path, name):
    own = recipe_of(["--config", name])
    model = tmp_path / own.model_name_or_path
    absent = {
        key: json.dumps(
            [{"path": f"{tmp_path}/absent.jsonl", "max_problems": s.max_problems} for s in sources]
        )
        for key, sources in (("data", own.data), ("test_data", own.test_data))
    }
    recipe = recipe_of(flags("model_name_or_path", model, *sum(absent.items(), ()), name=name))
    findings = examine(recipe, RTX_4090 if "1.7b" in name else H100)
    assert {finding.topic for finding in findings if finding.level != "ok"} == {"model", "data"}
    estimates = [finding.text for finding in findings if finding.topic in ("memory", "tokens", "hours")]
    assert len(estimates) == 6 and all("estimate" in text.lower() for text in estimates)


def test_a_ladder_is_collected_as_one_trace_and_unread_sources_count_as_their_limits(flags, tmp_path):
    absent = json.dumps([{"path": str(tmp_path / "absent.jsonl"), "max_problems": 500}])
    recipe = recipe_of(flags("data", absent, name="qwen3-4b"))
    work, _ = survey(recipe)
    assert work.problems == {"train": 350, "validation": 50, "test": 100}
    assert efforts(recipe, work, H100)["collect"].tokens == pytest.approx(500 * 4 * 0.4 * (4096 + 17_500))


def test_the_command_passes_a_sound_recipe_without_weights(files, flags, tmp_path, capsys):
    main(["doctor", *flags("model_name_or_path", files / "qwen3-4b", "gpu", "h100")])
    text = " ".join(capsys.readouterr().out.split())
    assert "4,022M weights" in text and "400 train, 20 validation, 200 test" in text
    assert "error" not in text and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "card", "topic", "key"),
    [
        ((), RTX_4090, "memory", "grpo.per_device_train_batch_size"),
        (("grpo.per_device_train_batch_size", 1), replace(H100, memory=20 * GIB), "memory", "max_tokens; or"),
        (("sft.use_peft", "false", "sft.per_device_train_batch_size", 32), H100, "memory", "sft.use_peft"),
        (
            ("grpo.vllm_gpu_memory_utilization", 0.05),
            H100,
            "memory",
            "raise grpo.vllm_gpu_memory_utilization",
        ),
        ((), replace(H100, used=20 * GIB), "memory", "lower vllm_kwargs.gpu_memory_utilization"),
        (("grpo.use_vllm", "false"), H100, "memory", "grpo.use_vllm"),
        (("grpo.num_generations", 7), H100, "batches", "grpo.num_generations"),
        (("rollout_modes", "forced"), H100, "batches", "grpo.gradient_accumulation_steps"),
        (("max_train_problems", 92), H100, "batches", "grpo.max_steps"),
        (("max_train_problems", 2), H100, "batches", "grpo.gradient_accumulation_steps"),
        (
            ("modes", "[{name: direct, max_tokens: 9}, {name: cot, max_tokens: 41000}]"),
            H100,
            "context",
            "max_tokens",
        ),
        (("max_prompt_tokens", 30), H100, "prompts", "max_prompt_tokens"),
        (("max_test_problems", 0), H100, "data", "test_data"),
        (("grader", "absent.py:grade"), H100, "data", "grader"),
        (("num_processes", 2, "accelerate_config", "absent"), H100, "launch", "accelerate_config"),
        (("num_processes", 2, "accelerate_config", "fsdp"), H100, "launch", "sft.use_peft"),
        (("grpo.vllm_mode", "server"), H100, "launch", "grpo.vllm_mode"),
    ],
)
def test_a_finding_names_the_key_to_change(flags, keys, card, topic, key):
    assert not faults(examine(recipe_of(flags()), H100), topic)
    assert any(key in finding.fix for finding in faults(examine(recipe_of(flags(*keys)), card), topic))


@pytest.mark.parametrize(
    ("model", "card", "prompt"), [("qwen3-8b", "H100", 8000), ("qwen3-1.7b", "4090", 500)]
)
def test_a_run_with_no_recipe_is_fitted_to_its_card(files, tmp_path, capsys, model, card, prompt):
    stand_in_tokenizer().save_pretrained(files / model)
    rows = [{"question": f"{n}" + " so" * prompt, "answer": "1", "split": "train"} for n in range(40)]
    rows += [row | {"question": "Now " + row["question"], "split": "test"} for row in rows[:5]]
    (tmp_path / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {
        "model_name_or_path": files / model,
        "data": tmp_path / "long.jsonl",
        "output_dir": tmp_path / "run",
    }
    keys |= {"engine": "vllm", "grpo.use_vllm": "true", "hours": 8, "group_by_template": "false"}
    main(["doctor", f"--gpu={card}", *(f"--{key}={value}" for key, value in keys.items())])
    said = capsys.readouterr().out
    assert not re.search(r"^(error|warning +(memory|context|prompts|hours))", said, re.M)
    assert "'generation_batch_size': 256" in " ".join(said.split())


def test_a_limit_that_is_too_short_says_how_much_is_left(flags):
    (hours,) = (f for f in examine(recipe_of(flags("max_hours", 1)), H100) if f.topic == "hours")
    assert "max_hours will cut it" in hours.text


def test_the_advice_on_memory_lowers_the_estimate(flags):
    def peak(*keys):
        recipe = recipe_of(flags(*keys))
        return footprint.stage_peak(recipe, "grpo", survey(recipe)[0], H100)

    for keys in [
        ("grpo.per_device_train_batch_size", 4),
        ("grpo.vllm_enable_sleep_mode", "true"),
        ("grpo.vllm_gpu_memory_utilization", 0.3),
    ]:
        assert peak(*keys) < peak()
    full = ("grpo.use_peft", "false", "num_processes", 8)
    assert peak() < peak(*full) > peak(*full, "accelerate_config", "fsdp")


def test_a_layers_activations_are_what_autograd_keeps():
    shape = Shape(1, 160, 608, 8, 2, 32, vocabulary=64, context=512)
    ids, kept = torch.zeros(2, 64, dtype=torch.long), []
    mask = torch.ones_like(ids).index_fill(1, torch.tensor([63]), 0)
    for layers in (2, 3):
        tokens = type("Tokens", (), {"pad_token_id": 0, "eos_token_id": 1})
        model = random_qwen(replace(shape, layers=layers), tokens)
        model = get_peft_model(model, lora_config(Recipe(sft={"use_peft": True, "lora_r": 1}), "sft"))
        weights, sizes = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

        def record(tensor, sizes=sizes):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record, lambda t: t), torch.autocast("cpu"):
            model(input_ids=ids, attention_mask=mask, use_cache=False)
        kept.append(sum(size for pointer, size in sizes.items() if pointer not in weights))
    measured = (kept[1] - kept[0]) / ids.numel()
    assert footprint.layer_activations(shape, 2, lora=True) == pytest.approx(measured, rel=0.05)


def test_reply_lengths_come_from_a_pilots_table(files, tmp_path):
    path = labelled_run(tmp_path, data=str(files / "problems.jsonl"))
    (tmp_path / "full").mkdir()
    assumed, _ = survey(read_recipe(path, output_dir=tmp_path / "full"))
    (tmp_path / "run").rename(tmp_path / "full/pilot")
    measured, _ = survey(read_recipe(path, output_dir=tmp_path / "full"))
    rows = map(json.loads, (tmp_path / "full/pilot/outcomes.jsonl").read_text().splitlines())
    lengths = [row["tokens"] for row in rows if row["mode"] == "cot"]
    assert measured.reply_tokens["cot"] == pytest.approx(sum(lengths) / len(lengths))
    assert measured.reply_tokens != assumed.reply_tokens


def test_this_machine_can_run_a_cpu_recipe_and_the_demo(files, tmp_path, capsys):
    tiny = ["--model_name_or_path", str(files / "tiny"), "--data", str(files / "problems.jsonl")]
    for further in ([], [*tiny, "--demo_solver_steps", "0"]):
        main(["doctor", "--config", "demo", "--output_dir", str(tmp_path), *further])
        assert f"trl {machine_checks.installed('trl')}" in " ".join(capsys.readouterr().out.split())


def test_faults_of_the_machine_are_found(flags, monkeypatch):
    real = machine_checks.installed
    monkeypatch.setattr(
        machine_checks, "installed", lambda name: {"trl": "1.19.0", "vllm": None}.get(name, real(name))
    )
    monkeypatch.setattr(examination, "visible_cards", lambda: [card_like("NVIDIA H100 80GB HBM3", 79 * GIB)])
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": GIB}))
    findings = examine(recipe_of(flags(name="qwen3-4b-full")))
    assert [re.search(r"needs (\w+)", each.text)[1] for each in faults(findings, "versions")] == [
        "trl",
        "vllm",
    ]
    assert "num_processes" in faults(findings, "gpu")[0].fix
    assert "save_total_limit" in faults(findings, "disk")[0].fix


@pytest.mark.parametrize(
    ("driver", "built_for", "fix"),
    [("12.8", "13.0", "driver"), ("13.0", None, ".[gpu]"), (None, "13.0", "--gpu")],
)
def test_a_gpu_that_torch_cannot_use_is_explained(driver, built_for, fix, monkeypatch):
    monkeypatch.setattr(machine_checks, "installed", lambda name: None)
    [finding] = machine_checks.check_driver(Recipe(engine="vllm"), [], driver, built_for)
    assert finding.level == "error" and fix in finding.fix


def test_it_works_without_torch(flags):
    hide = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'trl']))"
    program = f"{hide}; from sys3.cli import main; main({['doctor', *flags('gpu', '4090')]!r})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "published shape" in " ".join(done.stdout.split()) and "memory" in done.stderr


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 990),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H20", 148),
        ("NVIDIA RTX A6000", 155),
        ("NVIDIA A100-SXM4-80GB", 312),
    ],
)
def test_a_card_has_its_own_speed(name, teraflops):
    card = card_like(name, 79 * GIB)
    assert (card.flops, card.speed_of) == (teraflops * 1e12, None)


def test_an_unlisted_cards_speed_is_called_a_stand_in(flags):
    (hours,) = (
        f for f in examine(recipe_of(flags()), card_like("NVIDIA A40", 45 * GIB)) if f.topic == "hours"
    )
    assert "the A6000's stands in" in hours.text


def test_operations_count_attention_and_only_the_passes_that_trl_makes():
    shape, length = Shape(2, 64, 128, 2, 1, 32, vocabulary=64, context=1024), 512
    model = random_qwen(shape, type("Tokens", (), {"pad_token_id": 0, "eos_token_id": 1}))
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.zeros(1, length, dtype=torch.long), use_cache=False)
    # The counter takes every pair of positions, and a causal kernel half of them.
    forward = (counter.get_total_flops() + 2 * shape.weights * length) / 2

    def operations(stage, **keys):
        return training_operations(Recipe(**{stage: keys}), stage, RunSize(shape, {}, 1, 0, 0, {"m": length}))

    assert operations("grpo", use_vllm=True) == operations("sft")
    assert operations("grpo", beta=0.04) - operations("grpo") == pytest.approx(forward, rel=0.01)
    assert operations("grpo", num_iterations=2) - operations("grpo") == pytest.approx(forward / 2, rel=0.01)


def test_every_way_to_size_a_generation_batch_gives_one_estimate():
    work = RunSize(
        KNOWN_SHAPES["qwen3-4b"], {"train": 900, "validation": 0, "test": 0}, 1, 90, 90, {"cot": 200}
    )

    def grpo(**keys):
        keys |= {"use_vllm": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
        return efforts(Recipe(num_processes=8, grpo=keys), work, H100)["grpo"]

    assert grpo(generation_batch_size=64) == grpo()
    assert grpo(generation_batch_size=256) == grpo(steps_per_generation=16) != grpo()


def test_a_native_run_needs_disk_for_one_merged_model(flags):
    shape = KNOWN_SHAPES["qwen3-8b"]
    assert 1 < footprint.disk(recipe_of(flags(name="qwen3-8b")), shape) / (2 * shape.weights) < 1.5


def test_vllm_starts_without_flashinfers_sampler_unless_asked(monkeypatch, tmp_path):
    name, started = "VLLM_USE_FLASHINFER_SAMPLER", []
    monkeypatch.setattr(os, "environ", {"CUDA_HOME": str(tmp_path), "PATH": ""})

    def start_child(command, env, **_):
        started.append(env[name])
        raise UserError("not started")

    def sampler_faults():
        found = machine_checks.check_cards(Recipe(engine="vllm"), [H100])
        return [finding.fix for finding in faults(found, "gpu") if name in finding.fix]

    monkeypatch.setattr(child, "start_child", start_child)
    with pytest.raises(UserError, match="not started"), child.vllm_child(tmp_path, "key", {}):
        pass
    prepare_vllm_environment()
    assert (started, os.environ[name], sampler_faults()) == (["0"], "0", [])
    os.environ[name] = "1"
    prepare_vllm_environment()
    assert sampler_faults() == [f"unset {name}, or install the CUDA toolkit"]
