"""An epoch's order of samples."""

from __future__ import annotations

import hashlib

_WORD = (1 << 64) - 1


class Shuffle:
    """A permutation of `range(length)` that is worked out one place at a time.

    So a billion samples cost no memory and no start-up, and no library's version can change it.
    """

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        self._half_bits = max((length.bit_length() + 1) // 2, 2)
        digest = hashlib.sha512(f"{seed} {epoch}".encode()).digest()
        self._keys = [int.from_bytes(digest[at : at + 8], "big") for at in range(0, 48, 8)]

    def __getitem__(self, place: int) -> int:
        # A Feistel network permutes a power of four. Following its cycle leads back into the range.
        while (place := self._scramble(place)) >= self._length:
            pass
        return place

    def _scramble(self, number: int) -> int:
        bits = self._half_bits
        left, right = divmod(number, 1 << bits)
        for key in self._keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15 & _WORD
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _WORD
            left, right = right, left ^ mixed >> (64 - bits)
        return left << bits | right
