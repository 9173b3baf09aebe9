"""Built-in requests of the kinds that people put to a chat model: wordings crossed with the topics that suit them."""

import random
from importlib.resources import files
from typing import Literal

import yaml

QUESTIONS_NAME = "built-in questions"
WORDINGS_PER_TOPIC = 6
HELD_OUT_EVERY = 3


def built_in_questions(split: Literal["train", "held_out"] | None = None) -> list[str]:
    """Distinct requests in a fixed, shuffled order: all, or one split's. No topic is in both splits."""
    kinds = yaml.safe_load(files(__package__).joinpath("questions.yaml").read_text(encoding="utf-8"))
    generator = random.Random(0)
    questions = []
    for kind in kinds.values():
        wordings = kind["wordings"]
        for index, topic in enumerate(kind["topics"].strip().replace("\n", " ").split(" | ")):
            topic_split = "held_out" if index % HELD_OUT_EVERY == 0 else "train"
            chosen = generator.sample(wordings, min(WORDINGS_PER_TOPIC, len(wordings)))
            questions += [(topic_split, wording.format(*topic.split(" / "))) for wording in chosen]
    generator.shuffle(questions)
    return [text[0].upper() + text[1:] for topic_split, text in questions if split in (None, topic_split)]
