"""A connection between two ranks, on which neither ever waits for the other. Collectives would make them take turns."""

import contextlib
import os
import queue
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Protocol

from megatron_rl.endpoints import interface_towards
from megatron_rl.generation.ranks.messages import Lost, Message


class Peer(Protocol):
    def send(self, message: Message) -> None: ...


type Deliver = Callable[[Peer, Message], None]


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: bytes = field(repr=False)
    """Messages are pickled, so none is read from a process that does not know this."""


class Channel:
    """One thread writes what is sent, and another reads and delivers."""

    def __init__(self, connection: Connection, deliver: Deliver) -> None:
        self._deliver = deliver
        self._outgoing: queue.SimpleQueue[Message] = queue.SimpleQueue()
        _in_background(self._repeat, lambda: connection.send(self._outgoing.get()))
        _in_background(self._repeat, lambda: deliver(self, connection.recv()))

    def send(self, message: Message) -> None:
        self._outgoing.put(message)

    def _repeat(self, work: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    work()
        finally:
            self._deliver(self, Lost())


def listen(towards: str, deliver: Deliver) -> Address:
    """Accept channels for as long as the process lives, on the interface that leads to the host `towards`."""
    family, host = interface_towards(towards)
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    address = Address(host, listener.getsockname()[1], os.urandom(32))

    def admit(connection: Connection) -> None:
        try:
            deliver_challenge(connection, address.key)
            answer_challenge(connection, address.key)
        except (AuthenticationError, OSError, EOFError):
            connection.close()
        else:
            Channel(connection, deliver)

    def accept() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                _in_background(admit, _as_connection(listener.accept()[0]))

    _in_background(accept)
    return address


def connect(address: Address, deliver: Deliver) -> Channel:
    connection = _as_connection(socket.create_connection((address.host, address.port)))
    try:
        answer_challenge(connection, address.key)
        deliver_challenge(connection, address.key)
    except (AuthenticationError, EOFError):
        raise ConnectionRefusedError("what listens there does not know the key") from None
    return Channel(connection, deliver)


def _as_connection(stream: socket.socket) -> Connection:
    stream.setblocking(True)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(stream.detach())


def _in_background[*Ts](work: Callable[[*Ts], None], *args: *Ts) -> None:
    threading.Thread(target=work, args=args, name="channel", daemon=True).start()
