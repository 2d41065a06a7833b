"""Serves batches of digits to train.py until Ctrl-C. It prints its address first."""
import argparse
import contextlib
import sys
import threading
import time

import digits
from headrace_feed import BatchId, BatchWriter, Worker


def report_refusals(worker: Worker) -> None:
    said = ""
    while True:
        time.sleep(1)
        # Without the caller's address, whose port changes with each try.
        why = worker.last_refusal.partition(": ")[2]
        if why != said:
            print("refused a caller:", why, file=sys.stderr, flush=True)
            said = why


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", nargs="?", default="127.0.0.1:0")
    parser.add_argument("--trust-network", action="store_true", help="listen beyond loopback with no key")
    parser.add_argument("--key-file", help="admit only trainers with the key in this file")
    arguments = parser.parse_args()
    data = digits.Digits()

    def make(id: BatchId, writer: BatchWriter) -> None:
        for name, array in data.batch(id).items():
            writer.add(name, array)

    worker = Worker(arguments.address, dataset=digits.NAME, batches=digits.BATCHES,
                    trust_network=arguments.trust_network, key_file=arguments.key_file)
    print(worker.address, flush=True)
    threading.Thread(target=report_refusals, args=(worker,), daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        worker.run(make)


if __name__ == "__main__":
    main()
