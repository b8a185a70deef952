"""Reading from the Hub: the real client against a loopback server."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants, hf_hub_download

from fp4mix.checkpoint.hub import HubStore
from fp4mix.checkpoint.source import open_checkpoint
from fp4mix.errors import Fp4mixError, InputError
from tests.support.hub_server import point_client_at, sha256

SHARDS = [f"model-{number:05}-of-00012.safetensors" for number in range(1, 13)]
FILES = {name: random.Random(name).randbytes(50_000) for name in SHARDS} | {
    "config.json": b'{"model_type": "llama"}',
    "docs/é x.txt": b"notes",
}


@pytest.fixture
def repo(hub):
    return hub.publish("acme/tiny", FILES)


@pytest.fixture
def cut_network(tmp_path, monkeypatch):
    """Points the client at a port of ours that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield lambda: point_client_at(url, tmp_path / "hf-home", monkeypatch)


def shards_in(folder):
    return sorted(path.name for path in folder.rglob("*.safetensors"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_range_downloads_nothing_else(hub, repo):
    store = HubStore("acme/tiny")
    assert store.sizes == {name: len(data) for name, data in FILES.items()}
    assert store.read_range(SHARDS[0], 8, 100) == FILES[SHARDS[0]][8:108]
    assert hub.downloaded_bytes(FILES[SHARDS[0]]) == 100
    assert store.read_range("docs/é x.txt", 2, 100) == b"tes"
    assert store.read_range("config.json", 500, 8) == b""


def test_a_mirror_that_ignores_ranges_gives_the_same_bytes(hub, repo):
    hub.honours_ranges = False
    assert HubStore("acme/tiny").read_range(SHARDS[0], 40_000, 100) == FILES[SHARDS[0]][40_000:40_100]


def test_a_store_stays_on_its_commit(hub, repo):
    store, first = HubStore("acme/tiny"), repo.head
    hub.publish("acme/tiny", FILES | {SHARDS[0]: b"retrained"})
    assert (store.revision, store.path(SHARDS[0]).read_bytes()) == (first, FILES[SHARDS[0]])
    newer = HubStore("acme/tiny")
    assert [name for name in FILES if newer.stamp(name) != store.stamp(name)] == [SHARDS[0]]
    assert HubStore("acme/tiny", first).stamp(SHARDS[0]) == store.stamp(SHARDS[0])


def test_streaming_holds_a_few_shards_and_fetches_each_once(hub, repo, tmp_path):
    folder = tmp_path / "stream"
    store = HubStore("acme/tiny", stream_into=folder)
    assert store.download_room(SHARDS) == (folder, 7 * 50_000)
    for index, name in enumerate(SHARDS):
        store.look_ahead([name], SHARDS[index + 1 :])
        assert store.path(name).read_bytes() == FILES[name]
        # The next two arrive unasked.
        wait_until(lambda index=index: shards_in(folder) == SHARDS[index : index + 3])
    store.close()
    assert not folder.exists()
    assert not (tmp_path / "hf-home" / "hub").exists()
    assert {hub.downloaded_bytes(FILES[name]) for name in SHARDS} == {50_000}


def test_streaming_stays_bounded_when_every_shard_is_needed_again(repo, tmp_path):
    store = HubStore("acme/tiny", stream_into=tmp_path / "stream")
    for index, name in enumerate(SHARDS):
        store.look_ahead([name], SHARDS[index + 1 :] + SHARDS)
        assert store.path(name).read_bytes() == FILES[name]
        assert len(shards_in(tmp_path / "stream")) <= 4
    store.close()


def test_streaming_uses_the_cache_and_leaves_it_alone(hub, repo, tmp_path):
    HubStore("acme/tiny").path(SHARDS[0])
    before = contents(tmp_path / "hf-home" / "hub")
    store = HubStore("acme/tiny", stream_into=tmp_path / "stream")
    for name in SHARDS[:2]:
        store.look_ahead([name], [])
        assert store.path(name).read_bytes() == FILES[name]
    store.close()
    assert contents(tmp_path / "hf-home" / "hub") == before
    assert hub.downloaded_bytes(FILES[SHARDS[0]]) == 50_000


def test_streaming_reuses_a_killed_runs_whole_shards_of_the_same_commit_only(hub, repo, tmp_path):
    folder = tmp_path / "stream"
    left = HubStore("acme/tiny", stream_into=folder).path(SHARDS[0])
    half = left.with_name("x.incomplete")
    half.write_bytes(b"half")
    again = HubStore("acme/tiny", stream_into=folder)
    again.path(SHARDS[0])
    again.path(SHARDS[1])
    assert hub.downloaded_bytes(FILES[SHARDS[0]]) == 50_000
    assert not half.exists()
    hub.publish("acme/tiny", FILES | {SHARDS[0]: b"retrained"})
    assert HubStore("acme/tiny", stream_into=folder).path(SHARDS[0]).read_bytes() == b"retrained"
    assert shards_in(folder) == SHARDS[:1]


def test_threads_share_one_download(hub, repo, tmp_path):
    store = HubStore("acme/tiny", stream_into=tmp_path / "stream")
    with ThreadPoolExecutor(4) as pool:
        assert {path.read_bytes() for path in pool.map(store.path, SHARDS[:1] * 8)} == {FILES[SHARDS[0]]}
    assert hub.downloaded_bytes(FILES[SHARDS[0]]) == 50_000


def test_a_dropped_download_goes_on_where_it_broke(hub, repo, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 500)
    hub.fail("GET", "/cdn/", "drop", times=2)
    store = HubStore("acme/tiny", stream_into=tmp_path / "stream")
    assert store.path(SHARDS[0]).read_bytes() == FILES[SHARDS[0]]
    assert [sent for _, path, sent in hub.requests if path.startswith("/cdn/")] == [25_000, 12_500, 12_500]


def test_a_dropped_range_is_asked_for_again(hub, repo):
    hub.fail("GET", "/cdn/", "drop", times=1)
    assert HubStore("acme/tiny").read_range(SHARDS[0], 0, 1000) == FILES[SHARDS[0]][:1000]
    assert hub.downloaded_bytes(FILES[SHARDS[0]]) == 1500


def test_a_shard_that_keeps_failing_is_named_and_leaves_no_part(hub, repo, tmp_path):
    hub.fail("GET", sha256(FILES[SHARDS[1]]), "drop")
    store = HubStore("acme/tiny", stream_into=tmp_path / "stream")
    store.look_ahead(SHARDS[:1], SHARDS[1:2])
    store.path(SHARDS[0])
    with pytest.raises(Fp4mixError, match=f"download {SHARDS[1]} .* run the command again"):
        store.path(SHARDS[1])
    assert shards_in(tmp_path / "stream") == SHARDS[:1]
    hub.faults.clear()
    assert store.path(SHARDS[1]).read_bytes() == FILES[SHARDS[1]]
    store.close()


def test_without_a_network_the_cache_serves_with_the_same_stamps(repo, cut_network, caplog):
    online = HubStore("acme/tiny")
    for name in FILES:
        online.path(name)
    cut_network()
    offline = HubStore("acme/tiny")
    assert (offline.revision, offline.sizes) == (online.revision, online.sizes)
    assert [offline.stamp(name) for name in FILES] == [online.stamp(name) for name in FILES]
    assert offline.read_range(SHARDS[3], 5, 5) == FILES[SHARDS[3]][5:10]
    assert offline.download_room(SHARDS) is None
    assert "local cache" in caplog.text


def test_a_cache_without_a_listing_serves_only_in_offline_mode(hub, cut_network, monkeypatch):
    hub.publish("acme/tiny", FILES | {"tokenizer.json": b"{}"})
    for name in ("config.json", "tokenizer.json", *SHARDS):
        hf_hub_download("acme/tiny", name)
    cut_network()
    with pytest.raises(InputError, match=r"cache may lack some of its files.*pass the folder"):
        HubStore("acme/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert HubStore("acme/tiny").path(SHARDS[0]).read_bytes() == FILES[SHARDS[0]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_cached_file_that_is_cut_short_is_fetched_again(repo, tmp_path, stream):
    os.truncate(HubStore("acme/tiny").path(SHARDS[0]), 1000)
    store = HubStore("acme/tiny", stream_into=tmp_path / "stream" if stream else None)
    assert store.read_range(SHARDS[0], 990, 20) == FILES[SHARDS[0]][990:1010]
    assert store.path(SHARDS[0]).read_bytes() == FILES[SHARDS[0]]


def test_a_cached_file_that_was_edited_is_neither_used_nor_lost(repo):
    path = HubStore("acme/tiny").path("config.json")
    path.write_bytes(b"{}")
    with pytest.raises(InputError, match=r"config\.json was edited"):
        HubStore("acme/tiny").path("config.json")
    assert path.read_bytes() == b"{}"


def test_a_listing_that_stalls_is_asked_for_again(hub, repo, monkeypatch):
    monkeypatch.setattr("fp4mix.checkpoint.hub_listing.TIMEOUT_SECONDS", 0.5)
    hub.fail("GET", "/tree/", "stall", times=1)
    assert HubStore("acme/tiny").sizes.keys() == FILES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("fetched_ahead", [False, True])
def test_ctrl_c_ends_an_export_whose_xet_download_hangs(tiny, hub, tmp_path, fetched_ahead):
    hub.publish("acme/tiny", tiny("llama", shards=2))
    if fetched_ahead:
        checkpoint = open_checkpoint(HubStore("acme/tiny"))
        checkpoint.read("model.embed_tokens.weight")
    hub.offers_xet = True
    xet = {
        "HF_HUB_DISABLE_XET": "0",
        "HF_XET_TELEMETRY_ENABLED": "0",
        "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": hub.storage_url,
    }
    command = [sys.executable, "-m", "fp4mix", "export", "acme/tiny", tmp_path / "out", "--rounding", "max"]
    child = subprocess.Popen(
        command,
        env=os.environ | xet,
        stderr=subprocess.PIPE,
        # A shell leaves the signal ignored in its background jobs.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        assert hub.stalled.wait(120)
        child.send_signal(signal.SIGINT)
        assert b"Traceback" not in child.communicate(timeout=20)[1]
        assert child.returncode == 130
    finally:
        child.kill()


def test_no_network_and_no_copy(cut_network):
    cut_network()
    with pytest.raises(InputError, match=r"cannot be reached.*cache has no copy"):
        HubStore("acme/tiny")


def test_offline_mode_is_named(hub, repo, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        HubStore("acme/tiny")
    assert not hub.requests


@pytest.mark.parametrize(
    ("repo_id", "revision", "cause"),
    [
        ("acme/missing", None, "no such repository"),
        ("acme/tiny", "v9", "no such revision"),
        ("a/b/c", None, "not a valid Hub id"),
    ],
)
def test_a_wrong_name_is_refused(repo, repo_id, revision, cause):
    with pytest.raises(InputError, match=cause):
        HubStore(repo_id, revision)


def test_a_gated_repository_says_what_to_do(hub):
    hub.publish("acme/gated", FILES, gated=True)
    store = HubStore("acme/gated")
    for read in (lambda: store.path("config.json"), lambda: store.read_range(SHARDS[0], 0, 8)):
        with pytest.raises(InputError, match=r"gated. Accept its terms.*hf auth login"):
            read()


def test_a_private_repository_needs_the_token(hub, monkeypatch):
    hub.publish("acme/private", FILES, private=True)
    assert HubStore("acme/private").read_range("config.json", 0, 2) == b'{"'
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="if it is private, log in"):
        HubStore("acme/private")
