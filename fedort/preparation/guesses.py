"""The notes that `prepare` prints: what fedort decided without a record, and the key that changes it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fedort.core.errors import listing
from fedort.preparation.weights.roles import Initializer, Inventory

# How to word a guessed role, and the key that overrides it.
_ROLES = {
    "weight": ("trained", "model.freeze"),
    "constant": ("not trained", "model.train"),
    "tied": ("tied", "model.untie"),
}
_MOST_NAMES = 3  # on a line. `fedort inspect` marks every guess
_LONGEST = 80  # characters of a name, after which it is shown as a glob


def role_guesses(inventory: Inventory, separated: Mapping[str, str]) -> list[str]:
    """One line for each role and reason. `separated` has the source of each weight that was merged."""
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in inventory.values():
        if entry.is_guess:
            groups[entry.role, "in a layer" if _is_in_layer(entry) else entry.reason].append(entry.name)
    lines = [
        f"{subject(names)} {_ROLES[role][0]} ({reason}); {_ROLES[role][1]} overrides that"
        for (role, reason), names in groups.items()
    ]
    copies: defaultdict[str, list[str]] = defaultdict(list)
    for copy, source in separated.items():
        if copy in inventory and inventory[copy].role == "weight":
            copies[source].append(copy)
    lines += [
        f"{subject(names)} trained apart from {source} (merged by the exporter); model.tie overrides that"
        for source, names in copies.items()
    ]
    if unused := [entry.name for entry in inventory.values() if entry.role == "unused"]:
        lines.append(f"no gradient reaches {_briefly(unused)}, so training leaves that as it is")
    return lines


def subject(names: Sequence[str]) -> str:
    """The names with "is" or "are", to begin a sentence."""
    return f"{_briefly(names)} {'is' if len(names) == 1 else 'are'}"


def _briefly(names: Sequence[str]) -> str:
    """The first few names, each cut short: tf2onnx's run to hundreds of characters."""
    return listing((name if len(name) <= _LONGEST else name[:_LONGEST] + "*" for name in names), _MOST_NAMES)


def _is_in_layer(entry: Initializer) -> bool:
    return entry.role == "weight" and any(use.direct and use.kind != "elementwise" for use in entry.uses)
