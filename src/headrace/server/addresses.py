"""Which addresses are this machine's alone."""

import ipaddress
from contextlib import suppress


def is_loopback(host: str) -> bool:
    """By its name alone: whoever owns a domain can point it at 127.0.0.1."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"
