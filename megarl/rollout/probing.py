"""Asking a server how it is."""

import http.client
from urllib.parse import urlsplit

from megarl.records import Endpoint


def is_ready(endpoint: Endpoint) -> bool:
    try:
        return _status(endpoint, "ready", timeout=5) == 200
    except TimeoutError:
        return False


def answers(endpoint: Endpoint, timeout: float) -> bool:
    """False if it cannot be reached. Raises `TimeoutError` if it, or its scheduler, has hung."""
    return _status(endpoint, "server_info", timeout) is not None


def _status(endpoint: Endpoint, route: str, timeout: float) -> int | None:
    url = urlsplit(endpoint.url)
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    connection = kind(url.netloc, timeout=timeout)
    try:
        connection.request(
            "GET", f"{url.path}/{route}", headers={"Authorization": f"Bearer {endpoint.api_key}"}
        )
        return connection.getresponse().status
    except TimeoutError:
        raise
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
