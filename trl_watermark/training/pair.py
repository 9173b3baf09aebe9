"""A trainer's policy and its mark, from before the first step until the mark is in the weights for good."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel, Trainer

from trl_watermark.models import frozen_copy
from trl_watermark.training.marks import Mark
from trl_watermark.training.patches import Snapshot
from trl_watermark.training.processes import WholePolicy, from_main, park
from trl_watermark.training.vault import Vault


@dataclass
class Pair:
    trainer: Trainer
    mark: Mark
    vault: Vault
    base: PreTrainedModel | None  # What the policy's adapter is loaded onto, if it has one.

    def __post_init__(self) -> None:
        self.mark.require_room_in(self.trainer.model)
        self.whole_policy = WholePolicy(self.trainer.model, self.trainer.accelerator)
        self.has_begun = False
        self._before_begin: Snapshot | None = None
        self._before_finish: Snapshot | None = None
        self._finished: Any = None
        self._unpark: Callable[[], None] = lambda: None

    def prepare(self) -> None:
        """Start a new run, or go on with a policy that has been trained once."""
        self._unfinish()
        if not self.has_begun:
            from_main(lambda: self.vault.claim(self.mark.detector))
            self.mark.prepare(self.trainer.model)

    def rewind(self) -> None:
        """Make the policy as it was built, for a checkpoint to be loaded into it."""
        self._unfinish()
        self._unpark()
        if self._before_begin is not None:
            self._before_begin.restore()
        self._before_begin = Snapshot(self.trainer.model) if self.base is not None else None
        self.has_begun = False

    def begin(self) -> None:
        """The last thing before `Trainer` takes the policy."""
        policy = self.trainer.model
        if not self.has_begun:
            if self.base is not None:  # A whole model's checkpoint replaces all that the mark changes.
                self._before_begin = self._before_begin or Snapshot(policy)
            self.mark.begin(policy)
            self.whole_policy.copy_before_sharding()
        self.has_begun = True
        if not self.mark.is_trained_with:
            self._unpark()
            idle = [self.mark.reference, self.mark.detector.backbone, self.base, self.whole_policy.copy]
            in_use = [] if self.whole_policy.is_sharded else [policy, getattr(self.trainer, "ref_model", None)]
            self._unpark = park(idle, in_use)

    def finish(self) -> None:
        """Mark the trained policy itself, or where that is sharded a whole copy."""
        if self.whole_policy.is_sharded:
            self._finished = self.marked_policy()
        else:
            self._unpark()
            self._before_finish = Snapshot(self.trainer.model)
            self.mark.finish(self.trainer.model, self.base)
            self._finished = self.trainer.model

    def marked_policy(self) -> Any:
        """What to save. Before training has ended, that is a copy which is marked for the occasion."""
        if self._finished is not None:
            return self._finished
        if not self.has_begun:
            return self.whole_policy()
        self._unpark()
        copy = frozen_copy(self.whole_policy(), share_weights=True)
        self.mark.finish(copy, self.base)
        return copy

    @contextmanager
    def as_trained(self) -> Iterator[None]:
        """Undo `finish` while the block lasts."""
        finished = Snapshot(self.trainer.model) if self._before_finish else None
        if self._before_finish is not None:
            self._before_finish.restore()
        try:
            yield
        finally:
            if finished is not None:
                finished.restore()

    def _unfinish(self) -> None:
        if self._before_finish is not None:
            self._before_finish.restore()
        self._before_finish = self._finished = None
