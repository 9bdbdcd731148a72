"""A fake engine client that generates a test's text, and the real HTTP server in a thread."""

import threading
import time
from collections import Counter
from contextlib import contextmanager

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.grounding.detector import GroundingDetector
from sharpserve.confidence.grounding.features import NUM_PROBES
from sharpserve.confidence.trace import TokenStats
from sharpserve.decoding.base import ModelInfo
from sharpserve.engine.outputs import (
    Activations,
    Finished,
    Logprobs,
    PromptLogprobs,
    RequestStats,
    SchedulerStats,
    Token,
)
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.text.detokenizer import Detokenizer
from sharpserve.server.config import ServerConfig
from sharpserve.server.launch import create_listener
from sharpserve.server.lifecycle import Server
from sharpserve.server.state import ServerState
from tests.support.grounding import build_grounding_tensors


def build_served_model(tokenizer, max_model_len=2048):
    model_info = ModelInfo(
        num_layers=4, num_heads=4, vocab_size=len(tokenizer), tied_embeddings=True, profile_tensors={}
    )
    return ServedModel(
        "scripted", tokenizer, model_info, max_model_len, frozenset({tokenizer.eos_token_id}), "plain", {}
    )


class ScriptedEngine:
    """Generates `script` and then EOS for each choice. While `paused`, requests wait."""

    def __init__(self, tokenizer, **model_options):
        self.model = build_served_model(tokenizer, **model_options)
        self.reset()

    def reset(self):
        self.model.detector.is_fitted = True  # `confidences` replaces its scores.
        self.state = "ready"
        self.script = "Hello there."
        self.confidences = [Confidence(0.75, True)]  # Indexed by choice, cyclically.
        self.changed_ids = ()  # The tokens that every method but `plain` reports as changed.
        self.unsupported_ids = ()  # The tokens whose grounding projection is negative.
        self.attended_text = {}  # From an output token's text to the prompt token's that it attends to.
        self.paused = False
        self.requests = []
        self.aborted_requests = []
        self.waiting = {}

    def enable_grounding(self, monkeypatch, script, unsupported_text):
        """A span then scores 0.05 if it has a token of `unsupported_text`, and 0.95 otherwise."""
        tensors = build_grounding_tensors(4, 8)
        tensors["grounding_span_classifier"].zero_()[NUM_PROBES] = 1  # The minimum of the first projection.
        monkeypatch.setitem(vars(self.model), "grounding_detector", GroundingDetector(4, tensors))
        self.script, self.unsupported_ids = script, self.model.tokenizer.encode(unsupported_text)

    def start(self):
        """There is no model to load."""

    wait_until_ready = stop = start

    def get_stats(self):
        choices = (request.method.method for request in list(self.waiting) for _ in range(request.n))
        return SchedulerStats({}, Counter(choices), 0, 0, 0, 0, 0)

    def add_request(self, request, on_output):
        self.requests.append(request)
        self.waiting[request] = on_output
        if not self.paused:
            self._generate_output(request)

    def abort_request(self, request):
        self.aborted_requests.append(request)
        self._finish_request(request, "cancelled")

    def resume(self):
        self.paused = False
        for request in list(self.waiting):
            self._generate_output(request)

    def send_long_tokens(self, request):
        """Sends a waiting request 20 long tokens. Returns False once it has been aborted."""
        if on_output := self.waiting.get(request):
            for _ in range(20):
                on_output(Token(100, "x" * 10_000, None, False, time.perf_counter()))
        return on_output is not None

    def simulate_failure(self):
        self.state = "dead"
        for request in list(self.waiting):
            self._finish_request(request, "error", "The engine has failed.")

    @property
    def last_prompt(self):
        return self.model.tokenizer.decode(self.requests[-1].prompt)

    def _generate_output(self, request):
        if not (on_output := self.waiting.pop(request, None)):
            return
        token_stats = TokenStats(-0.5, 0.25, 2.0) if request.confidence else None
        if request.logprob_start_len:
            self._emit_prompt_logprobs(request, on_output, token_stats)
        for index in range(request.n):
            reason = self._emit_tokens(request, index, on_output, token_stats)
            confidence = self.confidences[index % len(self.confidences)] if request.confidence else None
            on_output(
                Finished(
                    reason,
                    RequestStats(),
                    None,
                    confidence,
                    choice_index=index,
                    is_last=index == request.n - 1,
                )
            )

    def _emit_tokens(self, request, choice_index, on_output, token_stats):
        """Returns the finish reason."""
        tokenizer, sampling = self.model.tokenizer, request.sampling
        context = request.prompt if request.continues_prompt else []
        detokenizer = Detokenizer(
            tokenizer, context, stop=sampling.stop, skip_special_tokens=sampling.skip_special_tokens
        )
        token_ids = tokenizer.encode(self.script, add_special_tokens=False, verbose=False)
        token_ids.append(tokenizer.eos_token_id)
        for count, token_id in enumerate(token_ids[: sampling.max_tokens], start=1):
            is_eos = count == len(token_ids)
            text = "" if is_eos else detokenizer.add_token(token_id)
            is_stopped = is_eos or detokenizer.is_stopped
            if is_stopped or count == sampling.max_tokens:
                text += detokenizer.flush_text()
            top_logprobs = [(token_id, -0.5), (100, float("-inf"))][: sampling.logprobs]
            logprobs = None if sampling.logprobs is None else Logprobs(-0.5, top_logprobs)
            is_changed = token_id in self.changed_ids and request.method.method != "plain"
            on_output(
                Token(
                    token_id,
                    text,
                    logprobs,
                    is_changed,
                    time.perf_counter(),
                    is_eos,
                    token_stats,
                    choice_index,
                    self._get_projection(token_ids[count - 2]) if request.grounding and count > 1 else None,
                    self._get_attention(request, token_id) if request.grounding else None,
                )
            )
            if is_stopped:
                return "stop"
        return "length"

    def _emit_prompt_logprobs(self, request, on_output, token_stats):
        count = len(request.prompt) - request.logprob_start_len
        if request.target_token_id is not None:
            layers, positions = range(self.model.info.num_layers), range(count + 1)
            on_output(Activations([[layer * position / 9 for position in positions] for layer in layers]))
        scored_ids = request.prompt[request.logprob_start_len :]
        projections = list(map(self._get_projection, scored_ids)) if request.grounding else None
        attention = [self._get_attention(request, token_id) for token_id in scored_ids]
        logprobs, stats = [Logprobs(-0.5, [])] * count, token_stats and [token_stats] * count
        on_output(
            PromptLogprobs(logprobs, stats, projections, None, attention if request.grounding else None)
        )

    def _get_attention(self, request, token_id):
        tokenizer = self.model.tokenizer
        text = self.attended_text.get(tokenizer.decode(token_id)) if self.attended_text else None
        return {request.prompt.index(*tokenizer.encode(text)): 0.9} if text else {}

    def _get_projection(self, token_id):
        return (-3.0 if token_id in self.unsupported_ids else 3.0, *[0.0] * 5)

    def _finish_request(self, request, reason, error=None):
        """One event ends all of the request's choices."""
        if on_output := self.waiting.pop(request, None):
            on_output(Finished(reason, RequestStats(), error))


@contextmanager
def serve_in_thread(engine, **settings):
    """Yields the server and its URL. `engine` stays in this process, where a test can inspect it."""
    server = Server(ServerState(ServerConfig(**{"drain_seconds": 0} | settings), engine))
    with create_listener("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.serve_on, args=[listener], daemon=True)
        thread.start()
        try:
            yield server, url
        finally:
            if thread.is_alive():
                server.request_shutdown()
            thread.join()
