"""Tiny models with random weights, on a vocabulary of real words."""

import gc
import os
from types import SimpleNamespace

import pytest
import torch
from families import common_words, word_tokenizer
from hypothesis import settings
from tiny import small_trainer, texts_of, trlwm
from transformers import (
    AutoModelForCausalLM,
    BertConfig,
    BertForSequenceClassification,
    LlamaConfig,
)

from trl_watermark import Detector
from trl_watermark.detectors.key import Key

LONGEST_FILES = ("test_real_model.py", "test_processes.py")

# The tests run in two processes, and those that they start must round as they do.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)  # Started late, they would leave a core idle.


def pytest_collection_finish():
    gc.freeze()  # `Trainer` collects garbage twice a run, and would visit every object of every library each time.


def pytest_unconfigure():
    gc.unfreeze()  # Or extension modules report what was frozen as leaked.


@pytest.fixture(scope="session")
def words():
    return common_words()


@pytest.fixture(scope="session")
def tokenizer(words):
    tokenizer = word_tokenizer(words)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{% if add_generation_prompt %}we{% endif %}"
    )
    return tokenizer


def saved_model(folder, tokenizer, num_blocks=2, spread=0.1):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": num_blocks, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=512, max_position_embeddings=256, bos_token_id=None, eos_token_id=0, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=1.0 if "embed" in name else spread)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


@pytest.fixture(scope="session")
def base_model(tmp_path_factory, tokenizer):
    return saved_model(tmp_path_factory.mktemp("base"), tokenizer)


@pytest.fixture(scope="session")
def coded_model(tmp_path_factory, words):
    """Deep enough for the sequential code. One token in fifteen ends a sentence."""
    stops = [".", *(f"{first}{second}." for first in "#$%&*+" for second in "#$%&*+")]
    return saved_model(tmp_path_factory.mktemp("coded"), word_tokenizer(words[: -len(stops)] + stops), 9, 0.05)


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory, words):
    """A classifier whose token ids differ from the policy's."""
    folder = tmp_path_factory.mktemp("reward")
    torch.manual_seed(1)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=512, id2label={0: "NEGATIVE", 1: "POSITIVE"}, initializer_range=0.5, **sizes)
    BertForSequenceClassification(config).save_pretrained(folder)
    word_tokenizer(words[::-1]).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, base_model, reward_model, words):
    folder = tmp_path_factory.mktemp("recipe")
    (folder / "prompts.txt").write_text("\n".join(" ".join(words[i : i + 2 + i % 3]) for i in range(200)))
    (folder / "tiny.yaml").write_text(
        f"model: {base_model}\nreward_model: {reward_model}\ndataset: {folder / 'prompts.txt'}\n"
        "per_device_train_batch_size: 8\nmax_steps: 4\nsave_steps: 2\ncheck_texts: 32\nlearning_rate: 1e-3\n"
        "detector_settings: {num_fit_texts: 32}\n"
    )
    return folder / "tiny.yaml"


@pytest.fixture(scope="session")
def run(tmp_path_factory, recipe):
    """A finished `trlwm align`. Tests that change it take a copy."""
    folder = tmp_path_factory.mktemp("aligned") / "run"
    Key(b"fixed, so that the tests repeat.").save(folder.parent / "run.key")
    assert trlwm("align", "--recipe", recipe, "--key-file", folder.parent / "run.key", "--output", folder) == 0
    return folder


@pytest.fixture(scope="session")
def detector(run):
    return Detector.from_pretrained(run)


@pytest.fixture
def trainer_for(tmp_path, base_model, tokenizer, words):
    return lambda **options: small_trainer(tmp_path, base_model, tokenizer, words, **options)


@pytest.fixture(scope="session")
def document(run, base_model):
    """A marked passage inside a long unmarked text."""
    unmarked = " ".join(texts_of(base_model, 16)).split()
    before, marked = " ".join(unmarked[:700]) + "\n\n", " ".join(" ".join(texts_of(run / "model", 8)).split()[:500])
    text = f"{before}{marked}\n\n{' '.join(unmarked[700:1400])}"
    return SimpleNamespace(text=text, start=len(before), end=len(before) + len(marked))


@pytest.fixture
def strong_recipe(recipe, tmp_path):
    """For runs with a key of their own, whose small check must pass whatever that key is."""
    (tmp_path / "strong.yaml").write_text(recipe.read_text() + "kl_budget: 0.4\n")
    return tmp_path / "strong.yaml"
