"""Handing the descriptors of an array's chunks to other processes of the same user.

A descriptor cannot be pickled, so a handle holds a ticket: where to ask, and for what.
"""

import contextlib
import os
import secrets
import socket
import socketserver
import struct
import threading
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .arena import Arena
from .chunks import Chunk
from .driver import CudaAPIError, Driver, Handle
from .pool import Pool

T = TypeVar("T")
_VERSION = 1
_TICKET = struct.Struct("<I16s16s28x")  # Version, server and secret fill a CUDA handle's bytes.
_CHUNK = struct.Struct("<qQQ")  # These are the first three fields of a `SharedChunk`.
_TIMEOUT_SECONDS = 60
_MOST_BYTES = 1024


class SharedChunk(NamedTuple):
    """A chunk at `offset` from another process's array, whose chunks take `span` bytes in all."""

    offset: int
    size: int
    span: int
    descriptor: int


@dataclass(frozen=True)
class _Export:
    """`size` bytes at `address`, inside the block that has that `start` and `serial` number."""

    arena: "weakref.ref[Arena]"
    start: int
    serial: int
    address: int
    size: int

    def inspect(self, look: Callable[[Driver, Pool], T]) -> T:
        if (arena := self.arena()) is None:
            raise LookupError(self.start)
        return arena.inspect_block(self.start, self.serial, lambda pool: look(arena.driver, pool))

    def chunks(self) -> list[Chunk]:
        return self.inspect(lambda _, pool: pool.chunks.under(self.address, self.size or 1))

    def descriptor(self, handle: Handle) -> int:
        def export(driver: Driver, _: Pool) -> int:
            with driver.current():
                return driver.export_descriptor(handle)

        return self.inspect(export)

    def is_live(self) -> bool:
        with contextlib.suppress(LookupError):
            return self.inspect(lambda *_: True)
        return False


def _address(name: bytes) -> str:
    return f"\0devkit-memory-{name.hex()}"  # It is abstract, so no file is left behind.


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


class _Server(socketserver.ThreadingUnixStreamServer):
    socket_type, daemon_threads, request_queue_size = socket.SOCK_SEQPACKET, True, 128

    def __init__(self) -> None:
        self.name = secrets.token_bytes(16)
        self.exports: dict[bytes, _Export] = {}
        self._sweep_at = 64
        super().__init__(_address(self.name), socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, name="devkit IPC", daemon=True).start()

    def add(self, export: _Export) -> bytes:
        if len(self.exports) >= self._sweep_at:
            self.exports = {key: kept for key, kept in self.exports.items() if kept.is_live()}
            self._sweep_at = 2 * len(self.exports) + 64
        self.exports[secret := secrets.token_bytes(16)] = export
        return _TICKET.pack(_VERSION, self.name, secret)

    def verify_request(self, request: Any, client_address: object) -> bool:
        return _is_same_user(request)

    def finish_request(self, request: Any, client_address: object) -> None:
        """Answer a ticket. A message with a descriptor is a chunk, and one without is an error."""
        request.settimeout(_TIMEOUT_SECONDS)
        with contextlib.suppress(OSError):  # The other process has gone.
            try:
                self._send_chunks(request, self.exports[request.recv(_MOST_BYTES)])
            except LookupError:
                request.send(b"the array of this IPC handle has been freed")
            except CudaAPIError as error:
                request.send(f"the array's owner could not export it: {error}".encode())

    def _send_chunks(self, connection: socket.socket, export: _Export) -> None:
        chunks = export.chunks()
        span = sum(size for _, size, _ in chunks)
        for address, size, handle in chunks:
            descriptor = export.descriptor(handle)
            try:
                message = _CHUNK.pack(address - export.address, size, span)
                socket.send_fds(connection, [message], [descriptor])
            finally:
                os.close(descriptor)
            connection.recv(1)  # They go one at a time, since a process may hold only so many.


_servers: list[_Server] = []  # There is at most one.
_lock = threading.Lock()


def offer(arena: Arena, start: int, serial: int, address: int, size: int) -> bytes:
    """Return a ticket for part of a block, which is good until the block is freed."""
    with _lock:
        if not _servers:
            _servers.append(_Server())
        return _servers[0].add(_Export(weakref.ref(arena), start, serial, address, size))


def redeem(ticket: bytes) -> Generator[SharedChunk, None, None]:
    """Yield the chunks of a ticket. Each descriptor is closed when the next one is asked for."""
    version, name, secret = _TICKET.unpack(ticket)
    if version != _VERSION:
        raise ValueError(f"this IPC handle has format {version}, and devkit reads {_VERSION}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        try:
            connection.connect(_address(name))
        except ConnectionRefusedError:
            raise RuntimeError(
                "the process that made this IPC handle has ended, "
                "or is on another machine or in another network namespace"
            ) from None
        if not _is_same_user(connection):
            raise PermissionError("only the user who made an IPC handle may open it")
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.send(secret)
        received, span = 0, 1
        while received < span:
            message, descriptors, *_ = socket.recv_fds(connection, _MOST_BYTES, 1)
            if not descriptors:
                raise RuntimeError(message.decode(errors="replace") or "the array's owner hung up")
            try:
                offset, size, span = _CHUNK.unpack(message)
                yield SharedChunk(offset, size, span, descriptors[0])
            finally:
                os.close(descriptors[0])
            received += size
            connection.send(b".")


def _forget_the_parents_server() -> None:
    """Close the inherited socket, which would take connections after the parent had ended."""
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.pop().socket.close()


os.register_at_fork(after_in_child=_forget_the_parents_server)
