"""Relaying a WebSocket message by message, so that the guard can read each one before it passes."""

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec import Struct

from sandboxrun.network.bodies import TooLarge
from sandboxrun.network.channel import Channel
from sandboxrun.network.destinations import malformed
from sandboxrun.network.sockets import shut
from sandboxrun.threads import start_thread

MAX_MESSAGE = 1 << 25
_MAX_FRAMES = 1 << 16  # of one message
_FINAL, _RESERVED, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80
_LENGTH_WIDTHS = {126: 2, 127: 8}

type Inspect = Callable[[bytes], bytes]  # returns a message as it may pass, at the same length, or raises


class Frame(Struct, frozen=True):
    head: bytes  # all that comes before the payload
    key: bytes  # masks the payload; empty if there is none
    payload: bytes  # unmasked


def relay_messages(
    client: Channel, server: Channel, received: tuple[bytes, bytes], out: Inspect, back: Inspect
) -> None:
    """Relay until either side ends or a message is refused. `received` is what each side has sent already."""
    errors: list[Exception] = []

    def copy(source: Channel, sink: Channel, start: bytes, inspect: Inspect) -> None:
        try:
            with suppress(OSError):  # one side has hung up
                for data in inspected(frames_in(source.receive, start), inspect):
                    sink.send(data)
        except Exception as error:
            errors.append(error)
        shut(source.sock, socket.SHUT_RD)
        shut(sink.sock, socket.SHUT_RD if errors else socket.SHUT_RDWR)

    server.sock.settimeout(None)
    thread = start_thread("websocket", lambda: copy(server, client, received[1], back))
    copy(client, server, received[0], out)
    thread.join()
    if errors:
        raise errors[0]


def frames_in(receive: Callable[[], bytes | None], start: bytes) -> Iterator[Frame]:
    buffer = bytearray(start)

    def has(size: int) -> bool:
        while len(buffer) < size and (data := receive()) != b"":
            buffer.extend(data or b"")
        return len(buffer) >= size

    while has(2):
        key_start = 2 + _LENGTH_WIDTHS.get(length := buffer[1] & ~_MASKED, 0)
        payload_start = key_start + 4 * bool(buffer[1] & _MASKED)
        if not has(payload_start):
            return
        length = int.from_bytes(buffer[2:key_start]) if length in _LENGTH_WIDTHS else length
        if length > MAX_MESSAGE:
            raise TooLarge
        if not has(end := payload_start + length):
            return
        key = bytes(buffer[key_start:payload_start])
        yield Frame(bytes(buffer[:payload_start]), key, _masked(bytes(buffer[payload_start:end]), key))
        del buffer[:end]


def inspected(frames: Iterator[Frame], inspect: Inspect) -> Iterator[bytes]:
    """Yield the bytes of each whole message. A control frame is a message of its own, also in the midst of another."""
    waiting: list[Frame] = []
    size = 0
    for frame in frames:
        if frame.head[0] & _RESERVED:
            raise malformed("its WebSocket uses an extension, which cannot be read")
        if frame.head[0] & _CONTROL:
            yield _rebuilt([frame], inspect)
            continue
        waiting.append(frame)
        if (size := size + len(frame.payload)) > MAX_MESSAGE or len(waiting) > _MAX_FRAMES:
            raise TooLarge
        if frame.head[0] & _FINAL:
            yield _rebuilt(waiting, inspect)
            waiting, size = [], 0


def _rebuilt(frames: list[Frame], inspect: Inspect) -> bytes:
    message, parts, at = inspect(b"".join(frame.payload for frame in frames)), [], 0
    for frame in frames:
        parts += [frame.head, _masked(message[at : (at := at + len(frame.payload))], frame.key)]
    return b"".join(parts)


def _masked(data: bytes, key: bytes) -> bytes:
    if not key:
        return data
    stream = (key * (len(data) // 4 + 1))[: len(data)]
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
