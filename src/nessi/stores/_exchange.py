"""A short statement that the caller's event loop sends itself, since waking a thread costs more than the statement.

The event loop holds no lock while it waits, for it may be blocked or closed meanwhile. The connection's thread takes
over as soon as something else needs the connection, the caller has left, or the answer does not come in one piece.
"""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable


class Exchange[C](ABC):
    """The part of some work on a connection that neither blocks nor raises."""

    descriptor: int | None = None
    """Set once all is sent. It is a copy of the socket's, since the thread may close that while it is watched."""

    @abstractmethod
    def send(self, connection: C) -> None: ...

    @abstractmethod
    def is_answered(self, connection: C) -> bool: ...

    def watch(self, event_loop: asyncio.AbstractEventLoop, on_answer: Callable[[], None]) -> bool:
        if self.descriptor is not None:
            event_loop.add_reader(self.descriptor, on_answer)
        return self.descriptor is not None

    def stop_watching(self, event_loop: asyncio.AbstractEventLoop) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            event_loop.remove_reader(descriptor)
            os.close(descriptor)
