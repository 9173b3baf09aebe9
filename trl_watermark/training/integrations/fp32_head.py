"""GRPO's `cast_lm_head_to_fp32`, in a form that survives copying the model."""

from types import MethodType

from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_watermark.models.head import decoder_of


def bind_casts(model: PreTrainedModel) -> None:
    """TRL's closure would give every copy the head that trains. A bound method follows its layer."""
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    vars(head)["forward"] = MethodType(_in_fp32, head)
    if embeddings.weight is head.weight:  # TRL narrows their output in a hook, and copies drop the embeddings' hooks.
        weights = (weight for weight in decoder_of(model).parameters() if weight is not head.weight)
        dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
        vars(embeddings)["narrow_dtype"] = min(dtypes, key=lambda dtype: dtype.itemsize)
        vars(embeddings)["forward"] = MethodType(_narrowed, embeddings)


def _in_fp32(head: nn.Linear, hidden: Tensor) -> Tensor:
    return nn.functional.linear(hidden.float(), head.weight.float(), None if head.bias is None else head.bias.float())


def _narrowed(embeddings: nn.Embedding, ids: Tensor) -> Tensor:
    return type(embeddings).forward(embeddings, ids).to(vars(embeddings)["narrow_dtype"])
