"""Tries headrace on this host's NICs and GPUs, alone or with a second host, and writes one report.

It needs no root, and changes no NIC's settings. The exit status is 0 if all that could run has passed, 1 if a
step failed, crashed or hung, 2 if the run could not start, 3 if it could not finish, and 77 if nothing could
run. docs/qualify.md has the rest.
"""
import argparse
import hashlib
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from command_line import parse_flags, time_in_seconds
from peers import RunFailed
from qualification import bundle, peer, programs
from qualification.outcomes import Outcome, exit_status
from qualification.plan import PARTS
from qualification.programs import CannotStart
from qualification.report import Report, say
from qualification.roles import Host
from qualification.runner import GPU_BUDGET_S, Budget, Runner
from qualification.survey import DpdkPort
from qualification.transfers import Dialler

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def address(text: str) -> peer.Address:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not an address such as 10.0.0.7:7100")
    return host.strip("[]"), int(port)


def parts(text: str) -> list[str]:
    named = text.lower().split(",")
    for part in set(named) - set(PARTS):
        raise argparse.ArgumentTypeError(f"there is no part {part!r}; the parts are {', '.join(PARTS)}")
    return named


def duration(text: str) -> float:
    if not 0 < (seconds := time_in_seconds(text)) <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not more than 0 and at most 24h")
    return seconds


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="qualify", description=__doc__)
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--listen", type=address, metavar="ADDR:PORT", help="wait here for a second host")
    role.add_argument("--connect", type=address, metavar="ADDR:PORT", help="dial the host that listens")
    role.add_argument("--bundle", action="store_true", help="only pack a bundle, to run on other machines")
    parser.add_argument("--key-file", type=Path, metavar="FILE", help="the key that the two hosts share")
    parser.add_argument("--only", type=parts, default=PARTS, metavar="PART[,PART]", help=", ".join(PARTS))
    parser.add_argument("--report", type=Path, metavar="FILE", help="(headrace-report-HOST-TIME.json)")
    parser.add_argument("--budget", type=duration, default=25 * 60, metavar="TIME",
                        help="for the whole run (25min); the GPU part never gets more than 10min")
    parser.add_argument("--step-limit", type=duration, metavar="TIME",
                        help="after which any step counts as hung (45s for a tool, 2 or 4min for a suite)")
    parser.add_argument("--seconds", type=duration, default=1, metavar="TIME", help="for each figure (1s)")
    parser.add_argument("--dpdk-device", metavar="DEVICE", help="a port that DPDK may take; none is, unasked")
    parser.add_argument("--dpdk-address", metavar="IP/BITS", help="that port's own address")
    parser.add_argument("--programs", type=Path, default=Path(__file__).parent.parent / "build/qualify",
                        metavar="DIR", help="the folder that has programs.json (build/qualify)")
    flags = parse_flags(parser)
    if bool(flags.listen or flags.connect) != bool(flags.key_file):
        parser.error("--listen and --connect need --key-file, and it needs one of them. "
                     "To make a key: head -c 32 /dev/urandom | base64 >key")
    if bool(flags.dpdk_device) != bool(flags.dpdk_address):
        parser.error("--dpdk-device and --dpdk-address go together")
    return flags


def read_key(file: Path | None) -> bytes:
    """Gives a key that is derived from the user's, so that theirs is never copied."""
    if file is None:
        return secrets.token_hex().encode()
    try:
        with file.open("rb") as stream:
            text = stream.read(4097).strip()
    except OSError as error:
        raise CannotStart(f"cannot read the key file: {error}") from error
    if not 16 <= len(text) <= 4096:
        raise CannotStart(f"the key in {file} must have 16 to 4096 bytes")
    return hashlib.sha256(b"headrace qualify " + text).hexdigest().encode()


def interrupt(*_: object) -> None:
    # A second signal must not cut short the stopping of children, nor the report.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def report_file(named: Path | None) -> Path:
    usual = Path(f"headrace-report-{socket.gethostname()}-{time.strftime('%Y%m%d-%H%M%S')}.json")
    file = (named or usual).resolve()
    if not os.access(file.parent, os.W_OK) or (file.exists() and not file.is_file()):
        raise CannotStart(f"cannot write {file}; name another file with --report")
    return file


def qualify(flags: argparse.Namespace, built: programs.Programs, scratch: Path) -> int:
    file = report_file(flags.report)
    key = read_key(flags.key_file)
    (scratch / "key").write_bytes(key)
    if lent := programs.lend_spares(built, scratch):
        say(f"taken from the bundle, since this host cannot give them: {' '.join(lent)}")
    programs.check_loadable(built)
    wire = None
    if flags.key_file:
        wire = peer.dial(flags.connect, key) if flags.connect else peer.await_dialler(flags.listen, key)

    # Two containers may have one name.
    role = " (dialler)" if flags.connect else " (listener)" if flags.listen else ""
    report = Report(file, socket.gethostname() + role)
    budget_s = min(flags.budget, GPU_BUDGET_S) if set(flags.only) == {"gpu"} else flags.budget
    runner = Runner(Dialler(built, scratch / "key", flags.seconds), report,
                    Budget(time.monotonic() + budget_s), flags.only, flags.step_limit)
    host = Host(runner, DpdkPort(flags.dpdk_device, flags.dpdk_address) if flags.dpdk_device else None)
    try:
        if wire is None:
            host.run_alone()
        elif flags.connect:
            host.run_as_dialler(wire)
        else:
            host.run_as_listener(wire)
    except KeyboardInterrupt:
        report.finish("interrupted")
        raise
    is_whole = all(result.outcome != Outcome.UNFINISHED for result in report.results)
    report.finish("complete" if is_whole else "incomplete")
    return exit_status(report.results)


def main() -> int:
    flags = parse()
    for number in STOP_SIGNALS:
        # Under nohup a hang-up is ignored already.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    # If this were ignored, the children's exit statuses would be lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        built = programs.load(flags.programs)
        if flags.bundle:
            archive = bundle.pack(built)
            say(f"{archive} has {archive.stat().st_size / 2**20:.0f} MiB.\n"
                f"Unpack it anywhere, and run {bundle.NAME}/qualify")
            return 0
        with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
            return qualify(flags, built, Path(scratch))
    except (CannotStart, RunFailed, OSError) as error:
        print(f"qualify: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
