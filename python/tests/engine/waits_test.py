"""Timeouts, cancelling, Ctrl-C and asyncio."""
import asyncio
import gc
import signal
import sys
import threading
from unittest import mock

import headrace
from support import LIMIT_S, EngineCase


class WaitsTest(EngineCase):
    def test_a_timeout_leaves_the_request_running(self):
        a, b = self.pair()
        receive = b.recv(1)
        for timeout in (0, 0.01):
            with self.assertRaisesRegex(TimeoutError, "still running"):
                receive.wait(timeout)
        self.assertFalse(receive.done())
        a.send(1, b"late")
        self.assertEqual([receive.wait(LIMIT_S).data, receive.wait(0).data], [b"late", b"late"])
        self.assertTrue(receive.done())
        self.assertFalse(receive.cancel())
        with self.assertRaises(TimeoutError):
            self.listener.accept(0.01)

    def test_a_cancelled_receive_leaves_the_message(self):
        a, b = self.pair()
        receive = b.recv(1)
        self.assertTrue(receive.cancel())
        self.failure(receive, "cancelled")
        a.send(1, b"kept")
        self.assertEqual(b.recv(1).wait(LIMIT_S).data, b"kept")

    def test_a_receive_that_is_given_up_swallows_no_message(self):
        a, b = self.pair()
        with self.assertRaises(TimeoutError):
            b.recv(1).wait(0)
        a.send(1, b"one")
        self.assertEqual(b.recv(1, bytearray(3)).wait(LIMIT_S).size, 3)

        memory = bytearray(3)
        receive = b.recv(1, memoryview(memory))
        with self.assertRaises(TimeoutError):
            receive.wait(0)
        a.send(1, b"two")
        a.send(2, b"")
        b.recv(2).wait(LIMIT_S)
        del receive
        self.assertEqual((b.recv(1, memory).wait(LIMIT_S).size, memory), (3, b"two"))
        with self.assertRaises(TimeoutError):
            b.recv(1, memory).wait(0)

    def test_a_timeout_that_is_being_handled_keeps_no_receive_posted(self):
        a, b = self.pair()
        try:
            b.recv(1).wait(0)
        except TimeoutError:
            again = b.recv(1)
            a.send(1, b"first")
            a.send(1, b"second")
            self.assertEqual(again.wait(LIMIT_S).data, b"first")

    def test_several_threads_wait_for_one_request(self):
        a, b = self.pair()
        for index in range(20):
            receive, got = b.recv(1), []
            threads = [threading.Thread(target=lambda: got.append(receive.wait(LIMIT_S).data))
                       for _ in range(3)]
            for thread in threads:
                thread.start()
            a.send(1, bytes([index]))
            for thread in threads:
                thread.join()
            self.assertEqual(got, [bytes([index])] * 3)

    def interrupt(self, call):
        """Sends SIGINT once the main thread is in the call."""
        main = threading.main_thread().ident

        def is_waiting():
            code = sys._current_frames()[main].f_code
            return code in (headrace.Request.wait.__code__, headrace.Listener._try_accept.__code__)

        def send():
            self.eventually(is_waiting)
            signal.pthread_kill(main, signal.SIGINT)

        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, before)
        thread = threading.Thread(target=send)
        thread.start()
        with self.assertRaises(KeyboardInterrupt):
            call()
        thread.join()

    def test_ctrl_c_interrupts_every_wait_and_loses_nothing(self):
        a, b = self.pair()
        receive = b.recv(1)
        self.interrupt(receive.wait)
        self.interrupt(lambda: b.recv(2).wait())
        self.interrupt(self.listener.accept)
        a.send(1, b"one")
        a.send(2, b"two")
        self.assertEqual([receive.wait(LIMIT_S).data, b.recv(2).wait(LIMIT_S).data], [b"one", b"two"])
        self.connect()


class AwaitTest(EngineCase):
    def test_many_requests_are_awaited_with_no_further_thread(self):
        a, b = self.pair()
        threads = set(threading.enumerate())

        async def main():
            receives = asyncio.gather(*(b.recv(tag) for tag in range(500)))
            await asyncio.sleep(0)
            self.assertLessEqual(set(threading.enumerate()), threads)
            for tag in reversed(range(500)):
                await a.send(tag, str(tag).encode())
            return [int(result.data) for result in await receives]

        for _ in range(2):
            self.assertEqual(asyncio.run(main()), list(range(500)))

    def test_loops_on_two_threads_await_one_request(self):
        a, b = self.pair()
        receive, got, waiting = b.recv(1), [], threading.Semaphore(0)

        async def main():
            asyncio.get_running_loop().call_soon(waiting.release)
            got.append((await receive).data)

        threads = [threading.Thread(target=asyncio.run, args=(main(),)) for _ in range(2)]
        for thread in threads:
            thread.start()
            waiting.acquire()
        a.send(1, b"both")
        for thread in threads:
            thread.join()
        self.assertEqual(got, [b"both", b"both"])

    def test_cancelling_the_task_cancels_the_request(self):
        a, b = self.pair()

        async def main():
            for request in (b.recv(1), a.send(2, bytes(8 << 20))):
                task = asyncio.ensure_future(request)
                await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                self.failure(request, "cancelled")

        asyncio.run(main())

    def test_a_message_that_arrives_as_its_task_is_cancelled_goes_to_the_next_receive(self):
        a, b = self.pair()

        async def main():
            task = asyncio.ensure_future(b.recv(1))
            await asyncio.sleep(0)
            a.send(1, b"kept")
            a.send(2, b"")
            b.recv(2).wait(LIMIT_S)
            task.cancel()
            await asyncio.wait([task])
            self.assertTrue(task.cancelled())
            self.assertEqual((await b.recv(1)).data, b"kept")

        asyncio.run(main())

    def test_a_task_that_is_cancelled_before_it_starts_swallows_no_message(self):
        a, b = self.pair()

        async def main():
            asyncio.ensure_future(b.recv(1)).cancel()

        asyncio.run(main())
        gc.collect()
        a.send(1, b"first")
        a.send(1, b"second")
        self.assertEqual(b.recv(1).wait(LIMIT_S).data, b"first")

    def test_accepting_outlasts_a_lack_of_descriptors(self):
        self.pair()

        async def main():
            with mock.patch.object(headrace._native.EngineListener, "duplicate_fd",
                                   side_effect=headrace.Error("Too many open files")):
                accepting = asyncio.create_task(self.listener.accept_async())
                await asyncio.sleep(0)
            self.near.connect(self.listener.address).send(1, b"")
            return await (await accepting).recv()

        self.assertEqual(asyncio.run(main()).tag, 1)

    def test_several_tasks_accept(self):
        self.pair()

        async def main():
            cancelled, *accepts = (asyncio.create_task(self.listener.accept_async()) for _ in range(3))
            await asyncio.sleep(0)
            cancelled.cancel()
            dialled = [self.near.connect(self.listener.address) for _ in accepts]
            for tag, channel in enumerate(dialled):
                channel.send(tag, b"")
            return {(await channel.recv()).tag for channel in await asyncio.gather(*accepts)}

        self.assertEqual(asyncio.run(main()), {0, 1})

    def test_closing_the_engine_ends_what_is_awaited(self):
        _, b = self.pair()

        async def main():
            waits = asyncio.gather(b.recv(1), b.send(2, bytes(8 << 20)), self.listener.accept_async(),
                                   return_exceptions=True)
            await asyncio.sleep(0)
            self.far.close(0)
            return await waits

        for error in asyncio.run(main()):
            self.assertIsInstance(error, headrace.Error)
