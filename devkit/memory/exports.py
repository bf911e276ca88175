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
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .arena import Arena
from .driver import CudaAPIError

_VERSION = 1
_TICKET = struct.Struct("<I16s16s28x")  # version, server and secret, as long as CUDA's handle
_CHUNK = struct.Struct("<qQQ")  # its offset from the array, its size, and the size of them all
_TIMEOUT_SECONDS = 60
_MOST_BYTES = 1024


@dataclass(frozen=True)
class _Export:
    arena: "weakref.ref[Arena]"
    start: int
    serial: int
    address: int
    size: int

    def inspect(self, look: Any) -> Any:
        if (arena := self.arena()) is None:
            raise LookupError(self.start)
        return arena.inspect_block(self.start, self.serial, lambda pool: look(arena.driver, pool))

    def chunks(self) -> list[tuple[int, int, Any]]:
        return list(self.inspect(lambda _, pool: pool.chunks.under(self.address, self.size or 1)))

    def descriptor(self, handle: Any) -> int:
        def export(driver: Any, _: Any) -> int:
            with driver.current():
                return int(driver.export_descriptor(handle))

        return int(self.inspect(export))

    def is_live(self) -> bool:
        with contextlib.suppress(LookupError):
            return bool(self.inspect(lambda *_: True))
        return False


def _address(name: bytes) -> str:
    return f"\0devkit-memory-{name.hex()}"  # abstract: no file is left behind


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

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return _is_same_user(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """A message with a descriptor is a chunk, and one without is an error."""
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
            connection.recv(1)  # one at a time, since a process may hold only so many


_servers: list[_Server] = []  # at most one
_lock = threading.Lock()


def offer(arena: Arena, start: int, serial: int, address: int, size: int) -> bytes:
    """A ticket for part of a block, good until the block is freed."""
    with _lock:
        if not _servers:
            _servers.append(_Server())
        return _servers[0].add(_Export(weakref.ref(arena), start, serial, address, size))


def redeem(ticket: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Each chunk's offset from the array, its size, the size of all, and a borrowed descriptor."""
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
                yield offset, size, span, descriptors[0]
            finally:
                os.close(descriptors[0])
            received += size
            connection.send(b".")


def _forget_the_parents_server() -> None:
    """Left open in a child, its socket would take connections after the parent had ended."""
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.pop().socket.close()


os.register_at_fork(after_in_child=_forget_the_parents_server)
