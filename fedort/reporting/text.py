"""Formats settings and figures for people to read."""

import json
import math
import re
from typing import Any

from fedort.rounds.scores import SOURCES

_BYTES = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1))
_WORDS = {"auc": "ROC AUC", "iou": "IoU", "r2": "R²", "dice": "Dice"} | {
    w: w.upper() for w in ("f1", "mae", "mse", "rmse")
}
_SECONDS = (("h", 3600), ("min", 60), ("s", 1))


def setting_text(value: Any) -> str:
    """Format a setting much as a user types it: TOML, without the quotes around plain text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k}={setting_text(v)}" for k, v in value.items() if v is not None) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(setting_text, value)) + "]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def title_of(key: str) -> str:
    """A score's name in words, such as "test ROC AUC"."""
    return " ".join(
        _WORDS.get(word, word)
        for word in key.replace("c_index", "C-index").replace("roc_auc", "auc").split("_")
    )


def unit_of(key: str) -> str:
    """A metric's unit: "percent", "bytes", "seconds" or an empty string."""
    if key.partition("_")[0] in (*SOURCES, "own") and re.search(r"accuracy|top_?\d", key):
        return "percent"
    if key in ("bytes", "bytes_up", "bytes_down"):
        return "bytes"
    return "seconds" if key in ("seconds", "simulated_seconds", "simulated_time") else ""


def figure_text(mean: float, deviation: float | None, unit: str) -> str:
    """Format a mean and its deviation, in one unit and to the same decimal place."""
    suffix, scale, digits = "", 1.0, 4
    if unit == "percent":
        suffix, scale = "%", 0.01
    elif units := {"bytes": _BYTES, "seconds": _SECONDS}.get(unit):
        (suffix, scale), digits = next((u for u in units if mean >= 2 * u[1]), units[-1]), 3
    magnitude = math.floor(math.log10(abs(mean / scale))) if mean else 0
    if unit == "percent":
        form = ".2f"
    elif unit == "count":
        form = ".1f" if deviation else ".0f"
    else:
        form = f".{max(digits - 1 - magnitude, 0)}f" if -5 < magnitude < 6 else ".2e"
    text = format(mean / scale, form)
    if deviation is not None:
        spread = format(deviation / scale, form)
        if float(spread) or unit in ("percent", ""):  # only for a score is a deviation of zero worth the room
            text += f" ± {spread}"
    return f"{text} {suffix}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
