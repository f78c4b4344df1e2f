"""CRC-32s of files, in pieces, so that all the ranks can share the reading of even one large file."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Iterable, Mapping, Sequence, Tuple

PIECE_BYTES = 1 << 28
_READ_BYTES = 1 << 20

Piece = Tuple[str, int]  # a file's name, and an offset in it


def pieces(sizes: Mapping[str, int]) -> list[Piece]:
    return [(name, offset) for name in sorted(sizes) for offset in range(0, sizes[name], PIECE_BYTES)]


def checksum(directory: Path, piece: Piece) -> int:
    name, offset = piece
    crc = 0
    with (directory / name).open("rb") as file:
        file.seek(offset)
        while file.tell() < offset + PIECE_BYTES and (data := file.read(_READ_BYTES)):
            crc = zlib.crc32(data, crc)
    return crc


def by_file(all_pieces: Sequence[Piece], sums: Iterable[int]) -> dict[str, list[int]]:
    checksums: dict[str, list[int]] = {}
    for (name, _), crc in zip(all_pieces, sums):
        checksums.setdefault(name, []).append(crc)
    return checksums
