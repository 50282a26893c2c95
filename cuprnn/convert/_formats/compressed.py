"""A file compressed whole, as joblib's `compress`, gzip and `tar -z` leave it."""

import bz2
import lzma
import zlib

from cuprnn.convert._found import Contents
from cuprnn.convert._guards import Damaged, within
from cuprnn.convert._paths import Member
from cuprnn.convert._source import Source

_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS
_LZMA_MEMORY = 128 << 20  # twice what its strongest preset needs


def read(source: Source) -> Contents:
    rest, pieces = source.read_all(), []
    while rest.strip(b"\0"):  # parallel compressors write several streams
        decompressor = _decompressor(rest)
        pieces.append(decompressor.decompress(rest, source.expansion.left + 1))
        source.expansion.spend(len(pieces[-1]), "its content")
        if not decompressor.eof:
            raise Damaged("truncated: the compressed data ends too early")
        rest = decompressor.unused_data
    content = Member.holding(b"".join(pieces))
    with within("decompressed"):
        return source.nested(content).contents()


def _decompressor(data: bytes) -> "bz2.BZ2Decompressor | lzma.LZMADecompressor | zlib._Decompress":
    if data.startswith(b"BZh"):
        return bz2.BZ2Decompressor()
    if data.startswith((b"\xfd7zXZ", b"\x5d")):
        return lzma.LZMADecompressor(memlimit=_LZMA_MEMORY)
    return zlib.decompressobj(_ZLIB_OR_GZIP)
