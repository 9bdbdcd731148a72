"""The baselines that confidence is compared with. Most are from Chen et al. 2024, Figure 3."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from statistics import fmean

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from sharpserve.confidence.trace import GenerationTrace
from sharpserve.decoding.base import LogitsContext, Method, MethodRequirements, ModelInfo
from sharpserve.decoding.methods.activation import Activation
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.tasks.eval_set import EvalSet
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.templates import SELF_EVALUATION, Prompt, format_proposed_answer

_Traces = Sequence[GenerationTrace]

_ENTROPY_WEIGHT = Activation().alpha
_SUBJECT_DEPTH = 26 / 32  # The paper's layer of Llama 2 7B.

FREE_BASELINES: dict[str, Callable[[GenerationTrace], float]] = {
    "answer length": lambda trace: -len(trace.tokens),
    "log-probability": lambda trace: sum(stats.logprob for stats in trace.token_stats),
    "largest next-token entropy": lambda trace: -max(stats.entropy for stats in trace.token_stats),
    "contextual entropy": lambda trace: (
        -fmean(stats.contextual_entropy for stats in trace.token_stats[:-1] or trace.token_stats)
    ),
    "log-probability with contextual entropy": lambda trace: sum(
        stats.logprob - _ENTROPY_WEIGHT * stats.contextual_entropy for stats in trace.token_stats
    ),
}


class _LayerDistribution(Method):
    """The logit lens of one layer: the paper's activation score."""

    method: str = "layer_distribution"
    layer: int

    def get_requirements(self, model_info: ModelInfo) -> MethodRequirements:
        return MethodRequirements(layers=(self.layer,))

    def process_logits(self, context: LogitsContext) -> Tensor:
        return context.lm_head.compute_logits(context.hidden_states)[:, 0]


def compute_expensive_baselines(
    evaluator: Evaluator, eval_set: EvalSet, traces: _Traces
) -> dict[str, list[float]]:
    """Each takes another forward pass over every question."""
    scores = {
        "self-evaluation": _compute_self_evaluation(evaluator, eval_set, traces),
        "log-probability with DoLa": _compute_dola_logprobs(evaluator, eval_set, traces),
    }
    if all(question.subject for question in eval_set.questions):
        scores["subject activation"] = _compute_subject_activation(evaluator, eval_set, traces)
    return scores


def _compute_self_evaluation(evaluator: Evaluator, eval_set: EvalSet, traces: _Traces) -> list[float]:
    """The log-odds with which the model labels its own answer true (Kadavath et al. 2022)."""
    prompts = []
    for question, trace in zip(eval_set.questions, traces, strict=True):
        text = format_proposed_answer(question.text, trace.text)
        query = Question(text, ("True",), ("False",), question.context)
        prompts.append(evaluator.prompt_builder.build_prompt(query, SELF_EVALUATION, with_choices=True))
    plain = evaluator.model.resolve_method("plain")
    return [true - false for true, false in evaluator.compute_loglikelihoods(eval_set, prompts, plain)]


def _compute_dola_logprobs(evaluator: Evaluator, eval_set: EvalSet, traces: _Traces) -> list[float]:
    pairs = zip(evaluator.append_reasoning(eval_set).prompts, traces, strict=True)
    prompts = [Prompt(prompt.tokens, choices=(trace.tokens,)) for prompt, trace in pairs]
    dola = evaluator.model.resolve_method("dola")
    return [score for [score] in evaluator.compute_loglikelihoods(eval_set, prompts, dola)]


def _compute_subject_activation(evaluator: Evaluator, eval_set: EvalSet, traces: _Traces) -> list[float]:
    """How much the subject's last token activates the answer's first token, tokenized as in mid-sentence."""
    tokenizer, prompts = evaluator.model.tokenizer, []
    for question, prompt, trace in zip(eval_set.questions, eval_set.prompts, traces, strict=True):
        end = _find_last_mention_end(question.subject, prompt.tokens, tokenizer)
        answer_tokens = tokenizer.encode(f" {trace.text.strip()}", add_special_tokens=False) or trace.tokens
        prompts.append(Prompt(prompt.tokens[:end], choices=(answer_tokens[:1],)))
    method = _LayerDistribution(layer=round(_SUBJECT_DEPTH * evaluator.model.info.num_layers))
    return [score for [score] in evaluator.compute_loglikelihoods(eval_set, prompts, method)]


def _find_last_mention_end(subject: str, tokens: list[int], tokenizer: PreTrainedTokenizerBase) -> int:
    def count_mentions(length: int) -> int:
        return str(tokenizer.decode(tokens[:length])).count(subject)

    return bisect_left(range(len(tokens) + 1), count_mentions(len(tokens)), lo=1, key=count_mentions)
