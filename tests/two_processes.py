"""Run by `test_processes.py` in each of two processes: train, resume, save and detect.

Cases named "zero-..." are run by hand, with DeepSpeed installed and `accelerate launch --use_deepspeed`.
"""

import json
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from peft import LoraConfig
from tiny import counting_reward, mean_score, texts_of
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import SFTConfig, SFTTrainer

from trl_watermark import WatermarkPPOConfig, WatermarkPPOTrainer, add_watermark

base_model, folder, cases = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
tokenizer = AutoTokenizer.from_pretrained(base_model)
prompts = [tokenizer.decode([2 + i, 300 - i]) for i in range(64)]


def shard_on_cpu():
    """accelerate turns FSDP on for accelerators only, though the rest of it runs on a CPU too."""
    initialise = AcceleratorState.__init__

    def as_fsdp(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, plugin

    wrapping = {"auto_wrap_policy": "transformer_based_wrap", "state_dict_type": "FULL_STATE_DICT"}
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=False, **wrapping)
    AcceleratorState.__init__ = as_fsdp


def build(case):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base_model)
    lora = LoraConfig(r=4, target_modules="all-linear") if "lora" in case else None
    shared = {"max_steps": 3, "save_steps": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    shared |= {"output_dir": str(folder / case), "use_cpu": "zero" not in case, "bf16": False, "disable_tqdm": True}
    watermark = {"check_texts": 16 * ("full" in case), "detector_settings": {"num_fit_texts": 32}}
    if "sft" in case:
        dataset = Dataset.from_dict({"text": prompts})
        return add_watermark(
            SFTTrainer(model, SFTConfig(**shared), train_dataset=dataset, peft_config=lora), **watermark
        )
    args = WatermarkPPOConfig(response_length=8, num_mini_batches=1, num_ppo_epochs=2, **shared, **watermark)
    return WatermarkPPOTrainer(args, tokenizer, model, None, counting_reward, prompts, peft_config=lora)


if cases[0].startswith("zero"):  # Or on a CPU, accelerate counts one process and DeepSpeed two.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
for case in cases:
    if case.startswith("fsdp") and AcceleratorState.__init__.__name__ == "__init__":
        shard_on_cpu()
    results = {}
    for name, checkpoint in (("unbroken", None), ("resumed", folder / case / "checkpoint-2")):
        trainer = build(case)
        trainer.train(checkpoint)
        weights = torch.cat([weight.flatten() for weight in trainer.whole_policy().parameters()])
        results[name] = [trainer.detector.id, hash(tuple(weights.tolist()))]
    if trainer.is_world_process_zero() or not case.startswith("ddp"):  # As many DDP scripts have it.
        trainer.save_model()
    trainer.save_merged(folder / f"{case}-merged")
    trainer.accelerator.wait_for_everyone()
    unset_hf_deepspeed_config()
    results["score"] = mean_score(trainer.detector, texts_of(folder / f"{case}-merged", 16))
    results["wrapper"] = type(trainer.model_wrapped).__name__
    (folder / f"{case}-{trainer.args.process_index}.json").write_text(json.dumps(results))
