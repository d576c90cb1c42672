"""Tells whether a file lies on a file system that other machines may share."""

import os
import re
from pathlib import Path

_MOUNTS = Path("/proc/self/mounts")
_SHARED = re.compile(
    r"nfs\d?|cifs|smb\w*|afs|ceph|lustre|gpfs|beegfs|panfs|wekafs|gfs2|ocfs2"
    r"|9p|virtiofs|vboxsf|fuse(\.(?!fuse-overlayfs).*)?"
)


def on_network(path: Path) -> bool:
    """Only Linux lists its mounts in a file. Elsewhere the answer is no."""
    if not _MOUNTS.exists():
        return False
    kinds = {}
    for line in _MOUNTS.read_text(errors="surrogateescape").splitlines():
        _, folder, kind, *_ = line.split(" ")
        # Spaces are written in octal. A later mount covers an earlier one at the same folder.
        kinds[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), folder))] = kind
    path = Path(os.path.realpath(path))
    kind = next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "")
    return bool(_SHARED.fullmatch(kind))
