"""obstore's clients, and its errors as Python's own, with no secret in them."""

import errno
import functools
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from gpuarr import process
from gpuarr.errors import UnsupportedError
from gpuarr.storage.client_settings import NO_CREDENTIALS, BadOptions, ClientSettings
from gpuarr.storage.source import UnreachableError

Result = TypeVar("Result")

_BACKOFF = {
    "init_backoff": timedelta(seconds=0.1),
    "max_backoff": timedelta(seconds=15),
    "base": 2,
}
# obstore's own 10 retries would be used up in 3 s.
_RETRIES: dict[str, Any] = {
    "max_retries": 10_000,
    "retry_timeout": timedelta(minutes=3),
    "backoff": _BACKOFF,
}
_FIRST_RETRIES = _RETRIES | {"max_retries": 2, "retry_timeout": timedelta(seconds=3)}
_NO_DEADLINE = timedelta(days=30)  # obstore's limit for a whole request cannot be turned off
# obstore sees no progress while it sends, so an upload gets one timeout for each this many bytes.
_SENT_PER_TIMEOUT = 4 << 20
_METADATA_SERVICE = re.compile(r"/latest/(api/token|meta-data)|/computeMetadata/|/identity/oauth2/")
_ENVIRONMENT = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "HOME")
_MOST_CLIENTS = 16  # each keeps its connections open
_SHORTEST_SECRET = 8

_is_inherited = False


class RangesRefused(OSError):
    """The server ignores Range, or the object has no such bytes."""


class VersionGone(OSError):
    """The object is no longer the one that was asked for."""


class OddKey(OSError):
    """A listing holds a key that obstore cannot parse."""


def check_process() -> None:
    if _is_inherited:
        raise UnreachableError(
            "obstore does not survive a fork, so this process cannot use URLs. Start it with "
            '"spawn", as in DataLoader(multiprocessing_context="spawn"), or read in the parent '
            "process, as gpuarr.Loader does."
        )


def client_for(address: str, options: Mapping[str, Any]) -> "Client":
    """`address` may end in a signed query."""
    check_process()
    environment = [item for item in os.environ.items() if item[0].startswith(_ENVIRONMENT)]
    return _client(_Key(address, repr((options, environment)), options))


def refusal(code: int, why: str, shown: str) -> OSError:
    """For an answer with this status."""
    if code in (404, 410):
        return FileNotFoundError(errno.ENOENT, f"no such object ({why})", shown)
    if code in (401, 403):
        way_out = "check the credentials, in storage_options or the environment"
        return PermissionError(errno.EACCES, f"access was refused ({why}): {way_out}", shown)
    if code in (408, 504):
        return timed_out(shown)
    return OSError(errno.EIO, f"the request failed ({why})", shown)


def timed_out(shown: str) -> OSError:
    way_out = 'try again, or raise "timeout" in storage_options'
    return TimeoutError(errno.ETIMEDOUT, f"no answer came in time: {way_out}", shown)


def untrusted(problem: str, shown: str) -> OSError:
    why = f"the server's certificate is not trusted ({problem})"
    way_out = 'give that of your own authority as "root_certificate" in storage_options'
    return ConnectionError(errno.ECONNABORTED, f"{why}: {way_out}", shown)


def _may_pass(error: Exception, trusts_address: bool) -> bool:
    why = str(getattr(error, "strerror", ""))
    if isinstance(error, ConnectionError) and "certificate" not in why:
        return trusts_address or not re.search("refused|lookup|dns", why)
    return isinstance(error, TimeoutError) or bool(re.search("HTTP (5..|429)", why))


@dataclass(frozen=True, repr=False)
class _Key:
    address: str
    settings: str  # as text, since the options cannot be hashed
    options: Mapping[str, Any] = field(compare=False)


class Client:
    def __init__(self, key: _Key) -> None:
        try:
            with process.no_fork:
                from obstore import store
        except ImportError as error:
            raise ImportError(
                "URLs need obstore. Install gpuarr's cloud extra, or run `pip install obstore`.",
                name="obstore",
            ) from error
        self.settings = ClientSettings(key.address, key.options)
        self._secrets = [key.address.partition("?")[2], *_texts(key.options)]
        # Not before a first answer: a wrong address or certificate would take minutes to show.
        self._is_patient = "retry_config" in key.options
        # Or a presigned URL would be taken for its bucket, and lose its query.
        make = store.HTTPStore.from_url if key.address.startswith("http") else store.from_url
        self._make = functools.partial(make, key.address)
        self._stores: dict[tuple[bool, int], Any] = {}
        self._own_retries = self.settings.store.get("retry_config") or {}

    def request(self, shown: str, action: Callable[[Any], Result], sending: int) -> Result:
        """Give `action` the store. `sending` is the most bytes that it has on their way at once."""
        while True:
            was_patient = self._is_patient
            try:
                result = action(self.store(was_patient, max(1, sending // _SENT_PER_TIMEOUT)))
                self._is_patient = True
                return result
            except Exception as error:
                if not _is_obstores(error):
                    raise
                translated = _translated(error, shown, self._secrets)
            why = str(getattr(translated, "strerror", ""))
            if self.settings.uses_profile and re.search("HTTP 40[013]", why):
                _client.cache_clear()  # the profile may have new keys by the next request
            may_pass = _may_pass(translated, trusts_address=sending > 0)
            if may_pass or "HTTP" in why:
                self._is_patient = True
            if was_patient or not may_pass:
                raise translated  # out here, so that the original is not its context

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        """obstore's retries, for a request that it does not make."""
        self.store()
        retries = _RETRIES | self._own_retries
        backoff, left = _BACKOFF | retries["backoff"], retries["max_retries"]
        pause = backoff["init_backoff"]
        end = time.monotonic() + retries["retry_timeout"].total_seconds()
        while True:
            try:
                result = attempt()
                self._is_patient = True
                return result
            except OSError as error:
                if not left or time.monotonic() > end or not _may_pass(error, self._is_patient):
                    raise
            time.sleep(pause.total_seconds() * random.SystemRandom().uniform(0.5, 1))
            pause, left = min(pause * backoff["base"], backoff["max_backoff"]), left - 1

    def store(self, is_patient: bool = True, timeouts: int = 1) -> Any:
        """It raises for bad options."""
        if (is_patient, timeouts) in self._stores:
            return self._stores[is_patient, timeouts]
        stall = timedelta(seconds=self.settings.stall_seconds * timeouts)
        http = self.settings.http | {"timeout": _NO_DEADLINE, "read_timeout": stall}
        options = self.settings.store | {"client_options": http}
        try:
            retries = _RETRIES if is_patient else _FIRST_RETRIES
            options["retry_config"] = retries | self._own_retries
            return self._stores.setdefault((is_patient, timeouts), self._make(**options))
        except BaseException as error:
            if not _is_obstores(error) and not isinstance(error, TypeError | LookupError):
                raise
            why = _cleaned(str(error), self._secrets)
        raise BadOptions(f"obstore cannot use these storage_options ({why})")


_client = functools.lru_cache(_MOST_CLIENTS)(Client)


def _is_obstores(error: BaseException) -> bool:
    if type(error) is FileNotFoundError:
        return error.errno is None
    module = type(error).__module__
    return type(error) is ValueError or module.startswith(("obstore", "pyo3"))


def _translated(error: Exception, shown: str, secrets: list[str]) -> Exception:
    kind, text = type(error).__name__, str(error)
    why, status = _cleaned(text, secrets), re.search(r"status code: (\d+)", text)
    code = int(status[1]) if status else 0
    if _METADATA_SERVICE.search(text) and not _METADATA_SERVICE.search(shown):
        return PermissionError(errno.EACCES, NO_CREDENTIALS, shown)
    if "MissingContentLength" in text:
        return UnsupportedError(
            f"the server of {shown} sends no Content-Length, which obstore needs: download the "
            "file, and open the copy"
        )
    if kind == "InvalidPathError":
        return OddKey(errno.EINVAL, f"a key is no valid name for obstore ({why})", shown)
    if isinstance(error, ValueError):
        return ValueError(f"{shown} is no valid name for an object ({why})")
    if isinstance(error, FileNotFoundError) or kind == "NotFoundError":
        return refusal(404, why, shown)
    if kind in ("PermissionDeniedError", "UnauthenticatedError"):
        return refusal(403, why, shown)
    if kind == "PreconditionError":
        return VersionGone(errno.ESTALE, why, shown)
    if kind == "NotSupportedError" or code == 416 or "NotPartial" in text:
        return RangesRefused(errno.EIO, f"the server refused a range of bytes ({why})", shown)
    if re.search(r"kind: Timeout|\bTimedOut\b", text):
        return timed_out(shown)
    if status is None and (problem := re.search(r"InvalidCertificate\(\s*(\w+)", text)):
        return untrusted(problem[1], shown)
    if status is None and "HttpError" in text:
        cause = re.search(r'(?:message|error): "([^"]+)"', text)
        why = _cleaned(cause[1], secrets) if cause else why
        return ConnectionError(errno.ECONNABORTED, f"the connection failed ({why})", shown)
    return refusal(code, why, shown)


def _cleaned(text: str, secrets: list[str]) -> str:
    """A server's answer can repeat the request, signature and all, so only its code is kept."""
    text = text.partition("\n\nDebug source")[0]
    if status := re.search(r"status code: (\d+ [\w ]*)", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return f"HTTP {status[1]}" + (f", {code[1]}" if code else "")
    text = re.sub(r"\w+://\S+", "its URL", text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "...") if len(secret) >= _SHORTEST_SECRET else text
    return text.partition("\n")[0][:300]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _texts(item)


def _note_fork() -> None:
    """Its threads stay in the parent, and a request would wait for them for ever."""
    global _is_inherited
    _is_inherited = "obstore" in sys.modules


os.register_at_fork(after_in_child=_note_fork)
