"""Finds a row's question, which may be a chat with tools and a schema, and its gold answer."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

from sys3.core.thinking import split_thinking
from sys3.grading import MAX_ANSWER_CHARACTERS, last_box, marked_answer
from sys3.grading.base import unpacked
from sys3.problems.rows import AmbiguousGold, BadCell, NoGold, Row, column_key, data_flag, whole_text
from sys3.types import Message, Problem, tool_call_text

MAX_QUESTION_CHARACTERS = 1_000_000

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model"], "assistant"),
    **dict.fromkeys(["tool", "function"], "tool"),
}


def verbatim(value: Any, column: str) -> str:
    """A cell as text with its padding, such as a program's indentation. A list or a mapping becomes JSON."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = whole_text(value, column)
    return value if text and isinstance(value, str) else text


def _content(content: Any, column: str, as_sent: bool) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise BadCell(f"'{column}' holds an image or another part that is not text")
        content = "\n".join(map(str, parts))
    text = whole_text(content, column)
    return content if as_sent and isinstance(content, str) else text


def _tool_call(call: Any, column: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadCell(f"a tool call in '{column}' has no name")
    written = {"name": function["name"], "arguments": verbatim(function.get("arguments") or {}, column)}
    return {"id": call.get("id") or "call_0", "type": "function", "function": written}


def as_turn(turn: Any, column: str, as_sent: bool = False) -> Message:
    """With `as_sent`, a logged turn also keeps its padding, its author's name and its reasoning."""
    if not isinstance(turn, dict):
        raise BadCell(f"each turn in '{column}' must be an object with a role and a content")
    fields = {str(key).strip().lower(): value for key, value in turn.items()}
    written_role = str(fields.get("role") or fields.get("from")).strip().lower()
    if not (role := _ROLES.get(written_role)):
        raise BadCell(f"'{column}' holds the role {written_role[:40]!r}, not system, user, assistant or tool")
    calls = fields.get("tool_calls") or fields.get("function_call")
    content = fields.get("content", fields.get("value"))
    if content is None and not calls and not (as_sent and role == "assistant"):
        raise BadCell(f"a {role} turn in '{column}' has no content")
    if role == "tool" and isinstance(content, dict):
        content = verbatim(content, column)
    message: dict[str, Any] = {"role": role, "content": _content(content, column, as_sent)}
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, column) for call in calls]
    if as_sent or role == "tool":
        for key in ("tool_call_id", "name", "reasoning", "reasoning_content"):
            if fields.get(key) and isinstance(fields[key], str):
                message[key] = fields[key]
    return cast(Message, message)


def as_turns(value: Any, column: str, as_sent: bool = False) -> list[Message]:
    """Empty if the cell is not a chat."""
    turns = unpacked(value)
    if not (isinstance(turns, list) and turns and isinstance(turns[0], dict)):
        return []
    if {"role", "from"}.isdisjoint(str(key).strip().lower() for key in turns[0]):
        return []
    return [as_turn(turn, column, as_sent) for turn in turns]


def reply_text(turn: Message) -> str:
    """An assistant's turn with its tool calls written out, as every stored reply has them."""
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    calls = [tool_call_text(function["name"], unpacked(function["arguments"])) for function in functions]
    return "\n".join(filter(None, [turn["content"], *calls]))


def as_chat(turns: list[Message], column: str, as_sent: bool = False, **other_fields: Any) -> Problem:
    """A problem with no id yet. The last user turn is its question, and a closing assistant turn its answer."""
    roles = [turn["role"] for turn in turns]
    if "user" not in roles:
        raise BadCell(f"the chat in '{column}' has no user turn")
    if "tool" in roles and not as_sent and not any("tool_calls" in turn for turn in turns):
        raise BadCell(f"the chat in '{column}' has a tool's result, but no call")
    last = len(roles) - 1 - roles[::-1].index("user")
    tool_turns = turns[last + 1 :]
    reply = reply_text(tool_turns.pop()) if roles[-1] == "assistant" else ""
    if tool_turns and tool_turns[-1]["role"] != "tool" and not as_sent:
        raise BadCell(f"only tool calls, their results and one reply may follow the question in '{column}'")
    first = next(index for index, role in enumerate(roles) if role != "system")
    system = "\n\n".join(turn["content"] for turn in turns[:first])
    return Problem(
        id="",
        question=turns[last]["content"],
        answer=reply,
        system=(system if as_sent else system.strip()) or None,
        history=tuple(turns[first:last]),
        tool_turns=tuple(tool_turns),
        **other_fields,
    )


def check_length(problem: Problem) -> None:
    turns = problem.history + problem.tool_turns
    if len(problem.question) + sum(len(turn["content"]) for turn in turns) > MAX_QUESTION_CHARACTERS:
        raise BadCell(f"the question is longer than the limit of {MAX_QUESTION_CHARACTERS:,} characters")


def as_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Function definitions in OpenAI's shape. Empty for a cell that holds none, such as a list of names."""
    listed = unpacked(value)
    if not (isinstance(listed, list) and all(isinstance(tool, dict) for tool in listed)):
        return ()
    tools = []
    for tool in listed:
        bare = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
        function = tool.get("function") or bare
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadCell("a tool is not a function with a name")
        tools.append({"type": "function", "function": function})
    return tuple(tools)


def as_response_format(value: Any) -> Mapping[str, Any] | None:
    """A response format in OpenAI's shape, which may be given as a bare JSON schema. None for plain text."""
    given = unpacked(value)
    if not isinstance(given, dict) or not given or given.get("type") == "text":
        return None
    if given.get("type") in ("json_schema", "json_object", "structural_tag"):
        return given
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": given}}


PLAIN_QUESTION_COLUMNS = ("question", "problem", "prompt", "câu hỏi", "đề bài")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_RARER_COLUMNS = ("sQuestion", "instruction", "input", "query", "user_input", "text", "sentence")
QUESTION_COLUMNS = ("question.stem", *PLAIN_QUESTION_COLUMNS, *_CHAT_COLUMNS, *_RARER_COLUMNS)
CONTEXT_COLUMNS = ("context", "passage")


def missing(row: Row, what: str, columns: Sequence[str]) -> BadCell:
    """The error for a row that has no question, or no answer, in any of the columns."""
    if row.find(*columns):
        return BadCell(f"the {what} is empty")
    return BadCell(
        f"there is no {what}; the row has: {', '.join(row.cells)[:200]}. "
        f"Name its column with {data_flag(f'{what}: COLUMN')}"
        + (", or set a task that needs none: code, judge or agreement" if what == "answer" else "")
    )


def _chat_at(row: Row, path: str) -> Problem:
    value = row.use(path)
    if turns := as_turns(value, path):
        return as_chat(turns, path)
    if isinstance(value, dict):
        inner = re.sub(r"\W", "", str(next(iter(value), "")))
        raise BadCell(
            f"'{path}' holds an object with the keys {list(value)[:10]}. "
            f"Name the text in it, as in {data_flag(f'question: {path}.{inner}')}"
        )
    if path in _CHAT_COLUMNS and value:
        raise BadCell(f"'{path}' must be a list of turns, each with a role and a content")
    return Problem(id="", question="" if value == [] else whole_text(value, path), answer="")


def _with_other_parts(row: Row, path: str, question: str) -> str:
    """Adds the columns that usually belong to the question at `path`: a body, an input and a context."""
    question = " ".join(filter(None, [row.text("body"), question]))
    if path == "instruction":
        question = "\n\n".join(filter(None, [question, row.text("input")]))
    for column, value in reversed(row.find(*CONTEXT_COLUMNS).items()):
        paragraphs = value if isinstance(value, list) else [value]
        if all(isinstance(each, str) for each in paragraphs):
            row.use(column)
            context = "\n\n".join(filter(None, (whole_text(each, column) for each in paragraphs)))
            question = question if context in question else f"{context}\n\n{question}"
    return question


def read_question(row: Row, named: Sequence[str]) -> Problem:
    """The row's chat, as `as_chat` gives it, from the columns that the user named or else the usual ones."""
    question = ""
    for path in named or row.find(*QUESTION_COLUMNS):
        chat = _chat_at(row, path)
        question = " ".join(filter(None, [question, chat.question]))
        if question and not named:
            question = _with_other_parts(row, path, question)
            break
    if not question:
        raise missing(row, "question", named or QUESTION_COLUMNS)
    history, system = chat.history, chat.system
    if earlier := as_turns(row.find("history").get("history"), "history"):
        row.use("history")
        joined = as_chat([*earlier, *history, {"role": "user", "content": question}], "history")
        history, system = joined.history, system or joined.system
    tool_turns = tuple(as_turns(row.take("tool_turns"), "tool_turns")) or chat.tool_turns
    chat = replace(chat, question=question, history=history, system=system, tool_turns=tool_turns)
    check_length(chat)
    return chat


PLAIN_GOLD_COLUMNS = ("final_answer", "answer", "đáp án", "đáp số", "target", "solution")
_KEY_COLUMNS = ("answer_key", "correct_answer", "right_answer", "đáp án đúng")
_OTHER_COLUMNS = (
    *("reward_model.ground_truth", "ground_truth", "gold", "lSolutions", "answers"),
    *("reference", "reference_answer", "expected_answer", "ideal"),
)
_PICK_COLUMNS = ("correct", "correct_option", "answer_index", "answer_idx", "label")
_REFERENCE_COLUMNS = (*PLAIN_GOLD_COLUMNS, *_KEY_COLUMNS, *_OTHER_COLUMNS)
# Beside options, `solution` is the explanation, so it comes last.
_CHOICE_COLUMNS = (*PLAIN_GOLD_COLUMNS[:-1], *_KEY_COLUMNS, *_PICK_COLUMNS, *_OTHER_COLUMNS, "solution")
_COLUMNS_OF_TASK = {"choice": _CHOICE_COLUMNS, "sql": ("queries", "sql", "query", *_REFERENCE_COLUMNS)}
_REPLY_COLUMNS = ("output", "completion")
"""These hold a gold in a training set, but a model's reply in the results of an evaluation."""
_CLASS_COLUMNS = ("label", "category", "intent", "class", "sentiment")
ANSWER_COLUMNS = (*_CHOICE_COLUMNS, *_REPLY_COLUMNS)
_GOLD_KEYS = {column_key(path.split(".")[0]) for path in _CHOICE_COLUMNS} - {"label"}
"""An outcome table's `label` is more often a feature than a gold."""
_GOLD_NOUN = "(?:answer|output|label|response|result|completion|value|class|category|sql|json)"
_TRUTH_COLUMN = re.compile(
    rf"(?:expected|groundtruth|truth|gold|golden|gt){_GOLD_NOUN}?|ytrue"
    rf"|(?:correct|right|true|reference|target|ideal|desired){_GOLD_NOUN}"
)
_RATING_COLUMN = re.compile(
    r"(?:user|human|is)?(?:rating|feedback|score|thumbs?(?:up)?|vote|correct|liked|accepted|reward|passed|helpful)"
)
_BAD_RATING = re.compile(r"false|no|0|-1|(?:thumbs?.?)?down|bad|negative|wrong|incorrect|dislike|rejected|👎")
_RATING = re.compile(rf"{_BAD_RATING.pattern}|true|yes|1|(?:thumbs?.?)?up|good|correct|like|accepted|👍")
_GOLD_LINE = re.compile(r"####[ \t]*([^\n#]{1,200})\Z")
LAST_TURN = "the last turn"


class Gold(NamedTuple):
    """A row's right answer, as the file has it."""

    column: str = LAST_TURN
    cell: Any = None

    @property
    def may_be_a_reply(self) -> bool:
        return self.column in (*_REPLY_COLUMNS, LAST_TURN)

    @property
    def text(self) -> str:
        return verbatim(self.cell, self.column)


@lru_cache(maxsize=1024)
def holds_gold(column: str) -> bool:
    """Whether a column gives the answer away, so that a policy must not see it."""
    key = column_key(column)
    return column == "chain_of_thought" or key in _GOLD_KEYS or bool(_TRUTH_COLUMN.fullmatch(key))


def ratings(row: Row) -> dict[str, Any]:
    """The cells that say how good a reply was."""
    return {
        column: cell for column, cell in row.cells.items() if _RATING_COLUMN.fullmatch(column_key(column))
    }


def truth_columns(row: Row) -> list[str]:
    """The filled columns with names such as ground_truth. Beside one, `answer` is what a model said."""
    answer = row.cells.get("answer")

    def is_an_answer(cell: Any) -> bool:
        if isinstance(cell, bool):  # Beside an answer that is not a yes or a no, this is a mere flag.
            return answer is None or bool(_RATING.fullmatch(str(answer).strip().lower()))
        return cell not in (None, "", []) and not (isinstance(cell, list) and len(cell) > 1)

    return [column for column in _named_like_truth(row) if is_an_answer(row.cells[column])]


def _named_like_truth(row: Row) -> list[str]:
    return [column for column in row.cells if _TRUTH_COLUMN.fullmatch(column_key(column))]


def _label_column(row: Row) -> str | None:
    """Beside a question, `category` is its topic. Only beside a bare text is it what the model should say."""
    found = row.find(*_CLASS_COLUMNS) if row.find("text", "sentence") else row.find("label")
    return next((column for column, cell in found.items() if cell not in (None, "")), None)


def first_gold(row: Row, columns: Sequence[str], reply: str = "") -> Gold:
    """The first of the columns that the row has, or else `reply`, a chat's closing turn.

    That column counts even if it is empty, since a solution or a model's reply must not stand in for it.
    """
    found = (Gold(column, cell) for column, cell in row.find(*columns).items())
    return next(found, Gold(LAST_TURN, reply))


def find_gold(row: Row, named: str | None, task: str, reply: str = "") -> Gold:
    """The gold in the column that the user named, or else in the column that is usual for the task."""
    usual = [*truth_columns(row), *_COLUMNS_OF_TASK.get(task, _REFERENCE_COLUMNS), *_named_like_truth(row)]
    usual.append((task == "answer" and _label_column(row)) or "output")
    if not reply and task not in ("code", "judge", "agreement"):
        usual.append("completion")
    if task == "sql" and row.find("query") and row.is_used("query"):
        usual.remove("query")
    column, cell = Gold(named, row.required(named)) if named else first_gold(row, usual, reply)
    if column == "completion" and (turns := as_turns(cell, column)):  # as in TRL's data sets
        cell = reply_text(turns[-1])
    if isinstance(cell, list) and len(cell) < 2 and task not in ("json", "tool_call"):
        cell = next(iter(cell), None)
    return Gold(column, cell)


def check_gold(row: Row, gold: Gold, task: str, reply: str = "") -> None:
    """Refuses a gold that the rest of its row shows may be a model's reply, or a rating of one."""
    if task == "answer" and gold.column == _label_column(row):
        label, replies = gold.text.strip(), row.find(*_REPLY_COLUMNS) | ({LAST_TURN: reply} if reply else {})
        if _RATING.fullmatch(label.lower()):
            replies |= row.find("response", "reply", "generation")
        for column, cell in replies.items():
            text = without_thinking(verbatim(cell, column))
            if not re.search(rf"(?<!\w){re.escape(label)}(?!\w)", text, re.IGNORECASE):
                path = "messages.-1.content" if column == LAST_TURN else column
                raise AmbiguousGold(
                    f"'{gold.column}' is {label[:40]!r}, but {column} says {text[:40]!r}. If '{gold.column}' is the "
                    f"right answer, use {data_flag(f'answer: {gold.column}')}. If it rates the reply, remove "
                    f"the rows with a bad rating, and use {data_flag(f'answer: {path}')}"
                )
    if gold.may_be_a_reply and gold.text:
        for column, rating in (ratings(row) | ({} if task == "answer" else row.find("label"))).items():
            if _BAD_RATING.fullmatch(str(rating).strip().lower().removesuffix(".0")):
                raise NoGold(f"'{column}' is {rating}, so {gold.column} is not a right answer")
    if gold.column in _REPLY_COLUMNS and (signs := row.find("usage", "finish_reason", "model")):
        raise AmbiguousGold(
            f"'{gold.column}' stands beside '{next(iter(signs))}', so it looks like a model's reply. If it is "
            f"right, use {data_flag(f'answer: {gold.column}')}. If not, set task: agreement"
        )


def without_thinking(gold: str) -> str:
    """A gold that a thinking model wrote, without the thinking, where it may have tried other answers."""
    parts = split_thinking(gold)
    if parts.still_thinking:
        raise NoGold("the answer's thinking never ends")
    return gold if parts.answer == gold else parts.answer.strip()


def gold_answer(cell: str, lang: str) -> str:
    """The answer, taken out of the worked solution if the cell holds one."""
    cell = without_thinking(cell)
    if marked := _GOLD_LINE.search(cell):
        return marked[1].strip()
    if box := last_box(cell):
        return box.content
    answer = marked_answer(cell, lang) or cell
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise BadCell(
            f"the answer is longer than the limit of {MAX_ANSWER_CHARACTERS:,} characters. "
            "Mark its result with #### or \\boxed{}, or set a custom grader"
        )
    return answer
