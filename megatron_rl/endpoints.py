"""What judges and vLLM servers have in common: addresses that hold no secret, and requests that are not logged."""

import logging

import httpx

# They would log every request, with its reply's status line, in which a server can echo a key.
for _library in ("httpx", "httpcore"):
    logging.getLogger(_library).setLevel(logging.WARNING)


def is_plain_url(text: str) -> bool:
    """Whether a route can be added to it, and a message may show it."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    is_complete = url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) < 2**16
    return is_complete and not (url.userinfo or url.query or url.fragment)
