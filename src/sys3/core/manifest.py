"""A manifest says what a trained model was taught: its modes, prices and sampling. It lies beside the weights."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sys3.core.modes import Mode, ModeSettings, Sampling
from sys3.core.reply_formats import chosen_mode
from sys3.core.settings import validate
from sys3.core.storage import read_json, require_intact, write_json
from sys3.core.tools import BUILT_IN_TOOLS
from sys3.errors import UserError

MANIFEST_FILE = "sys3.json"


def trained_folder(name: str | None) -> Path | None:
    """The folder that a model's name stands for, if sys3 trained that model."""
    folder = Path(name or "").expanduser()
    return folder if name and (folder / MANIFEST_FILE).is_file() else None


def require_no_mode_tokens(tokenizer: Any) -> None:
    """Refuses a trained model that has lost its manifest, and so would be taken for an untrained one."""
    if any(token.startswith("<mode:") for token in tokenizer.get_added_vocab()):
        raise UserError(
            f"model_name_or_path already has mode tokens, but is no folder with a {MANIFEST_FILE}. To train an export "
            "again, give its whole folder; `hf download NAME --local-dir FOLDER` fetches one from the Hub."
        )


class Manifest(ModeSettings, Sampling):
    prices: tuple[float, ...]
    """In ascending order."""
    headline_price: float
    task: str = "answer"
    """The commonest task in training. A served request names no task, and gets this task's cue."""

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST_FILE).is_file():
            raise UserError(f"{folder} has no {MANIFEST_FILE}, so it is not a model that sys3 trained.")
        require_intact(folder)
        return validate(cls, read_json(folder / MANIFEST_FILE))

    @classmethod
    def of(cls, name: str | None) -> "Manifest | None":
        """None for a model that sys3 has not trained."""
        folder = trained_folder(name)
        return cls.load(folder) if folder else None

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST_FILE, self.model_dump(mode="json"))

    def require_trusted_tools(self, trusted: bool, own: Sequence[Mode] = ()) -> None:
        """Call before running a model from its manifest. `own` are the modes of the user's own recipe."""

        def tools(modes: Sequence[Mode]) -> set[str]:
            return {tool.name for mode in modes for step in mode.each_step for tool in step.tools}

        if not trusted and (named := sorted(tools(self.modes) - tools(own) - BUILT_IN_TOOLS.keys())):
            raise UserError(
                f"this model calls {', '.join(named)}, which is code that would run here. "
                "If you trust it, set trust_remote_code to true."
            )

    @property
    def effort_prices(self) -> dict[str, float]:
        """The price that each `reasoning_effort` stands for."""
        return {
            **dict.fromkeys(["none", "minimal", "low"], self.prices[-1]),
            "medium": self.headline_price,
            **dict.fromkeys(["high", "xhigh", "max"], self.prices[0]),
        }

    @property
    def price_boundaries(self) -> list[float]:
        """Where the nearest trained price changes, on a logarithmic scale."""
        return [math.sqrt(a * b) or b / 2 for a, b in zip(self.prices, self.prices[1:], strict=False)]

    def checked_price(self, price: float) -> float:
        if not self.prices[0] <= price <= self.prices[-1]:
            raise UserError(
                f"the price must be within the trained range, {self.prices[0]:g} to {self.prices[-1]:g}; got {price:g}."
            )
        return price

    def split_reply(self, text: str) -> tuple[Mode | None, str]:
        """The mode that a served reply chose, and its text without any mode token."""
        mode = chosen_mode(text, self.modes, verbatim=False)
        return mode, text.removeprefix(mode.token) if mode else text
