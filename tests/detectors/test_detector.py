import json
import random
import shutil
import stat

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest, norm, wilcoxon
from tiny import TEST_KEY, texts_of

from trl_watermark import Detector, WatermarkError
from trl_watermark.detectors.key import Key
from trl_watermark.detectors.keyed.tally import Tally
from trl_watermark.detectors.text.cleaning import normalize
from trl_watermark.detectors.text.reading import windows_of
from trl_watermark.detectors.text.tokens import fresh_tokens
from trl_watermark.models import last_hidden_states


@pytest.fixture(scope="module")
def marked(run):
    return [text for text in texts_of(run / "model") if len(text.split()) > 100]


@pytest.mark.parametrize("kind", ["sampled", "repeated", "long"])
def test_p_values_are_uniform_over_keys_before_the_margin_and_conservative_after(detector, base_model, words, kind):
    texts = {"sampled": texts_of(base_model)[0], "repeated": " ".join(words[:30] * 20), "long": " ".join(words * 3)}
    (tally,) = detector.tallies([texts[kind]])
    scores = tally.scores(torch.stack([Key(i.to_bytes(32)).gaussian(*tally.total.shape) for i in range(2000)]))
    assert kstest(norm.sf(scores), "uniform").pvalue > 1e-4
    assert (tally.p_values(scores).numpy() >= norm.sf(scores))[scores > 0].all()


def test_one_key_flags_its_model_and_not_the_starting_one(detector, marked, base_model):
    assert sum(result.is_watermarked for result in detector.detect(marked, fpr=0.01)) > 0.7 * len(marked)
    assert sum(result.is_watermarked for result in detector.detect(texts_of(base_model, 100), fpr=0.01)) <= 5


@given(seed=st.integers(0, 1000))
def test_a_score_does_not_depend_on_the_batch(detector, words, seed):
    rng = random.Random(seed)
    texts = [" ".join(rng.choices(words, k=rng.choice([0, 1, 5, 60, 300]))) for _ in range(4)]
    alone = [detector.detect([text])[0].score for text in texts]
    assert [result.score for result in detector.detect(texts)] == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("text", ["", "  \n", "we the people", "we the " * 500])
def test_short_or_repeated_text_is_too_short_to_judge(detector, text):
    (result,) = detector.detect([text], fpr=0.999)
    assert (result.verdict, result.p_value, result.is_watermarked) == ("too_short", 1.0, False)


def test_a_text_longer_than_the_context_is_read_whole(detector, marked):
    text = " ".join(marked[:8])
    (result,) = detector.detect([text])
    assert result.num_scored_tokens == len(text.split()) > 256
    assert result.is_watermarked


@given(length=st.integers(0, 200), size=st.integers(2, 40))
def test_windows_cover_each_token_once(length, size):
    windows = list(windows_of(0, length, size, size // 2))
    assert [token for window in windows for token in range(window.start, window.end)] == list(range(length))
    assert all(len(window) <= size for window in windows)


def test_repeats_count_once():
    assert fresh_tokens([1, 2, 3, 4, 1, 2, 3, 4, 5]) == [False, *[True] * 6, False, True]


def test_pasted_text_reads_like_the_original():
    pasted = "\ufeff\u201cIt\u2019s the\u00a0cafe\u0301,\r\nand\u200b more\u2026\u201d \r\n\r\nNext\r\n"
    assert normalize(pasted) == '"It\'s the caf\u00e9, and more..."\n\nNext'


def test_stop_tokens_have_no_score(detector):
    rewards = detector.token_rewards(torch.randn(4, 64))
    assert rewards[:, 0].abs().max() < 1e-4 < 0.5 < rewards.std()


def test_key_derivation_is_fixed():
    assert TEST_KEY.commitment() == "b5e60e736bf9d32eb609b4f3ad3e74e5803fc58e7257dd9050000be502247bee"
    assert TEST_KEY.gaussian(1, 3)[0].tolist() == pytest.approx([-0.578138, -2.023363, 0.707089], abs=1e-5)
    assert TEST_KEY.secret.hex() not in repr(TEST_KEY) and repr(TEST_KEY.secret) not in repr(TEST_KEY)


def test_a_key_is_private_reused_and_never_replaced(tmp_path):
    key = Key.load_or_create(tmp_path / "my.key")
    assert stat.S_IMODE((tmp_path / "my.key").stat().st_mode) == 0o600
    with pytest.raises(WatermarkError, match="another key"):
        Key.generate().save(tmp_path / "my.key")
    assert Key.load_or_create(tmp_path / "my.key") == key


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path):
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file({name: tensor * 1.5 for name, tensor in tensors.items()}, path)


DAMAGE = {
    "Upgrade": lambda folder: edit_json(folder / "detector.json", version=3),
    "match the detector's id": lambda folder: edit_tensors(folder / "detector.safetensors"),
    "safetensors is damaged": lambda folder: (folder / "detector.safetensors").write_bytes(b"cut"),
    "checksum": lambda folder: edit_json(folder / "key.json", secret="00" * 32),
    "key.json is missing": lambda folder: (folder / "key.json").unlink(),
    "differs from the one": lambda folder: edit_tensors(folder / "backbone/model.safetensors"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(run, tmp_path, message):
    folder = shutil.copytree(run / "detector", tmp_path / "detector")
    DAMAGE[message](folder)
    with pytest.raises(WatermarkError, match=message):
        Detector.from_pretrained(folder)


def test_the_margin_grows_with_length_and_sameness():
    def margin(outputs):
        tally = Tally(torch.zeros(8, 512), torch.zeros(512))
        tally.add(torch.zeros(8, 512), outputs)
        return tally.margin

    # Any two of these tokens have a dot product of 512 × 0.01, so n of them have a sameness of 0.01 n.
    assert [margin(torch.full((n, 512), 0.1)) for n in (50, 400, 5000)] == pytest.approx([1.06, 1.3, 2.0], abs=1e-3)
    assert margin(torch.eye(512) * 512**0.5) == 1.06


def with_lasting_part(run):
    """A random model's states follow the last word, so only the constant context can outlast a word after each word."""
    detector = Detector.from_pretrained(run)
    detector.state["constant_share"].fill_(0.2)
    return detector


def trained_against_filler(run, marked, sign=1):
    """A detector whose trust has seen one word put after each word, and the texts that it hasn't seen."""
    detector = with_lasting_part(run)
    detector.state["matrix"] *= sign
    random.seed(0), torch.manual_seed(0)
    filled = [text.replace(" ", f" {marked[0].split()[0]} ") for text in marked]
    for index in range(len(marked) // 2):
        detector.update_on_edits([marked[index]], [filled[index]])
    return detector, filled[len(marked) // 2 :]


def test_trust_learns_nothing_from_the_key(run, marked):
    ours, opposite = (trained_against_filler(run, marked, sign)[0].trust.state_dict() for sign in (1, -1))
    assert all(torch.equal(ours[name], opposite[name]) for name in ours)


def test_trust_learns_to_doubt_what_an_edit_added(run, marked):
    detector = with_lasting_part(run)
    trained, held_out = trained_against_filler(run, marked)
    originals = detector.tallies(marked[len(marked) // 2 :])

    def kept(judge):
        """The share of a score that outlasts the edit, on average over keys."""
        pairs = zip(originals, judge.tallies(held_out), strict=True)
        return [torch.cosine_similarity(a.total.flatten(), b.total.flatten(), dim=0).item() for a, b in pairs]

    assert wilcoxon(kept(trained), kept(detector), alternative="greater").pvalue < 1e-3


def test_training_moves_the_policys_reward_between_states_and_holds_its_strength(run, detector, marked):
    ids = torch.tensor(detector.tokenizer(marked[-1]).input_ids)[None]
    hidden = last_hidden_states(detector.backbone, ids, torch.ones_like(ids))[0]
    trained = Detector.from_pretrained(run)
    middle = next(detector.features(detector.reader.read(marked[:1])))[1].state_facts.median()
    with torch.no_grad():  # Far more than a few updates would do.
        trained.trust.state_network[0].weight.fill_(10), trained.trust.state_network[0].bias.fill_(-10 * middle)
        trained.trust.state_network[2].weight.fill_(1)
    trained.update(marked[:-1])
    ratios = trained.token_rewards(hidden).norm(dim=1) / detector.token_rewards(hidden).norm(dim=1)
    assert ratios.max() > 1.2 * ratios.min()
    assert ratios.square().mean().item() == pytest.approx(1, abs=0.1)
