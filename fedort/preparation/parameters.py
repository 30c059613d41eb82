"""Apply the user's choices about weights, and turn what trains into the graph's parameters."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from fedort.config.settings import ModelSettings
from fedort.core.arrays import Array, Weights
from fedort.core.errors import listing
from fedort.core.manifest import Manifest, Role
from fedort.graph.builder import Value
from fedort.graph.structure import prune, set_array
from fedort.preparation.gradients import flow
from fedort.preparation.gradients.backward import QUANTIZED
from fedort.preparation.guesses import role_guesses
from fedort.preparation.refusal import Refusal, refuse
from fedort.preparation.template import Template
from fedort.preparation.tracing.trace import trace
from fedort.preparation.weights import lora, masks, merged, repeats, selection, ties
from fedort.preparation.weights.initialization import fresh_array
from fedort.preparation.weights.roles import Initializer, Inventory
from fedort.store.bundle import Copy, LowRank, Recipe, Tensor


@dataclass
class Parameters:
    """Decides which initializers train, and makes them parameters.

    Call `choose`, `edit` and `settle` in that order.
    """

    inventory: Inventory
    settings: ModelSettings
    seed: int
    template: Template
    recipes: list[Recipe] = field(default_factory=list)
    stored: dict[str, Array] = field(default_factory=dict)  # what the recipes need beside the weights
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._repeats = repeats.find_repeats(self.inventory, self.settings)

    @property
    def indivisible(self) -> set[Value]:
        """The weights whose elements all train apart, so that no part of one can stand for another."""
        return {entry.value for entry in self._with_role("weight") if entry.name not in self._repeats}

    def choose(self, graph: ir.Graph) -> list[Value]:
        """Decide on every role without touching the graph. Returns the initializers that will vary."""
        inventory, settings = self.inventory, self.settings
        if not (settings.train or settings.freeze or settings.lora):
            for node in graph:
                if node.op_type in QUANTIZED:
                    raise refuse(
                        node,
                        "the model is quantized. Train the float model and quantize its export, "
                        "or name the float weights after it in model.train",
                    )
        self._ties = ties.find_ties(inventory, settings)
        to_redraw = selection.matching(inventory, settings.reinitialize or (), "reinitialize")
        self._fresh = {entry.name: fresh_array(entry, self.seed) for entry in to_redraw if entry.uses}
        selection.select(inventory, settings, self.template.head)
        self.warnings += merged.merged_without_trace(inventory) + (
            [] if settings.lora else selection.split_layers(inventory)
        )
        ties.tie_roles(inventory, self._ties, settings)
        self._adapted = lora.choose_targets(inventory, settings.lora) if settings.lora else []
        self._masks = masks.single_bias_masks(inventory) | masks.padding_masks(inventory)
        if settings.masks:
            self._masks |= masks.read_masks(Path(settings.masks), inventory)
        if both := self._masks.keys() & self._repeats.keys():
            raise Refusal(
                f"the exporter repeated the values of {listing(both)}; to mask that, add it to model.untie"
            )
        varying = {name for name, entry in inventory.items() if entry.role in ("weight", "adapted")}
        varying |= {tie.initializer for tie in self._ties if tie.source in varying}
        return [inventory[name].value for name in varying]

    def edit(self, graph: ir.Graph) -> None:
        """Make the changes after which the graph no longer computes what the original does."""
        inventory, originals = self.inventory, self.template.model.graph.initializers
        for name, array in self._fresh.items():
            set_array(inventory[name].value, array)
            set_array(originals[name], array.astype(originals[name].dtype.numpy()))  # type: ignore[union-attr]
        ties.apply_ties(graph, inventory, self._ties)
        scattered = masks.apply_masks(graph, inventory, self._masks)
        for recipe, places in (scattered | repeats.apply_repeats(graph, inventory, self._repeats)).items():
            self.recipes.append(recipe)
            self.stored[recipe.parameter] = places
        if self.settings.lora:
            self.recipes += lora.apply_lora(graph, inventory, self._adapted, self.settings.lora, self.seed)
            factors = (
                inventory[n] for r in self.recipes if isinstance(r, LowRank) for n in (r.left, r.right)
            )
            self.stored |= {factor.name: factor.array for factor in factors if factor.role == "frozen"}
        self.recipes += self._ties
        prune(graph)

    def settle(
        self, graph: ir.Graph, training_norms: Collection[ir.Node], exposed: Collection[ir.Value]
    ) -> tuple[Manifest, Weights]:
        """Make the parameters the graph's last inputs, and return their manifest and initial values."""
        reached = flow(
            graph, [entry.value for entry in self._with_role("weight")], [graph.outputs[0], *exposed]
        )
        moving = {value for node in training_norms for value in node.inputs[3:]}
        for entry in self._with_role("weight"):
            if entry.value not in reached:
                entry.become("unused", "no gradient reaches it from the loss")
        for entry in self._with_role("statistic"):
            if entry.value not in moving:
                entry.become("frozen", "its BatchNorm is in inference mode")
        if not self._with_role("weight"):
            raise Refusal(self._why_nothing_trains(graph))
        alive = {entry.name for entry in self._with_role("weight")}
        self.recipes = [
            recipe
            for recipe in self.recipes
            if isinstance(recipe, Copy)
            or alive & ({recipe.left, recipe.right} if isinstance(recipe, LowRank) else {recipe.parameter})
        ]

        roles: tuple[Role, ...] = ("weight", "statistic")
        manifest = Manifest.pack(
            (e.name, e.array.shape, role) for role in roles for e in self._with_role(role)
        )
        vector = manifest.join({p.name: self.inventory[p.name].array for p in manifest.parameters})
        self.tensors = tuple(
            Tensor(e.name, e.array.shape, e.role, e.reason, e.is_guess) for e in self.inventory.values()
        )
        for parameter in manifest.parameters:
            value = graph.initializers.pop(parameter.name)
            trace(value)  # while it still has its array
            value.const_value = None
            graph.inputs.append(value)
        return manifest, vector

    def guesses(self) -> list[str]:
        """What a user should look over, each with the key that overrides it."""
        return role_guesses(self.inventory, self.template.separated) + self.warnings

    def _with_role(self, role: str) -> list[Initializer]:
        return [entry for entry in self.inventory.values() if entry.role == role]

    def _why_nothing_trains(self, graph: Iterable[ir.Node]) -> str:
        if self._with_role("frozen"):
            return (
                "nothing is left to train: the weights that the loss depends on are all frozen. "
                "Name one in model.train, and leave it out of model.freeze"
            )
        if fitted := [
            node
            for node in graph
            if node.domain == "ai.onnx.ml" and node.op_type.endswith(("Classifier", "Regressor"))
        ]:
            cause = "it has no gradient. Of scikit-learn's models, use a linear one or an MLP"
            return str(refuse(fitted[0], cause))
        return (
            f"it has no weight to train; model.train can name a float initializer: {listing(self.inventory)}"
        )
