"""A model's files: where they are on this node, and what its JSON says."""

import json
from pathlib import Path
from typing import Any

from protocol.errors import StartupError

TEXT_FILES = ["*.json", "*.jinja"]
WEIGHT_FILES = ["model*.safetensors"]


def locate(name: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """A folder as it is, or a hub model's snapshot, downloaded where need be."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    patterns = TEXT_FILES + WEIGHT_FILES if weights else TEXT_FILES
    # Subfolders hold other formats of the same weights, with configs of their own.
    others = ["*/*.json", "*/*.safetensors"]
    return Path(
        snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=others)
    )


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """The file's object, or an empty one when there is no such file."""
    path = folder / name
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def end_token_ids(folder: Path) -> set[int]:
    """Every token that the checkpoint's configs say ends an answer."""
    config = read_json(folder, "config.json")
    found: set[int] = set()
    for source in (config, config.get("text_config"), read_json(folder, "generation_config.json")):
        ids = (source or {}).get("eos_token_id")
        found.update([ids] if isinstance(ids, int) else ids or [])
    return found
