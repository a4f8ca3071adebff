"""The arguments of enable() and schedule_graph(), checked once."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..._errors import InputError
from ..._library import StrPath
from ..._options import Option, default_database, flag_value, make_options
from ..._sqlite_guard import using_sqlite
from .._export._graph import require_count
from .._export._trust import Pure, read_pure

_FREEDOMS = ("auto", "any", "group", "keep")
# Of torchrun, Open MPI, MPICH and srun. srun is last, since it may have started the others.
_HOST_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_FILE_OPTIONS = ("db", "device", "network")


@dataclass(frozen=True)
class Settings:
    """`options` are the library's: the command's flags, with underscores."""

    options: dict[str, Option] = field(default_factory=dict)
    collective_order: str = "auto"
    save: Path | None = None
    ranks_per_host: int = 8
    unknown_size: int | None = None
    bucket: bool = False
    pure: Pure = ()
    recompute: bool = False

    @classmethod
    def read(
        cls,
        *,
        collective_order: str = "auto",
        save: StrPath | None = None,
        ranks_per_host: int | None = None,
        unknown_size: int | None = None,
        bucket: bool = False,
        pure: Iterable[object] | None = None,
        recompute: bool = False,
        **given: Option,
    ) -> Settings:
        if collective_order not in _FREEDOMS:
            raise InputError(
                f"collective_order {collective_order!r}: expected one of {', '.join(_FREEDOMS)}"
            )
        for name, switch in (("bucket", bucket), ("recompute", recompute)):
            if not isinstance(switch, bool):
                raise InputError(f"{name} {switch!r}: expected True or False")
        if bucket and collective_order in ("group", "keep"):
            raise InputError(
                "bucket=True changes which collectives a rank issues, which "
                f"collective_order={collective_order!r} forbids; choose one"
            )
        if ranks_per_host is None:
            ranks_per_host = _launched_ranks_per_host()
        require_count("ranks_per_host", ranks_per_host, least=1)
        if unknown_size is not None:
            require_count("unknown_size", unknown_size, least=0)
        options: dict[str, Option] = {"db": default_database(), "effort": "quick"}
        options |= {name: flag_value(value) for name, value in given.items() if value is not None}
        make_options(options)
        # The program may change its directory before it compiles.
        if options["db"] != "none":
            options["db"] = str(Path(str(options["db"])).expanduser().absolute())
        for name in ("device", "network"):
            if Path(str(options.get(name, ""))).is_file():
                options[name] = str(Path(str(options[name])).absolute())
        folder = None if save is None else Path(save).expanduser().absolute()
        trusted = read_pure(pure)
        sizes = ranks_per_host, unknown_size
        return cls(options, collective_order, folder, *sizes, bucket, trusted, recompute)

    @property
    def has_database(self) -> bool:
        return self.options["db"] != "none" and Path(str(self.options["db"])).is_file()

    def digest(self) -> str:
        """Changes with everything here that can change an order, and with the files named."""
        options = dict(self.options)
        for name in _FILE_OPTIONS:
            path = Path(str(options.get(name, "")))
            if path.is_absolute():
                options[name] = file_digest(path)
        facts = sorted(options.items()), self.collective_order, self.ranks_per_host, self.recompute
        text = repr((facts, self.unknown_size, self.bucket, self.pure, self.save, _own_code()))
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def _launched_ranks_per_host() -> int:
    """From the launcher, or else 8. Slurm writes "4(x2),3" for hosts of 4, 4 and 3 ranks."""
    for name in _HOST_SIZE_VARIABLES:
        if count := re.match(r"[1-9][0-9]*", os.environ.get(name, "")):
            return int(count.group())
    return 8


def file_digest(path: Path) -> str:
    try:
        status = path.stat()
        return _contents_digest(path, status.st_size, status.st_mtime_ns)
    except OSError:
        return "unreadable"


@functools.lru_cache(maxsize=64)
def _contents_digest(path: Path, _size: int, _changed_ns: int) -> str:
    digest = hashlib.sha256()
    # Closing the file would drop a lock that SQLite holds on it elsewhere in this process.
    with using_sqlite(str(path)), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@functools.cache
def _own_code() -> list[str]:
    from ... import __version__

    package = Path(__file__).parents[1]
    files = sorted([*package.rglob("*.py"), *package.rglob("*.json")])
    return [__version__, *map(file_digest, files)]
