"""What fp4mix and its tests have noted down about vLLM's models, against the installed vLLM."""

import ast
import contextlib
import functools
import inspect
import sys
from collections import defaultdict

import pytest

from fp4mix import InputError
from fp4mix.models.families.declared import FAMILIES
from fp4mix.models.source import open_source
from tests.serving.engine import in_fork
from tests.support import published, zoo

pytestmark = pytest.mark.serving

NEED_CUDA_TO_IMPORT = {"dots3_note_text", "inkling2", "inkling2_loop"}
MODEL_PACKAGES = ("vllm.models.", "vllm.model_executor.models.")


def test_the_zoo_is_the_overlap_of_the_two_registries():
    from vllm import ModelRegistry

    overlap = set(zoo.class_names().values()) & set(ModelRegistry.get_supported_archs())
    assert sorted(zoo.class_names()[name] for name in zoo.CLASSES) == sorted(overlap)


def last_word(name):
    return str(name).strip(".").split(".")[-1]


@functools.cache
def groups_in(module):
    """Read from the source, because many are local to a `load_weights` or set by an `__init__`."""
    groups = defaultdict(set)
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
        match node:
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    match key, value:
                        # orig_to_new_stacked: part -> (whole, place)
                        case ast.Constant(str(part)), ast.Tuple([ast.Constant(str(whole)), _]):
                            groups[whole].add(part)
                        # packed_modules_mapping: whole -> parts
                        case ast.Constant(str(whole)), ast.List(parts):
                            groups[whole].update(getattr(part, "value", None) for part in parts)
            # stacked_params_mapping: (whole, part, place)
            case ast.Tuple([ast.Constant(str(whole)), ast.Constant(str(part)), _]):
                groups[whole].add(part)
    return {frozenset(map(last_word, parts)) for parts in groups.values()}


def vllm_groups(architecture):
    """The sets of names that are joined, in the class's file and those of the models that it builds on."""
    from vllm import ModelRegistry

    model = ModelRegistry.models[architecture].load_model_cls()
    used = [value for value in vars(sys.modules[model.__module__]).values() if inspect.isclass(value)]
    names = {parent.__module__ for each in (model, *used) for parent in each.__mro__}
    groups = {group for name in names if name.startswith(MODEL_PACKAGES) for group in groups_in(name)}
    # Some are listed under the names that they get at load.
    renames = getattr(getattr(model, "hf_to_vllm_mapper", None), "orig_to_new_substr", {})
    on_disk = {last_word(new): last_word(old) for old, new in renames.items() if new}
    return groups | {frozenset(on_disk.get(part, part) for part in group) for group in groups}


def left_apart(model, groups):
    """The groups whose matrices fp4mix neither gives one scale nor keeps all unquantized."""
    blocks = defaultdict(dict)
    for weight in model.weights.values():
        if weight.layer is not None and weight.name.endswith(".weight"):
            block, _, name = weight.module.rpartition(".")
            blocks[block][name] = None if weight.protected else weight.fused_name
    return [
        (block, sorted(group))
        for block, fates in blocks.items()
        for group in groups
        if group <= fates.keys() and len({fates[name] for name in group}) > 1
    ]


def survey(folder):
    """vLLM's groups by fp4mix's name for the family, and those left apart by model type."""
    by_family, apart = defaultdict(set), {}
    for name in set(zoo.CLASSES) - zoo.UNBUILDABLE.keys() - NEED_CUDA_TO_IMPORT:
        source = (published if name in published.FAMILIES else zoo).build(name, folder / name)
        with contextlib.suppress(InputError):  # What is refused is not exported wrongly.
            model, groups = open_source(source), vllm_groups(zoo.class_names()[name])
            by_family[model.family.name] |= groups
            apart[name] = left_apart(model, groups)
    return dict(by_family), apart


@pytest.fixture(scope="module")
def surveyed(tmp_path_factory):
    return in_fork(survey, tmp_path_factory.mktemp("zoo"))  # Other tests should not inherit those imports.


def test_whatever_vllm_joins_fp4mix_joins(surveyed):
    _, apart = surveyed
    assert apart.keys() >= published.FAMILIES.keys()
    assert {name: groups for name, groups in apart.items() if groups} == {}


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family.fused], ids=lambda each: each.name
)
def test_a_family_declares_only_groups_of_vllm(surveyed, family):
    by_family, _ = surveyed
    assert set(map(frozenset, family.fused.values())) <= by_family[family.name]


def test_a_group_that_fp4mix_lacks_is_noticed(tiny):
    apart = left_apart(open_source(tiny("llama")), {frozenset({"q_proj", "o_proj"})})
    assert apart == [(f"model.layers.{layer}.self_attn", ["o_proj", "q_proj"]) for layer in (0, 1)]
