"""What run folders of earlier releases need, so that they open and nothing in them is redone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sys3.core.modes import Mode
from sys3.core.storage import sampled_digest

_KEYS_ADDED_LATER = {
    "reply_format": "tagged",
    "group_by_template": False,
    "anchor_share": 0,
    "split_ignores_passages": False,
}
"""How releases that lacked each key behaved. Today's defaults would have a stored run split or trained again."""
KEYS_THAT_A_RUN_KEEPS = ("group_by_template", "split_ignores_passages", "anchor_share", "replayed_in_sft")
"""A recipe that does not name these takes them from the run that is already in its folder."""
FORMER_ESTIMATES_FILE = "sys3_estimates.json"
"""In the exports of earlier releases, and part of their identity."""


def upgraded_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's own config.yaml, with the keys that its release did not have, and without retired ones."""
    config: dict[str, Any] = _KEYS_ADDED_LATER | dict(stored)
    share, sources = config.pop("replay_share", 0), config.pop("replay_data", [])
    if share:
        files = [Path(s["path"] if isinstance(s, Mapping) else s).expanduser() for s in sources]
        config["replayed_in_sft"] = [share, *(sampled_digest(f) if f.is_file() else f.name for f in files)]
    return config


def mode_fingerprint(mode: Mode) -> Any:
    """What a mode's rollouts depend on. A mode that an earlier release could express is written as that did."""
    if mode.needs_rollout or mode.native:
        return mode.model_dump(mode="json")
    later = [mode.budget, mode.cues, mode.sampling] if mode.budget or mode.sampling else []
    return mode.name, mode.max_tokens, *later
