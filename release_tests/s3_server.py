"""A light S3 server on loopback, in a process of its own. It serves a local folder as a bucket, and checks no keys.

with s3_server("photos", latency=0.02) as s3:
    ray.data.read_images(s3.path("train"), filesystem=s3.filesystem)
    Loader(s3.uri("train"), ...)
"""

import asyncio
import contextlib
import os
import re
import socket
import stat
import subprocess
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape, unescape

BUCKET, REGION, KEY, SECRET = "bucket", "us-east-1", "dummy", "made-up"
_DRAFT = ".s3-draft-"  # an object that is being written, and is not listed


@dataclass(frozen=True)
class S3:
    endpoint: str  # such as http://127.0.0.1:4321

    @property
    def filesystem(self) -> Any:
        from pyarrow import fs

        return fs.S3FileSystem(endpoint_override=self.endpoint, region=REGION, access_key=KEY, secret_key=SECRET)

    @property
    def environment(self) -> dict[str, str]:
        """For processes that are to find this server by a plain s3:// URI."""
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
        return keys | {"AWS_ENDPOINT_URL": self.endpoint, "AWS_REGION": REGION, "AWS_DEFAULT_REGION": REGION}

    def path(self, key: str = "") -> str:
        """Within `filesystem`."""
        return f"{BUCKET}/{key}".rstrip("/")

    def uri(self, key: str = "") -> str:
        """With the keys and the endpoint, so that it needs no `filesystem`."""
        options = f"scheme=http&region={REGION}&endpoint_override={self.endpoint.removeprefix('http://')}"
        return f"s3://{KEY}:{SECRET}@{quote(self.path(key))}?{options}"


@contextlib.contextmanager
def s3_server(folder: str | os.PathLike[str], latency: float = 0.0) -> Iterator[S3]:
    """Each request waits `latency` seconds, and holds up no other. Writes go to `folder`."""
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [sys.executable, "-I", __file__, os.path.abspath(folder), str(latency), str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE) as process:
            try:
                yield S3(f"http://127.0.0.1:{listener.getsockname()[1]}")
            finally:
                process.kill()


class Answer(NamedTuple):
    status: int = 200
    body: bytes = b""
    headers: str = ""
    length: int | None = None  # of the body that a HEAD leaves out


def _xml(tag: str, *children: str, **fields: object) -> str:
    inner = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{tag}>{inner}{''.join(children)}</{tag}>"


def _document(tag: str, *children: str, status: int = 200, **fields: object) -> Answer:
    text = f'<?xml version="1.0" encoding="UTF-8"?>\n{_xml(tag, *children, **fields)}'
    return Answer(status, text.encode(), "Content-Type: application/xml\r\n")


def _error(status: int, code: str) -> Answer:
    return _document("Error", status=status, Code=code, Message=code)


class Bucket:
    """A key that ends with a slash is a folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.uploads: dict[str, dict[int, bytes]] = {}
        self.listings: dict[str, list[str]] = {}  # what is left of each, by its continuation token

    def answer(self, method: str, target: str, headers: dict[str, str], body: bytes) -> Answer:
        address, _, options = target.partition("?")
        query = dict(parse_qsl(options, keep_blank_values=True)) if options else {}
        bucket, _, key = unquote(address)[1:].partition("/")
        if bucket != BUCKET:
            return _error(404, "NoSuchBucket")
        try:
            if not key:
                return self.on_bucket(method, query, body)
            if "uploads" in query or "uploadId" in query:
                return self.in_parts(method, key, query, body)
            if method == "PUT" and (source := headers.get("x-amz-copy-source")):
                self.put(key, self.get(unquote(source).lstrip("/").partition("/")[2]).body)
                return _document("CopyObjectResult", ETag='"0"')
            if method == "PUT":
                return self.put(key, body)
            return self.delete(key) if method == "DELETE" else self.get(key, headers.get("range"), method == "HEAD")
        except (FileNotFoundError, NotADirectoryError):
            return _error(404, "NoSuchKey")

    def path(self, key: str) -> str:
        if ".." in key.split("/"):
            raise FileNotFoundError(key)
        return f"{self.folder}/{key}"

    def get(self, key: str, span: str | None = None, head: bool = False) -> Answer:
        status = os.stat(path := self.path(key))
        if stat.S_ISDIR(status.st_mode):
            return Answer() if key.endswith("/") else _error(404, "NoSuchKey")
        start, stop, size = 0, status.st_size, status.st_size
        headers = f'ETag: "{status.st_mtime_ns:x}"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n'
        if span:
            first, _, last = span.removeprefix("bytes=").partition("-")
            start, stop = (int(first), min(int(last or size) + 1, size)) if first else (max(size - int(last), 0), size)
            if start >= size:
                return _error(416, "InvalidRange")
            headers += f"Content-Range: bytes {start}-{stop - 1}/{size}\r\n"
        if head:
            return Answer(headers=headers, length=size)
        with open(path, "rb", buffering=0) as file:
            return Answer(206 if span else 200, os.pread(file.fileno(), stop - start, start), headers)

    def put(self, key: str, body: bytes) -> Answer:
        os.makedirs(folder := os.path.dirname(self.path(key)), exist_ok=True)
        if not key.endswith("/"):
            with open(draft := f"{folder}/{_DRAFT}{uuid.uuid4().hex}", "wb") as file:
                file.write(body)
            os.replace(draft, self.path(key))
        return Answer(headers='ETag: "0"\r\n')

    def delete(self, key: str) -> Answer:
        with contextlib.suppress(OSError):
            (os.rmdir if key.endswith("/") else os.remove)(self.path(key))
        return Answer(204)

    def in_parts(self, method: str, key: str, query: dict[str, str], body: bytes) -> Answer:
        if "uploads" in query:
            self.uploads[upload := uuid.uuid4().hex] = {}
            return _document("InitiateMultipartUploadResult", Bucket=BUCKET, Key=key, UploadId=upload)
        if method == "PUT":
            self.uploads[query["uploadId"]][int(query["partNumber"])] = body
            return Answer(headers='ETag: "0"\r\n')
        parts = self.uploads.pop(query["uploadId"])
        if method == "DELETE":
            return Answer(204)
        self.put(key, b"".join(parts[number] for number in sorted(parts)))
        return _document("CompleteMultipartUploadResult", Bucket=BUCKET, Key=key, ETag='"0"')

    def on_bucket(self, method: str, query: dict[str, str], body: bytes) -> Answer:
        if "delete" in query:
            for key in sorted(re.findall("<Key>(.*?)</Key>", body.decode()), reverse=True):  # files before folders
                self.delete(unescape(key))
            return _document("DeleteResult")
        return self.listing(query) if method == "GET" else Answer(headers=f"x-amz-bucket-region: {REGION}\r\n")

    def listing(self, query: dict[str, str]) -> Answer:
        prefix, deep, most = query.get("prefix", ""), not query.get("delimiter"), int(query.get("max-keys", 1000))
        keys = self.listings.pop(query.get("continuation-token", ""), None) or sorted(self.keys(prefix, deep))
        page, rest, entries, fields = keys[:most], keys[most:], [], {}
        for key in page:
            if key.endswith("/"):
                entries.append(_xml("CommonPrefixes", Prefix=key))
            else:
                size = os.path.getsize(self.path(key))
                entries.append(_xml("Contents", Key=key, Size=size, LastModified="2026-01-01T00:00:00.000Z"))
        if rest:
            self.listings[token := uuid.uuid4().hex] = rest
            fields["NextContinuationToken"] = token
        fields |= {"Name": BUCKET, "Prefix": prefix, "KeyCount": len(page), "IsTruncated": str(bool(rest)).lower()}
        return _document("ListBucketResult", *entries, **fields)

    def keys(self, prefix: str, deep: bool) -> Iterator[str]:
        folder = prefix[: prefix.rfind("/") + 1]
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path(folder)) as entries:
            for entry in entries:
                if (key := folder + entry.name).startswith(prefix) and not entry.name.startswith(_DRAFT):
                    if deep and entry.is_dir():
                        yield from self.keys(f"{key}/", deep)
                    else:
                        yield key + "/" * entry.is_dir()


async def _chunks(reader: asyncio.StreamReader) -> bytes:
    pieces = []
    while size := int((await reader.readline()).partition(b";")[0], 16):
        pieces.append((await reader.readexactly(size + 2))[:-2])
    while (await reader.readline()).strip():  # trailing headers
        pass
    return b"".join(pieces)


async def _body(reader: asyncio.StreamReader, headers: dict[str, str]) -> bytes:
    chunked = headers.get("transfer-encoding") == "chunked"
    body = await (_chunks(reader) if chunked else reader.readexactly(int(headers.get("content-length", 0))))
    if "x-amz-decoded-content-length" in headers:  # AWS's own chunks lie inside HTTP's
        inner = asyncio.StreamReader()
        inner.feed_data(body)
        inner.feed_eof()
        return await _chunks(inner)
    return body


async def _serve(bucket: Bucket, latency: float, listener: socket.socket) -> None:
    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
                method, target, _ = first.split()
                headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
                if "expect" in headers:
                    writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                body = await _body(reader, headers)
                await asyncio.sleep(latency)
                status, body, extra, length = bucket.answer(method, target, headers, body)
                head = f"HTTP/1.1 {status} S3\r\nContent-Length: {length or len(body)}\r\n{extra}\r\n".encode()
                writer.write(head if method == "HEAD" else head + body)
                await writer.drain()

    async with await asyncio.start_server(connection, sock=listener, backlog=1024, limit=1 << 20):
        await asyncio.to_thread(sys.stdin.read)  # until the parent ends, in whatever way


if __name__ == "__main__":
    asyncio.run(_serve(Bucket(sys.argv[1]), float(sys.argv[2]), socket.socket(fileno=int(sys.argv[3]))))
