"""What an operator chooses, and the limits that hold for every server."""

import re
from dataclasses import dataclass
from hashlib import sha256
from ipaddress import IPv4Address, IPv6Address, ip_address

from llama_torch.errors import Error

MAX_BODY_BYTES = 4 << 20
SMALL_BODY_BYTES = 64 << 10  # no more than a connection's own buffer, so the next limit leaves these out
MAX_HELD_BYTES = 128 << 20  # of all the larger bodies that are arriving or wait to be read
MAX_SCHEMA_BYTES = 32 << 10
MAX_TOOLS_BYTES = 256 << 10  # of all the tools, and of each other field that holds free-form JSON
MAX_DEPTH = 100  # of those, and of a schema
MAX_LISTED_TOKENS = 1024  # in logit_bias or stop_token_ids
MAX_EXTRA_TOKENS = 1 << 16  # that /tokenize and /detokenize take beyond the context
MAX_CHOICES = 64
MAX_INPUTS = 2048  # to embed or classify in one call, as at OpenAI
STALL_SECONDS = 30  # for a client to send its headers or its body, or to take the next part of a reply


@dataclass(frozen=True)
class Settings:
    name: str
    host: str = "127.0.0.1"
    port: int = 8000
    key_digest: bytes | None = None  # Ray copies settings to other machines, so the key itself is not kept
    allowed_hosts: tuple[str, ...] = ()
    max_queue: int = 128
    share_prefixes: bool = False
    drain_seconds: float = 30

    def __post_init__(self) -> None:
        if not self.key_digest and not is_loopback(self.host):
            raise Error(
                f"Other machines could reach --host {self.host!r}, so it needs an API key. "
                "Set LLAMA_EXPORT_API_KEY to a long random string."
            )
        for name in self.allowed_hosts:
            if not (re.fullmatch(r"[\w.-]+", name) or as_address(name)):
                raise Error(f"--allow-host takes a bare name, such as llm.example.com, not {name!r}.")

    def url(self, port: int) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{port}/v1"


def digest(key: str) -> bytes:
    return sha256(key.strip().encode()).digest()


def read_key(key: str | None) -> bytes | None:
    """The digest of the operator's key. An empty one is a mistake, such as an unset variable, and not "no key"."""
    if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):
        raise Error("The API key must be one or more ASCII letters, digits or punctuation marks, without spaces.")
    return None if key is None else digest(key)


def as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host == "localhost"
