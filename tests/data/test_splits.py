import json
from collections import Counter

import pytest
import yaml
from harness_worlds import FILLER, templated_table
from hypothesis import given
from hypothesis import strategies as st

from sys3.config.data import DataSettings
from sys3.core.run_folder import record_run
from sys3.errors import UserError
from sys3.pipeline.loader import load_stage_recipe
from sys3.problems.likeness import near_copies
from sys3.problems.splits import load_problems


def rows(numbers, **columns):
    return [{"question": f"What is {n} + 1?", "answer": n + 1, **columns} for n in numbers]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Each data key takes a list of rows, or a tuple of such lists for several sources."""
    folder = tmp_path_factory.mktemp("splits")

    def load(**keys):
        for key in [key for key in keys if key.endswith("data")]:
            sources = keys[key] if isinstance(keys[key], tuple) else (keys[key],)
            keys[key] = [folder / f"{key}{index}.jsonl" for index in range(len(sources))]
            for path, source in zip(keys[key], sources, strict=True):
                path.write_text("\n".join(map(json.dumps, source)))
        return load_problems(DataSettings(**keys))

    return load


def splits(problems):
    return {problem.question: problem.split for problem in problems}


def test_shares_follow_the_fractions(load):
    counts = Counter(problem.split for problem in load(data=rows(range(2000))))
    assert counts["test"] == pytest.approx(400, abs=50)
    assert counts["validation"] == pytest.approx(200, abs=40)


@given(order=st.permutations(range(40)), kept=st.integers(1, 40), grouped=st.booleans())
def test_reordering_or_adding_rows_moves_no_problem(load, order, kept, grouped):
    every = [{**row, "source_seed": n % 9 if grouped else None} for n, row in enumerate(rows(range(40)))]
    whole = load(data=every)
    assert load(data=[every[n] for n in order]) == whole
    assert splits(load(data=[every[n] for n in order[:kept]])).items() <= splits(whole).items()


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 8)), min_size=1, max_size=25))
def test_no_question_or_group_spans_two_splits(load, pairs):
    spellings = ["What is {} + 1?", "WHAT is  {}+1 ?"]
    data = [
        {"id": index, "question": spellings[index % 2].format(n), "answer": n, "source_seed": group or None}
        for index, (n, group) in enumerate(pairs)
    ]
    problems = load(data=data, test_fraction=0.33, validation_fraction=0.33)
    assert len(problems) == len(pairs)
    for column in ("answer", "source_seed"):
        linked = {(p.row[column], p.split) for p in problems if p.row[column] is not None}
        assert len(linked) == len(dict(linked))


def test_a_group_that_swallows_the_data_is_named(load, capsys):
    assert len({problem.split for problem in load(data=rows(range(30), source_seed="gsm8k"))}) == 1
    assert "30 of 30 problems share the group" in capsys.readouterr().err


def test_questions_of_one_template_share_a_split_on_request(load):
    stories = [f"{name} has {n}{mark} pens" for name in "ABCDEFGHIJKL" for n, mark in enumerate(",.;!")]
    data = [{"question": text, "answer": 1} for text in stories + [f"{n} + 1" for n in range(40)]]
    problems = load(data=data, group_by_template=True)
    assert len({(p.question[0], p.split) for p in problems if p.question in stories}) == 12
    assert len({p.split for p in problems if p.question not in stories}) == 3
    assert (
        len(
            {
                (p.question[0], p.split)
                for p in load(data=data, group_by_template=False)
                if p.question in stories
            }
        )
        > 12
    )


def test_near_copies_share_a_split_by_default_in_any_order(load):
    data = [
        {"id": row.id, "question": row.question, "answer": 1} for row in templated_table(40, 9, 0, 0)[::2]
    ]
    problems = load(data=data)
    assert len({(p.id.partition("-")[0], p.split) for p in problems}) == 40
    assert len({p.split for p in problems}) == 3 and load(data=data[::-1]) == problems
    with pytest.raises(UserError, match="set group_by_template to false"):
        load(data=data[::2], test_data=data[1::2])
    assert len(load(data=data[::2], test_data=data[1::2], group_by_template=False)) == len(data)


def test_independent_problems_keep_the_splits_that_they_had(load):
    data = [{"question": row.question, "answer": 1} for row in templated_table(60, 1, 0, 0)[::2]]
    assert load(data=data) == load(data=data, group_by_template=False)


PASSAGES = {
    "schema": "".join(
        f"CREATE TABLE {table} (\n  id int,\n  {table}_name varchar(80)\n);\n" for table in FILLER[:20]
    ),
    "labels": f"The labels are: {', '.join(FILLER[:77])}. Ticket:",
    "instruction": "Read the request below with care, and decide what the customer wants. Do not give advice. "
    "Reply with one short line in plain words, and add nothing else to it.",
    "short instruction": "Use the tools to serve the request. If none of them fits, say so.",
}
OTHER_TRAFFIC = [row.question for row in templated_table(300, 1, 0, seed=1)[::2]]
"""So much of it that no passage is common enough to be the workload's standing instruction."""


def families_of(texts):
    every = [*texts, *OTHER_TRAFFIC]
    return near_copies(every, [""] * len(every)).families[: len(texts)].tolist()


@pytest.mark.parametrize("layout", ["{passage} {question}", "{question}?\n\n{passage}"])
@pytest.mark.parametrize("passage", PASSAGES.values(), ids=PASSAGES)
@pytest.mark.parametrize("fills", [1, 4])
def test_beside_a_shared_passage_only_the_questions_are_compared(passage, layout, fills):
    asked = templated_table(10, fills, 0, seed=0)[::2]
    families = families_of([layout.format(passage=passage, question=row.question) for row in asked])
    assert len(set(families)) == 10
    assert (
        len({(row.id.partition("-")[0], family) for row, family in zip(asked, families, strict=True)}) == 10
    )


@pytest.mark.parametrize(
    "filled_in",
    [
        ["Anna gave Omar 3 pens.", "Lee gave Kim Chi 14 pens."],
        ["Name: Anna Smith\nItem: red shoes", "Name: Omar Khan\nItem: blue hat"],
        ["", "It was raining on that day."],
    ],
)
def test_a_long_template_with_other_values_still_makes_near_copies(filled_in):
    assert len(set(families_of([f"{PASSAGES['instruction']}\n{values}" for values in filled_in]))) == 1


def test_two_questions_about_one_story_are_near_copies():
    story = (
        "Dan had 7 dollars in his pocket this morning. He bought a candy bar for 2 dollars and a cake for 3."
    )
    assert len(set(families_of([f"{story} How much is left?", f"{story} What did he spend in all?"]))) == 1


def test_a_shared_schema_costs_no_training_problem_but_a_stored_run_keeps_its_splits(tmp_path):
    questions = [f"{PASSAGES['schema']}{row.question}" for row in templated_table(10, 1, 0, seed=0)[::2]]
    for name, texts in {"train": questions[1:] + OTHER_TRAFFIC, "test": questions[:1]}.items():
        lines = (json.dumps({"question": text, "answer": 1}) for text in texts)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    flags = [f"--data={tmp_path}/train.jsonl", f"--test_data={tmp_path}/test.jsonl"]
    flags += [f"--output_dir={tmp_path}/run", "--engine=openai", "--model_name_or_path=m"]
    record_run(recipe := load_stage_recipe("sft", flags))
    (tmp_path / "run/outcomes.jsonl").touch()
    assert len(load_problems(recipe)) == 310
    assert len(load_problems(load_stage_recipe("sft", flags))) == 310

    config = tmp_path / "run/config.yaml"
    older = yaml.safe_load(config.read_text())
    del older["split_ignores_passages"]
    config.write_text(yaml.safe_dump(older))
    for again in (flags, [f"--config={config}"]):
        assert len(load_problems(load_stage_recipe("sft", again))) == 301


def test_a_split_column_is_honoured(load):
    data = rows(range(30), split="train") + rows([30], split="Dev") + rows([31], split="test")
    assert [problem.split for problem in load(data=data)] == ["train"] * 30 + ["validation", "test"]


def test_each_source_gives_the_held_out_splits_that_it_lacks(load):
    published = rows(range(60), split="train") + rows([60], split="test")
    problems = load(data=(published, rows(range(100, 160))))
    assert {p.split for p in problems if int(p.answer) <= 60} == {"train", "validation"}
    assert {p.split for p in problems if int(p.answer) > 100} == {"train", "validation", "test"}


def test_an_overlap_with_the_test_file_is_reported_and_kept_out_of_training(load, capsys):
    problems = load(data=rows(range(50)), test_data=rows([70, 3]))
    assert sorted(p.answer for p in problems if p.split == "test") == ["4", "71"]
    assert len(problems) == 51
    warning = capsys.readouterr().err
    assert "overlap" in warning
    assert "data0.jsonl, line 4" in warning
    assert "test_data0.jsonl, line 2" in warning


def test_the_same_file_for_training_and_test_is_refused(load):
    with pytest.raises(UserError, match="No training problem is left"):
        load(data=rows(range(9)), test_data=rows(range(9)))


def test_a_larger_slice_contains_a_smaller(load):
    small, large = (load(data=rows(range(99)), max_train_problems=n, max_test_problems=2) for n in (5, 20))
    assert Counter(problem.split for problem in small)["train"] == 5
    assert Counter(problem.split for problem in small)["test"] == 2
    assert set(small) < set(large)


def test_files_that_both_count_from_one_keep_all_their_problems(load):
    problems = load(data=rows([1], id=1), test_data=rows([2], id=1))
    assert len({problem.id for problem in problems}) == 2


def test_one_id_for_two_questions_of_a_file_is_refused(load):
    with pytest.raises(UserError, match=r"line 2: the id '1' .* line 1"):
        load(data=rows([1, 2], id=1))


def test_repeats_count_once_and_contradictions_are_left_out(load, capsys):
    data = rows([1, 1, 2]) + rows([1], answer="2.0") + rows([2], answer=9) + rows([1], system="Be brief.")
    assert [problem.answer for problem in load(data=data)] == ["2", "2"]
    assert "two different answers" in capsys.readouterr().err


def test_the_recipes_system_prompt_is_for_rows_and_sources_that_have_none(tmp_path):
    rows = [{"question": "1+1", "answer": 2}, {"question": "2+2", "answer": 4, "system": "Own."}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for source, expected in (({}, "Recipe."), ({"system": "Source."}, "Source.")):
        settings = DataSettings(data={"path": str(tmp_path / "rows.jsonl"), **source}, system="Recipe.")
        assert {p.question: p.system for p in load_problems(settings)} == {"1+1": expected, "2+2": "Own."}


@pytest.mark.parametrize(
    ("story", "questions"),
    [
        ("小明今天早上口袋里有7元钱，他买了一块糖花了2元。", ["他还剩多少钱？", "他一共花了多少？"]),
        (
            "A shop cuts the price of every coat by 20% in May and then cuts it by 10% in June. ",
            ["What does one cost after that?", "How large is the whole discount?"],
        ),
    ],
)
def test_two_questions_about_one_story_are_near_copies_however_its_numbers_are_written(story, questions):
    texts = [*(story + question for question in questions), *(letter * 5 for letter in "abcdefghijklmnop")]
    first, second, *others = near_copies(texts, [""] * len(texts)).families
    assert first == second not in others
