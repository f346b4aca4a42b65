"""Amazon S3 and the servers that speak its protocol, through s3fs."""

import contextlib
import math
import os
import re
import ssl
import threading
from pathlib import Path
from typing import Any

from instep.base.buckets import client
from instep.base.buckets.client import Facts, Fault, Page

# The status that says what to do about each, where S3 sends another.
_STATUS = {
    "NoSuchBucket": client.NO_BUCKET,
    **dict.fromkeys(("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "AuthorizationHeaderMalformed"), 403),
    **dict.fromkeys(("RequestTimeout", "IncompleteBody", "BadDigest"), 408),
}
_MOST_PARTS = 10_000


class S3(client.Bucket):
    SCHEME, ENDPOINT = "s3", "AWS_ENDPOINT_URL"
    SETTINGS = (ENDPOINT, "AWS_ENDPOINT_URL_S3", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE")
    CREDENTIALS = (
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role, on every worker."
    )

    def __init__(self, name: str) -> None:
        import fsspec
        import s3fs

        super().__init__(name)
        settings = {"max_pool_connections": 64, "read_timeout": 60, "retries": {"total_max_attempts": 1}}
        settings |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        self._files = s3fs.S3FileSystem(config_kwargs=settings, use_listings_cache=False, skip_instance_cache=True)
        self._sending = threading.Semaphore(client.THREADS)  # parts in memory, of all files together
        self._files.retries = 1  # `_request` repeats.

    def abort_uploads(self, key: str, is_prefix: bool) -> None:
        def abort() -> None:
            after: dict[str, str] = {}
            while True:
                page = self._call("list_multipart_uploads", Prefix=key, **after)
                for upload in page.get("Uploads", ()):
                    if upload["Key"].startswith(key) if is_prefix else upload["Key"] == key:
                        with contextlib.suppress(FileNotFoundError):
                            self._call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
                if not page.get("IsTruncated"):
                    return
                after = {
                    name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if page.get(f"Next{name}")
                }

        def abort_if_allowed() -> None:
            with contextlib.suppress(PermissionError):  # It takes rights of its own, which a save does not need.
                abort()

        self._request(abort_if_allowed, key, "delete")

    def _look(self, key: str) -> None:
        try:
            self._page(key, False, 1, None)
        except Exception as error:
            if self._fault(error).code != "AccessDenied":
                raise

    def _facts(self, key: str) -> Facts:
        found = self._call("head_object", Key=key)
        return Facts(found["ContentLength"], found["LastModified"].timestamp(), found["ETag"])

    def _read(self, key: str, start: int | None, stop: int | None) -> bytes:
        return bytes(self._files.cat_file(f"{self.name}/{key}", start=start, end=stop, max_concurrency=1))

    def _write(self, key: str, data: bytes, version: str | None) -> None:
        condition = {} if version is None else {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        self._call("put_object", Key=key, Body=data, **condition)

    def _upload(self, key: str, source: Path) -> None:
        """s3fs would begin again when one part fails."""

        def call(method: str, **arguments: Any) -> Any:
            return self._request(lambda: self._call(method, Key=key, **arguments), key, "write")

        size, upload = source.stat().st_size, call("create_multipart_upload")["UploadId"]
        length = max(client.PART_BYTES, math.ceil(size / _MOST_PARTS))

        def send(number: int) -> dict[str, Any]:
            with self._sending, source.open("rb") as file:
                data = os.pread(file.fileno(), min(length, size - (number - 1) * length), (number - 1) * length)
                part = call("upload_part", UploadId=upload, PartNumber=number, Body=data)
            return {"PartNumber": number, "ETag": part["ETag"]}

        try:
            parts = client.each(send, range(1, math.ceil(size / length) + 1))
            try:
                call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
            except FileNotFoundError:  # An attempt whose answer was lost may have ended it.
                if self.facts(key).st_size != size:
                    raise
        finally:
            self.abort_uploads(key, is_prefix=False)  # this one if it has failed, and those of lost answers or kills

    def _delete(self, key: str) -> None:
        self._call("delete_object", Key=key)

    def _page(self, prefix: str, is_deep: bool, size: int, token: str | None) -> Page:
        options = ({} if is_deep else {"Delimiter": "/"}) | ({"ContinuationToken": token} if token else {})
        page = self._call("list_objects_v2", Prefix=prefix, MaxKeys=size, **options)
        keys: list[tuple[str, Facts | None]] = [(own["Prefix"], None) for own in page.get("CommonPrefixes", ())]
        for own in page.get("Contents", ()):
            keys.append((own["Key"], Facts(own["Size"], own["LastModified"].timestamp(), own.get("ETag", ""))))
        return keys, page.get("NextContinuationToken") if page.get("IsTruncated") else None

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._files.call_s3(method, Bucket=self.name, **self._files.req_kw, **arguments)

    def _fault(self, error: Exception) -> Fault:
        import aiohttp
        from botocore import exceptions, parsers

        lost: tuple[Any, ...] = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        lost += (exceptions.FlexibleChecksumError, parsers.ResponseParserError, aiohttp.ClientError)
        for cause in client.causes(error):
            kind = type(cause).__name__
            if isinstance(cause, exceptions.ClientError):
                status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", client.UNKNOWN)
                code = str(cause.response.get("Error", {}).get("Code"))
                code = code if re.fullmatch("([A-Z][a-z]+)+(Id|MD5)?", code) else f"HTTP {status}"
                return Fault(_STATUS.get(code, status), code)
            if isinstance(cause, exceptions.SSLError | ssl.SSLCertVerificationError):
                return Fault(client.UNKNOWN, kind)
            if isinstance(cause, (*lost, ConnectionError, TimeoutError)):
                return Fault(client.NO_ANSWER, kind)
            if isinstance(cause, exceptions.BotoCoreError) and re.search("Credential|Token|Profile|Config", kind):
                return Fault(client.NO_CREDENTIALS, kind)
        return Fault(client.UNKNOWN, type(error).__name__)
