"""Zip archives that transfer a file or directory to another machine."""

import io
import os
import zipfile
from pathlib import Path


def pack_archive(path: Path) -> bytes:
    """Archive `path`. Symbolic links are followed, because their targets are not transferred."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        archive.write(path, path.name)
        for directory, subdirectories, files in os.walk(path, followlinks=True):
            for entry in (Path(directory, name) for name in (*subdirectories, *files)):
                archive.write(entry, entry.relative_to(path.parent))
    return buffer.getvalue()


def unpack_archive(content: bytes, parent: Path) -> Path:
    """Extract `content` into `parent` with its file modes, and return the top-level entry."""
    paths = []
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.infolist():
            # `extract` never writes outside `parent`.
            paths.append(Path(archive.extract(member, parent)))
            if not member.is_dir():
                paths[-1].chmod(member.external_attr >> 16 & 0o777 | 0o600)
    return paths[0]
