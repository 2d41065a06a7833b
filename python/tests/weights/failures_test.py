"""Peers that die, stop, change their values, cannot be reached, or speak another protocol."""
import contextlib
import os
import signal
import socket
import threading
from unittest import mock

import headrace
from headrace import _weights_protocol as protocol
from headrace._weights_client import Client
from headrace._weights_snapshot import Snapshot

from support import (LIMIT_S, OWN_ADDRESS, WeightsCase, before_checking, eventually, has_status, is_version,
                     parent_of, weights)

OWN_TAG = protocol._MAGIC << 32 | protocol.PROTOCOL


def until_stopped(process):
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


class FailingSubscribers(WeightsCase):
    def test_one_that_dies_costs_those_behind_it_only_time(self):
        publisher = self.publisher()
        publisher.publish(weights(1))
        victim = self.process("stop_half_way", publisher.address)
        until_stopped(victim)
        followers = [self.subscriber(publisher.address) for _ in range(2)]
        fetches = [self.start_fetch(follower) for follower in followers]
        eventually(lambda: all(map(parent_of, followers)))
        victim.kill()
        self.assertEqual([finish() for finish in fetches], [1, 1])

    def test_one_that_stops_is_passed_by_and_finishes_later(self):
        publisher = self.publisher(peer_timeout=0.5)
        publisher.publish(weights(1))
        stopped = self.process("stop_half_way", publisher.address)
        until_stopped(stopped)
        self.assertEqual(self.fetch(self.subscriber(publisher.address)), 1)
        publisher.publish(weights(2))
        stopped.send_signal(signal.SIGCONT)
        self.assertEqual(stopped.wait(LIMIT_S), 0)

    def test_values_that_were_changed_after_a_fetch_are_not_passed_on(self):
        publisher = self.publisher()
        publisher.publish(weights(1))
        state = weights(0)
        changed = self.subscriber(publisher.address)
        changed.fetch(state)
        state["c"][-1] ^= 1
        self.fetch(self.subscriber(publisher.address))
        self.assertEqual(publisher.stats().repairs["altered"], 1)

    def test_those_that_cannot_reach_each_other_read_from_the_publisher(self):
        publisher = self.publisher()
        publisher.publish(weights(1))
        # The first subscriber gives out a port that refuses connections.
        closed = self.stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        with mock.patch("headrace._weights._without_wildcards",
                        return_value=f"127.0.0.1:{closed.getsockname()[1]}"):
            first = self.subscriber(publisher.address)
        self.fetch(first)
        self.fetch(self.subscriber(publisher.address))
        self.assertEqual(publisher.stats().repairs["unreachable"], 1)
        self.assert_copies_sent(publisher, 2)

    def test_ctrl_c_leaves_no_version_and_the_next_fetch_works(self):
        publisher = self.publisher()
        subscriber = self.subscriber(publisher.address)
        state = weights(0)
        publisher.publish(weights(1))
        subscriber.fetch(state)
        publisher.publish(weights(2))
        interrupted = threading.Event()

        def interrupt(*_):
            interrupted.set()
            raise KeyboardInterrupt

        def send_signal():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(LIMIT_S)

        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        with before_checking(2, send_signal), self.assertRaises(KeyboardInterrupt):
            subscriber.fetch(state)
        self.assertIsNone(subscriber.version)
        self.assertEqual(subscriber.fetch(state), 2)
        self.assertTrue(is_version(state, 2))


class FailingPublishers(WeightsCase):
    def test_one_that_is_dead_or_stopped_ends_the_fetch(self):
        process = self.process("publish")
        address = process.stdout.readline().strip()
        process.send_signal(signal.SIGSTOP)
        until_stopped(process)
        subscriber = self.subscriber(address, peer_timeout=0.2)
        for _ in range(2):
            with self.assertRaisesRegex(headrace.TransferError, f"{address} has not answered for 0.2 s"):
                self.fetch(subscriber)
            process.kill()

    def test_polling_notices_that_one_is_gone(self):
        publisher = self.publisher(OWN_ADDRESS)
        subscriber = self.subscriber(publisher.address, peer_timeout=0.2)
        eventually(lambda: has_status(subscriber))
        publisher.close()

        def poll():
            with contextlib.suppress(TimeoutError):
                subscriber.wait(timeout=0)

        with self.assertRaises(headrace.TransferError) as caught:
            eventually(poll)
        self.assertEqual(caught.exception.code, "peer_lost")

    def test_a_rare_poll_does_not_blame_one_that_has_come_back(self):
        first = self.publisher(OWN_ADDRESS)
        # Only the test adds to the count of silence, so no stall can.
        with mock.patch.object(Client, "_count_silence", mock.AsyncMock()):
            subscriber = self.subscriber(first.address, peer_timeout=0.2)
        eventually(lambda: has_status(subscriber))
        first.close()
        eventually(lambda: not has_status(subscriber))
        subscriber._client._silent_checks = 1000
        self.publisher(first.address)
        eventually(lambda: has_status(subscriber))
        with self.assertRaises(TimeoutError):
            subscriber.wait(timeout=0)

    def test_a_restarted_one_that_reuses_a_number_gives_no_mix(self):
        first = self.publisher(OWN_ADDRESS)
        first.publish(weights(5), version=1)
        subscriber = self.subscriber(first.address)
        state = weights(0)
        reached, released = self.hold_at(1)
        fetch = self.pool.submit(subscriber.fetch, state, timeout=LIMIT_S)
        self.assertTrue(reached.wait(LIMIT_S))
        first.close()
        self.assertIsNone(subscriber.version)
        self.publisher(first.address).publish(weights(1))
        released.set()
        self.assertEqual(fetch.result(), 1)
        self.assertTrue(is_version(state, 1))

    def test_one_that_fails_to_copy_a_version_may_publish_it_again(self):
        publisher = self.publisher()
        with mock.patch.object(Snapshot, "fill", side_effect=MemoryError), self.assertRaises(MemoryError):
            publisher.publish(weights(1), version=1)
        publisher.publish(weights(1), version=1)
        self.assertEqual(self.fetch(self.subscriber(publisher.address)), 1)

    def test_one_may_be_closed_by_a_signal_handler_while_it_publishes(self):
        publisher = self.publisher()
        self.addCleanup(signal.signal, signal.SIGUSR1,
                        signal.signal(signal.SIGUSR1, lambda *_: publisher.close()))
        with mock.patch("numpy.copyto", side_effect=lambda *_: signal.raise_signal(signal.SIGUSR1)), \
                self.assertRaisesRegex(headrace.TransferError, "the WeightPublisher is closed"):
            publisher.publish(weights(1))

    def test_one_is_asked_whether_it_lives_during_a_busy_fetch(self):
        publisher = self.publisher(peer_timeout=0.1)
        publisher.publish(weights(1))
        subscriber = self.subscriber(publisher.address)
        subscriber.wait(timeout=LIMIT_S)
        session = subscriber._client._session
        send = protocol.Connection.send

        async def send_and_report_more(connection, message):
            if isinstance(message, protocol.Progress):
                session.post(message)
            await send(connection, message)

        async def report():
            session.post(protocol.Progress(1, 0, ""))

        with mock.patch.object(protocol.Connection, "send", send_and_report_more):
            subscriber._thread.run(report)
            for _ in range(5):
                status = session.status
                eventually(lambda: session.status is not status)

    def test_one_whose_copy_is_damaged_ends_the_fetch(self):
        publisher = self.publisher()
        publisher.publish(weights(1))
        publisher._snapshots[0]._data[-1] ^= 1
        subscriber = self.subscriber(publisher.address)
        with self.assertRaisesRegex(headrace.TransferError, "does not match its digest"):
            self.fetch(subscriber)
        self.assertIsNone(subscriber.version)


class OtherProtocols(WeightsCase):
    def test_a_subscriber_names_both_versions_or_the_fault(self):
        for tag, data, text in [(OWN_TAG + 1, b"", "version 2 of the weights .* this end version 1"),
                                (7, b"", "does not publish or fetch weights"),
                                (OWN_TAG, b'["Status",-1,5]', "broke the weights protocol")]:
            with self.subTest(text), self.engine().listen() as listener:
                finish = self.start_fetch(self.subscriber(listener.address))
                channel = listener.accept(LIMIT_S)
                channel.send(tag, data).wait(LIMIT_S)
                with self.assertRaisesRegex(headrace.TransferError, text):
                    finish()

    def test_a_publisher_answers_another_version_with_its_own(self):
        channel = self.engine().connect(self.publisher().address)
        channel.send(OWN_TAG + 1, b"").wait(LIMIT_S)
        self.assertEqual(channel.recv().wait(LIMIT_S).tag, OWN_TAG)

    def test_a_publisher_drops_a_peer_that_sends_nonsense_and_goes_on(self):
        publisher, engine = self.publisher(), self.engine()
        publisher.publish(weights(1))
        for data in (b"\xff", b"7", b"[[]]", b'["Hello"]', b'["Hello",1]', b'["Ping"]'):
            with self.subTest(data), self.assertRaises(headrace.TransferError):
                channel = engine.connect(publisher.address)
                channel.send(OWN_TAG, data).wait(LIMIT_S)
                channel.recv().wait(LIMIT_S)
        self.assertEqual(self.fetch(self.subscriber(publisher.address)), 1)

    def test_the_digest_is_gmac_with_a_key_and_nonce_of_zeros(self):
        # This is the first test case of GCM's specification.
        self.assertEqual(headrace._native.digest_chunk([]).hex(), "58e2fccefa7e3061367f1d57a4e7455a")
