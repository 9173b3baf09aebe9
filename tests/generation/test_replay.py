"""What a CUDA graph asks of a step, checked on a CPU. `benchmarks/gpu.py` checks the real thing."""

import pytest
import torch
from families import FAMILIES, build
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_watermark.generation.decoders import StaticDecoder, trial_drift
from trl_watermark.generation.sampler import sample

aten = torch.ops.aten
WAITS_FOR_THE_HOST = {aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default}


class Tape(TorchDispatchMode):
    """Stands in for `Replay`: after the first step no Python runs, only its operations again on the same memory."""

    def __init__(self, step):
        super().__init__()
        self.step, self.calls = step, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, (args, kwargs or {}), result))
        return result

    def __call__(self, inputs):
        if not self.calls:
            self.inputs = inputs.clone()
            with self:
                self.outputs = self.step(self.inputs)
            return self.outputs.clone()
        fresh = {id(self.inputs): inputs}
        for operation, arguments, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), arguments)
            fresh.update(zip(map(id, tree_leaves(recorded)), tree_leaves(operation(*args, **kwargs)), strict=True))
        return fresh[id(self.outputs)].clone()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_recorded_step_stays_right_without_its_python(family, monkeypatch):
    model, tapes = build(family), []
    if family.startswith(("Qwen 3.5", "Falcon-H1")):  # They have recurrent layers.
        assert not StaticDecoder.suits(model)
        return
    assert StaticDecoder.suits(model)
    monkeypatch.setattr("trl_watermark.generation.decoders.Replay", lambda step: tapes.append(Tape(step)) or tapes[-1])
    drift = trial_drift(StaticDecoder(model))
    assert not WAITS_FOR_THE_HOST & {operation for operation, *_ in tapes[0].calls}
    assert drift < 1e-6
    samples = sample(StaticDecoder(model), [list(range(1, 30)), [5, 6]], 8, [])  # Past the sliding windows.
    assert torch.allclose(samples.hidden, samples.states_in(model), atol=1e-4)
