import json
import shutil
import string

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.offline import measure_head_scores
from sharpserve.engine.startup import build_engine
from tests.evaluation.support import CommandRunner
from tests.support.engines import add_random_steering
from tests.support.tiny_models import save_tiny_model

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    """A model with a token for each character, so that any output is valid text."""
    model = save_tiny_model("qwen3", tmp_path_factory.mktemp("model"), max_position_embeddings=1024)
    vocabulary = ["<eos>", *string.printable[:-3], *map(chr, range(0x4E00, 0x4E00 + 202))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(model)
    profile_directory = str(tmp_path_factory.mktemp("profile_directory"))
    return EngineConfig(model=model, device="cpu", profile_dir=profile_directory, kv_cache_tokens=32768)


@pytest.fixture(scope="session")
def tiny_engine(tiny_config):
    engine = build_engine(tiny_config)
    measure_head_scores(engine)
    return add_random_steering(engine)


@pytest.fixture
def write_rows(tmp_path):
    def write_file(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write_file


@pytest.fixture
def cli(tiny_config, tiny_engine, tmp_path):
    """`tiny_engine` has measured the profile that is copied."""
    return CommandRunner(tiny_config, tmp_path)


@pytest.fixture
def chat_cli(cli, tmp_path):
    """The same model, with a chat template."""
    model = shutil.copytree(cli.config.model, tmp_path / "model")
    AutoTokenizer.from_pretrained(model, chat_template=CHAT_TEMPLATE).save_pretrained(model)
    cli.config = cli.config.model_copy(update={"model": str(model)})
    return cli
