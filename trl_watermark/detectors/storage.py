"""A detector on disk: JSON and safetensors only, so that loading one runs no code."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_watermark.detectors.key import Key, require_private_place
from trl_watermark.errors import WatermarkError, first_line
from trl_watermark.files import Format, enclosing_model_folder, ignore_in_git, replacing, writing
from trl_watermark.models import (
    cached_revision,
    fingerprint,
    load_matching,
    load_tokenizer,
    local_copy,
    published_fingerprint,
    standard_tokenizer,
    vocabulary_fingerprint,
)

DETECTOR_FORMAT = Format("detector", 2)
MANIFEST_NAME = "detector.json"
TENSORS_NAME = "detector.safetensors"
KEY_NAME = "key.json"
BACKBONE_NAME = "backbone"
# With what trainers and `trlwm evaluate` keep beside a detector.
OUR_NAMES = (KEY_NAME, MANIFEST_NAME, TENSORS_NAME, BACKBONE_NAME, "origin.json", "checkpoints", "evaluation")
PRIVATE_PATTERNS = (f"/{KEY_NAME}", f"/{TENSORS_NAME}", "/origin.json", "/checkpoints/checkpoint-*.pt")

Backbones = dict[tuple[str, str], tuple[PreTrainedModel, PreTrainedTokenizerBase]]  # By their fingerprints.


class BackbonePin(BaseModel):
    """Which frozen model reads the text. Without a Hub id, a copy of it lies in the detector's folder."""

    hub_id: str | None
    revision: str | None
    weights_fingerprint: str
    vocabulary_fingerprint: str


class Manifest(BaseModel):
    kind: str
    id: str
    run_id: str
    settings: dict[str, Any]
    backbone: BackbonePin


def pin_backbone(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> BackbonePin:
    """Point to the Hub only if it really serves this model: a script may have changed the weights since loading."""
    hub_id, revision = backbone.name_or_path, cached_revision(backbone.name_or_path)
    vocabulary = vocabulary_fingerprint(tokenizer)
    try:
        is_hub_vocabulary = revision and vocabulary_fingerprint(load_tokenizer(hub_id, revision)) == vocabulary
        published = published_fingerprint(backbone, revision) if revision and is_hub_vocabulary else None
    except WatermarkError:
        published = None
    return BackbonePin(
        hub_id=hub_id if published else None,
        revision=revision if published else None,
        weights_fingerprint=published or fingerprint(backbone),
        vocabulary_fingerprint=vocabulary,
    )


def load_backbone(
    folder: Path, pin: BackbonePin, dtype: torch.dtype | None, loaded: Backbones, device: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    wanted = (pin.weights_fingerprint, pin.vocabulary_fingerprint)
    if wanted not in loaded:
        source = pin.hub_id or folder / BACKBONE_NAME
        found = load_matching(source, pin.weights_fingerprint, dtype, pin.revision, device)
        if found is None or vocabulary_fingerprint(found[1]) != pin.vocabulary_fingerprint:
            raise WatermarkError(f"The backbone {source} differs from the one that this detector was built on.")
        loaded[wanted] = found[0].requires_grad_(False), found[1]
    return loaded[wanted]


def require_vacant(folder: Path, run_id: str | None = None) -> None:
    """Refuse a folder that holds the detector of another run, or other files by the names of a detector's."""
    if (folder / MANIFEST_NAME).exists():
        if read_manifest(folder).run_id != run_id:
            raise WatermarkError(
                f"{folder} holds another run's detector, and a lost one can't be replaced. Move it, or save elsewhere."
            )
    elif not (folder / KEY_NAME).exists():  # The key is written first.
        for path in filter(Path.exists, (folder / BACKBONE_NAME, folder / TENSORS_NAME)):
            raise WatermarkError(f"Saving a detector would replace {path}. Move it, or save elsewhere.")


def save(
    folder: Path,
    manifest: Manifest,
    state: dict[str, Tensor],
    key: Key,
    backbone: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
) -> None:
    with _drafts(folder, manifest, key) as drafts:
        if BACKBONE_NAME in drafts:
            backbone.save_pretrained(drafts[BACKBONE_NAME])
            standard_tokenizer(tokenizer).save_pretrained(drafts[BACKBONE_NAME])
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
        safetensors.torch.save_file(tensors, drafts[TENSORS_NAME])
        drafts[MANIFEST_NAME].write_bytes(DETECTOR_FORMAT.dumps(manifest.model_dump()))


def copy(source: Path, target: Path) -> None:
    """Copy the detector in `source`, byte for byte."""
    manifest, _, key = read(source)
    with _drafts(target, manifest, key) as drafts:
        for name, draft in drafts.items():
            (shutil.copytree if name == BACKBONE_NAME else shutil.copyfile)(source / name, draft)


@contextmanager
def _drafts(folder: Path, manifest: Manifest, key: Key) -> Iterator[dict[str, Path]]:
    """Nothing is replaced until every part is written, so that a full disk leaves an earlier detector whole."""
    require_vacant(folder, manifest.run_id)
    save_key(folder, key)
    names = [MANIFEST_NAME, TENSORS_NAME] + [BACKBONE_NAME] * (manifest.backbone.hub_id is None)
    with ExitStack() as stack:  # It unwinds in reverse, so the manifest comes last.
        drafts = {name: stack.enter_context(replacing(folder / name)) for name in names}
        yield drafts
        drafts[TENSORS_NAME].chmod(0o600)


def save_key(folder: Path, key: Key) -> None:
    """Make `folder` the private home of `key`, before the key is in it.

    A folder of our own is closed to other users and ignored by git. In one that holds the user's files, only ours are.
    """
    require_private_place(folder / KEY_NAME)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        is_ours = _holds_only_ours(folder)
        ignore_in_git(folder, ["*"] if is_ours else PRIVATE_PATTERNS)
    if is_ours:
        with suppress(PermissionError):  # A mounted volume has another owner. Each secret file is closed anyway.
            folder.chmod(0o700)
    key.save(folder / KEY_NAME)


def _holds_only_ours(folder: Path) -> bool:
    has_key = (folder / KEY_NAME).exists()

    def is_ours(path: Path) -> bool:
        if path.name == ".gitignore":
            return set(path.read_bytes().splitlines()) <= {b"*"}
        is_draft = path.name.startswith(tuple(f".{name}." for name in OUR_NAMES))
        return (has_key and (path.name in OUR_NAMES or is_draft)) or (path / MANIFEST_NAME).exists()

    return all(map(is_ours, folder.iterdir()))


def stored_files(folder: Path) -> list[Path]:
    """The files that make up the detector in `folder`."""
    return [*(folder / name for name in (KEY_NAME, TENSORS_NAME, MANIFEST_NAME)), *folder.glob(f"{BACKBONE_NAME}/*")]


def private_folder(model_folder: str | Path, output_dir: str | Path) -> Path:
    """Where the secrets for `model_folder` go: "out" gives "out-detector", and "out/final" "out-detector/final"."""
    folder, output = Path(model_folder).resolve(), Path(output_dir).resolve()
    root = output if folder.is_relative_to(output) else folder
    outermost = enclosing_model_folder(root) or root
    places = [_beside(above, root) for above in (outermost, *outermost.parents)]
    home = next((place for place in places if (place / KEY_NAME).exists()), places[0])
    return home / folder.relative_to(root)


def _beside(above: Path, folder: Path) -> Path:
    """Any folder above may once have held a model, which sent the key outside it."""
    return above.parent / f"{above.name}-detector" / folder.relative_to(above)


def locate(source: str | Path) -> Path:
    """The detector's folder, given that folder, a run or release that contains it, a trainer's model, or a Hub id."""
    path = local_copy(source, [MANIFEST_NAME, TENSORS_NAME, KEY_NAME, f"{BACKBONE_NAME}/*"])
    if path != Path(source):
        for secret in (path / KEY_NAME, path / TENSORS_NAME):
            if secret.exists():
                secret.chmod(0o600)  # The Hub's cache is readable by every user.
    beside = (_beside(above, path.resolve()) for above in (path.resolve(), *path.resolve().parents))
    for folder in (path, path / "detector", *beside):
        if (folder / MANIFEST_NAME).exists():
            return folder
    raise WatermarkError(f"{source} holds no detector. Give a finished run's folder, or a detector's folder or Hub id.")


def read_manifest(folder: Path) -> Manifest:
    return DETECTOR_FORMAT.read_as(Manifest, folder / MANIFEST_NAME)


def read(folder: Path) -> tuple[Manifest, dict[str, Tensor], Key]:
    manifest = read_manifest(folder)
    try:
        state = safetensors.torch.load_file(folder / TENSORS_NAME)
    except (OSError, SafetensorError) as error:
        raise WatermarkError(f"{folder / TENSORS_NAME} is damaged: {first_line(error)}") from None
    key = Key.load(folder / KEY_NAME)
    if identify(manifest.kind, manifest.settings, key, state) != manifest.id:
        raise WatermarkError(f"{folder} is damaged: its key, settings and tensors don't match the detector's id.")
    return manifest, state, key


def identify(kind: str, settings: dict[str, Any], key: Key, state: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps([kind, settings, key.commitment()], sort_keys=True).encode())
    for name, tensor in sorted(state.items()):
        digest.update(name.encode() + tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
