"""`install()` and `uninstall()`, which serve a drop-in under the names of the library that it replaces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

from anyshard.backends import registry
from anyshard.config import ShardConfig
from anyshard.patching import Patches


def check_options(options: Mapping[str, Any]) -> None:
    """So that a mistake shows when the drop-in is installed, and not at the first model."""
    registry.find(ShardConfig(**options).backend)


class Installation:
    """Of one drop-in.

    Args:
        patch: Makes the library's own names give the drop-in. It may read `options`.
        check: Refuses bad options.
        model_patches: Those that the drop-in's models need, and make themselves. A second `install` keeps them.
        options: Where to keep the options, if code that `patch` imports must read them.
    """

    def __init__(
        self,
        patch: Callable[[Patches], None],
        check: Callable[[Mapping[str, Any]], None] = check_options,
        model_patches: Patches | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self._patch = patch
        self._check = check
        self._patches = Patches()
        self._model_patches = model_patches
        #: They override what a script's own arguments say.
        self.options = {} if options is None else options

    def install(self, backend: str = "auto", **options: Any) -> None:
        """From now on the library's own names give this drop-in, which runs with these `ShardConfig` options.

        A second call replaces the options.
        """
        options["backend"] = backend
        self._check(options)
        self._patches.undo()
        self.options.clear()
        self.options.update(options)
        self._patch(self._patches)

    def uninstall(self) -> None:
        """Put the library back as it was. The models that the drop-in has sharded stay so."""
        self.options.clear()
        self._patches.undo()
        if self._model_patches is not None:
            self._model_patches.undo()
