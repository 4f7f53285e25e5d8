"""The line between a fork and the process that asked for it. execnet's own does not survive a fork."""

import os
from multiprocessing.connection import Connection


class Pipes:
    def __init__(self, reading: int, writing: int) -> None:
        self._reading = Connection(reading, writable=False)
        self._writing = Connection(writing, readable=False)

    @classmethod
    def of_another(cls, pid: int, descriptors: tuple[int, int]) -> "Pipes":
        """Open the ends that another process holds for us."""
        reading, writing = (f"/proc/{pid}/fd/{each}" for each in descriptors)
        return cls(os.open(reading, os.O_RDONLY), os.open(writing, os.O_WRONLY))

    def send(self, data: bytes) -> None:
        self._writing.send_bytes(data)

    def receive(self) -> bytes:
        return self._reading.recv_bytes()

    def speaks_within(self, seconds: float) -> bool:
        return self._reading.poll(seconds)

    def close(self) -> None:
        self._reading.close()
        self._writing.close()
