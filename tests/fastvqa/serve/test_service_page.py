"""The page of examples/serve.py, in headless Chromium. The model's questions and answers are full of markup."""

import base64
import shutil

import numpy as np
import pytest

from fastvqa import Predictor
from tests.support import painted, tiny
from tests.support.images import dicom
from tests.support.service import DESKTOP, PHONE, chromium, serving, set_screen

pytestmark = pytest.mark.slow

QUESTIONS = "What <u>colour</u> is it?", "Is the <u>top</u> dark?"
COLOURS = "<u>red</u> &amp; rose", "<u>green</u>", "<u>blue</u>" + "e" * 80
NEW_WORDING = "What <u>colour</u> is the zebra?"
FILE_NAME = "<u>photo &lt;1.png"
ENTER = "\ue007"  # WebDriver's codes of keys
TAB = "\ue004"


@pytest.fixture(scope="module")
def folder(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    source = painted.write_source(folder / "source", QUESTIONS, COLOURS)
    flags = "--encoder", encoder, "--precision", "fp32", "--no-near-copies"
    tiny.prepare(source, "--images", source / "images", *flags, "--out", folder / "data")
    tiny.train(folder / "data", folder / "run", "--epochs", 10, "--lr", 0.02, "--width", 32)
    shutil.copy(source / "images/test0.png", folder / FILE_NAME)
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def service(browser, folder):
    with serving(folder / "run") as service:
        yield service


class Page:
    def __init__(self, browser, url, screen=DESKTOP):
        self.browser = browser
        browser.get_log("browser")  # which empties it
        set_screen(browser, screen)
        browser.get(url)
        self.wait_until(lambda: self["risk-meaning"].text)

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def wait_until(self, is_done):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.browser, 60, poll_frequency=0.05).until(lambda _: is_done())

    def outcome(self):
        self.wait_until(lambda: self["result"].is_displayed() and self["result"].get_attribute("class") != "waiting")
        return self["result"].get_attribute("class")

    def ask(self, question):
        self["question"].clear()
        self["question"].send_keys(question + ENTER)
        return self.outcome()

    def press(self, keys):
        """Type into whatever has the focus, and return the id or else the text of what has it then."""
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).send_keys(keys).perform()
        focused = self.browser.switch_to.active_element
        return focused.get_attribute("id") or focused.text

    def shows(self, image):
        return self[image].is_displayed() and self[image].get_property("naturalWidth") > 0

    def give(self, event, path):
        """Drop or paste a file, as the browser tells a page of it."""
        script = """
            const [kind, name, content] = arguments;
            const data = new DataTransfer();
            data.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
            const options = {dataTransfer: data, clipboardData: data, bubbles: true, cancelable: true};
            const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
            document.getElementById("drop-zone").dispatchEvent(event);
        """
        self.browser.execute_script(script, event, path.name, base64.b64encode(path.read_bytes()).decode())


@pytest.fixture
def page(browser, service):
    return Page(browser, service.url)


@pytest.mark.parametrize("event", ["drop", "paste"])
def test_it_shows_the_answer_its_confidence_and_where_the_model_looked(event, page, service, folder):
    wanted = Predictor(folder / "run", "cpu").ask(QUESTIONS[0], folder / FILE_NAME)
    page.give(event, folder / FILE_NAME)
    assert page.ask(QUESTIONS[0]) == "answer"
    assert page["headline"].text == wanted.answer
    assert page["confidence"].text.endswith(f": {wanted.confidence:.0%}")
    page.wait_until(lambda: page.shows("attention"))
    assert not page.shows("preview")
    page["show-attention"].click()
    assert page.shows("preview") and not page.shows("attention")

    loaded = page.browser.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert loaded and all(address.startswith(service.url) for address in loaded)
    assert page.browser.get_log("browser") == []  # as it would not be if the page's policy had blocked something

    page.give(event, folder / "source/images/test1.png")
    assert not page["result"].is_displayed() and not page.shows("attention")


def test_the_keyboard_alone_leads_from_an_abstention_to_its_suggestion(page, folder):
    assert page.press(TAB) == "image"
    page["image"].send_keys(str(folder / FILE_NAME))  # in place of the system's dialog
    assert page.press(TAB) == "question"
    page.press(NEW_WORDING + ENTER)
    assert page.outcome() == "abstention"
    assert "zebra" in page["note"].text
    assert not any(colour in page["result"].text for colour in COLOURS)
    assert [page.press(TAB) for _ in range(3)] == ["Ask", "risk", "suggestion"]
    assert page.press(ENTER) == "question"
    assert page.outcome() == "answer"
    assert page["question"].get_property("value") == QUESTIONS[0]


def test_without_a_risk_a_new_wording_gets_a_guess(page, folder):
    page["image"].send_keys(str(folder / FILE_NAME))
    page["risk"].send_keys("Any")
    assert page.ask(NEW_WORDING) == "guess"
    assert page["confidence"].text.startswith("This is a guess.")
    assert page["suggestion"].is_displayed()


def places_that_lose_text(page, folder):
    """Return the ids of the elements in which a user's markup does not stand as it was written."""
    page["image"].send_keys(str(folder / FILE_NAME))
    page.ask(QUESTIONS[0])
    is_intact = {
        "image-name": page["image-name"].text == FILE_NAME,
        "headline": page["headline"].text in COLOURS,
        "others": any(colour in page["others"].text for colour in COLOURS),
    }
    page.ask(NEW_WORDING)
    is_intact["suggestion"] = page["suggestion"].text == QUESTIONS[0]
    return [name for name in is_intact if not is_intact[name]]


def test_users_text_stays_text(page, folder):
    assert places_that_lose_text(page, folder) == []
    assert page.browser.find_elements("tag name", "u") == []
    with pytest.raises(Exception, match="TrustedHTML"):
        page.browser.execute_script("document.getElementById('note').innerHTML = '<u>text</u>'")


def test_a_planted_inner_html_is_caught(browser, service, folder):
    plant = """Object.defineProperty(Element.prototype, "textContent", {set(text) { this.innerHTML = text; }})"""
    browser.execute_cdp_cmd("Page.setBypassCSP", {"enabled": True})
    try:
        page = Page(browser, service.url)
        browser.execute_script(plant)
        assert places_that_lose_text(page, folder) == ["image-name", "headline", "others", "suggestion"]
    finally:
        browser.execute_cdp_cmd("Page.setBypassCSP", {"enabled": False})


def test_on_a_phone_the_answer_is_in_view_and_nothing_is_too_wide(browser, service, folder):
    page = Page(browser, service.url, PHONE)
    page["image"].send_keys(str(folder / FILE_NAME))
    page.ask(QUESTIONS[0])
    page.wait_until(lambda: page.shows("attention"))
    assert COLOURS[2] in page["result"].text  # the long one
    assert browser.execute_script("return document.documentElement.scrollWidth") == PHONE[0]
    box = browser.execute_script("return arguments[0].getBoundingClientRect()", page["result"])
    assert box["top"] >= 0 and box["bottom"] <= PHONE[1] + 1


def test_each_failure_is_named(page, folder, tmp_path):
    assert page.ask(QUESTIONS[0]) == "error"
    assert page["headline"].text == "Choose an image first"
    for content, cause in ((b"text", "cannot be read as an image"), (bytes(20_000_001), "at most 20,000,000 bytes")):
        file = tmp_path / f"{len(content)}.png"
        file.write_bytes(content)
        page["image"].send_keys(str(file))
        assert page.ask(QUESTIONS[0]) == "error"
        assert cause in page["note"].text
        assert not page["preview"].is_displayed()


def test_a_scan_that_the_browser_cannot_show_is_drawn_by_the_service(page, tmp_path):
    (tmp_path / "scan.dcm").write_bytes(dicom(np.arange(1200, dtype=np.uint16).reshape(30, 40)).getvalue())
    page["image"].send_keys(str(tmp_path / "scan.dcm"))
    page["risk"].send_keys("Any")
    page.ask(QUESTIONS[0])
    page.wait_until(lambda: page.shows("attention"))


def test_a_model_without_images_is_asked_for_none_until_its_service_stops(browser, folder, tmp_path):
    tiny.prepare(folder / "source", "--no-images", "--out", tmp_path / "data")
    tiny.train(tmp_path / "data", tmp_path / "run", "--epochs", 1)
    with serving(tmp_path / "run") as service:
        page = Page(browser, service.url)
        assert not page["drop-zone"].is_displayed()
        assert page.ask(QUESTIONS[1]) != "error"
    assert page.ask(QUESTIONS[1]) == "error"
    assert "cannot be reached" in page["note"].text
