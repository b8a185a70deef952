"""The Hub client's failures, as messages that name the cause and the remedy."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import errors

from fp4mix.errors import Fp4mixError, InputError

_LOGIN = "log in with `hf auth login` or set HF_TOKEN"
_CLIENT_ERRORS = (
    httpx2.HTTPError,
    errors.HFValidationError,
    errors.LocalEntryNotFoundError,
    errors.LocalTokenNotFoundError,
    errors.OfflineModeIsEnabled,
)
# A URL may be signed.
_URL = re.compile(r"https?://\S+")


class HubUnreachableError(Fp4mixError):
    """The network or the Hub is down, so the same request may succeed later."""


# By the client's class of error, or else by HTTP status: what we raise, and why. The first that fits wins.
_REASONS: dict[type[Exception] | int, tuple[type[Fp4mixError], str]] = {
    errors.HFValidationError: (InputError, "that is not a valid Hub id. Write it as OWNER/NAME."),
    errors.LocalTokenNotFoundError: (InputError, f"no token was found; {_LOGIN}."),
    errors.GatedRepoError: (
        InputError,
        f"the repository is gated. Accept its terms on its Hub page, then {_LOGIN}.",
    ),
    errors.RevisionNotFoundError: (
        InputError,
        "it has no such revision. Pass one of its branches, tags or commits.",
    ),
    errors.RepositoryNotFoundError: (
        InputError,
        f"the Hub has no such repository. Check the spelling; if it is private, {_LOGIN}.",
    ),
    errors.OfflineModeIsEnabled: (HubUnreachableError, "HF_HUB_OFFLINE is set. Unset it to use the Hub."),
    401: (InputError, f"the Hub refused the token ({{}}); {_LOGIN}."),
    403: (InputError, "access is denied ({}). Use a token that has this permission."),
    412: (Fp4mixError, "someone else committed to it meanwhile. Run the command again."),
    429: (HubUnreachableError, "the Hub's rate limit is reached ({}). Run the command again later."),
    # And any higher status.
    500: (HubUnreachableError, "the Hub failed ({}). Run the command again later."),
    errors.HfHubHTTPError: (Fp4mixError, "the Hub refused the request ({})."),
    Exception: (
        HubUnreachableError,
        "the Hub cannot be reached ({}). Check the network, the proxy and HF_ENDPOINT, "
        "then run the command again.",
    ),
}


@contextmanager
def hub_errors(repo_id: str, action: str) -> Iterator[None]:
    """`action` completes "Cannot ...", as in "download config.json from"."""
    try:
        yield
    except Exception as error:
        if cause := _client_error(error):
            kind, reason = _explain(cause)
        elif _is_failed_transfer(error):
            detail = _URL.sub("the Hub's storage", str(error)).rstrip(".")
            kind, reason = Fp4mixError, f"the transfer failed ({detail}). Run the command again."
        else:
            raise
        raise kind(f"Cannot {action} {repo_id}: {reason}") from error


def _client_error(error: BaseException | None) -> BaseException | None:
    """The client wraps some failures: a shard's, or a request's as a cache miss."""
    if isinstance(error, RuntimeError | errors.LocalEntryNotFoundError):
        inner = _client_error(error.__cause__)
        if inner is not None:
            return inner
    return error if isinstance(error, _CLIENT_ERRORS) else None


def _is_failed_transfer(error: Exception) -> bool:
    """Xet and the large-file protocol raise built-in classes. Our own disk's errors have a number."""
    return isinstance(error, RuntimeError | ValueError) or (isinstance(error, OSError) and not error.errno)


def _explain(error: BaseException) -> tuple[type[Fp4mixError], str]:
    status, detail = 0, str(error) or type(error).__name__
    if isinstance(error, errors.HfHubHTTPError):
        # The client's own text holds the URL, which may be signed.
        status = error.response.status_code
        detail = f"HTTP {status}: {error.server_message}" if error.server_message else f"HTTP {status}"
    kind, reason = next(
        row
        for key, row in _REASONS.items()
        if (key == min(status, 500) if isinstance(key, int) else isinstance(error, key))
    )
    return kind, reason.format(detail)
