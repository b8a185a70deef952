import ast
import re
from pathlib import Path

import fp4mix

PACKAGE = Path(fp4mix.__file__).parent
MANUAL = (Path(__file__).parent.parent / "docs/architecture.md").read_text()


def table(heading):
    section = MANUAL.split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(\w+)", section, re.MULTILINE)


def test_imports_point_the_way_that_the_manual_says():
    order = table("Packages")
    assert set(order) == {path.parent.name for path in PACKAGE.glob("*/*.py")}
    backward = []
    for path in PACKAGE.glob("*/**/*.py"):
        own = path.relative_to(PACKAGE).parts[0]
        later = {f"fp4mix.{name}" for name in order[order.index(own) + 1 :]}
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and ".".join(node.module.split(".")[:2]) in later:
                backward.append(f"{own}/{path.name} imports {node.module}")
    assert backward == []


def test_the_public_api_is_the_documented_one():
    assert set(fp4mix.__all__) == {*table("Python API"), "Fp4mixError", "InputError"}
    assert all(callable(getattr(fp4mix, name)) for name in fp4mix.__all__)
