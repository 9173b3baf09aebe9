"""The model card as a section of a README that the publisher wrote."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import RepoCard

from trl_watermark.errors import WatermarkError, first_line

START, END = "<!-- trl-watermark: each release rewrites this section -->", "<!-- trl-watermark: end -->"
OUR_SECTION = re.compile(f"{START}.*?{END}", re.DOTALL)
OUR_TAG = "trl-watermark"
LICENCE_FIELDS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Readme:
    metadata: dict[str, Any]
    text: str

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            content = path.read_bytes()
            card = RepoCard(content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
        except (ValueError, yaml.YAMLError) as error:
            raise WatermarkError(f"Can't read {path} as a model card in UTF-8: {first_line(error)}") from None
        return cls(card.data.to_dict(), card.text.replace("\r\n", "\n"))

    def save(self, path: Path) -> None:
        metadata = yaml.safe_dump(self.metadata, sort_keys=False, allow_unicode=True)
        path.write_text(f"---\n{metadata}---\n\n{self.text.strip()}\n", encoding="utf-8")

    @property
    def tags(self) -> list[str]:
        tags = self.metadata.get("tags") or []
        return tags if isinstance(tags, list) else [tags]

    @property
    def licence(self) -> dict[str, str]:
        return {name: self.metadata[name] for name in LICENCE_FIELDS if self.metadata.get(name)}

    @property
    def is_generated(self) -> bool:
        """TRL and PEFT leave one beside what they save. It describes an adapter, and names local paths."""
        return "generated_from_trainer" in self.tags or self.metadata.get("library_name") == "peft"

    def with_section(self, ours: "Readme") -> Self:
        """This README with `ours` at its end, or in place of an earlier release's. The licence is that of `ours`."""
        text, body = self.text, ours.text.strip()
        if OUR_TAG in self.tags and START not in text:
            # Version 0.1 wrote an opening and "Training" without markers, and their figures are now outdated.
            _, *sections = re.split(r"(?m)^(?=## )", text)
            text = "".join(section for section in sections if not section.startswith("## Training\n"))
        if OUR_SECTION.sub("", text).strip():
            body = "## Watermark\n" + re.sub(r"(?m)^#", "##", body.partition("\n")[2])
        section = f"{START}\n{body}\n{END}"
        text, count = OUR_SECTION.subn(lambda _: section, text)
        return type(self)(self._metadata_with(ours), text if count else f"{text.rstrip()}\n\n{section}")

    def _metadata_with(self, ours: "Readme") -> dict[str, Any]:
        theirs = {name: value for name, value in self.metadata.items() if name not in LICENCE_FIELDS}
        if theirs.get("library_name") == "peft":  # PEFT writes this into any README beside an adapter that it saves.
            theirs = {name: value for name, value in theirs.items() if name not in ("library_name", "base_model")}
        metadata = ours.metadata | theirs | {"tags": list(dict.fromkeys([*self.tags, *ours.tags]))}
        # The Hub reads one entry, so the publisher's results join ours.
        results = [result for entry in theirs.get("model-index", []) for result in entry.get("results", [])]
        metadata["model-index"] = [
            entry | {"results": [*filter(_is_the_publishers, results), *entry["results"]]}
            for entry in ours.metadata["model-index"]
        ]
        return metadata


def _is_the_publishers(result: dict[str, Any]) -> bool:
    return not any(str(metric.get("type")).startswith("watermark_") for metric in result.get("metrics", []))
