"""Whether an upload will be allowed, found out before the work that it would publish."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from httpx2 import Timeout, codes
from huggingface_hub import HfApi, get_session
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id

from fp4mix.checkpoint.hub_errors import hub_errors
from fp4mix.errors import InputError
from fp4mix.output.manifest import CARD_NAME, SourceRecord
from fp4mix.upload.changes import read_remote, read_remote_manifest

_SILENCE_SECONDS = 300


@contextmanager
def upload_errors(repo_id: str) -> Iterator[None]:
    """Also limits how long the Hub may stay silent. The client's upload calls take no timeout."""
    session = get_session()
    before, session.timeout = session.timeout, Timeout(_SILENCE_SECONDS)
    try:
        with hub_errors(repo_id, "upload to"):
            yield
    finally:
        session.timeout = before


def check_repo_id(repo_id: str, source_id: str | None) -> None:
    with upload_errors(repo_id):
        validate_repo_id(repo_id)
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repo_id, re.ASCII):
        raise InputError(f"Cannot upload to {repo_id}: write the repository as OWNER/NAME.")
    if source_id and repo_id.lower() == source_id.lower():
        raise InputError(
            f"{repo_id} is the source, whose weights would be replaced. Choose another repository."
        )


def check_access(api: HfApi, repo_id: str, source: SourceRecord, target: str, *, replace: bool) -> bool:
    """Refuses an upload that would be refused. False if only creating the repository can tell.

    The Hub limits how often a token may ask who it is, and one `api` asks once.
    """
    with upload_errors(repo_id):
        account = api.whoami(cache=True)
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError(f"Cannot upload to {repo_id}: the token may only read. Use one that may write.")
        remote = read_remote(repo_id)
        if remote.commit is None:
            # A token need not list its organisations.
            owners = {owner["name"].lower() for owner in (account, *account.get("orgs", []))}
            return repo_id.split("/")[0].lower() in owners
        read_remote_manifest(remote, source, target, replace)
        try:
            api.auth_check(repo_id, write=True)
        except HfHubHTTPError as error:
            # The repository exists, so this is a mirror without the route, and the upload itself will tell.
            if error.response.status_code != 404:
                raise
    return True


def check_card(repo_id: str, card: bytes) -> None:
    """Asks what the commit will ask, which comes only after the weights have been sent."""
    with upload_errors(repo_id):
        request = {"content": card.decode(), "repoType": "model"}
        response = get_session().post(
            f"{HfApi().endpoint}/api/validate-yaml", json=request, headers=build_hf_headers()
        )
        if response.status_code == codes.BAD_REQUEST:
            reasons = "; ".join(str(each.get("message")) for each in response.json().get("errors", []))
            raise InputError(
                f"Cannot upload to {repo_id}: the Hub rejects the metadata of {CARD_NAME} ({reasons}). "
                "Correct it, and run the command again."
            )
        hf_raise_for_status(response)


def create_repository(repo_id: str, *, private: bool) -> None:
    with upload_errors(repo_id):
        HfApi().create_repo(repo_id, private=private, exist_ok=True)
