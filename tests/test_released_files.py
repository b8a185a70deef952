"""What the first release wrote must open in every later one. Never regenerate these files."""

from pathlib import Path

from fp4mix import verify_checkpoint
from fp4mix.output.manifest import read_manifest
from fp4mix.output.report import read_report
from fp4mix.recipes.loading import load_recipe
from fp4mix.recipes.schema import Recipe

RELEASE = Path(__file__).parent / "data" / "release-1"


def test_the_export_verifies():
    result = verify_checkpoint(RELEASE / "export")
    assert (result.problems, result.warnings) == ([], [])
    assert result.hashed_files == len(read_manifest(RELEASE / "export").files) > 5


def test_its_recipe_manifest_and_report_open_whole():
    [variant] = read_manifest(RELEASE / "export").variants
    recipe = load_recipe(RELEASE / "recipe.yaml")
    assert Recipe.model_validate(variant.recipe) == recipe
    assert [rule.format for rule in recipe.rules] == [
        "bf16",
        "nvfp4-w4a16",
        "nvfp4-w4a4",
        "fp8",
        "fp8-dynamic",
    ]
    assert variant.calibration.tokens == 1024
    assert len(read_report(RELEASE / "export").variant("vllm").matrices) == 16
