"""The `headrace` command."""
import argparse
import sys

from . import __version__, _doctor, _remote


def main() -> int:
    parser = argparse.ArgumentParser(prog="headrace", description="Tools for headrace.DataLoader.")
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say what this host can do, and how to mend what it cannot",
                        description=_doctor.DESCRIPTION)
    _remote.add_arguments(commands.add_parser("worker", help="make batches for trainers on other hosts"))

    arguments = parser.parse_args()
    return _doctor.run() if arguments.command == "doctor" else _remote.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
