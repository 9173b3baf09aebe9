"""Two ways to estimate α·RM + (1−α)·D − β·KL. A trainer chooses one when it is built."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from trl_watermark.errors import WatermarkError
from trl_watermark.generation.sampler import Samples
from trl_watermark.models import kl_divergence, logprobs_of, vocabulary_chunks
from trl_watermark.training.config import WatermarkPPOConfig
from trl_watermark.training.marks import Aim, Mark
from trl_watermark.training.ppo import maths
from trl_watermark.training.ppo.budget import KLBudget, choose_budget
from trl_watermark.training.rewards.models import Standardizer


class Objective(ABC):
    """The steps of an update that depend on where KL is counted, in the order that they are taken."""

    def __init__(self, args: WatermarkPPOConfig, mark: Mark) -> None:
        self.args = args
        self.mark = mark
        self.standardize = Standardizer()
        self._kl_budget = args.kl_budget
        self.budget = self._new_budget()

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

    def state_dict(self) -> dict[str, Any]:
        settings = {"kl_coef": self.args.kl_coef, "kl_budget": self._kl_budget}
        return settings | {"budget": vars(self.budget), "first_rewards": self.standardize.first_rewards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A run keeps its `kl_budget`, which had a default when checkpoints were of version 2."""
        if state["kl_coef"] != self.args.kl_coef or self.args.kl_budget not in (None, state["kl_budget"]):
            raise WatermarkError("The checkpoint was trained with another kl_budget or kl_coef.")
        self._kl_budget, self.standardize.first_rewards = state["kl_budget"], state["first_rewards"]
        self.budget = self._new_budget()
        self.budget.load_state_dict(state["budget"])

    def _new_budget(self) -> KLBudget:
        has_pull = self.args.alpha > 0 or self.mark.rewards_texts
        return choose_budget(self.args.kl_coef, self._kl_budget, self.args.alignment_kl, has_pull)

    def _anchors(self, ref_hidden: Tensor, reading: Tensor) -> tuple[Tensor, Tensor, Aim]:
        """Log-probabilities at the rollouts' temperature, of the starting model and of the mark's best policy."""
        logprobs, temperature = logprobs_of(self.mark.reference, ref_hidden), self.args.temperature
        aim = self.mark.aim(logprobs, reading)
        return maths.at_temperature(logprobs, temperature), maths.at_temperature(aim.logprobs, temperature), aim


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
        plain, marked, aim = self._anchors(ref_hidden, reading)
        loss, fixed = surrogate, probabilities.detach()
        if self.args.forward_kl_coef:
            loss = loss + self.args.forward_kl_coef * kl_divergence(plain, logprobs)
        # KL from the marked model is the plain KL less the detector's reward, at a weight that scales with β. So the
        # mark keeps its strength while β restrains the alignment. The log-ratio's own gradient has a mean of zero, and
        # holding it fixed saves passes over the vocabulary.
        kl_from_mark = maths.expectation(probabilities, logprobs.detach() - marked)
        return {
            "loss": loss + self.budget.beta * kl_from_mark,
            "objective/kl_per_token": maths.expectation(fixed, logprobs.detach() - plain),
            "objective/kl_from_mark": kl_from_mark,
            **aim.statistics(fixed, plain),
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
        penalties = self.budget.beta * marked_kl * mask
        rewards = rewards - penalties
        if self.args.whiten_rewards:
            rewards = maths.whitened(rewards, mask) + maths.masked_mean(rewards, mask)
        return rewards, {
            "objective/kl_per_token": maths.masked_mean(kl, mask).item(),
            "objective/kl_from_mark": maths.masked_mean(marked_kl, mask).item(),
            "objective/non_score_reward": -penalties.sum(1).mean().item(),
        }

    def normalize(self, advantages: Tensor, mask: Tensor) -> Tensor:
        return maths.whitened(advantages, mask)

    def token_loss(
        self, surrogate: Tensor, logprobs: Tensor, probabilities: Tensor, ref_hidden: Tensor, reading: Tensor
    ) -> dict[str, Tensor]:
        if not self.args.forward_kl_coef:
            return {"loss": surrogate}
        plain = maths.at_temperature(logprobs_of(self.mark.reference, ref_hidden), self.args.temperature)
        return {"loss": surrogate + self.args.forward_kl_coef * kl_divergence(plain, logprobs)}

    def _sampled_logprobs(self, samples: Samples, ref_hidden: Tensor, reading: Tensor) -> list[Tensor]:
        """Of each sampled token, (batch, response), under the starting model and under the mark's best policy."""
        mask = samples.response_mask
        tokens, ref_hidden, reading = samples.response_ids[mask][:, None], ref_hidden[mask], reading[mask]
        chosen = torch.zeros(len(tokens), 2, device=mask.device)
        for rows in vocabulary_chunks(len(tokens), mask.device):
            plain, marked, _ = self._anchors(ref_hidden[rows], reading[rows])
            chosen[rows] = torch.cat([plain.gather(1, tokens[rows]), marked.gather(1, tokens[rows])], 1)
        return [torch.zeros_like(samples.logprobs).masked_scatter(mask, column) for column in chosen.T]


def choose_objective(args: WatermarkPPOConfig, mark: Mark) -> Objective:
    return (ExactObjective if args.kl_estimator == "exact" else SampledObjective)(args, mark)
