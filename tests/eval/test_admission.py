import json
import re
from dataclasses import replace

import pytest
from harness_worlds import PRICE, WITH_USELESS_MODES, World

from sys3.cli import main
from sys3.errors import UserError
from sys3.harness.admission import admission_text, admit_modes


def admitted(rows, prices=(PRICE,)):
    return [line["mode"] for line in admit_modes(rows, prices, 3, 0, []) if line["admitted"]]


def test_the_command_admits_the_mode_that_pays_and_no_other(tmp_path, capsys):
    columns = ("id", "mode", "correct", "tokens", "question")
    rows = [{key: getattr(row, key) for key in columns} for row in WITH_USELESS_MODES.table(2000, 4, seed=0)]
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    main(["modes", "--outcomes", str(tmp_path / "t.jsonl"), "--prices", str(PRICE)])
    first, second, *rest = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["mode"] in ("direct", "twin") and first["admitted"] and first["gain"] == 0
    assert (second["mode"], second["admitted"]) == ("cot", True) and second["low"] < 0.03 < second["high"]
    assert [line["admitted"] for line in rest] == [False, False]


def test_a_mode_that_only_hindsight_likes_is_dropped():
    hidden = World(((0.1, 0.9), (0.9, 0.1)), (50, 50), ("a", "b"), telling=False)
    assert len(admitted(hidden.table(500, 2, seed=0))) == 1
    assert len(admitted(replace(hidden, telling=True).table(500, 2, seed=0))) == 2


def test_a_mode_earns_its_place_at_any_of_the_prices():
    rows = World(((0.5, 0.9),), (10, 200), ("cheap", "dear")).table(300, 2, seed=0)
    assert (admitted(rows, [0.0001]), admitted(rows, [0.0001, 0.01])) == (["dear"], ["cheap", "dear"])


def test_the_admitted_modes_are_printed_as_a_table():
    rows = World(((0.9, 0.5),), (10, 200), ("good", "bad")).table(20, 1, seed=0)
    text = admission_text(admit_modes(rows, [PRICE], 3, 0, []))
    assert re.search(r"admitted +gain in utility\n─+\ngood +yes +the best fixed mode\nbad +no", text)


def test_test_problems_are_not_used():
    rows = WITH_USELESS_MODES.table(60, 1, seed=0, train=60)
    train = [row for row in rows if row.split == "train"]
    assert admit_modes(rows, [PRICE], 3, 0, []) == admit_modes(train, [PRICE], 3, 0, [])
    with pytest.raises(UserError, match="in the test split"):
        admitted([row for row in rows if row.split == "test"])
