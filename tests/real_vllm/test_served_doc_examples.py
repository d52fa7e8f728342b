"""The manual's examples that need a server run against stock vLLM, in the order that each page gives them."""

import re
import shlex
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import openai
import pytest
from manual import (
    EXAMPLE_PAGES,
    NEEDS_A_SERVER,
    ROOT,
    blocks,
    environment,
    run,
    shell_examples,
    write_users_files,
)
from thinking_model import chat

pytestmark = pytest.mark.vllm

KEYS = {"SYS3_API_KEYS": f"alice:{'k' * 48}", "KEY": "k" * 48}
UPSTREAM = r"http://(localhost|127\.0\.0\.1):8000/v1"
SERVING = ROOT / "docs/serving.md"


@contextmanager
def gateway(command, folder, port):
    """Yields the id of a reply that it has given."""
    process = subprocess.Popen(shlex.split(command), cwd=folder, env=environment(**KEYS))
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEYS["KEY"], max_retries=0)
    try:
        models = None
        while models is None:
            assert process.poll() is None, command
            time.sleep(0.2)
            with suppress(openai.APIConnectionError):
                models = client.models.list().data
        reply = client.chat.completions.create(model=models[0].id, messages=chat("hard"), temperature=0)
        assert reply.choices[0].message.content.strip() == "7"
        yield reply.id
    finally:
        process.terminate()
        process.wait()


def test_the_audit_and_serving_pages_run_as_printed(adapter_server, native_run, tmp_path):
    write_users_files(tmp_path, native_run)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    lines = [*shell_examples(ROOT / "docs/audit.md"), *shell_examples(SERVING)]
    reply_id = ""
    with ExitStack() as running:
        for line in lines:
            line = re.sub(UPSTREAM, str(adapter_server.base_url).rstrip("/"), line.replace("8080", str(port)))
            if line.startswith("sys3 serve"):
                running.close()
                reply_id = running.enter_context(gateway(line, tmp_path, port))
            else:
                run(line.replace("chatcmpl-...", reply_id), tmp_path, **KEYS)
    assert '"answer": "408"' in (tmp_path / "feedback.jsonl").read_text()

    def commands(examples):
        return {line.split()[1] for line in examples if NEEDS_A_SERVER.search(line)}

    assert commands(line for page in EXAMPLE_PAGES for line in shell_examples(page)) == commands(lines)


def test_the_official_client_asks_the_adapter(adapter_server):
    (code,) = blocks(SERVING, "python")
    names = {}
    exec(re.sub(UPSTREAM, str(adapter_server.base_url), code), names)
    assert names["reply"].model == "thrifty" and names["reply"].usage.completion_tokens
