"""Runs an engine directly, with no threads or HTTP."""

import itertools
import random
from dataclasses import dataclass, field, replace

import torch

from benchmarks.random_model import RERANK_SETTINGS, build_random_detector
from sharpserve.confidence.selection import ForkPlan
from sharpserve.decoding.methods.iti import PROBE_ACCURACY_KEY, TRUTH_SHIFTS_KEY
from sharpserve.decoding.methods.rerank import Rerank
from sharpserve.decoding.ops.head_mask import COPY_ATTENTION_KEY, COPY_SCORES_KEY
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.outputs import Finished, PromptLogprobs, Token
from sharpserve.engine.request import EngineRequest, SamplingParams
from tests.support.grounding import build_grounding_tensors


@dataclass
class RecordedOutput:
    """A request's events so far."""

    request: EngineRequest
    events: list = field(default_factory=list)

    @property
    def tokens(self):
        return [event for event in self.events if isinstance(event, Token)]

    @property
    def token_ids(self):
        return [token.id for token in self.tokens]

    @property
    def prompt_logprobs(self):
        [logprobs] = [event.logprobs for event in self.events if isinstance(event, PromptLogprobs)]
        return logprobs

    @property
    def finished(self):
        [finished] = [event for event in self.events if isinstance(event, Finished)]
        return finished

    @property
    def stats(self):
        return self.finished.stats

    def get_choice(self, index):
        events = [event for event in self.events if getattr(event, "choice_index", None) == index]
        return RecordedOutput(self.request, events)


def restart_engine(engine, page_count=128, **settings):
    """A new engine with empty caches on the same weights. The old one can't be used afterwards."""
    return Engine(engine.loaded_model, engine.model, EngineConfig(**settings), page_count)


def _add_profile_tensors(engine, tensors, **changes):
    info = replace(engine.model.info, profile_tensors={**engine.model.info.profile_tensors, **tensors})
    engine.model = replace(engine.model, info=info, **changes)
    return restart_engine(engine)


class FixedRerank(Rerank):
    """Forks at `fork_index`, whatever the detector says."""

    fork_index: int = 0
    min_probability: float = 1e-30

    def plan_forks(self, base, detector):
        return ForkPlan({self.fork_index: 0.0})


def add_random_head_scores(engine):
    """Saves a tiny model the measurement. Like its real scores, they are too low to mark a copy head."""
    info, generator = engine.model.info, torch.Generator().manual_seed(0)
    for key in (COPY_SCORES_KEY, COPY_ATTENTION_KEY):
        scores = 0.05 * torch.rand(info.num_layers, info.num_heads, generator=generator)
        info.profile_tensors.setdefault(key, scores)
    return engine


def add_random_steering(engine):
    """The engine with random ITI directions, and without tuned settings."""
    architecture, generator = engine.loaded_model.architecture, torch.Generator().manual_seed(0)
    shape = architecture.num_layers, architecture.num_heads
    tensors = {
        PROBE_ACCURACY_KEY: torch.rand(shape, generator=generator),
        TRUTH_SHIFTS_KEY: 0.01 * torch.randn(*shape, architecture.head_dim, generator=generator),
    }
    return _add_profile_tensors(engine, tensors, settings={})


def add_random_detector(engine):
    hidden_size = engine.loaded_model.backend.lm_head.hidden_size
    tensors = build_random_detector(hidden_size, len(engine.model.detector.layers))
    return _add_profile_tensors(engine, tensors, settings={**engine.model.settings, **RERANK_SETTINGS})


def add_random_grounding_detector(engine):
    """Also with random head scores, since a tiny model has no copy heads to cite with."""
    info, hidden_size = engine.model.info, engine.loaded_model.backend.lm_head.hidden_size
    scores = torch.rand(info.num_layers, info.num_heads, generator=torch.Generator().manual_seed(0))
    scores[sorted(engine.loaded_model.architecture.recurrent_layers)] = 0
    tensors = {COPY_SCORES_KEY: scores, COPY_ATTENTION_KEY: scores}
    return _add_profile_tensors(engine, tensors | build_grounding_tensors(info.num_layers, hidden_size))


def remove_context(prompt):
    """Treats prompt[2:12] as the context."""
    return prompt[:2] + prompt[12:]


def build_request(engine, prompt, method="plain", *, request=None, **sampling):
    """`method` is a name or a `decoding` object, and `request` has further fields of `EngineRequest`."""
    settings = {"method": method} if isinstance(method, str) else dict(method or {})
    sampling = {"temperature": 0, "max_tokens": 6, "ignore_eos": True} | sampling
    fields = {
        "prompt": prompt,
        "prompt_length": settings.pop("prompt_length", None),
        "method": engine.model.resolve_method(settings),
        "sampling": SamplingParams(**sampling),
    }
    if fields["method"].requires_contrast_prompt:
        fields["contrast_prompt"] = remove_context(prompt)
    return EngineRequest(**fields | (request or {}))


def submit_request(engine, *arguments, **options):
    output = RecordedOutput(build_request(engine, *arguments, **options))
    engine.add_request(output.request, output.events.append)
    return output


def run_steps(engine, max_count):
    """Returns the number of steps, which is below `max_count` if the engine became idle."""
    return sum(1 for _ in itertools.islice(engine.run_steps(), max_count))


def run_until_idle(engine):
    step_count = run_steps(engine, 10_000)
    assert not engine.is_busy, "The engine makes no progress."
    return step_count


def run_until_first_token(engine, output):
    return next(count for count, _ in enumerate(engine.run_steps(), 1) if output.tokens)


def run_request(engine, *arguments, **options):
    output = submit_request(engine, *arguments, **options)
    run_until_idle(engine)
    return output


def build_random_prompt(length, seed=0):
    return random.Random(seed).choices(range(1, 256), k=length)
