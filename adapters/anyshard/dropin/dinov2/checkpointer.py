"""DINOv2's fvcore checkpointer, writing checkpoints that load at any rank count."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import torch
from fvcore.common.checkpoint import Checkpointer  # type: ignore[import-not-found, import-untyped]

from anyshard.dropin.dinov2 import container
from anyshard.errors import ShardingError
from anyshard.formats import writer
from anyshard.formats.manifest import MANIFEST
from anyshard.patching import require_names
from anyshard.ranks.rollcall import RollCall

require_names(Checkpointer, "_load_file")

_TAG = "last_checkpoint"
# DINOv2 tags after a barrier, so the save that any one rank names is complete.
_OLD_TAG = "last_checkpoint.rank_0"
_OLD_FILE = re.compile(r".*\.rank_[0-9]+\.pth", re.IGNORECASE)


class FSDPCheckpointer(Checkpointer):  # type: ignore[misc]
    """Each checkpoint is a folder in `save_dir`. Call `save`, `load` and `tag_last_checkpoint` on all ranks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # PeriodicCheckpointer has every rank remove an old checkpoint, as one file.
        self._remove_file, self.path_manager.rm = self.path_manager.rm, self._remove

    @property
    def _roll_call(self) -> RollCall:
        return next(iter(container.parts_of(self.model).values())).topology.roll_call

    def _optimizers(self, keys: Any) -> dict[str, Any]:
        return {key: self.checkpointables[key] for key in keys if hasattr(self.checkpointables[key], "param_groups")}

    def save(self, name: str, **kwargs: Any) -> None:
        """The checkpoint becomes the last one only once all of it is on the disk."""
        if not self.save_dir or not any(self._roll_call.exchange("save()", bool(self.save_to_disk))):
            return
        if Path(name).name != name or name in ("", "..", _TAG):
            raise ShardingError(f"{name!r} cannot name a checkpoint in save_dir. Pass a name such as 'model_final'.")
        optimizers = self._optimizers(self.checkpointables)
        others = {key: each.state_dict() for key, each in self.checkpointables.items() if key not in optimizers}
        folder = Path(self.save_dir, name)
        self.logger.info("Saving checkpoint to %s", folder)
        container.save(self.model, folder, self._as_saved(optimizers), others | kwargs)
        self.tag_last_checkpoint(name)

    def _as_saved(self, optimizers: dict[str, Any]) -> Any:
        is_alone = len(self._optimizers(self.checkpointables)) == 1
        return next(iter(optimizers.values()), None) if is_alone else optimizers

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """`path` is one of these folders, any `rank_N.pth` file of an old run, or a plain fvcore checkpoint."""
        if not path or not (os.path.isdir(path) or _OLD_FILE.fullmatch(os.fspath(path))):
            return super().load(os.fspath(path or ""), checkpointables)  # type: ignore[no-any-return]
        self.logger.info("Loading checkpoint from %s", path)
        keys = list(self.checkpointables if checkpointables is None else checkpointables)
        extra = dict(container.load(self.model, Path(path), self._as_saved(self._optimizers(keys))) or {})
        for key in keys:
            if key in extra:
                self.checkpointables[key].load_state_dict(extra.pop(key))
        return extra

    def _load_file(self, f: str) -> Any:
        return torch.load(f, map_location="cpu", weights_only=True)

    def has_checkpoint(self) -> bool:
        return bool(self.get_checkpoint_file())

    def get_checkpoint_file(self) -> str:
        """The last checkpoint, or else that of an old run in the same folder. Without either, ''."""
        for tag in (Path(self.save_dir, _TAG), Path(self.save_dir, _OLD_TAG)):
            if tag.exists():
                name = tag.read_text("utf-8-sig").strip()
                if not name:
                    raise ShardingError(f"{str(tag)!r} is empty. Write the name of the checkpoint to resume into it.")
                return os.path.join(self.save_dir, name)
        return ""

    def get_all_checkpoint_files(self) -> list[str]:
        found = [manifest.parent for manifest in Path(self.save_dir).glob(f"*/{MANIFEST}")]
        return sorted(map(str, [*found, *Path(self.save_dir).glob("*.rank_0.pth")]))

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        roll_call = self._roll_call
        with roll_call.sharing_errors("tag_last_checkpoint()"):
            if roll_call.rank == 0:
                draft = Path(self.save_dir, f"{_TAG}.new")
                with draft.open("w", encoding="utf-8") as file:
                    file.write(last_filename_basename)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(Path(self.save_dir, _TAG))

    def _remove(self, path: str, **options: Any) -> None:
        if Path(path).is_file():
            self._remove_file(path, **options)
        elif self._roll_call.rank == 0:
            writer.remove(Path(path))
