import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4mix import plan_export
from fp4mix.cli import run
from fp4mix.errors import InputError
from fp4mix.recipes.layers import parse_layers
from fp4mix.recipes.loading import builtin_files, dump_recipe, list_recipes, load_recipe
from fp4mix.recipes.schema import CalibrationSettings, Recipe, Rule
from tests.support.exports import write_recipe

CLEAN = """\
version: 1
description: Crème brûlée
rules:
  - match: "*mtp.*"
    format: bf16
    optional: true
  - component: shared_experts
    layers: 0-3
    format: nvfp4-w4a16
kv_cache: fp8
rounding: gptq
calibration: {data: builtin, samples: 64, seq_len: 256}
"""
MANUAL = Path(__file__).parents[2] / "docs" / "recipes.md"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        path = tmp_path / "ma recette é.yaml"
        path.write_bytes(text.encode(encoding))
        return load_recipe(str(path))

    return load


def test_a_recipe_is_read(load):
    assert load(CLEAN) == Recipe(
        version=1,
        name="ma recette é",
        description="Crème brûlée",
        rules=(
            Rule(match=("*mtp.*",), format="bf16", optional=True),
            Rule(component=("shared_experts",), layers="0-3", format="nvfp4-w4a16"),
        ),
        kv_cache="fp8",
        rounding="gptq",
        calibration=CalibrationSettings(samples=64, seq_len=256),
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "  \n\n"),
        ("}\n", "}"),
        ("version: 1", "---\nVersion: '1'"),
        ("version: 1", "version: 1.0"),
        ("nvfp4-w4a16", "W4A16_NVFP4"),
        ("nvfp4-w4a16", "NVFP4_W4A16"),
        ("format: bf16", "FORMAT: Keep"),
        ("shared_experts", "[Shared Experts]"),
        ("kv_cache: fp8", "kv-cache: FP8"),
        ("gptq", "GPTQ"),
        ("true", "Yes"),
        ("64", '"64"'),
        ("64", "064"),
        ("builtin", "Built-in"),
        ('"*mtp.*"', "['*mtp.*']  # a list"),
    ],
)
def test_other_spellings_give_the_same_recipe(load, old, new, encoding):
    assert old in CLEAN
    assert load(CLEAN.replace(old, new), encoding) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "line", "advice"),
    [
        ("nvfp4-w4a16", "NVFP4", 9, "Write `nvfp4-w4a16` for 4-bit weights alone"),
        ("nvfp4-w4a16", "nvfp4-w4a61", 9, "Did you mean `nvfp4-w4a16`?"),
        ("nvfp4-w4a16", "Q6_K", 9, "`target: gguf`"),
        ('"*mtp.*"', "*mtp.*", 4, "quotes around a pattern"),
        ('"*mtp.*"', "*mtp", 4, "quotes around a pattern"),
        ('"*mtp.*"', "[*.up_proj]", 4, "quotes around a pattern"),
        ('"*mtp.*"', "“*mtp.*”", 4, "typographic quotes"),
        ('"*mtp.*"', '"*.a, *.b"', 4, "Give several as a list"),
        ('"*mtp.*"', r"'re:.*mtp\..*'", 4, "Patterns are globs"),
        ('"*mtp.*"', '"*mtp.*', 13, "quoted scalar from line 4"),
        ('match: "*mtp.*"', "layers: 1", 4, "selects nothing"),
        ("    layers", "\tlayers", 8, "Indent with spaces"),
        ("    layers", "\xa0\xa0\xa0\xa0layers", 8, "no-break space"),
        ("rounding: gptq", "KV_cache: bf16", 11, "already on line 10"),
        ("  - component", "    component", 9, "already on line 5"),
        ("rounding:", "rouding:", 11, "Did you mean `rounding`?"),
        ("optional", "optinal", 6, "Did you mean `optional`?"),
        ("rounding: gptq", "samples: 5", 11, "belongs under `calibration`"),
        ("kv_cache", "    kv_cache", 10, "belongs at the top level"),
        ("shared_experts", "expert", 7, "Did you mean `experts`?"),
        ("gptq", "awq", 11, "Choose from: max, search, weighted, gptq"),
        ("64", "0", 12, "greater than or equal to 1"),
        ("64", "1.5", 12, "should be a valid integer"),
        ("64", "1.000", 12, "without separators"),
        ("version: 1", "version: 2", 1, "`version: 1`"),
        ("version: 1\n", "", 1, "`version` is missing"),
        ("0-3", "3-0", 8, "runs backwards"),
        ("0-3", "i < n/8", 8, "Write `//`"),
        ("0-3", "n - 1", 8, "not a comparison"),
        ("0-3", "i < 9 ** 9", 8, "not allowed"),
        ("0-3", "open(i) > 0", 8, "not allowed"),
        ("0-3", "[]", 8, "not understood"),
        ("0-3", "", 8, "`layers` has no value"),
        ("rounding: gptq", "target_size: 44G", 11, "44GiB"),
        ("rounding: gptq", "---\nrounding: gptq", 12, "second document"),
        ("builtin", "'a/b:splt=test'", 12, "Did you mean `split`?"),
    ],
)
def test_a_mistake_gets_its_line_and_advice(load, old, new, line, advice):
    assert old in CLEAN
    with pytest.raises(InputError, match=rf"é\.yaml, line {line}: .*{re.escape(advice)}"):
        load(CLEAN.replace(old, new))


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean `nemotron-bolt`"):
        load_recipe("nemotron-blot")
    assert load_recipe("Nemotron_Bolt").name == "nemotron-bolt"


def test_built_in_recipes_survive_a_round_trip(load):
    assert {"mlp-nvfp4", "mlp-nvfp4-w4a4", "nemotron-bolt", "nemotron-lightning"} <= builtin_files().keys()
    for recipe in list_recipes():
        assert load(dump_recipe(recipe)).model_copy(update={"name": recipe.name}) == recipe
        assert Recipe.model_validate(recipe.published()) == recipe


def test_the_command_lists_prints_and_refuses(load, capsys):
    assert run(["recipes"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == list(builtin_files())
    assert run(["recipes", "nemotron-bolt"]) == 0
    assert load(capsys.readouterr().out).rules == load_recipe("nemotron-bolt").rules
    assert run(["recipes", "mlp-nvfp4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rules"][0]["format"] == "nvfp4-w4a16"
    assert run(["recipes", "absent.yaml"]) == 2
    assert "absent.yaml does not exist" in capsys.readouterr().err


def test_calibration_data_is_found_beside_the_recipe_and_published_by_base_name(load, tmp_path):
    (tmp_path / "rows.csv").touch()
    recipe = load(CLEAN.replace("builtin", "'rows.csv:column=body'"))
    (source,) = recipe.calibration.sources
    assert (source.location, source.options) == (str(tmp_path / "rows.csv"), {"column": "body"})
    assert "data: rows.csv:column=body" in dump_recipe(recipe)
    assert CalibrationSettings(data="owner/set:split=test").label == "owner/set:split=test"


def test_a_rule_needs_both_its_pattern_and_its_component():
    rule = Rule(match=("*.in_proj",), component=("mamba",), format="fp8")
    assert rule.selects("layers.0.mixer.in_proj", "mamba")
    assert not rule.selects("layers.0.mixer.in_proj", "draft")
    assert not rule.selects("layers.0.mixer.out_proj", "mamba")


@pytest.mark.parametrize(
    ("layers", "chosen"),
    [
        (0, [0]),
        ("2-4, 9, -1", [2, 3, 4, 9, 15]),
        ([1, "3-4", -2], [1, 3, 4, 14]),
        ("i < n//8 or i >= 7*n//8 or (i - n//8) % 3 == 2", [0, 1, 4, 7, 10, 13, 14, 15]),
        ("3 <= I < 6 and not i == 4", [3, 5]),
    ],
)
def test_layers(layers, chosen):
    rule = Rule(match="*", format="fp8", layers=layers)
    assert [layer for layer in (None, *range(16)) if rule.holds_for(layer, 16)] == chosen


def test_layers_that_the_model_lacks_are_refused():
    with pytest.raises(InputError, match="layers are 0 to 15"):
        Rule(match="*", format="fp8", layers="1-16").holds_for(0, 16)
    assert Rule(match="*", format="fp8", layers="1-16", optional=True).holds_for(15, 16)
    with pytest.raises(InputError, match="divides by zero"):
        Rule(match="*", format="fp8", layers="n % i == 0").holds_for(0, 16)


def joined(parts, operators):
    return st.tuples(parts, st.sampled_from(operators), parts).map(lambda three: f"({' '.join(three)})")


numbers = st.recursive(
    st.sampled_from("in0138"), lambda inner: joined(inner, ["+", "-", "*", "//", "%"]), max_leaves=4
)
conditions = st.recursive(
    joined(numbers, ["<", "<=", ">", ">=", "==", "!="]),
    lambda inner: joined(inner, ["and", "or"]),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, database=None)
@given(conditions, st.integers(0, 99), st.integers(1, 99))
def test_a_condition_means_what_it_means_in_python(text, i, n):
    try:
        expected = eval(text, {"i": i, "n": n})
    except ZeroDivisionError:
        with pytest.raises(InputError):
            parse_layers(text)(i, n)
    else:
        assert parse_layers(text)(i, n) == expected


def test_the_manual_matches_the_code(load):
    manual = MANUAL.read_text()
    examples = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        assert load(example).rules
    words = [*builtin_files(), *Recipe.model_fields, *Rule.model_fields, *CalibrationSettings.model_fields]
    assert [word for word in words if f"`{word}`" not in manual] == []


@pytest.mark.parametrize(
    ("rule", "idle"),
    [
        ({"component": "experts", "layers": "0, -1"}, "`layers: 0`"),
        ({"match": ["*.experts.*", "*.in_proj"], "component": "experts"}, "'*.in_proj'"),
        ({"component": "experts", "layers": "0, -1", "optional": True}, None),
        ({"component": "experts", "layers": "0-3"}, None),
    ],
)
def test_a_part_of_a_rule_that_fits_nothing_is_named(tiny, tmp_path, rule, idle):
    recipe = write_recipe(tmp_path, rule | {"format": "nvfp4-w4a16"})
    notes = [note for note in plan_export(tiny("bolt"), recipe=recipe).warnings if "no effect" in note]
    assert [note.split(" on ")[1].split(": its")[0] for note in notes] == ([idle] if idle else [])
