"""An object in a bucket or on a web server, and all that is done with one but reading it."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self
from urllib.parse import quote

from gpuarr import interrupts, process
from gpuarr.errors import UnsupportedError
from gpuarr.layout.grid import divide_up
from gpuarr.storage import clients, credentials, read_ahead
from gpuarr.storage.local import LocalFile
from gpuarr.storage.odd_keys import list_with_boto3
from gpuarr.storage.source import ByteSource

_WEB = ("http", "https")
_BUCKETS = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl")
_WEB_HOST = re.compile(r"(\[[0-9a-fA-F:.]+\]|[^@:\s]+)(:[0-9]+)?")
_BUCKET = re.compile(r"[\w.-]+(@[\w.-]+)?")  # Azure's can name its account too

PART_BYTES = 8 << 20
_MOST_PARTS = 9_000  # S3 takes 10,000
_PARTS_IN_FLIGHT_BYTES = 128 << 20

OnSent = Callable[[int, int], object]  # takes the bytes sent, and the file's size


@dataclass(frozen=True, repr=False)
class Url:
    """As text it has no query, since that may be a signature. Nor has a plain pickle of it."""

    root: str  # the scheme and the host or bucket
    key: str  # on the web, as the URL spells it
    query: str  # with its "?"
    options: Mapping[str, Any]
    lacks_credentials: bool = False  # a pickle left them out
    keeps_unsent: bool = True  # the file of a failed upload

    @classmethod
    def parse(cls, text: str, options: Any) -> Self:
        is_dict = isinstance(options, Mapping | None)
        if not is_dict or not all(isinstance(name, str) for name in options or ()):
            raise TypeError("storage_options must be a dict of obstore's settings, by name")
        scheme, _, rest = text.partition("://")
        if (scheme := scheme.lower()) not in (*_WEB, *_BUCKETS):
            raise UnsupportedError(
                f"gpuarr knows s3://, gs://, az:// and http(s)://, but not {scheme}://. Give a "
                "path, or open it with fsspec and give the file object."
            )
        mark = query = ""
        if scheme in _WEB:
            rest, mark, query = rest.partition("#")[0].strip().partition("?")
        host, _, key = rest.partition("/")
        is_signed = scheme not in _WEB and re.search(r"\?[\w-]+=", key)
        if is_signed or not (_WEB_HOST if scheme in _WEB else _BUCKET).fullmatch(host):
            raise ValueError(  # without the URL
                f"the URL must look like {scheme}://{'host' if scheme in _WEB else 'bucket'}"
                "/name.h5. Credentials belong in storage_options."
            )
        if scheme not in _WEB and (not key or key.endswith("/")):
            raise IsADirectoryError(
                errno.EISDIR, "the URL needs an object's name", f"{scheme}://{rest}"
            )
        if scheme not in _WEB and "" in key.split("/"):
            raise ValueError(f"{scheme}://{rest} is no valid name for an object: drop a slash")
        return cls(f"{scheme}://{host}", key, mark + query, dict(options or {}))

    def __str__(self) -> str:
        return f"{self.root}/{self.key}"

    __repr__ = __str__

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if credentials.is_for_a_worker():
            return Url, (self.root, self.key, self.query, self.options, self.lacks_credentials)
        public = credentials.public_options(self.options)
        lacks = self.lacks_credentials or bool(self.query) or public != self.options
        return Url, (self.root, self.key, "", public, lacks)

    @property
    def is_bucket(self) -> bool:
        return not self.root.startswith(_WEB)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def with_key(self, key: str) -> Self:
        return replace(self, key=key)

    def beside(self, name: str) -> Self:
        """Whatever the name is, the result lies within this one's folder."""
        if {"", ".", ".."}.intersection(parts := name.removeprefix("./").split("/")):
            raise UnsupportedError(f"{self} names {name!r:.100}, which is not within its folder")
        name = "/".join(parts if self.is_bucket else map(quote, parts))
        return self.with_key(self.key.removesuffix(self.name) + name)

    def redirected(self) -> Self | None:
        """Where it leads, with no header for another host. None if that is not known now.

        obstore would then follow the redirect, so with a query or headers to give away it raises.
        """
        if self.is_bucket:
            return self
        with process.no_fork:
            from gpuarr.storage.redirects import final_address  # urllib is slow to import

        address = f"{self}{self.query}"
        client = clients.client_for(self.root + self.query, self.options)
        look_up = partial(final_address, address, client.settings, str(self))
        if self.query or client.settings.http.get("default_headers"):
            final = client.retrying(look_up)
        else:
            try:
                final = look_up()
            except (OSError, UnsupportedError):
                return None
        if final == address:
            return self
        target = self.parse(final, self.options)
        if target.root == self.root:
            return target
        return replace(target, options=_without_headers(self.options))

    def request(self, action: Callable[[Any, str], Any], sending: int = 0, shown: str = "") -> Any:
        """`action` takes a store and a key. Ctrl-C has to wait for it."""
        address, key = self.root + self.query, self.key
        # obstore would spell such a path in its own way, which can break a signature.
        if not self.is_bucket and not (re.fullmatch(r"[\w.-]+(/[\w.-]+)*", key, re.A)):
            address, key = f"{self}{self.query}", ""
        try:
            client = clients.client_for(address, self.options)
            return client.request(shown or str(self), lambda at: action(at, key), sending)
        except OSError as error:
            if self.lacks_credentials and error.strerror:
                _add_to_message(
                    error,
                    ". This handle came from a pickle, which holds no credentials and no query: "
                    "open the URL again with them",
                )
            raise

    def ask(self, action: Callable[[Any, str], Any]) -> Any:
        """The same, for a request that can be left behind."""
        clients.check_process()
        return read_ahead.soon(
            lambda: (self.redirected() or self).request(action, shown=str(self))
        )()

    def exists(self) -> bool:
        def describe(store: Any, key: str) -> Any:  # a web URL may be signed for GET only
            return store.head(key) if self.is_bucket else store.get(key).meta

        try:
            return bool(self.ask(describe))
        except FileNotFoundError:
            return False

    def listing(self, folder: str, *, deep: bool) -> dict[str, int]:
        """The keys in a folder of this one's bucket, with their sizes."""

        def list_keys(store: Any, _: str) -> Any:
            if deep:
                return store.list(folder or None).collect()
            return store.list_with_delimiter(folder or None)["objects"]

        return {entry["path"]: entry["size"] for entry in self.ask(list_keys)}

    def files(self, folder: str, *, deep: bool, wanted: Callable[[str], bool]) -> list[str]:
        """The wanted keys in a folder, without those that only mark a folder."""
        try:
            sizes = self.listing(folder, deep=deep)
        except clients.OddKey:
            settings = clients.client_for(self.root, self.options).settings
            sizes = list_with_boto3(self.root, settings, folder, deep)
        parents = {key.rpartition("/")[0] for key in sizes}

        def is_marker(key: str) -> bool:  # obstore drops the slash that ends one
            return key in parents or key.endswith("_$folder$") or not self.with_key(key).exists()

        return [key for key, size in sizes.items() if wanted(key) and (size or not is_marker(key))]

    def delete(self, keys: list[str]) -> None:
        if keys:
            self.request(lambda store, _: store.delete(keys))

    def check_writable(self) -> None:
        if not self.is_bucket:
            raise UnsupportedError(f"{self} can only be read: save to a path or to a bucket")
        clients.client_for(self.root, self.options).store()

    def upload(self, file: ByteSource, on_sent: OnSent | None = None) -> None:
        """The object appears whole or not at all."""
        size, report = file.size(), on_sent or (lambda sent, size: None)
        step = max(PART_BYTES, divide_up(size, _MOST_PARTS))
        at_once = max(2, _PARTS_IN_FLIGHT_BYTES // step)
        sent = 0

        def parts() -> Iterator[bytes]:
            nonlocal sent  # which stays if the upload starts again
            for start in range(0, size, step):
                sent = max(sent, start - at_once * step)  # the rest may be on their way
                report(sent, size)
                yield file.read_at(start, step)
                interrupts.check()  # an exception here makes obstore abort the upload

        def put(store: Any, key: str) -> None:
            if size <= step:
                store.put(key, file.read_at(0, size), use_multipart=False)
            else:
                store.put(key, parts(), chunk_size=step, max_concurrency=at_once)

        report(0, size)
        interrupts.check()
        self.request(put, sending=min(size, at_once * step))
        report(size, size)


@contextlib.contextmanager
def keeping_unsent(file: LocalFile, location: object) -> Iterator[None]:
    """If the block fails to upload this temporary file, it is moved to one with a name."""
    try:
        yield
    except OSError as error:
        interrupts.check()  # Ctrl-C would take this error's place, and nobody learn of the file
        if isinstance(location, Url) and location.keeps_unsent:
            with contextlib.suppress(OSError):
                note_kept(error, _move_to_a_name(file, location.name))
        raise


def _move_to_a_name(file: LocalFile, name: str) -> str:
    descriptor, path = tempfile.mkstemp(f"-{name[-50:]}", "gpuarr-unsent-")
    try:
        with contextlib.closing(LocalFile(path, descriptor)) as kept:
            # From its end, so that the folder need not have room for two.
            for start in reversed(range(0, file.size(), PART_BYTES)):
                part = file.read_at(start, PART_BYTES)
                file.truncate(start)
                kept.write_at(start, part)
            kept.flush()
    except OSError:
        os.unlink(path)
        raise
    return path


def note_kept(error: OSError, path: str) -> None:
    _add_to_message(error, f" (the finished file is kept at {path} for you to upload)")


def _add_to_message(error: OSError, text: str) -> None:
    error.strerror = f"{error.strerror}{text}"
    error.args = error.errno, error.strerror  # which are what a pickle or a copy takes


def _without_headers(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_headers(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if not name.lower().endswith("default_headers")
    }
