"""A home folder with the stores of Ollama, LM Studio and llama.cpp, laid out as they write them."""

import hashlib
import json

from huggingface_hub import constants


def empty_home(monkeypatch, home):
    """Hides every model that this machine has."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "ollama"))
    monkeypatch.setenv("LLAMA_CACHE", str(home / "llama.cpp"))
    monkeypatch.setenv("CUCA_CACHE_DIR", str(home / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return home


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def in_ollama(home, place, **layers):
    """`place` is `HOST/NAMESPACE/MODEL/TAG`. A layer is a file, text or JSON data."""
    listed = []
    for kind, value in layers.items():
        if hasattr(value, "read_bytes"):
            data = value.read_bytes()
        else:
            data = (value if isinstance(value, str) else json.dumps(value)).encode()
        digest = hashlib.sha256(data).hexdigest()
        put(home / "ollama/blobs" / f"sha256-{digest}", data)
        kind = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = json.dumps({"schemaVersion": 2, "layers": listed})
    return put(home / "ollama/manifests" / place, manifest.encode())
