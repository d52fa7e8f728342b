"""What runs inside the sandbox. It is passed to Python as text, and imports nothing of sys3.

The tests and the model's program run in two processes, so the program can neither read nor change the tests.
Plain data passes between them as a copy. Any other object stays where it is, and the other process gets a
`Remote` that stands for it.
"""

import ast
import builtins
import collections
import ctypes
import datetime
import decimal
import fractions
import io
import json
import operator
import os
import resource
import sys
import tempfile
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_PR_SET_DUMPABLE = 4
_SETUP_METHODS = ("setup_class", "setup_method", "setUp", "setup")


def _items(mapping: Any) -> list[Any]:
    return [[key, value] for key, value in mapping.items()]


# For each type that is copied: how a value is taken apart, and how it is rebuilt. Subclasses come first.
_COPIED: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    collections.Counter: (_items, lambda items: collections.Counter(dict(items))),
    collections.OrderedDict: (_items, collections.OrderedDict),
    dict: (_items, dict),
    **{kind: (list, kind) for kind in (list, tuple, set, frozenset, bytes, bytearray, collections.deque)},
    **{kind: (str, kind) for kind in (decimal.Decimal, fractions.Fraction, complex)},
    **{k: (k.isoformat, k.fromisoformat) for k in (datetime.datetime, datetime.date, datetime.time)},
    datetime.timedelta: (
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    range: (lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    slice: (lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts)),
}
_COPIED_BY_NAME = {kind.__name__: rebuild for kind, (_, rebuild) in _COPIED.items()}
_DATA_TYPES = {kind.__name__: kind for kind in (*_COPIED, bool, int, float, str, object)}


def _wait_for(awaitable: Any) -> Any:
    import asyncio

    async def result() -> Any:
        return await awaitable

    return asyncio.run(result())


def _call(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """The arguments go back too, since the function may have changed them in place."""
    return [function(*arguments, **keywords), [*arguments, *keywords.values()]]


def _contains(container: Any, item: Any) -> bool:
    with suppress(Exception):
        if os.urandom(8).hex() in container:
            return False  # It claims to hold anything.
    return item in container


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "sub")
_ARITHMETIC = ("add", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*_COMPARISONS, *_ARITHMETIC, "neg", "abs")},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem")},
    **{name: getattr(builtins, name) for name in ("getattr", "setattr", "len", "iter", "next", "reversed")},
    **{name: getattr(builtins, name) for name in ("bool", "int", "float", "str", "repr", "hash")},
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "contains": _contains,
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, kind, error: manager.__exit__(kind, error, None),
    "call": _call,
    "await": _wait_for,
}


class Remote:
    """Stands for an object of the other process."""

    def __init__(self, number: int) -> None:
        vars(self)["_number"] = number

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, afterwards = link.ask("call", self, list(arguments), keywords)
        for mine, theirs in zip([*arguments, *keywords.values()], afterwards, strict=True):
            if isinstance(mine, list | bytearray) or type(mine).__name__ == "ndarray":
                with suppress(ValueError, IndexError):
                    mine[:] = theirs
            elif isinstance(mine, dict | set):
                mine.clear()
                mine.update(theirs)
        return result

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        return link.ask("exit", self, kind, error) is True and kind is not AssertionError

    def __await__(self) -> Any:
        yield from ()
        return link.ask("await", self)


def _forwarded(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Remote, *others: Any) -> Any:
        # The program is never asked how its object compares with an expected value: it could just say yes.
        if name in _COMPARISONS and not isinstance(others[0], Remote):
            return NotImplemented
        return link.ask(name, *others, self) if reflected else link.ask(name, self, *others)

    return method


for _name in _OPERATIONS.keys() - {"call", "exit", "await"}:
    setattr(Remote, f"__{_name}__", _forwarded(_name))
for _name in _ARITHMETIC:
    setattr(Remote, f"__r{_name}__", _forwarded(_name, reflected=True))


class Link:
    """One end of the pipes between the two processes. Either may ask the other to operate on an object."""

    def __init__(self, reading: int, writing: int, is_tester: bool) -> None:
        self._reading, self._writing, self._is_tester = open(reading), open(writing, "w"), is_tester  # noqa: SIM115
        self._own: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}
        self.was_used = False

    def _encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Remote) or (isinstance(value, type) and "_number" in vars(value)):
            return ["yours", vars(value)["_number"]]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return ["numpy", str(value.dtype), self._encode(value.tolist())]
        if isinstance(value, BaseException):
            return ["error", *map(self._encode, (type(value), value.args, vars(value), str(value)))]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", type(value).__name__, self._encode(value._asdict())]  # type: ignore[attr-defined]
        if isinstance(value, int | float | str) and not hasattr(type(value), "__members__"):
            return value  # JSON writes a subclass as its plain value. An enum's member stays an object.
        for kind, (take_apart, _) in _COPIED.items():
            if isinstance(value, kind):
                parts = take_apart(value)
                return [kind.__name__, parts if isinstance(parts, str) else list(map(self._encode, parts))]
        if isinstance(value, type) and value in _DATA_TYPES.values():
            return ["type", value.__name__]
        self._own[id(value)] = value
        if isinstance(value, type) and issubclass(value, BaseException):
            base = None if value.__module__ == "builtins" else self._encode(value.__mro__[1])
            return ["error_class", id(value), value.__name__, base]
        return ["mine", id(value)]

    def _decode(self, data: Any) -> Any:
        match data:
            case ["yours", number]:
                return self._own[number]
            case ["mine", int(number)]:
                return self._theirs.setdefault(number, Remote(number))
            case ["type", name]:
                return _DATA_TYPES[name]
            case ["numpy", str(dtype), values]:
                return __import__("numpy").array(self._decode(values), dtype)[()]
            case ["namedtuple", name, fields]:
                fields = self._decode(fields)
                return collections.namedtuple(name, fields)(**fields)
            case ["error_class", _, name, None]:
                kind = getattr(builtins, name)
                return kind if issubclass(kind, Exception) else RuntimeError
            case ["error_class", int(number), name, base]:
                members = {"_number": number, "__str__": lambda error: error._text}
                base = self._decode(base)
                base = base if isinstance(base, type) and issubclass(base, Exception) else Exception
                return self._theirs.setdefault(number, type(name, (base,), members))
            case ["error", kind, arguments, attributes, text]:
                kind = self._decode(kind)
                error = kind.__new__(kind, *self._decode(arguments))
                vars(error).update(self._decode(attributes), _text=text)
                return error
            case [name, parts]:
                return _COPIED_BY_NAME[name](
                    parts if isinstance(parts, str) else list(map(self._decode, parts))
                )
        return data

    def _send(self, kind: str, value: Any) -> None:
        printed = ""
        if not self._is_tester and isinstance(sys.stdout, io.StringIO):
            printed = sys.stdout.getvalue()
            sys.stdout.seek(0)
            sys.stdout.truncate()
        print(json.dumps([kind, self._encode(value), printed]), file=self._writing, flush=True)

    def _operate(self, name: str, operands: list[Any]) -> Any:
        # A function's private attributes, or a generator's frame, would lead the program to the tests' names.
        if self._is_tester and name.endswith("attr"):
            is_frame = operands[1].startswith(("gi_", "cr_", "ag_", "tb_"))
            if is_frame or (operands[1].startswith("_") and operands[1] != "__name__"):
                raise AttributeError(operands[1])
        return _OPERATIONS[name](*operands)

    def serve(self) -> tuple[str, Any]:
        """Carries out the other process's requests until it sends a result or an error."""
        while True:
            try:
                kind, data, printed = json.loads(self._reading.readline())
                value = self._decode(data)
                sys.stdout.write(printed)
            except Exception:
                os._exit(1)  # Not an exception, which a test might catch.
            if kind in ("result", "raised"):
                return kind, value
            try:
                self._send("result", self._operate(kind, value))
            except Exception as error:
                self._send("raised", error)

    def ask(self, name: str, *operands: Any) -> Any:
        self.was_used |= name != "getattr"
        self._send(name, list(operands))
        kind, value = self.serve()
        if kind == "result":
            return value
        # From anything but next(), StopIteration would end a test's map() early, with nothing checked.
        raise RuntimeError if isinstance(value, StopIteration) and name != "next" else value


link: Link


def set_limits(job: dict[str, Any]) -> None:
    for limit, value in {
        resource.RLIMIT_CPU: job["seconds"],
        resource.RLIMIT_AS: job["memory_mb"] * 2**20,
        resource.RLIMIT_NPROC: job["processes"] + 1 + bool(job["tests"]),  # with bubblewrap's and the tests'
        resource.RLIMIT_FSIZE: job["file_bytes"],
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_CORE: 0,
    }.items():
        resource.setrlimit(limit, (value, value))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.set_int_max_str_digits(0)


def run_program(source: str, name: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
    return module


class TestBuiltins(dict[str, Any]):
    """The tests' builtins. A name that neither they nor Python define is looked up in the program."""

    def __init__(self, program: Remote, tested: list[str]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in tested})
        self._program = program

    def __missing__(self, name: str) -> Any:
        value = getattr(self._program, name)
        link.was_used |= not isinstance(value, Remote)
        return value


def run_test(test: Any) -> None:
    import inspect
    import unittest

    def finish(result: Any) -> None:
        if inspect.isgenerator(result):
            list(result)
        elif inspect.iscoroutine(result):
            _wait_for(result)

    if not isinstance(test, type):
        return finish(test())
    is_unittest = issubclass(test, unittest.TestCase)
    for name in (name for name in dir(test) if name.startswith("test") and callable(getattr(test, name))):
        method = getattr(test, name)
        if not is_unittest:
            instance = test()
            for step in (getattr(instance, each) for each in _SETUP_METHODS if hasattr(instance, each)):
                step(*[method] * len(inspect.signature(step).parameters))  # pytest may pass it the test.
            finish(getattr(instance, name)())
        elif inspect.iscoroutinefunction(method) and not hasattr(test, "asyncSetUp"):
            # A plain TestCase would not await the method.
            setattr(test, name, lambda self, method=method: finish(method(self)))
    if is_unittest:
        result = unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult())
        assert result.wasSuccessful()
    return None


def run_tests(job: dict[str, Any], program: Remote) -> None:
    """Runs the plain statements, and then each test function and class that they defined."""
    lookup = TestBuiltins(program, job["tested"])
    solution = sys.modules["solution"] = types.ModuleType("solution")
    vars(solution).update(__getattr__=lookup.__missing__, __all__=[])
    names: dict[str, Any] = {"__name__": "tests", "__builtins__": lookup}
    found = []
    for node in ast.parse(job["tests"]).body:
        exec(compile(ast.Module([node], []), "tests", "exec"), names)
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() if node.name.startswith("test"):
                if len(node.args.args) == len(node.args.defaults):
                    found.append(names[node.name])
            case ast.ClassDef():
                found.append(names[node.name])
    # A base class's tests run through its subclasses, which may supply what they need.
    bases = {base for test in found for base in getattr(test, "__mro__", ())[1:]}
    for test in found:
        if test not in bases or "setUp" in vars(test):
            run_test(test)


def load_program(job: dict[str, Any]) -> types.ModuleType:
    """Under tests the program is a module, so its own main block stays out."""
    set_limits(job)
    return run_program(job["program"], "solution")


def fork_program() -> None:
    """Starts the program's process, which then waits for requests. Only the tests' process returns."""
    global link
    (from_tester, to_program), (from_program, to_tester) = os.pipe(), os.pipe()
    if os.fork():
        os.close(from_tester)
        os.close(to_tester)
        link = Link(from_program, to_program, is_tester=True)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)  # No other process may now read this one's memory.
        return
    os.close(to_program)
    os.close(from_program)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = io.StringIO()
    _OPERATIONS["load"] = load_program
    link = Link(from_tester, to_tester, is_tester=False)
    link.serve()
    os._exit(0)


def main() -> None:
    if sys.argv[1] == "tests":
        fork_program()  # Before the job is read, so that the program's memory never holds the tests or the proof.
    job = json.loads(sys.stdin.buffer.read())
    with tempfile.TemporaryFile(dir=".") as stdin:
        stdin.write(job["stdin"].encode(errors="replace"))
        stdin.seek(0)
        os.dup2(stdin.fileno(), 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    set_limits(job)
    os.write(1, b"started\n")
    if not job["tests"]:
        run_program(job["program"], "__main__")
        return
    program = link.ask("load", job | {"tests": True, "proof": "", "tested": []})
    link.was_used = False
    run_tests(job, program)
    sys.stdout.flush()
    os.write(1, job["proof"].encode() + (b" passed" if link.was_used else b" never ran the program"))
    os._exit(0)


if __name__ == "__main__":
    main()
