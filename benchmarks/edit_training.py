"""Whether training with edited weights in the loop makes the mark outlast that edit.

A finished run's last layers train on its own objective, and on the keyed reward of an edited copy of themselves. Any
mark lasts longer if it is stronger, so rewards are divided by the root of the unedited model's KL.
"""

import argparse
import copy
import math
import random

import torch

from trl_watermark import Detector
from trl_watermark.attacks.weights import WeightAttack
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.prompts import built_in_prompts
from trl_watermark.generation.sampler import Samples, sample
from trl_watermark.models import kl_divergence, load_causal_lm, logprobs_of

# The edit in the loop, and the one that tests the result.
EDITS = {"merge:0.5": "merge:0.5", "noise:0.1": "quantize:4", "finetune:16": "finetune:100"}
TRAINED_LAYERS = 4


class Trial:
    def __init__(self, run: str) -> None:
        self.detector = Detector.from_pretrained(run)
        self.model, tokenizer = load_causal_lm(f"{run}/model", torch.float32)
        self.documents = tokenizer(corpus_passages("train", 2000, 128)).input_ids
        self.texts, self.held_out = (
            sample(self.model, [p.ids for p in built_in_prompts(split, tokenizer, count)], 96, [])
            for split, count in (("train", 64), ("held_out", 16))
        )

    def reward_and_kl(self, model, texts: Samples) -> torch.Tensor:
        """The expected keyed reward over the starting model's, and the KL from it, a token."""
        start = self.detector.backbone
        hidden = texts.states_in(start)
        theirs, ours = logprobs_of(start, hidden), logprobs_of(model, texts.read_by(model))
        gain = ((ours.exp() - theirs.exp()) * self.detector.token_rewards(hidden)).sum(-1)
        return torch.stack([gain.mean(), kl_divergence(ours, theirs).mean()])

    def edited(self, model, name: str):
        return WeightAttack.parse(name).apply(model, self.detector.backbone, self.documents)

    @torch.no_grad()
    def measure(self, model) -> list[float]:
        parts = [self.reward_and_kl(model, self.held_out[i : i + 2]) for i in range(0, len(self.held_out), 2)]
        return torch.stack(parts).mean(0).tolist()

    def report(self, label: str, model, test: str) -> None:
        torch.manual_seed(0)
        (reward, kl), (left, _) = self.measure(model), self.measure(self.edited(model, test))
        print(f"{label}: KL {kl:.3f}, {reward / math.sqrt(kl):.3f} unedited, {left / math.sqrt(kl):.3f} after {test}")

    def trained_against(self, name: str, rounds: int, steps: int, rate: float):
        """First order: the edited copy's gradient is applied to the model, and the copy is made again each round."""
        model, attack = copy.deepcopy(self.model), WeightAttack.parse(name)
        weights = _trainable(model)
        optimizer = torch.optim.Adam(weights, rate)
        reward, kl = self.measure(model)
        tilt = 2 * kl / reward  # Where the run's objective is at rest.
        passed_on = 1 - attack.strength if attack.kind == "merge" else 1
        share_left = self.measure(self.edited(model, name))[0] / reward
        for _ in range(rounds):
            edited = self.edited(model, name)
            pairs = list(zip(weights, _trainable(edited), strict=True))
            offsets = [(theirs - passed_on * ours).detach() for ours, theirs in pairs]
            for _ in range(steps):
                texts = self.texts[torch.tensor(random.sample(range(len(self.texts)), 2))]
                reward, kl = self.reward_and_kl(model, texts)
                (kl - tilt * (reward + self.reward_and_kl(edited, texts)[0] / share_left) / 2).backward()
                for ours, theirs in pairs:
                    ours.grad, theirs.grad = ours.grad + passed_on * theirs.grad, None
                optimizer.step()
                optimizer.zero_grad()
                for (ours, theirs), offset in zip(pairs, offsets, strict=True):
                    theirs.data = offset + passed_on * ours.data
        return model


def _trainable(model) -> list[torch.Tensor]:
    model.requires_grad_(False)
    return list(model.base_model.layers[-TRAINED_LAYERS:].requires_grad_().parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10, help="in each round")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()
    trial = Trial(args.run)
    for in_loop, test in EDITS.items():
        trial.report("As released", trial.model, test)
        trained = trial.trained_against(in_loop, args.rounds, args.steps, args.learning_rate)
        trial.report(f"Trained against {in_loop}", trained, test)
