import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from postgres import unavailable
from servers import LAYER, Server, square, timings_csv

from kernelpick.kernels import registry
from kernelpick.kernels.operations import OPERATIONS
from kernelpick.selector.models import shipped
from kernelpick.selector.report.page import render
from kernelpick.selector.training.dataset import datasets

MARKUP = "<img src=x onerror=alert(1)>"
EXAMPLE = LAYER | {"layout": "nhwc"}

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("Chromium")
    # Playwright turns off Chromium's background traffic. No name resolves either.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline, timeout=0)


@pytest.fixture(scope="module")
def service(tmp_path_factory, model_file):
    """`trained` has a model, and a time for only one of its two kernels on a product of 151."""
    with Server(tmp_path_factory.mktemp("page"), api_key="writer", select_key="reader") as server:
        server.http.headers["x-api-key"] = "writer"
        server.http.post("/v1/models", content=model_file)
        server.http.post("/v1/timings", content=timings_csv(MARKUP, [150]))
        header, _, slow = timings_csv("trained", [151]).splitlines()
        server.http.post("/v1/timings", content=f"{header}\n{slow}")
        server.select(square(150), device=MARKUP)
        yield server


@pytest.fixture
def locked(browser, service):
    """The page before it has a key."""
    requested, errors = [], []
    with browser.new_page(base_url=service.url) as page:
        page.set_default_timeout(120_000)
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto("/")
        yield page
        assert page.locator("img").count() == 0
    assert errors == []
    assert all(url.startswith(service.url) for url in requested)


@pytest.fixture
def page(locked):
    log_in(locked, "reader")
    expect(locked.locator("#choice")).to_be_visible()
    expect(locked.locator("#devices")).to_contain_text("this machine")
    return locked


def log_in(page, key):
    page.get_by_label("This service needs a key").fill(key)
    page.get_by_role("button", name="Use key").click()


def submit(page, name, text):
    """Types into a field, presses Enter, and gives the line that names the problem or the error."""
    field = page.locator(f"#question [name={name}]")
    field.fill(text)
    field.press("Enter")
    expect(page.locator("#answer")).not_to_have_attribute("aria-busy", "true")
    return page.locator("#asked:visible, #error:visible").inner_text()


def column(page, kind):
    return page.locator(f"#ranking td.{kind}").all_inner_texts()


def test_a_wrong_key_says_so_and_a_quoted_one_is_taken(locked):
    for wrong in ("nope", "“nope”", "ключ"):
        log_in(locked, wrong)
        expect(locked.get_by_role("alert")).to_contain_text("does not know this key")
    log_in(locked, " “reader”\N{ZERO WIDTH SPACE}")
    expect(locked.locator("#choice")).to_be_visible()
    locked.reload()
    expect(locked.locator("#choice")).to_be_visible()


def test_an_edit_dims_the_answer_until_the_new_one_is_there(page, service):
    page.route("**/v1/select", lambda route: None)  # No reply comes.
    with page.expect_request("**/v1/select"):
        page.get_by_label("Exact only").check()
    expect(page.locator("#answer")).to_have_css("opacity", "0.35")
    expect(page.locator("#asked")).not_to_contain_text("exact")
    page.unroute("**/v1/select")
    page.get_by_role("button", name="Select").click()
    expect(page.locator("#asked")).to_contain_text("exact only")
    expect(page.locator("#answer")).to_have_css("opacity", "1")
    expect(page.locator("#excluded")).to_contain_text("exact=True forbids")
    choice = service.select(EXAMPLE, exact=True, explain=True).json()
    expect(page.locator("#kernel")).to_have_text(choice["kernel"])

    page.get_by_label("Device").select_option("tesla-t4")
    expect(page.locator("#asked")).to_contain_text("on tesla-t4")
    page.get_by_label("Groups").fill("3")
    expect(page.get_by_role("alert")).to_contain_text("groups must divide 64 input channels")
    expect(page.get_by_label("Groups")).to_have_attribute("aria-invalid", "true")
    expect(page.locator("#choice")).to_be_hidden()


def test_the_address_keeps_the_query(page):
    asked, operation = page.locator("#asked"), page.get_by_label("Operation")
    operation.select_option("matmul")
    expect(asked).to_contain_text("matmul")
    for batch in ("7", "77"):
        page.get_by_label("Batch").fill(batch)
        expect(asked).to_contain_text(f"batch {batch} ")
    page.go_back()
    expect(asked).to_contain_text("batch 4096")
    page.go_back()
    expect(asked).to_contain_text("conv2d")
    expect(operation).to_have_value("conv2d")
    page.go_forward()
    page.go_forward()
    expect(asked).to_contain_text("batch 77")

    page.get_by_role("link", name="OpenAPI").click()
    page.wait_for_url("**/openapi.json")
    page.go_back()
    expect(asked).to_contain_text("batch 77")
    expect(operation).to_have_value("matmul")
    expect(page.get_by_label("Batch")).to_have_value("77")

    for query, rule in (("device=gone", "no device named 'gone'"), ("op=pool", "op must be one")):
        page.goto(f"/?{query}")
        expect(page.get_by_role("alert")).to_contain_text(rule)


def test_every_operation_answers_for_its_example(page, service):
    for op in reversed(list(OPERATIONS)):
        page.get_by_label("Operation").select_option(op)
        expect(page.locator("#asked")).to_contain_text(f"{op} ")
        expect(page.locator("#asked")).not_to_contain_text(re.compile("undefined|null"))
        choice = service.select(OPERATIONS[op].example.to_dict(), explain=True).json()
        assert column(page, "name") == [row["kernel"] for row in (choice, *choice["alternatives"])]


def test_every_allowed_kernel_is_ranked_with_its_source(page, service):
    excluded = service.select(EXAMPLE, explain=True).json()["excluded"]
    assert sorted([*column(page, "name"), *excluded]) == sorted(registry.kernels("cpu", "conv2d"))

    page.goto("/?device=trained&op=matmul&m=151&n=151&k=151")
    expect(page.locator("#reason")).to_contain_text("Measured times rank first")
    assert column(page, "name") == ["slow", "fast"]
    assert column(page, "source") == ["measured", "predicted"]


def test_most_asked_takes_finished_queries_and_leads_back_to_them(page):
    page.get_by_label("Input N, C, H, W").fill("8x64x28x2")
    expect(page.locator("#asked")).to_contain_text("8\N{MULTIPLICATION SIGN}64")
    submit(page, "input", "8x64x28x29")
    row = page.locator("#demand tr", has_text="conv2d 8\N{MULTIPLICATION SIGN}64")
    expect(row).to_contain_text("29")
    expect(row.locator(".number")).to_have_text("1")

    page.locator("#demand tr", has_text=MARKUP).get_by_role("link").click()
    expect(page.locator("#asked")).to_contain_text(f"on {MARKUP}")
    fast, slow = (bar.bounding_box()["width"] for bar in page.locator(".bar").all())
    assert slow == pytest.approx(2 * fast, rel=0.02)


def test_numbers_are_read_as_people_write_them(page):
    page.goto("/?op=conv2d&input=1,1024,14,14&weight=1024,1024,1,1")
    expect(page.locator("#choice")).to_be_visible()
    shape = "\N{MULTIPLICATION SIGN}".join(["2", "1024", "112", "112"])
    for name, texts, understood in (
        ("max_workspace", ["64MB", "64 mb", "0.064 GB", "64,000,000"], "64,000,000 bytes"),
        ("max_workspace", ["4,096", "4 096", "4KiB"], "4,096 bytes"),
        ("max_error", [".001", "1e-3", "0,001", "0.1%"], "max error 0.001"),
        ("input", ["2,1024,112,112", "2, 1,024, 112, 112", "(2 x 1024 x 112 x 112)"], shape),
        ("padding", ["'SAME'"], "padding same"),
        ("padding", ["((0, 1), (0, 2))"], "padding (0, 1), (0, 2)"),
    ):
        for text in texts:
            assert understood in submit(page, name, text), text
        page.get_by_label("Max workspace").clear()
    for name, text, rule in (
        ("max_error", "1e999", "a number from zero up"),
        ("max_workspace", "lots", "a size, such as"),
        ("max_workspace", "-1", "a size, such as"),
        ("groups", "4.000", "a whole number"),
        ("input", "2,1,024,14", "four whole numbers"),
        ("input", "", "cannot select without Input"),
    ):
        assert rule in submit(page, name, text), text
        expect(page.locator("[aria-invalid]")).to_have_attribute("name", name)


def test_a_failed_call_is_told_in_plain_words(page):
    page.route("**/v1/select", lambda route: route.abort())
    assert submit(page, "stride", "2").startswith("cannot reach the service")
    page.route("**/v1/select", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    assert submit(page, "stride", "2").startswith("cannot read the reply, of status 502")
    page.unroute("**/v1/select")
    assert "stride 2" in submit(page, "stride", "2")


@pytest.mark.parametrize("lender", ["here", "trained"])
def test_a_borrowed_card_is_called_so(page, lender):
    device = {"name": "here", "backend": "cpu", "default": True, "model": lender}
    page.route("**/v1/devices", lambda route: route.fulfill(json={"devices": [device]}))
    page.goto("/?device=trained")
    expect(page.locator("#cards tr", has_text="trained")).to_contain_text("%")
    notice = page.get_by_text("has not been tuned. It borrows the model of")
    assert notice.is_visible() == (lender != "here")


def test_nothing_lies_beyond_the_edge_of_a_phone(page):
    overflowing = """() => [...document.querySelectorAll("body *")].filter((element) =>
        element.getBoundingClientRect().right > innerWidth).map((element) => element.outerHTML)"""
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator("#demand")).to_contain_text(MARKUP)
    page.locator("#excluded summary").click()
    assert page.evaluate(overflowing) == []

    model = shipped.read_model(shipped.model_files()[0])
    timings = shipped.timings(model)
    timings.rows = dict(list(timings.rows.items())[::40])
    page.goto("about:blank")  # The service's page allows no inline style.
    page.set_content(
        render(model, list(datasets(timings).values()), [(50, 0.9), (100, 0.95)], model.device)
    )
    expect(page.get_by_role("heading", name="Worst picks")).to_be_visible()
    assert page.evaluate(overflowing) == []


def test_an_installed_operation_is_chosen_in_the_form(browser, toy, tmp_path):
    with Server(tmp_path) as server, browser.new_page(base_url=server.url) as page:
        page.goto("/", timeout=120_000)
        page.get_by_label("Operation").select_option("gated")
        expect(page.locator("#asked")).to_contain_text("gated rows 24, terms 40, float32 on")
        page.get_by_label("By column").check()
        page.get_by_label("Type").select_option("float16")
        assert "rows 24, terms 40, float16, count 1024, by column" in submit(page, "count", "1,024")
        assert sorted(column(page, "name")) == sorted(registry.kernels("cpu", "gated"))
        assert "cannot select without Rows" in submit(page, "rows", "")
        expect(page.locator("#demand")).to_contain_text("count 1024, by column")
