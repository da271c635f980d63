"""Waits out the hub's rate limit. Its client does so for downloads, but not for listings or a file's metadata."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

WAITS = (1, 2, 4, 8)  # seconds, unless the hub asks for longer
_LONGEST_WAIT = 60


@contextmanager
def retrying_rate_limits() -> Iterator[None]:
    """Inside it, any request of the hub's client that gets HTTP 429 is sent again.

    That is done for each request, because transformers and datasets take some failures to mean that a file is absent.
    """
    from huggingface_hub import get_session

    client: Any = get_session()
    usual = client.send

    def send(*arguments: Any, **options: Any) -> Any:
        for wait in WAITS:
            if (response := usual(*arguments, **options)).status_code != HTTPStatus.TOO_MANY_REQUESTS:
                return response
            asked = response.headers.get("Retry-After", "")
            response.close()
            time.sleep(min(max(wait, int(asked) if asked.isdecimal() else 0), _LONGEST_WAIT))
        return usual(*arguments, **options)

    client.send = send
    try:
        yield
    finally:
        client.send = usual
