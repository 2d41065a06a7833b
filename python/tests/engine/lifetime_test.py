"""What keeps memory alive, and what dropping, closing, exiting and forking do."""
import threading
import warnings
import weakref

import numpy as np

import headrace
from support import LIMIT_S, EngineCase, random_bytes

# A send of this size waits for its receive.
LARGE = 8 << 20


def engine_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("headrace")}


class LifetimeTest(EngineCase):
    def test_a_dropped_send_goes_on_and_a_python_thread_frees_its_memory(self):
        a, b = self.pair()
        data, freed_by = random_bytes(LARGE), []
        weakref.finalize(data, lambda: freed_by.append(threading.current_thread().name))
        a.send(1, data)
        del data
        self.assertEqual(freed_by, [])
        self.assertTrue(b.recv(1).wait(LIMIT_S).data == random_bytes(LARGE).tobytes())
        self.eventually(lambda: freed_by)
        self.assertEqual(freed_by, ["headrace completions"])

    def test_a_dropped_receive_goes_on(self):
        a, b = self.pair()
        into = bytearray(5)
        b.recv(1, into)
        a.send(1, b"first")
        a.send(1, b"second")
        self.assertEqual((b.recv(1).wait(LIMIT_S).data, into), (b"second", b"first"))

    def test_memory_is_held_exactly_until_the_end_or_the_revocation(self):
        a, b = self.pair()
        memory = bytearray(4)
        for start, end in ((lambda: b.recv(1, memory), lambda held: (a.send(1, b"x"), held.wait(LIMIT_S))),
                           (lambda: b.recv(1, memory), lambda held: held.cancel()),
                           (lambda: b.expose(memory), lambda held: held.revoke())):
            held = start()
            with self.assertRaises(BufferError):
                memory.append(0)
            end(held)
            memory.append(0)

    def test_a_request_keeps_the_memory_of_its_list(self):
        a, b = self.pair()
        into = np.zeros(LARGE, np.uint8)
        window = b.expose(into)
        a.write(window.token, headrace.PieceList(random_bytes(LARGE), [0], [0], LARGE), notice=(1, b""))
        b.recv(1).wait(LIMIT_S)
        self.assert_same(into, random_bytes(LARGE))

    def test_a_dropped_window_is_revoked(self):
        a, b = self.pair()
        token = b.expose(bytearray(1)).token
        self.assertIn("dropped", str(self.failure(a.write(token, b"x"), "stale_window")))

    def test_a_dropped_request_that_fails_warns(self):
        a, b = self.pair()
        window = b.expose(bytearray(1))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            a.write(window.token, b"too long")
            self.eventually(lambda: any("end of the window" in str(each.message) for each in caught))

    def test_a_dropped_channel_delivers_and_closes(self):
        self.pair()
        self.near.connect(self.listener.address).send(1, b"goodbye")
        b = self.listener.accept(LIMIT_S)
        self.assertEqual(b.recv(1).wait(LIMIT_S).data, b"goodbye")
        self.failure(b.recv(1), "closed")

    def test_closing_an_engine_delivers_what_was_sent(self):
        a, b = self.pair()
        receive = b.recv(1)
        a.send(1, random_bytes(LARGE))
        self.near.close(LIMIT_S)
        self.assertEqual(receive.wait(LIMIT_S).size, LARGE)

    def test_closing_an_engine_ends_every_wait_and_refuses_later_calls(self):
        a, b = self.pair()
        send = b.send(1, bytes(LARGE))
        window, memory = self.far.expose(bytearray(1)), self.far.allocate(1 << 20)
        errors = []

        def fail(call):
            try:
                call()
            except headrace.Error as error:
                errors.append(error)

        threads = [threading.Thread(target=fail, args=(call,)) for call in (send.wait, self.listener.accept)]
        for thread in threads:
            thread.start()
        self.far.close(0)
        for thread in threads:
            thread.join()
        self.assertEqual(["the engine" in str(error) for error in errors], [True, True])
        self.assertIn("the engine was closed", str(self.failure(send, "aborted")))
        for call in (lambda: b.send(1, b""), lambda: self.far.allocate(1), self.listener.accept):
            with self.assertRaisesRegex(headrace.Error, "the engine is closed"):
                call()
        window.revoke()
        b.close()
        memory[-1] = 1

    def test_a_dropped_engine_lives_as_long_as_what_it_made(self):
        before = engine_threads()
        listener = headrace.Engine(transports=["tcp"]).listen("127.0.0.1:0")
        a = headrace.Engine(transports=["tcp"]).connect(listener.address)
        b = listener.accept(LIMIT_S)
        a.send(1, b"x")
        b.recv(1).wait(LIMIT_S)
        del listener, a, b
        self.eventually(lambda: engine_threads() <= before)

    def test_finalisers_wait_for_no_thread_to_end(self):
        engine = headrace.Engine(transports=["tcp"])
        publisher = headrace.WeightPublisher(self.engine())
        # A thread takes this lock to end, and the collector may run while `threading.enumerate` holds it.
        with threading._active_limbo_lock:
            del engine, publisher

    def test_closing_a_listener_frees_its_port_and_keeps_its_channels(self):
        a, b = self.pair()
        self.listener.close()
        with self.assertRaisesRegex(headrace.Error, "the listener is closed"):
            self.listener.accept()
        self.far.listen(self.listener.address)
        a.send(1, b"x")
        b.recv(1).wait(LIMIT_S)

    def test_python_exits_with_everything_in_use(self):
        printed = self.run_program("""
            import contextlib, warnings
            # The engines close one after the other, which may fail the requests of the second.
            warnings.simplefilter("ignore", RuntimeWarning)
            window = far.expose(bytearray(8 << 20))
            busy = threading.Event()

            def write():
                while True:
                    a.write(window.token, bytes(8 << 20)).wait()
                    busy.set()

            def until_closed(call):
                with contextlib.suppress(headrace.Error):
                    call()

            for call in (write, listener.accept, b.recv(1).wait):
                threading.Thread(target=until_closed, args=(call,), daemon=True).start()
            busy.wait()
            b.recv(2, bytearray(4))
            kept = a.recv(3)
            print("torch" in sys.modules)
        """)
        self.assertEqual(printed, "False\n")

    def test_a_forked_child_gets_errors_and_leaves_the_parent_alone(self):
        self.run_program("""
            receive, window = b.recv(1), far.expose(bytearray(4))
            if os.fork() == 0:
                for call in (lambda: a.send(1, b"child"), receive.wait, receive.cancel, listener.accept,
                             a.close, lambda: near.connect(listener.address)):
                    try:
                        call()
                        sys.exit("no error")
                    except headrace.TransferError as error:
                        assert error.code == "forked" and "fork" in str(error), error
                window.revoke()
                near.close()
                with headrace.Engine(transports=["tcp"]) as own:
                    own.connect(listener.address).send(5, b"own").wait()
                del near, far, a, b, listener, receive, window
                sys.exit(0)
            from_child = listener.accept()
            assert from_child.recv(5).wait().data == b"own"
            assert os.wait()[1] == 0
            a.write(window.token, b"four", notice=(1, b"parent")).wait()
            assert receive.wait().data == b"parent"
        """)
