"""Sends batches from a worker that acts as another host's, and prints the transports that they took.

It needs only the standard library and the native module. The argument is the address to listen on.
"""
import os
import resource
import signal
import sys

from headrace import _native

PEERS = {"dataset": "repeats", "secret": "a secret of this test's own", "key_file": None, "local": False}
REPEATS = 100_000


def serve(address, pipe):
    # A process that can give no file a size has no shared memory.
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    worker = _native.RequestWorker(address, trust_network=False, **PEERS)
    os.write(pipe, worker.address().encode())
    worker.run(lambda arguments, out: _native.Encoder().write(arguments * REPEATS, out), 120)


def train(address):
    loader = _native.RequestLoader(prefetch=2, in_order=True, pinned=False, pool_bytes=0, **PEERS)
    loader.add_worker(address, None)
    loader.open_epoch(0)
    for arguments in (b"first", b"second", b"third"):
        loader.request(arguments, None)
        assert loader.wait(120)
        assert _native.Unpacker().unpack(loader.take()[1])[0] == arguments * REPEATS
    print("transport:", loader.stats()["workers"][0]["transport"])


if __name__ == "__main__":
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        serve(sys.argv[1], writing)
        sys.exit()
    os.close(writing)
    try:
        train(os.read(reading, 100).decode())
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
