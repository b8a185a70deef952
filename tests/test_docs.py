"""The manual's commands run, and its recipes, job lists and links are real."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
import yaml

from fp4mix import list_recipes
from fp4mix.cli import app, run
from fp4mix.recipes.loading import load_recipe
from tests.support.gguf_samples import export_file, write_recipe
from tests.support.hub_server import TOKEN
from tests.support.real_models import SMOLLM2, SMOLLM2_COMMIT

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", ROOT / "benchmarks/README.md", *ROOT.glob("docs/*.md")]
}
COMMANDS = typer.main.get_command(app).commands
STAND_INS = {
    SMOLLM2: "llama",
    "nvidia/NVIDIA-Nemotron-3.5-Bolt-74B-A9B-BF16": "bolt",
}
# These follow the manual's own flags, and the last of a flag counts.
LITTLE_WORK = {
    "export": ["--samples", "2", "--seq-len", "32"],
    "eval": ["--chunks", "2", "--chunk-tokens", "32"],
}


def blocks(text, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(text):
    """The arguments of each `fp4mix` command, in order, without any launcher or installation before it."""
    lines = "".join(blocks(text, "sh|console")).replace("\\\n", " ")
    found = re.findall(r"(?:^|[ /])fp4mix ([a-z]+\b[^\n&]*)", lines, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


@pytest.fixture
def users_folder(tiny, hub, tmp_path, monkeypatch):
    """Works in a folder with the files that the manual takes its reader to have, logged in to the Hub."""
    for repo_id, kind in STAND_INS.items():
        hub.publish(repo_id, tiny(kind))
    pinned = hub.repos[SMOLLM2]
    pinned.commits[SMOLLM2_COMMIT] = pinned.commits[pinned.head]
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.chdir(tmp_path)

    shutil.copytree(tiny("bolt"), "models/bolt")
    unquantized = write_recipe(tmp_path, "keep", gguf={"label": "BF16"})
    shutil.copy(export_file(tiny("llama"), tmp_path / "models/gguf", unquantized), "model-BF16.gguf")

    text = (ROOT / "LICENSE").read_text()
    lines = re.findall(r"\w[\w ]{40,}", text)
    chats = [[{"role": role, "content": line} for role in ("user", "assistant")] for line in lines]
    Path("wiki.test.raw").write_text(text)
    Path("notes.csv").write_text("id,body\n" + "".join(f"{n},{line}\n" for n, line in enumerate(lines)))
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def save_named_files(text):
    """Saves each YAML block whose first line is a comment that names it."""
    for block in blocks(text, "yaml"):
        if named := re.match(r"# (\S+\.yaml)\n", block):
            document = yaml.safe_load(block)
            if "jobs" in document:
                document["defaults"] |= {"samples": 2, "seq_len": 32}
                document["defaults"]["eval"] |= {"chunks": 2, "chunk_tokens": 32}
            Path(named[1]).write_text(yaml.safe_dump(document))


@pytest.mark.slow
@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("page", sorted(page for page in PAGES if commands(PAGES[page])))
def test_a_pages_commands_run_in_order(page, capsys):
    save_named_files(PAGES[page])
    for arguments in commands(PAGES[page]):
        redirected = None
        if ">" in arguments:
            *arguments, _, redirected = arguments
        # An importance matrix takes the place of samples.
        less = [] if "--imatrix" in arguments else LITTLE_WORK.get(arguments[0], [])
        status = run([*arguments, *less])
        printed = capsys.readouterr()
        assert status == 0, f"fp4mix {shlex.join(arguments)}\n{printed.out}{printed.err}"
        if redirected:
            Path(redirected).write_text(printed.out)


def test_every_command_flag_and_built_in_recipe_is_documented():
    manual = "\n".join(PAGES.values())
    assert {arguments[0] for arguments in commands(manual)} == set(COMMANDS)
    flags = {flag for command in COMMANDS.values() for option in command.params for flag in option.opts}
    assert {flag for flag in flags if flag.startswith("--") and flag not in manual} == set()
    assert [
        recipe.name for recipe in list_recipes() if f"`{recipe.name}`" not in PAGES["docs/recipes.md"]
    ] == []


@pytest.mark.parametrize(
    "text", [block for page in PAGES.values() for block in blocks(page, "yaml") if "rules:" in block]
)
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
    assert [
        page for page in PAGES if page.startswith("docs/") and f"({page})" not in PAGES["README.md"]
    ] == []
    [line] = [line for line in PAGES["README.md"].splitlines() if line.endswith(".venv/bin/pytest")]
    assert line.split(" && ")[-1] in (ROOT / ".ci/run").read_text().splitlines()
