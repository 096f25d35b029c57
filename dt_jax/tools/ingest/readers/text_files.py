"""Opens a text file, which may be compressed, as UTF-8."""

import bz2
import gzip
import io
import lzma
import zipfile
from pathlib import Path
from typing import Any

from dt_jax.common.errors import UserError, translate_parse_errors

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".zst", ".lz4")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SAMPLE_BYTES = 2**20


def open_decompressed(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".zst", ".lz4"):
        import pyarrow as pa  # slow to import

        return io.BufferedReader(pa.input_stream(path))
    if suffix != ".zip":
        return {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(suffix, io).open(path, "rb")
    with translate_parse_errors("ZIP"), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise UserError(f"It is an archive of {len(names)} files. Unpack it into a directory.")
        return archive.open(names[0])


def detect_encoding(path: Path) -> str:
    """Returns the encoding of the first lines that are not ASCII."""
    with open_decompressed(path) as file:
        while (sample := file.read(_SAMPLE_BYTES)).isascii():
            if not sample:
                return "utf_8"
        sample += b"" if b"\0" in sample else file.readline()  # so that no character is split
    import charset_normalizer  # slow to import

    match = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1e9)
    if not match:
        raise UserError("It is not text in UTF-8, UTF-16 or Windows-1252.")
    return min((result.encoding for result in match), key=_ENCODINGS.index)
