"""Take URIs apart, and give the forms of them that others may see."""

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

WEB = "http", "https"
MOUNTED = "mounted"  # the scheme of a path within a caller's file system. The host is that mount's name.
MOUNT_OPTION = "tvprep-mount"  # the option that names the mount which holds a URI's secrets

_URI = re.compile(
    r"""(?P<scheme>[a-z][a-z0-9+.-]+)://
    (?:
        # Secret keys have slashes, and get pasted unescaped. Digits there are a port, except that buckets have none.
        (?P<login> (?<=s3://)[^/?:@]*:.*? | [^/?:@\[]*:(?![0-9]*(?:[/?]|$)).*? | [^/?]* ) @ (?=[^/?@]*(?:[/?]|$))
    )?
    (?P<host>[^/?]*) (?P<path>[^?]*) (?:\?(?P<query>.*))?""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
# pyarrow takes a fixed set of options for these, such as a region. Any other query may be a signature.
_OPEN_OPTIONS = "s3", "gs", "gcs"


class Uri(NamedTuple):
    scheme: str
    login: str
    host: str
    path: str  # as written, with its escapes
    query: str
    mount: str = ""  # the value of MOUNT_OPTION, which `query` leaves out

    def __str__(self) -> str:
        login = ":".join(quote(unquote(part), safe="") for part in self.login.split(":", 1))
        query = "&".join(filter(None, [self.query, self.mount and f"{MOUNT_OPTION}={self.mount}"]))
        return f"{self.scheme}://{login and f'{login}@'}{self.host}{self.path}{query and f'?{query}'}"

    @property
    def inner(self) -> str:
        return unquote(self.path, errors="surrogateescape")

    def without_secrets(self) -> "Uri":
        """A name without a password stays, as Azure's container is written there. On the web it may be a token."""
        login = "" if ":" in self.login or self.scheme in WEB else self.login
        return self._replace(login=login, query=self.query if self.scheme in _OPEN_OPTIONS else "")


def parse(path: str) -> Uri | None:
    """None for a plain path."""
    match = _URI.fullmatch(path) if "://" in path else None
    if match is None:
        return None
    scheme, login, host, inner, query = match.groups("")
    query, _, mount = query.partition(f"{MOUNT_OPTION}=")
    return Uri(scheme.lower(), login, host, inner, query.removesuffix("&") if mount else query, mount)


def is_uri(path: str) -> bool:
    return "://" in path and _URI.match(path) is not None


def is_web(path: str) -> bool:
    """Also within a caller's file system, such as fsspec's for HTTP."""
    return (uri := parse(public(path))) is not None and uri.scheme in WEB


def join_uri(folder: str, relative: str) -> str:
    """The URI of a file below `folder`, with the same file-system options."""
    base, mark, options = folder.partition("?")
    return f"{base.rstrip('/')}/{quote(relative, errors='surrogateescape')}{mark}{options}"


def public(path: str) -> str:
    """`path` for a column of data: a URI without its secrets, or the path within a caller's file system."""
    uri = parse(path)
    if uri is None:  # It may hold one all the same, after a stray space or fsspec's "simplecache::".
        within = _URI.search(path) if "://" in path else None
        return path if within is None else path[: within.start()] + public(within[0])
    if uri.scheme == MOUNTED:
        return public(unquote(uri.path[1:], errors="backslashreplace"))
    return str(uri.without_secrets()._replace(mount=""))


def shown(path: str | os.PathLike[str]) -> str:
    """`path` for a message, without secrets or options."""
    path = public(os.fspath(path))
    return path.partition("?")[0] if is_uri(path) else path
