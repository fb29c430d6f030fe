"""Requests to the storage behind a URL. Each has a deadline, and is tried again if it fails."""

import asyncio
import math
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from ..support import client_randomness, randomness, secrets
from ..support.errors import CheckpointError, PipeError

T = TypeVar("T")
PAUSES = (0.5, 2, 8, 16, 32, 64)  # seconds between the tries of a write; a read has only the first three
ANSWER_SECONDS = 60.0  # for one request, besides the time for its bytes
_RETRY_SECONDS = 120.0  # No try begins later than this after the first failure.
_LEAST_RATE = 250_000  # bytes a second
_MOST_UNREPORTED = 2**29  # Clients that report their progress send up to so many bytes between two reports.
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


@dataclass(frozen=True, repr=False)
class Url:
    """It prints without its password."""

    text: str

    def __repr__(self) -> str:
        return secrets.masked(self.text)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")


class _Deadline:
    """For a request that moves ``size`` bytes. Each report of progress moves it on."""

    def __init__(self, size: int = 0) -> None:
        self._size = size
        self._allow(size)

    def _allow(self, size: int) -> None:
        self._seconds = ANSWER_SECONDS + size / _LEAST_RATE
        self._end = time.monotonic() + self._seconds

    def note_progress(self, *_: Any, **__: Any) -> None:
        self._allow(min(self._size, _MOST_UNREPORTED))

    def wait_for(self, request: futures.Future[T]) -> T:
        try:
            while not futures.wait([request], timeout=min(1, self._seconds)).done:
                if time.monotonic() > self._end:
                    raise TimeoutError(f"no answer for {self._seconds:.0f} s")
            return request.result()
        finally:
            request.cancel()  # Or it would keep one of the client's few connections.


def _in_thread(action: Callable[[], T]) -> futures.Future[T]:
    """Clients draw random numbers, and a call that hangs must not keep the process alive."""
    result: futures.Future[T] = futures.Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            with client_randomness.own_random_numbers():
                value = action()
            result.set_result(value)
        except BaseException as error:
            result.set_exception(error)

    Thread(target=work, name="torchsteps-storage", daemon=True).start()
    return result


def _open(url: Url) -> tuple[Any, str]:
    """The file system, and the folder's path in it."""
    with randomness.preserved(devices=False):
        import fsspec
        from fsspec.implementations.cached import CachingFileSystem

        try:  # Some connect at once.
            system, root = _Deadline().wait_for(_in_thread(lambda: fsspec.core.url_to_fs(url.text)))
        except ImportError as error:
            package = _PACKAGES.get(url.text.partition(":")[0])
            cure = f" Run: pip install {package}" if package else ""
            raise ImportError(f"{url} needs a package that is missing ({error}).{cure}") from error
        except ValueError as error:
            raise PipeError(f"fsspec cannot open {url}: {error}.") from None
        except OSError as error:
            raise _failure("Opening", url, error) from None
    while isinstance(system, CachingFileSystem):  # A cache would hide what other runs do.
        system = system.fs
    if "?" in root:
        raise PipeError(
            f"The query of {url} would become part of each file's name. Leave it out, and give options and "
            "credentials to the storage's own package, as through its environment variables."
        )
    return system, root


def _failure(what: str, url: Url, error: Exception) -> CheckpointError:
    cause = f"{type(error).__name__}: {error}"
    return CheckpointError(f"{what} {url} has failed ({cause}). Check the URL, the credentials and the network.")


def _is_final(error: Exception) -> bool:
    if isinstance(error, (FileNotFoundError, PermissionError, NotImplementedError)):
        return True
    # botocore has errors of its own for credentials, and gcsfs tells a 403 only by its text.
    return "Credentials" in type(error).__name__ or str(error).startswith("Forbidden")


class Client:
    """The files under a URL, by their names in it. A read of a missing one raises ``FileNotFoundError``."""

    def __init__(self, url: Url) -> None:
        self.url = url
        self._system, self._root = _open(url)
        self._is_async = self._system.async_impl  # as the clients of object stores are

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _request(self, method: str, *arguments: Any, size: int = 0, **options: Any) -> Any:
        """One call of the file system, which moves ``size`` bytes."""
        system = self._system
        deadline = _Deadline(size)
        if method in ("get_file", "put_file"):
            from fsspec.callbacks import Callback

            options["callback"] = Callback(hooks={"deadline": deadline.note_progress})
        system.invalidate_cache()
        if not (self._is_async and system.mirror_sync_methods):
            return deadline.wait_for(_in_thread(lambda: getattr(system, method)(*arguments, **options)))
        system.loop.call_soon_threadsafe(client_randomness.mark_thread)
        call = getattr(system, f"_{method}")(*arguments, **options)  # fsspec's name for the coroutine
        return deadline.wait_for(asyncio.run_coroutine_threadsafe(call, system.loop))

    def _try(self, what: str, action: Callable[[], T], is_write: bool = False) -> T:
        return _in_thread(lambda: self._again_and_again(what, action, is_write)).result()

    def _again_and_again(self, what: str, action: Callable[[], T], is_write: bool) -> T:
        pauses = list(PAUSES if is_write else PAUSES[:3])
        last_try = math.inf
        while True:
            try:
                return action()
            except Exception as error:
                if isinstance(error, FileNotFoundError) and not is_write:
                    raise
                last_try = min(last_try, time.monotonic() + _RETRY_SECONDS)
                if _is_final(error) or not pauses or time.monotonic() >= last_try:
                    raise _failure(what, self.url, error) from None
            time.sleep(max(0, min(pauses.pop(0), last_try - time.monotonic())))

    def names(self) -> list[str]:
        """Those of the files and folders at the top."""
        entries = self._try("Reading", lambda: self._request("ls", self._root, detail=True))
        return [entry["name"].rstrip("/").rpartition("/")[2] for entry in entries]

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all files in a folder, at any depth."""
        top = self._path(folder)
        found = self._try("Reading", lambda: self._request("find", top, detail=True))
        return {name.removeprefix(f"{top}/"): entry["size"] for name, entry in found.items()}

    def read(self, name: str, for_a_write: bool = False) -> bytes | None:
        """A small file, or None if it is missing. A read that a write depends on is tried as often as that."""

        def get() -> Any:
            with suppress(FileNotFoundError):
                return self._request("cat_file", self._path(name))

        return self._try("Writing to" if for_a_write else "Reading", get, for_a_write)  # type: ignore[no-any-return]

    def download(self, name: str, target: Path, size: int) -> None:
        def get() -> None:
            draft = target.with_name(uuid.uuid4().hex)  # A try that has timed out may still be writing to its own.
            try:
                self._request("get_file", self._path(name), str(draft), size=size)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

        self._try("Reading", get)

    def _room_for(self, name: str) -> str:
        path = self._path(name)
        if not self._is_async:  # On an object store this could make a bucket.
            self._request("makedirs", path.rpartition("/")[0], exist_ok=True)
        return path

    def write(self, name: str, content: bytes | Path) -> None:
        def put() -> None:
            if isinstance(content, Path):
                self._request("put_file", str(content), self._room_for(name), size=content.stat().st_size)
            else:
                self._request("pipe_file", self._room_for(name), content)

        self._try("Writing to", put, is_write=True)

    def copy(self, name: str, target: str, size: int) -> None:
        """It returns once the copy is whole. Azure answers as soon as it has begun."""

        def require_whole() -> None:
            if self._request("info", self._path(target))["size"] != size:
                raise OSError(f"the copy of {name} is not complete")

        def begin() -> None:
            self._request("cp_file", self._path(name), self._room_for(target), size=size)

        self._try("Writing to", begin, is_write=True)
        self._try("Writing to", require_whole, is_write=True)

    def delete(self, name: str) -> None:
        """One file, if it is there. ``rm`` would take a bracket in its name for a pattern."""

        def remove() -> None:
            try:
                self._request("rm_file", self._path(name))
            except Exception:  # Each client has an error of its own for a file that is missing.
                with suppress(FileNotFoundError):
                    self._request("info", self._path(name))
                    raise

        self._try("Deleting from", remove, is_write=True)

    def delete_if_empty(self, folder: str) -> None:
        if not self._is_async:  # An object store has no folders.
            with suppress(OSError):
                self._request("rmdir", self._path(folder))
