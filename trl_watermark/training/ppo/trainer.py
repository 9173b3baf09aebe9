"""PPO with a reward model that trains as it goes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from statistics import fmean, pvariance
from time import perf_counter
from typing import Any

import torch
from accelerate.utils import DistributedType, gather_object
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainerControl, set_seed
from transformers.trainer_utils import TrainOutput

from trl_watermark.data.prompts import Prompt, encode_prompts
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.negatives import TrainingNegatives
from trl_watermark.generation.sampler import Samples
from trl_watermark.models import context_length, mean_kl, standard_tokenizer, stop_token_ids
from trl_watermark.training import lora, policy
from trl_watermark.training.choosing import choose_mark
from trl_watermark.training.config import ADAPTER_LEARNING_RATE, FULL_LEARNING_RATE, WatermarkPPOConfig
from trl_watermark.training.history import History
from trl_watermark.training.marks import ContinuedMark, KeyedMark
from trl_watermark.training.pair import Pair
from trl_watermark.training.paired import PairedTrainer
from trl_watermark.training.patches import call_through
from trl_watermark.training.ppo import completions, maths
from trl_watermark.training.ppo.budget import NOISE
from trl_watermark.training.ppo.critic import Critic
from trl_watermark.training.ppo.objectives import choose_objective
from trl_watermark.training.ppo.rollouts import Writer
from trl_watermark.training.ppo.trajectory import Trajectory
from trl_watermark.training.ppo.update import policy_loss
from trl_watermark.training.rewards.models import Reward, Rewards
from trl_watermark.training.vault import Vault

Dataset = Iterable[Any]


class WatermarkPPOTrainer(PairedTrainer):
    """Maximises α·RM + (1−α)·D − β·KL, and trains the detector D alongside. The arguments are those of TRL 1.12.

    Args:
        args: The settings.
        processing_class: The policy's tokenizer.
        model: The policy, with or without a PEFT adapter.
        ref_model: The starting model. By default, the policy as it is now, less any adapter.
        reward_model: A sequence classifier, a `RewardModel`, a function as TRL's GRPO takes it, or a list of these.
            Not needed at α = 0.
        train_dataset: Prompts, as strings or as rows with `prompt`, `messages`, `input_ids` or `text`.
        value_model: A separate critic. By default, a value head on the policy's states.
        data_collator: Turns a list of rows into `input_ids` and an `attention_mask`. It is applied once, row by row.
        eval_dataset: Held-out prompts in the same form, or a dictionary of such datasets.
        optimizers: The policy's optimiser and scheduler, as in `Trainer`.
        callbacks: As in `Trainer`.
        peft_config: An adapter to train in place of the whole model.
        human_texts: Text by people, as negatives for the detector. By default, the built-in corpus.
    """

    args: WatermarkPPOConfig
    control: TrainerControl

    def __init__(
        self,
        args: WatermarkPPOConfig,
        processing_class: PreTrainedTokenizerBase,
        model: PreTrainedModel | PeftModel,
        ref_model: PreTrainedModel | None = None,
        reward_model: Reward | Sequence[Reward] | None = None,
        train_dataset: Dataset = (),
        value_model: PreTrainedModel | None = None,
        data_collator: Callable[[list[Any]], Mapping[str, Any]] | None = None,
        eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        callbacks: list[TrainerCallback] | None = None,
        peft_config: PeftConfig | None = None,
        *,
        human_texts: Iterable[str] = (),
    ) -> None:
        processing_class = standard_tokenizer(processing_class)
        if reward_model is None and args.alpha > 0:
            raise WatermarkError(f"alpha={args.alpha} needs a reward_model. For the watermark alone, set alpha=0.")
        if value_model is not None and value_model.config.get_text_config().vocab_size < len(processing_class):
            raise WatermarkError("value_model reads the policy's tokens, so it must have the policy's vocabulary.")
        set_seed(args.seed)
        room = context_length(model) - args.response_length
        prompts = encode_prompts(_collated(train_dataset, data_collator), processing_class, room)
        if isinstance(eval_dataset, Mapping):
            eval_dataset = chain.from_iterable(eval_dataset.values())
        held_out = (
            []
            if eval_dataset is None
            else encode_prompts(_collated(eval_dataset, data_collator), processing_class, room)
        )

        self.policy_model, self.ref_model, base = policy.with_reference(args, model, ref_model, peft_config)
        self.reward_model, self.value_model = reward_model, value_model
        self.rewards = None
        if reward_model is not None:
            self.rewards = Rewards.of(reward_model, args.reward_weights, self.ref_model, processing_class)
        if args.learning_rate is None:
            args.learning_rate = ADAPTER_LEARNING_RATE if lora.has_adapter(self.policy_model) else FULL_LEARNING_RATE
        vault = Vault(args.output_dir, args.key_file)
        negatives = TrainingNegatives(self.ref_model, processing_class, prompts, list(human_texts), args.attacks)
        room_to_align = args.alignment_kl if args.kl_coef is None and args.alpha > 0 else NOISE
        mark, earlier = choose_mark(args, self.policy_model, vault, negatives, KeyedMark, ContinuedMark, room_to_align)
        self.objective = choose_objective(args, mark)
        super().__init__(
            model=self.policy_model,
            args=args,
            data_collator=_as_batch,
            train_dataset=prompts,
            eval_dataset=held_out or None,
            processing_class=processing_class,
            callbacks=[*(callbacks or []), completions.SampleGenerations(self)],
            optimizers=optimizers,
        )
        self.pair_with(History.of(Pair(self, mark, vault, base), "PPO", earlier, held_out, self.rewards))
        self.critic = Critic(args, self.ref_model.get_output_embeddings().in_features, value_model, optimizers[0])
        extra_stop = [] if args.stop_token_id is None else [args.stop_token_id]
        stop_ids = [*stop_token_ids(self.ref_model, processing_class), *extra_stop]
        self.write = Writer(args, self.whole_policy, stop_ids, processing_class, self.accelerator, self.ref_model)
        self._episode = 0
        self._waiting_prompts: list[Prompt] = []
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        set_seed(args.seed + args.process_index)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self.write.forget()  # The mark replaces some of the policy's tensors before the first step, and after the last.
        output = super().train(*args, **kwargs)
        self.write.forget()
        return output

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """One PPO update, once `Trainer` has handed over a whole rollout's prompts."""
        self._waiting_prompts += inputs["prompts"]
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        prompts, self._waiting_prompts = self._waiting_prompts, []
        started = perf_counter()

        rollout, texts, metrics = self._roll_out(prompts)
        metrics |= self._learn_from(rollout, model)
        metrics["eps"] = len(prompts) * self.args.world_size / (perf_counter() - started)
        metrics = _mean_over_processes(metrics)
        loss = metrics.pop("loss")
        metrics = _with_totals(metrics, self.objective.budget.beta) | self.watermark.update(texts)
        self.objective.budget.adapt(metrics["objective/kl_per_token"], metrics["objective/kl_from_mark"])

        self._episode += len(prompts) * self.args.world_size
        self.state.episode = self._episode
        for name, value in metrics.items():
            self._metrics[name].append(value)
        return torch.tensor(loss, device=self.args.device)

    @torch.no_grad()
    def _roll_out(self, prompts: list[Prompt]) -> tuple[Trajectory, list[str], dict[str, float]]:
        """Write responses, reward them, and estimate each token's advantage."""
        args, mark, objective = self.args, self.watermark, self.objective
        samples = self.write([prompt.ids for prompt in prompts])
        texts, mask = samples.texts(self.processing_class), samples.response_mask
        scores = self.score(prompts, samples, texts) if args.alpha else torch.zeros(len(prompts), device=args.device)
        penalties = (args.missing_eos_penalty or 0.0) * ~samples.stopped
        with self.accelerator.autocast():
            ref_hidden = samples.states_in(self.ref_model, args.per_device_train_batch_size)
            values = self.critic.values(samples)
        reading = mark.read(samples, ref_hidden)
        mark.write_negatives(self.whole_policy, samples)
        rewards = maths.terminal_rewards(objective.weigh(scores) - penalties, mask)
        rewards += mark.text_rewards(samples, texts, ref_hidden, objective.budget.beta)
        rewards, metrics = objective.penalize(rewards, samples, ref_hidden, reading)
        advantages = maths.generalized_advantages(rewards, values, mask, args.gamma, args.lam)
        normalized = objective.normalize(advantages, mask) * mask
        metrics |= {
            "objective/scores": (scores - penalties).mean().item(),
            "objective/entropy": -(samples.logprobs * mask).sum(1).mean().item(),
            "objective/response_length": mask.sum(1).float().mean().item(),
            "val/num_eos_tokens": samples.stopped.sum().item(),
        }
        return Trajectory(samples, ref_hidden, reading, values, advantages + values, normalized), texts, metrics

    def _learn_from(self, rollout: Trajectory, wrapped: Any) -> dict[str, float]:
        """Step the policy and the critic on each mini-batch of each epoch. Returns mean statistics."""
        policy.enter_training(self.model)
        size = len(rollout.samples)
        mini_batches = [
            rows
            for _ in range(self.args.num_ppo_epochs)
            for rows in torch.randperm(size).tensor_split(min(self.args.num_mini_batches, size))
        ]
        statistics = []
        for index, rows in enumerate(mini_batches):
            if index:  # `Trainer` takes the last optimiser step itself.
                self._step_optimizer()
            statistics += self._backward(wrapped, rollout[rows])
        return _means(statistics) | {"val/ratio_var": pvariance(step["val/ratio"] for step in statistics)}

    def score(self, prompts: Sequence[Prompt], samples: Samples, texts: Sequence[str]) -> Tensor:
        """The alignment reward of each response, (batch,)."""
        if self.rewards is None:
            return torch.zeros(len(prompts), device=self.args.device)
        return self.rewards(prompts, texts, samples.responses()).to(self.args.device)

    def _backward(self, wrapped: Any, mini_batch: Trajectory) -> list[dict[str, float]]:
        """Accumulate the mini-batch's gradient, and train the critic. Returns each micro-batch's statistics."""
        micro_batches = torch.arange(len(mini_batch.samples)).split(self.args.per_device_train_batch_size)
        statistics = []
        self.critic.network.zero_grad()
        for rows in micro_batches:
            share = len(rows) / len(mini_batch.samples)
            statistics.append(self._backward_in_pieces(wrapped, mini_batch[rows], share, rows is micro_batches[-1]))
        self.critic.step(self.optimizer.param_groups[0]["lr"])
        return statistics

    def _backward_in_pieces(self, wrapped: Any, batch: Trajectory, share: float, is_last: bool) -> dict[str, float]:
        """A micro-batch's pieces are weighted by their tokens. Shards need as many passes in every process."""
        accelerator, is_sharded, mask = self.accelerator, self.whole_policy.is_sharded, batch.samples.response_mask
        options = {"scale_wrt_gas": False} if accelerator.distributed_type == DistributedType.DEEPSPEED else {}
        pieces = torch.arange(len(mask)).split(len(mask) if is_sharded else batch.samples.rows_per_pass(len(mask)))
        statistics: defaultdict[str, float] = defaultdict(float)
        for rows in pieces:
            piece, weight = batch[rows], (mask[rows].sum() / mask.sum()).item()
            # DeepSpeed steps inside the backward pass that has this set.
            accelerator.sync_gradients = ends = is_last and rows is pieces[-1]
            with nullcontext() if ends or is_sharded else accelerator.no_sync(wrapped):
                loss, means = self._loss(wrapped, piece)
                if not loss.isfinite():
                    raise WatermarkError("The loss is not finite. Lower the learning rate, and resume or start again.")
                accelerator.backward(share * weight * loss, **options)
            means |= self.critic.backward(piece.samples, piece.values, piece.returns, share * weight, ends)
            for name, mean in means.items():
                statistics[name] += weight * mean
        return statistics

    def _loss(self, wrapped: Any, batch: Trajectory) -> tuple[Tensor, dict[str, float]]:
        model, statistics = lora.unwrapped(self.model), {}
        head = model.get_output_embeddings()

        def from_states(hidden: Tensor) -> Tensor:
            loss, means = policy_loss(model, hidden, batch, self.objective)
            statistics.update({name: mean.item() for name, mean in means.items()})
            return loss

        def from_tokens(_: Tensor) -> Tensor:
            return call_through(head, head, from_states, batch.samples.read_by(model))

        with self.accelerator.autocast():
            return call_through(wrapped, self.model, from_tokens, batch.samples.response_ids), statistics

    def _step_optimizer(self) -> None:
        if self.args.max_grad_norm > 0:
            self.accelerator.clip_grad_norm_(self.model.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        self.model.zero_grad()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs = logs | {name: fmean(values) for name, values in self._metrics.items()}
            logs |= {"lr": logs["learning_rate"], "episode": self._episode}
            self._metrics.clear()
        super().log(logs, start_time)

    @torch.no_grad()
    def evaluate(
        self, eval_dataset: Dataset | None = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The mean reward, KL and length of one response to each held-out prompt."""
        room = context_length(self.ref_model) - self.args.response_length
        prompts = encode_prompts(eval_dataset or self.history.held_out, self.processing_class, room)
        samples = self.write([prompt.ids for prompt in prompts], self.args.temperature)
        mask, model = samples.response_mask, lora.unwrapped(self.whole_policy())
        results = {
            "reward": self.score(prompts, samples, samples.texts(self.processing_class)).mean().item(),
            "kl_per_token": mean_kl(
                model, samples.hidden[mask], self.ref_model, samples.states_in(self.ref_model)[mask]
            ),
            "response_length": mask.sum(1).float().mean().item(),
        }
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in _mean_over_processes(results).items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def generate_completions(self, sampling: bool = False) -> None:
        """Show and report near-greedy responses to `eval_dataset`: one batch of it with `sampling`, or else all."""
        if self.eval_dataset is not None:
            prompts = self.eval_dataset[: self.args.per_device_eval_batch_size if sampling else None]
            samples = self.write([prompt.ids for prompt in prompts], temperature=0.01)
            queries = [self.processing_class.decode(prompt.ids, skip_special_tokens=True) for prompt in prompts]
            texts = samples.texts(self.processing_class)
            completions.report(queries, texts, self.score(prompts, samples, texts).tolist(), self.args.report_to)

    def private_state(self) -> dict[str, Any]:
        return self.objective.state_dict() | {"critic": self.critic.state_dict(), "episode": self._episode}

    def load_private_state(self, state: dict[str, Any]) -> None:
        self.critic.load_state_dict(state["critic"])
        self.objective.load_state_dict(state)
        self._episode = state["episode"]


PPOTrainer = WatermarkPPOTrainer  # TRL's name, so that its scripts change only their imports.


def _as_batch(prompts: list[Prompt]) -> dict[str, list[Prompt]]:
    return {"prompts": prompts}


def _collated(rows: Dataset, collator: Callable[[list[Any]], Mapping[str, Any]] | None) -> Dataset:
    if collator is None:
        return rows
    return ({name: column[0] for name, column in collator([row]).items()} for row in rows)


def _means(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def _mean_over_processes(metrics: dict[str, float]) -> dict[str, float]:
    return _means(gather_object([metrics]))


def _with_totals(metrics: dict[str, float], beta: float) -> dict[str, float]:
    """Add TRL's figures for whole responses."""
    kl = metrics["objective/kl_per_token"] * metrics["objective/response_length"]
    totals = {"objective/beta": beta, "objective/kl": kl, "objective/non_score_reward": -beta * kl} | metrics
    return totals | {"objective/rlhf_reward": totals["objective/scores"] + totals["objective/non_score_reward"]}
