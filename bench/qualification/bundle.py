"""Packs the programs, their libraries and these scripts into a folder that runs from any place."""
import json
import re
import shutil
import tarfile
from pathlib import Path

from peers import output

from .programs import FORMAT, LIST_NAME, SPARES, Programs, libraries_of

NAME = "headrace-qualify"
BENCH = Path(__file__).resolve().parent.parent
SCRIPTS = ("qualify.py", "command_line.py", "harness.py", "peers.py")
# The C library belongs with its loader, and CUDA's with its kernel module.
ALWAYS_THE_HOSTS = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|cuda))\.so.*")

LAUNCHER = """#!/bin/sh
here=$(dirname "$(readlink -f "$0")")
for python in python3 python3.14 python3.13 python3.12 python3.11 python3.10; do
  if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
    exec "$python" -B "$here/scripts/qualify.py" --programs "$here" "$@"
  fi
done
echo "qualify: it needs Python 3.10 or later on the PATH" >&2
exit 2
"""


def pack(programs: Programs) -> Path:
    """Makes the folder beside the list of programs, and an archive of it. Gives the archive."""
    folder = programs.folder / NAME
    shutil.rmtree(folder, ignore_errors=True)
    for part in ("bin", SPARES, "scripts/qualification"):
        (folder / part).mkdir(parents=True)

    libraries: dict[str, Path] = {}
    for path in programs.paths.values():
        output(["strip", "--strip-unneeded", "-o", folder / "bin" / path.name, path])
        if path.suffix != ".so":
            libraries |= libraries_of(path)
    for name, path in libraries.items():
        if not ALWAYS_THE_HOSTS.fullmatch(name):
            output(["strip", "--strip-unneeded", "-o", folder / SPARES / name, path])
    for script in [*(BENCH / name for name in SCRIPTS), *BENCH.glob("qualification/*.py")]:
        shutil.copy(script, folder / "scripts" / script.relative_to(BENCH))
    (folder / "qualify").write_text(LAUNCHER)
    (folder / "qualify").chmod(0o755)
    listed = {name: f"bin/{path.name}" for name, path in programs.paths.items()}
    content = {"format": FORMAT, "build": programs.build, "programs": listed}
    (folder / LIST_NAME).write_text(json.dumps(content, indent=1))

    archive = folder.with_suffix(".tar.gz")
    with tarfile.open(archive, "w:gz", compresslevel=3) as tar:
        tar.add(folder, NAME)
    return archive
