"""Random arrivals, aborts and preemptions, on a backend that checks every KV slot."""

import dataclasses
import random
from collections import Counter

import pytest
import torch

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from tests.support.engines import (
    FixedRerank,
    build_random_prompt,
    restart_engine,
    run_request,
    run_steps,
    run_until_first_token,
    run_until_idle,
    submit_request,
)

METHODS = [
    "plain",
    "activation",
    {"method": "activation", "layer": 2},
    {"method": "ndad", "heads": [[1, 0]]},
    {"method": "ndad", "heads": [[2, 1]]},
]


class HashingBackend:
    """A KV slot holds a hash of its prefix, and a hidden state is a function of that hash.

    So a page that is wrongly shared, copied or reused fails an assertion here, or changes the output.
    """

    def __init__(self, loaded_model):
        self._loaded_model = loaded_model
        self._hidden_states = torch.randn(1009, 64, generator=torch.Generator().manual_seed(0))
        self.scheduler = None

    def __getattr__(self, name):
        return getattr(self._loaded_model.backend, name)

    def allocate_kv_cache(self, page_count, attention_layers=()):
        self._pages = [[None] * PAGE_TOKENS for _ in range(page_count)]

    def copy_pages(self, sources, targets):
        for target, content in zip(targets, [list(self._pages[source]) for source in sources], strict=True):
            self._pages[target] = content

    def forward(self, batch, states):
        owners = {
            id(token_sequence.pages): (token_sequence, sequence.request.cache_salt)
            for sequence in self.scheduler.running
            for token_sequence in sequence.token_sequences
        }
        reference_counts = Counter(page for owner, _ in owners.values() for page in owner.pages)
        hashes, batch_tokens = [], batch.resolve_placeholders(torch.tensor(batch.tokens)).tolist()
        for chunk in batch.chunks:
            owner, salt = owners[id(chunk.pages)]
            if chunk.base_chunk:
                assert (chunk.start, chunk.tokens) == (chunk.base_chunk.start, chunk.base_chunk.tokens)
            prefix_hash = hash((len(salt), *(chunk.intervention.cache_key if chunk.intervention else ())))
            tokens = owner.tokens[: chunk.start] + batch_tokens[chunk.first_row :][: len(chunk.tokens)]
            for position, token in enumerate(tokens):
                prefix_hash = hash((prefix_hash, token))
                page, offset = chunk.pages[position // PAGE_TOKENS], position % PAGE_TOKENS
                if position < chunk.start:
                    assert self._pages[page][offset] == prefix_hash
                else:
                    assert reference_counts[page] == 1
                    self._pages[page][offset] = prefix_hash
                    hashes.append(prefix_hash)
        for layer in range(self._loaded_model.architecture.num_layers + 1):
            rows = [hash((prefix_hash, layer)) % len(self._hidden_states) for prefix_hash in hashes]
            states.record_layer(layer, self._hidden_states[rows])


def build_hashing_engine(engine, page_count, **settings):
    backend = HashingBackend(engine.loaded_model)
    loaded_model = dataclasses.replace(engine.loaded_model, backend=backend)
    engine = Engine(loaded_model, engine.model, EngineConfig(**settings), page_count)
    backend.scheduler = engine.scheduler
    return engine


def build_random_options(generator, texts, group_id):
    length = generator.choice([1, 32, 33, 64, generator.randint(1, 150), 150])
    request = {
        "cache_salt": generator.choice(["", "", "tenant"]),
        "logprob_start_len": generator.choice([None] * 5 + [1]),
        "group_id": generator.choice([None, "first", group_id]),
    }
    if generator.random() < 0.15:
        request["method"] = FixedRerank(fork_index=generator.choice([0, 5]))
    prompt = generator.choice(texts)[:length] + generator.choice([[], [], [7]])
    return {"prompt": prompt, "method": generator.choice(METHODS), "request": request}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_events_gives_the_outputs_of_an_idle_engine(engine, seed):
    generator = random.Random(seed)
    page_count = generator.randint(14, 20)
    busy_engine = build_hashing_engine(
        engine,
        page_count,
        max_num_batched_tokens=generator.choice([5, 33, 200]),
        max_num_seqs=generator.choice([3, 16, 16]),
        entropy_cache_bytes=generator.choice([0, 20_000, 10**7]),
        overlap_scheduling=seed % 2,
    )
    pool, texts = busy_engine.page_pool, [build_random_prompt(120, seed), build_random_prompt(120, seed + 1)]
    outputs, all_options = [], []
    for _ in range(150):
        event = generator.random()
        if event < 0.2:
            all_options.append(build_random_options(generator, texts, str(len(outputs))))
            outputs.append(
                submit_request(busy_engine, max_tokens=generator.randint(0, 45), **all_options[-1])
            )
        elif outputs and event < 0.26:
            busy_engine.abort_request(generator.choice(outputs).request)
        elif outputs and event < 0.3:
            previous_turn = generator.choice(outputs)
            texts.append(previous_turn.request.prompt + previous_turn.token_ids + [9])
        elif outputs and event < 0.35:
            busy_engine.run_idle_task()
        else:
            run_steps(busy_engine, 1)
        running = busy_engine.scheduler.running
        used_pages = {
            page for sequence in running for item in sequence.token_sequences for page in item.pages
        }
        assert pool.num_available_pages == page_count - len(used_pages)
    run_until_idle(busy_engine)

    assert pool.num_available_pages == page_count
    assert sorted(pool.allocate_page() for _ in range(page_count)) == list(range(page_count))
    for output, options in zip(outputs, all_options, strict=True):
        idle_engine, length = build_hashing_engine(engine, page_count, speculative_rows=0), len(output.tokens)
        assert output.token_ids == run_request(idle_engine, max_tokens=length, **options).token_ids
        assert output.finished.reason == "cancelled" or length == output.request.sampling.max_tokens


def test_a_full_pool_preempts_the_newest_request_and_all_finish(engine):
    engine = build_hashing_engine(engine, page_count=6)
    outputs = [submit_request(engine, build_random_prompt(30, seed), max_tokens=90) for seed in range(4)]
    run_until_idle(engine)
    assert [len(output.tokens) for output in outputs] == [90] * 4
    assert outputs[0].stats.preemptions == 0 < outputs[-1].stats.preemptions


def test_a_salt_partitions_both_caches(engine):
    run_request(engine, build_random_prompt(75), "activation", request={"cache_salt": "first"})
    other = run_request(engine, build_random_prompt(75), "activation", request={"cache_salt": "second"})
    assert (other.stats.cached_tokens, other.stats.entropy_cache_hit) == (0, False)


def test_a_long_prefill_lets_a_request_decode_in_every_step(engine):
    engine = restart_engine(engine, interleaved_prefill_tokens=16, speculative_rows=0)
    decoding = submit_request(engine, build_random_prompt(5), max_tokens=100)
    run_steps(engine, 1)
    run_until_first_token(engine, submit_request(engine, build_random_prompt(320, seed=1)))
    assert len(decoding.tokens) == 1 + 320 // 16
