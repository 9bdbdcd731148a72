"""Building an engine: unsupported models, invalid flags and stored profiles."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from sharpserve.engine import startup
from sharpserve.engine.backends.cpu.kernels import are_kernels_available
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model import loader, memory
from sharpserve.engine.model.checkpoint import Checkpoint
from sharpserve.engine.profiles.store import save_profile
from sharpserve.errors import InvalidRequestError, StartupError
from tests.support.engines import run_request
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture
def start_engine(tmp_path):
    defaults = {"profile_dir": str(tmp_path / "profiles"), "kv_cache_tokens": 2048}
    return lambda model, **settings: startup.build_engine(
        EngineConfig(model=str(model), **defaults | settings)
    )


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model("mistral", tmp_path_factory.mktemp("tiny"))


def compute_fingerprint(directory):
    return Checkpoint(EngineConfig(model=str(directory))).fingerprint


class TestArchitectures:
    @pytest.mark.parametrize(
        ("family", "settings", "reason"),
        [
            ("olmo_hybrid", {}, "linear_attention layers haven't been verified"),
            ("lfm2", {"layer_types": ["conv"] * 4}, "no attention layer"),
            ("mamba", {}, "not supported"),
            ("llama4_text", {"intermediate_size_mlp": 32, "num_local_experts": 2}, "row in the batch"),
            ("bloom", {}, "not supported"),
        ],
    )
    def test_an_unsupported_architecture_is_rejected(self, start_engine, tmp_path, family, settings, reason):
        with pytest.raises(StartupError, match=reason):
            start_engine(save_tiny_model(family, tmp_path, **settings))

    def test_a_model_that_differs_from_its_own_forward_pass_is_rejected(
        self, start_engine, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(loader.LMHead, "compute_logits", lambda self, hidden: self._projection(hidden))
        with pytest.raises(StartupError, match="doesn't match its own forward pass"):
            start_engine(save_tiny_model("granite", tmp_path))

    @pytest.mark.skipif(not are_kernels_available(), reason="The CPU kernels don't support this processor.")
    def test_incorrect_cpu_kernels_fall_back_to_torch(
        self, start_engine, model_directory, monkeypatch, caplog
    ):
        monkeypatch.setattr("sharpserve.engine.backends.cpu.model.decoder_layer_kernel", lambda *_: None)
        assert start_engine(model_directory, device="cpu").loaded_model.backend.name == "torch"
        [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
        assert warning.name == loader.__name__
        with pytest.raises(StartupError, match="fails validation with --quantization"):
            start_engine(model_directory, device="cpu", quantization="int8")

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_half_precision_serves_every_method(self, start_engine, model_directory, dtype):
        engine = start_engine(model_directory, dtype=dtype)
        for method in ("plain", "activation", "ndad"):
            assert run_request(engine, [1, 2, 3], method).finished.reason == "length"


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"decoding": "best"}, "plain, activation, ndad"),
        ({"device": "abacus"}, "--device cpu"),
        ({"kv_cache_tokens": 10**14}, "Lower --kv-cache-tokens"),
        ({"kv_cache_tokens": 256, "max_model_len": 200}, "context of 128 tokens"),
        ({"quantization": "int8", "kernels": False}, "Omit it"),
    ],
)
def test_an_invalid_flag_is_a_one_line_error(start_engine, model_directory, settings, advice):
    with pytest.raises(StartupError, match=advice) as caught:
        start_engine(model_directory, **settings)
    assert "\n" not in str(caught.value)


def test_a_missing_truncated_or_oversized_model_is_a_startup_error(
    start_engine, model_directory, tmp_path, monkeypatch
):
    with pytest.raises(StartupError, match="no such directory"):
        start_engine(tmp_path / "absent")
    weights = Path(shutil.copytree(model_directory, tmp_path / "truncated")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-99])
    with pytest.raises(StartupError, match="Can't load"):
        start_engine(weights.parent)
    monkeypatch.setattr(memory, "measure_free_memory", lambda device, gpu_utilization: 1000)
    with pytest.raises(StartupError, match="GB for its weights"):
        start_engine(model_directory)


@pytest.fixture(scope="module")
def stored_directory(model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("profiles")
    save_profile(
        startup.load_profile(EngineConfig(model=model_directory, profile_dir=str(directory))), directory
    )
    return directory


def update_profile(path, fields, encoding="utf-8"):
    """Returns the file's new text."""
    path.write_text(text := json.dumps(json.loads(path.read_text()) | fields), encoding)
    return text


class TestProfiles:
    @pytest.fixture
    def profile_path(self, stored_directory, tmp_path):
        [path] = shutil.copytree(stored_directory, tmp_path / "profiles").glob("*.json")
        return path

    def test_settings_of_an_unregistered_method_are_ignored(
        self, start_engine, model_directory, profile_path, caplog
    ):
        update_profile(profile_path, {"settings": {"custom": {"alpha": 1}, "activation": {"layer": 2}}})
        assert start_engine(model_directory).model.settings == {"activation": {"layer": 2}}
        assert "'custom', which isn't a registered method" in caplog.text

    def test_a_given_profile_must_match_the_weights(self, model_directory, profile_path):
        config = EngineConfig(model=model_directory, profile_dir=str(profile_path.parent))
        profile = replace(startup.load_profile(config), fingerprint="0" * 64)
        with pytest.raises(StartupError, match="different weights"):
            startup.build_engine(config, profile)

    def test_the_fingerprint_depends_on_the_weights_and_not_on_sharding(self, model_directory, tmp_path):
        shutil.copytree(model_directory, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
        AutoModelForCausalLM.from_pretrained(model_directory).save_pretrained(
            tmp_path / "sharded", max_shard_size="300KB"
        )
        assert compute_fingerprint(model_directory) == compute_fingerprint(tmp_path / "sharded")
        other_directory = save_tiny_model("mistral", tmp_path / "other", seed=1)
        assert compute_fingerprint(model_directory) != compute_fingerprint(other_directory)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"fingerprint": "0" * 64}, "belongs to other weights"),
            ({"format_version": 2, "novelty": 1}, "Upgrade sharpserve"),
            ({"tensors_sha256": "../elsewhere"}, "is damaged"),
            ({"settings": {"activation": {"layer": 99}}}, "invalid setting for activation"),
            ({"default_method": "best"}, "invalid setting for best"),
        ],
    )
    def test_an_invalid_profile_is_reported_and_not_overwritten(
        self, start_engine, model_directory, profile_path, change, message
    ):
        text = update_profile(profile_path, change)
        with pytest.raises(StartupError, match=message):
            start_engine(model_directory)
        assert profile_path.read_text() == text

    def test_a_request_overrides_the_profile_which_overrides_the_defaults(
        self, start_engine, model_directory, profile_path
    ):
        overrides = {"default_method": "ndad", "settings": {"activation": {"alpha": 0.9, "layer": 2}}}
        update_profile(profile_path, overrides, "utf-8-sig")
        model = start_engine(model_directory).model
        method = model.resolve_method({"method": "activation", "layer": 3, "alpha": None})
        assert (method.alpha, method.layer, method.relative_top) == (0.9, 3, 0.1)
        assert model.resolve_method(None).method == "ndad"


@pytest.mark.parametrize(
    ("choice", "param", "hint"),
    [
        ("best", "decoding", "plain, activation, ndad"),
        ({"method": ["plain"]}, "decoding", "plain, activation, ndad"),
        ({"beta": 1}, "decoding.beta", "relative_top, lens, alpha, layer"),
        ({"layer": 5}, "decoding.layer", "from -5 to 4"),
        ({"alpha": float("nan")}, "decoding.alpha", "finite"),
        ({"alpha": True}, "decoding.alpha", "number"),
        ({"lens": "clear"}, "decoding.lens", "'normed' or 'raw'"),
        ({"method": "ndad", "masked_layers": 4}, "decoding.masked_layers", "from 1 to 3"),
        ({"method": "ndad", "heads": [[0, 4]]}, "decoding.heads", r"to \[3, 3\]"),
    ],
)
def test_an_invalid_method_setting_reports_the_field_and_its_valid_values(engine, choice, param, hint):
    with pytest.raises(InvalidRequestError, match=hint) as caught:
        engine.model.resolve_method(choice)
    assert caught.value.param == param
