"""The real Xet client against storage that fails, and a Hub that stops answering."""

import os
import subprocess
import sys
import threading

import pytest

from fp4mix import Fp4mixError, export_model, upload_checkpoint
from fp4mix.upload import access
from tests.support.hub_server import Handler, Refusal, is_large, sha256

REPO = "acme/tiny"


@pytest.fixture(scope="module")
def export(tiny, tmp_path_factory):
    return export_model(tiny("llama"), tmp_path_factory.mktemp("export") / "out", rounding="max").output


def run_with_failing_xet(hub, monkeypatch, status, *arguments):
    """The Hub hands out Xet tokens for its storage, which answers every request with `status`."""
    route, resolve = Handler.route, Handler.resolve
    access = {"accessToken": "xet", "exp": 2**32, "casUrl": hub.storage_url}
    access_headers = dict(
        zip(("X-Xet-Access-Token", "X-Xet-Token-Expiration", "X-Xet-Cas-Url"), access.values(), strict=True)
    )

    def route_xet(handler, path):
        if "/xet-" in path:
            return 200, access, access_headers
        if handler.token == "xet":
            raise Refusal(status, "Injected")
        return route(handler, path)

    def resolve_to_xet(handler, repo_id, revision, name):
        code, body, headers = resolve(handler, repo_id, revision, name)
        xet = {"X-Xet-Hash": sha256(b""), "X-Xet-Refresh-Route": f"{hub.url}/xet-read-token"}
        return code, body, headers | (xet if is_large(name) else {})

    monkeypatch.setattr(Handler, "route", route_xet)
    monkeypatch.setattr(Handler, "resolve", resolve_to_xet)
    settings = {
        "HF_HUB_DISABLE_XET": "0",
        "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": hub.storage_url,
        "HF_XET_TELEMETRY_ENABLED": "0",
        "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1",
        "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
    }
    command = [sys.executable, "-m", "fp4mix", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("command", "status"), [("download", 401), ("upload", 500)])
def test_a_failure_of_xet_is_a_message(hub, tiny, export, tmp_path, monkeypatch, command, status):
    hub.publish("acme/source", tiny("llama"))
    arguments = {
        "download": ("export", "acme/source", tmp_path / "out", "--rounding", "max"),
        "upload": ("upload", export, REPO),
    }
    done = run_with_failing_xet(hub, monkeypatch, status, *arguments[command])
    assert done.returncode == 1
    assert f"Cannot {command}" in done.stderr and str(status) in done.stderr
    for words in ("Traceback", "free space", hub.storage_url):
        assert words not in done.stderr, done.stderr


@pytest.mark.parametrize("stalled", ["create", "commit"])
def test_an_upload_gives_up_on_a_silent_hub(hub, export, monkeypatch, stalled):
    over = threading.Event()
    monkeypatch.setattr(Handler, stalled, lambda *_: (over.wait(20), (503, {}, {}))[1])
    monkeypatch.setattr(access, "_SILENCE_SECONDS", 1)
    try:
        with pytest.raises(Fp4mixError, match="timed out"):
            upload_checkpoint(export, REPO)
    finally:
        over.set()
