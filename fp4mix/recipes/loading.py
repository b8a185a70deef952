"""Recipes from files and by name, and back to YAML."""

from __future__ import annotations

import os
from pathlib import Path

import yaml

from fp4mix.errors import InputError
from fp4mix.inputs import read_yaml, suggest
from fp4mix.recipes.schema import BUILTIN_DATA, Recipe

_BUILTIN_FOLDER = Path(__file__).parent / "builtin"


def builtin_files() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in _BUILTIN_FOLDER.glob("*.yaml")))


def list_recipes() -> list[Recipe]:
    """The built-in recipes, by name."""
    return [_read_recipe(path) for path in builtin_files().values()]


def load_recipe(name_or_path: str | Path) -> Recipe:
    """A built-in recipe or a YAML file. A built-in's name wins over a file called the same."""
    text = str(name_or_path)
    builtins = builtin_files()
    if path := builtins.get(text.strip().lower().replace("_", "-")):
        return _read_recipe(path)
    path = Path(text).expanduser()
    if os.path.exists(path) or path.suffix.lower() in (".yaml", ".yml") or "/" in text:
        return _read_recipe(path)
    raise InputError(f"{text!r} is neither a built-in recipe nor a file. {suggest(text, builtins)}")


def dump_recipe(recipe: Recipe) -> str:
    """YAML that `load_recipe` reads back. A calibration file appears by its base name."""
    data = recipe.published()
    # The file that holds the text names it.
    del data["name"]
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=110)


def _read_recipe(path: Path) -> Recipe:
    document = read_yaml(path)
    recipe = document.validate(Recipe)
    calibration = recipe.calibration
    if calibration.data != BUILTIN_DATA and os.path.exists(path.parent / calibration.location):
        calibration = calibration.model_copy(update={"data": str(path.parent.absolute() / calibration.data)})
    return recipe.model_copy(
        update={"name": document.data.get("name", path.stem), "calibration": calibration}
    )
