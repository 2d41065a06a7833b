"""Windows, lists and notices."""
import numpy as np

import headrace
from headrace import PieceList
from support import LIMIT_S, EngineCase, random_bytes


class ListsTest(EngineCase):
    def test_shuffled_blocks_are_written_with_a_notice_and_read_back(self):
        count, size = 3000, 4096
        source = random_bytes(count * size).reshape(count, size)
        local, remote = (np.random.default_rng(seed).permutation(count) for seed in (1, 2))
        for transport, threads in (("shm", 1), ("tcp", 1), ("shm", 2), ("tcp", 2)):
            with self.subTest(transport=transport, threads=threads):
                a, b = self.pair(transports=[transport], threads=threads)
                cache, back = np.zeros_like(source), np.zeros_like(source)
                window = self.far.expose([cache[:1000], cache[1000:]])
                self.assertEqual(window.nbytes, count * size)
                pieces = PieceList.blocks([source[:7], source[7:]], local, remote, size)
                self.assertEqual((len(pieces), pieces.nbytes), (count, count * size))
                write = a.write(window.token, pieces, notice=(9, b"whole"))
                self.assertEqual(b.recv().wait(LIMIT_S), (5, 9, b"whole"))
                self.assert_same(cache[remote], source[local])
                self.assertEqual(write.wait(LIMIT_S).size, count * size)
                a.read(window.token, PieceList(back, local * size, remote * size, size)).wait(LIMIT_S)
                self.assert_same(back, source)

    def test_one_range_is_written_and_read_at_an_offset(self):
        a, b = self.pair()
        memory, into = bytearray(b"." * 10), bytearray(4)
        with b.expose(memory) as window:
            a.write(window.token, [b"ab", b"cd"], 3, notice=(1, b""))
            b.recv(1).wait(LIMIT_S)
            a.read(window.token, into, offset=2).wait(LIMIT_S)
            self.assertEqual((memory, into), (b"...abcd...", b".abc"))
            error = self.failure(a.write(window.token, b"abc", 8), "out_of_range")
            self.assertEqual((error.piece, str(error)[-8:]), (None, "10 bytes"))
        self.failure(a.read(window.token, into), "stale_window")

    def test_a_direct_window_is_served_where_there_is_no_rdma_and_stats_say_why(self):
        a, b = self.pair(transports=["tcp"])
        for owner in (b, self.far):
            memory = bytearray(4)
            with owner.expose(memory, direct=True) as window:
                a.write(window.token, b"abcd").wait(LIMIT_S)
                self.assertEqual(memory, b"abcd")
                self.assertIn("needs an Rdma rail", str(b.stats().fallbacks))
        with self.assertRaisesRegex(TypeError, "direct must be True or False"):
            b.expose(memory, direct="yes")

    def test_index_arrays_are_of_any_integer_type_and_stride(self):
        a, b = self.pair()
        memory = bytearray(6)
        window = b.expose(memory)
        unaligned = np.frombuffer(bytearray(25), np.int64, 3, 1)
        unaligned[:] = 4, 2, 0
        for local in ([4, 2, 0], range(4, -1, -2), np.arange(5)[::-2], unaligned,
                      *(np.array([4, 2, 0], kind) for kind in ("i1", "u2", "i4", "u8", ">i8", ">u8"))):
            with self.subTest(local=local):
                memory[:] = bytes(6)
                pieces = PieceList([b"abc", b"def"], local, (0, 1, 3), np.array([1, 2, 2], np.uint8))
                a.write(window.token, pieces).wait(LIMIT_S)
                self.assertEqual(memory, b"ecdab\0")
        empty = PieceList(b"", [], [], [])
        self.assertEqual(a.write(window.token, empty, notice=(1, b"")).wait(LIMIT_S).size, 0)
        b.recv(1).wait(LIMIT_S)

    def test_bad_arguments_are_named(self):
        a, _ = self.pair()
        memory, token = bytearray(8), bytes(16)
        for call, kind, text in (
                (lambda: PieceList(memory, [0.0], [0], [1]), TypeError, "local_offsets .*float64"),
                (lambda: PieceList(memory, [0], [True], [1]), TypeError, "remote_offsets .*bool"),
                (lambda: PieceList(memory, [0], [0], [2**64]), TypeError, "sizes .*64 bits"),
                (lambda: PieceList(memory, [0], [0], 1.5), TypeError, "sizes must be an integer"),
                (lambda: PieceList(memory, 0, [0], [1]), TypeError, "local_offsets must be an array"),
                (lambda: PieceList(memory, [[0]], [0], [1]), ValueError, "local_offsets .*one dimension"),
                (lambda: PieceList(memory, [0, 1], [0], 1), ValueError, "has 2, remote_offsets has 1"),
                (lambda: PieceList.blocks(memory, [0, 1], [0, -1], 1), ValueError, r"blocks\[1\] is -1"),
                (lambda: PieceList.blocks(memory, [0], [0], 0), ValueError, "block_size"),
                (lambda: a.read(token, PieceList([memory, b"x"], [0], [0], 1)), ValueError,
                 "item 1 .*read-only"),
                (lambda: a.write(token, PieceList(memory, [0], [0], 1), 4), ValueError, "offset must be 0"),
                (lambda: a.write(token[1:], memory), ValueError, "token must be the 16 bytes"),
                (lambda: a.write(token, memory, notice=b"done"), TypeError, "notice must be a pair"),
                (lambda: a.expose(memory, "rw"), ValueError, "access must be")):
            with self.subTest(text), self.assertRaisesRegex(kind, text):
                call()
        with self.assertRaises(headrace.TransferError) as raised:
            PieceList(memory, [0, 1, -2], [0, 1, 2], 1)
        self.assertEqual(raised.exception.piece, 2)

    def test_a_refused_list_names_its_piece_and_moves_nothing(self):
        a, b = self.pair()
        memory, source = bytearray(40), b"x" * 44
        window, read_only = b.expose(memory), b.expose(memory, "read")
        for token, local, remote, code, piece, text in (
                (window.token, [0, 1, 2], [0, 1, 10], "out_of_range", 2, "window, which has 40 bytes"),
                (window.token, [0, 11, 2], [0, 1, 2], "out_of_range", 1, "own memory, which has 44 bytes"),
                (window.token, [0, 2**62], [0, 1], "out_of_range", 1, "own memory, which has 44 bytes"),
                (window.token, [0, 10], [0, 2**62], "out_of_range", 1, "in the window overflows"),
                (read_only.token, [0, 1], [0, 2], "access_denied", 0, "does not allow")):
            with self.subTest(text):
                write = a.write(token, PieceList.blocks(source, local, remote, 4), notice=(1, b"refused"))
                error = self.failure(write, code)
                self.assertEqual(error.piece, piece)
                self.assertRegex(str(error), f"^write was refused at piece {piece}: .*{text}")
        for local, remote, text in ((41, 0, "own memory, which has 44"), (40, 2**64 - 2, "window overflows")):
            pieces = PieceList(source, [local], np.array([remote], np.uint64), 4)
            self.assertIn(text, str(self.failure(a.write(window.token, pieces), "out_of_range")))
        a.send(1, b"last")
        self.assertEqual((b.recv(1).wait(LIMIT_S).data, memory), (b"last", bytes(40)))

    def test_a_window_of_the_engine_is_open_to_later_channels_and_that_of_a_channel_is_not(self):
        _, b = self.pair()
        for_all, for_one, into = self.far.expose(b"all", "read"), b.expose(b"one", "read"), bytearray(3)
        later, _accepted = self.connect()
        later.read(for_all.token, into).wait(LIMIT_S)
        self.assertEqual(into, b"all")
        self.failure(later.read(for_one.token, into), "stale_window")
