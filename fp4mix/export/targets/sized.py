"""An export that is to fit a size: what the headers tell of it, and its target once formats are chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fp4mix.errors import InputError
from fp4mix.export.targets.vllm import VllmTarget
from fp4mix.inputs import format_size
from fp4mix.inputs.records import Record
from fp4mix.models.model import Model
from fp4mix.network.limits import MEASURED_TOKENS
from fp4mix.recipes.budget import Choice, Group, open_groups, recipe_for
from fp4mix.recipes.loading import dump_recipe
from fp4mix.recipes.planning import plan_vllm
from fp4mix.recipes.schema import KEEP, Recipe

RECIPE_NAME = "fp4mix-recipe.yaml"
SENSITIVITY_NAME = "fp4mix-sensitivity.json"

# Using less of a budget than this calls for an explanation.
_WELL_FILLED = 0.95


class Sensitivities(Record):
    version: Literal[1] = 1
    # A hash of what they depend on: the source, the samples and the rounding.
    key: str
    tokens: int
    # What each group would add in each format, were it the only one quantized.
    kld: dict[str, dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]]

    def covers(self, groups: Sequence[Group]) -> bool:
        return all(name in self.kld.get(group.name, ()) for group in groups for name in group.formats)

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


@dataclass(frozen=True, eq=False)
class Budget:
    model: Model
    # With the flags applied.
    request: Recipe
    size: int
    shard_size: int

    @cached_property
    def groups(self) -> list[Group]:
        return open_groups(self.model, self.request)

    @property
    def least(self) -> Choice:
        return {group.name: group.smallest for group in self.groups}

    def size_of(self, choice: Choice) -> int:
        """Of the groups alone, and only about."""
        return sum(group.sizes[choice[group.name]] for group in self.groups)


class BudgetTarget(VllmTarget):
    """Until there are `sensitivities` it stands for the smallest choice, which is never written."""

    def __init__(self, budget: Budget, choice: Choice, sensitivities: Sensitivities | None = None) -> None:
        plan = plan_vllm(budget.model, recipe_for(budget.request, budget.model, budget.groups, choice))
        # The samples shape the choice, even where the chosen formats need none.
        super().__init__(replace(plan, calibrated=True, notes=()), budget.shard_size)
        self.budget, self.choice, self.sensitivities = budget, choice, sensitivities

    @property
    def request(self) -> Recipe:
        return self.budget.request

    @property
    def file_bytes(self) -> int:
        return sum(layout.size for layout in self.layouts())

    @property
    def settings(self) -> dict[str, object]:
        return super().settings | {"target_size": self.budget.size}

    def disk_bytes(self, tokens: int) -> int:
        if self.sensitivities:
            return super().disk_bytes(tokens)
        model = self.plan.model
        # Measuring keeps each layer's input in F32, and deletes them before the export starts.
        width = model.width
        measuring = 4 * (model.layer_count + 4) * width * min(tokens, MEASURED_TOKENS)
        return max(measuring, min(self.budget.size, self.file_bytes + self._room_to_grow))

    @property
    def _room_to_grow(self) -> int:
        return self.budget.size_of(dict.fromkeys(self.choice, KEEP)) - self.budget.size_of(self.choice)

    @property
    def notes(self) -> list[str]:
        budget, notes = self.budget, super().notes
        unnamed = dict.fromkeys(group.weights[0].component for group in budget.groups if not group.named)
        if unnamed and any(group.named for group in budget.groups):
            notes.append(
                f"With a target size, what no rule reaches is open to the choice too: {', '.join(unnamed)}. "
                "A `format: bf16` rule keeps it as it is."
            )
        if not self.sensitivities:
            notes.append(
                f"The export measures {len(budget.groups)} groups and gives more bits to the most sensitive, "
                f"up to {budget.size:,} bytes. Until then its plan is the smallest choice, with weight files "
                f"of {self.file_bytes:,} bytes. Unquantized they would take about "
                f"{format_size(self.file_bytes + self._room_to_grow)}."
            )
            return notes
        notes.append(
            f"The weight files take {self.file_bytes:,} of the {budget.size:,} bytes allowed. "
            f"{RECIPE_NAME} holds the formats chosen."
        )
        if self.file_bytes < _WELL_FILLED * budget.size:
            notes.append(
                "No better choice fits the rest of the size: a group changes format as a whole, and vLLM "
                "needs at least one to be quantized."
            )
        return notes

    def finish(self, folder: Path, kept: Path) -> list[str]:
        assert self.sensitivities
        files = {RECIPE_NAME: dump_recipe(self.plan.recipe), SENSITIVITY_NAME: self.sensitivities.to_json()}
        for name, text in files.items():
            (folder / name).write_bytes(text.encode())
        return [*super().finish(folder, kept), *files]


def make_budget_target(model: Model, recipe: Recipe, size: int, shard_size: int) -> BudgetTarget:
    """The target before measuring. A size that no choice can meet is refused."""
    if model.cannot_run:
        raise InputError(
            f"A target size needs measurements, and {model.cannot_run}. Leave the size out, and choose the "
            "formats in a recipe: `fp4mix plan` shows what that takes."
        )
    budget = Budget(model, recipe, size, shard_size)
    smallest = BudgetTarget(budget, budget.least)
    if smallest.file_bytes > size:
        held = any(rule.format == KEEP for rule in recipe.rules)
        raise InputError(
            f"{model.checkpoint.store.label} cannot fit {format_size(size)}. The smallest possible size is "
            f"{smallest.file_bytes:,} bytes ({format_size(smallest.file_bytes)}). Pass --target-size "
            f"{smallest.file_bytes} or more" + (", or remove bf16 rules from the recipe." if held else ".")
        )
    return smallest


def best_within(smallest: BudgetTarget, sensitivities: Sensitivities) -> Choice:
    """The choice that loses least, of those whose files, with their headers, are within the size."""
    from fp4mix.recipes.budget_solver import choose_formats

    budget = smallest.budget
    spare = budget.size - smallest.file_bytes
    while True:
        choice = choose_formats(budget.groups, sensitivities.kld, spare)
        excess = BudgetTarget(budget, choice).file_bytes - budget.size
        if excess <= 0:
            return choice
        # The groups' sizes leave out some bytes of the headers, so ask again for less than this choice took.
        spare = min(spare, budget.size_of(choice) - budget.size_of(budget.least)) - excess
