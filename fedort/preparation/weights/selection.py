"""The user's globs, applied over the guesses."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from fedort.config.settings import ModelSettings
from fedort.core.errors import listing, suggestion
from fedort.preparation.refusal import Refusal
from fedort.preparation.weights.roles import Initializer, Inventory
from fedort.preparation.weights.uses import layer_of


def matching(inventory: Inventory, globs: Iterable[str], key: str) -> list[Initializer]:
    """What the globs name. A glob reaches constants only if it matches no weight, so `*` leaves them be."""
    chosen: dict[str, Initializer] = {}
    for glob in globs:
        found = [entry for entry in inventory.values() if _matches(entry, glob)]
        found = found or [entry for entry in inventory.values() if _is_in_module(entry, glob)]
        if not found:
            raise Refusal(f"model.{key}: {glob} matches no float initializer; {suggestion(glob, inventory)}")
        chosen |= {entry.name: entry for entry in [e for e in found if e.role != "constant"] or found}
    return list(chosen.values())


def _matches(entry: Initializer, glob: str) -> bool:
    """Whether a glob names this initializer.

    A glob that starts with a slash also goes by node names, which outlive an exporter's renaming.
    """
    names = [entry.name, *(use.node.name or "" for use in entry.uses if glob.startswith("/"))]
    return any(name == glob or fnmatchcase(name, glob) for name in names)


def _is_in_module(entry: Initializer, module: str) -> bool:
    """Whether it belongs to a module of this name, such as q_proj, by its own name or by its node's."""
    return f".{module}." in f".{entry.name}" or any(
        f"/{module}/" in (use.node.name or "") for use in entry.uses
    )


def select(inventory: Inventory, settings: ModelSettings, new: Collection[str]) -> None:
    """Settle which initializers are trained directly. Those in `new`, a fresh head, are unless frozen."""
    wanted = {entry.name for entry in matching(inventory, settings.train or (), "train")}
    unwanted = {entry.name for entry in matching(inventory, settings.freeze or (), "freeze")}
    only_wanted = settings.train is not None or settings.lora is not None
    for name, entry in inventory.items():
        if entry.role in ("weight", "frozen") and name in unwanted:
            entry.become("frozen", "model.freeze")
        elif entry.role == "weight" and only_wanted and name not in wanted and name not in new:
            entry.become("frozen", "not in model.train")
        elif entry.role == "frozen" and name in new:
            entry.become("weight", "model.head")
        elif entry.role != "statistic" and name in wanted and name not in unwanted:
            entry.become("weight", "model.train")
        elif name in unwanted:
            entry.is_guess = False


def split_layers(inventory: Inventory) -> list[str]:
    """A warning, if the globs caught a layer's bias and missed its weight because that was renamed."""
    biases = {
        layer_of(use): entry for entry in inventory.values() for use in entry.uses if use.kind == "bias"
    }
    missed = [
        entry.name
        for entry in inventory.values()
        for use in entry.uses
        if entry.name.startswith(("onnx::", "val_"))
        and (bias := biases.get(use.node))
        and {entry.role, bias.role} == {"weight", "frozen"}
    ]
    if not missed:
        return []
    return [
        f"the globs treat {listing(missed, 3)} unlike their layers' biases, because the exporter renamed "
        "them; match them by name, or by their node's with a glob that starts with /"
    ]
