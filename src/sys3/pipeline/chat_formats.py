"""Gives the modes with tools or steps what they need from the model's chat template."""

from sys3.core.chat_format import read_chat_format
from sys3.core.errors import UserError
from sys3.core.modes import Mode, ModeSettings
from sys3.core.settings import S
from sys3.engines.local import load_tokenizer
from sys3.engines.settings import EngineSettings


def with_chat_formats(settings: S) -> S:
    """Loads the tokenizer only if a mode needs it."""
    if not (isinstance(settings, ModeSettings) and isinstance(settings, EngineSettings)):
        return settings

    def filled(mode: Mode, opens_turn: bool = False) -> Mode:
        if mode.steps:
            steps = tuple(filled(step, number > 0) for number, step in enumerate(mode.steps))
            return mode.model_copy(update={"steps": steps})
        needs_it = opens_turn or (mode.tools and mode.tool_format != "inline")
        if mode.chat_format or not needs_it or settings.model_name_or_path is None:
            return mode
        try:
            chat = read_chat_format(load_tokenizer(settings.model_name_or_path, settings), mode.thinking)
        except UserError as error:
            other_way = "" if opens_turn else " With tool_format: inline, it does not."
            raise UserError(
                f"{error}\nMode '{mode.name}' needs the model's chat template.{other_way}"
            ) from None
        if mode.tool_format == "template" and not chat.calls:
            raise UserError(
                f"the model's chat template writes no tool call as JSON between two tags. Give mode "
                f"'{mode.name}' tool_format: inline."
            )
        return mode.model_copy(update={"chat_format": chat})

    modes = tuple(map(filled, settings.modes))
    return settings if modes == settings.modes else settings.model_copy(update={"modes": modes})
