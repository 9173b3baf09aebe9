"""What `trlwm evaluate` measures."""

from typing import Literal

from pydantic import BaseModel, Field

from trl_watermark.attacks import weights
from trl_watermark.attacks.text import TextAttack
from trl_watermark.attacks.weights import WeightAttack
from trl_watermark.evaluation.measure import MIN_TEXTS

BaselineName = Literal["kgw", "exp", "its", "synthid", "no-ft"]


class Suite(BaseModel):
    texts: int = Field(ge=MIN_TEXTS)
    # From each source. At most, and by default, `texts`.
    unmarked_texts: int | None = Field(default=None, ge=MIN_TEXTS)
    tokens: int = Field(ge=1)
    full_length: bool = False  # Bars the stop tokens, for every method, so that each text has all its `tokens`.
    lengths: list[int] = []
    attacks: list[str] = []
    baselines: list[BaselineName] = []
    other_models: list[str] = []
    prompts: str | None = None  # By default, the run's held-out ones.
    domains: list[str] = []  # Further sets of prompts.
    negatives: list[str] = []
    finetune_texts: str | None = None  # By default, the built-in corpus.
    with_prompt: bool = False

    @property
    def num_unmarked(self) -> int:
        return min(self.unmarked_texts or self.texts, self.texts)

    def text_attacks(self) -> list[TextAttack]:
        return [TextAttack.parse(name) for name in self.attacks if name.partition(":")[0] not in weights.KINDS]

    def weight_attacks(self) -> list[WeightAttack]:
        return [WeightAttack.parse(name) for name in self.attacks if name.partition(":")[0] in weights.KINDS]
