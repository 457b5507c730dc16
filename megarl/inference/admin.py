"""Blocking calls to the admin endpoints of an SGLang server: pausing it, updating its weights, probing it.

The weight sync and the supervisors go through this file, so they spell no endpoint or request field.
"""

import base64
import functools
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from megarl.config.sync import PauseMode
from megarl.errors import MegarlError
from megarl.records import Endpoint, ServerCapacity

type Checksums = list[dict[str, str]]  # for each of a server's ranks, each parameter's SHA-256 by name

_SERVED_MODEL = "target"  # SGLang's selector for the model itself, as against a speculative draft model


class ServerFailure(Exception):
    """A fault that a restart of the server may cure. A fault that it cannot cure is a `MegarlError`."""


class ServerRefusal(ServerFailure):
    """The server answered a call with an HTTP error."""


class AdminClient:
    """One server's admin endpoints, each as a method of the same name. It keeps no state.

    A call raises `ServerFailure` if the server is unreachable, refuses, or takes more than `timeout`
    seconds, and `MegarlError` if it rejects our key. No update flushes the cache or resumes by itself.
    """

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint, self.timeout = endpoint, timeout

    def server_info(self) -> dict[str, Any]:
        """The server's flags, under the field names of SGLang's `ServerArgs`."""
        return self._call("GET", "server_info", None, self.endpoint.api_key, self.timeout)

    def pause_generation(self, mode: PauseMode = "abort") -> None:
        """Stop generating. Running requests return with their tokens so far, or wait `in_place`."""
        self._post("pause_generation", mode=mode)

    def continue_generation(self) -> None:
        self._post("continue_generation", torch_empty_cache=False)

    def flush_cache(self) -> None:
        """Empty the prefix cache, whose keys and values came from the old weights."""
        # SGLang refuses to flush while it is busy, and keeps trying for this long.
        self._post(f"flush_cache?timeout={self.timeout / 2}")

    def release_memory_occupation(self, tags: list[str]) -> None:
        """Free these parts of an idle server's GPU memory: `weights`, `kv_cache` or `cuda_graph`."""
        self._post("release_memory_occupation", tags=tags)

    def resume_memory_occupation(self, tags: list[str]) -> None:
        """Allocate released parts again, at their old addresses. Their contents are garbage."""
        self._post("resume_memory_occupation", tags=tags)

    def update_weight_version(self, version: int) -> None:
        """Set the policy version that the server reports with the tokens that it samples."""
        self._post("update_weight_version", new_version=str(version), abort_all_requests=False)

    def begin_weight_update(self) -> None:
        """Open an update session, which SGLang requires around updates from tensors or a process group."""
        self._post("begin_weight_update", selector=_SERVED_MODEL)

    def end_weight_update(self, *, missing_ok: bool = False) -> None:
        """Close the update session. SGLang refuses if none is open, which `missing_ok` lets pass."""
        try:
            self._post("end_weight_update")
        except ServerRefusal:
            if not missing_ok:
                raise

    def update_weights_from_tensor(self, pickles: Sequence[bytes], loader: str, grace: float = 0.0) -> None:
        """Have rank r pass `pickles[r]`, a pickled list of (name, tensor), to a custom weight loader.

        `loader` is that function's import path. The call may take `grace` seconds beyond the timeout.
        """
        self._post(
            "update_weights_from_tensor",
            grace=grace,
            serialized_named_tensors=[base64.b64encode(data).decode() for data in pickles],
            load_format=loader,
            selector=_SERVED_MODEL,
            flush_cache=False,
        )

    def update_weights_from_disk(self, folder: Path) -> None:
        """Have the server load a Hugging Face folder."""
        # Without a format, a server that started on dummy weights would make up new ones.
        self._post(
            "update_weights_from_disk", model_path=str(folder), load_format="safetensors", flush_cache=False
        )

    def init_weights_update_group(self, group: str, store: tuple[str, int], size: int, backend: str) -> None:
        """Have the server's ranks join a process group as ranks 1 to `size` - 1, meeting at a TCP store."""
        host, port = store
        self._post(
            "init_weights_update_group",
            master_address=host,
            master_port=port,
            rank_offset=1,
            world_size=size,
            group_name=group,
            backend=backend,
        )

    def update_weights_from_distributed(
        self, group: str, tensors: Sequence[tuple[str, str, tuple[int, ...]]]
    ) -> None:
        """Have the server receive one broadcast and load it: these (name, dtype, shape), laid end to end."""
        names, dtypes, shapes = zip(*tensors, strict=True)
        self._post(
            "update_weights_from_distributed",
            names=names,
            dtypes=dtypes,
            shapes=shapes,
            group_name=group,
            load_format="flattened_bucket",
            selector=_SERVED_MODEL,
            flush_cache=False,
        )

    def destroy_weights_update_group(self, group: str) -> None:
        self._post("destroy_weights_update_group", group_name=group)

    def randomize_weights(self) -> None:
        """Overwrite every parameter with fresh noise, through `/weights_checker`."""
        self._post("weights_checker", action="reset_tensors", selector=_SERVED_MODEL)

    def weight_checksums(self, names: list[str] | None = None) -> Checksums:
        """Hash these parameters, or all, on each rank, through `/weights_checker`."""
        reply = self._post("weights_checker", action="raw_checksum", selector=_SERVED_MODEL, names=names)
        return [rank["checksums"] for rank in reply["ranks"]]

    def _post(self, path: str, *, grace: float = 0.0, **body: object) -> Any:
        return self._call("POST", path, body, self.endpoint.admin_key, self.timeout + grace)

    def _call(self, method: str, path: str, body: object, key: str, timeout: float) -> Any:
        name = path.partition("?")[0]
        try:
            reply = request(method, f"{self.endpoint.url.rstrip('/')}/{path}", key, timeout, body)
            if reply.status_code == 200:
                return reply.json() if "json" in reply.headers.get("Content-Type", "") else None
        except httpx.TimeoutException:
            raise ServerFailure(f"{name}: no answer within sync.timeout ({self.timeout:g} s)") from None
        except (httpx.HTTPError, ValueError) as error:
            raise ServerFailure(f"{name}: {error!r}") from None
        if reply.status_code in (401, 403):
            raise MegarlError(f"it refuses our key for /{name}; check its --api-key and --admin-api-key")
        raise ServerRefusal(f"{name}: HTTP {reply.status_code}: {reply.text.strip()[:1000]}")


def is_ready(endpoint: Endpoint) -> bool:
    """Whether the server has finished starting."""
    with suppress(TimeoutError):
        return _probe(endpoint, "ready", timeout=5) == 200
    return False


def with_capacity(endpoint: Endpoint, timeout: float) -> Endpoint:
    """The endpoint of a server that is ready, with what that server says it can hold."""
    try:
        info = AdminClient(endpoint, timeout).server_info()
    except (ServerFailure, MegarlError) as error:
        raise MegarlError(f"{endpoint.name} has started, but {error}") from None
    capacity = ServerCapacity(
        tokens=info["max_total_num_tokens"],
        requests=info["internal_states"][0]["effective_max_running_requests_per_dp"],
        caches=info["attn_dp_size"] or 1,
        page=info["page_size"],
        shares_prefixes=not info["disable_radix_cache"],
        overlaps=not info["disable_overlap_schedule"],
    )
    return replace(endpoint, capacity=capacity)


def answers(endpoint: Endpoint, timeout: float) -> bool:
    """Whether the server can be reached. Raises `TimeoutError` if it, or its scheduler, has hung."""
    return _probe(endpoint, "server_info", timeout) is not None


def _probe(endpoint: Endpoint, path: str, timeout: float) -> int | None:
    """The HTTP status of a GET, or None if there is no connection."""
    try:
        return request("GET", f"{endpoint.url}/{path}", endpoint.api_key, timeout).status_code
    except httpx.TimeoutException:
        raise TimeoutError from None
    except httpx.HTTPError:
        return None


def request(method: str, url: str, key: str, timeout: float, body: object = None) -> httpx.Response:
    """Make one HTTP request with a bearer key and a JSON body."""
    # A server may have no key, and a header must not end in a space.
    headers = {"Authorization": f"Bearer {key}".rstrip()}
    return _client().request(method, url, json=body, headers=headers, timeout=timeout)


@functools.cache
def _client() -> httpx.Client:
    """The process's HTTP client. It ignores proxy variables, so that keys go to the server alone."""
    # An idle connection is not kept, since the server might close it just as the next call uses it.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(trust_env=False, verify=ssl.create_default_context(), limits=limits)
