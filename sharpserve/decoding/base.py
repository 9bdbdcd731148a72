"""The interface of a decoding method: hyperparameters, requirements, and a function that returns logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Protocol, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictFloat, StrictInt, ValidationInfo
from torch import Tensor

from sharpserve.decoding.intervention import HeadIntervention

if TYPE_CHECKING:
    from sharpserve.decoding.ops.candidates import Penalties

Lens = Literal["normed", "raw"]  # Whether the final norm is applied to intermediate hidden states.
SearchGrid = dict[str, Sequence[Any]]  # The values to try, by setting.


@dataclass(frozen=True)
class ModelInfo:
    """Hidden states have indices 0 to `num_layers`: 0 is the embedding, and i the output of layer i - 1."""

    num_layers: int
    num_heads: int
    vocab_size: int
    tied_embeddings: bool
    profile_tensors: dict[str, Tensor]  # The engine adds the head scores when it has measured them.
    recurrent_layers: frozenset[int] = frozenset()  # Of a hybrid model. They have no attention heads.

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer in range(self.num_layers) if layer not in self.recurrent_layers]


class LMHeadProtocol(Protocol):
    """The projection from hidden states to float32 logits, and the backend's kernels for logits.

    Rows that `row_mask` excludes may be skipped, which leaves their results undefined.
    """

    def compute_logits(self, hidden: Tensor, row_mask: Tensor | None = None) -> Tensor: ...

    def compute_cosines(
        self, hidden: Tensor, other: Tensor, other_logits: Tensor, row_mask: Tensor | None = None
    ) -> Tensor:
        """cos(compute_logits(hidden), other_logits), where other_logits = compute_logits(other)."""

    def compute_layer_sums(
        self, layer_logits: Tensor, logits: Tensor, row_mask: Tensor | None = None
    ) -> Tensor:
        """`ops.alignment.compute_layer_sums`, or a kernel for it."""

    def rescore_candidates(self, logits: Tensor, relative_top: float, penalties: "Penalties") -> Tensor:
        """`ops.candidates.rescore_candidates`, or a kernel for it."""


class RowSelection(NamedTuple):
    """The rows of a batch that must be computed.

    On a GPU, reading the selection would synchronize the host. So there `indices` has all rows, the
    selected ones first, and kernels skip those that `mask` excludes.
    """

    indices: Tensor
    mask: Tensor | None

    def zero_excluded(self, values: Tensor) -> Tensor:
        """`values` is [rows, any]."""
        return values if self.mask is None else values.where(self.mask[:, None], 0)


class ForkConfig(NamedTuple):
    """The engine records the alternatives to each output token, and a selector rewinds to some of them."""

    num_candidates: int  # The alternatives come from this many of a position's most probable tokens.
    is_per_span: bool = False  # Any span of any candidate can be rewound, and not just one token of the base.


@dataclass(frozen=True)
class MethodRequirements:
    """What the engine must compute for a method. Layers are non-negative hidden-state indices."""

    lens: Lens = "normed"
    layers: tuple[int, ...] = ()  # For `LogitsContext.hidden_states`.
    entropy_layer: int | None = None  # For `LogitsContext.entropy_vectors`.
    contrast_intervention: HeadIntervention | None = None  # Adds a contrast sequence of the same tokens.
    contrast_layers: tuple[int, ...] = ()  # For `LogitsContext.contrast_hidden_states`.
    steering_intervention: HeadIntervention | None = None  # Applied from the prompt's last token on.
    fork_config: ForkConfig | None = None
    num_logits_passes: int = 0  # Passes over each row of logits. The scheduler adds them to a token's cost.
    uses_cosines: bool = False  # The engine prepares `compute_cosines` before it starts the request.
    # The other fields depend on head scores that the model lacks. The engine measures them, and asks again.
    awaits_head_scores: bool = False


@dataclass(frozen=True)
class LogitsContext:
    """A batch of rows that share a method. The lens has been applied to the hidden states."""

    logits: Tensor  # [rows, vocab_size], after the grammar, biases and penalties.
    raw_logits: Tensor  # The same before them, for a method that requires layers.
    lm_head: LMHeadProtocol
    is_argmax_only: Tensor  # [rows]: whether only the argmax of the result is used.
    hidden_states: Tensor  # [rows, MethodRequirements.layers, hidden_size]
    contrast_hidden_states: Tensor  # [rows, MethodRequirements.contrast_layers, hidden_size]
    entropy_vectors: Sequence[Tensor]  # One for each row, empty unless it is required.

    def get_row(self, row_index: int) -> Self:
        """A batch of that one row."""
        fields = {name: value for name, value in vars(self).items() if name != "lm_head"}
        return replace(self, **{name: value[row_index : row_index + 1] for name, value in fields.items()})

    def select_rows(self, is_selected: Tensor) -> RowSelection:
        if is_selected.is_cpu:
            return RowSelection(is_selected.nonzero().flatten(), None)
        mask, indices = is_selected.int().sort(descending=True)
        return RowSelection(indices, mask.bool())

    def split_rows(self, rows: RowSelection) -> Iterator[RowSelection]:
        """Chunks that are small enough to hold the logits of all layers at once."""
        layer_count = max(self.hidden_states.shape[1], self.contrast_hidden_states.shape[1])
        max_logits = 2**22 if self.logits.is_cpu else 2**27  # On the CPU they stay in the cache.
        chunk_size = max(1, max_logits // (layer_count * self.logits.shape[1]))
        for start in range(0, len(rows.indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield RowSelection(rows.indices[chunk], None if rows.mask is None else rows.mask[chunk])


def check_range(value: int, minimum: int, maximum: int) -> None:
    if not minimum <= value <= maximum:
        raise ValueError(f"must be from {minimum} to {maximum} for this model")


def _validate_layer_index(layer: int, info: ValidationInfo) -> int:
    if model := info.context:
        check_range(layer, -model.num_layers - 1, model.num_layers)
    return layer


LayerIndex = Annotated[StrictInt, AfterValidator(_validate_layer_index)]
Strength = Annotated[StrictFloat, Field(ge=0, le=1000)]
Fraction = Annotated[StrictFloat, Field(gt=0, le=1)]


class Method(BaseModel):
    """The fields are the method's settings, and their validators get the `ModelInfo` as their context.

    Requests with equal methods are batched together, so a field is a hashable hyperparameter, and never
    describes one request.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: str  # A subclass gives its name as the default.

    @classmethod
    def get_unsupported_reason(cls, model: ModelInfo) -> str | None:
        """Why `model` can't use the method, or None if it can."""
        return None

    @classmethod
    def get_model_defaults(cls, model: ModelInfo) -> dict[str, Any]:
        """The default settings that depend on `model`."""
        return {}

    @classmethod
    def get_search_grid(cls, model: ModelInfo) -> SearchGrid:
        """`sharpserve calibrate` tries every combination of these values. Earlier values win ties."""
        return {}

    @property
    def requires_contrast_prompt(self) -> bool:
        """Whether the contrast sequence is the request's prompt without its context, then the same output."""
        return False

    @property
    def max_candidates(self) -> int | None:
        """The number of top tokens whose probability the method can change, if that is bounded."""
        return None

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        return MethodRequirements()

    def process_logits(self, batch: LogitsContext) -> Tensor:
        """The [rows, vocab_size] logits to sample from. It must not modify the tensors of `batch`."""
        raise NotImplementedError
