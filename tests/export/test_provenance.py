"""An export stays tied to the weights that it was made from."""

import pytest

from fp4mix import InputError, evaluate_checkpoint, export_model, verify_checkpoint
from fp4mix.output.manifest import MANIFEST_NAME, read_manifest
from tests.support.exports import contents, copy_of, edit_json

FAST = {"recipe": "rocmfp4-fast", "rounding": "max"}
Q8 = {"recipe": "rocmfpx-q8", "rounding": "max"}


def test_presets_are_not_lost_to_another_model_of_the_same_name_or_to_a_vllm_export(tiny, tmp_path):
    out = export_model(tiny("llama"), tmp_path / "out", base_model="acme/tiny", **FAST).output
    before = contents(out)
    for source, options in [(tiny("llama", seed=1), Q8), (tiny("llama"), {"rounding": "max"})]:
        with pytest.raises(InputError, match="only GGUF files of the same weights"):
            export_model(source, out, overwrite=True, **options)
    assert contents(out) == before

    export_model(tiny("llama"), out, **Q8)
    assert read_manifest(out).source.repo_id == "acme/tiny"
    next(out.glob("*FAST.gguf")).unlink()
    with pytest.raises(InputError, match=r"lacks .*FAST\.gguf.*--variant"):
        evaluate_checkpoint(out, tiny("llama"), text=tiny("llama") / "README.md")


def test_verify_compares_with_the_commit_that_was_exported(tiny, hub, tmp_path):
    source = copy_of(tiny("llama"), tmp_path)
    hub.publish("acme/tiny", source)
    out = export_model("acme/tiny", tmp_path / "out", rounding="max").output
    (source / "README.md").write_text("Edited since.")
    hub.publish("acme/tiny", source)
    assert verify_checkpoint(out, "acme/tiny").problems == []
    assert "README.md" in verify_checkpoint(out, "acme/tiny", revision="main").problems[0]


def test_a_later_versions_manifest_is_not_called_damage(tiny, tmp_path):
    out = export_model(tiny("llama"), tmp_path / "out", rounding="max").output
    edit_json(out / MANIFEST_NAME, lambda manifest: manifest.update(version=99))
    with pytest.raises(InputError, match="Upgrade fp4mix"):
        verify_checkpoint(out)
