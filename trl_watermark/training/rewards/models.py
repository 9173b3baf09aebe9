"""Alignment rewards."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from trl_watermark.data.prompts import Prompt
from trl_watermark.errors import WatermarkError, loading
from trl_watermark.models import context_length, default_device, has_fast_bf16, pad, rows_per_pass
from trl_watermark.training.processes import make_whole

BATCH_SIZE = 32
SAMPLES_TO_STANDARDIZE = 64


class RewardModel:
    """A sequence classifier as the alignment reward. It reads text, so its tokenizer needn't be the policy's.

    Args:
        model: A model with one output, or with several labels.
        tokenizer: Its tokenizer. By default, the one stored with `model`.
        label: The label whose log-odds are the reward. By default "positive", if the model has that label.
        sign: −1 for a cost model.
        reads_prompt: Whether to score the prompt and response together. By default a model with one output does,
            as a preference model expects, and a classifier judges the response alone.
        template: The text to score, with `{prompt}` and `{response}`, for a model that expects a fixed form.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        label: str | None = None,
        sign: int = 1,
        reads_prompt: bool | None = None,
        template: str | None = None,
    ) -> None:
        make_whole(model)
        self.model = model.eval()
        self.tokenizer = tokenizer or _stored_tokenizer(model)
        self.label_index = _label_index(model, label)
        self.sign = sign
        self.reads_prompt = self.label_index is None if reads_prompt is None else reads_prompt
        self.template = template

    @classmethod
    def from_pretrained(cls, model: str, **options: Any) -> Self:
        """`options` are the constructor's."""
        source: dict[str, Any] = {"dtype": torch.bfloat16 if has_fast_bf16() else torch.float32}
        with loading(model):
            architectures = AutoConfig.from_pretrained(model, trust_remote_code=False).architectures or []
            # Safe RLHF's models are one-output classifiers under other names. Their bias shifts all rewards alike.
            if any(name.endswith("ForScore") for name in architectures):
                source |= {"num_labels": 1, "key_mapping": {r"^score_head\.": "score."}}
            classifier, report = AutoModelForSequenceClassification.from_pretrained(
                model, output_loading_info=True, trust_remote_code=False, **source
            )
        if report["missing_keys"]:
            raise WatermarkError(f"{model} is not a trained reward model: it lacks {min(report['missing_keys'])}.")
        return cls(classifier.to(default_device()), **options)

    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> Tensor:
        """One reward for each response, (batch,)."""
        return self.of_tokens([self._encode(prompt, text) for prompt, text in zip(prompts, responses, strict=True)])

    @torch.no_grad()
    def of_tokens(self, encoded: list[list[int]]) -> Tensor:
        # A decoder finds a text's end by its config's padding token. Without one, it takes texts singly.
        pad_id = self.model.config.get_text_config().pad_token_id
        size = 1 if pad_id is None else rows_per_pass(max(map(len, encoded)), self.model.device, BATCH_SIZE)
        logits = torch.cat([self._logits(encoded[i : i + size], pad_id) for i in range(0, len(encoded), size)])
        if self.label_index is None:
            return self.sign * logits[:, 0]
        others = logits[:, torch.arange(logits.shape[1]) != self.label_index]
        return self.sign * (logits[:, self.label_index] - others.logsumexp(-1))

    def _logits(self, texts: list[list[int]], pad_id: int | None) -> Tensor:
        ids, mask = pad(texts, self.model.device)
        return self.model(input_ids=ids.masked_fill(~mask, pad_id or 0), attention_mask=mask.long()).logits.float()

    def _encode(self, prompt: Prompt, response: str) -> list[int]:
        is_templated = False
        if self.template is not None:
            before, _, after = self.template.replace("{prompt}", "\0").partition("{response}")
            text = before.replace("\0", prompt.text) + response + after.replace("\0", prompt.text)
        elif not self.reads_prompt:
            text = response
        elif isinstance(prompt.content, str):
            text = prompt.content + response
        elif self.tokenizer.chat_template is None:
            text = f"{prompt.text}\n\n{response}"
        else:
            conversation = [*prompt.content, {"role": "assistant", "content": response}]
            text, is_templated = self.tokenizer.apply_chat_template(conversation, tokenize=False), True
        if self.reads_prompt and not is_templated:
            text += self.tokenizer.eos_token or ""  # As TRL's `RewardTrainer` and Safe RLHF end their texts.
        limit = min(self.tokenizer.model_max_length, context_length(self.model))
        self.tokenizer.truncation_side = "left"  # The response is what is being judged.
        ids = self.tokenizer(text, add_special_tokens=not is_templated, truncation=True, max_length=limit).input_ids
        return ids or [self.tokenizer.eos_token_id]


type Reward = PreTrainedModel | RewardModel | Callable[..., Sequence[float | None]]
Scorer = Callable[[Sequence[Prompt], Sequence[str], Sequence[list[int]] | None], Tensor]


@dataclass(frozen=True)
class Rewards:
    """A weighted sum of rewards."""

    scorers: Sequence[Scorer]
    weights: Sequence[float]
    model_name: str | None  # Of the first, if all are models.

    @classmethod
    def of(
        cls,
        rewards: Reward | Sequence[Reward],
        weights: Sequence[float] | None,
        policy: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> Self:
        parts = list(rewards) if isinstance(rewards, Sequence) else [rewards]
        weights = [1.0] * len(parts) if weights is None else weights
        if not parts or len(weights) != len(parts):
            raise WatermarkError(f"reward_weights has {len(weights)} weights for {len(parts)} rewards.")
        names = [getattr(part.model if isinstance(part, RewardModel) else part, "name_or_path", None) for part in parts]
        return cls([_scorer(part, policy, tokenizer) for part in parts], weights, names[0] if all(names) else None)

    def __call__(
        self, prompts: Sequence[Prompt], responses: Sequence[str], tokens: Sequence[list[int]] | None = None
    ) -> Tensor:
        """One reward for each response, (batch,). `tokens` are the responses as the policy wrote them."""
        total = torch.zeros(len(prompts))
        for number, (scorer, weight) in enumerate(zip(self.scorers, self.weights, strict=True), 1):
            rewards = scorer(prompts, responses, tokens).float().cpu()
            if rewards.shape != total.shape or not rewards.isfinite().all():
                raise WatermarkError(f"Reward {number} must give one finite number for each response.")
            total += weight * rewards
        return total


@dataclass
class Standardizer:
    """Puts rewards in standard deviations of the first ones seen, so that α means the same for any reward model."""

    first_rewards: list[float] = field(default_factory=list)

    def __call__(self, rewards: Tensor) -> Tensor:
        if len(self.first_rewards) < SAMPLES_TO_STANDARDIZE:
            self.first_rewards += gather_object(rewards.tolist())
        spread, mean = torch.std_mean(torch.tensor(self.first_rewards), correction=0)
        return (rewards - mean.item()) / (spread.item() if spread > 1e-6 else 1.0)


def _scorer(reward: Reward, policy: PreTrainedModel | None, tokenizer: PreTrainedTokenizerBase | None) -> Scorer:
    if isinstance(reward, RewardModel):
        return lambda prompts, responses, _: reward(prompts, responses)
    if not isinstance(reward, torch.nn.Module):
        if not callable(reward):
            raise WatermarkError(f"A reward must be a model or a function, not {type(reward).__name__}.")
        return partial(_call_as_grpo_does, reward, tokenizer)

    classifier: PreTrainedModel = reward.to(policy.device) if policy else reward
    try:
        wrapped = RewardModel(classifier)
    except WatermarkError:
        if (
            policy is None
            or classifier.config.num_labels != 1
            or classifier.config.vocab_size != policy.config.vocab_size
        ):
            raise
        wrapped = RewardModel(classifier, tokenizer)
    # TRL's PPO gave its reward model the policy's own tokens, and one with that vocabulary still gets them.
    takes_tokens = (
        tokenizer and wrapped.reads_prompt and wrapped.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items()
    )
    takes_tokens = takes_tokens and len(tokenizer or ()) <= classifier.get_input_embeddings().num_embeddings

    def score(prompts: Sequence[Prompt], responses: Sequence[str], tokens: Sequence[list[int]] | None) -> Tensor:
        if tokens is None or not takes_tokens:
            return wrapped(prompts, responses)
        limit = context_length(classifier)
        return wrapped.of_tokens([(prompt.ids + ids)[-limit:] for prompt, ids in zip(prompts, tokens, strict=True)])

    return score


def _call_as_grpo_does(
    function: Callable[..., Any],
    tokenizer: PreTrainedTokenizerBase | None,
    prompts: Sequence[Prompt],
    responses: Sequence[str],
    tokens: Sequence[list[int]] | None,
) -> Tensor:
    if tokens is None and tokenizer is not None:  # Measurements keep only the text.
        tokens = tokenizer(list(responses), add_special_tokens=False).input_ids
    arguments = {name: [prompt.columns.get(name) for prompt in prompts] for name in prompts[0].columns}
    arguments |= {
        "prompts": [prompt.content for prompt in prompts],
        "completions": [
            text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, responses, strict=True)
        ],
        "completion_ids": list(tokens or [None] * len(prompts)),  # type: ignore[list-item]
    }
    parameters = inspect.signature(function).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: values for name, values in arguments.items() if name in parameters}
    return torch.tensor([0.0 if reward is None else float(reward) for reward in function(**arguments)])


def _stored_tokenizer(model: PreTrainedModel) -> PreTrainedTokenizerBase:
    if not model.name_or_path:
        raise WatermarkError("The reward model has no stored tokenizer. Pass `RewardModel(model, tokenizer)`.")
    with loading(model.name_or_path):
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers builds when the files are absent.
        raise WatermarkError(f"{model.name_or_path} has no tokenizer. Pass `RewardModel(model, tokenizer)`.")
    return tokenizer


def _label_index(model: PreTrainedModel, label: str | None) -> int | None:
    if model.config.num_labels == 1:
        return None
    labels = {name.lower(): int(index) for index, name in model.config.id2label.items()}
    wanted = (label or "positive").lower()
    if wanted not in labels:
        problem = f"has no label {label!r}" if label else "has several labels, and the one to reward is ambiguous"
        raise WatermarkError(
            f"The reward model {problem}. Choose among {list(labels)} with --reward-label or `RewardModel(label=...)`."
        )
    return labels[wanted]
