"""Builds an engine from its config: the weights, the profile and the KV cache."""

import logging
import random

import torch

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.decoding.base import ModelInfo
from sharpserve.decoding.registry import DEFAULT_METHOD, METHODS
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.model.loader import load_model
from sharpserve.engine.model.memory import allocate_state_cache, compute_kv_cache_size
from sharpserve.engine.profiles import store
from sharpserve.engine.profiles.head_scorer import HeadScoreStore
from sharpserve.engine.profiles.store import MethodSettings
from sharpserve.engine.profiles.store import Profile as Profile
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.speculation.loader import load_draft_model
from sharpserve.errors import InvalidRequestError, StartupError

logger = logging.getLogger(__name__)


@torch.inference_mode()
def build_engine(config: EngineConfig, profile: Profile | None = None) -> Engine:
    """`profile` overrides the model's stored profile."""
    if config.decoding and config.decoding not in METHODS:
        raise StartupError(f"--decoding must be one of: {', '.join(METHODS)}.")
    checkpoint = Checkpoint(config)
    architecture = checkpoint.architecture
    if profile and profile.fingerprint != checkpoint.fingerprint:
        raise StartupError(
            f"The profile is for different weights of {checkpoint.name}. "
            "Set --revision, or give all machines the same files."
        )
    profile = profile or load_checkpoint_profile(checkpoint, config)
    loaded_model = load_model(checkpoint, config)
    backend, dtype = loaded_model.backend, loaded_model.dtype
    allocate_state_cache(backend, config)
    page_count, max_model_len = compute_kv_cache_size(backend, architecture, dtype, config)

    dimensions = (architecture.num_layers, architecture.num_heads, backend.lm_head.vocab_size)
    generation_settings = checkpoint.generation_settings
    model = ServedModel(
        name=checkpoint.name,
        tokenizer=checkpoint.tokenizer,
        info=ModelInfo(
            *dimensions,
            loaded_model.has_tied_embeddings,
            dict(profile.tensors),
            architecture.recurrent_layers,
        ),
        max_model_len=max_model_len,
        eos_token_ids=loaded_model.eos_token_ids,
        sampling_defaults=generation_settings.sampling_defaults,
        max_new_tokens=generation_settings.max_new_tokens,
        seed_generator=None if config.seed is None else random.Random(config.seed),
        default_method=config.decoding or profile.default_method or DEFAULT_METHOD,
        settings=_merge_method_settings(checkpoint.name, profile),
    )
    if config.decoding and (reason := METHODS[config.decoding].get_unsupported_reason(model.info)):
        raise StartupError(f"--decoding {config.decoding} can't be used: {reason}.")
    try:
        for name in (model.default_method, *model.settings):
            model.resolve_method(name)
    except InvalidRequestError as error:
        raise StartupError(f"The model's profile has an invalid setting for {name}: {error}") from error
    devices = " and ".join(map(str, dict.fromkeys(backend.layer_devices)))
    precision = config.quantization or dtype
    logger.info(
        "Loaded %s on %s (%s, %s backend), with a context of %d tokens and a KV cache of %d.",
        *(model.name, devices, precision, backend.name, max_model_len, page_count * PAGE_TOKENS),
    )
    # After the KV cache is sized, so that a lack of memory fails only the draft model.
    draft_model = load_draft_model(profile.speculative_model, loaded_model, checkpoint, page_count, config)
    profile_directory = store.get_profile_directory(config.profile_dir)
    score_store = HeadScoreStore(profile_directory, checkpoint.name, checkpoint.fingerprint)
    try:
        return Engine(loaded_model, model, config, page_count, draft_model, score_store)
    except torch.OutOfMemoryError as error:
        raise StartupError("The KV cache doesn't fit. Lower --gpu-memory-utilization.") from error


def load_profile(config: EngineConfig) -> Profile:
    return load_checkpoint_profile(Checkpoint(config), config)


def find_stored_profile(config: EngineConfig, fingerprint: str) -> Profile | None:
    return store.find_profile(store.get_profile_directory(config.profile_dir), fingerprint)


def load_checkpoint_profile(checkpoint: Checkpoint, config: EngineConfig) -> Profile:
    """A model without a stored profile starts with an empty one."""
    empty_profile = Profile(checkpoint.name, checkpoint.fingerprint, {})
    return find_stored_profile(config, checkpoint.fingerprint) or empty_profile


def _merge_method_settings(model_name: str, profile: Profile) -> MethodSettings:
    """The profile's settings override the presets. It may name methods that only other programs register."""
    settings = dict(store.get_preset_settings(model_name))
    for name, values in profile.settings.items():
        if name in METHODS:
            settings[name] = settings.get(name, {}) | values
        else:
            logger.warning("Ignoring the profile's settings for %r, which isn't a registered method.", name)
    return settings
