"""What the pretend NCCL's ranks talk over. A wait for a peer ends only when it is closed here."""

import collections
import contextlib
import pickle
import socket
import threading
import time

from rankwise.comm.runtime.workers.local.framing import recv_frames, send_frames


class Aborted(Exception):
    pass


class Wires:
    def __init__(self, name, rank, size):
        self._rank, self._size = rank, size
        self._inbox = collections.defaultdict(collections.deque)
        self._changed, self.closed = threading.Condition(), threading.Event()
        self._sockets = {}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}-{rank}")
            listener.listen(size)
            for peer in range(rank):
                self._sockets[peer] = connection = socket.socket(socket.AF_UNIX)
                while connection.connect_ex(f"\0{name}-{peer}"):
                    time.sleep(0.01)
                connection.send(bytes([rank]))
            for _ in range(rank + 1, size):
                connection = listener.accept()[0]
                self._sockets[connection.recv(1)[0]] = connection
        for peer in self._sockets:
            threading.Thread(target=self._listen, args=(peer,), daemon=True).start()

    def _listen(self, peer):
        with contextlib.suppress(OSError):
            while True:
                self._deliver(peer, *pickle.loads(recv_frames(self._sockets[peer])[0]))

    def _deliver(self, peer, topic, form, data):
        with self._changed:
            self._inbox[peer, topic].append((form, data))
            self._changed.notify_all()

    def put(self, peer, topic, form, data):
        if peer == self._rank:
            self._deliver(peer, topic, form, data)
        else:
            with contextlib.suppress(OSError):
                send_frames(self._sockets[peer], [pickle.dumps((topic, form, data))])

    def take(self, peer, topic, form):
        with self._changed:
            self._changed.wait_for(lambda: self._inbox[peer, topic] or self.closed.is_set())
            if self.closed.is_set():
                raise Aborted
            theirs, data = self._inbox[peer, topic].popleft()
        if theirs != form:
            raise ValueError(f"rank {self._rank} called {form}, and rank {peer} {theirs}")
        return data

    def exchange(self, topic, form, parts):
        """Gives each rank its part, and returns each one's part for this rank."""
        for peer, part in enumerate(parts):
            self.put(peer, topic, form, part)
        return [self.take(peer, topic, form) for peer in range(self._size)]

    def close(self):
        with self._changed:
            self.closed.set()
            self._changed.notify_all()
        for connection in self._sockets.values():
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
