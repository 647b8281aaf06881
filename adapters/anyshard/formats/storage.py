"""Where a checkpoint lies: at a local path, or at a URL that fsspec knows. The two answer the same questions."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Callable, Literal, NamedTuple, Protocol, Union, cast

from anyshard.errors import ShardingError, did_you_mean

# One letter would be a drive of Windows.
_URL = re.compile(r"\s*((?:\w+::)*[a-z][a-z0-9+._-]+):(//?)(.*?)\s*", re.IGNORECASE | re.DOTALL)
REQUEST_BYTES = 1 << 25
# Headers are read a few bytes at a time, and a request for 64 KiB takes no longer than one for those.
_BLOCK_BYTES, _BLOCKS_KEPT = 1 << 16, 256


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None


def as_location(path: str | os.PathLike[str] | Url) -> Location:
    if isinstance(path, Url):
        return path
    text = os.fspath(path) if isinstance(path, Path) or not is_url(str(path)) else str(path)
    if (match := _URL.fullmatch(text)) is None:
        return Path(text).expanduser()
    schemes, slashes, rest = match[1].lower(), match[2], match[3]
    if schemes == "file":
        return Path(rest if slashes == "//" else f"/{rest}").expanduser()
    if slashes == "/":
        raise ShardingError(
            f"{text!r} is a URL that has lost a slash, as it does in a pathlib.Path. Pass the string "
            f"'{schemes}://{rest}', or the absolute path if you mean a local folder of that name."
        )
    return _connect(f"{schemes}://{rest}", schemes.split("::"))


def _connect(text: str, schemes: list[str]) -> Url:
    shown = re.sub(r"//[^/@]*:[^/@]*@", "//", text)  # a password stays out of logs
    try:
        import fsspec

        known = {*fsspec.available_protocols(), *fsspec.registry}
        if unknown := [scheme for scheme in schemes if scheme not in known]:
            hint = did_you_mean(unknown[0], known)
            raise ShardingError(f"{shown!r} has the scheme {unknown[0]!r}, which fsspec does not know.{hint}")
        # Other ranks write too, so no listing may be remembered.
        system, path = fsspec.core.url_to_fs(text, skip_instance_cache=True, use_listings_cache=False)
    except ShardingError:
        raise
    except ImportError as error:
        repair = "Install fsspec to use URLs" if error.name == "fsspec" else str(error).rstrip(".")
        raise ShardingError(f"{shown!r} needs a package that is missing. {repair}.") from error
    except Exception as error:
        raise ShardingError(f"{shown!r} cannot be opened: {type(error).__name__}: {error}") from error
    return Url(system, path.rstrip("/"))


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """Each client has its own errors for a lost connection or missing credentials."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error


class RangeFile(io.RawIOBase):
    """A file of `size` bytes, of which `fetch(start, stop)` gives any range."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    @classmethod
    def within(cls, file: BinaryIO, start: int, size: int) -> RangeFile:
        def fetch(low: int, high: int) -> bytes:
            file.seek(start + low)
            return file.read(high - low)

        return cls(fetch, size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = min(max(offset + (0, self._at, self._size)[whence], 0), self._size)
        return self._at

    def read(self, size: int | None = -1, /) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._at + size, self._size)
        data = self._fetch(self._at, stop) if stop > self._at else b""
        self._at += len(data)
        return data

    def readinto(self, target: Any) -> int:
        done = 0
        while data := self.read(min(len(target) - done, REQUEST_BYTES)):
            target[done : done + len(data)] = data
            done += len(data)
        return done


class _Status(NamedTuple):
    st_size: int
    is_dir: bool
    #: All that the store says, such as its ETag.
    stamp: str

    @classmethod
    def of(cls, info: dict[str, Any]) -> _Status:
        return cls(info.get("size") or 0, info["type"] == "directory", repr(sorted(info.items())))


class _Seen:
    """What one reading has learnt, so that it need not ask the server again."""

    def __init__(self, system: Any) -> None:
        self.listings: dict[str, dict[str, _Status]] = {}
        self.statuses: dict[str, _Status] = {}
        self.block = functools.lru_cache(_BLOCKS_KEPT)(functools.partial(_download, system))


def _download(system: Any, path: str, start: int, stop: int) -> bytes:
    from fsspec.implementations.arrow import ArrowFSWrapper

    # For a range from byte 0, that one would open a stream that cannot seek, and then seek in it.
    options = {"seekable": True} if isinstance(system, ArrowFSWrapper) else {}
    with as_os_error():
        data: bytes = system.cat_file(path, start=start, end=stop, **options)
    if len(data) > stop - start:
        raise OSError(errno.EIO, "the server does not serve ranges of a file")
    return data


@dataclasses.dataclass
class _Store:
    """What the first upload has learnt, for the URLs that come from the same one."""

    shows_unfinished: bool | None = None


@dataclasses.dataclass(frozen=True, order=True)
class Url:
    """As much of `pathlib.Path` as checkpoints need."""

    system: Any = dataclasses.field(compare=False)
    path: str
    seen: _Seen | None = dataclasses.field(default=None, compare=False)
    store: _Store = dataclasses.field(default_factory=_Store, compare=False)

    def __str__(self) -> str:
        return str(self.system.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> Url:
        return dataclasses.replace(self, path=f"{self.path}/{name}" if self.path else name)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Url:
        return dataclasses.replace(self, path=self.path.rpartition("/")[0])

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def absolute(self) -> Url:
        return self

    resolve = absolute

    def stat(self) -> _Status:
        known = self.seen.statuses if self.seen else {}
        if self.path not in known:
            if self.seen and self.parent.path in self.seen.listings:
                raise FileNotFoundError(errno.ENOENT, "No such file")
            with as_os_error():
                known[self.path] = _Status.of(self.system.info(self.path))
        return known[self.path]

    def exists(self) -> bool:
        """fsspec's own says no when the server fails, and a save would then take a checkpoint for debris."""
        with contextlib.suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self) -> bool:
        return self.exists() and self.stat().is_dir

    def is_file(self) -> bool:
        return self.exists() and not self.stat().is_dir

    def iterdir(self) -> Iterator[Url]:
        listings = self.seen.listings if self.seen else {}
        if self.path not in listings:
            with as_os_error():
                entries = {
                    each["name"].rstrip("/"): _Status.of(each) for each in self.system.ls(self.path, detail=True)
                }
            # Some stores list an empty object under the folder's own name.
            listings[self.path] = {p.rpartition("/")[2]: status for p, status in entries.items() if p != self.path}
            if self.seen:
                self.seen.statuses.update({(self / name).path: each for name, each in listings[self.path].items()})
        return (self / name for name in listings[self.path])

    def open(self, mode: str = "rb") -> BinaryIO:
        assert mode == "rb", "files are written by `upload`"
        size = self.stat().st_size
        return cast(BinaryIO, RangeFile(functools.partial(self._fetch, size), size))

    def _fetch(self, size: int, start: int, stop: int) -> bytes:
        if self.seen is None or stop - start > _BLOCK_BYTES // 4:
            return _download(self.system, self.path, start, stop)
        starts = range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES)
        blocks = b"".join(self.seen.block(self.path, at, min(at + _BLOCK_BYTES, size)) for at in starts)
        return blocks[start - starts[0] : stop - starts[0]]

    def read_bytes(self) -> bytes:
        with as_os_error():
            return bytes(self.system.cat_file(self.path))

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """An object store has no folders, and fsspec would make a bucket for a misspelt name."""
        if not self.system.async_impl:
            with as_os_error():
                self.system.makedirs(self.path, exist_ok=True)

    def unlink(self) -> None:
        with as_os_error():
            self.system.rm_file(self.path)


Location = Union[Path, Url]


class Readable(Protocol):
    """A location, or what was unpacked from one. `str` gives the name for messages."""

    def open(self, mode: Literal["rb"], /) -> BinaryIO: ...


def for_reading(path: Location) -> Location:
    return dataclasses.replace(path, seen=_Seen(path.system)) if isinstance(path, Url) else path


def is_same(first: Location, second: Location) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.samefile(second)
    return str(first) == str(second)


def stamp_of(path: Location) -> str:
    """Differs for a copy of the file, and changes when it is written. A URL's is that of when it was first seen."""
    if isinstance(path, Url):
        return path.stat().stamp
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def names_in(folder: Location) -> list[str]:
    """In an object store, an empty folder is no folder."""
    with contextlib.suppress(FileNotFoundError):
        return sorted(path.name for path in folder.iterdir())
    return []
