"""The errors of an Engine's requests. All else that the library refuses is a plain Error."""
from __future__ import annotations

from headrace_feed.errors import Error

__all__ = ["BadPieceError", "Error", "TransferError"]


class TransferError(Error):
    """A request failed. The text names the call, the cause and, if the channel has ended, its reason.

    `code` is the name of a C++ `Errc`, such as "peer_lost", or of a system error, such as "ECONNREFUSED".
    `piece` is the index of the piece for which a list was refused. `size` is the size of a message that did
    not fit. Both are None otherwise.
    """

    def __init__(self, text: str, code: str, piece: int | None = None, size: int | None = None) -> None:
        # All are arguments, so that it can be pickled.
        super().__init__(text, code, piece, size)
        self.code = code
        self.piece = piece
        self.size = size

    def __str__(self) -> str:
        return str(self.args[0])


class BadPieceError(TransferError, ValueError):
    """A PieceList cannot be made. Programs catch it as either of its bases."""
