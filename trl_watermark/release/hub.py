"""Publishing to the Hugging Face Hub, one commit to a repository, so that none is ever half-published."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from httpx2 import TransportError
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import parse_ratelimit_headers

from trl_watermark.detectors import storage
from trl_watermark.errors import WatermarkError, first_line
from trl_watermark.release.card import CARD_NAME, DetectorCard

logger = logging.getLogger(__name__)

RETRY_SECONDS = (2, 8, 30)
MAX_WAIT_SECONDS = 600
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
CAUSES = {
    401: "the Hub didn't accept your token. Run `hf auth login`",
    403: "your token may not write there",
    429: "the Hub is limiting your requests. Wait a little",
}
# Weights and adapters of an earlier upload, which loaders could take in place of the release's.
STALE_SUFFIXES = (".safetensors", ".safetensors.index.json", ".bin", ".bin.index.json", "adapter_config.json")


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except WatermarkError:
        raise
    except Exception as error:  # The client raises its own errors, its transport's, and bare RuntimeErrors.
        cause = _cause(error)
        reason = CAUSES.get(_status(cause)) or f"the request failed ({type(cause).__name__}: {first_line(cause)})"
        raise WatermarkError(f"Can't publish to {repo}: {reason}. The same command is safe to run again.") from error


def _cause(error: Exception) -> BaseException:
    return error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error


def _status(error: BaseException) -> int:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else 0


def _is_transient(error: BaseException) -> bool:
    """Xet's native client raises Python's own ConnectionError and TimeoutError."""
    return isinstance(error, TransportError | ConnectionError | TimeoutError) or _status(error) in TRANSIENT_STATUSES


def _asked_wait(error: BaseException) -> int:
    """The seconds for which the Hub asks to be left alone. The client heeds them in its own retries."""
    if not isinstance(error, HfHubHTTPError):
        return 0
    limit = parse_ratelimit_headers(error.response.headers)
    if _status(error) == 429 and limit and not limit.remaining:
        return limit.reset_in_seconds + 1  # It may have been rounded down.
    stated = error.response.headers.get("Retry-After", "").strip()
    return int(stated) if stated.isdecimal() else 0


@dataclass(frozen=True)
class Hub:
    """The Hub, as one logged-in user."""

    token: str | None

    @classmethod
    def logged_in(cls, token: str | None = None) -> "Hub":
        token = token or get_token()
        if not token:
            raise WatermarkError("You aren't logged in to the Hub. Run `hf auth login`, or set HF_TOKEN.")
        return cls(token)

    def __repr__(self) -> str:
        return "Hub()"

    @property
    def api(self) -> HfApi:
        return HfApi(token=self.token)

    def contents(self, repo: str, revision: str | None = None) -> tuple[set[str], bool | None]:
        """A repository's files and whether it is private. Nothing and None if it doesn't exist."""
        with hub_errors(repo):
            try:
                info = self.api.model_info(repo, revision=revision)
            except RepositoryNotFoundError:
                return set(), None
        return {file.rfilename for file in info.siblings or []} - {".gitattributes"}, bool(info.private)

    def download(self, repo: str, names: Iterable[str], folder: Path, revision: str | None = None) -> Path:
        with hub_errors(repo):
            for name in names:
                self.api.hf_hub_download(repo, name, revision=revision, local_dir=folder)
        return folder

    def card(self, repo: str, revision: str | None = None) -> DetectorCard:
        with TemporaryDirectory() as folder:
            return DetectorCard.load(self.download(repo, [CARD_NAME], Path(folder), revision) / CARD_NAME)

    def check_detector_repo(self, repo: str, detector_id: str, may_be_public: bool) -> None:
        files, is_private = self.contents(repo)
        if is_private is False and not may_be_public:
            raise WatermarkError(f"{repo} is public, and the detector holds the key. Name a private or new repository.")
        if is_private and may_be_public:
            raise WatermarkError(f"{repo} is private, and the card would call it public. Name a public or new one.")
        if storage.MANIFEST_NAME in files:
            with TemporaryDirectory() as folder:
                if storage.read_manifest(self.download(repo, [storage.MANIFEST_NAME], Path(folder))).id == detector_id:
                    return
        if files - {"README.md"}:
            raise WatermarkError(f"{repo} holds other files. A detector needs a repository of its own.")

    def create(self, repo: str, private: bool | None) -> str:
        """The repository's full id. `private` has no effect on one that exists."""
        with hub_errors(repo):
            return self.api.create_repo(repo, private=private, exist_ok=True).repo_id

    def commit(self, repo: str, files: Mapping[str, Path], message: str, revision: str | None = None) -> None:
        """Tried again after a passing failure. The client skips files that are there, so nothing is sent twice."""
        with hub_errors(repo):
            for seconds in (*RETRY_SECONDS, None):
                try:
                    return self._commit_once(repo, files, message, revision)
                except Exception as error:
                    asked = _asked_wait(_cause(error))
                    if seconds is None or asked > MAX_WAIT_SECONDS or not _is_transient(_cause(error)):
                        raise
                    wait = max(seconds, asked)
                    logger.warning("The upload to %s failed. Trying again in %d s.", repo, wait)
                    time.sleep(wait)

    def _commit_once(self, repo: str, files: Mapping[str, Path], message: str, revision: str | None) -> None:
        """The client changes its operations as it goes, so each attempt needs new ones."""
        present = {file.rfilename for file in self.api.model_info(repo, revision=revision).siblings or []}
        deletions = [CommitOperationDelete(name) for name in present - set(files) if name.endswith(STALE_SUFFIXES)]
        additions = [CommitOperationAdd(name, path) for name, path in files.items()]
        # Otherwise the client silently leaves out whatever the repository's own .gitignore matches.
        self.api.preupload_lfs_files(repo, additions, revision=revision, free_memory=False, gitignore_content="")
        self.api.create_commit(repo, [*additions, *deletions], commit_message=message, revision=revision)
