import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")
# With torch and transformers loaded, the default threshold makes a tokenizer take several times as long to load.
gc.set_threshold(100_000)


def _program(*names):
    """Its path. A test that lacks it is skipped, except in CI."""
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must install {names[0]}")
    pytest.skip(f"{names[0]} is not on PATH")


@pytest.fixture(scope="session")
def chromium():
    return _program("chromium", "chromium-browser")


@pytest.fixture(scope="session")
def bubblewrap():
    return _program("bwrap")


@pytest.fixture(scope="session")
def shared():
    """The folder of public data beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the public data in ../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def sft_run(tmp_path_factory):
    """The recipe file of a tiny run whose SFT has learned the reply format. Copy it before changing it."""
    import tiny

    from sys3.cli import main

    recipe = tiny.labelled_run(
        tmp_path_factory.mktemp("sft_run"), sft={"max_steps": 150, "learning_rate": 3e-3}
    )
    main(["sft", "--config", str(recipe)])
    return recipe


@pytest.fixture(scope="session")
def budget_run(tmp_path_factory):
    """Like `sft_run`, with a budgeted mode and an export."""
    import budgets
    import tiny

    from sys3.cli import main

    folder = tmp_path_factory.mktemp("budget_run")
    recipe = budgets.labelled_run(folder, tiny.make_base(folder / "base"))
    main(["sft", "--config", str(recipe)])
    main(["export", "--config", str(recipe), "--stage", "sft"])
    return recipe


@pytest.fixture(scope="session")
def native_run(tmp_path_factory):
    """The recipe file of a finished run on a tiny thinking model. Copy it before changing it."""
    import thinking_model

    return thinking_model.finished_run(tmp_path_factory.mktemp("native_run"))


def pytest_collection_modifyitems(items):
    # This file is nearly half the work, so one process starts on it while the other takes the rest.
    items.sort(key=lambda item: item.path.name != "test_recipes.py")
