"""A long link on loopback: a relay that holds every byte back, and sets no limit on bandwidth.

It shows what the protocol's own round trips and windows cost. TCP sees no delay, so its slow start
and its buffers are not part of it.
"""

import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

HOST = "127.0.0.1"
READ_BYTES = 120 << 10


@contextmanager
def delayed(port: int, round_trip_seconds: float) -> Iterator[int]:
    """Returns the port of a relay to `port`."""
    with socket.create_server((HOST, 0)) as listener:
        accepting = threading.Thread(target=accept, args=(listener, port, round_trip_seconds))
        accepting.start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            accepting.join()


def accept(listener: socket.socket, port: int, round_trip_seconds: float) -> None:
    with suppress(OSError):
        while True:
            near, _ = listener.accept()
            # TCP's own handshake.
            time.sleep(round_trip_seconds)
            far = socket.create_connection((HOST, port))
            for source, sink in ((near, far), (far, near)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                carry(source, sink, round_trip_seconds / 2)


def carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        with suppress(OSError):
            while data := source.recv(READ_BYTES):
                on_the_way.put((time.monotonic() + seconds, data))
        on_the_way.put((time.monotonic() + seconds, b""))

    def send() -> None:
        with suppress(OSError):
            while True:
                due, data = on_the_way.get()
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                if not data:
                    return sink.shutdown(socket.SHUT_WR)
                sink.sendall(data)

    for task in (receive, send):
        threading.Thread(target=task, daemon=True).start()
