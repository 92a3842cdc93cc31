"""What the servers that a run talks to have in common: addresses that hold no secret, and passing outages."""

import socket

import httpx

from megatron_rl.errors import Outage

# By name, since the Hub's client has changed its HTTP library more than once.
_UNREACHABLE = {"TransportError", "ConnectionError", "TimeoutError", "XetDownloadError"}


def raise_if_outage(error: BaseException, wanted: str) -> None:
    """Raise `Outage` if the Hub's client failed for a reason that may pass, unlike an absent file or a mistake."""
    cause: BaseException | None = error
    found = None
    while cause is not None:
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        status = getattr(getattr(cause, "response", None), "status_code", None) or 0
        if "OfflineModeIsEnabled" in kinds:
            return
        if status in (408, 429) or status >= 500:
            found = f"it answered {status}"
        elif kinds & _UNREACHABLE:
            found = found or "it cannot be reached; with no network, set HF_HUB_OFFLINE=1"
        cause = cause.__cause__ or cause.__context__
    if found:
        raise Outage(f"cannot fetch {wanted} from the Hugging Face Hub ({found})") from error


def is_plain_url(text: str) -> bool:
    """Whether a route can be added to it, and a message may show it."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    is_complete = url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) < 2**16
    return is_complete and not (url.userinfo or url.query or url.fragment)


def interface_towards(host: str) -> tuple[socket.AddressFamily, str]:
    """This machine's address on the route to `host`. Nothing is sent."""
    family, kind, _, _, place = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(place)
        return family, route.getsockname()[0]
