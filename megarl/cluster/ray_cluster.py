"""Connecting the learner's ranks to Ray: a private cluster that they start, or one that the user has."""

import contextlib
import importlib
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator

from megarl.cluster.gpus import visible_gpus
from megarl.cluster.nodes import ClusterFile, learner_node
from megarl.cluster.ranks import Ranks
from megarl.cluster.raylet import SAME_PRIORITY, ray_settings, start_raylet
from megarl.config.schema import Config
from megarl.errors import MegarlError, RolloutFailure
from megarl.processes.child import Child
from megarl.processes.network import LOOPBACK
from megarl.rundir.folder import RunFolder

_NOTICE_SECONDS = 2  # for a node's process to end, once its raylet has
_DISCONNECT_SECONDS = 30
_CONNECT_TRIES = 3  # of 40 s each; Ray's own 20 would take a quarter of an hour


@contextlib.contextmanager
def ray_cluster(
    config: Config, ranks: Ranks, folder: RunFolder, cleanup: contextlib.ExitStack
) -> Iterator[None]:
    """Connect every rank to Ray.

    Stopping this machine's Ray node is left to `cleanup`, which runs after any error has been reported.
    Otherwise the other ranks would fail for want of Ray, and their errors might hide the real one.
    """
    tries = os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", str(_CONNECT_TRIES))
    address, node = config.cluster.ray_address, None
    if not address:
        address, node = _start_private(config, ranks, folder, cleanup)
    namespace = ranks.run_on_rank0(lambda: f"megarl-{secrets.token_hex(8)}")
    import ray
    from ray._private import ray_constants

    # Ray reads the variable on import, and the user's code may have imported it already.
    ray_constants.NUM_REDIS_GET_RETRIES = int(tries)
    if not config.cluster.ray_address:
        _apply_settings(ranks.host)
    # The workers of a cluster that the user has started do not inherit our environment.
    workers = {"env_vars": SAME_PRIORITY} if config.cluster.ray_address else None
    try:
        ray.init(
            address,
            namespace=namespace,
            runtime_env=workers,
            log_to_driver=False,
            _node_ip_address=ranks.host,
        )
    except ConnectionError as error:
        raise MegarlError(f"cannot reach Ray at {address}: {error}") from error
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's Python handler cannot run during a collective
    try:
        yield
    except RolloutFailure:
        # The actors die with their node, and would get the blame.
        ended = node and not node.running(wait=_NOTICE_SECONDS)
        ranks.raise_any(f"Ray's node ended; see logs/{node.log.name}" if node and ended else None)
        raise
    _disconnect(ray.shutdown)
    ranks.barrier()  # Ray kills a rank that is still connected when its node stops
    if ranks.is_rank0:
        ClusterFile(folder).remove()


def _disconnect(shutdown: Callable[[], object]) -> None:
    """Leave the cluster. The run's work is saved by now, so a shutdown that hangs is not waited for."""
    (thread := threading.Thread(target=shutdown, daemon=True)).start()
    thread.join(_DISCONNECT_SECONDS)
    if thread.is_alive():
        print(f"megarl: Ray's client did not shut down in {_DISCONNECT_SECONDS} s", flush=True)


def _apply_settings(host: str) -> None:
    """Make Ray see `ray_settings`. It reads them on import, and the user's code may have imported it."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = host != LOOPBACK
    core = importlib.import_module("ray._raylet")  # its type stub lacks these two
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()


def _start_private(
    config: Config, ranks: Ranks, folder: RunFolder, cleanup: contextlib.ExitStack
) -> tuple[str, Child | None]:
    """Start a node on each learner machine. Returns the head's address, and this rank's node if any."""
    key = ranks.run_on_rank0(lambda: secrets.token_hex(32))
    os.environ.update(ray_settings(ranks.host, key))
    node: Child | None = None

    def start(head: str | None) -> str:
        nonlocal node
        spec = learner_node(config, ranks.host, head, visible_gpus(config.run.device), ranks.local_size)
        node, address = start_raylet(spec, key, folder.logs / f"ray-{socket.gethostname()}-{ranks.rank}.log")
        cleanup.callback(node.stop)
        return address

    address = ranks.run_on_rank0(lambda: start(None))
    if ranks.local_rank == 0 and not ranks.is_rank0:
        start(address)
    if ranks.is_rank0 and config.cluster.server_nodes:
        ClusterFile(folder).write(address, key)
    ranks.barrier()
    return address, node
