"""The manual's commands, recipes, job lists and links are real."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from fp4mix import list_recipes
from fp4mix.cli import app
from fp4mix.recipes.loading import load_recipe

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
COMMANDS = typer.main.get_command(app).commands


def blocks(language=r"\w*"):
    pattern = re.compile(rf"^```(?:{language})\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [block for text in PAGES.values() for block in pattern.findall(text)]


def documented_commands():
    lines = "".join(blocks("sh|console")).replace("\\\n", " ")
    return sorted(set(re.findall(r"(?:^|[ /])fp4mix ([a-z]+\b[^\n>&]*)", lines, re.MULTILINE)))


@pytest.mark.parametrize("line", documented_commands())
def test_a_documented_command_parses(line):
    name, *arguments = shlex.split(line, comments=True)
    given = COMMANDS[name].make_context(name, arguments).params
    for recipe in given.get("recipe") or ():
        assert re.search(r"[./]", recipe) or recipe in {recipe.name for recipe in list_recipes()}


def test_every_command_flag_and_built_in_recipe_is_documented():
    manual = "\n".join(PAGES.values())
    assert {line.split()[0] for line in documented_commands()} == set(COMMANDS)
    flags = {flag for command in COMMANDS.values() for option in command.params for flag in option.opts}
    assert {flag for flag in flags if flag.startswith("--") and flag not in manual} == set()
    assert [
        recipe.name for recipe in list_recipes() if f"`{recipe.name}`" not in PAGES["docs/recipes.md"]
    ] == []


@pytest.mark.parametrize("text", [block for block in blocks("yaml") if block.startswith("version:")])
def test_a_documented_recipe_loads(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text)
    assert len(load_recipe(tmp_path / "recipe.yaml").rules) == text.count("format:")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_files_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
    for name in re.findall(r"\b(?:benchmarks|tests|examples)/[\w/-]+(?:\.\w+)?", PAGES[page]):
        assert (ROOT / name).exists(), name


def test_the_readme_lists_every_page_and_ci_runs_its_tests():
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in PAGES["README.md"]] == []
    [line] = [line for line in PAGES["README.md"].splitlines() if line.endswith(".venv/bin/pytest")]
    assert line.split(" && ")[-1] in (ROOT / ".ci/run").read_text().splitlines()
