import json
import subprocess
import sys

import pytest

from tests.support.hub_server import Handler

pytestmark = pytest.mark.slow

CARD = b"""---
configs:
- config_name: news
  data_files: [{split: train, path: news/*.jsonl}]
- config_name: poems
  data_files: [{split: test, path: poems/*.jsonl}]
---
"""
# `datasets` reads its endpoint on import, so this needs a process of its own.
LOAD = """
import sys
import datasets
from fp4mix.calibration.data.samples import load_samples
from fp4mix.checkpoint.source import open_store
from fp4mix.errors import InputError
from fp4mix.recipes.schema import CalibrationSettings

# It would ask a second host, the dataset viewer.
datasets.config.USE_PARQUET_EXPORT = False
for data in sys.argv[2:]:
    try:
        settings = CalibrationSettings(data=data, samples=4, seq_len=32)
        found = load_samples(settings, open_store(sys.argv[1]), {})
        print(found.sources[0].name, found.tokens)
    except InputError as error:
        print(error)
"""


def paths_info(handler, repo_id, revision):
    repo, commit = handler.readable(repo_id, revision)
    files = repo.commits[commit]
    return (
        200,
        [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files],
        {},
    )


def tree(handler, repo_id, revision, folder):
    files = handler.readable(repo_id, revision)[0].files
    entries = [{"type": "directory", "path": name.split("/")[0], "oid": "0"} for name in files if "/" in name]
    entries += [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
    recursive = handler.query.get("recursive", ["false"])[0].lower() == "true"
    start = f"{folder}/" if folder else ""
    inside = {entry["path"]: entry for entry in entries if entry["path"].startswith(start)}
    return 200, [entry for path, entry in inside.items() if recursive or "/" not in path[len(start) :]], {}


def test_a_hub_dataset_is_streamed_only_as_far_as_needed(hub, tiny, monkeypatch):
    routes = (
        ("GET", f"/api/datasets/{Handler.REPO}(?:/revision/(.+))?", "info"),
        ("GET", f"/api/datasets/{Handler.REPO}/tree/([^/]+)(?:/(.+))?", "tree"),
        ("POST", f"/api/datasets/{Handler.REPO}/paths-info/([^/]+)", "paths_info"),
        ("GET", f"/datasets/{Handler.REPO}/resolve/([^/]+)/(.+)", "resolve"),
    )
    monkeypatch.setattr(Handler, "ROUTES", routes)
    monkeypatch.setattr(Handler, "tree", tree)
    monkeypatch.setattr(Handler, "paths_info", paths_info, raising=False)
    rows = "".join(
        json.dumps({"story": f"Story {number} of the day.", "tags": ["a"] if number % 2 else "b"}) + "\n"
        for number in range(999)
    ).encode()
    names = ("news/0.jsonl", "news/1.jsonl", "poems/0.jsonl")
    hub.publish("acme/texts", {"README.md": CARD} | dict.fromkeys(names, rows))

    asked = ["acme/texts:config=news,column=story", "acme/texts:config=poems", "acme/texts", "acme/absent"]
    run = subprocess.run([sys.executable, "-c", LOAD, tiny("llama"), *asked], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    loaded, no_column, no_config, absent = run.stdout.splitlines()
    assert loaded == f"{asked[0]} 128"
    assert "0.jsonl, line 1: " in no_column and "only: story" in no_column
    assert "poems" in no_config and "config=CONFIG" in no_config
    assert "doesn't exist" in absent
    fetched = {
        path.split("/", 6)[-1] for method, path, _ in hub.requests if method == "GET" and "/resolve/" in path
    }
    assert "news/0.jsonl" in fetched and "news/1.jsonl" not in fetched
