"""The built-in wording that draws a mode from an untrained model and asks for the answer, by task and language."""

from collections.abc import Sequence

from sys3.core.tools import ToolSettings, load_tool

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

# What to ask for alone, and at the end of some working.
_BOXED = {
    "en": ("the final answer, in \\boxed{}", "the final answer in \\boxed{}"),
    "vi": ("đáp án cuối cùng trong \\boxed{}",) * 2,
}
_WANTED = {
    "answer": _BOXED,
    "agreement": _BOXED,
    "choice": {
        "en": ("the letter of the right option, in \\boxed{}",) * 2,
        "vi": ("chữ cái của phương án đúng trong \\boxed{}",) * 2,
    },
    "code": {
        "en": ("the whole program, in one ```python block",) * 2,
        "vi": ("toàn bộ chương trình trong một khối ```python",) * 2,
    },
}
_FREE_TEXT = {"en": ("your final answer",) * 2, "vi": ("câu trả lời cuối cùng",) * 2}
_ALONE = {"en": "Give only {}. Show no working.", "vi": "Chỉ đưa ra {}. Không trình bày lời giải."}
_AT_THE_END = {"en": "End with {}.", "vi": "Kết thúc bằng {}."}

BUILT_IN_CUES = {
    "answer": {"en": "\n\nFinal answer:", "vi": "\n\nĐáp số:"},
    "choice": {"en": "\n\nFinal answer:", "vi": "\n\nĐáp án:"},
    "code": {"en": "\n\nFinal program:\n```python\n", "vi": "\n\nChương trình hoàn chỉnh:\n```python\n"},
    "judge": {"en": "\n\nFinal answer:", "vi": "\n\nTrả lời:"},
}


def built_in_cues(task: str) -> dict[str, str]:
    """By language. A user's own task is worded as judged work is."""
    return BUILT_IN_CUES.get("answer" if task == "agreement" else task, BUILT_IN_CUES["judge"])


def answer_format(lang: str, task: str) -> str:
    lang = lang if lang in _AT_THE_END else "en"
    return _AT_THE_END[lang].format(_WANTED.get(task, _FREE_TEXT)[lang][1])


def built_in_instructions(mode: str, task: str = "answer") -> dict[str, str]:
    """By language."""
    if mode == "direct":
        return {lang: text.format(_WANTED.get(task, _FREE_TEXT)[lang][0]) for lang, text in _ALONE.items()}
    return {lang: f"{text} {answer_format(lang, task)}" for lang, text in _METHODS[mode].items()}


_HOW_TO_CALL = {
    "en": "To use a tool, write its call up to the = sign. The result follows, closed by >>.",
    "vi": "Để dùng công cụ, hãy viết lệnh gọi đến dấu =. Kết quả sẽ theo sau và kết thúc bằng >>.",
}


def how_to_call(tools: Sequence[ToolSettings], lang: str) -> str:
    """Explains the inline format."""
    lines = [_HOW_TO_CALL.get(lang, _HOW_TO_CALL["en"])]
    for number, settings in enumerate(tools):
        tool = load_tool(settings.name)
        named = f"{settings.called}({', '.join(map(str, tool.signature.parameters.values()))})"
        if settings.name == "calculator":
            named = 'calculator("12*34")' if number else "12*34"
        lines.append(f"<<{named}= {tool.description}".strip())
    return "\n".join(lines)
