"""Prunes a trace beside a busy gateway, after killing the first three tries."""

import asyncio
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from bench_gateway import REGULATOR, bodies, gateway, instant_upstream, load

from sys3.serving.store import open_store

OLD_REQUESTS = 20_000


def megabytes(state):
    return sum(path.stat().st_size for path in state.iterdir()) / 1e6


def main(folder):
    state = folder / "state"
    REGULATOR.save(folder / "export")
    server = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=instant_upstream, args=(server,), daemon=True).start()
    upstream = f"http://127.0.0.1:{server.getsockname()[1]}/v1"
    with gateway(upstream, folder / "export", state) as (url, _), open_store(state) as store:
        long = bodies(1, False)[0] | {"messages": [{"role": "user", "content": "word " * 800}]}
        spent = asyncio.run(load(url, [long], 1))[1] * (1 + OLD_REQUESTS)
        steps = [entry.parsed() for entry in store.entries() if entry.request]
        with store.transaction():
            for _ in range(OLD_REQUESTS):
                request = f"chatcmpl-{uuid.uuid4().hex}"
                for step in steps:
                    store.append("bench", request, step)
        store.empty_log()
        size, waits = megabytes(state), []

        def serve_a_few():
            nonlocal spent
            seconds, tokens = asyncio.run(load(url, bodies(4, False), 4))
            waits.append(seconds)
            spent += tokens
            time.sleep(0.2)

        for _ in range(20):
            serve_a_few()
        usual, waits[:] = max(waits), []
        for killed in (True, True, True, False):
            start, cut = time.perf_counter(), store.baseline()[0]
            with subprocess.Popen([sys.executable, "-m", "sys3", "prune", state, "--keep_days=0"]) as prune:
                while prune.poll() is None:
                    serve_a_few()
                    if killed and store.baseline()[0] > cut:
                        prune.kill()
        assert (prune.returncode, store.account("bench").spent) == (0, spent)
        print(
            f"{size:.0f} MB to {megabytes(state):.1f} MB; the last try took {time.perf_counter() - start:.0f} s. "
            f"{4 * len(waits)} requests meanwhile, none failed; the slowest took {max(waits):.2f} s "
            f"({usual:.2f} s before)."
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
