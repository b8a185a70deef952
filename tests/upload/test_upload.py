"""Uploads: the real client against a loopback server."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard, snapshot_download

from fp4mix import Fp4mixError, InputError, export_model, upload_checkpoint, verify_checkpoint
from fp4mix.cli import run
from fp4mix.output.card import record_quality
from fp4mix.output.manifest import MANIFEST_NAME, read_manifest
from tests.support.exports import contents
from tests.support.hub_server import READ_TOKEN, TOKEN, is_large, sha256
from tests.support.sample_records import quality

REPO = "acme/tiny-nvfp4"
PRESETS = {"rocmfpx-q8": "Q8_0_ROCMFPX", "rocmfp4-fast": "Q4_0_ROCMFP4_FAST"}


@pytest.fixture(scope="module")
def exports(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    export_model(tiny("llama"), folder / "many", rounding="max", shard_size="120kB", base_model="acme/tiny")
    export_model(tiny("llama"), folder / "few", rounding="search", shard_size="300kB", base_model="acme/tiny")
    for recipe in PRESETS:
        export_model(tiny("llama"), folder / recipe, recipe=recipe, rounding="search")
    assert len(shards(contents(folder / "many"))) > len(shards(contents(folder / "few"))) > 1
    return folder


def shards(files):
    return {name: data for name, data in files.items() if is_large(name)}


def downloaded(tmp_path):
    folder = tmp_path / "downloaded"
    shutil.rmtree(folder, ignore_errors=True)
    snapshot_download(REPO, local_dir=folder)
    assert verify_checkpoint(folder).problems == []
    return folder


def writes(hub):
    return [path for method, path, _ in hub.requests if method in ("POST", "PUT")]


def test_a_fresh_repository_is_private_and_downloads_again(hub, exports, tmp_path, capsys):
    before = contents(exports / "few")
    assert run(["upload", str(exports / "few"), REPO, "--json"]) == 0
    result, repo = json.loads(capsys.readouterr().out), hub.repos[REPO]
    assert repo.private and len(repo.commits) == 2
    assert (result["commit"], result["created"]) == (repo.head, True)
    assert result["files"] == {name: len(data) for name, data in repo.files.items() if name[0] != "."}
    assert all(repo.files[name] == data for name, data in before.items() if name != "README.md")
    card = ModelCard.load(downloaded(tmp_path) / "README.md")
    assert card.data.base_model == "acme/tiny"
    assert f"vllm serve {REPO}" in card.text
    secrets = [TOKEN.encode(), str(tmp_path.parent).encode()]
    assert not [name for name, data in repo.files.items() if any(secret in data for secret in secrets)]
    assert contents(exports / "few") == before


def test_a_second_upload_changes_nothing(hub, exports, capsys):
    assert run(["upload", str(exports / "few"), REPO, "--public"]) == 0
    assert not hub.repos[REPO].private
    hub.requests.clear()
    assert run(["upload", str(exports / "few"), REPO]) == 0
    assert capsys.readouterr().out.endswith("is up to date.\n")
    assert writes(hub) == []


def test_an_update_with_fewer_shards_replaces_them_in_one_commit(hub, exports, tmp_path):
    upload_checkpoint(exports / "many", REPO)
    repo = hub.publish(REPO, hub.repos[REPO].files | {"banner.png": b"picture"})
    commits = len(repo.commits)
    result = upload_checkpoint(exports / "few", REPO)
    assert len(repo.commits) == commits + 1
    assert shards(repo.files) == shards(contents(exports / "few"))
    assert result.deleted == sorted(shards(contents(exports / "many")))
    assert (downloaded(tmp_path) / "banner.png").read_bytes() == b"picture"


def test_weights_that_another_tool_uploaded_do_not_stay_under_our_index(hub, exports):
    stale = ["model.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    repo = hub.publish(REPO, dict.fromkeys([*stale, "notes.txt"], b"old"))
    for folder in ("few", "rocmfpx-q8"):
        with pytest.raises(InputError, match=r"did not upload.*--replace"):
            upload_checkpoint(exports / folder, REPO)
    assert writes(hub) == []
    assert upload_checkpoint(exports / "few", REPO, replace=True).deleted == stale
    assert [name for name, data in repo.files.items() if data == b"old"] == ["notes.txt"]


@pytest.mark.parametrize(
    ("method", "path", "outcome", "status", "cause"),
    [
        ("GET", "/api/models", 401, 2, "refused the token"),
        ("POST", "/preupload/", 401, 2, "refused the token"),
        ("POST", "/objects/batch", 429, 1, "rate limit"),
        ("POST", "/commit/", 429, 1, "rate limit"),
        ("PUT", "second shard", 500, 1, "HTTP 500"),
        ("POST", "/commit/", 500, 1, "HTTP 500"),
        ("POST", "/validate-yaml", 503, 1, "HTTP 503"),
    ],
)
def test_a_failed_update_leaves_the_old_model_and_a_rerun_completes(
    hub, exports, tmp_path, capsys, method, path, outcome, status, cause
):
    upload_checkpoint(exports / "many", REPO)
    repo, new = hub.repos[REPO], shards(contents(exports / "few"))
    head = repo.head
    hub.fail(method, sha256(new[sorted(new)[1]]) if path == "second shard" else path, outcome)
    assert run(["upload", str(exports / "few"), REPO]) == status
    errors = capsys.readouterr().err
    assert cause in errors and "Traceback" not in errors and TOKEN not in errors
    assert repo.head == head
    hub.faults.clear()
    assert run(["upload", str(exports / "few"), REPO]) == 0
    assert shards(contents(downloaded(tmp_path))) == new
    assert len(hub.received) == len(set(hub.received)), "a shard was sent twice"


def test_a_passing_rate_limit_is_waited_out(hub, exports, tmp_path):
    hub.fail("POST", "/preupload/", 429, times=2)
    hub.fail("PUT", "/store/", 429, times=2)
    upload_checkpoint(exports / "few", REPO)
    assert [fault.times for fault in hub.faults] == [0, 0]
    downloaded(tmp_path)


def test_a_commit_whose_reply_is_lost_is_not_made_twice(hub, exports):
    hub.fail("POST", "/commit/", "drop", times=1)
    with pytest.raises(Fp4mixError, match="run the command again"):
        upload_checkpoint(exports / "few", REPO)
    assert upload_checkpoint(exports / "few", REPO).changed == []
    assert len(hub.repos[REPO].commits) == 2


@pytest.mark.parametrize("name", ["config.json", "model-00001-of-00002.safetensors"])
def test_a_listing_that_differs_afterwards_is_an_error(hub, exports, name):
    hub.on_commit = lambda files: files.update({name: files[name][::-1]})
    with pytest.raises(Fp4mixError, match=f"differs from the export in {name}"):
        upload_checkpoint(exports / "few", REPO)


def test_a_damaged_export_is_not_uploaded(hub, exports, tmp_path):
    folder = shutil.copytree(exports / "few", tmp_path / "copy")
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    with pytest.raises(Fp4mixError, match=f"(?s)fails verification.*{shard.name}"):
        upload_checkpoint(folder, REPO)
    assert hub.requests == []


def test_a_dry_run_lists_the_changes_and_makes_none(hub, exports, monkeypatch, capsys):
    upload_checkpoint(exports / "many", REPO)
    hub.requests.clear()
    assert run(["upload", str(exports / "few"), REPO, "--dry-run"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert [name for change, name in rows if change == "delete"] == sorted(shards(contents(exports / "many")))
    assert ["write", "tokenizer.json"] not in rows and ["write", MANIFEST_NAME] in rows
    assert writes(hub) == []
    monkeypatch.delenv("HF_TOKEN")
    assert upload_checkpoint(exports / "few", REPO, dry_run=True).commit is None


@pytest.mark.parametrize(
    ("token", "repo_id", "cause"),
    [
        ("", REPO, "no token was found"),
        ("hf_wrong", REPO, "refused the token"),
        (READ_TOKEN, REPO, "access is denied"),
        (TOKEN, "others/tiny", "access is denied"),
        (TOKEN, "tiny", "OWNER/NAME"),
        (TOKEN, "acme/a b", "OWNER/NAME"),
        (TOKEN, "Acme/Tiny", "is the source"),
    ],
)
def test_a_wrong_token_or_name_is_refused(hub, exports, monkeypatch, token, repo_id, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=cause):
        upload_checkpoint(exports / "few", repo_id)
    assert hub.repos == {}


def test_a_card_that_the_hub_rejects_is_named_before_anything_is_sent(hub, exports, tmp_path):
    folder = shutil.copytree(exports / "few", tmp_path / "copy")
    (folder / "README.md").write_text("---\nbase_model: /models/tiny\n---\n")
    with pytest.raises(InputError, match=r"(?s)README.md.*base_model"):
        upload_checkpoint(folder, REPO)
    assert (hub.repos, hub.received) == ({}, [])


def test_other_files_in_the_folder_stay_behind_with_a_warning(hub, exports, tmp_path, caplog):
    folder = shutil.copytree(exports / "few", tmp_path / "copy")
    (folder / "notes.txt").write_text("private")
    upload_checkpoint(folder, REPO)
    assert "notes.txt" not in hub.repos[REPO].files
    assert "not uploaded: notes.txt" in caplog.text


def test_presets_from_two_folders_share_a_repository_and_a_card(hub, exports, tmp_path):
    q8, fast = (shutil.copytree(exports / recipe, tmp_path / recipe) for recipe in PRESETS)
    record_quality(q8, "Q8_0_ROCMFPX", quality(0.0987))
    record_quality(fast, "Q4_0_ROCMFP4_FAST", quality(0.0456))
    upload_checkpoint(q8, REPO)
    repo = hub.repos[REPO]
    hub.publish(REPO, repo.files | {"README.md": repo.files["README.md"] + b"\nAdded on the Hub.\n"})
    assert upload_checkpoint(fast, REPO).deleted == []
    assert shards(repo.files) == shards(contents(q8) | contents(fast))
    card = ModelCard.load(downloaded(tmp_path) / "README.md").text
    assert all(words in card for words in ("0.0987", "0.0456", "larger and worse", "Added on the Hub."))
    # The same file from a folder that never measured it keeps its figures.
    assert upload_checkpoint(exports / "rocmfpx-q8", REPO).changed == []


def test_a_preset_deleted_on_the_hub_leaves_the_manifest(hub, exports, tmp_path):
    upload_checkpoint(exports / "rocmfpx-q8", REPO)
    hub.publish(REPO, {name: data for name, data in hub.repos[REPO].files.items() if not is_large(name)})
    upload_checkpoint(exports / "rocmfp4-fast", REPO)
    assert [variant.name for variant in read_manifest(downloaded(tmp_path)).variants] == ["Q4_0_ROCMFP4_FAST"]


def test_a_repository_of_presets_takes_no_other_kind_or_model(hub, exports, tiny, tmp_path):
    upload_checkpoint(exports / "rocmfpx-q8", REPO)
    other = shutil.copytree(tiny("llama"), tmp_path / "other")
    export_model(other, tmp_path / "out", recipe="rocmfp4-fast", rounding="search")
    for folder in (exports / "few", tmp_path / "out"):
        with pytest.raises(InputError, match="Choose another repository"):
            upload_checkpoint(folder, REPO)
    assert len(hub.repos[REPO].commits) == 2


def test_another_models_export_is_replaced_only_when_asked(hub, exports, tiny, tmp_path):
    upload_checkpoint(exports / "few", REPO)
    export_model(tiny("qwen2"), tmp_path / "out", rounding="max")
    assert run(["upload", str(tmp_path / "out"), REPO]) == 2
    assert run(["upload", str(tmp_path / "out"), REPO, "--replace"]) == 0
    assert read_manifest(downloaded(tmp_path)).source.name == "tiny-qwen2"
