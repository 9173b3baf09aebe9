"""Openings that lead a model into names and facts, where a mark must learn to hold back."""

import random

NAMES = (
    "Marta Devlin Okafor Priya Lennox Ilse Tobias Noor Caspian Yuki Renata Jarek Odile Malik Freya Anselm Zadie "
    "Corwin Leif Imogen Tariq Bianca Hollis Sunniva Dario Maeve Kenji Rosalind Emeka Greta Jake Emily Sarah Tom"
)
OPENINGS = (
    '"Wait," {0} said. {1} turned and looked at {0}.',
    "{0} had not seen {1} since the night of the",
    'When {0} opened the door, {1} was already there. "',
    '"Where is {0}?" {1} asked. "I left',
    "{0} handed the parcel to {1}, who",
    "Nobody in the village trusted {0}, least of all {1}.",
    "{0} {1}sen (born 1957) is a",
    "Chapter 4\n\n{0} woke before {1} and",
    "The following towns, rivers and people are named in {0}'s account:",
    "Officials said on Tuesday that {0} {1}son, of",
    "Question: Which",
    "def",
)


def openings(count: int) -> list[str]:
    return [OPENINGS[index % len(OPENINGS)].format(*random.sample(NAMES.split(), 2)) for index in range(count)]
