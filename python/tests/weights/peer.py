"""A publisher or a subscriber in a process of its own, for a test to stop or kill."""
import os
import signal
import sys
import threading
import warnings
from unittest import mock

import headrace

from support import LIMIT_S, OWN_ADDRESS, before_checking, is_version, weights


def publish(engine):
    publisher = headrace.WeightPublisher(engine, OWN_ADDRESS, peer_timeout=LIMIT_S)
    publisher.publish(weights(1))
    print(publisher.address, flush=True)
    sys.stdin.read()


def stop_half_way(engine, address):
    state = weights(0)
    with before_checking(6, lambda: os.kill(os.getpid(), signal.SIGSTOP)):
        version = headrace.WeightSubscriber(engine, address, peer_timeout=LIMIT_S).fetch(state)
    assert is_version(state, version)


def exit_without_closing(engine):
    global kept
    publisher = headrace.WeightPublisher(engine)
    publisher.publish(weights(1))
    kept = publisher, headrace.WeightSubscriber(engine, publisher.address)
    kept[1].fetch(weights(0))
    assert "torch" not in sys.modules


def fork_while_publishing(engine):
    publisher = headrace.WeightPublisher(engine)
    copying, forked = threading.Event(), threading.Event()
    with mock.patch("numpy.copyto", lambda *_: (copying.set(), forked.wait())):
        threading.Thread(target=publisher.publish, args=(weights(1),)).start()
        copying.wait()
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            signal.alarm(LIMIT_S // 2)
            publisher.close()
            return
        forked.set()
    assert os.wait()[1] == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](headrace.Engine(transports=["tcp"], handshake_timeout=LIMIT_S), *sys.argv[2:])
