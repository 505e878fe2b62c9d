"""Checkpoints and cached stages: safetensors and JSON in a zip, whose checksums reveal damage."""

import io
import json
import zipfile
from typing import Any


def pack(facts: dict[str, Any], **tensors: bytes) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        bundle.writestr("facts.json", json.dumps(facts))
        for name, content in tensors.items():
            bundle.writestr(f"{name}.safetensors", content)
    return buffer.getvalue()


def unpack(content: bytes | None, *names: str) -> tuple[dict[str, Any], list[bytes]] | None:
    """The facts and the named tensor files, or None if there is no whole bundle: its work is then done again."""
    try:
        with zipfile.ZipFile(io.BytesIO(content or b"")) as bundle:
            return json.loads(bundle.read("facts.json")), [bundle.read(f"{name}.safetensors") for name in names]
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, NotImplementedError):
        return None
