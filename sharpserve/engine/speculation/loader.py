"""Loads the draft model. A failure is a warning, since the server gives the same outputs without one."""

import logging

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.engine.config import NO_DRAFT_MODEL, EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.model.loader import LoadedModel, load_model
from sharpserve.engine.model.memory import compute_kv_cache_size
from sharpserve.engine.speculation.draft_model import DraftModel
from sharpserve.engine.speculation.speculator import supports_speculator
from sharpserve.errors import StartupError

logger = logging.getLogger(__name__)

_MAX_KV_CACHE_TOKENS = 16384  # Only small batches are drafted for, and only from the end of their prompts.


def load_draft_model(
    default_name: str | None,
    target: LoadedModel,
    target_checkpoint: Checkpoint,
    target_page_count: int,
    config: EngineConfig,
) -> DraftModel | None:
    """`default_name` is from the profile, and applies only if the target's backend can use a draft model."""
    name = config.speculative_model or (default_name if supports_speculator(target) else None)
    if not name or name.lower() == NO_DRAFT_MODEL or config.speculative_rows in (0, 1):
        return None
    try:
        draft_model = _build_draft_model(name, target, target_checkpoint, target_page_count, config)
    except Exception as error:
        reason = str(error) if isinstance(error, StartupError) else f"{error!r}."
        logger.warning(
            "Running without the draft model %s, which affects only speed. %s "
            "Set --speculative-model to another model, or to %s.",
            *(name, reason, NO_DRAFT_MODEL),
        )
        logger.debug("Its traceback:", exc_info=True)
        return None
    logger.info("Loaded %s as the draft model for speculative decoding (int8).", name)
    return draft_model


def _build_draft_model(
    name: str,
    target: LoadedModel,
    target_checkpoint: Checkpoint,
    target_page_count: int,
    config: EngineConfig,
) -> DraftModel:
    _check_backend(target, target_checkpoint.name)
    draft_config = EngineConfig(
        model=name,
        download_dir=config.download_dir,
        device="cpu",
        dtype="bfloat16",
        quantization="int8",
        # The target's unwritten pages still count as free memory, so this pool must shrink with that one.
        kv_cache_tokens=min(target_page_count * PAGE_TOKENS, _MAX_KV_CACHE_TOKENS),
    )
    checkpoint = Checkpoint(draft_config)
    if checkpoint.tokenizer.get_vocab() != target_checkpoint.tokenizer.get_vocab():
        raise StartupError(f"Its vocabulary differs from that of {target_checkpoint.name}.")
    if checkpoint.architecture.recurrent_layers:
        raise StartupError("It is a hybrid model, whose recurrent state can't discard a rejected token.")
    draft = load_model(checkpoint, draft_config)
    _check_backend(draft, name)
    sizes = compute_kv_cache_size(draft.backend, draft.architecture, draft.dtype, draft_config)
    return DraftModel(draft.backend, *sizes, target.backend.lm_head.vocab_size)


def _check_backend(model: LoadedModel, name: str) -> None:
    if not supports_speculator(model):
        model_kind = "a hybrid model" if model.architecture.recurrent_layers else "a model"
        raise StartupError(
            "It needs attention-only models on the fused CPU backend, "
            f"and {name} is {model_kind} on the {model.backend.name} backend."
        )
