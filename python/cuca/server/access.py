"""Who may use the server: the API keys, and the defences against web pages."""

from __future__ import annotations

import hashlib
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from cuca import ConfigError
from cuca.protocols import ApiError


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _digest(key: bytes) -> str:
    """Digests are compared, so the time of a comparison tells nothing about a key."""
    return hashlib.sha256(key).hexdigest()


@dataclass(frozen=True)
class Access:
    keys: Collection[str] = field(default=(), repr=False)  # their digests
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    @classmethod
    def of(
        cls, api_key: str | Collection[str] | None, hosts: Collection[str], origins: Collection[str]
    ) -> Access:
        keys = [api_key] if isinstance(api_key, str) else list(api_key or ())
        if api_key is not None and not (keys and all(key.strip() for key in keys)):
            raise ConfigError("the API key is empty")
        if isinstance(hosts, str) or isinstance(origins, str):
            raise ConfigError("allowed hosts and origins are lists of strings")
        digests = frozenset(_digest(key.strip().encode()) for key in keys)
        return cls(digests, [host.lower() for host in hosts], [o.rstrip("/") for o in origins])

    def check(self, scope: Scope, needs_key: bool) -> str:
        """Gives the digest of the key that was sent, or "" if none is needed."""
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._knows(host, (scope.get("server") or ("",))[0]):
            raise ApiError(f"the host `{host}` is not allowed (see --allow-host)", 403)
        # A browser names the page behind each POST; other clients send no Origin.
        same_site = origin in (None, f"http://{host}", f"https://{host}")
        if not same_site and origin not in self.origins and "*" not in self.origins:
            raise ApiError(f"the origin `{origin}` is not allowed (see --allow-origin)", 403)
        if not (needs_key and self.keys):
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if (digest := _digest(key.encode("latin-1").strip())) in self.keys:
                return digest
        raise ApiError("the API key is missing or wrong", 401, "invalid_api_key")

    def _knows(self, host: str, local: str) -> bool:
        """DNS rebinding needs a name that someone else controls, so unknown names are refused."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        if name in ("", "localhost", local, *self.hosts) or "*" in self.hosts or address_of(name):
            return True
        # On a network the server may go by any name, and a page does not know the key.
        address = address_of(local)
        return bool(self.keys) and address is not None and not address.is_loopback
