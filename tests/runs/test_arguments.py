import pytest
from families import build
from peft import get_peft_model

from trl_watermark.runs.arguments import lora_config, training_fields
from trl_watermark.runs.recipe import Recipe


@pytest.mark.parametrize(
    ("family", "blocks"),
    [("Llama", "model.layers"), ("Falcon-H1", "model.layers"), ("Gemma 3 with vision", "model.language_model.layers")],
)
@pytest.mark.parametrize(("depth", "adapted"), [(0.5, "23"), (1, "0123")])
def test_the_adapter_covers_the_upper_blocks_that_read_text(family, blocks, depth, adapted):
    model, recipe = build(family), Recipe.resolve(None, {"lora_depth": depth}, training_fields())
    targets = get_peft_model(model, lora_config(recipe, model)).targeted_module_names
    assert {name[: len(blocks) + 2] for name in targets} == {f"{blocks}.{index}" for index in adapted}
