"""Which model generates replies, and where. A server's key comes from OPENAI_API_KEY alone."""

import datetime
import os
from typing import Any, Literal
from urllib.parse import urlsplit

from dotenv import dotenv_values, find_dotenv
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from sys3.core.modes import Sampling
from sys3.core.settings import Settings
from sys3.errors import UserError


def environment(name: str) -> str | None:
    """A variable of the environment, or else of the nearest .env file."""
    try:
        value = os.environ.get(name) or dotenv_values(find_dotenv(usecwd=True), encoding="utf-8-sig").get(
            name
        )
    except UnicodeDecodeError:
        raise UserError(f"{find_dotenv(usecwd=True)} is not UTF-8 text. Save it as UTF-8.") from None
    return (value or "").strip() or None


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must look like http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "must hold no password or query, as it is logged. "
            "Put the key in OPENAI_API_KEY, or a judge's in SYS3_JUDGE_API_KEY"
        )
    return url


class HttpSettings(Settings):
    base_url: str | None = None
    """An OpenAI-compatible URL. Defaults to OPENAI_BASE_URL."""
    max_concurrency: PositiveInt = 16
    """Calls to the server in flight at once."""
    request_timeout: PositiveFloat = 600.0
    """Seconds that one call may take. It is then tried again as a stream, which only silence can time out."""
    max_retries: NonNegativeInt = 8
    """Further tries of a call after a 429, a server error, a dropped connection or a timeout."""
    plain_api: bool = False
    """Send only the fields of OpenAI's own API, for servers that reject vLLM's."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """What the server calls the token cap. OpenAI's reasoning models need max_completion_tokens."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Further fields of every call. A null value leaves that field out."""

    @field_validator("base_url")
    @classmethod
    def _usable_url(cls, url: str | None) -> str | None:
        return url if url is None else check_url(url)


class EngineSettings(HttpSettings, Sampling):
    model_name_or_path: str | None = None
    """The base model: a Hub name or a folder, or an export to train again. For the openai engine, the name
    it is served under."""
    base_model: str | None = None
    """Where an adapter's base model is, if not at the name or path that the adapter records."""
    quantised_model: str | None = None
    """A quantised copy of the base model, if that is what you serve. The vllm engine then collects with it and
    scores adapters on it, while training uses the full weights."""
    prompt_date: datetime.date | None = None
    """The date that a chat template writes into prompts. A run keeps its first day's, so midnight changes none."""
    engine: Literal["transformers", "vllm", "openai"] = "transformers"
    """What generates replies in collection and evaluation."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The weights' type. auto is bfloat16 on a GPU that has it, else float32."""
    attn_implementation: str = "sdpa"
    """The attention back end of transformers."""
    trust_remote_code: bool = False
    """Run the model repository's own code."""
    max_prompt_tokens: PositiveInt = 2048
    """A longer prompt is refused before any work; none is ever cut."""
    generate_batch_size: PositiveInt = 32
    """Sequences that the transformers engine decodes at once."""
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of vllm.LLM for collection and evaluation. enforce_eager and block_size also apply in
    training."""
