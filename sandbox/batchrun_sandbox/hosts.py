"""The hosts that commands may reach, as in `example.org`, `*.example.org` or `127.0.0.1:8080`."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

WEB_PORTS = (80, 443)
_LABELS = r"(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}"  # so never a number in disguise
_FORM = re.compile(r"(?:\[(.+)\]|([^:]+?)\.?)(?::([0-9]{1,5}))?")

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address


class Grant(NamedTuple):
    host: str
    port: int | None  # None for the web's two

    @classmethod
    def parse(cls, text: str) -> "Grant":
        """Raises ValueError."""
        if not (form := _FORM.fullmatch(text.strip().lower())) or len(text) > 300:
            raise ValueError(text)
        host, port = form[1] or form[2], int(form[3]) if form[3] else None
        if form[1] or not re.fullmatch(rf"(\*\.)?{_LABELS}", host):
            host = str(ip_of(host))
        if port is not None and not 0 < port < 2**16:
            raise ValueError(text)
        return cls(host, port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host

    @property
    def is_wild(self) -> bool:
        return self.host.startswith("*.")

    @property
    def loopbacks(self) -> tuple[str, ...]:
        """The loopback addresses that it names."""
        if self.host == "localhost":
            return "127.0.0.1", "::1"
        try:
            return (self.host,) if ip_of(self.host).is_loopback else ()
        except ValueError:
            return ()

    def covers(self, host: str, port: int) -> bool:
        is_named = host.endswith(self.host[1:]) if self.is_wild else host == self.host
        return is_named and port in ((self.port,) if self.port else WEB_PORTS)


def within_grants(wanted: Iterable[str], is_open: bool, granted: Iterable[str]) -> tuple[str, ...]:
    """Those of the *granted* that are *wanted* too. No grant is ever made wider."""
    asked, given = (list(map(Grant.parse, each)) for each in (wanted, granted))

    covered = (it for it in given if any(each.covers(it.host, 443) for each in asked))
    both = asked if is_open else covered
    return tuple(sorted(set(map(str, both))))


def ip_of(text: str) -> Ip:
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


def is_local(text: str) -> bool:
    """Whether an address leads to this machine or its link, where cloud credentials are served."""
    ip = ip_of(text)
    return ip.is_loopback or ip.is_link_local or ip.is_unspecified or ip.is_multicast
