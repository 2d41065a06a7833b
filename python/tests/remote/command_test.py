"""The life of `headrace worker`: its start, its restarts and its end."""
import json
import os
import signal
import socket
import subprocess
import sys
from unittest import mock

import headrace_feed
import torch
from headrace import _supervisor, _workers
from samples import Augmented, Gated, Unusual
from support import LIMIT_S, RemoteCase, eventually, is_gone, loader, plain


class EndTest(RemoteCase):
    def start_held_epoch(self):
        """Gives a command whose two processes are each in the middle of a batch, and their epoch."""
        command = self.start(Gated(self.folder), "--processes", 2, "--dataset-name", "gated")
        self.loader = loader(Augmented(), sampler=range(32, 96), workers=command.addresses,
                             dataset_name="gated")
        batches = iter(self.loader)
        eventually(lambda: len(self.reads()) == 2)
        return command, batches

    def reads(self):
        """Gives the sample and the pid of each."""
        return [tuple(map(int, path.name.split("-")[1:])) for path in self.folder.glob("read-*")]

    def assert_whole(self, batches):
        self.assertEqual(plain(batches), plain(loader(Augmented(), sampler=range(32, 96))))

    def test_sigterm_delivers_what_was_begun_and_a_successor_makes_the_rest(self):
        command, batches = self.start_held_epoch()
        children = command.children()
        begun = {sample for sample, _ in self.reads()}
        command.send()
        eventually(lambda: [worker.threads for worker in self.loader.stats().workers] == [0, 0])
        (self.folder / "open").touch()
        self.assertEqual(command.wait(), 0)
        self.assertTrue(all(map(is_gone, children)))
        self.assertNotIn("killed", command.errors())
        self.start(Gated(self.folder), "--dataset-name", "gated", "--listen", command.addresses[0])
        self.assert_whole(batches)
        # Both may have begun the same batch, but the successor must have had to make neither's.
        self.assertEqual({pid for sample, pid in self.reads() if sample in begun},
                         {child.pid for child in children})

    def test_a_second_signal_kills(self):
        command, batches = self.start_held_epoch()
        children = command.children()
        command.send(signal.SIGINT)
        eventually(lambda: "draining" in command.errors())
        command.send(signal.SIGTERM)
        self.assertEqual(command.wait(), 128 + signal.SIGTERM)
        eventually(lambda: all(map(is_gone, children)))

    def test_a_drain_ends_though_a_batch_never_does(self):
        with mock.patch.multiple(_supervisor, DRAIN_LIMIT_S=0, _EXIT_GRACE_S=0.1):
            command, batches = self.start_held_epoch()
        command.send()
        self.assertEqual(command.wait(), 0)
        self.assertIn("is being killed", command.errors())

    def test_no_process_outlives_a_killed_command(self):
        command, batches = self.start_held_epoch()
        children = command.children()
        command.kill()
        eventually(lambda: all(map(is_gone, children)))

    def test_killed_and_frozen_processes_are_replaced_on_their_ports(self):
        with mock.patch.object(_supervisor, "_FROZEN_S", 0.2):
            command, batches = self.start_held_epoch()
        killed, frozen = command.children()
        killed.kill()
        frozen.suspend()
        eventually(lambda: is_gone(frozen))
        (self.folder / "open").touch()
        eventually(lambda: [(worker.losses, worker.state) for worker in self.loader.stats().workers]
                   == 2 * [(1, "ready")])
        self.assert_whole(batches)
        self.assertIn(f"(pid {killed.pid}) was killed by signal", command.errors())
        self.assertIn(f"(pid {frozen.pid}) was frozen", command.errors())

    def test_a_stuck_process_is_replaced(self):
        command = self.start(Unusual, "--batch-timeout", 1)
        batches = iter(loader(Unusual(), sampler=[4], workers=command.addresses))
        eventually(lambda: "stuck on a batch for 1 s" in command.errors())
        del batches
        self.assertEqual(len(list(loader(Unusual(), sampler=[5], workers=command.addresses))), 1)

    def test_a_batch_that_kills_its_processes_fails_and_the_command_goes_on(self):
        workers = self.start(Unusual).addresses
        with self.assertRaisesRegex(RuntimeError, "workers were lost"):
            list(loader(Unusual(), sampler=[3], workers=workers))
        self.assertEqual(len(list(loader(Unusual(), sampler=[5], workers=workers))), 1)

    def test_ctrl_c_as_a_batch_is_given_up_does_not_leave_it_awaited(self):
        def check(workers):
            if isinstance(sys.exc_info()[1], headrace_feed.BatchError):
                raise KeyboardInterrupt

        batches = iter(loader(Unusual(), batch_size=None, sampler=[3, 5], prefetch_factor=2,
                              workers=self.start(Unusual).addresses))
        with mock.patch.object(_workers.Workers, "_check", check), self.assertRaises(KeyboardInterrupt):
            next(batches)
        with self.assertRaisesRegex(RuntimeError, "interrupted"):
            next(batches)

    def test_the_command_ends_when_its_processes_no_longer_start(self):
        def set_up(worker_id):
            if (self.folder / "broken").exists():
                raise OSError("the disk has gone")

        command = self.start(torch.utils.data.DataLoader(Augmented(), worker_init_fn=set_up))
        self.assertTrue(command.addresses)
        (self.folder / "broken").touch()
        command.children()[0].kill()
        self.assertEqual(command.wait(), 1)
        self.assertRegex(command.errors(), "(?s)the disk has gone.*before it listened, 5 times in a row")


class StartTest(RemoteCase):
    def test_the_command_serves_a_module_of_the_current_directory(self):
        (self.folder / "squares.py").write_text("dataset = [number * number for number in range(8)]\n")
        # Unlike -m, the installed script does not have the current directory on its path.
        script = "import sys; del sys.path[0]; from headrace.__main__ import main; sys.exit(main())"
        with subprocess.Popen([sys.executable, "-c", script, "worker", "squares:dataset", "--processes", "2"],
                              cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
                              start_new_session=True) as command:
            try:
                workers = json.loads(command.stdout.readline().partition("workers=")[2])
                batches = loader([number * number for number in range(8)], workers=workers)
                self.assertEqual([batch.tolist() for batch in batches], [[0, 1, 4, 9], [16, 25, 36, 49]])
                # Ctrl-C reaches the whole group.
                os.killpg(command.pid, signal.SIGINT)
                self.assertNotIn("Traceback", command.communicate(timeout=LIMIT_S)[1])
                self.assertEqual(command.returncode, 0)
            finally:
                command.kill()

    def test_bad_input_is_named(self):
        def broken():
            raise KeyError("no such split")

        (self.folder / "needy.py").write_text("import absent_dependency\n")
        taken = socket.create_server(("127.0.0.1", 0))
        self.addCleanup(taken.close)
        port = taken.getsockname()[1]
        failing = torch.utils.data.DataLoader(Augmented(), worker_init_fn=lambda worker_id: broken())
        cases = [
            (["absent:make"], 1, "there is no module 'absent'"),
            (["needy:make"], 1, "importing 'needy' raised .*absent_dependency"),
            (["samples:absent"], 1, "'samples' has no 'absent'"),
            (["samples.py"], 1, "not like MODULE:FACTORY"),
            ([broken], 1, "(?s)in broken.*served:make raised KeyError"),
            ([lambda: None], 1, "type NoneType, and must give a Dataset"),
            ([failing], 1, "(?s)no such split.*before it listened"),
            ([Augmented, "--listen", f"127.0.0.1:{port}"], 1, f"127.0.0.1:{port}: Address already in use"),
            ([Augmented, "--listen", "0.0.0.0:0"], 1, "beyond loopback.*--key-file.*--trust-network"),
            ([Augmented, "--listen", "127.0.0.1:65535", "--processes", 2], 1, "the last port is 65535"),
            ([Augmented, "--key-file", self.folder / "absent.key"], 1, "absent.key"),
            ([Augmented, "--listen", "7000"], 2, "not like 127.0.0.1:7000"),
            ([Augmented, "--processes", 0], 2, "not a number from 1 to 256"),
            ([Augmented, "--batch-timeout", "nan"], 2, "not a number of seconds"),
        ]
        for arguments, status, words in cases:
            with self.subTest(words):
                command = self.start(*arguments, prepare=lambda: os.chdir(self.folder))
                self.assertEqual(command.wait(), status)
                self.assertRegex(command.errors(), words)
