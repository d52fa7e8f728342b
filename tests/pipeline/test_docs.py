"""The manual's commands, recipes and links agree with the product."""

import itertools
import re
import shlex

import pytest
import yaml
from manual import MANUAL, ROOT, blocks

from sys3.cli import COMMANDS, main
from sys3.config.stages import STAGES, into_sections
from sys3.core.settings import validate
from sys3.pipeline.launch import recipe_names
from sys3.pipeline.recipe import RunConfig

PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    inline = re.findall(r"`((?:\S*/)?sys3 [^`]+)`", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))
    found = (re.search(r"(?:^|[ /])sys3 (\w.*)", line, re.S) for line in lines + inline)
    return [shlex.split(each[1], comments=True) for each in found if each]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_exists_and_takes_its_flags(page, capsys):
    for command, *words in commands(page):
        assert command in COMMANDS
        with pytest.raises(SystemExit, match="0"):
            main([command, *(words[:1] if command == "budget" else []), "--help"])
        known = {"help", "hours", *re.findall(r"^--(\w+)", capsys.readouterr().out, re.M)}
        flags = {word[2:].partition("=")[0].partition(".")[0] for word in words if word.startswith("--")}
        # Any other flag must be one of TRL's, on a command that takes a recipe.
        into_sections(dict.fromkeys(flags), known, STAGES if "grpo" in known else ())
        recipe = dict(itertools.pairwise(words)).get("--config", "R")
        assert recipe in (*recipe_names(), "R", "RECIPE") or recipe.endswith(".yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_recipe_is_valid(page):
    for keys in map(yaml.safe_load, blocks(page, "yaml")):
        validate(RunConfig, keys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_and_script_exists(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    for script in re.findall(r"\b(?:scripts|train|eval)/\w+\.(?:py|sh|env|slurm)", page.read_text()):
        assert (ROOT / script).is_file()
