"""examples/serve.py on a free port of the loopback address, and headless Chromium to look at pages with."""

import logging
import logging.handlers
import os
import runpy
import shutil
import socket
import sys
import threading
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from fastvqa.vision import limits
from tests.support import ROOT

DESKTOP = (1280, 800)
PHONE = (360, 740)


class Service(NamedTuple):
    address: tuple[str, int]
    server: object  # uvicorn's
    complaints: list[logging.LogRecord]  # what it logged as a warning or worse

    @property
    def url(self):
        return "http://{}:{}/".format(*self.address)


@contextmanager
def serving(run):
    """Run the example as its command line does, with the server's own options, but in a thread and on a free port."""
    uvicorn = pytest.importorskip("uvicorn")
    pytest.importorskip("fastapi")
    configs = []
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setattr(limits, "MAX_PIXELS", limits.MAX_PIXELS)  # so that the example's limit is undone
        with pytest.MonkeyPatch.context() as start:
            start.setattr(sys, "argv", ["serve.py", str(run), "--device", "cpu"])
            start.setattr(
                uvicorn, "run", lambda app, **given: configs.append(uvicorn.Config(app, log_config=None, **given))
            )
            runpy.run_path(str(ROOT / "examples/serve.py"), run_name="__main__")
        log = logging.handlers.BufferingHandler(capacity=10_000)
        log.setLevel(logging.WARNING)
        patch.setattr(logging.getLogger("uvicorn.error"), "handlers", [log])
        server = uvicorn.Server(configs[0])
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Service(listener.getsockname(), server, log.buffer)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def chromium():
    """Start a browser that can reach only this machine. Without one the test is skipped, or fails under .ci/run."""
    browser = shutil.which("chromium")
    driver = shutil.which("chromedriver")
    if not os.environ.get("REQUIRE_BROWSER"):
        pytest.importorskip("selenium")
        if not (browser and driver):
            pytest.skip("needs chromium and chromedriver")
    assert browser and driver, "needs chromium and chromedriver"
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in ("headless", "disable-gpu", "disable-dev-shm-usage", "disable-component-update", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root with one
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def set_screen(browser, size):
    width, height = size
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": size == PHONE}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
