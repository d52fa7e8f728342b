"""Scores replies. `scorer` hands each reply to its problem's task, and `base` defines what a task is.

Each task has a file of its own. The names that are exported here find and compare short answers.
"""

from sys3.grading.answer import Verdict, extract_answer, grade, marked_answer
from sys3.grading.answers.comparison import answers_agree, group_answers, same_answer
from sys3.grading.answers.markers import last_box
from sys3.grading.answers.numbers import language_of
from sys3.grading.answers.passages import MAX_ANSWER_CHARACTERS
from sys3.grading.base import FINISHED, visible_text

__all__ = [
    "FINISHED",
    "MAX_ANSWER_CHARACTERS",
    "Verdict",
    "answers_agree",
    "extract_answer",
    "grade",
    "group_answers",
    "language_of",
    "last_box",
    "marked_answer",
    "same_answer",
    "visible_text",
]
