"""The sequential code as the paper gives it: it starts blank, and counts the sentences whose sign matches."""

import random
from collections.abc import Sequence
from typing import Any, ClassVar

import sentencex
import torch
from scipy.stats import binom
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.base import PUBLISHED, Evidence, Negatives
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.learned.phases import require_balanced
from trl_watermark.detectors.learned.published_classifier import PublishedClassifier
from trl_watermark.detectors.text.cleaning import normalize
from trl_watermark.detectors.text.tokens import tokenize
from trl_watermark.errors import WatermarkError

MIN_SENTENCE_WORDS = 3


def sentences(text: str) -> list[tuple[int, str]]:
    """Each sentence, after the offset of its end. A fragment too short to carry a bit joins the next one."""
    found, start = [], 0
    for boundary in sentencex.get_sentence_boundaries("en", text):
        piece = text[start : boundary["end_index"]]
        if len(piece.split()) >= MIN_SENTENCE_WORDS:
            found.append((start + len(piece.rstrip()), piece.strip()))
            start = boundary["end_index"]
    return found


class PublishedCode(PublishedClassifier):
    """Scores each sentence alone. A text's score is the mean of (2c − 1)·D over its sentences, c being their bits."""

    kind = "sequential"
    default_settings: ClassVar[dict[str, Any]] = {
        "form": PUBLISHED,
        "code": "10",
        "lambda_nw": 1.0,
        "max_tokens": 48,
        "num_negatives": 256,
        "num_calibration_texts": 256,
        "pairs_per_step": 16,
        "learning_rate": 5e-5,
    }
    smallest_p_value = 0.0

    def __init__(self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key: Key, **settings: Any):
        super().__init__(backbone, tokenizer, key, **settings)
        code = self.settings["code"]
        require_balanced(code)
        self.phases = sorted({code[shift:] + code[:shift] for shift in range(len(code))})

    @torch.no_grad()
    def evidence(self, texts: Sequence[str]) -> list[Evidence]:
        """The code may start anywhere, so that a lost sentence can't invert it. The p-value allows for that."""
        split = [self._encode_sentences([normalize(text)]) for text in texts]
        found, is_format_1 = [], "form" in self.unstored_settings
        for encoded, scores in zip(split, self._sentence_scores(split), strict=True):
            # Repeated sentences keep their place in the code, and count once.
            fresh = sorted({tuple(ids): index for index, ids in reversed(list(enumerate(encoded)))}.values())
            signed = torch.stack([scores * _signs(phase, scores) for phase in self.phases])[:, fresh]
            p_value = len(self.phases) * binom.sf(int((signed > 0).sum(1).max()) - 1, len(fresh), 0.5)
            score = signed.sum(1).max().item() / max(len(fresh), 1)
            least = 0.0 if is_format_1 else len(self.phases) * 0.5 ** len(fresh)
            num_tokens = sum(len(encoded[index]) for index in fresh)
            found.append(Evidence(score, min(float(p_value), 1.0), num_tokens, least_p_value=least))
        return found

    @torch.no_grad()
    def rewards(self, texts: Sequence[str]) -> list[list[tuple[int, float]]]:
        """One reward a sentence. It is bounded, so that the code is worth more than one extreme sentence."""
        split = [sentences(text) for text in texts]
        with self._training_precision():
            scores = self._sentence_scores([tokenize([s for _, s in parts], self.tokenizer) for parts in split])
        signed = [(ours * _signs(self.settings["code"], ours)).tanh().tolist() for ours in scores]
        return [[(end, r) for (end, _), r in zip(*pair, strict=True)] for pair in zip(split, signed, strict=True)]

    def prepare(self, negatives: Negatives) -> None:
        texts = negatives.attacked(negatives.human(self.settings["num_negatives"], 128))
        self._unmarked = self._encode_sentences(texts)
        if not self._unmarked:
            raise WatermarkError("The human texts hold no sentence.")

    def update(self, marked_texts: Sequence[str]) -> dict[str, float]:
        code, size = self.settings["code"], self.settings["pairs_per_step"]
        labelled = [
            (ids, _sign(code, index))
            for text in marked_texts
            for index, ids in enumerate(self._encode_sentences([text]))
        ]
        if self.settings["learning_rate"] == 0 or not labelled:
            return {}
        random.shuffle(labelled)
        steps = [self._code_step(labelled[start : start + size]) for start in range(0, len(labelled), size)]
        return steps[0]

    @torch.no_grad()
    def calibrate(self, negatives: Negatives) -> None:
        """Put zero at the median of held-out human sentences, so that each bit of theirs is a fair coin."""
        texts = negatives.human(self.settings["num_calibration_texts"], 128, held_out=True)
        encoded = self._encode_sentences(texts)
        if encoded:
            self.state["median"] = self._scores(encoded).median()

    def _encode_sentences(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode([sentence for text in texts for _, sentence in sentences(text)])

    def _sentence_scores(self, texts: Sequence[Sequence[list[int]]]) -> tuple[Tensor, ...]:
        scores = self._scores([ids for text in texts for ids in text]) - self.state.get("median", 0)
        return scores.split([len(text) for text in texts])

    def _code_step(self, labelled: Sequence[tuple[list[int], float]]) -> dict[str, float]:
        marked, signs = zip(*labelled, strict=True)
        with self._training_precision():
            scores = self._scores([*marked, *random.choices(self._unmarked, k=max(1, len(marked) // 2))])
        margins = scores[: len(marked)] * scores.new_tensor(signs)
        loss = -logsigmoid(margins).mean() + self.settings["lambda_nw"] * scores[len(marked) :].square().mean()
        self._descend(loss)
        return {"loss": loss.item(), "margin": margins.mean().item()}


def _sign(code: str, index: int) -> float:
    return 2.0 * int(code[index % len(code)]) - 1


def _signs(code: str, like: Tensor) -> Tensor:
    return like.new_tensor([_sign(code, index) for index in range(len(like))])
