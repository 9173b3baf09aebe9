"""Paraphrasing by sequence-to-sequence models, and how much of a text's meaning it keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import sentencex
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.modeling_outputs import BaseModelOutput

from trl_watermark.errors import loading
from trl_watermark.models import default_device

MEANING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 96
ENDED_SHARE = 0.2
MAX_INPUT_TOKENS = 512


@dataclass(frozen=True)
class Preset:
    """How to ask one model for a paraphrase. Strength is its sampling temperature, unless it has control codes."""

    model: str
    template: str = "{text}"
    sentences_at_once: int = 1
    tokenizer: str | None = None
    has_control_codes: bool = False


PARAPHRASERS = {
    "pegasus": Preset("tuner007/pegasus_paraphrase"),
    "dipper": Preset(
        "kalpeshk2011/dipper-paraphraser-xxl",
        template="lexical = {similarity}, order = {similarity} <sent> {text} </sent>",
        sentences_at_once=3,
        tokenizer="google/t5-v1_1-xxl",
        has_control_codes=True,
    ),
    "flan-t5": Preset("google/flan-t5-base", template="Write a sentence with the same meaning in other words: {text}"),
    "bart": Preset("facebook/bart-large-cnn", sentences_at_once=3),
}


class Paraphraser:
    """Rewrites a text a few sentences at a time. `name` is a preset's, or any such model's Hub id or folder."""

    def __init__(self, name: str) -> None:
        self.preset = PARAPHRASERS.get(name, Preset(name))
        with loading(self.preset.model):
            self.model = AutoModelForSeq2SeqLM.from_pretrained(self.preset.model).to(default_device())
            self.tokenizer = AutoTokenizer.from_pretrained(self.preset.tokenizer or self.preset.model)

    def __call__(self, texts: Sequence[str], strength: float) -> list[str]:
        pieces = [self._pieces(text) for text in texts]
        flat = [piece for parts in pieces for piece in parts]
        order = sorted(range(len(flat)), key=lambda index: len(flat[index]))
        for start in range(0, len(order), BATCH_SIZE):
            batch = order[start : start + BATCH_SIZE]
            for index, rewritten in zip(batch, self._rewrite([flat[i] for i in batch], strength), strict=True):
                flat[index] = rewritten.strip()
        results = iter(flat)
        return [" ".join(islice(results, len(parts))) for parts in pieces]

    def _pieces(self, text: str) -> list[str]:
        sentences = [sentence.strip() for sentence in sentencex.segment("en", text) if sentence.strip()]
        size = self.preset.sentences_at_once
        return [" ".join(sentences[start : start + size]) for start in range(0, len(sentences), size)]

    def _rewrite(self, pieces: list[str], strength: float) -> list[str]:
        requests = [self.preset.template.format(text=piece, similarity=round(100 - strength)) for piece in pieces]
        limit = min(self.tokenizer.model_max_length, MAX_INPUT_TOKENS)
        inputs = self.tokenizer(requests, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        sampling: dict[str, Any] = {"top_p": 0.75, "top_k": 0}
        if not self.preset.has_control_codes:
            sampling = {"temperature": max(strength, 0.01), "top_k": 50}
        max_length = min(limit, inputs.input_ids.shape[1] * 5 // 4 + 4)
        inputs = inputs.to(self.model.device)
        ids = self._generate(inputs.input_ids, inputs.attention_mask, max_length, **sampling)
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)

    @torch.no_grad()
    def _generate(self, ids: Tensor, mask: Tensor, max_length: int, **sampling: Any) -> list[list[int]]:
        """`generate` carries finished rows to the end, so it is paused now and then to drop them."""
        stops = torch.tensor(self.model.generation_config.eos_token_id, device=ids.device)

        def has_ended(sequences: Tensor) -> Tensor:
            return torch.isin(sequences[:, 1:], stops).any(1) | (sequences.shape[1] >= max_length)

        def pause(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
            return (has_ended(sequences).float().mean() >= ENDED_SHARE).expand(len(sequences))

        states = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
        rows = torch.arange(len(ids), device=ids.device)
        so_far: dict[str, Any] = {}
        written: dict[int, list[int]] = {}
        while len(rows):
            output = self.model.generate(
                encoder_outputs=BaseModelOutput(states[rows]),
                attention_mask=mask[rows],
                do_sample=True,
                num_beams=1,
                min_length=0,
                max_length=max_length,
                stopping_criteria=[pause],
                use_cache=True,
                return_dict_in_generate=True,
                **sampling,
                **so_far,
            )
            written.update(zip(rows.tolist(), output.sequences.tolist(), strict=True))
            going_on = (~has_ended(output.sequences)).nonzero()[:, 0]
            output.cache.batch_select_indices(going_on)
            rows, ids = rows[going_on], output.sequences[going_on]
            # Without the mask, `generate` would read the cached tokens again.
            so_far = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids), "cache": output.cache}
        return list(written.values())


@torch.no_grad()
def meaning_kept(pairs: Sequence[tuple[str, str]]) -> list[float]:
    """The cosine between each pair's sentence embeddings."""
    with loading(MEANING_MODEL):
        model, tokenizer = AutoModel.from_pretrained(MEANING_MODEL), AutoTokenizer.from_pretrained(MEANING_MODEL)
    cosines = []
    for pair in pairs:
        inputs = tokenizer(list(pair), padding=True, truncation=True, return_tensors="pt")
        first, second = (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
        cosines.append(cosine_similarity(first, second, dim=0).item())
    return cosines


def wording_kept(original: str, rewrite: str) -> float:
    """The share of the rewrite's word trigrams that the original has too."""
    old, new = ({*zip(w, w[1:], w[2:], strict=False)} for w in (original.lower().split(), rewrite.lower().split()))
    return len(old & new) / max(len(new), 1)
