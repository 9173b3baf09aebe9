"""A `Writer` as lm-eval sees a model. Its own wrapper would leave out a rival, and pay for every token's logits."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.writer import GREEDY, Sampling, Writer
from trl_watermark.models import context_length


class WriterLM(TemplateLM):
    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self.writer = writer

    @property
    def eot_token_id(self) -> int:
        return self.writer.tokenizer.eos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.writer.tokenizer.encode(string, add_special_tokens=add_special_tokens is not False, verbose=False)

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        _, contexts, endings = zip(*requests, strict=True)  # type: ignore[assignment]
        predictions = self.writer.continuations(contexts, endings)
        return [(logprobs.sum().item(), bool(hits.all())) for logprobs, hits in predictions]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = True) -> list[float]:
        raise WatermarkError("A task that measures perplexity has no accuracy for each item.")

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = True) -> list[str]:
        options = [normalize_gen_kwargs(request.args[1]) for request in requests]
        groups: dict[tuple[int, Sampling], list[int]] = {}
        for row, given in enumerate(options):
            sampling = Sampling(given.get("temperature", 1), given.get("top_p", 1)) if given["do_sample"] else GREEDY
            groups.setdefault((given["max_gen_toks"], sampling), []).append(row)
        answers, context = [""] * len(requests), context_length(self.writer.model)
        for (num_tokens, sampling), rows in groups.items():
            if num_tokens >= context:
                raise WatermarkError(f"A task asks for {num_tokens} tokens, and the model's context holds {context}.")
            prompts = [self.tok_encode(requests[row].args[0])[num_tokens - context :] for row in rows]
            for row, text in zip(rows, self.writer.texts(prompts, num_tokens, sampling), strict=True):
                for stop in filter(None, options[row]["until"]):
                    text = text.partition(stop)[0]
                answers[row] = text
        return answers
