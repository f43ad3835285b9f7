"""Protobuf's encoding, ttrpc's framing and NRI's multiplexing, as far as a plugin needs them.

The protobuf library would add 4 MB, which takes the agent on a full node over its 40 MB.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

PLUGIN_CONNECTION, RUNTIME_CONNECTION = 1, 2
REQUEST, RESPONSE = 1, 2
MAX_MESSAGE_BYTES = 4 << 20  # ttrpc's own limit

_MUX_HEADER = struct.Struct(">II")  # connection, length
_TTRPC_HEADER = struct.Struct(">IIBB")  # length, stream, type, flags
_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class WireError(Exception):
    """The peer sent something that cannot be read, so the connection must go."""


class Message:
    """A decoded protobuf message, read by field number. Absent fields are empty."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._chunks: dict[int, list[bytes]] = {}
        at = 0
        while at < len(data):
            key, at = _read_varint(data, at)
            field, kind = key >> 3, key & 7
            if kind == _VARINT:
                self._numbers[field], at = _read_varint(data, at)
            elif kind == _BYTES:
                size, at = _read_varint(data, at)
                self._chunks.setdefault(field, []).append(data[at : at + size])
                at += size
            elif kind in _FIXED_SIZES:
                at += _FIXED_SIZES[kind]
            else:
                raise WireError(f"unknown wire type {kind}")
        if at > len(data):
            raise WireError("a field runs past the end of its message")

    def number(self, field: int) -> int:
        return self._numbers.get(field, 0)

    def data(self, field: int) -> bytes:
        return self._chunks.get(field, [b""])[-1]

    def text(self, field: int) -> str:
        return self.data(field).decode(errors="replace")

    def texts(self, field: int) -> list[str]:
        return [chunk.decode(errors="replace") for chunk in self._chunks.get(field, [])]

    def message(self, field: int) -> Message:
        return Message(self.data(field))

    def messages(self, field: int) -> list[Message]:
        return [Message(chunk) for chunk in self._chunks.get(field, [])]

    def mapping(self, field: int) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in self.messages(field)}


def encode(fields: dict[int, int | str | bytes]) -> bytes:
    data = b""
    for field, value in fields.items():
        if isinstance(value, int):
            data += _varint(field << 3 | _VARINT) + _varint(value)
        else:
            chunk = value.encode() if isinstance(value, str) else value
            data += _varint(field << 3 | _BYTES) + _varint(len(chunk)) + chunk
    return data


class Frame(NamedTuple):
    connection: int
    stream: int
    kind: int
    body: bytes

    def pack(self) -> bytes:
        inner = _TTRPC_HEADER.pack(len(self.body), self.stream, self.kind, 0) + self.body
        return _MUX_HEADER.pack(self.connection, len(inner)) + inner


class FrameReader:
    """Reassembles frames, which either layer may split at any byte."""

    def __init__(self) -> None:
        self._socket_bytes = bytearray()
        self._connection_bytes = {PLUGIN_CONNECTION: bytearray(), RUNTIME_CONNECTION: bytearray()}

    def feed(self, data: bytes) -> Iterator[Frame]:
        buffer = self._socket_bytes
        buffer += data
        while len(buffer) >= _MUX_HEADER.size:
            connection, size = _MUX_HEADER.unpack_from(buffer)
            if connection not in self._connection_bytes:
                raise WireError(f"unknown connection {connection}")
            _check_size(size - _TTRPC_HEADER.size)
            end = _MUX_HEADER.size + size
            if len(buffer) < end:
                return
            self._connection_bytes[connection] += buffer[_MUX_HEADER.size : end]
            del buffer[:end]
            yield from self._frames(connection)

    def _frames(self, connection: int) -> Iterator[Frame]:
        buffer = self._connection_bytes[connection]
        while len(buffer) >= _TTRPC_HEADER.size:
            size, stream, kind, _ = _TTRPC_HEADER.unpack_from(buffer)
            _check_size(size)
            end = _TTRPC_HEADER.size + size
            if len(buffer) < end:
                return
            body = bytes(buffer[_TTRPC_HEADER.size : end])
            del buffer[:end]
            yield Frame(connection, stream, kind, body)


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise WireError(f"a frame of {size} bytes is over the limit")


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise WireError("a number does not end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
