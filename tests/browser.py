"""Headless Chromium, driven over WebDriver's plain HTTP. Nothing is downloaded, and no name resolves."""

import base64
import contextlib
import os
import shutil
import subprocess
import time

import httpx

from tests.launcher import free_port

TAB, ENTER, END, HOME, LEFT, UP, RIGHT, DOWN = "\ue004\ue007\ue010\ue011\ue012\ue013\ue014\ue015"
_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-breakpad"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"),
]


class Browser:
    def __init__(self, client, session):
        self._client, self._session = client, session

    def _post(self, path, **body):
        reply = self._client.post(f"/session/{self._session}/{path}", json=body)
        assert reply.is_success, reply.json()["value"]["message"]
        return reply.json()["value"]

    def _devtools(self, name, **params):
        return self._post("goog/cdp/execute", cmd=name, params=params)

    def open(self, path, width=1280, scheme="light"):
        self.resize(width)
        self._devtools("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.complaints()
        self._post("url", url=path.as_uri())

    def resize(self, width, height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._devtools("Emulation.setDeviceMetricsOverride", **size)

    def run(self, script, *arguments):
        return self._post("execute/sync", script=script, args=arguments)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.innerText ?? node.textContent)"
        return [" ".join(text.split()) for text in self.run(script, selector)]

    def _find(self, selector):
        (element,) = self._post("element", using="css selector", value=selector).values()
        return element

    def click(self, selector):
        self._post(f"element/{self._find(selector)}/click")

    def choose(self, select, label):
        self.click(f"{select} option:nth-child({self.texts(f'{select} option').index(label) + 1})")

    def point_at(self, selector, x=0):
        """`x` is from the element's centre."""
        origin = self._post("element", using="css selector", value=selector)
        move = {"type": "pointerMove", "origin": origin, "x": x, "y": 0}
        self._post("actions", actions=[{"type": "pointer", "id": "mouse", "actions": [move]}])

    def press(self, keys):
        strokes = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        self._post("actions", actions=[{"type": "key", "id": "keyboard", "actions": strokes}])

    def complaints(self):
        """The console since the last call: exceptions, bad attributes, and whatever the page's policy blocked."""
        return [entry["message"] for entry in self._post("se/log", type="browser")]

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._devtools("Page.captureScreenshot")["data"]))


@contextlib.contextmanager
def chromium():
    driver, binary, port = shutil.which("chromedriver"), shutil.which("chromium"), free_port()
    assert driver and binary, "install chromium and chromium-driver"
    options = {"binary": binary, "args": _FLAGS + ["--no-sandbox"] * (os.geteuid() == 0)}  # it has none for root
    wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}}
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen([driver, f"--port={port}", "--silent"]))
        stack.callback(process.terminate)
        client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180, trust_env=False))
        for _ in range(600):
            with contextlib.suppress(httpx.ConnectError):
                client.get("/status")
                break
            time.sleep(0.1)
        started = client.post("/session", json={"capabilities": {"alwaysMatch": wanted}}).json()["value"]
        assert "sessionId" in started, started
        stack.callback(client.delete, f"/session/{started['sessionId']}")
        yield Browser(client, started["sessionId"])
