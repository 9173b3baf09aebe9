import pytest
import torch
from families import build

from trl_watermark.models import last_hidden_states
from trl_watermark.models.reading import shared_states_of

OPENING = list(range(10, 30))
SEQUENCES = [[*OPENING, *rest] for rest in ([3, 4], [5], [3, 4, 6, 7], [3], [5], [8, 9, 9, 9, 9, 9])]


@pytest.mark.parametrize(("family", "tokens_read"), [("Llama", 19 + 3 * 7), ("Falcon-H1", 3 * 26), ("Mistral", 3 * 26)])
@torch.no_grad()
def test_what_sequences_share_is_read_once_and_changes_no_state(family, tokens_read):
    model, counts = build(family, depth=2), []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: counts.append(given[0].numel())):
        states = dict(shared_states_of(model, SEQUENCES))
    assert sum(counts) == tokens_read
    for index, sequence in enumerate(SEQUENCES):
        ids = torch.tensor([sequence])
        assert torch.allclose(states[index], last_hidden_states(model, ids, torch.ones_like(ids))[0], atol=1e-4)
