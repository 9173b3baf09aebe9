"""The interface that the trainer, the command line and users share."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors import storage
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.text.reader import Asked
from trl_watermark.errors import WatermarkError
from trl_watermark.files import MAX_TEXT_CHARACTERS
from trl_watermark.models import is_quantized, load_causal_lm
from trl_watermark.settings import Number, Whole, validated

DEFAULT_FPR = 0.001
MIN_SCORED_TOKENS = 20
BUILT_IN_KINDS = {
    "keyed": "keyed.detector:KeyedDetector",
    "classifier": "learned.classifier:ClassifierDetector",
    "sequential": "learned.sequential:SequentialDetector",
}
PUBLISHED = "published"  # The value of the setting `form` that chooses these, and the form of all in format 1.
PUBLISHED_KINDS = {
    "classifier": "learned.published_classifier:PublishedClassifier",
    "sequential": "learned.published_code:PublishedCode",
}

Verdict = Literal["watermarked", "not_detected", "too_short"]


@dataclass(frozen=True)
class Passage:
    """`text[start:end]` carries the mark. The p-value allows for the search that found it."""

    start: int
    end: int
    p_value: float


@dataclass(frozen=True)
class Evidence:
    """What a detector finds in one text. A higher score is more like the watermarked model."""

    score: float
    p_value: float
    num_scored_tokens: int
    passages: tuple[Passage, ...] = ()
    least_p_value: float = 0.0  # That a text of this size could have reached.

    def can_be_judged(self, fpr: float) -> bool:
        return self.num_scored_tokens >= MIN_SCORED_TOKENS and self.least_p_value <= fpr


@dataclass(frozen=True)
class Detection:
    """The result for one text. `p_value` bounds the chance that unmarked text scores this high."""

    id: str | int
    score: float
    p_value: float
    num_scored_tokens: int
    is_watermarked: bool
    verdict: Verdict
    passages: list[Passage]
    detector_id: str


class Negatives(ABC):
    """Unmarked text for a detector to learn from, made on demand. The two splits share no text."""

    @abstractmethod
    def human(self, count: int, num_tokens: int, held_out: bool = False) -> list[str]:
        """Up to `count` texts by people, of about `num_tokens` tokens or more."""

    @abstractmethod
    def sampled(self, count: int, num_tokens: int, held_out: bool = False) -> list[str]:
        """`count` texts by the starting model, of up to `num_tokens` tokens."""

    def varied(self, count: int, num_tokens: int) -> list[str]:
        """Up to `count` texts of kinds that the prompts may not lead to, such as stories and reports."""
        return self.human(count, num_tokens)

    def latest_states(self, model: PreTrainedModel) -> list[Tensor] | None:
        """If `model` wrote the texts that were last asked for, the states behind each: (tokens, hidden)."""
        return None

    @abstractmethod
    def attacked(self, texts: Sequence[str]) -> list[str]:
        """`texts` under the edits that the marked texts in `update` have been through.

        Editing one class alone would teach a detector that garbled means marked.
        """


class Detector(ABC):
    """A watermark detector, which the trainer sees as a reward model that keeps learning.

    A subclass sets `kind` and implements the abstract methods. Its constructor takes no further required argument:
    `settings` holds JSON values and `state` tensors, and both are stored with it.
    """

    kind: ClassVar[str]
    default_settings: ClassVar[dict[str, Any]] = {}
    setting_kinds: ClassVar[dict[str, Any]] = {}  # Types with bounds. Other settings must be of their default's type.
    smallest_p_value: float = 0.0
    reads_prompts: bool = False
    unstored_settings: frozenset[str] = frozenset()

    def __init__(self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key: Key, **settings: Any):
        unknown = sorted(settings.keys() - self.default_settings.keys())
        if unknown:
            known = list(self.default_settings)
            raise WatermarkError(f"The {self.kind} detector has no setting {unknown[0]!r}. It has {known}.")
        self.backbone = backbone
        self.tokenizer = tokenizer
        self.key = key
        self.settings = self.default_settings | {name: self._checked(name, value) for name, value in settings.items()}
        self.state: dict[str, Tensor] = {}
        self.run_id = secrets.token_hex(8)

    def _checked(self, name: str, value: Any) -> Any:
        """A valid number stays as it is, since the id hashes it."""
        by_type = {int: Whole, float: Number, list: list}.get(type(self.default_settings[name]), Any)
        checked = validated(self.setting_kinds.get(name, by_type), value, f"the detector's setting {name}")
        return value if type(value) is int else checked

    @abstractmethod
    def evidence(self, texts: Sequence[str]) -> list[Evidence]:
        """Judge each text without its prompt, and independently of the others."""

    @abstractmethod
    def prepare(self, negatives: Negatives) -> None:
        """Learn what can be learned before the policy has changed."""

    @abstractmethod
    def update(self, marked_texts: Sequence[str]) -> dict[str, float]:
        """Learn from the policy's latest texts, and return metrics to log."""

    def update_on_edits(self, originals: Sequence[str], edited: Sequence[str]) -> dict[str, float]:
        """What the trainer calls. Override it to see each text as it was before its attack too."""
        return self.update(edited)

    def calibrate(self, negatives: Negatives) -> None:  # noqa: B027
        """Fix the p-values after the last update, for a detector that takes them from data."""

    def rewards(self, texts: Sequence[str]) -> list[list[tuple[int, float]]]:
        """Each response's rewards, after the offsets at which they are earned. PPO's advantages carry them back."""
        return [[(len(text), found.score)] for text, found in zip(texts, self.evidence(texts), strict=True)]

    def evidence_given(self, texts: Sequence[str], prompts: Sequence[Asked]) -> list[Evidence]:
        """Judge each text as the answer to its prompt, which is never scored. By default prompts are ignored."""
        return self.evidence(texts)

    def evidence_after(self, prompts: Sequence[str], texts: Sequence[str]) -> list[Evidence]:
        """Judge each text with its prompt, to measure what knowing it would add."""
        return self.evidence([prompt + text for prompt, text in zip(prompts, texts, strict=True)])

    def pooled_evidence(self, texts: Iterable[str]) -> Evidence:
        raise WatermarkError(f"The {self.kind} detector has no p-value that stays valid when texts are pooled.")

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.state)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.state = {name: tensor.to(self.backbone.device) for name, tensor in state.items()}

    def training_state(self) -> dict[str, Any]:
        """What resuming needs beyond `state_dict`: tensors and plain values only."""
        return {}

    def load_training_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore `training_state`."""

    def detect(
        self,
        texts: str | Sequence[str],
        fpr: float = DEFAULT_FPR,
        ids: Sequence[str | int] | None = None,
        prompts: str | Sequence[Asked] | None = None,
    ) -> list[Detection]:
        """One result for each text, in order. `fpr` is the share of unmarked texts that may be flagged.

        `prompts` holds what the model was asked for each text: text, a list of messages, or None.
        """
        texts = checked_texts(texts, fpr, self.smallest_p_value)
        evidence = self.evidence_given(texts, checked_prompts(prompts, len(texts)))
        labelled = zip(range(len(texts)) if ids is None else ids, evidence, strict=True)
        detector_id = self.id
        return [judge(text_id, found, fpr, detector_id) for text_id, found in labelled]

    def detect_pooled(self, texts: Iterable[str], fpr: float = DEFAULT_FPR) -> Detection:
        """One result for many texts of one source. Whatever they repeat counts once."""
        checked_texts([], fpr, self.smallest_p_value)
        found = self.pooled_evidence(checked_texts([text], fpr)[0] for text in texts)
        return judge("pooled", found, fpr, self.id)

    @property
    def id(self) -> str:
        """A hash of all that decides a verdict. It is safe to publish."""
        return storage.identify(self.kind, self._stored_settings(), self.key, self.state_dict())

    def _stored_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name not in self.unstored_settings}

    def save_pretrained(self, folder: str | Path) -> None:
        """Store the detector, key included, for its owner alone. Another run's detector is never replaced."""
        backbone = self.backbone
        if is_quantized(backbone):  # Verdicts must not depend on a quantisation library.
            backbone = load_causal_lm(backbone.name_or_path, device="cpu")[0]
        manifest = storage.Manifest(
            kind=self.kind,
            id=self.id,
            run_id=self.run_id,
            settings=self._stored_settings(),
            backbone=storage.pin_backbone(backbone, self.tokenizer),
        )
        storage.save(Path(folder), manifest, self.state_dict(), self.key, backbone, self.tokenizer)

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        dtype: torch.dtype | None = torch.float32,
        backbones: storage.Backbones | None = None,
        device: str | None = None,
    ) -> Self:
        """Load a detector from its folder, a run or release folder, or a Hub id.

        fp32 gives the same scores on any machine. `dtype=None` takes bf16 where that is faster, which moves a score
        by a few hundredths. Detectors loaded with one `backbones` dictionary share a backbone where they can.
        """
        folder = storage.locate(source)
        manifest, state, key = storage.read(folder)
        detector_class = detector_class_for(manifest.kind, manifest.settings.get("form", PUBLISHED))
        backbone, tokenizer = storage.load_backbone(
            folder, manifest.backbone, dtype, {} if backbones is None else backbones, device
        )
        detector = detector_class(backbone, tokenizer, key, **manifest.settings)
        detector.run_id = manifest.run_id
        detector.load_state_dict(state)
        # Its id stays, whatever settings the class has gained since.
        detector.unstored_settings = frozenset(detector.settings.keys() - manifest.settings.keys())
        if not isinstance(detector, cls):
            raise WatermarkError(f"{folder} holds a {manifest.kind} detector, not a {cls.__name__}.")
        return detector


def detector_class_for(kind: str, form: Any = None) -> type[Detector]:
    """Find a kind among the built-in and the already imported classes. A stored name never causes another import."""
    built_in = BUILT_IN_KINDS | (PUBLISHED_KINDS if form == PUBLISHED else {})
    if kind in built_in:
        return resolve_name(f"trl_watermark.detectors.{built_in[kind]}")
    for candidate in _subclasses(Detector):
        if vars(candidate).get("kind") == kind:
            return candidate
    raise WatermarkError(f"Unknown detector {kind!r}. Use one of {[*BUILT_IN_KINDS]}, or first import your own class.")


def _subclasses(parent: Any) -> Iterator[type[Detector]]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


def checked_texts(texts: str | Sequence[str], fpr: float, smallest_p_value: float = 0.0) -> list[str]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise WatermarkError(f"Text {index} is {type(text).__name__}, not a string.")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise WatermarkError(f"Text {index} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    if not 0 < fpr < 1:
        raise WatermarkError(f"fpr must lie between 0 and 1, not {fpr}.")
    if fpr < smallest_p_value:
        raise WatermarkError(
            f"This detector was calibrated on too few texts for fpr={fpr}. "
            f"The lowest that it supports is {smallest_p_value:.3g}."
        )
    return texts


def checked_prompts(prompts: str | Sequence[Asked] | None, count: int) -> list[Asked]:
    """One prompt for each of `count` texts. A single string stands for all of them."""
    listed: list[Asked] = [prompts] * count if prompts is None or isinstance(prompts, str) else list(prompts)
    for index, prompt in enumerate(listed):
        is_conversation = isinstance(prompt, list | tuple) and all(
            isinstance(m, Mapping) and "role" in m for m in prompt
        )
        if not (prompt is None or isinstance(prompt, str) or is_conversation):
            raise WatermarkError(f"Prompt {index} must be text, a list of messages that each have a 'role', or None.")
    if len(listed) != count:
        raise WatermarkError(f"There are {len(listed)} prompts for {count} texts. Give None where one is unknown.")
    return listed


def judge(text_id: str | int, found: Evidence, fpr: float, detector_id: str) -> Detection:
    if not found.can_be_judged(fpr):
        return Detection(text_id, found.score, 1.0, found.num_scored_tokens, False, "too_short", [], detector_id)
    is_marked = found.p_value <= fpr
    passages = [passage for passage in found.passages if passage.p_value <= fpr]
    verdict: Verdict = "watermarked" if is_marked else "not_detected"
    counts = (found.score, found.p_value, found.num_scored_tokens)
    return Detection(text_id, *counts, is_marked, verdict, passages, detector_id)
