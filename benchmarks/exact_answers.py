"""Requests whose answers a program can mark: sums, JSON and short Python functions."""

import ast
import json
import random
import re
from collections.abc import Callable

THINGS = ("cat", "city", "book", "car", "film", "planet", "song", "tree")
FIELDS = ("name and age", "name and size", "title and year", "name, kind and colour")
JOBS = (
    "adds two numbers",
    "reverses a string",
    "finds the largest item of a list",
    "counts the vowels in a word",
    "squares a number",
    "tells whether a number is even",
    "joins a list of words with spaces",
    "converts Celsius to Fahrenheit",
)

type Request = tuple[str, Callable[[str], bool]]


def _sum(first: int, second: int) -> Request:
    return f"What is {first} + {second}?", lambda answer: str(first + second) in re.findall(r"\d+", answer)


def _parses(parse: Callable[[str], object], pattern: str) -> Callable[[str], bool]:
    def check(answer: str) -> bool:
        found = re.search(pattern, answer, re.DOTALL)
        try:
            return found is not None and parse(found[0]) is not None
        except (SyntaxError, ValueError):
            return False

    return check


def requests() -> dict[str, tuple[list[Request], int]]:
    """For each kind, 32 requests, and the tokens that an answer needs."""
    rng, is_json, is_python = random.Random(0), _parses(json.loads, r"\{.*\}"), _parses(ast.parse, r"def .*?(?=```|$)")
    objects = [f"Give only a JSON object for a {thing}, with its {fields}." for thing in THINGS for fields in FIELDS]
    functions = [f"Write a short Python function that {job}. Give only the code." for job in JOBS] * 4
    return {
        "sums that are right": ([_sum(rng.randrange(11, 99), rng.randrange(11, 99)) for _ in range(32)], 24),
        "JSON that parses": ([(text, is_json) for text in objects], 64),
        "Python that parses": ([(text, is_python) for text in functions], 80),
    }
