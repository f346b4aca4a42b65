"""Google Cloud Storage, through gcsfs."""

import datetime
import errno
import functools
import logging
import os
from pathlib import Path
from typing import Any

from instep.base.buckets import client
from instep.base.buckets.client import Facts, Fault, Page


class Gcs(client.Bucket):
    SCHEME, ENDPOINT = "gs", "STORAGE_EMULATOR_HOST"
    SETTINGS = (ENDPOINT, "GOOGLE_APPLICATION_CREDENTIALS")
    CREDENTIALS = (
        "Set GOOGLE_APPLICATION_CREDENTIALS, run gcloud auth application-default login, or give the machine a service "
        "account, on every worker."
    )

    def __init__(self, name: str) -> None:
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # It would ask the metadata server what this machine is.
        import gcsfs.core

        super().__init__(name)
        self._kind = gcsfs.core.GCSFileSystem  # The package's default class is experimental, and talks gRPC too.
        logging.getLogger("gcsfs").addFilter(_has_no_traceback)

    @functools.cached_property
    def _files(self) -> Any:
        """An emulator gets no credentials, as with Google's own clients."""
        token = {"token": "anon"} if os.environ.get(self.ENDPOINT, "") not in ("", "default") else {}
        return self._kind(use_listings_cache=False, skip_instance_cache=True, **token)

    def abort_uploads(self, key: str, is_prefix: bool) -> None:
        """A resumable upload that never ends costs nothing, and expires."""

    def _look(self, key: str) -> None:
        try:
            self._page(key, False, 1, None)
        except Exception as error:
            if self._fault(error).status != 403:
                raise

    def _facts(self, key: str) -> Facts:
        return _facts(self._files.call("GET", "b/{}/o/{}", self.name, key, json_out=True))

    def _read(self, key: str, start: int | None, stop: int | None) -> bytes:
        return bytes(self._files.cat_file(f"{self.name}/{key}", start=start, end=stop))

    def _write(self, key: str, data: bytes, version: str | None) -> None:
        generation = None if version is None else int(version or 0)
        self._files.pipe_file(f"{self.name}/{key}", data, if_generation_match=generation)

    def _upload(self, key: str, source: Path) -> None:
        def send() -> None:
            self._files.put_file(str(source), f"{self.name}/{key}", chunksize=client.PART_BYTES)

        self._request(send, key, "write")

    def _delete(self, key: str) -> None:
        self._files.call("DELETE", "b/{}/o/{}", self.name, key)

    def _page(self, prefix: str, is_deep: bool, size: int, token: str | None) -> Page:
        options = {"prefix": prefix, "delimiter": None if is_deep else "/", "maxResults": size, "pageToken": token}
        try:
            page = self._files.call("GET", "b/{}/o", self.name, json_out=True, **options)
        except FileNotFoundError:
            raise OSError(errno.ENODEV, "no such bucket") from None
        keys: list[tuple[str, Facts | None]] = [(own, None) for own in page.get("prefixes", ())]
        return keys + [(own["name"], _facts(own)) for own in page.get("items", ())], page.get("nextPageToken")

    def _fault(self, error: Exception) -> Fault:
        from gcsfs import retry
        from google.auth.exceptions import GoogleAuthError, TransportError

        kind, status = type(error).__name__, None
        if isinstance(error, retry.HttpError):
            status = int(error.code or client.UNKNOWN)
        elif isinstance(error, FileExistsError | retry.GenerationMismatchError):
            status = 412
        elif isinstance(error, FileNotFoundError):
            status = 404
        elif isinstance(error, OSError) and str(error).startswith("Forbidden"):
            status = 403
        if status is not None:
            return Fault(status, f"HTTP {status}")
        if isinstance(error, OSError) and error.errno == errno.ENODEV:
            return Fault(client.NO_BUCKET, kind)
        if isinstance(error, GoogleAuthError | retry.NonRetryableError) and not isinstance(error, TransportError):
            return Fault(client.NO_CREDENTIALS, kind)
        is_lost = retry.is_retriable(error) or isinstance(error, ConnectionError | TimeoutError | TransportError)
        return Fault(client.NO_ANSWER if is_lost else client.UNKNOWN, kind)


def _facts(resource: dict[str, Any]) -> Facts:
    changed = datetime.datetime.fromisoformat(resource["updated"]).timestamp()
    return Facts(int(resource.get("size", 0)), changed, str(resource["generation"]))


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """gcsfs logs one for each error that it raises anyway, with the address of an upload, which is a credential."""
    return not record.exc_info
