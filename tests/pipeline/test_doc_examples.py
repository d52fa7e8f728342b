"""The manual's examples run. Those that need a server are in real_vllm/test_served_doc_examples.py."""

import json
import shlex
import shutil

import pytest
from manual import EXAMPLE_PAGES, NEEDS_A_SERVER, ROOT, blocks, run, shell_examples, write_users_files

WITHOUT_A_SERVER = {
    page.name: [line for line in shell_examples(page) if not NEEDS_A_SERVER.search(line)]
    for page in EXAMPLE_PAGES
}
FIRST_RUN = "sys3 run --model_name_or_path Qwen/Qwen3-8B --data logs/ --hours 8 --output_dir runs/mine"


@pytest.fixture
def folder(native_run, tmp_path):
    write_users_files(tmp_path, native_run)
    return tmp_path


def test_the_first_command_makes_an_adapter_from_a_bare_log(native_run, folder):
    assert FIRST_RUN in WITHOUT_A_SERVER["README.md"]
    shutil.rmtree(folder / "runs")
    command = FIRST_RUN.replace("Qwen/Qwen3-8B", str(native_run.parent / "base"))
    run(f"{command} --k 2 --routing_k 1 --grpo.max_steps 1", folder)
    assert (folder / "runs/mine/adapter/adapter_model.safetensors").is_file()
    assert json.loads((folder / "runs/mine/report.json").read_text())["settings"]["baseline"] == "as_served"


@pytest.mark.parametrize("page", [page for page, lines in WITHOUT_A_SERVER.items() if {*lines} - {FIRST_RUN}])
def test_each_pages_commands_run_in_order_and_print_a_result(page, folder):
    for line in WITHOUT_A_SERVER[page]:
        if line != FIRST_RUN:
            # The tiny model thinks for three tokens.
            line = line.replace("--probe_at 500 1000 2000", "--probe_at 1 2 --probe_tokens 18")
            assert run(line, folder).strip(), line


def test_a_users_policy_is_scored_from_python(folder):
    (code,) = [code for code in blocks(ROOT / "docs/extending.md", "python") if "print_report(" in code]
    assert "short_is_easy" in run(f"python -c {shlex.quote(code)}", folder, COLUMNS="200")
