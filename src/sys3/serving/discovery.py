"""Finds the model that an upstream serves."""

from pathlib import Path

from sys3.core.errors import UserError
from sys3.core.progress import warn
from sys3.core.regulator import MANIFEST, Regulator
from sys3.engines.client import served_models
from sys3.serving.keys import UPSTREAM_KEY_VARIABLE
from sys3.serving.settings import ServeSettings


def _served(url: str, key: str, *wanted: str | None) -> tuple[str, Path]:
    """The upstream's name for the first `wanted` model that it has, or for its only one, and its folder."""
    models = served_models(url, key, UPSTREAM_KEY_VARIABLE)
    if not models:
        raise UserError(f"{url}/models lists no models.")
    if (name := next((name for name in wanted if name in models), None)) is None:
        if len(set(models.values())) > 1:
            raise UserError(
                f"{url} serves several models. Give --served_model_name, one of: {', '.join(models)}."
            )
        name = next(iter(models))
    return name, Path(models[name])


def _is_export(root: Path) -> bool:
    try:
        return (root / MANIFEST).is_file()
    except OSError:
        return False


def find_untrained(settings: ServeSettings, key: str, collected: str | None) -> tuple[str, Path]:
    """The name and folder of the model behind a router. `collected` is the one that made the table."""
    name, root = str(settings.model), settings.model or Path()
    if settings.upstream:
        name, root = _served(settings.upstream, key, settings.served_model_name, collected)
    if _is_export(root):
        raise UserError(f"{root} is an export, which picks its own modes. Serve it without --router.")
    if collected and Path(collected).name not in (Path(name).name, root.name):
        warn(f"the table was collected from {collected}, and its figures may not hold for {name}.")
    return name, settings.model or root


def find_export(url: str, key: str, export: Path | None, name: str | None) -> tuple[str, Path]:
    """The upstream's name for the model, and a folder here with its manifest."""
    name, root = _served(url, key, name)
    readable = _is_export(root)
    if export is None and not readable:
        raise UserError(
            f"{url} serves '{root}', which has no readable {MANIFEST} from here. "
            "Add --model with a copy of the export folder; the weights may be left out."
        )
    # A relative root is relative to the upstream's working folder, and may name something else here.
    if export and readable and root.is_absolute() and Regulator.load(root) != Regulator.load(export):
        raise UserError(f"{url} serves {root}, whose modes or prices differ from those of {export}.")
    return name, export or root
