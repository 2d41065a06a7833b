"""Run in an empty network namespace. It gives a worker another, and joins the two by a veth pair."""
import ctypes
import os
import subprocess
import sys

from samples import Augmented
from support import Command, eventually, loader, plain

_CLONE_NEWNET = 0x40000000


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def move_to_own_network():
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0
    ip(f"link add far type veth peer name near netns {os.getppid()}")
    ip("address add 10.99.0.2/24 dev far")
    ip("link set far up")


def main(folder, key_file):
    dataset = Augmented(width=20000)
    flags = ["--listen", "10.99.0.2:7000", "--processes", "2", "--key-file", key_file]
    command = Command(folder, dataset, flags, move_to_own_network)
    try:
        remote = loader(dataset, workers=command.addresses, key_file=key_file)
        ip("address add 10.99.0.1/24 dev near")
        ip("link set near up")
        batches = iter(remote)
        eventually(lambda: [worker.transport for worker in remote.stats().workers] == ["tcp", "tcp"])
        taken = [next(batches) for _ in range(5)]
        command.children()[0].kill()
        assert plain([*taken, *batches]) == plain(loader(dataset))
        command.send()
        assert command.wait() == 0
    finally:
        command.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
