"""Reading byte ranges of a file, where a range past the end means that the file is truncated."""

import io
import struct
from typing import Any, BinaryIO

from torchsig.data.decode.headers import UnreadableImageError


class TruncatedImageError(UnreadableImageError):
    """A file ends before the data that its structure declares."""


class ByteRangeReader:
    """Random access to a seekable ``stream`` of ``size`` bytes."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.size = stream.seek(0, io.SEEK_END)

    def require_size(self, minimum_size: int) -> None:
        """Raise ``TruncatedImageError`` if the file has fewer than ``minimum_size`` bytes."""
        if self.size < minimum_size:
            raise TruncatedImageError(
                f"truncated: the file has {self.size:,} bytes, and its structure requires at least {minimum_size:,}"
            )

    def read_bytes(self, offset: int, length: int) -> bytes:
        """Return exactly ``length`` bytes from ``offset``."""
        self.require_size(offset + length)
        self.stream.seek(offset)
        return self.stream.read(length)

    def read_fields(self, offset: int, struct_format: str) -> tuple[Any, ...]:
        """Return the fields of ``struct_format`` at ``offset``."""
        return struct.unpack(struct_format, self.read_bytes(offset, struct.calcsize(struct_format)))
