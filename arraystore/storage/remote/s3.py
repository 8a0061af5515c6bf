"""Amazon S3 and the stores that speak its protocol.

s3fs finds the credentials, signs and lists. The signed addresses are read through urllib3, which
takes half the time and a third of the CPU.
"""

import os
import time
from collections.abc import Mapping
from typing import Any

from arraystore.errors import NoSuchFileError, optional
from arraystore.storage.remote.ranged import RangedService, Reply, send
from arraystore.storage.remote.service import Service
from arraystore.storage.remote.urls import Url

SIGNED_SECONDS = 900  # An address is signed anew once a third of this has passed.
_MOST_SIGNED = 4096
_regions: dict[str, str] = {}  # those that a server has corrected, by service
_signed: dict[tuple[str, str], tuple[float, str]] = {}


def can_be_signed(options: Mapping[str, Any]) -> bool:
    """Whether an address alone gives access, with no header or client setting beside it."""
    extra, config = options.get("s3_additional_kwargs") or {}, options.get("config_kwargs") or {}
    return not (
        options.get("requester_pays")
        or "SSECustomerKey" in extra
        or {"proxies", "client_cert"} & set(config)
    )


class S3(Service):
    """The general route, with the listings that a flat space of keys makes cheap."""

    def _connect(self, options: Mapping[str, Any]) -> Any:
        optional("s3fs", "remote", "a bucket")
        # Left to itself, botocore signs addresses in an old form that newer buckets refuse.
        config = {"signature_version": "s3v4", **(options.get("config_kwargs") or {})}
        return super()._connect({**options, "config_kwargs": config})

    def origin(self, path: str) -> str:
        return Url.of(self.call(lambda fs, _: fs.s3.meta.endpoint_url, path)).shown

    def has_entries(self, path: str) -> bool:
        def listed(fs: Any, key: str) -> bool:
            bucket, inner, _ = fs.split_path(key)
            asked = {"Bucket": bucket, "Prefix": inner and f"{inner}/", "MaxKeys": 1, **fs.req_kw}
            page = fs.call_s3("list_objects_v2", **asked)
            return not inner or bool(page.get("Contents") or page.get("IsTruncated"))

        try:
            return self.call(listed, path)
        except NoSuchFileError:
            return False

    def sizes_under(self, path: str) -> dict[str, int]:
        def listed(fs: Any, key: str) -> dict[str, int]:
            return {
                name[len(key) + 1 :]: int(entry["size"])
                for name, entry in fs.find(key, detail=True).items()
                if name != key and not name.endswith("/")  # Consoles mark folders with those.
            }

        return self.call(listed, path)


class SignedS3(RangedService, S3):
    def _address(self, path: str, anew: bool) -> str:
        # The wall clock, unlike the monotonic one, runs on while the machine sleeps.
        key, now = (self.token, str(path)), time.time()
        since, address = _signed.get(key, (0.0, ""))
        if anew or not 0 <= now - since < SIGNED_SECONDS / 3:
            if len(_signed) >= _MOST_SIGNED:
                _signed.clear()
            address = self.call(lambda fs, name: fs.sign(name, expiration=SIGNED_SECONDS), path)
            _signed[key] = now, address
        return address

    def _connect(self, options: Mapping[str, Any]) -> Any:
        if region := _regions.get(self.token):
            client = {**(options.get("client_kwargs") or {}), "region_name": region}
            options = {**options, "client_kwargs": client}
        return super()._connect(options)

    def _connection(self) -> str:
        return f"{self.token} {_regions.get(self.token)}"

    def request(self, path: str, headers: dict[str, str], most: int) -> Reply:
        if "/" not in path.partition("://")[2]:
            return Reply(404, {}, b"")  # A bucket is a directory.
        client = self.options.get("client_kwargs") or {}
        verify = client.get("verify", os.environ.get("AWS_CA_BUNDLE"))
        reply = send(self._address(path, False), headers, most, verify, path)
        if reply.status not in (301, 307, 400, 403):
            return reply
        # The bucket may lie in another region, or the credentials behind the address have expired.
        if region := reply.headers.get("x-amz-bucket-region") or reply.field("Region"):
            _regions[self.token] = region
        return send(self._address(path, True), headers, most, verify, path)
