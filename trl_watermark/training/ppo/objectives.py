"""Two ways to estimate α·RM + (1−α)·D − β·KL. A trainer chooses one when it is built."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from trl_watermark.generation.sampler import Samples
from trl_watermark.models import kl_divergence, logprobs_of, vocabulary_chunks
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.marks import Mark
from trl_watermark.training.ppo import maths
from trl_watermark.training.rewards.models import Standardizer


class Objective(ABC):
    """The steps of an update that depend on where KL is counted, in the order that they are taken."""

    def __init__(self, args: WatermarkPPOConfig, mark: Mark) -> None:
        self.args = args
        self.mark = mark
        self.standardize = Standardizer()

    @abstractmethod
    def weigh(self, scores: Tensor) -> Tensor:
        """The alignment's term, (batch,), from its raw scores."""

    @abstractmethod
    def penalize(
        self, rewards: Tensor, samples: Samples, ref_hidden: Tensor, reading: Tensor
    ) -> tuple[Tensor, dict[str, float]]:
        """The rewards, (batch, response), with whatever else goes through the advantages. Also returns metrics."""

    @abstractmethod
    def normalize(self, advantages: Tensor, mask: Tensor) -> Tensor:
        """(batch, response)."""

    @abstractmethod
    def token_loss(
        self, surrogate: Tensor, logprobs: Tensor, probabilities: Tensor, ref_hidden: Tensor, reading: Tensor
    ) -> dict[str, Tensor]:
        """The surrogate and whatever is summed over the vocabulary, as "loss", beside statistics: (positions,)."""

    def _ref_logprobs(self, ref_hidden: Tensor) -> Tensor:
        return maths.at_temperature(logprobs_of(self.mark.reference, ref_hidden), self.args.temperature)


class ExactObjective(Objective):
    """KL and the keyed reward are summed over the vocabulary, in the loss, and so add no sampling noise."""

    def weigh(self, scores: Tensor) -> Tensor:
        return self.args.alpha * self.standardize(scores)

    def penalize(
        self, rewards: Tensor, samples: Samples, ref_hidden: Tensor, reading: Tensor
    ) -> tuple[Tensor, dict[str, float]]:
        return rewards, {}

    def normalize(self, advantages: Tensor, mask: Tensor) -> Tensor:
        """Rescaling would upset the balance between the alignment and the exact terms."""
        return advantages - maths.masked_mean(advantages, mask)

    def token_loss(
        self, surrogate: Tensor, logprobs: Tensor, probabilities: Tensor, ref_hidden: Tensor, reading: Tensor
    ) -> dict[str, Tensor]:
        loss, budget = surrogate, self.mark.budget
        ref_logprobs, rewards = self._ref_logprobs(ref_hidden), self.mark.token_rewards(reading)
        if self.args.forward_kl_coef:
            loss = loss + self.args.forward_kl_coef * kl_divergence(ref_logprobs, logprobs)
        # The log-ratio's own gradient has a mean of zero, so holding it fixed saves passes over the vocabulary.
        log_ratios = logprobs.detach() - ref_logprobs
        # Rollouts' logits are divided by the temperature, so the same mark tilts them further. The reward's weight
        # scales with β, so that the mark keeps its share while β restrains the alignment.
        costs = log_ratios.sub(rewards, alpha=budget.tilt / self.args.temperature)
        return {
            "loss": loss + budget.beta * maths.expectation(probabilities, costs),
            "objective/kl_per_token": maths.expectation(probabilities.detach(), log_ratios),
            **self.mark.token_statistics(probabilities.detach(), ref_logprobs, rewards),
        }


class SampledObjective(Objective):
    """TRL's arithmetic: KL comes from the sampled token and joins the reward, and advantages are whitened."""

    def weigh(self, scores: Tensor) -> Tensor:
        return self.mark.alignment_weight * scores

    def penalize(
        self, rewards: Tensor, samples: Samples, ref_hidden: Tensor, reading: Tensor
    ) -> tuple[Tensor, dict[str, float]]:
        mask = samples.response_mask
        kl, marked_kl = (
            maths.sampled_kl(samples.logprobs, logprobs, self.args.kl_estimator)
            for logprobs in self._sampled_logprobs(samples, ref_hidden, reading)
        )
        # KL from the marked reference is the plain KL less the detector's reward, in one term.
        penalties = self.mark.budget.beta * marked_kl * mask
        rewards = rewards - penalties
        if self.args.whiten_rewards:
            rewards = maths.whitened(rewards, mask) + maths.masked_mean(rewards, mask)
        return rewards, {
            "objective/kl_per_token": maths.masked_mean(kl, mask).item(),
            "objective/non_score_reward": -penalties.sum(1).mean().item(),
        }

    def normalize(self, advantages: Tensor, mask: Tensor) -> Tensor:
        return maths.whitened(advantages, mask)

    def token_loss(
        self, surrogate: Tensor, logprobs: Tensor, probabilities: Tensor, ref_hidden: Tensor, reading: Tensor
    ) -> dict[str, Tensor]:
        if not self.args.forward_kl_coef:
            return {"loss": surrogate}
        return {"loss": surrogate + self.args.forward_kl_coef * kl_divergence(self._ref_logprobs(ref_hidden), logprobs)}

    def _sampled_logprobs(self, samples: Samples, ref_hidden: Tensor, reading: Tensor) -> list[Tensor]:
        """Of each sampled token, (batch, response), under the starting model and under the mark's best policy."""
        mask, temperature = samples.response_mask, self.args.temperature
        tokens, ref_hidden, reading = samples.response_ids[mask][:, None], ref_hidden[mask], reading[mask]
        chosen = torch.zeros(len(tokens), 2, device=mask.device)
        for rows in vocabulary_chunks(len(tokens), mask.device):
            logprobs = logprobs_of(self.mark.reference, ref_hidden[rows])
            tempered = maths.at_temperature(logprobs, temperature)
            marked = self.mark.best_logprobs(logprobs, tempered, reading[rows], temperature)
            chosen[rows] = torch.cat([tempered.gather(1, tokens[rows]), marked.gather(1, tokens[rows])], 1)
        return [torch.zeros_like(samples.logprobs).masked_scatter(mask, column) for column in chosen.T]


def choose_objective(args: WatermarkPPOConfig, mark: Mark) -> Objective:
    return (ExactObjective if args.kl_estimator == "exact" else SampledObjective)(args, mark)
