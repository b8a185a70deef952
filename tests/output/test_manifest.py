import hashlib
import json

import pytest

from fp4mix.errors import InputError
from fp4mix.output.manifest import (
    MANIFEST_NAME,
    merge_manifests,
    read_manifest,
    record_bytes,
    record_file,
    write_manifest,
)
from tests.support.sample_records import manifest, variant


def test_a_manifest_reads_back(tmp_path):
    written = manifest(side_files={"docs/é.txt": record_bytes(b"x")})
    write_manifest(tmp_path, written)
    assert read_manifest(tmp_path) == written
    assert list(written.files) == ["docs/é.txt", "model.safetensors"]
    assert [path.name for path in tmp_path.iterdir()] == [MANIFEST_NAME]


def test_a_file_is_recorded_by_size_and_sha256(tmp_path):
    data = bytes(range(256)) * 5000
    (tmp_path / "shard").write_bytes(data)
    assert record_file(tmp_path / "shard").model_dump() == {
        "size": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
    }


def edited(**changes):
    return json.dumps(manifest().model_dump() | changes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (edited(version=99, novelty=1), "has version 99.*Upgrade fp4mix"),
        (edited(version="1"), "no version number"),
        ("[]", "no version number"),
        (edited()[:50], "not valid JSON"),
        ("[" * 100_000, "nested over the limit"),
        (edited(variants=[]), "damaged at variants"),
        *[
            (edited(side_files={name: record_bytes(b"").model_dump()}), "inside the folder")
            for name in ("../key", "/etc/key", "a/../../key", "..\\key")
        ],
    ],
    ids=lambda value: value[-20:],
)
def test_a_damaged_or_newer_manifest_is_refused(tmp_path, text, cause):
    (tmp_path / MANIFEST_NAME).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_manifest(tmp_path)


def test_a_folder_without_a_manifest_is_refused(tmp_path):
    with pytest.raises(InputError, match=f"has no {MANIFEST_NAME}"):
        read_manifest(tmp_path)
    with pytest.raises(InputError, match="is not a folder"):
        read_manifest(tmp_path / "missing")


def test_presets_join_and_replace_by_name_or_by_file():
    old = manifest(variant("q8", "gguf"), variant("q6", "gguf"), variant("q3", "gguf"))
    renamed = variant("mine", "gguf", files=old.variant("q3").files)
    merged = merge_manifests(old, manifest(variant("q6", "gguf", size=7), renamed))
    assert [(row.name, row.file_bytes) for row in merged.variants] == [("mine", 100), ("q6", 7), ("q8", 100)]


@pytest.mark.parametrize("new", [manifest(variant("q6", "gguf"), name="other"), manifest(variant())])
def test_only_gguf_files_of_one_model_share_a_folder(new):
    with pytest.raises(InputError, match="Choose another folder"):
        merge_manifests(manifest(variant("q8", "gguf")), new)
