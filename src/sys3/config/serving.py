"""The flags of `sys3 serve`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from sys3.core.settings import OneOrMore, Settings

UPSTREAM_KEY_VARIABLE = "SYS3_UPSTREAM_API_KEY"
DEFAULT_STATE_DIR = Path("sys3-state")


class ServeSettings(Settings):
    """Serve an adapter, an export or a router behind the OpenAI API, with a token budget per key and a log.

    Keys come from SYS3_API_KEYS (name:key,name:key), and the upstream's from SYS3_UPSTREAM_API_KEY. Both
    are read from the environment, or from the nearest .env file.
    """

    model: Path | None = None
    """An adapter's or an export's folder. With --upstream, only its manifest and estimates are used. With
    --router, the untrained model's folder."""
    router: Path | None = None
    """A folder where sys3 eval saved what it fitted, to put in front of the untrained model."""
    policy: str | None = None
    """With --router: router, router:hidden, stop, fixed:MODE or fixed:MODE@AT. Defaults to the report's choice."""
    upstream: str | None = None
    """The URL of a running vLLM server to use, instead of starting the model here."""
    served_model_name: str | None = None
    """The name that clients ask for. Defaults to the upstream's, or else to --model."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    allowed_hosts: Annotated[tuple[str, ...], OneOrMore] = ()
    """With no keys, the host names besides this machine's that a request's Host or Origin may hold."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes a free port."""
    state_dir: Path = DEFAULT_STATE_DIR
    """The folder of the ledger and the log."""
    target_tokens: PositiveFloat | None = None
    """Steer the price to this mean of tokens per request, for each key with no target of its own."""
    rho: float = Field(0.004, gt=0, lt=1)
    """The share of a key's saved or overspent tokens that is written off at each request, under --target_tokens.
    A larger share follows a shift in traffic sooner, with a less steady price."""
    think_or_answer: bool = False
    """After each reply, weigh answering against more samples. A request can choose otherwise."""
    trust_remote_code: bool = False
    """Run the Python functions that the model's modes name as tools. The built-in calculator needs no trust."""
    store_text: bool = True
    """Keep prompts and replies in the log."""
    keep_days: PositiveFloat | None = None
    """Prune steps older than this, at the start and every hour. Feedback is kept."""
    max_request_bytes: PositiveInt = 1 << 20
    """A larger request is refused."""
    max_messages: PositiveInt = 2048
    """A chat with more messages is refused."""
    reasoning_field: bool | None = None
    """Send thinking in a reply's `reasoning`, apart from its `content`, and count it in `usage`. By default it
    is on for a model in the native format, and where the upstream has a reasoning parser."""
    upstream_timeout: PositiveFloat = 600
    """Seconds of silence from vLLM after which a call has failed."""
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """What runs --model. auto is vLLM where it is installed."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The weights' type."""
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further flags of `vllm serve`, such as {max_model_len: 8192}."""

    @field_validator("upstream")
    @classmethod
    def _as_api_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give a URL such as http://127.0.0.1:8001/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError(f"the URL cannot hold a key or a query; set {UPSTREAM_KEY_VARIABLE}")
        return url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")

    @field_validator("vllm_kwargs")
    @classmethod
    def _not_the_gateways(cls, flags: dict[str, Any]) -> dict[str, Any]:
        flags = {key.replace("-", "_"): value for key, value in flags.items()}
        for key in flags.keys() & {"api_key", "hf_token"}:
            raise ValueError(
                f"'{key}' would show in the command line; use {UPSTREAM_KEY_VARIABLE} or HF_TOKEN"
            )
        for key in flags.keys() & {"host", "port", "uds", "model", "served_model_name", "chat_template"}:
            raise ValueError(f"'{key}' is set by the gateway")
        return flags

    @model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if self.policy and not self.router:
            raise ValueError("--policy needs --router.")
        if self.router and self.think_or_answer:
            raise ValueError("--think_or_answer needs an export's estimates, so it cannot go with --router.")
        if self.router and not self.upstream and not (self.model and self.model.is_dir()):
            raise ValueError("--router needs the untrained model: give --upstream URL or --model FOLDER.")
        if self.model is None and self.upstream is None:
            raise ValueError("give --model EXPORT_FOLDER, --upstream URL, or both.")
        for key in self.model_fields_set & {"engine", "dtype", "vllm_kwargs"} if self.upstream else ():
            raise ValueError(f"--{key} has no effect with --upstream, whose server is already running.")
        return self
