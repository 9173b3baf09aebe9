"""Each way of writing against the policy. TRL's `VLLMGeneration` is real here, and only vLLM itself is replaced."""

import copy
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig
from tiny import counting_reward, logged
from transformers import TrainerCallback
from trl.generation import vllm_generation

from trl_watermark import WatermarkError
from trl_watermark.generation.decoders import StaticDecoder
from trl_watermark.generation.sampler import sample
from trl_watermark.models import load_causal_lm, token_logprobs
from trl_watermark.training import lora

MOVING = {"max_steps": 2, "num_mini_batches": 1, "logging_steps": 1, "learning_rate": 0.02, "temperature": 0.7}


class Weights:
    """A model of the engine's own, which knows the policy only by the weights that it is sent."""

    def __init__(self, folder):
        self.model = load_causal_lm(folder)[0]
        self.num_loads = 0

    def load(self, named_weights):
        self.model.load_state_dict(dict(named_weights))
        self.num_loads += 1

    def write(self, prompts, settings, reported_temperature):
        samples = sample(
            self.model, prompts, settings["max_tokens"], settings["stop_token_ids"], settings["temperature"]
        )
        mask = samples.response_mask
        logprobs = token_logprobs(self.model, samples.hidden[mask], samples.response_ids[mask], reported_temperature)
        return samples.responses(), [row.tolist() for row in logprobs.split(mask.sum(1).tolist())]

    def reset_prefix_cache(self):
        pass

    reset_encoder_cache = reset_prefix_cache


class LLM(Weights):
    def __init__(self, model, **settings):
        super().__init__(model)
        self.settings, self.awake = settings, {"weights", "kv_cache"}
        runner = SimpleNamespace(reload_weights=lambda weights_iterator, **_: self.load(weights_iterator))
        executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
        self.llm_engine = SimpleNamespace(model_executor=executor, reset_encoder_cache=self.reset_encoder_cache)

    def sleep(self, level):
        self.awake = set()

    def wake_up(self, tags):
        self.awake |= set(tags)

    def generate(self, prompts, sampling_params, use_tqdm):
        assert self.awake == {"weights", "kv_cache"}
        prompts = [prompt["prompt_token_ids"] for prompt in prompts]
        written = zip(prompts, *self.write(prompts, sampling_params, sampling_params["temperature"]), strict=True)
        return [SimpleNamespace(prompt_token_ids=p, outputs=[self._output(*rest)]) for p, *rest in written]

    def _output(self, ids, logprobs):
        entries = [{token: SimpleNamespace(logprob=value, rank=1)} for token, value in zip(ids, logprobs, strict=True)]
        return SimpleNamespace(token_ids=ids, logprobs=entries)


class Server(Weights):
    """Started for rank-8 adapters, and reporting log-probabilities before the temperature."""

    is_connected = False

    def get_server_info(self):
        return {"lora_config": {"max_lora_rank": 8, "max_loras": 2}, "parallel_config": {"data_parallel_size": 1}}

    def init_communicator(self, device):
        self.is_connected = True

    def update_named_params(self, _, named_weights):
        assert self.is_connected
        self.load(named_weights)

    def generate(self, prompts, generation_kwargs, **settings):
        responses, logprobs = self.write(prompts, settings | generation_kwargs, 1.0)
        return {"prompt_ids": prompts, "completion_ids": responses, "logprobs": [[[v] for v in r] for r in logprobs]}


@pytest.fixture
def vllm(monkeypatch, base_model):
    for module in (vllm_generation.__name__, "trl_watermark.training.vllm"):
        monkeypatch.setattr(f"{module}.is_vllm_available", lambda min_version=None: min_version is None)
    for name, value in {"LLM": LLM, "SamplingParams": dict, "VLLMClient": lambda **_: Server(base_model)}.items():
        monkeypatch.setattr(vllm_generation, name, value, raising=False)
    monkeypatch.setattr(vllm_generation, "os", SimpleNamespace(environ={}, path=vllm_generation.os.path))
    monkeypatch.setattr(vllm_generation, "ensure_master_addr_port", lambda: None)


class _AtStepEnd(TrainerCallback):
    def __init__(self, call):
        self.on_step_end = lambda *_, **__: call()


def names(trainer):
    return [way.name for way in trainer.write.ways]


def assert_on_policy(trainer):
    assert logged(trainer, "policy/approxkl_avg") == pytest.approx([0, 0], abs=1e-8)


def test_replayed_steps_that_differ_from_the_policy_give_way_before_training_on_them(trainer_for, monkeypatch, caplog):
    monkeypatch.setattr(StaticDecoder, "_advance", lambda self, ids: self._read(ids, ~self.mask, self.position_ids))
    trainer = trainer_for(compile_rollouts=True, **MOVING)
    trainer.train()
    assert names(trainer) == ["merged weights", "the policy itself"] and "replayed steps" in caplog.text
    assert_on_policy(trainer)


def test_merged_weights_that_lose_the_mark_give_way(trainer_for, monkeypatch):
    trainer = trainer_for(**MOVING)
    monkeypatch.setattr(lora, "runnable", lambda policy, real=lora.runnable: (
        copy.deepcopy(trainer.ref_model) if policy is trainer.model else real(policy)
    ))  # fmt: skip
    trainer.train()
    assert names(trainer) == ["the policy itself"]
    assert_on_policy(trainer)


@pytest.mark.parametrize("settings", [{}, {"compile_rollouts": True, "activation_checkpointing": True}])
def test_lower_blocks_run_only_while_writing_and_the_step_is_the_same(trainer_for, settings):
    def step(shares):
        upper = LoraConfig(target_modules=["q_proj", "down_proj"], layers_to_transform=[1], init_lora_weights=False)
        options = {"alpha": 1, "max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "response_length": 80}
        trainer = trainer_for(
            trainer_options={"peft_config": upper, "reward_model": counting_reward},
            local_rollout_forward_batch_size=10,
            **options | settings,
        )
        before = [weight.clone() for weight in trainer.model.parameters()]
        if not shares:
            trainer.write.forget, trainer.write.lower = lambda: None, None
        passes = []  # Of whole responses through the first block.
        for model in (lora.unwrapped(trainer.model), trainer.ref_model):
            model.model.layers[0].mlp.register_forward_hook(lambda *call: passes.append(call))
        trainer.score = lambda *batch, score=trainer.score: passes.clear() or score(*batch)
        trainer.add_callback(_AtStepEnd(lambda: counts.append(len(passes))))
        trainer.train()
        return torch.cat([(now - old).flatten() for now, old in zip(trainer.model.parameters(), before, strict=True)])

    counts = []
    shared, plain = step(True), step(False)
    assert counts[0] == 0 < counts[1]
    assert (shared - plain).norm() < 1e-3 * plain.norm()


def test_an_engine_takes_a_length_gets_the_marked_weights_and_sleeps_between_rollouts(trainer_for, vllm):
    trainer = trainer_for(use_vllm=True, vllm_settings={"max_model_length": 64}, **MOVING)
    way = trainer.write.ways[0]
    trainer.train()
    engine = way.engine.generation.llm
    assert names(trainer)[0] == "vLLM" and way.drift < 1e-6
    assert (engine.settings["max_num_seqs"], engine.num_loads, engine.awake) == (16, 2, set())
    assert_on_policy(trainer)


def test_a_server_for_adapters_gets_whole_weights_whatever_the_ranks(trainer_for, vllm):
    adapter = {"peft_config": LoraConfig(r=8, target_modules="all-linear", rank_pattern={"down_proj": 24})}
    trainer = trainer_for(trainer_options=adapter, use_vllm=True, vllm_settings={"mode": "server"}, **MOVING)
    trainer.train()
    way = trainer.write.ways[0]
    assert (way.name, way.engine.generation.vllm_client.num_loads) == ("vLLM", 2) and way.drift < 1e-6


def test_an_engine_that_misses_the_mark_gives_way(trainer_for, vllm, monkeypatch):
    monkeypatch.setattr(LLM, "load", lambda *_: None)
    trainer = trainer_for(use_vllm=True, **MOVING)
    trainer.train()
    assert "vLLM" not in names(trainer)


def test_a_misspelt_engine_setting_is_named(trainer_for, vllm):
    with pytest.raises(WatermarkError, match="Did you mean 'max_model_length'"):
        trainer_for(use_vllm=True, vllm_settings={"max_model_len": 64})
