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
    from huggingface_hub import errors, snapshot_download

    wanted = TEXT_FILES + WEIGHT_FILES if weights else TEXT_FILES
    # Subfolders hold other formats of the same weights, with configs of their own.
    others = ["*/*.json", "*/*.safetensors"]
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=others
            )
        )
    except errors.GatedRepoError:
        fault = f"is gated: ask for access at https://huggingface.co/{name}, then {log_in}"
    except errors.RevisionNotFoundError:
        fault = f"has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fault = f"is neither a folder nor a model on the hub. If it is private, {log_in}"
    except OSError as error:  # a mirror's 404 too, which does not say what it lacks
        cause = str(error).strip().partition("\n")[0]
        fault = (
            f"cannot be downloaded at revision {revision or 'main'} ({cause}). Check the name, "
            f"the revision and the network; for a private or gated model, {log_in}"
        )
    raise StartupError(f"{name} {fault}.")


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
