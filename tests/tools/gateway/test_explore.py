"""The page of `gateway --explore`, through its routes and in headless Chromium."""

import json
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import CASES, build, cli, free_port, save_identity
from tests.support.gateway import gateway

# JavaScript would round this user to the next one in the table, whose budget differs.
USER = 2**53 + 1
BIG_ITEM = 2**53 + 3
MARKUP = '<img src=x onerror="document.title=1">'
TITLE = "</bdi><script>document.title=1</script>&amp;"
ROUTES = ["/", "/explore", "/explore/", "/explore/page.js", "/explore/pipelines", "/explore/pipelines/shop"]


def build_shop(folder, name, ids, k=2):
    """A user gets the most viewed of the items that they can afford."""
    folder.mkdir(exist_ok=True)
    items = {"item": ids, "title": [TITLE, "Kettle", "Lamp", "Piano"], "views": [8, 6, 4, 9], "price": [1, 2, 3, 50]}
    pq.write_table(pa.table(items), folder / "items.parquet")
    pq.write_table(pa.table({"user": [USER, USER - 1], "budget": [10, 99]}), folder / "users.parquet")
    spec = {
        "name": name,
        "tables": {
            "users": {"path": "users.parquet", "key": "user"},
            "items": {"path": "items.parquet", "key": "item"},
        },
        "retrieve": {"item": "item", "sources": {"popular": {"sort": "views", "k": 3}}, "where": "price <= budget"},
        "top_k": {"k": k, "over": "candidates", "score": "views"},
        "keep": ["title"],
    }
    return build(folder, spec)


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explore")
    built = {
        "shop": build_shop(folder / "shop", "shop", [MARKUP, "kettle", "lamp", "piano"]),
        "numbers": build_shop(folder / "numbers", "numbers", [BIG_ITEM, BIG_ITEM + 1, 7, 8]),
    }
    model = {**save_identity(folder), "path": str(folder / "m.onnx")}
    built["plain"] = build(folder / "plain", {"name": "plain", "model": model})
    built["rows"] = build(folder / "rows", {"name": "rows", "model": model, "top_k": {"k": 2, "over": "rows"}})
    built["unexplained"] = build_shop(folder / "unexplained", "unexplained", ["a", "b", "c", "d"])
    (built["unexplained"] / "explain.onnx").unlink()
    shutil.unpack_archive(CASES / "format-2/repositories.tar.xz", folder / "old")
    return built | {"old": folder / "old/criteo-onnx"}


@pytest.fixture(scope="module")
def client(repositories):
    with gateway(*repositories.values(), "--explore", "--timeout", "30", "--max-body", "100000") as client:
        yield client


@pytest.fixture
def page(tool):
    with sync_playwright() as playwright:
        # Playwright itself turns off Chromium's updates and its other background traffic.
        browser = playwright.chromium.launch(executable_path=tool("chromium"), args=["--disable-gpu", "--disable-quic"])
        expect.set_options(timeout=30_000)
        yield browser.new_page(viewport={"width": 375, "height": 700})


@pytest.mark.slow
def test_the_page_in_a_browser(client, page):
    requested = []
    complaints = []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: "status of 422" in message.text or complaints.append(message.text))
    ids = page.locator("#results .id")

    def choose(name):
        page.get_by_label("Pipeline").select_option(name)
        expect(page).to_have_title(f"{name} · gen-ensemble")
        expect(page.locator("#results")).to_be_visible()

    def enter(selector, text):
        page.locator(selector).fill(text)
        page.keyboard.press("Enter")

    page.goto(str(client.base_url))
    expect(page.locator("#results")).to_be_visible()

    # Large ids are intact on their way in and out.
    choose("numbers")
    enter("#fields input", str(USER - 1))
    expect(ids).to_have_text(["8", str(BIG_ITEM)])
    enter("#fields input", str(USER))
    expect(ids).to_have_text([str(BIG_ITEM), str(BIG_ITEM + 1)])
    enter("#item", "007")
    expect(page.locator("#asked .badge")).to_have_text(["outranked"])

    # The keyboard alone picks a sample, opens a result and asks about an item.
    choose("shop")
    enter("#fields input", "1")
    expect(page.locator("#results")).to_have_text("No item was returned.")
    expect(page.locator("#notes")).to_contain_text("users")
    while page.evaluate("document.activeElement.textContent") != str(USER):
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.tagName") == "BUTTON"
    page.keyboard.press("Enter")
    expect(ids).to_have_text([MARKUP, "kettle"])
    while page.evaluate("document.activeElement.tagName") == "BUTTON":
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_text("It is number 1 of 3 by score.")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.type("piano\n")
    expect(page.locator("#asked")).to_contain_text("It does not meet price <= budget.")
    page.keyboard.type("<b>none</b>\n")
    expect(page.locator("#asked .id")).to_have_text(["<b>none</b>", "piano"])

    expect(page.locator("#results .kept bdi")).to_have_text([TITLE, "Kettle"])
    expect(page.locator("main img, main script, #asked b")).to_have_count(0)
    expect(page.locator("#funnel .number")).to_have_text(["4", "3", "3", "3", "3", "2"])
    expect(page.locator("#diagrams [open] .node b")).to_have_text(["source popular", "candidates", "result"])
    expect(page.locator("#diagrams [open] path")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") == 375

    # An error names the field, and takes the earlier user's results away.
    enter("#fields input", "seven")
    expect(page.get_by_role("alert")).to_contain_text("user: Input should be a valid integer")
    expect(page.locator("#results")).to_be_hidden()

    choose("plain")
    enter("#fields input", "0.25")
    expect(page.locator("#results dd")).to_have_text(["0.25"])
    expect(page.locator("#why")).to_be_hidden()

    choose("rows")
    page.locator("textarea").fill('[{"x": 1}, {"x": 3}, {"x": 2}]')
    page.get_by_role("button", name="Show results").click()
    expect(ids).to_have_text(["1", "2"])

    assert complaints == []
    assert all(url.startswith(str(client.base_url)) for url in requested)


def test_a_repository_that_cannot_explain_gives_results(client):
    (user,) = client.post("/explore/pipelines/unexplained", json={"user": USER}).json()["users"]
    results = [(item["id"], item["score"], item["kept"]) for item in user["results"]]
    assert results == [("a", 8, [["title", TITLE]]), ("b", 6, [["title", "Kettle"]])]
    assert "Build it again" in user["notes"][0]


def test_an_old_repositorys_sample_gets_what_the_api_answers(client):
    sample = client.get("/explore/pipelines/deepfm").json()["samples"][0]["json"]
    (user,) = client.post("/explore/pipelines/deepfm", content=sample).json()["users"]
    served = client.post("/v1/deepfm", content=sample).json()
    assert {name: json.loads(text) for name, text in user["outputs"]} == pytest.approx(served, rel=1e-4)


@pytest.mark.parametrize(
    ("body", "query", "status", "phrase"),
    [
        ('{"usr": 1}', "", 422, "Did you mean 'user'?"),
        ("[]", "", 422, "at least one row"),
        (json.dumps([{"user": 1}] * 51), "", 422, "at most 50 results"),
        ('{"user": 1}', "?" + "&".join(["item=a"] * 11), 422, "at most 10 items"),
        (" " * 100_001, "", 413, "100,000 bytes"),
    ],
    ids=["key", "empty", "users", "items", "body"],
)
def test_a_bad_request_is_refused(client, body, query, status, phrase):
    response = client.post(f"/explore/pipelines/shop{query}", content=body)
    assert response.status_code == status
    assert phrase in response.text


def test_a_foreign_host_is_refused(client):
    for host, status in [("localhost:1", 200), ("[::1]:1", 200), ("127.0.0.1", 200), ("127.0.0.1.example:1", 403)]:
        assert client.post("/explore/pipelines/shop", json={"user": 1}, headers={"Host": host}).status_code == status
    for route in ROUTES:
        assert client.get(route, headers={"Host": "shop.example"}).status_code == 403
        assert "default-src 'none'" in client.get(route, follow_redirects=True).headers["Content-Security-Policy"]


def test_the_page_is_off_by_default(repositories):
    with gateway(repositories["shop"]) as client:
        assert {client.get(route).status_code for route in ROUTES} == {404}


def test_with_a_url_and_a_key(repositories):
    """Nothing listens at the URL, so whatever the page shows comes from the repository."""
    with gateway(repositories["shop"], "--explore", "--url", f"127.0.0.1:{free_port()}", key="secret") as client:
        assert {client.get(route).status_code for route in ROUTES} == {401}
        client.headers.update({"Authorization": "Bearer secret", "Host": "shop.example"})
        answer = client.post("/explore/pipelines/shop", json={"user": USER}).json()
        assert client.post("/v1/shop", json={"user": USER}).status_code == 503
    assert [item["id"] for item in answer["users"][0]["results"]] == [MARKUP, "kettle"]
    assert json.loads((repositories["shop"] / "manifest.json").read_text())["build"][:12] in answer["origin"]


def test_a_rebuild_is_never_explained_with_the_old_steps(tmp_path):
    ids = ["a", "b", "c", "d"]
    with gateway(build_shop(tmp_path, "shop", ids), "--explore", "--timeout", "30") as client:
        assert client.get("/healthz").status_code == 200
        build_shop(tmp_path, "shop", ids[::-1], k=3)
        deadline = time.monotonic() + 30
        while (response := client.post("/explore/pipelines/shop", json={"user": USER})).status_code == 503:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert [item["id"] for item in response.json()["users"][0]["results"]] == ["d", "c", "b"]


def test_the_page_needs_a_repository():
    cli("gateway", "--url", "127.0.0.1:1", "--explore").fails(2, "--explore", "REPO")
