"""Publishing and fetching while nothing fails."""
import contextlib
import gc
import secrets
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import headrace
import numpy as np
from headrace._weights import _without_wildcards

from support import LIMIT_S, WeightsCase, eventually, has_status, is_version, weights


class Versions(WeightsCase):
    def test_the_source_sends_one_copy_of_each_version(self):
        for options in ({"transports": ["tcp"]}, {"transports": ["shm"]}, {"threads": 2}):
            with self.subTest(**options):
                publisher = self.publisher(**options)
                subscribers = [self.subscriber(publisher.address, **options) for _ in range(4)]
                for version in (1, 2):
                    fetches = [self.start_fetch(each, newer_than=each.version) for each in subscribers]
                    self.assertEqual(publisher.publish(weights(version)), version)
                    self.assertEqual([finish() for finish in fetches], [version] * 4)
                    self.assert_copies_sent(publisher, version)
                self.assertEqual(publisher.stats().subscribers, 4)

    def test_a_subscriber_serves_after_its_fetch_has_returned(self):
        publisher = self.publisher()
        publisher.publish(weights(1))
        first = self.subscriber(publisher.address)
        self.fetch(first)
        self.fetch(self.subscriber(publisher.address))
        self.assert_copies_sent(publisher, 1)

    def test_the_trainer_may_change_its_values_once_publish_returns(self):
        publisher = self.publisher()
        state = weights(1)
        publisher.publish(state)
        state["a"][:] = 0
        self.assertEqual(self.fetch(self.subscriber(publisher.address)), 1)

    def test_a_fetch_that_has_begun_finishes_its_version(self):
        publisher = self.publisher()
        publisher.publish(weights(1))
        reached, released = self.hold_at(1)
        finish = self.start_fetch(self.subscriber(publisher.address))
        self.assertTrue(reached.wait(LIMIT_S))
        for version in (2, 3, 4):
            publisher.publish(weights(version))
        released.set()
        self.assertEqual(finish(), 1)

    def test_a_fetch_whose_version_is_overwritten_starts_on_the_newest(self):
        publisher = self.publisher()
        fetches, releases = [], []
        for version in (1, 2):
            publisher.publish(weights(version))
            reached, released = self.hold_at(1)
            fetches.append(self.start_fetch(self.subscriber(publisher.address)))
            releases.append(released)
            self.assertTrue(reached.wait(LIMIT_S))
        publisher.publish(weights(3))
        for released in releases:
            released.set()
        self.assertEqual([finish() for finish in fetches], [1, 3])

    def test_a_timeout_before_any_byte_leaves_the_version_whole(self):
        publisher = self.publisher()
        subscriber = self.subscriber(publisher.address)
        publisher.publish(weights(7), version=7)
        state = weights(0)
        subscriber.fetch(state)
        with self.assertRaisesRegex(TimeoutError, "no version newer than 7"):
            subscriber.fetch(state, newer_than=7, timeout=0.05)
        self.assertEqual(subscriber.version, 7)
        self.assertTrue(is_version(state, 7))
        publisher.publish(weights(8))
        self.assertEqual(self.fetch(subscriber, newer_than=7), 8)

    def test_a_fetch_that_fails_leaves_no_values_for_the_collector(self):
        subscriber = self.subscriber(self.publisher().address)
        state = weights(0)
        value = weakref.ref(state["a"])
        gc.disable()
        self.addCleanup(gc.enable)
        with contextlib.suppress(TimeoutError):
            subscriber.fetch(state, timeout=0.01)
        del state
        eventually(lambda: value() is None)

    def test_wait_tells_of_a_version_and_fetches_nothing(self):
        publisher = self.publisher()
        subscriber = self.subscriber(publisher.address)
        with self.assertRaises(TimeoutError):
            subscriber.wait(timeout=0)
        publisher.publish(weights(0), version=0)
        self.assertEqual(subscriber.wait(timeout=LIMIT_S), 0)
        self.assertEqual(subscriber.wait(timeout=0), 0)
        waiting = self.pool.submit(subscriber.wait, newer_than=0, timeout=LIMIT_S)
        publisher.publish(weights(1))
        self.assertEqual(waiting.result(), 1)
        self.assertIsNone(subscriber.version)
        self.assert_copies_sent(publisher, 0)

    def test_the_first_poll_finds_a_version(self):
        publisher = self.publisher()
        publisher.publish({})
        subscriber = self.subscriber(publisher.address)
        eventually(lambda: has_status(subscriber))
        self.assertEqual(subscriber.wait(timeout=0), 1)

    def test_names_that_differ_are_shown_from_both_ends(self):
        publisher = self.publisher()
        state = {f"layer{number}": np.zeros(1) for number in range(9)}
        publisher.publish(state)
        prefixed = {f"module.{name}": value for name, value in state.items()}
        with self.assertRaisesRegex(ValueError, "'module.layer0' is not published; 'layer0' is missing here"):
            self.subscriber(publisher.address).fetch(prefixed, timeout=LIMIT_S)

    def test_subscribers_reach_each_other_with_the_key_and_others_are_refused(self):
        key_file = Path(self.stack.enter_context(tempfile.TemporaryDirectory()), "key")
        key_file.touch(0o600)
        key_file.write_text(secrets.token_hex(32))
        publisher = self.publisher(key_file=key_file)
        publisher.publish(weights(1))
        for _ in range(2):
            self.fetch(self.subscriber(publisher.address, key_file=key_file))
        self.assert_copies_sent(publisher, 1)
        with self.assertRaises(headrace.TransferError) as caught:
            self.fetch(self.subscriber(publisher.address))
        self.assertEqual(caught.exception.code, "wrong_key")

        polling = self.subscriber(publisher.address)
        with self.assertRaises(headrace.TransferError) as caught:
            with contextlib.suppress(TimeoutError):
                polling.wait(timeout=0)
            eventually(lambda: polling._client._session.failure)
            polling.wait(timeout=0)
        self.assertEqual(caught.exception.code, "wrong_key")

    def test_a_subscriber_that_listens_everywhere_gives_the_others_a_real_address(self):
        self.assertEqual(_without_wildcards("0.0.0.0:1,[::]:2,192.0.2.7:3", "192.0.2.1"),
                         "192.0.2.1:1,192.0.2.1:2,192.0.2.7:3")

    def test_a_subscriber_that_cannot_listen_warns_and_fetches(self):
        publisher = self.publisher()
        publisher.publish(weights(1))
        # The engine has no key, so it refuses this address.
        with mock.patch("headrace._weights._host_facing", return_value="0.0.0.0"), \
                self.assertWarnsRegex(RuntimeWarning, "serves no other.*key_file"):
            first = self.subscriber(publisher.address)
        self.fetch(first)
        self.fetch(self.subscriber(publisher.address))
        self.assert_copies_sent(publisher, 2)

    def test_closing_ends_a_fetch_on_another_thread(self):
        publisher = self.publisher()
        for closed in ("WeightSubscriber", "engine"):
            with self.subTest(closed):
                engine = self.engine()
                subscriber = self.stack.enter_context(headrace.WeightSubscriber(engine, publisher.address))
                finish = self.start_fetch(subscriber)
                eventually(subscriber._in_call.locked)
                with self.assertRaisesRegex(RuntimeError, "another thread"):
                    subscriber.wait()
                (engine if closed == "engine" else subscriber).close()
                with self.assertRaisesRegex(headrace.TransferError, f"the {closed} is closed"):
                    finish()

    def test_a_process_needs_neither_torch_nor_close(self):
        self.assertEqual(self.process("exit_without_closing").wait(LIMIT_S), 0)

    def test_a_child_that_was_forked_during_publish_can_close(self):
        self.assertEqual(self.process("fork_while_publishing").wait(LIMIT_S), 0)

    def test_bad_arguments_are_named(self):
        engine, publisher = self.engine(), self.publisher()
        subscriber = self.subscriber(publisher.address)
        publisher.publish({}, version=5)
        for text, call in [("engine must be", lambda: headrace.WeightPublisher(publisher.address)),
                           ("peer_timeout must be", lambda: headrace.WeightPublisher(engine, peer_timeout=0)),
                           ("address must be", lambda: headrace.WeightSubscriber(engine, "127.0.0.1")),
                           ("version must be above 5", lambda: publisher.publish({}, version=5)),
                           ("state_dict must be a mapping", lambda: publisher.publish([])),
                           ("each key", lambda: publisher.publish({1: weights(0)["b"]})),
                           ("newer_than must be", lambda: subscriber.fetch({}, newer_than="1")),
                           ("timeout must be", lambda: subscriber.fetch({}, timeout=-1))]:
            with self.subTest(text), self.assertRaisesRegex((TypeError, ValueError), text):
                call()
        self.assertEqual(subscriber.fetch({}, timeout=LIMIT_S), 5)
