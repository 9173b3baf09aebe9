"""A release from start to end: check the destinations, export, and deliver."""

import logging
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import get_token

from trl_watermark.detectors import storage
from trl_watermark.detectors.key import require_private_place
from trl_watermark.errors import WatermarkError
from trl_watermark.evaluation.subject import Subject
from trl_watermark.files import replacing, workspace_beside
from trl_watermark.release.card import CARD_NAME
from trl_watermark.release.export import CARD_FILES, CardOptions, export, file_hashes, model_files
from trl_watermark.release.hub import Hub
from trl_watermark.release.inheritance import inherit, is_publishers_file
from trl_watermark.release.leaks import require_no_leak

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    """Where a release goes: a `folder` or a `repo`, and for the detector perhaps a repository of its own."""

    folder: Path | None = None
    repo: str | None = None
    revision: str | None = None
    private: bool | None = None
    detector_repo: str | None = None
    publish_detector: bool = False
    overwrite: bool = False
    message: str = "Release watermarked weights"
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.publish_detector and not self.detector_repo:
            raise WatermarkError("--publish-detector needs --detector-repo.")
        for repo in filter(None, (self.repo, self.detector_repo)):
            # Creating a repository adds the user's name and looking one up doesn't, so the checks would miss it.
            if "/" not in repo:
                raise WatermarkError(f"Name the repository with its owner, as in OWNER/{repo}.")
        if self.repo and self.detector_repo and self.repo.lower() == self.detector_repo.lower():
            raise WatermarkError("The detector holds the key, so it can't share the model's repository.")


def plan(subject: Subject, options: CardOptions, to: Destination) -> list[tuple[str, str]]:
    """Each file's destination, and who will be able to read it."""
    model_place = to.repo or (to.folder and to.folder / "model")
    inherited = inherit(subject.model, subject.starting_model_name, to.folder and to.folder / "model", options.readme)
    rows = [
        (f"{model_place}/{name}", "public") for name in (*model_files(subject.model), *inherited.files, *CARD_FILES)
    ]
    detector_places = {
        to.folder and str(to.folder / "detector"): "private",
        to.detector_repo: "PUBLIC" if to.publish_detector else "private",
    }
    names = _detector_files(subject.detector)
    return rows + [(f"{place}/{name}", access) for place, access in detector_places.items() if place for name in names]


def publish(subject: Subject, options: CardOptions, to: Destination) -> None:
    manifest, _, key = storage.read(subject.detector)
    hub = Hub.logged_in(to.token) if to.repo or to.detector_repo else Hub(None)
    if to.folder:
        _check_folder(to.folder, subject, manifest.run_id, to.overwrite)
    if to.detector_repo:
        hub.check_detector_repo(to.detector_repo, manifest.id, to.publish_detector)
    if to.repo and _is_published(hub, to.repo, to, subject, manifest.id):
        logger.info("%s already holds this release. Its cards are left as they are.", to.repo)
        _send_detector(hub, subject, to, manifest.id)
        return

    with workspace_beside(to.folder / "model" if to.folder else subject.model) as workspace:
        public, present = workspace / "model", _publishers_files(hub, to, workspace / "present")
        inherited = inherit(subject.model, subject.starting_model_name, present, options.readme)
        export(subject, inherited, options, to.detector_repo if to.publish_detector else None, public)
        local = [workspace, subject.model.parent, subject.detector, Path.cwd(), Path.home()]
        if subject.starting_model_name and Path(subject.starting_model_name).is_dir():
            local.append(Path(subject.starting_model_name))
        require_no_leak(public, key, hub.token or get_token(), local)
        # The detector goes first: weights that are public without it could never be checked.
        _send_detector(hub, subject, to, manifest.id)
        if to.folder:
            _check_folder(to.folder, subject, manifest.run_id, to.overwrite)
            storage.copy(subject.detector, to.folder / "detector")
            with replacing(to.folder / "model") as draft:
                shutil.move(public, draft)
        if to.repo:
            files = {name: public / name for name in (*model_files(public), *inherited.files, *CARD_FILES)}
            hub.commit(hub.create(to.repo, to.private), files, to.message, to.revision)


def _publishers_files(hub: Hub, to: Destination, scratch: Path) -> Path | None:
    """A folder with the README and licences that the destination holds now."""
    if to.repo is None:
        return to.folder and to.folder / "model"
    return hub.download(
        to.repo, filter(is_publishers_file, hub.contents(to.repo, to.revision)[0]), scratch, to.revision
    )


def _check_folder(folder: Path, subject: Subject, run_id: str, overwrite: bool) -> None:
    model = (folder / "model").resolve()
    if any(path.resolve().is_relative_to(model) for path in (subject.model, subject.detector)):
        raise WatermarkError(f"Releasing to {folder} would replace the run's own files. Choose another folder.")
    require_private_place(folder / "detector")
    storage.require_vacant(folder / "detector", run_id)
    if model.exists() and not overwrite:
        raise WatermarkError(f"{folder / 'model'} exists. Choose another folder, or add --overwrite.")
    if next(model.rglob(storage.KEY_NAME), None):
        raise WatermarkError(f"{folder / 'model'} holds a key, and a lost key can't be replaced. Move it first.")


def _is_published(hub: Hub, repo: str, to: Destination, subject: Subject, detector_id: str) -> bool:
    """Whether `repo` has these very weights, as it may after a commit whose reply was lost."""
    files, is_private = hub.contents(repo, to.revision)
    if to.private and is_private is False:
        raise WatermarkError(f"{repo} exists and is public, so the release would not be private.")
    if storage.KEY_NAME in files:
        raise WatermarkError(f"{repo} holds a key, so it can't also hold a model.")
    if to.overwrite or all(name == ".gitignore" or is_publishers_file(name) for name in files):
        return False
    card = hub.card(repo, to.revision) if CARD_NAME in files else None
    if card is None or card.detector.id != detector_id or not file_hashes(subject.model).items() <= card.files.items():
        raise WatermarkError(f"{repo} already holds other files. Choose another repository, or add --overwrite.")
    return True


def _send_detector(hub: Hub, subject: Subject, to: Destination, detector_id: str) -> None:
    if to.detector_repo:
        repo = hub.create(to.detector_repo, private=not to.publish_detector)
        hub.check_detector_repo(repo, detector_id, to.publish_detector)  # Again: it may have changed meanwhile.
        hub.commit(repo, _detector_files(subject.detector), "Add the watermark detector")


def _detector_files(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in storage.stored_files(folder)}
