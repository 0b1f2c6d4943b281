"""Who may use the server: the API key, and the defences against web pages."""

from __future__ import annotations

import ipaddress
import secrets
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


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    @classmethod
    def of(cls, api_key: str | None, hosts: Collection[str], origins: Collection[str]) -> Access:
        if api_key is not None and not api_key.strip():
            raise ConfigError("the API key is empty")
        if isinstance(hosts, str) or isinstance(origins, str):
            raise ConfigError("allowed hosts and origins are lists of strings")
        return cls(api_key, [host.lower() for host in hosts], [o.rstrip("/") for o in origins])

    def check(self, scope: Scope, needs_key: bool) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._knows(host, (scope.get("server") or ("",))[0]):
            raise ApiError(f"the host `{host}` is not allowed (see --allow-host)", 403)
        # A browser names the page behind each POST; other clients send no Origin.
        same_site = origin in (None, f"http://{host}", f"https://{host}")
        if not same_site and origin not in self.origins and "*" not in self.origins:
            raise ApiError(f"the origin `{origin}` is not allowed (see --allow-origin)", 403)
        if needs_key and self.api_key is not None:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = (
                bearer.strip() if scheme.lower() == "bearer" else "",
                headers.get("x-api-key", ""),
            )
            wanted = self.api_key.encode()
            if not any(secrets.compare_digest(key.encode("latin-1"), wanted) for key in keys):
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
        return self.api_key is not None and address is not None and not address.is_loopback
