"""`fp4mix recipes`"""

from __future__ import annotations

from typing import Annotated

from typer import Argument

import fp4mix
from fp4mix.cli import flags
from fp4mix.cli.output import print_json, print_table, say


def recipes(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A built-in to print, or a file to check and print.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """List the built-in recipes, or print one as YAML to copy and edit."""
    from fp4mix.recipes.loading import load_recipe, recipe_text

    if name is not None and as_json:
        print_json(load_recipe(name).published())
    elif name is not None:
        say(recipe_text(name).rstrip())
    elif as_json:
        print_json({"recipes": [recipe.published() for recipe in fp4mix.list_recipes()]})
    else:
        rows = [[recipe.name, recipe.target, recipe.description] for recipe in fp4mix.list_recipes()]
        print_table(["Name", "Target", "Description"], rows, text_columns=3)
