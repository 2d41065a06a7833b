"""Ctrl-C, and interpreters that exit with things still alive. Most children do without torch, for speed."""
import signal
import subprocess
import sys
import textwrap

from support import LIMIT_S, FeedCase

PRELUDE = """
import signal, sys, threading, time
import numpy
from headrace_feed import Loader, Worker
# A background job inherits SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


class Exit(FeedCase):
    def python(self, source: str) -> subprocess.Popen[str]:
        child = subprocess.Popen([sys.executable, "-uc", PRELUDE + textwrap.dedent(source)], text=True,
                                 stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self.addCleanup(child.communicate)
        self.addCleanup(child.kill)
        return child

    def line(self, child: subprocess.Popen[str]) -> str:
        assert child.stdout
        return child.stdout.readline().strip()

    def assert_interrupted(self, child: subprocess.Popen[str], inside: str) -> None:
        child.send_signal(signal.SIGINT)
        _, errors = child.communicate(timeout=LIMIT_S / 3)
        self.assertEqual(child.returncode, -signal.SIGINT, errors)
        self.assertRegex(errors, rf"(?s), in {inside}\n.*KeyboardInterrupt\n$")

    def test_ctrl_c_ends_a_blocked_trainer(self) -> None:
        for call, inside, blocked in (
                ("next(loader.epoch(0))", "<module>", "loader.stats().stall_seconds > 0"),
                ("len(loader)", "__len__", "sys._current_frames()[main].f_code.co_name == '__len__'")):
            child = self.python(f"""
                loader = Loader([], convert=numpy.from_dlpack, no_worker_timeout=600)
                def tell(main=threading.get_ident()):
                    while not ({blocked}):
                        time.sleep(0.01)
                    print("blocked")
                threading.Thread(target=tell).start()
                {call}
            """)
            self.assertEqual(self.line(child), "blocked")
            self.assert_interrupted(child, inside)

    def test_ctrl_c_ends_an_idle_worker(self) -> None:
        child = self.python("""
            worker = Worker(batches=1)
            print(worker.address)
            worker.run(lambda id, writer: writer.add("x", 7))
        """)
        loader = self.loader()
        loader.add_worker(self.line(child))
        self.assertEqual([int(batch["x"]) for batch in loader.epoch(0)], [7])
        self.assert_interrupted(child, "run")

    def test_ctrl_c_in_the_callback_stops_the_worker_and_fails_no_batch(self) -> None:
        child = self.python("""
            def make(id, writer):
                print("making")
                while True:
                    time.sleep(0.01)
            worker = Worker(batches=8)
            print(worker.address)
            worker.run(make)
        """)
        loader = self.loader()
        loader.add_worker(self.line(child))
        epoch = loader.epoch(0)
        self.assertEqual(self.line(child), "making")
        self.assert_interrupted(child, "make")
        self.eventually(lambda: loader.stats().workers[0].losses > 0)
        loader.add_worker(self.worker().address)
        self.assertEqual([batch.id.index for batch in epoch], list(range(8)))
        self.assertEqual(loader.stats().failures, 0)

    def test_a_hung_make_holds_up_neither_its_with_block_nor_the_exit(self) -> None:
        child = self.python("""
            import gc
            from headrace_feed import BatchError
            go, written = threading.Event(), threading.Event()
            def late(id, writer):
                view = writer.empty("x", 1 << 20, "uint8")
                go.wait()
                view[:] = 1
                writer.add("y", view)
                written.set()
            def time_out(worker):
                with Loader([worker.address], convert=numpy.from_dlpack, batch_timeout=0.2) as loader:
                    next(loader.epoch(0))
            try:
                with Worker(batches=1).start(late) as worker:
                    time_out(worker)
            except BatchError:
                print("raised")
            del worker
            gc.collect()
            go.set()
            written.wait()
            with Worker(batches=1).start(lambda id, writer: time.sleep(1000)) as worker:
                try:
                    time_out(worker)
                except BatchError:
                    print("caught")
        """)
        self.assertEqual((*child.communicate(timeout=LIMIT_S), child.returncode), ("raised\ncaught\n", "", 0))

    def test_an_interpreter_exits_with_everything_alive(self) -> None:
        child = self.python("""
            import torch
            def make(id, writer):
                global view
                view = writer.empty("x", 1 << 16, torch.float32).fill_(id.index)
            def never_ends(id, writer):
                making.set()
                while True:
                    time.sleep(0.001)
            def in_background(loader):
                threading.Thread(target=lambda: all(loader.epoch(0)), daemon=True).start()
            making = threading.Event()
            busy = Worker(batches=1 << 40).start(make, threads=2)
            stuck = Worker(batches=1).start(never_ends)
            idle = Worker(batches=1)
            threading.Thread(target=idle.run, args=(make,), daemon=True).start()
            in_background(Loader([stuck.address]))
            in_background(Loader([busy.address]))
            loader = Loader([busy.address])
            epoch = loader.epoch(0)
            tensors = [next(epoch)["x"] for _ in range(3)]
            making.wait()
            print(int(tensors[2][0]))
        """)
        self.assertEqual((*child.communicate(timeout=LIMIT_S), child.returncode), ("2\n", "", 0))
