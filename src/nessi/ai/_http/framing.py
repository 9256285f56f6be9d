"""Bytes in, frames out. Only CR and LF end a line, and a frame is decoded only when it is whole."""

from struct import Struct
from zlib import crc32

from ..._base.json import decode, encode
from ..._base.limits import FRAME_BYTES
from .._errors import too_large

_PRELUDE = Struct(">III")  # the length of the message, that of its headers, and a checksum of the two
_IS_EVENT = b":message-type\x07\x00\x05event"


class Lines:
    """NDJSON, and the base of other framings: each line that is not blank is a frame."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The frames that these bytes complete."""
        return [line for line in self._split(chunk) if line and not line.isspace()]

    def flush(self) -> list[bytes]:
        """The frame that the body ended in, if any. It may be cut short."""
        return self.feed(b"\n\n\n")

    def _split(self, chunk: bytes) -> list[bytes]:
        if self._after_cr:
            chunk, self._after_cr = chunk.removeprefix(b"\n"), False
        if b"\r" in chunk:
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if self._partial and lines:
            lines[0] = b"".join((self._partial, lines[0]))
            self._partial.clear()
        if rest:
            self._partial += rest
            _check_size(self._partial)
        return lines


class ServerSentEvents(Lines):
    """Each event's data is a frame. Vendors repeat the event's name in it, except for some errors."""

    def __init__(self) -> None:
        super().__init__()
        self._data: bytes | bytearray | None = None
        self._is_error = False
        self._bare = bytearray()

    def flush(self) -> list[bytes]:
        frames = super().flush()
        return [*frames, bytes(self._bare)] if self._bare else frames

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that these bytes complete."""
        frames = []
        data = self._data
        for line in self._split(chunk):
            if not line:
                if data:
                    if self._is_error:
                        data = _error_frame(bytes(data))
                    frames.append(data if isinstance(data, bytes) else bytes(data))
                data, self._is_error = None, False
            elif (field := line[:5]) == b"data:":
                if data is None:
                    data = line[5:].lstrip()
                else:
                    data = bytearray(data) if isinstance(data, bytes) else data
                    data += b"\n" + line[5:].lstrip()
                    _check_size(data)
            elif field == b"event":
                self._is_error = line[6:].strip() == b"error"
            elif line.startswith(b"error:"):  # llama.cpp's own field
                data, self._is_error = line[6:].lstrip(), True
            elif field.startswith(b"{") or (self._bare and field[:1] in b" \t}"):
                self._bare += line  # Gemini ends a failed stream with a plain JSON error
                _check_size(self._bare)
        self._data = data
        return frames


class AwsEvents(Lines):
    """AWS's binary event stream. A frame is an event's JSON, or `{"error": ...}` for an exception or damage."""

    _is_damaged = False

    def flush(self) -> list[bytes]:
        return []

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._is_damaged:
            return []
        frames: list[bytes] = []
        at, data = 0, self._partial
        data += chunk
        while len(data) - at >= _PRELUDE.size:
            length, header_length, checksum = _PRELUDE.unpack_from(data, at)
            if checksum != crc32(data[at : at + 8]) or length < header_length + 16:
                return [*frames, self._damage()]
            if length > FRAME_BYTES:
                raise too_large("a frame of the stream", FRAME_BYTES)
            if (end := at + length) > len(data):
                break
            message = bytes(data[at : end - 4])
            if crc32(message) != int.from_bytes(data[end - 4 : end]):
                return [*frames, self._damage()]
            headers, payload = message[12 : 12 + header_length], message[12 + header_length :]
            if _IS_EVENT not in headers and (name := _header(headers, b":exception-type", b":error-code")):
                text = _header(headers, b":error-message") or payload.decode("utf-8", "replace")
                payload = _aws_error(name, text)
            if payload:
                frames.append(payload)
            at = end
        del data[:at]
        return frames

    def _damage(self) -> bytes:
        self._is_damaged = True
        return _aws_error("damaged", "the event stream is damaged: a checksum does not match")


def _header(headers: bytes, *names: bytes) -> str:
    """The first of these that is there. A string follows its name as a 7, two bytes of length, and its text."""
    for name in names:
        if rest := headers.partition(name + b"\x07")[2]:
            return rest[2 : 2 + int.from_bytes(rest[:2])].decode("utf-8", "replace")
    return ""


def _aws_error(name: str, text: str) -> bytes:
    try:
        return encode({"type": name, "error": decode(text) or name})
    except ValueError:
        return encode({"type": name, "error": text or name})


def _error_frame(data: bytes) -> bytes:
    error = data if data.startswith(b"{") else encode(data.decode("utf-8", "replace"))
    return b'{"type":"error","error":%s}' % error


def _check_size(frame: bytearray) -> None:
    if len(frame) > FRAME_BYTES:
        raise too_large("a frame of the stream", FRAME_BYTES)
