"""Messages between CPU tensors, which receives select by tag and by source, as with gloo.

The collectives deliver a peer's messages in order. So each goes behind an envelope that has its
tag, and whichever receive needs that peer's next message reads it on behalf of all. A message that
nobody waits for yet is kept. A receive from any source learns from the board which peer to read.
"""

import collections
import operator
import struct
import threading
from dataclasses import dataclass

import torch
from torch import Tensor

from .._collectives import Collectives
from .._deadlines import running_time
from .._errors import (
    AbortedError,
    DeadlineError,
    Error,
    InvalidError,
    MismatchError,
    PeerFailedError,
)
from ._board import Board, is_present, naps
from ._operations import NAMES, span

#: A message's tag, elements, bytes and type.
HEADER = struct.Struct("=qqq40s")
#: A message that fits travels in its envelope, after the header.
ENVELOPE_BYTES = 1024
#: How long the last announcements of ranks that have left may take to arrive.
STRAGGLER_SECONDS = 1.0


class WithdrawnError(AbortedError):
    """A receive from any source was given up. No peer waits for it, so the group has not failed."""


@dataclass(eq=False)
class Message:
    source: int
    tag: int
    count: int
    dtype: str
    #: Its bytes, unless they went straight into the tensor of a receive.
    data: Tensor | None = None


@dataclass(eq=False)
class Receive:
    tensor: Tensor
    #: `None` stands for any.
    source: int | None
    tag: int
    message: Message | None = None

    def selects(self, message: Message) -> bool:
        return self.tag == message.tag and self.source in (None, message.source)

    def check(self, message: Message) -> None:
        for what, theirs, mine in (
            ("element type", message.dtype, NAMES[self.tensor.dtype]),
            ("size", message.count, self.tensor.numel()),
        ):
            if theirs != mine:
                raise MismatchError(
                    f"ranks disagree on the {what} of a message with tag {self.tag}: "
                    f"rank {message.source} gave {theirs}, and this rank {mine}"
                )


def checked_tag(tag: int) -> int:
    if not -(1 << 63) <= operator.index(tag) < 1 << 63:
        raise InvalidError(f"the tag is {tag}, and should fit in 64 bits with a sign")
    return operator.index(tag)


def bytes_of(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)


class Mailbox:
    """Its calls block. Those that send to one peer must be made one after another."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._changed = threading.Condition()
        self._sent: collections.Counter[int] = collections.Counter()
        self._opened: collections.Counter[int] = collections.Counter()
        #: The peers whose next message some thread is reading.
        self._reading: set[int] = set()
        #: No receive of the one list selects a message of the other.
        self._waiting: list[Receive] = []
        self._kept: list[Message] = []
        #: Once set, a receive from any source ends if no message is there for it.
        self.closing = False

    def send(self, coll: Collectives, tensor: Tensor, peer: int, tag: int) -> None:
        data = bytes_of(tensor.detach().resolve_conj().resolve_neg().contiguous())
        raw = bytearray(ENVELOPE_BYTES)
        HEADER.pack_into(raw, 0, tag, tensor.numel(), len(data), NAMES[tensor.dtype].encode())
        envelope = torch.frombuffer(raw, dtype=torch.uint8)
        if enclosed := HEADER.size + len(data) <= ENVELOPE_BYTES:
            envelope[HEADER.size :][: len(data)] = data
        # This goes first, since the peer may leave as soon as it has the message.
        self._sent[peer] += 1
        self._board.announce_message(peer, self._sent[peer])
        coll.send(envelope, peer)
        if not enclosed:
            coll.send(data, peer)

    def receive(
        self, coll: Collectives, tensor: Tensor, source: int | None, tag: int, timeout: float
    ) -> int:
        """Receives the first message with `tag` from `source`, and returns who sent it."""
        receive = Receive(tensor.detach(), source, tag)
        with self._changed:
            receive.message = next(filter(receive.selects, self._kept), None)
            if receive.message:
                self._kept.remove(receive.message)
            else:
                self._waiting.append(receive)
        try:
            message = self._await(coll, receive, timeout)
        except (DeadlineError, PeerFailedError) as error:
            raise self._with_tags(error, receive) from None
        finally:
            with self._changed:
                if receive in self._waiting:
                    self._waiting.remove(receive)
        receive.check(message)
        if message.data is not None and message.count:
            receive.tensor.copy_(message.data.view(tensor.dtype).view(tensor.shape))
        return message.source

    def _await(self, coll: Collectives, receive: Receive, timeout: float) -> Message:
        comm, last_company = coll._comm, running_time()
        peers = [rank for rank in range(comm.size) if rank != comm.rank]
        for nap in naps(timeout):
            with self._changed:
                if receive.message:
                    return receive.message
                peer = self._readable(receive, comm.size)
                if peer is not None:
                    self._reading.add(peer)
                elif receive.source is None and self.closing and receive in self._waiting:
                    self._waiting.remove(receive)
                    raise WithdrawnError("the group was destroyed before any rank sent a message")
                else:
                    self._changed.wait(nap)
            if peer is not None:
                self._read(coll, peer)
            elif not receive.message:
                comm.check()
                if receive.source is not None or any(is_present(comm, one) for one in peers):
                    last_company = running_time()
                elif peers and running_time() > last_company + STRAGGLER_SECONDS:
                    raise PeerFailedError("`recv` from any source failed: all others have left")
        with self._changed:
            # Its message may be on its way in another thread, whose own waits have deadlines.
            while not receive.message and receive not in self._waiting:
                self._changed.wait(STRAGGLER_SECONDS)
                comm.check()
            if receive.message:
                return receive.message
            self._waiting.remove(receive)
        who = "any rank" if receive.source is None else f"rank {receive.source}"
        raise DeadlineError(
            f"rank {comm.rank} timed out after {timeout:g} s in `recv`: waiting for a message with "
            f"tag {receive.tag} from {who}; to wait longer, raise the group's timeout"
        )

    def _readable(self, receive: Receive, ranks: int) -> int | None:
        """Returns a peer whose next message `receive` should read now, if there is one."""
        if receive not in self._waiting:
            return None
        if receive.source is not None:
            return None if receive.source in self._reading else receive.source
        announced = [
            rank
            for rank in range(ranks)
            if rank not in self._reading and self._board.messages(rank) > self._opened[rank]
        ]
        # A busy sender must not starve the others.
        return min(announced, key=self._opened.__getitem__, default=None)

    def _read(self, coll: Collectives, peer: int) -> None:
        """Reads `peer`'s next message, and gives it to a receive or keeps it."""
        raw = bytearray(ENVELOPE_BYTES)
        coll.recv(envelope := torch.frombuffer(raw, dtype=torch.uint8), peer)
        tag, count, size, dtype = HEADER.unpack_from(raw)
        message = Message(peer, tag, count, dtype.rstrip(b"\0").decode())
        with self._changed:
            receive = self._claim(message)
        if HEADER.size + size <= ENVELOPE_BYTES:
            message.data = envelope[HEADER.size :][:size]
        elif receive and span(receive.tensor):
            receive.check(message)
            coll.recv(bytes_of(receive.tensor), peer)
        else:
            message.data = envelope.new_empty(size)
            coll.recv(message.data, peer)
        with self._changed:
            if receive := receive or self._claim(message):
                receive.message = message
            else:
                self._kept.append(message)
            self._opened[peer] += 1
            self._reading.remove(peer)
            self._changed.notify_all()

    def _claim(self, message: Message) -> Receive | None:
        receive = next((one for one in self._waiting if one.selects(message)), None)
        if receive:
            self._waiting.remove(receive)
        return receive

    def _with_tags(self, error: Error, receive: Receive) -> Error:
        """Adds to the error of a receive that its message may have come with another tag."""
        with self._changed:
            tags = {one.tag for one in self._kept if receive.source in (None, one.source)}
        if not tags:
            return error
        return type(error)(
            f"{error}\n  the receive has tag {receive.tag}, and the messages that have come "
            f"have tags {sorted(tags)[:8]}"
        )
