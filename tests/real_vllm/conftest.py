import os

import pytest
from real_vllm.stock import stock_vllm


@pytest.fixture(scope="session")
def budget_server(budget_run):
    """A client of stock vLLM, which serves `budget_run`'s export. The tool flags are for stock's own replies."""
    tools = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    compact = "--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}'
    with stock_vllm(os.path.relpath(budget_run.parent / "run/export"), *tools, *compact) as client:
        yield client
