"""A checkpoint of Llama-3.1-8B's shape with random weights, for timing on a machine that has no network."""

import itertools
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from sharpserve.confidence.answer_scores import Detector
from sharpserve.confidence.answer_tokens import NUM_LEXICAL_FEATURES
from sharpserve.confidence.weights import FITTED_ON_PASSAGES_KEY, DetectorWeights
from sharpserve.decoding.methods.iti import PROBE_ACCURACY_KEY, TRUTH_SHIFTS_KEY
from sharpserve.decoding.ops.head_mask import COPY_ATTENTION_KEY, COPY_SCORES_KEY
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.profiles.store import Profile, save_profile

LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
    "rms_norm_eps": 1e-5,
}
RERANK_SETTINGS = {"rerank": {"min_probability": 1e-30}}  # Every token is improbable under random weights.


def build_random_detector(hidden_size: int, num_layers: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    sizes = (
        3 * num_layers * hidden_size + 1,
        23,
        27,
        3,
        hidden_size + 1,
        NUM_LEXICAL_FEATURES + 2 * hidden_size + 1,
    )
    tensors = (0.1 * torch.randn(size, generator=generator) for size in sizes)
    weights = DetectorWeights(*tensors)
    weights.domain_classifier[-1] = 100  # With `RERANK_SETTINGS`, `rerank` then forks every answer.
    return weights.to_profile_tensors() | {FITTED_ON_PASSAGES_KEY: torch.tensor([True])}


def save_tokenizer(directory: Path, vocab_size: int) -> None:
    """Bytes and synthetic words, so that prompts can be tokenized and every output token has text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.islice(itertools.chain(alphabet, words), vocab_size)
    tokenizer = Tokenizer(
        models.BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)


def save_random_model(directory: Path, shape: dict, device: str = "cuda") -> None:
    """Also saves a random profile, so that every method and the detector do their full work."""
    if (directory / "config.json").exists():
        return
    config = LlamaConfig(**shape)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    save_tokenizer(directory, config.vocab_size)
    head_shape = (config.num_hidden_layers, config.num_attention_heads)
    tensors = {
        name: torch.rand(head_shape) for name in (COPY_SCORES_KEY, COPY_ATTENTION_KEY, PROBE_ACCURACY_KEY)
    }
    tensors[TRUTH_SHIFTS_KEY] = 0.01 * torch.randn(*head_shape, config.head_dim)
    tensors |= build_random_detector(config.hidden_size, len(Detector(config.num_hidden_layers, {}).layers))
    fingerprint = Checkpoint(EngineConfig(model=str(directory), device="cpu")).fingerprint
    save_profile(Profile(str(directory), fingerprint, tensors, settings=RERANK_SETTINGS), directory)
