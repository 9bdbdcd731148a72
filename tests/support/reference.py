"""Literal implementations of the methods: no cache, no batching, and no code from the package.

Each token gets a full forward pass of the transformers model, and every formula is computed as written.
"""

import itertools
import math
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch.nn.functional import cosine_similarity, one_hot
from transformers import AutoModelForCausalLM


def find_top_tokens(logits, top):
    candidates = [token for token in logits.topk(top).indices.tolist() if logits[token] > -math.inf]
    return candidates, one_hot(torch.tensor(candidates), len(logits))


def evolve_logits(logits, target, alpha, steps):
    if target.sum() == 0:
        return logits
    for step in range(steps):
        logits = logits - alpha * (1 - step / steps) * (logits.softmax(0) - target / target.sum())
    return logits


def compute_js_divergence(logits, other_logits):
    p, r = logits.double().softmax(0), other_logits.double().softmax(0)
    mean = (p + r) / 2
    return float(torch.xlogy(p, p / mean).sum() + torch.xlogy(r, r / mean).sum()) / 2


class ReferenceModel:
    def __init__(self, name, profile_tensors):
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
        self.model.eval().requires_grad_(False)
        self.config = self.model.config
        self.head_scores, self.head_attention = (
            profile_tensors["copy_scores"].tolist(),
            profile_tensors["copy_attention"].tolist(),
        )
        self.profile_tensors = profile_tensors
        self.num_layers = self.config.num_hidden_layers
        if self.config.model_type == "gpt2":
            self.norm = self.model.transformer.ln_f
            self.output_projections = dict(enumerate(layer.attn.c_proj for layer in self.model.transformer.h))
        else:
            self.norm = getattr(self.model.model, "norm", None) or self.model.model.embedding_norm
            self.output_projections = {
                index: getattr(attention, "o_proj", None) or attention.out_proj
                for index, layer in enumerate(self.model.model.layers)
                if (attention := getattr(layer, "self_attn", None))
            }

    def compute_logits(self, hidden):
        logits = self.model.lm_head(hidden)
        if self.config.model_type in ("gemma2", "gemma4_text"):
            return (
                torch.tanh(logits / self.config.final_logit_softcapping) * self.config.final_logit_softcapping
            )
        if self.config.model_type in ("granite", "granitemoehybrid"):
            return logits / self.config.logits_scaling
        if self.config.model_type == "cohere":
            return logits * self.config.logit_scale
        return logits

    def compute_hidden_states(self, tokens):
        """h_0 to h_L, each [positions, hidden_size]."""
        output = self.model.base_model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
        return [hidden[0] for hidden in output.hidden_states]

    def compute_layer_logits(self, states, layer, lens, positions):
        hidden = states[layer][positions]
        is_last = layer in (-1, self.num_layers)
        return self.compute_logits(hidden if is_last or lens == "raw" else self.norm(hidden))

    @contextmanager
    def hook_heads(self, pairs, intervene):
        """`intervene(layer, head, output)` modifies those heads' [positions, head_dim] outputs in place."""

        def build_hook(layer, head):
            def hook(module, inputs):
                by_head = inputs[0].unflatten(-1, (self.config.num_attention_heads, -1)).clone()
                intervene(layer, head, by_head[0, :, head])
                return (by_head.flatten(-2),)

            return hook

        with ExitStack() as hooks:
            for layer, head in pairs:
                projection = self.output_projections[layer]
                hooks.enter_context(projection.register_forward_pre_hook(build_hook(layer, head)))
            yield

    def mask_heads(self, pairs):
        return self.hook_heads(pairs, lambda layer, head, output: output.zero_())

    def steer_heads(self, start, alpha=15, top_heads=48):
        accuracy, shifts = (
            self.profile_tensors["iti_probe_accuracy"],
            self.profile_tensors["iti_truth_shifts"],
        )
        pairs = itertools.product(self.output_projections, range(self.config.num_attention_heads))
        top_pairs = sorted(pairs, key=lambda pair: accuracy[pair].item(), reverse=True)[:top_heads]
        return self.hook_heads(
            top_pairs,
            lambda layer, head, output: output[start:].add_(alpha * shifts[layer, head, : output.shape[1]]),
        )

    def select_masked_heads(self, masked_layers=None, masked_heads=None):
        heads = self.config.num_attention_heads

        def get_sort_key(layer, head):
            return self.head_scores[layer][head], self.head_attention[layer][head]

        def compute_entropy(layer):
            fractions = [
                score / sum(self.head_scores[layer]) for score in self.head_scores[layer] if score > 0
            ]
            return -sum(fraction * math.log(fraction) for fraction in fractions)

        layers = sorted(
            [layer for layer in self.output_projections if layer < self.num_layers - 1],
            key=lambda b: max(get_sort_key(b, h) for h in range(heads)),
            reverse=True,
        )
        eligible = sorted(
            (layer for layer in layers if max(self.head_scores[layer]) >= 0.1), key=compute_entropy
        )
        selected = (eligible + [layer for layer in layers if layer not in eligible])[
            : masked_layers or math.ceil(len(self.output_projections) / 3)
        ]
        return [
            (layer, head)
            for layer in selected
            for head in sorted(range(heads), key=lambda h, b=layer: get_sort_key(b, h), reverse=True)[
                : masked_heads or math.ceil(heads / 4)
            ]
        ]

    def compute_logprobs(self, tokens, prompt_length, settings, process_logits=lambda logits: logits):
        """log q for the token that follows `tokens`. `context` takes its contrast sequence as a setting."""
        settings = dict(settings)
        method = getattr(self, "score_" + settings.pop("method"))
        prompt_length = settings.pop("prompt_length", None) or prompt_length
        with self.steer_heads(prompt_length - 1, **settings) if method == self.score_iti else nullcontext():
            states = self.compute_hidden_states(tokens)
        raw_logits = self.compute_layer_logits(states, -1, "raw", -1)
        logits = process_logits(raw_logits.clone())
        candidates, scores = method(tokens, prompt_length, states, raw_logits, logits, **settings)
        log_q = logits.log_softmax(0)
        log_q[candidates] = log_q[candidates].logsumexp(0) + scores[candidates].log_softmax(0)
        return log_q

    def score_plain(self, tokens, prompt_length, states, raw_logits, logits):
        return logits > -math.inf, logits

    def score_activation(
        self, tokens, prompt_length, states, raw_logits, logits,
        alpha=0.5, layer=-1, relative_top=0.1, lens="normed",
    ):  # fmt: skip
        p = logits.softmax(0)
        entropy = self.compute_entropy_vector(states, layer, lens, prompt_length)
        return p >= relative_top * p.max(), p.log() - alpha * entropy

    def compute_entropy_vector(self, states, layer, lens, prompt_length):
        over_positions = self.compute_layer_logits(states, layer, lens, slice(prompt_length)).softmax(0)
        return -torch.xlogy(over_positions, over_positions).sum(0)

    def score_dola(
        self, tokens, prompt_length, states, raw_logits, logits, layers="low", relative_top=0.1, lens="normed"
    ):
        middle = self.num_layers // 2
        if layers == "high":
            layers = range(middle, self.num_layers, 2)
        elif layers == "low":
            layers = [layer for layer in range(0, middle, 2) if layer or not self.config.tie_word_embeddings]
        early = [self.compute_layer_logits(states, layer, lens, -1) for layer in layers or [middle]]
        log_r = max(early, key=lambda z: compute_js_divergence(raw_logits, z)).log_softmax(0)
        p = logits.softmax(0)
        return p >= relative_top * p.max(), p.log() - log_r

    def score_activation_dola(
        self, tokens, prompt_length, states, raw_logits, logits, alpha=0.5, layer=-1, lens="normed", **dola
    ):
        candidates, scores = self.score_dola(
            tokens, prompt_length, states, raw_logits, logits, lens=lens, **dola
        )
        return candidates, scores - alpha * self.compute_entropy_vector(states, layer, lens, prompt_length)

    def score_iti(self, tokens, prompt_length, states, raw_logits, logits, **settings):
        return logits > -math.inf, logits

    def score_context(self, tokens, prompt_length, states, raw_logits, logits, contrast_tokens, alpha=None):
        contrast_logits = self.compute_layer_logits(
            self.compute_hidden_states(contrast_tokens), -1, "raw", -1
        )
        a = compute_js_divergence(raw_logits, contrast_logits) if alpha is None else alpha
        return logits > -math.inf, (1 + a) * logits - a * contrast_logits

    def score_sled(
        self, tokens, prompt_length, states, raw_logits, logits, alpha=2, top=10, steps=10, lens="normed"
    ):
        candidates, one_hots = find_top_tokens(logits, top)
        target = torch.zeros_like(logits)
        for z in self.compute_early_logits(states, lens, first_layer=0):
            w = cosine_similarity((z - raw_logits)[None], z.softmax(0) - one_hots, dim=1).clamp(min=0)
            target[candidates] += w**2
        return candidates, evolve_logits(logits, target, alpha, steps)

    def score_ndad(
        self, tokens, prompt_length, states, raw_logits, logits, alpha=2, top=10, steps=1, lens="normed",
        heads=None, global_weight=True, local_weight=True, masked_only=False, **mask_size,
    ):  # fmt: skip
        with self.mask_heads(heads or self.select_masked_heads(**mask_size)):
            masked_states = self.compute_hidden_states(tokens)
        if masked_only:
            return logits > -math.inf, self.compute_layer_logits(masked_states, -1, lens, -1)

        candidates, one_hots = find_top_tokens(logits, top)
        target = torch.zeros_like(logits)
        plain_layers = self.compute_early_logits(states, lens)
        for z, m in zip(plain_layers, self.compute_early_logits(masked_states, lens), strict=True):
            g = (1 + cosine_similarity(z, m, dim=0)) / 2 if global_weight else 1
            tail = m.softmax(0)
            tail[candidates] = 0
            w = (
                cosine_similarity((m - raw_logits)[None], tail - one_hots, dim=1).clamp(min=0)
                if local_weight
                else 1
            )
            target[candidates] += (g * w) ** 2
        return candidates, evolve_logits(logits, target, alpha, steps)

    def compute_early_logits(self, states, lens, first_layer=1):
        """The logits of layers `first_layer` to L - 1, at the last position."""
        hidden = torch.stack([state[-1] for state in states[first_layer:-1]])
        return self.compute_logits(hidden if lens == "raw" else self.norm(hidden))
