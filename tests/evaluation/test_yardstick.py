"""Accuracy, fluency and variety, each against a plain calculation."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import one_hot

from trl_watermark import WatermarkError
from trl_watermark.evaluation import rare_words
from trl_watermark.evaluation.quality import by_token, log_perplexities, repetition, variety
from trl_watermark.evaluation.tasks import load_tasks, task_changes, task_outcomes
from trl_watermark.evaluation.writer import CHAT, GREEDY, Writer
from trl_watermark.models import load_causal_lm


@pytest.fixture(scope="module")
def writer(base_model):
    return Writer(*load_causal_lm(base_model))


def favouring(writer, word):
    offsets = 99.0 * one_hot(torch.tensor(writer.tokenizer.encode(word)), 512)
    return replace(writer, offsets=lambda previous: offsets.expand(len(previous), -1))


def greedy(writer, context, count):
    ids = writer.tokenizer(context, return_tensors="pt").input_ids
    return writer.tokenizer.decode(writer.model.generate(ids, max_new_tokens=count, do_sample=False)[0, -count:])


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@torch.no_grad()
def test_continuations_are_scored_as_the_model_itself_would(writer):
    contexts, endings = [[5, 6], [5, 6], [7] * 30, [9, 8] * 200, [3]], [[7], [8], [4, 5, 6], [1, 2], []]
    for context, ending, (logprobs, _) in zip(contexts, endings, writer.continuations(contexts, endings), strict=True):
        ids = (context + ending)[-257:]
        plain = writer.model(torch.tensor([ids[:-1] or [0]])).logits[0].log_softmax(-1)
        expected = [plain[place - len(ending), token].item() for place, token in enumerate(ending)]
        assert logprobs.tolist() == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
def test_offsets_and_sharpening_act_before_temperature_and_top_p(writer):
    offsets = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    rival = replace(writer, sharpening=1.3, offsets=lambda previous: offsets[previous])
    logits = 1.3 * (writer.model(torch.tensor([[5, 6]])).logits[0, -1] + offsets[6])
    probabilities, order = (logits / 0.7).softmax(-1).sort(descending=True)
    kept = probabilities * (probabilities.cumsum(0) - probabilities < 0.9)
    expected = (kept / kept.sum())[order.argsort()].log()
    (samples,) = rival.samples([[5, 6]] * 32, 1, CHAT)
    assert samples.logprobs[:, 0].tolist() == pytest.approx(expected[samples.response_ids[:, 0]].tolist(), abs=1e-4)
    assert next(rival.samples([[5, 6]], 1, GREEDY)).response_ids.item() == logits.argmax()
    assert rival.continuations([[5, 6]], [[9]])[0][0].item() == pytest.approx(
        logits.log_softmax(-1)[9].item(), abs=1e-4
    )


def test_repetition_and_variety_by_hand(tokenizer):
    assert repetition("a b c a b c") == 1 / 4
    first, second = ["we the people of the world", "we the"], ["of the world we the people", "we the people"]
    assert variety(first, second, tokenizer) == [2 / 4, None]


@torch.no_grad()
def test_the_judge_reads_the_prompt_through_its_template_and_rates_only_the_answer(writer):
    def loss(context):
        ids = writer.tokenizer(f"{context} of the world", return_tensors="pt").input_ids
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 3, -100)
        return pytest.approx(writer.model(ids, labels=labels).loss.item(), abs=1e-4)

    prompts = ["the people", [{"role": "user", "content": "the people"}], "the people"]
    expected = [loss("the people"), loss("user the people we"), None]
    assert log_perplexities(writer, prompts, [" of the world", "of the world", ""]) == expected


def test_rare_words_leave_out_common_ones(writer, words):
    figure = rare_words.rare_word_change(favouring(writer, "the"), favouring(writer, words[260]), 64)
    assert figure.n > 300 and figure.before == 0 < figure.after < 0.05


def test_a_file_of_items_is_scored_by_task_and_a_rival_acts(writer, words, tmp_path):
    rows = []
    for start in range(6):
        context = " ".join(words[start : start + 4]) + " {{ 7 * 7 }}"
        likeliest, wanted = greedy(writer, context, 1), greedy(writer, context, 2)
        rows.append({"task": "cloze", "context": context, "choices": [wanted if start < 4 else "world"], "answer": 0})
        rows.append({"task": "choice", "context": context, "choices": ["world", likeliest], "answer": 1})
    tasks = load_tasks([saved(tmp_path / "items.jsonl", rows)])
    before, after = task_outcomes(writer, tasks), task_outcomes(favouring(writer, "world"), tasks)
    assert before == {"cloze": [1, 1, 1, 1, 0, 0], "choice": [1] * 6}
    assert after == {"cloze": [0, 0, 0, 0, 1, 1], "choice": [0] * 6}
    assert task_outcomes(writer, tasks, slice(3, None))["cloze"] == [1, 0, 0]
    assert [figure.value for figure in task_changes(before, after)] == pytest.approx([-2 / 3, -1 / 3, -1])


def test_a_task_of_lm_evals_own_kind_that_generates(writer, words, tmp_path):
    contexts = [" ".join(words[start : start + 4]) for start in range(2)]
    rows = [{"q": contexts[0], "a": greedy(writer, contexts[0], 3)}, {"q": contexts[1], "a": "world world world"}]
    config = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": saved(tmp_path / "rows.jsonl", rows), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "generation_kwargs": {"max_gen_toks": 3, "until": ["."]},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    tasks = load_tasks([saved(tmp_path / "own.yaml", [config])])
    assert task_outcomes(writer, tasks) == {"own": [1, 0]}
    assert task_outcomes(favouring(writer, "world"), tasks) == {"own": [0, 1]}
    config["metric_list"][0]["higher_is_better"] = False
    with pytest.raises(WatermarkError, match="no accuracy"):
        load_tasks([saved(tmp_path / "own.yaml", [config])])


@pytest.mark.parametrize(
    ("fault", "named"),
    [({"answer": 2}, "counts from 0"), ({"answer": "b"}, "answer"), ({"choices": ["a", " "]}, "choices")],
)
def test_a_bad_item_is_named_with_its_row(fault, named, tmp_path):
    item = {"context": "the", "choices": ["a", "b"], "answer": 0}
    with pytest.raises(WatermarkError, match=rf"items.jsonl:2.*{named}"):
        load_tasks([saved(tmp_path / "items.jsonl", [item, item | fault])])


def test_tasks_without_the_extra_say_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(WatermarkError, match="pip install"):
        load_tasks(["piqa"])


def test_an_answer_of_one_word_counts_as_one_token(tokenizer, words):
    texts = [" ".join(words[:count]) for count in (49, 1, 0, 50)]
    values = by_token([1.0, 9.0, None, 2.0], texts, tokenizer)
    assert values[2] is None
    assert (values[0] + values[1] + values[3]) / 3 == pytest.approx((49 + 9 + 100) / 100)
