"""Teach a language model to decide how hard to think.

The public Python API is listed in docs/reference.md. Importing it never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sys3.pipeline.loaded import load
    from sys3.training.reward import reward

__all__ = ["load", "reward"]
_HOMES = {"load": "sys3.pipeline.loaded", "reward": "sys3.training.reward"}


def __getattr__(name: str) -> Any:
    """Every command and worker imports this package, so these two are loaded when they are first used."""
    if name not in _HOMES:
        raise AttributeError(f"module 'sys3' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
