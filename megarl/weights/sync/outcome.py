"""How a sync went for each server. A fault is recorded and not raised, so that the other servers go on."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from megarl.config.sync import PauseMode
from megarl.errors import MegarlError
from megarl.inference.admin import AdminClient, ServerFailure
from megarl.records import Endpoint
from megarl.weights.sync.link import LinkError
from megarl.weights.sync.link_thread import LinkThreadStuck


@dataclass
class Outcome:
    """How one server's sync went, as one learner rank saw it."""

    failure: str | None = None  # a fault of the server itself
    link_failure: str | None = None  # a fault of its link, which may only be the effect of one elsewhere
    fatal: bool = False  # a restart of the server would not cure it
    received: int = 0  # bytes, by all the server's ranks together

    @property
    def reason(self) -> str | None:
        return self.failure or self.link_failure


@dataclass(eq=False)
class SyncTarget:
    """A server that is being synced, with the outcome so far. Only learner rank 0 calls its `admin`."""

    admin: AdminClient
    tp_size: int = 0  # the server's ranks; rank 0 learns it at first contact
    pause: PauseMode | None = None  # how it was paused; None while it serves
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def endpoint(self) -> Endpoint:
        return self.admin.endpoint

    @contextmanager
    def recording_faults(self) -> Iterator[None]:
        """End the block at a fault of this server or its link, and put the fault into the outcome."""
        try:
            yield
        except LinkThreadStuck as error:
            self.outcome.failure = self.outcome.link_failure = str(error)
            self.outcome.fatal = True
        except LinkError as error:
            self.outcome.link_failure = self.outcome.link_failure or str(error)
        except (ServerFailure, MegarlError) as error:
            if not self.outcome.fatal:
                self.outcome.failure = str(error)
                self.outcome.fatal = isinstance(error, MegarlError)


def healthy(servers: Iterable[SyncTarget]) -> list[SyncTarget]:
    """The servers for which this rank has recorded no fault. Another rank may have."""
    return [server for server in servers if server.outcome.reason is None]


def for_each(servers: Iterable[SyncTarget], action: Callable[[SyncTarget], None]) -> None:
    """Act on all healthy servers at once, so that none waits for another. A fault goes into its outcome."""

    def attempt(server: SyncTarget) -> None:
        with server.recording_faults():
            action(server)

    if targets := healthy(servers):
        with background(len(targets)) as pool:
            list(pool.map(attempt, targets))


@contextmanager
def background(threads: int) -> Iterator[ThreadPoolExecutor]:
    """A thread pool that waits for its tasks at the end of the block, unless Ctrl-C ended the block."""
    pool, interrupted = ThreadPoolExecutor(threads, "sync"), False
    try:
        yield pool
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        pool.shutdown(wait=not interrupted)
