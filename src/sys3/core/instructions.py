"""The table of tasks, and the built-in wording that draws a mode from an untrained model.

To add a task, write its scorer as one file in `sys3.grading`, and add a row to `TASKS`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sys3.core.tools import ToolSettings, load_tool
from sys3.types import Problem


class Wording(NamedTuple):
    """Each field holds one text per language."""

    wanted: dict[str, str]
    """Completes "Give only ..." and "End with ...". If it is empty, no built-in instruction is added."""
    cue: dict[str, str]
    """Appended when a budget runs out, so that the model answers."""


class TaskRow(NamedTuple):
    scorer: str
    """The task's `TaskScorer`, as module:class. It is imported when a problem first needs it."""
    wording: Wording


_BOXED = Wording(
    {"en": "the final answer in \\boxed{}", "vi": "đáp án cuối cùng trong \\boxed{}"},
    {"en": "\n\nFinal answer:", "vi": "\n\nĐáp số:"},
)
_LETTER = Wording(
    {
        "en": "the letter of the right option, in \\boxed{}",
        "vi": "chữ cái của phương án đúng trong \\boxed{}",
    },
    {"en": "\n\nFinal answer:", "vi": "\n\nĐáp án:"},
)
_PROGRAM = Wording(
    {
        "en": "the whole program, in one ```python block",
        "vi": "toàn bộ chương trình trong một khối ```python",
    },
    {"en": "\n\nFinal program:\n```python\n", "vi": "\n\nChương trình hoàn chỉnh:\n```python\n"},
)
_JSON = Wording(
    {"en": "the JSON, in one ```json block", "vi": "dữ liệu JSON trong một khối ```json"},
    {"en": "\n\n```json\n"},
)
_QUERY = Wording(
    {"en": "the query, in one ```sql block", "vi": "câu truy vấn trong một khối ```sql"},
    {"en": "\n\n```sql\n"},
)
_FREE_TEXT = Wording(
    {"en": "your final answer", "vi": "câu trả lời cuối cùng"},
    {"en": "\n\nFinal answer:", "vi": "\n\nTrả lời:"},
)
_AS_SENT = Wording({}, {"en": "\n\n"})
"""For a request that already says what form its reply should take."""

TASKS = {
    "answer": TaskRow("sys3.grading.answer:GoldScorer", _BOXED),
    "choice": TaskRow("sys3.grading.answer:GoldScorer", _LETTER),
    "code": TaskRow("sys3.grading.code:CodeScorer", _PROGRAM),
    "json": TaskRow("sys3.grading.json:JsonScorer", _JSON),
    "tool_call": TaskRow("sys3.grading.tool_call:ToolCallScorer", _AS_SENT),
    "sql": TaskRow("sys3.grading.sql:SqlScorer", _QUERY),
    "instructions": TaskRow("sys3.grading.instructions:InstructionsScorer", _AS_SENT),
    "judge": TaskRow("sys3.grading.judge:JudgeScorer", _FREE_TEXT),
    "agreement": TaskRow("sys3.grading.agreement:AgreementScorer", _BOXED),
}
"""Any other task names a user's function, and is worded as free text."""

LOGGED = "logged"
"""Stands in for the task's name when the wording of a logged request is looked up."""
_WORDINGS = {name: row.wording for name, row in TASKS.items()} | {LOGGED: _AS_SENT}
BUILT_IN_CUES = {name: wording.cue for name, wording in _WORDINGS.items()}

ANSWER_FORMAT = "{answer_format}"
"""In an instruction, this stands for the sentence that asks for the task's kind of answer."""

_METHODS = {
    "cot": {"en": "Work through this step by step, briefly.", "vi": "Hãy giải ngắn gọn từng bước."},
    "plan_verify": {
        "en": "First split the problem into smaller questions. Then solve each in turn. Then check the "
        "result against the problem and correct any mistake.",
        "vi": "Trước hết hãy chia bài toán thành các câu hỏi nhỏ. Sau đó giải lần lượt từng câu. Tiếp theo "
        "kiểm tra lại kết quả với đề bài và sửa lỗi nếu có.",
    },
}
BUILT_IN_MODES = ("direct", *_METHODS)

_ALONE = {"en": "Give only {}. Show no working.", "vi": "Chỉ đưa ra {}. Không trình bày lời giải."}
_AT_THE_END = {"en": "End with {}.", "vi": "Kết thúc bằng {}."}


def wording_of(problem: Problem) -> str:
    """The key of the problem's instructions and cues. A logged request, or one with a schema, gets no instruction."""
    return LOGGED if problem.logged or problem.response_format else problem.task


def built_in_cues(task: str) -> dict[str, str]:
    """The task's answer cue in each language."""
    return _WORDINGS.get(task, _FREE_TEXT).cue


def answer_format(lang: str, task: str) -> str:
    wanted = _WORDINGS.get(task, _FREE_TEXT).wanted
    lang = lang if lang in wanted else "en"
    return _AT_THE_END[lang].format(wanted[lang]) if wanted else ""


def built_in_instructions(mode: str, task: str = "answer") -> dict[str, str]:
    """The mode's instruction in each language."""
    wanted = _WORDINGS.get(task, _FREE_TEXT).wanted
    if not wanted:
        return {"en": ""}
    if mode == "direct":
        # Stored samples were drawn with this comma, and are reused only while the prompt is unchanged.
        return {
            lang: _ALONE[lang].format(text.replace("answer in", "answer, in"))
            for lang, text in wanted.items()
        }
    return {lang: f"{_METHODS[mode][lang]} {answer_format(lang, task)}" for lang in wanted}


_HOW_TO_CALL = {
    "en": "To use a tool, write its call up to the = sign. The result follows, closed by >>.",
    "vi": "Để dùng công cụ, hãy viết lệnh gọi đến dấu =. Kết quả sẽ theo sau và kết thúc bằng >>.",
}


def how_to_call(tools: Sequence[ToolSettings], lang: str) -> str:
    """The instruction that explains the inline format of tool calls to the model."""
    lines = [_HOW_TO_CALL.get(lang, _HOW_TO_CALL["en"])]
    for number, settings in enumerate(tools):
        tool = load_tool(settings.name)
        named = f"{settings.called}({', '.join(map(str, tool.signature.parameters.values()))})"
        if settings.name == "calculator":
            named = 'calculator("12*34")' if number else "12*34"
        lines.append(f"<<{named}= {tool.description}".strip())
    return "\n".join(lines)
