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
    match error:
        case errors.HFValidationError():
            return InputError, "that is not a valid Hub id. Write it as OWNER/NAME."
        case errors.LocalTokenNotFoundError():
            return InputError, f"no token was found; {_LOGIN}."
        case errors.GatedRepoError():
            return InputError, f"the repository is gated. Accept its terms on its Hub page, then {_LOGIN}."
        case errors.RevisionNotFoundError():
            return InputError, "it has no such revision. Pass one of its branches, tags or commits."
        case errors.RepositoryNotFoundError():
            return (
                InputError,
                f"the Hub has no such repository. Check the spelling; if it is private, {_LOGIN}.",
            )
        case errors.OfflineModeIsEnabled():
            return HubUnreachableError, "HF_HUB_OFFLINE is set. Unset it to use the Hub."
        case errors.HfHubHTTPError():
            return _explain_status(error.response.status_code, error.server_message)
    return HubUnreachableError, (
        f"the Hub cannot be reached ({str(error) or type(error).__name__}). "
        "Check the network, the proxy and HF_ENDPOINT, then run the command again."
    )


def _explain_status(status: int, message: str | None) -> tuple[type[Fp4mixError], str]:
    # The client's own text holds the URL, which may be signed.
    answer = f"HTTP {status}: {message}" if message else f"HTTP {status}"
    if status == 401:
        return InputError, f"the Hub refused the token ({answer}); {_LOGIN}."
    if status == 403:
        return InputError, f"access is denied ({answer}). Use a token that has this permission."
    if status == 412:
        return Fp4mixError, "someone else committed to it meanwhile. Run the command again."
    if status == 429:
        return (
            HubUnreachableError,
            f"the Hub's rate limit is reached ({answer}). Run the command again later.",
        )
    if status >= 500:
        return HubUnreachableError, f"the Hub failed ({answer}). Run the command again later."
    return Fp4mixError, f"the Hub refused the request ({answer})."
