"""The built programs, as programs.json lists them in a build folder or in a bundle."""
import json
import os
import re
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from . import processes

FORMAT = 1
LIST_NAME = "programs.json"
SPARES = "spare-libraries"


class CannotStart(Exception):
    pass


@dataclass(frozen=True)
class Programs:
    folder: Path
    paths: Mapping[str, Path]
    # The revision, the compiler and the like.
    build: Mapping[str, str]


def revision_of(source: str) -> str:
    try:
        return subprocess.run(["git", "-C", source, "describe", "--always", "--dirty", "--abbrev=12"],
                              capture_output=True, text=True, check=True, timeout=20).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown, since git could not tell"


def load(folder: Path) -> Programs:
    file = folder.resolve() / LIST_NAME
    try:
        listed = json.loads(file.read_text())
        if listed["format"] != FORMAT:
            raise CannotStart(f"{file} has format {listed['format']}, and this program reads {FORMAT}")
        paths = {name: file.parent / path for name, path in listed["programs"].items()}
        build = listed["build"]
        if "revision" not in build:
            build["revision"] = revision_of(listed["source"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CannotStart(f"cannot read {file} ({error}); ./dev qualify builds the programs") from error
    return Programs(file.parent, {name: path for name, path in paths.items() if path.exists()}, build)


def loader_listing(program: Path) -> str:
    """What ldd would print. The program does not run."""
    return processes.run([str(program)], {"LD_TRACE_LOADED_OBJECTS": "1"}, time.monotonic() + 10).output


def libraries_of(program: Path) -> dict[str, Path]:
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", loader_listing(program))}


def unusable_libraries(program: Path) -> set[str]:
    """Those that this host lacks, or has in too old a version."""
    listing = loader_listing(program)
    return {*re.findall(r"(\S+) => not found", listing),
            *re.findall(r"([^/\s]+): version .* not found", listing)}


def lend_spares(programs: Programs, scratch: Path) -> list[str]:
    """Lets this process's children load the bundle's copy of each library that the host cannot give.

    The host's own come first: its libibverbs and libfabric are those that have the drivers for its NICs.
    """
    spares = {path.name: path for path in (programs.folder / SPARES).glob("*")}
    if not spares:
        return []
    folder = scratch / SPARES
    folder.mkdir()
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    for program in programs.paths.values():
        if program.suffix == ".so":
            continue
        # A spare may need further ones.
        while names := unusable_libraries(program) & spares.keys():
            for name in names:
                (folder / name).symlink_to(spares.pop(name))
    return sorted(path.name for path in folder.iterdir())


def check_loadable(programs: Programs) -> None:
    """Otherwise every step would fail, and the cause would be lost among them."""
    if "survey" not in programs.paths:
        raise CannotStart(f"the programs of {programs.folder} are not built; ./dev qualify builds them")
    for name in programs.paths.keys() & {"survey", "throughput"}:
        if unusable := unusable_libraries(programs.paths[name]):
            raise CannotStart(f"this host lacks {' and '.join(sorted(unusable))}, or has too old a version. "
                              f"The programs were built on {programs.build.get('system')}; build them on a "
                              "system that is no newer than this one")
