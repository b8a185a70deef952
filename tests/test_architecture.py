"""The package is built as docs/architecture.md says."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import fp4mix

PACKAGE = Path(fp4mix.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
# What a package may not import, although it stands above.
APART = {
    "quantize": r"ranks|inputs",
    "network": r"quantize",
    "recipes": r"network",
    "evaluation": r"calibration(?!\.data)",
    "export": r"evaluation|upload",
    "parsers": r"",
}


def first_column(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return [re.findall(r"`(\w+)", cell) for cell in re.findall(r"^\| (`[^|]*)", section, re.MULTILINE)]


def imported(source):
    """The dotted names below fp4mix that the code imports, wherever it does so."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (start + alias.name for alias in node.names)
            yield from (name.removeprefix("fp4mix.") for name in names if name.startswith("fp4mix."))


def forbidden(package, source):
    level = {name: row for row, names in enumerate(first_column("Packages")) for name in names}
    return [
        name
        for name in imported(source)
        if level[name.split(".")[0]] > level[package] or re.match(APART.get(package, "$^"), name)
    ]


def test_imports_point_the_way_that_the_manual_says():
    files = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    packages = {path: name for path, name in files.items() if not name.startswith("__")}
    assert set(packages.values()) == {name for names in first_column("Packages") for name in names}
    found = {str(path): forbidden(name, path.read_text()) for path, name in packages.items()}
    assert {path: names for path, names in found.items() if names} == {}


def test_a_backward_import_is_seen_in_any_form():
    source = "def late():\n    import fp4mix.cli\n    from fp4mix import batch, errors, upload\n"
    assert forbidden("export", source) == ["cli", "batch", "upload"]


def test_light_commands_import_no_torch(tiny, tmp_path):
    source, out, gguf = str(tiny("llama")), str(tmp_path / "out"), str(tmp_path / "gguf")
    commands = [
        ["--help"],
        ["plan", source],
        ["export", source, out, "--rounding", "search"],
        ["export", source, gguf, "--rounding", "max", "--recipe", "gguf-nvfp4"],
        ["verify", out, "--source", source],
        ["verify", gguf, "--source", source],
    ]
    script = (
        f"import sys; from fp4mix.cli import run; print({{run(command) for command in {commands!r}}}, "
        "{'torch', 'transformers'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == "{0} set()", result.stderr


def test_the_files_that_the_page_names_exist():
    names = re.findall(r"`(?:fp4mix/|(?!tests/))(\w+/[\w/]*\.py|__init__\.py)`", PAGE)
    assert len(names) > 15
    assert [name for name in names if not (PACKAGE / name).is_file()] == []


def test_the_public_api_is_the_documented_one():
    functions = {name for [name] in first_column("Python API")}
    assert set(fp4mix.__all__) == {*functions, "Fp4mixError", "InputError"}
    assert all(callable(getattr(fp4mix, name)) for name in fp4mix.__all__)
