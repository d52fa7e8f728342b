import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sys3.errors import UserError
from sys3.policies.table import Table, imputed
from sys3.types import Outcome

ROWS = st.lists(
    st.builds(Outcome, st.sampled_from("pqrst"), st.sampled_from("abc"), st.booleans(), st.integers(0, 50)),
    min_size=1,
    max_size=40,
)


def cell(table, row, mode):
    start = table.starts[row, mode]
    return list(table.samples["outcome"][start : start + table.counts[row, mode]])


@given(ROWS, st.data())
def test_every_sample_lands_in_its_own_cell_also_after_take(rows, data):
    whole = Table.from_outcomes(rows)
    table = whole.take(np.array(data.draw(st.lists(st.integers(0, len(whole) - 1), unique=True)), int))
    assert whole.counts.sum() == len(rows)
    for row, task in enumerate(table.tasks):
        for column, mode in enumerate(table.modes):
            own = [r for r in rows if (r.id, r.mode) == (task.id, mode)]
            assert cell(table, row, column) == sorted(own, key=lambda r: (r.correct, r.tokens))
            expected = np.mean([r.correct - 0.1 * r.tokens for r in own]) if own else np.nan
            assert table.utility(0.1)[row, column] == pytest.approx(expected, nan_ok=True)


@given(ROWS)
def test_filling_keeps_what_was_measured_and_leaves_no_hole(rows):
    table = Table.from_outcomes(rows)
    success, tokens = imputed(table)
    present = table.counts > 0
    assert np.array_equal(success[present], table.success[present])
    assert np.array_equal(tokens[present], table.tokens[present])
    assert ((success >= 0) & (success <= 1) & (tokens >= 0)).all()


def test_a_column_that_differs_between_samples_is_hidden_from_policies():
    rows = [
        Outcome("p", "a", True, 1, extra={"topic": "sums", "reward": 1}),
        Outcome("p", "b", False, 9, extra={"topic": "sums", "reward": 0}),
        Outcome("q", "a", True, 1, extra={"topic": "rates", "reward": 1, "tool_calls": 2}),
    ]
    assert [task.columns for task in Table.from_outcomes(rows).tasks] == [
        {"topic": "sums"},
        {"topic": "rates"},
    ]


@pytest.mark.parametrize(
    ("correct", "tokens", "column"),
    [
        (True, -1, "tokens"),
        (True, np.nan, "tokens"),
        (True, np.inf, "tokens"),
        (True, 1e300, "tokens"),
        (1.5, 1, "correct"),
        (None, 1, "correct"),
    ],
)
def test_a_bad_value_is_refused_with_its_row(correct, tokens, column):
    with pytest.raises(UserError, match=f"row 2 .id 'q', mode 'a'.: '{column}'"):
        Table.from_outcomes([Outcome("p", "a", True, 1), Outcome("q", "a", correct, tokens)])


def test_one_id_for_two_questions_is_refused():
    with pytest.raises(UserError, match="id '1' stands for two different questions"):
        Table.from_outcomes([Outcome("1", "a", True, 1, "2+2"), Outcome("1", "b", True, 1, "3+3")])
