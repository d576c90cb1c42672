import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from postgres import unavailable
from servers import Server, eventually, square, timings_csv

MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=120_000)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("Chromium")
    # Playwright turns off Chromium's background traffic. No name resolves either.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(
            executable_path=chromium, args=offline, timeout=0
        ).new_page()
        opened.set_default_timeout(120_000)
        yield opened


def test_the_page(tmp_path, page, model_file):
    requested, errors = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with Server(tmp_path, api_key="writer", select_key="reader") as server:
        server.http.headers["x-api-key"] = "writer"
        server.http.post("/v1/models", content=model_file)
        server.http.post("/v1/timings", content=timings_csv(MARKUP, [150]))
        server.select(square(150), device=MARKUP)
        eventually(lambda: server.http.get("/v1/demand").json()["problems"])

        page.goto(server.url)
        page.get_by_label("This service needs a key").fill("reader")
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("#choice")).to_be_visible()
        expect(page.locator("#ranking")).to_contain_text("im2win")
        expect(page.locator("#devices")).to_contain_text(MARKUP)
        expect(page.locator("#cards tr", has_text="trained")).to_contain_text("%")

        page.get_by_label("Input N, C, H, W").fill("8x64x28x28")
        page.get_by_label("Padding").fill("same")
        page.get_by_label("Exact only").check()
        page.get_by_role("button", name="Select").click()
        expect(page.locator("#excluded")).to_contain_text("exact=True forbids")
        layer = {"op": "conv2d", "input": [8, 64, 28, 28], "weight": [64, 64, 3, 3], "padding": 1}
        choice = server.select(layer | {"layout": "nhwc"}, exact=True, explain=True).json()
        expect(page.locator("#kernel")).to_have_text(choice["kernel"])

        page.get_by_label("Groups").fill("3")
        page.get_by_label("Groups").press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("groups must divide 64 input channels")
        expect(page.get_by_label("Groups")).to_have_attribute("aria-invalid", "true")

        page.get_by_label("Exact only").uncheck()
        page.locator("#demand button").click()
        expect(page.locator("#reason")).to_contain_text(f"timed on this problem on {MARKUP}")
        fast, slow = (bar.bounding_box()["width"] for bar in page.locator(".bar").all())
        assert slow == pytest.approx(2 * fast, rel=0.02)
    assert errors == []
    assert page.locator("img").count() == 0
    assert all(url.startswith(server.url) for url in requested)
