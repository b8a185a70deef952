"""Recipes from files and by name, and back to YAML."""

from __future__ import annotations

import glob
import os
from pathlib import Path

import yaml

from fp4mix.errors import InputError
from fp4mix.inputs import Document, read_text, read_yaml, suggest
from fp4mix.models.model import Model
from fp4mix.recipes.data_sources import DataSource, spell
from fp4mix.recipes.modelopt import translate_modelopt_recipe
from fp4mix.recipes.schema import Recipe

_BUILTIN_FOLDER = Path(__file__).parent / "builtin"
# The folders of the recipes in ModelOpt's wheel, and the top-level keys of such a file.
_MODELOPT_LIBRARY = ("general/", "models/", "model_type/")
_MODELOPT_KEYS = {"quantize", "auto_quantize", "metadata", "$import"}


def builtin_files() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in _BUILTIN_FOLDER.glob("*.yaml")))


def list_recipes() -> list[Recipe]:
    """The built-in recipes, by name."""
    return [load_recipe(name) for name in builtin_files()]


def load_recipe(name_or_path: str | Path, model: Model | None = None) -> Recipe:
    """A built-in recipe, a YAML file, or one of ModelOpt's, which is translated for `model`.

    A built-in's name wins over a file called the same.
    """
    text = str(name_or_path)
    path = _builtin_file(text) or Path(os.path.expanduser(text))
    if os.path.isfile(path / "quantize.yml") or os.path.isfile(path / "quantize.yaml"):
        return translate_modelopt_recipe(str(path), path.resolve().name, model)
    if not os.path.exists(path):
        if text.startswith(_MODELOPT_LIBRARY):
            return translate_modelopt_recipe(text, path.name.removesuffix(".yaml"), model)
        if "/" not in text and path.suffix.lower() not in (".yaml", ".yml"):
            raise InputError(
                f"{text!r} is neither a built-in recipe nor a file. {suggest(text, builtin_files())}"
            )
    document = read_yaml(path)
    if (
        isinstance(document.data, dict)
        and document.data.keys() & _MODELOPT_KEYS
        and "rules" not in document.data
    ):
        return translate_modelopt_recipe(str(path), path.stem, model)
    return _own_recipe(document)


def dump_recipe(recipe: Recipe) -> str:
    """YAML that `load_recipe` reads back. A calibration file appears by its base name."""
    data = recipe.published()
    # The file that holds the text names it.
    del data["name"]
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=110)


def recipe_text(name_or_path: str) -> str:
    """A built-in's own YAML, comments included, or any other recipe as it was understood."""
    path = _builtin_file(name_or_path)
    return read_text(path) if path else dump_recipe(load_recipe(name_or_path))


def _builtin_file(name: str) -> Path | None:
    return builtin_files().get(name.strip().lower().replace("_", "-"))


def _own_recipe(document: Document) -> Recipe:
    path, recipe = document.path, document.validate(Recipe)
    for index, rule in enumerate(recipe.rules):
        if rule.layers is None and (at := ("rules", index, "layers")) in document.lines:
            raise InputError(f"{document.where(at)}: `layers` has no value. Name them, or remove the key.")
    sources = [_located(source, path.parent.absolute()) for source in recipe.calibration.sources]
    calibration = recipe.calibration.model_copy(update={"data": spell(sources)})
    return recipe.model_copy(
        update={"name": document.data.get("name", path.stem), "calibration": calibration}
    )


def _located(source: DataSource, folder: Path) -> DataSource:
    """Data is sought beside the recipe first."""
    is_here = next(glob.iglob(source.location, root_dir=folder, recursive=True), None)
    is_beside = not source.is_builtin and (is_here or os.path.exists(folder / source.location))
    return source.at(folder / source.location) if is_beside else source
