"""Our own format, written by one process."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from anyshard.formats import writer
from anyshard.formats.contents import Contents, OptimizerRecord, StoredTensor
from anyshard.formats.destination import require_room
from anyshard.formats.storage import Location


def write_native(contents: Contents, folder: Location) -> None:
    save_id, names = writer.new_save_id(), contents.first_names()
    share = writer.Share(save_id, 0)
    for name in dict.fromkeys(names.values()):
        share.index["tensors"][name] = share.add_range(name, contents.tensors[name].shape, 0, contents.tensors[name])
    share.index.update(
        names=names,
        omitted=contents.omitted,
        module_state=share.encode(contents.module_state, "module_state"),
        optimizers={key: _optimizer_entry(share, record, key) for key, record in contents.optimizers.items()},
        extras=[share.encode(extra, "extra") for extra in contents.extras],
    )
    if contents.versions or contents.metadata:
        share.index.update(versions=share.encode(contents.versions, "_metadata"), metadata=contents.metadata)
    # With no versions at all, a save of ours counts as current.
    unknown: dict[str, Any] = {} if contents.versions or contents.has_current_versions else {"": {}}
    share.index["modules"] = {"versions": contents.own_versions or unknown, "raw": contents.is_raw}
    writer.prepare(folder)
    require_room(folder, share.nbytes)
    try:
        share.write(folder)
        if isinstance(folder, Path):
            writer.commit(folder, save_id, 1)
    except BaseException:
        writer.clear_debris(folder)
        raise
    if not isinstance(folder, Path):  # an upload that reports an error may still arrive, so its files must stay
        writer.commit(folder, save_id, 1)


def _optimizer_entry(share: writer.Share, record: OptimizerRecord, key: str) -> dict[str, Any]:
    where, states = f"optimizer[{key!r}]" if key else "optimizer", {}
    for name, state in record.state.items():
        stored = {field: value for field, value in state.items() if isinstance(value, StoredTensor)}
        states[name] = {
            "values": share.encode({field: state[field] for field in state if field not in stored}, where),
            "tensors": {
                field: share.add_range(f"{where}/{name}/{field}", value.shape, 0, value)
                for field, value in stored.items()
            },
        }
    return {"class": record.class_path, "groups": share.encode(record.groups, f"{where}.param_groups"), "state": states}
