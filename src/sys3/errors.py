"""The one error type for mistakes a user can fix, and how a program ends on it."""

import difflib
import errno
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

EXTRA_OF_PACKAGE = {
    **dict.fromkeys(
        ["torch", "transformers", "trl", "peft", "accelerate", "datasets", "safetensors"], "train"
    ),
    **dict.fromkeys(["starlette", "uvicorn", "prometheus_client"], "serve"),
    "vllm": "gpu",
}
# Libraries written in Rust or C++ report a full disk in error types of their own. The last two are torch's.
_OUT_OF_ROOM = re.compile(
    r"No space left on device|Disk quota exceeded|File too large|"
    r"PytorchStreamWriter failed writing|inline_container.cc:\d+\] \. unexpected pos"
)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class UserError(Exception):
    """Bad input, settings or environment. The message names the cause and the fix."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A " Did you mean ...?" to end a message with, or nothing when no name is close."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def printable(text: str) -> str:
    """With control characters as JSON escapes, so that a user's text cannot drive the terminal."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _explain(error: Exception) -> str | None:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRA_OF_PACKAGE:
        extra = EXTRA_OF_PACKAGE[error.name]
        return f"this needs {error.name}. In the sys3 checkout, run: pip install '.[{extra}]'"
    out_of_room = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if out_of_room or _OUT_OF_ROOM.search(str(error)):
        return "the disk is full. Finished work is kept: free some space and run the same command again."
    if isinstance(error, MemoryError):
        return "this machine ran out of memory. Finished work is kept: free some, or use a smaller input."
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return None


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn a user's mistake into one message and exit status 2. Bugs keep their traceback."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:
        raise SystemExit(141) from None
    except Exception as error:
        message = _explain(error)
        if message is None:
            raise
        print(f"sys3: error: {printable(message)}", file=sys.stderr)
        raise SystemExit(2) from None
