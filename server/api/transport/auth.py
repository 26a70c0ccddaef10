"""Authentication and origin checks.

Without an API key, the only protection is that the port is on loopback. Any web page can make a
browser send requests to loopback, so such requests are detected by `Origin`, and by `Host` in the
case of DNS rebinding.
"""

import hashlib
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from ferrule.server.config import Settings
from ferrule.server.errors import ErrorType, RequestError


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._key_hashes = [_hash_key(key.encode()) for key in settings.api_key]

    def identify_tenant(self, headers: Headers) -> str:
        """Return the tenant id (the cache namespace). Raise `RequestError` if access is denied."""
        if self._key_hashes:
            return self._identify_tenant_by_key(headers)
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._settings.allow_open_access and not _is_local_host(host):
            raise RequestError(
                f"requests for host {host!r} are rejected, because the server has no key. "
                "Use 127.0.0.1, or start it with --api-key or --allow-open-access.",
                type=ErrorType.FORBIDDEN,
            )
        allowed = {f"http://{host}", f"https://{host}", *self._settings.cors_origins}
        if origin and origin not in allowed and "*" not in allowed:
            raise RequestError(
                f"requests from the web page {origin!r} are rejected; see --cors-origins",
                type=ErrorType.FORBIDDEN,
            )
        return ""

    def _identify_tenant_by_key(self, headers: Headers) -> str:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        provided_keys = [
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        ]
        # Starlette decodes headers as Latin-1, so this restores the bytes that were sent.
        for key_hash in (_hash_key(key.encode("latin-1")) for key in provided_keys):
            if sum(hmac.compare_digest(key_hash, known_hash) for known_hash in self._key_hashes):
                return key_hash
        raise RequestError(
            "the API key is missing or wrong",
            type=ErrorType.UNAUTHENTICATED,
            code="invalid_api_key",
        )


def _hash_key(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _is_local_host(host_header: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host_header}").hostname or ""
        # Docker Desktop maps this name to the host's loopback, and it cannot be registered in DNS.
        return is_loopback(name) or name == "host.docker.internal"
    return False
