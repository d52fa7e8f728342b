"""Starts the gateway: the cheap checks first, then the model, then the HTTP server."""

import gc
import ipaddress
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import uvicorn

from sys3.config.engine import EngineSettings, environment
from sys3.config.serving import UPSTREAM_KEY_VARIABLE, ServeSettings
from sys3.core.manifest import Manifest
from sys3.core.processes import start_child
from sys3.core.progress import note, warn
from sys3.core.storage import locked, model_identity
from sys3.core.tools import tool_schema
from sys3.engines.client import CallFailed, Client, run_and_close
from sys3.engines.local import adapter_in, load_model_config
from sys3.errors import UserError
from sys3.policies.features import DIALECT
from sys3.serving.app import create_app
from sys3.serving.episode import Rules
from sys3.serving.estimates import ESTIMATES_FILE, Estimates
from sys3.serving.gateway import Gateway
from sys3.serving.ledger import KEYS_VARIABLE, Keys
from sys3.serving.protocol import ServerInfo, engine_error
from sys3.serving.replay import close_abandoned
from sys3.serving.routing import Routing
from sys3.serving.steps import GRADER_VERSION, Setup
from sys3.serving.store import Store, open_store
from sys3.serving.upstream import ADAPTER_NAME, LocalEngine, Upstream, find_export, find_untrained, vllm_child


def load_rules(settings: ServeSettings, folder: Path, routing: Routing | None) -> Rules:
    manifest = routing.manifest if routing else Manifest.load(folder)
    estimates = None if routing else Estimates.load(folder)
    if settings.think_or_answer and estimates is None:
        raise UserError(f"--think_or_answer needs {folder / ESTIMATES_FILE}. Run sys3 eval on its run.")
    if settings.think_or_answer and estimates and not estimates.of_trained_model:
        warn(f"{folder} has estimates of its base model. Run sys3 eval on its run to replace them.")
    if settings.target_tokens and len(manifest.prices) == 1:
        raise UserError(f"--target_tokens steers the price, but {settings.router or folder} has only one.")
    manifest.require_trusted_tools(settings.trust_remote_code)
    tools = [tool for mode in manifest.modes for step in mode.each_step for tool in step.tools]
    setup = Setup(
        model_version=routing.version if routing else model_identity(str(folder)),
        manifest=manifest,
        estimates=estimates,
        rho=settings.rho,
        target_tokens=settings.target_tokens,
        # This loads the tools, so a broken one stops the start.
        tool_schemas={tool.name: tool_schema(tool)["function"]["parameters"] for tool in tools},
        route=routing.route if routing else None,
        grader_version=GRADER_VERSION,
    )
    return Rules(setup)


def _bind(host: str, port: int) -> socket.socket:
    """The port is taken before the model loads, so that a busy one is reported at once."""
    try:
        family, kind, proto, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, proto)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None
    return listener


def _keep_pruning(state_dir: Path, keep_days: float) -> None:
    """Runs `sys3 prune` at intervals. It runs as a child process, because a thread would slow every request."""
    command = [sys.executable, "-m", "sys3", "prune", f"--state_dir={state_dir}", f"--keep_days={keep_days}"]
    while True:
        try:
            start_child(command, stdout=subprocess.DEVNULL).wait()
        except OSError as error:
            warn(f"pruning could not start: {error}.")
        time.sleep(min(3600, max(5, keep_days * 86_400)))


def _open_state(stack: ExitStack, settings: ServeSettings, keys: Keys) -> Store:
    stack.enter_context(locked(settings.state_dir, "gateway"))
    store = stack.enter_context(open_store(settings.state_dir, create=True))
    store.upgrade()
    if closed := close_abandoned(store):
        note(f"Closed {closed} requests that the last run left open.")
    if settings.keep_days:
        pruning = partial(_keep_pruning, settings.state_dir, settings.keep_days)
        threading.Thread(target=pruning, daemon=True).start()
    for name in keys.names:
        if not store.account(name).budget:
            warn(f"the key '{name}' has no budget. Run: sys3 budget grant {name} TOKENS")
    return store


def _local_engine(settings: ServeSettings, folder: Path, rules: Rules) -> LocalEngine:
    from sys3.engines.transformers import TransformersEngine

    if settings.vllm_kwargs:
        warn("--vllm_kwargs has no effect on the transformers engine.")
    note("Using the transformers engine, which streams a reply in one piece.")
    engine = EngineSettings(model_name_or_path=str(folder), dtype=settings.dtype, **rules.sampling)
    context = getattr(load_model_config(folder, engine), "max_position_embeddings", 0)
    if (room := context - rules.manifest.max_reply_tokens) > 0:
        engine = engine.model_copy(update={"max_prompt_tokens": room})
    return LocalEngine(TransformersEngine.load(engine))


def _open_upstream(
    stack: ExitStack, settings: ServeSettings, name: str, folder: Path, rules: Rules, routing: Routing | None
) -> Upstream:
    """Connects to --upstream. Without one, it starts vLLM, or else loads the model with transformers."""
    url, key = settings.upstream, environment(UPSTREAM_KEY_VARIABLE) or ""
    if not url:
        has_vllm = find_spec("vllm") is not None
        if settings.engine == "vllm" and not has_vllm:
            raise ModuleNotFoundError(name="vllm")
        if settings.engine == "transformers" or not has_vllm:
            return Upstream(_local_engine(settings, folder, rules))
        key = key or secrets.token_urlsafe()
        url = stack.enter_context(vllm_child(folder, key, {"dtype": settings.dtype, **settings.vllm_kwargs}))
        name = ADAPTER_NAME if adapter_in(folder) else str(folder.absolute())
    plain = EngineSettings(model_name_or_path=name, request_timeout=settings.upstream_timeout)
    dialect = routing.solver.model_dump(include=DIALECT) if routing else {}
    own = plain.model_copy(update=rules.sampling | dialect)
    others = Client(url, key, plain, strict=False) if settings.upstream and not rules.mode_tokens else None
    return Upstream(Client(url, key, own, strict=False), others)


def serve(settings: ServeSettings) -> None:
    keys, upstream_key = Keys(environment(KEYS_VARIABLE)), environment(UPSTREAM_KEY_VARIABLE) or ""
    routing = Routing(settings.router, settings) if settings.router else None
    if routing:
        name, folder = find_untrained(settings, upstream_key, routing.solver.model_name_or_path)
    else:
        name, folder = find_export(settings, upstream_key)
    rules = load_rules(settings, folder, routing)
    if rules.mode_tokens and "reasoning_parser" in settings.vllm_kwargs:
        raise UserError("vllm_kwargs: 'reasoning_parser' would hide this model's mode token.")

    with ExitStack() as stack:
        # uvicorn raises SIGTERM again once it has stopped, which by default would skip this clean-up.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)))
        listener = stack.enter_context(_bind(settings.host, settings.port))
        host, port = listener.getsockname()[:2]
        if not keys.names:
            tell = note if ipaddress.ip_address(host).is_loopback else warn
            tell(f"{KEYS_VARIABLE} is not set: anyone who can reach {host} is served, with no budget.")
        store = _open_state(stack, settings, keys)

        if routing:
            routing.warm_up()
        upstream = _open_upstream(stack, settings, name, folder, rules, routing)
        manifest = rules.manifest
        modes = [*manifest.modes, *(routing.probe_modes if routing else ())]
        try:
            run_and_close(upstream.engine, upstream.prepare(modes, manifest.task))
        except CallFailed as error:
            raise UserError(str(engine_error(error.failure))) from None
        reasoning_field = settings.reasoning_field
        if reasoning_field is None:
            reasoning_field = upstream.has_reasoning_parser or manifest.is_native
        name = settings.served_model_name or name
        server = ServerInfo(rules, name, settings, reasoning_field, upstream.engine.honours)

        app = create_app(Gateway(rules, store, upstream, settings.store_text, routing), keys, server)
        # The store is the record of requests. An access log would also keep any key that was put in a URL.
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=30)
        listener.listen(config.backlog)
        note(f"Serving '{name}'; the ledger and the log are in {settings.state_dir}.")
        print(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
        gc.freeze()  # Otherwise every full collection walks all that start-up imported.
        uvicorn.Server(config).run([listener])
