"""Reads the manual's examples, and runs them as they are printed, on a tiny model's run."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from thinking_model import NUMBERS, chat, write_problems

from sys3.cli import main

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE_PAGES = [page for page in MANUAL if page.name != "results.md"]
"""The commands behind the published figures take hours."""
NEEDS_A_SERVER = re.compile(r":80\d\d/|sys3 (budget|replay|prune|feedback)\b")
TESTED_ELSEWHERE = re.compile(r"--config (qwen3-|smollm|R\b)|SmolLM|runs/smollm|puzzles\.py")
"""Recipes for pretrained models run on random weights in their own tests, and Reasoning Gym is optional."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def shell_examples(page):
    """The lines that call sys3, or its gateway."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    calls = [line for line in lines if re.search(r"(^|[ /])sys3 \w|:8080/", line.partition("#")[0])]
    return [line for line in calls if not TESTED_ELSEWHERE.search(line)]


def write_users_files(folder, native_run):
    """What the examples take for granted: a finished run, logs, a table, and the Python files that they show."""
    run = native_run.parent / "run"
    for name in ("mine", "other", "old", "new"):
        shutil.copytree(run, folder / "runs" / name)
        config = folder / "runs" / name / "config.yaml"
        config.write_text(config.read_text().replace(f"output_dir: {run}", f"output_dir: runs/{name}"))
    shutil.copy(folder / "runs/mine/config.yaml", folder / "mine.yaml")
    shutil.copy(run / "outcomes.jsonl", folder / "table.jsonl")
    (folder / "logs").mkdir()
    requests = [{"model": "base", "messages": chat(kind, n)} for n in NUMBERS for kind in ("easy", "hard")]
    (folder / "logs/requests.jsonl").write_text("".join(json.dumps(each) + "\n" for each in requests))
    write_problems(folder / "feedback.jsonl")
    for name in ("my_problems.csv", "chat.csv"):
        (folder / name).write_text("question,answer\n" + "".join(f"hard{n},7\n" for n in NUMBERS))
    for page in MANUAL:
        for code in blocks(page, "python"):
            if named := re.match(r"# (\w+\.py)\n", code):
                (folder / named[1]).write_text(code)


def environment(**more):
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | more


def run(command, folder, **variables):
    """What the line printed. A plain sys3 command runs in this process, which has its libraries loaded."""
    program, *arguments = shlex.split(command, comments=True)
    if program == "sys3" and ">" not in arguments:
        printed = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
        with chdir(folder), patch.dict(os.environ, variables), redirect_stdout(printed):
            main(arguments)
        return printed.buffer.getvalue().decode()
    shell = ["bash", "-o", "pipefail", "-c", command]
    done = subprocess.run(shell, cwd=folder, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stderr[-3000:]}"
    return done.stdout
