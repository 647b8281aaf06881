"""The one definition of the matrix. After an edit, run `python -m compat generate`."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Release:
    #: A minor release of torch. Its newest patch is installed.
    name: str
    #: The first is recorded. tox takes the first that the machine has.
    pythons: tuple[str, ...]
    #: What keeps the test dependencies in step with this torch.
    pins: tuple[str, ...]
    suite: str = "core"

    @property
    def tox_name(self) -> str:
        return "torch" + self.name.replace(".", "")


@dataclasses.dataclass(frozen=True)
class Run:
    release: str
    backend: str
    ranks: int


# Up to 2.1, torch's compiler imports pkg_resources. Up to 2.2, torch is built against NumPy 1.
_UP_TO_21 = ("numpy<2", "setuptools<70", "transformers==4.46.3")
_UP_TO_25 = ("transformers==4.57.6",)
_RECENT = ("transformers==5.27.1",)

RELEASES = {
    release.name: release
    for release in (
        Release("1.13", ("3.9", "3.10"), _UP_TO_21, "whole"),
        Release("2.0", ("3.9", "3.10", "3.11"), _UP_TO_21),
        Release("2.1", ("3.10", "3.11", "3.9"), _UP_TO_21, "whole"),
        Release("2.2", ("3.10", "3.11", "3.9"), ("numpy<2", "setuptools", *_UP_TO_25)),
        Release("2.3", ("3.10", "3.11", "3.9"), ("numpy<2", "setuptools", *_UP_TO_25)),
        Release("2.4", ("3.11", "3.12", "3.10"), ("setuptools", *_UP_TO_25), "whole"),
        Release("2.5", ("3.11", "3.12", "3.10"), ("setuptools", *_UP_TO_25)),
        Release("2.6", ("3.12", "3.13", "3.11"), _RECENT, "whole"),
        Release("2.7", ("3.12", "3.13", "3.11"), _RECENT),
        Release("2.8", ("3.12", "3.13", "3.11"), _RECENT, "whole"),
        Release("2.9", ("3.13", "3.12", "3.11"), _RECENT),
        Release("2.10", ("3.13", "3.12", "3.11"), _RECENT, "whole"),
        Release("2.11", ("3.12", "3.13", "3.11"), _RECENT),
        Release("2.12", ("3.11", "3.12", "3.13"), _RECENT),
        Release("2.13", ("3.11", "3.12", "3.13"), _RECENT, "whole"),
        Release("2.14", ("3.13", "3.12", "3.11"), _RECENT),
        Release("2.15", ("3.13", "3.12", "3.11"), _RECENT),
        Release("2.16", ("3.13", "3.12", "3.11"), _RECENT, "whole"),
    )
}

_OLD, _NEW = Run("1.13", "fairscale", 3), Run("2.16", "fsdp2", 2)
#: Who saves, and who resumes.
CROSSINGS = ((_OLD, _NEW), (_NEW, _OLD))

RESUME = "resume"
#: What the runner does, in order. Each step has one record.
STEPS = (*RELEASES, RESUME)
