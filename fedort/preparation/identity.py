"""What makes two [model] tables the same model, wherever their files lie."""

import inspect
from pathlib import Path
from typing import Any

from fedort.config import validation
from fedort.config.experiment import locate_model
from fedort.config.settings import Loss, ModelSettings
from fedort.config.user_code import resolve
from fedort.core.errors import InputError
from fedort.core.files import file_digest
from fedort.store.bundle import INDEX, Bundle, is_bundle

# Release 1's terms of the loss have none of these.
_LATER_KEYS = ("function", "pos_weight", "gamma", "alpha", "smooth", "multilabel")


def portable_settings(settings: ModelSettings) -> dict[str, Any]:
    """The settings with a digest in place of each path."""

    def digest(path: str) -> str:
        return "sha256:" + file_digest(Path(path, INDEX) if is_bundle(Path(path)) else Path(path))

    table = validation.plain(locate_model(settings, digest))
    table["loss"] = table["loss"] or [validation.plain(Loss())]
    if table["lora"]:  # nor has its LoRA these
        table["lora"] = {k: v for k, v in table["lora"].items() if v or k not in ("dropout", "freeze_a")}
    for term in table["loss"]:
        for key in _LATER_KEYS:
            if term[key] is None:
                del term[key]
        if reference := term.get("function"):
            module = inspect.getmodule(resolve(reference, "model.loss"))
            source = getattr(module, "__file__", None) or reference
            term["function"] = f"{digest(source)}:{reference.rpartition(':')[2]}"
    return table


def model_identity(settings: ModelSettings, bundle: Bundle) -> dict[str, Any]:
    """The model's settings under dotted keys, for comparing with an earlier start of the same run."""
    path = Path(settings.path or "")
    if settings.path and is_bundle(path):
        check_agreement(settings, Bundle.open(path))
        return {"model.path": portable_settings(settings)["path"]}
    identity = {f"model.{key}": value for key, value in portable_settings(settings).items()}
    external = {
        f"model.path's {name}": f"sha256:{file_digest(path.parent / name)}"
        for name in bundle.index.external_data
    }
    return identity | external


def check_agreement(settings: ModelSettings, bundle: Bundle) -> None:
    """Refuse keys beside a bundle's path that contradict how it was prepared."""
    for key, value in portable_settings(settings).items():
        prepared = bundle.index.settings.get(key)
        if key != "path" and getattr(settings, key) is not None and (value or None) != (prepared or None):
            raise InputError(
                f"{bundle.folder}: model.{key} contradicts how the bundle was prepared; "
                "remove the key, or prepare the bundle again"
            )
