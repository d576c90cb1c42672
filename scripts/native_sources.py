"""Prints a digest of what the native module is built from, so that builds are kept by content."""

import hashlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

_PATTERNS = (
    "CMakeLists.txt",
    "cmake/*",
    "kernels/winograd.py",
    "models/*.model.json.gz",
    "scripts/pack_models.py",
    "src/c/*",
    *(
        f"{folder}/**/*.{suffix}"
        for folder in ("kernels", "selector", "src/bindings", "src/onnxruntime")
        for suffix in ("cpp", "h")
    ),
)


def native_sources(root: Path = ROOT) -> list[Path]:
    return sorted(path for pattern in _PATTERNS for path in root.glob(pattern))


def digest(files: list[Path], *settings: str) -> str:
    total = hashlib.sha256(repr(settings).encode())
    for file in files:
        total.update(repr((str(file), file.read_bytes())).encode())
    return total.hexdigest()[:32]


if __name__ == "__main__":
    print(digest(native_sources()))
