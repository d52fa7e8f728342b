"""The task `code`: the reply's Python program must pass all of the row's tests."""

import ast
import builtins
import os
import re
import secrets
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from sys3.config.data import TaskSettings
from sys3.errors import UserError
from sys3.grading.base import Attempt, TaskScorer, cell_of, code_blocks, named, unpacked
from sys3.grading.sandbox import Sandbox
from sys3.types import Failure, Problem

TEST_COLUMNS = ("tests", "test", "test_list", "test_cases", "unit_tests")
MOST_WORKERS = 8
_PYTHON = ("python", "python3", "py")
LONGEST_EXAMPLE_CALL = 300
_NAMES_THE_FUNCTION = r"\b{0}\(|`{0}\b|\b(?:class|function|named|called) {0}\b|\b(?=[a-z]*[_A-Z]){0}\b"
"""A plain word such as "sum" can occur in a question without naming the function."""
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Import = ast.Import | ast.ImportFrom
_RUN_BY_NAME = re.compile(r"(async)?(set_?up|tear_?down).*|runTest|__\w+__", re.IGNORECASE)


class Case(NamedTuple):
    stdin: str
    stdout: str


class Tests(NamedTuple):
    setup: str
    """Runs before the tests. The program may use its imports and definitions."""
    source: str
    """Python that uses the program's names."""
    cases: list[Case]


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value or "")


def tests_of(problem: Problem) -> Tests:
    cell = unpacked(cell_of(problem, *TEST_COLUMNS)) or []
    sources, cases = [], []
    for test in cell if isinstance(cell, list) else [cell]:
        if isinstance(test, str):
            sources.append(textwrap.dedent(test))
        elif isinstance(test, Mapping) and test.get("output") is not None:
            cases.append(Case("" if test.get("input") is None else str(test["input"]), str(test["output"])))
        else:
            raise UserError(f"{named(problem)}: a test must be Python text, or have an input and an output.")
    source, entry = "\n".join(sources), cell_of(problem, "entry_point")
    if entry and re.findall(r"(def )?\bcheck\(", source) == ["def "]:
        source += f"\ncheck({entry})"
    return Tests(_lines(unpacked(cell_of(problem, "test_setup_code", "test_imports"))), source, cases)


def _statements(source: str) -> list[ast.stmt]:
    """Empty for text that is not Python."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.parse(source).body
    return []


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def _names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in _walk(nodes) if isinstance(node, ast.Name)}


def _assigned(node: ast.AST) -> set[str]:
    return {
        name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
    }


def _free(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these statements read, without each one's own parameters and variables."""
    names = set()
    for node in nodes:
        parameters = {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}
        names |= _names_in([node]) - parameters - _assigned(node)
    return names


def _defined(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these statements bind, without those local to a function or class."""
    names = set()
    for node in nodes:
        if isinstance(node, _Function | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, _Import):
            names |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names |= _assigned(node)
    return names


def _tested_names(problem: Problem, tests: Sequence[ast.stmt]) -> set[str]:
    """The names that the tests expect of the program."""
    if entry := cell_of(problem, "entry_point"):
        return _names_in(_statements(str(entry)))
    own = _defined(node for node in _walk(tests) if getattr(node, "module", None) != "solution")
    if free := _free(tests) - own - set(vars(builtins)) - _modules_used(tests):
        return free
    # Tests that use only builtins must mean the program's version of one, as MBPP's do with sum(a, b).
    called = (node.func for node in _walk(tests) if isinstance(node, ast.Call))
    calls = [function.id for function in called if isinstance(function, ast.Name) and function.id not in own]
    return set() if "solution" in _defined(tests) else set(calls[-1:])


def _modules_used(tests: Sequence[ast.stmt]) -> set[str]:
    """Standard modules that the tests use as in math.isclose, perhaps with no import."""
    owners = (node.value for node in _walk(tests) if isinstance(node, ast.Attribute))
    return {owner.id for owner in owners if isinstance(owner, ast.Name)} & sys.stdlib_module_names


def question_with_call(problem: Problem) -> str:
    """The question, and an example call of each tested function that it does not name, as MBPP's do not."""
    tests = tests_of(problem)
    nodes, entry = _statements(f"{tests.setup}\n{tests.source}"), cell_of(problem, "entry_point")
    calls = {ast.unparse(node.func): node for node in reversed([*_walk(nodes)]) if isinstance(node, ast.Call)}
    unnamed = [
        ast.unparse(calls[name])[:LONGEST_EXAMPLE_CALL] if name in calls else name
        for name in sorted(_tested_names(problem, nodes))
        if (entry or name in calls)
        and not re.search(_NAMES_THE_FUNCTION.format(re.escape(name)), problem.question)
    ]
    return f"{problem.question}\n\nThe tests call: {', '.join(unnamed)}" if unnamed else problem.question


def _is_stub(node: ast.stmt) -> bool:
    return isinstance(node, _Function) and all(
        isinstance(inner, ast.Pass | ast.Raise) or isinstance(getattr(inner, "value", None), ast.Constant)
        for inner in node.body
        if not isinstance(inner, _Import)
    )


def _given_code(problem: Problem, tested: Collection[str]) -> list[ast.stmt]:
    """The imports in the question, and its helpers if it has a function to fill in, as HumanEval's do."""
    nodes = [node for block in code_blocks(problem.question, *_PYTHON) for node in _statements(block)]
    stubs = [node for node in nodes if _is_stub(node)]
    if to_write := tested if cell_of(problem, "entry_point") else _defined(stubs):
        return [node for node in nodes if _defined([node]).difference(to_write)]
    return [node for node in nodes if isinstance(node, _Import)]


def program_in(text: str, tested: Collection[str] = (), given: Sequence[ast.stmt] = ()) -> str:
    """The reply's last block that defines a tested name, with what it needs from other blocks and from `given`.

    So a later block replaces a draft, while a block that only shows or tests the program is not run.
    """
    blocks = code_blocks(text, *_PYTHON)
    name = "|".join(map(re.escape, tested)) or "(?!)"
    # What marks the program's block, strongest first. With none of these, it is the last block.
    signs = (
        rf"^(?:async def|def|class) +(?:{name})\b",
        rf"^(?:{name}) *=",
        r"input\(|stdin",
        r"^(?:def|class) ",
    )
    matches = ([n for n, code in enumerate(blocks) if re.search(sign, code, re.MULTILINE)] for sign in signs)
    place = next(filter(None, matches), [len(blocks) - 1])[-1]
    main = _statements(blocks[place])
    before = [*given, *(node for block in blocks[:place] for node in _statements(block))]
    after = [node for block in blocks[place + 1 :] for node in _statements(block)]
    chosen = [node for node in before if "*" in _defined([node])]
    # The latest definition of each missing name is added, and then whatever that one needs.
    while missing := ({*tested} | _free(main + chosen)) - _defined(main + chosen):
        if not (found := [node for node in before + after if _defined([node]) & missing]):
            break
        chosen.append(found[-1])
    nodes = [*(node for node in before if node in chosen), *main, *(node for node in after if node in chosen)]
    nodes.sort(key=lambda node: getattr(node, "module", None) != "__future__")
    with suppress(RecursionError):
        return "\n".join(map(ast.unparse, nodes)) if main and chosen else blocks[place]
    return blocks[place]


def _runnable(tests: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """With main blocks opened up, and without calls of a test runner, since the sandbox is the runner."""
    for node in tests:
        if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
            yield from _runnable(node.body)
        elif not (isinstance(node, ast.Expr | ast.Raise) and re.search(r"test\.main\(", ast.unparse(node))):
            yield node


def _never_called(tests: Sequence[ast.stmt]) -> str | None:
    """A function or method whose asserts would never run, so that any program would pass them."""
    used = _names_in(tests) | {node.attr for node in _walk(tests) if isinstance(node, ast.Attribute)}
    methods = [inner for node in tests if isinstance(node, ast.ClassDef) for inner in node.body]
    for node in _walk(tests):
        if isinstance(node, _Function) and "assert" in ast.unparse(node) and node.name not in used:
            required = len(node.args.args) - len(node.args.defaults) - (node in methods)
            is_test = node.name.startswith("test") and required <= 0 and node in (*tests, *methods)
            if not (is_test or (node in methods and _RUN_BY_NAME.fullmatch(node.name))):
                return node.name
    return None


def _printed(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]


class CodeScorer(TaskScorer):
    def __init__(self, settings: TaskSettings) -> None:
        super().__init__(settings)
        self._sandbox, self._is_checked = Sandbox(settings.code), False

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            tests = tests_of(problem)
            try:
                nodes = list(_runnable(ast.parse(f"{tests.setup}\n{tests.source}").body))
            except (SyntaxError, ValueError) as error:
                raise UserError(f"{named(problem)}: its tests are not Python: {error}.") from None
            if idle := _never_called(nodes):
                raise UserError(
                    f"{named(problem)}: nothing calls {idle}() in its tests. Call it, name it test_... with "
                    "no arguments, or give the row an entry_point for check()."
                )
            if re.search(r"patch\((?!.sys\.stdout)|patch\.object\(", tests.source):
                raise UserError(
                    f"{named(problem)}: its tests use mock.patch, which cannot reach the program's process. "
                    "Give the program its input as arguments, or as a test's input and output."
                )
            if not (re.search("assert|raise", tests.source) if tests.source else tests.cases):
                raise UserError(
                    f"{named(problem)} has no test that could fail. Give its row a 'tests' column of "
                    "asserts, or of inputs and outputs."
                )
        if not self._is_checked:
            self._sandbox.check()
            self._is_checked = True

    def needs_baseline(self, problem: Problem) -> bool:
        return False

    def verdict_inputs(self, problem: Problem) -> list[Any]:
        return [tests_of(problem), self.settings.code.shaping]

    def _passes_tests(
        self, program: str, nodes: Sequence[ast.stmt], tested: Collection[str]
    ) -> bool | Failure:
        imports = [f"import {module}" for module in sorted(_modules_used(nodes) - set(tested))]
        source = "\n".join([*imports, *map(ast.unparse, nodes)])
        # The tests' process prints it after the last test, so that leaving early with status 0 is no pass.
        proof = secrets.token_hex()
        output = self._sandbox.run(program, tests=source, tested=sorted(tested), proof=proof)
        if isinstance(output, Failure):
            return output
        if output is None or proof not in output:
            return False
        if f"{proof} passed" not in output:
            return Failure("none of the row's tests ran the program")
        return True

    def _score(self, attempt: Attempt) -> bool | Failure:
        problem, tests = attempt.problem, tests_of(attempt.problem)
        setup, source = _statements(tests.setup), list(_runnable(_statements(tests.source)))
        tested = _tested_names(problem, setup + source) if source else set()
        given = _given_code(problem, tested) + setup
        # A class exists once, in the program's process, so that both sides build the same objects.
        classes = [node for node in given if isinstance(node, ast.ClassDef)]
        program = program_in(attempt.text, tested | (_defined(classes) & _names_in(setup + source)), given)
        if tests.source:
            helpers = [node for node in given if node not in classes]
            if (passed := self._passes_tests(program, helpers + source, tested)) is not True:
                return passed
        for case in tests.cases:
            output = self._sandbox.run(program, stdin=case.stdin)
            if isinstance(output, Failure):
                return output
            if output is None or _printed(output) != _printed(case.stdout):
                return False
        return bool(tests.source or tests.cases)

    def scores(self, attempts: Sequence[Attempt]) -> list[bool | Failure]:
        with ThreadPoolExecutor(self.settings.code.workers or min(MOST_WORKERS, os.cpu_count() or 1)) as pool:
            return list(pool.map(self._score, attempts))
