"""A chat run beside its starting model: how often answers end by themselves, and detection by their length."""

import argparse
from pathlib import Path

import torch
from detection import print_detection, print_mean

from trl_watermark import Detector
from trl_watermark.evaluation.figures import share, show
from trl_watermark.generation.sampler import sample_in_batches
from trl_watermark.models import load_causal_lm
from trl_watermark.runs.folder import Run
from trl_watermark.runs.rewards import rewards_of

LENGTHS = ((0, 50), (50, 100), (100, 200), (200, 10**6))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--texts", type=int, default=96)
    parser.add_argument("--tokens", type=int, default=384)
    args = parser.parse_args()

    run = Run(args.run)
    recipe, prompts = run.recipe(), run.held_out_prompts()[: args.texts]
    detector, rewards = Detector.from_pretrained(run.detector, dtype=None), rewards_of(run, recipe)
    for name, source in (("this model", run.model), ("starting model", recipe.model)):
        torch.manual_seed(0)
        model, tokenizer = load_causal_lm(source)
        batches = list(sample_in_batches(model, tokenizer, [prompt.ids for prompt in prompts], args.tokens))
        texts = [text for samples in batches for text in samples.texts(tokenizer)]
        lengths = [len(ids) for samples in batches for ids in samples.responses()]
        ended = [flag for samples in batches for flag in samples.stopped.tolist()]
        print(f"{name}: ended by themselves {show(share('', ended))}, n = {len(texts)}")
        print_mean("tokens", lengths)
        print_mean("reward", rewards(prompts, texts).tolist())
        for low, high in LENGTHS if source == run.model else ():
            chosen = [text for text, length in zip(texts, lengths, strict=True) if low <= length < high]
            if len(chosen) > 1:
                print_detection(f"{low} tokens or more, under {high}", chosen, detector)


if __name__ == "__main__":
    main()
