"""A model's profile: the tensors measured on its weights, and the settings tuned for it.

On disk it is a JSON file named after the weights' fingerprint, and a safetensors file named after its own
hash. The tensors are written first and the JSON is renamed last, so readers see a matching pair.
"""

import hashlib
import os
import re
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import platformdirs
import safetensors.torch
from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from sharpserve.confidence.grounding.weights import GroundingWeights
from sharpserve.decoding.ops.head_mask import get_head_scores
from sharpserve.errors import StartupError

FORMAT_VERSION = 1
SHIPPED_PROFILE_DIRECTORY = Path(__file__).parents[2] / "profiles"

MethodSettings = dict[str, dict[str, Any]]  # By method.

# Chen et al. 2024, for Llama-2-chat: the informative layer and alpha, by billions of parameters.
_LLAMA_2_PRESETS = {"7": (26, 0.5), "13": (34, 0.8), "70": (70, 1.0)}


def get_preset_settings(model_name: str) -> MethodSettings:
    if match := re.search(r"llama-2-(7|13|70)b-chat", model_name, re.IGNORECASE):
        layer, alpha = _LLAMA_2_PRESETS[match[1]]
        return {"activation": {"layer": layer, "alpha": alpha, "lens": "raw"}}
    return {}


@dataclass(frozen=True)
class Profile:
    model: str
    fingerprint: str
    tensors: dict[str, Tensor]
    default_method: str | None = None
    settings: MethodSettings = field(default_factory=dict)
    speculative_model: str | None = None  # The default of the flag of that name.


class _VersionHeader(BaseModel):
    format_version: int


class _StoredProfile(_VersionHeader):
    model_config = ConfigDict(extra="forbid")

    model: str
    fingerprint: str
    tensors_sha256: str = Field(pattern="^[0-9a-f]{64}$")
    default_method: str | None = None
    settings: MethodSettings = {}
    speculative_model: str | None = None


def get_profile_directory(setting: str | None) -> Path:
    return Path(setting).expanduser() if setting else platformdirs.user_data_path("sharpserve") / "profiles"


def _get_json_path(directory: Path, fingerprint: str) -> Path:
    return directory / f"{fingerprint[:16]}.json"


def get_lock_path(directory: Path, fingerprint: str) -> Path:
    """A writer holds this lock from reading a profile to saving it."""
    return _get_json_path(directory, fingerprint).with_suffix(".lock")


def _get_tensors_path(directory: Path, stored: _StoredProfile) -> Path:
    return directory / f"{stored.fingerprint[:16]}-{stored.tensors_sha256[:8]}.safetensors"


def find_profile(directory: Path, fingerprint: str) -> Profile | None:
    """The user's profile for these weights, or else the one that ships with the package."""
    user_profile, shipped_profile = (
        _read_profile(path, fingerprint) if path.exists() else None
        for path in (_get_json_path(parent, fingerprint) for parent in (directory, SHIPPED_PROFILE_DIRECTORY))
    )
    if user_profile and shipped_profile:
        return _merge_profiles(user_profile, shipped_profile)
    return user_profile or shipped_profile


def _merge_profiles(user: Profile, shipped: Profile) -> Profile:
    """A user's profile can predate the shipped one, or some of its parts, and must not hide them."""
    user = replace(user, speculative_model=user.speculative_model or shipped.speculative_model)
    if user.tensors.keys() == get_head_scores(user.tensors).keys():  # Nothing was fitted by `calibrate`.
        return replace(
            user,
            tensors=user.tensors | shipped.tensors,
            default_method=user.default_method or shipped.default_method,
            settings=shipped.settings | user.settings,
        )
    tensors = get_head_scores(shipped.tensors) | user.tensors
    if not GroundingWeights.from_profile_tensors(tensors):
        tensors |= {key: tensor for key, tensor in shipped.tensors.items() if "grounding" in key}
    return replace(user, tensors=tensors)


def _read_profile(path: Path, fingerprint: str) -> Profile:
    def build_error(
        problem: str, advice: str = "Restore it, or move it away to start without it"
    ) -> StartupError:
        return StartupError(f"The profile {path} {problem}. {advice}.")

    try:
        text = path.read_text("utf-8-sig")
        if (version := _VersionHeader.model_validate_json(text).format_version) != FORMAT_VERSION:
            raise build_error(
                f"has format {version}, and this release reads {FORMAT_VERSION}", "Upgrade sharpserve"
            )
        stored = _StoredProfile.model_validate_json(text)
        if stored.fingerprint != fingerprint:
            raise build_error(f"belongs to other weights, those of {stored.model!r}")
        content = _get_tensors_path(path.parent, stored).read_bytes()
    except ValidationError as error:
        first_error = error.errors()[0]
        raise build_error(
            f"is damaged ({' '.join(map(str, (*first_error['loc'], first_error['msg'])))})"
        ) from error
    except (OSError, UnicodeDecodeError) as error:
        raise build_error(f"can't be read ({error})") from error
    if hashlib.sha256(content).hexdigest() != stored.tensors_sha256:
        raise build_error("is damaged (its safetensors file doesn't match its checksum)")
    tensors = safetensors.torch.load(content)
    return Profile(
        stored.model, fingerprint, tensors, stored.default_method, stored.settings, stored.speculative_model
    )


def save_profile(profile: Profile, directory: Path, *, overwrite: bool = False) -> Path:
    """Without `overwrite`, an existing profile is kept."""
    path = _get_json_path(directory, profile.fingerprint)
    if path.exists() and not overwrite:
        return path
    content = safetensors.torch.save(profile.tensors)
    stored = _StoredProfile(
        format_version=FORMAT_VERSION,
        model=profile.model,
        fingerprint=profile.fingerprint,
        tensors_sha256=hashlib.sha256(content).hexdigest(),
        default_method=profile.default_method,
        settings=profile.settings,
        speculative_model=profile.speculative_model,
    )
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(_get_tensors_path(directory, stored), content)
    write_atomically(path, stored.model_dump_json(indent=2).encode() + b"\n")
    return path


def add_tensors(
    directory: Path, model_name: str, fingerprint: str, tensors: dict[str, Tensor]
) -> Path | None:
    """Adds those that the stored profile lacks. Returns None while another process writes that profile."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(get_lock_path(directory, fingerprint), blocking=False):
            profile = find_profile(directory, fingerprint) or Profile(model_name, fingerprint, {})
            return save_profile(
                replace(profile, tensors=tensors | profile.tensors), directory, overwrite=True
            )
    except Timeout:
        return None


def write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
