"""What `trlwm evaluate` measures."""

from typing import Annotated, Literal

from pydantic import Field

from trl_watermark.attacks import weights
from trl_watermark.attacks.parts import RestoreAttack
from trl_watermark.attacks.text import TextAttack
from trl_watermark.attacks.weights import WeightAttack
from trl_watermark.evaluation.measure import MIN_TEXTS
from trl_watermark.settings import Count, Settings, Whole

BaselineName = Literal["kgw", "gaussmark", "exp", "its", "synthid", "no-ft"]
SamplingName = Literal["plain", "chat", "greedy"]
SampleSize = Annotated[Whole, Field(ge=MIN_TEXTS)]
ON_WEIGHTS = (*weights.KINDS, RestoreAttack.kind)


class Suite(Settings):
    texts: SampleSize = Field(description="Responses for each figure.")
    unmarked_texts: SampleSize | None = Field(
        default=None, description="Unmarked texts from each source. At most, and by default, `texts`."
    )
    tokens: Count = Field(description="The most tokens in a response.")
    full_length: bool = Field(default=False, description="Bar the stop tokens, so that each text has all its `tokens`.")
    lengths: list[Count] = Field(default=[], description="Also detect the responses' openings of these many tokens.")
    samplings: list[SamplingName] = Field(
        default=["plain"],
        min_length=1,
        description="`plain` is temperature 1, and `chat` 0.7 with top-p 0.9. Attacks are measured with the first.",
    )
    tasks: list[str] = Field(default=[], description="Names that lm-eval knows, its YAML files, or files of items.")
    task_items: Count | None = Field(default=None, description="Use only each task's first items, this many.")
    judge: str | None = Field(default=None, description="A larger model, whose log-perplexity of the answers is given.")
    attacks: list[str] = Field(default=[], description="Attacks on the text or the weights, each as `KIND:STRENGTH`.")
    baselines: list[BaselineName] = Field(default=[], description="Rival watermarks.")
    tune_to: Literal["accuracy", "kl"] = Field(
        default="accuracy", description="What KGW and GaussMark match: the loss on rare next words, or the KL."
    )
    other_models: list[str] = Field(default=[], description="Models whose text must not be flagged.")
    prompts: str | None = Field(default=None, description="A file or dataset. By default, the run's held-out prompts.")
    domains: list[str] = Field(default=[], description="Further sets of prompts, reported apart.")
    negatives: list[str] = Field(default=[], description="Files or datasets of unmarked texts.")
    finetune_texts: str | None = Field(
        default=None, description="What the `finetune` attack trains on. By default, the built-in corpus."
    )
    with_prompt: bool = Field(
        default=False, description="For a detector that reads no prompts, also score each text joined to its prompt."
    )

    @property
    def num_unmarked(self) -> int:
        return min(self.unmarked_texts or self.texts, self.texts)

    def text_attacks(self) -> list[TextAttack]:
        return [TextAttack.parse(name) for name in self.attacks if name.partition(":")[0] not in ON_WEIGHTS]

    def weight_attacks(self) -> list[WeightAttack | RestoreAttack]:
        return [
            RestoreAttack.parse(name) if kind == RestoreAttack.kind else WeightAttack.parse(name)
            for name in self.attacks
            if (kind := name.partition(":")[0]) in ON_WEIGHTS
        ]
