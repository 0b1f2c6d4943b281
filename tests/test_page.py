"""The chat page, driven by Playwright in Chromium, on a real server with a synthetic model.

Without a browser those tests skip, unless CUCA_REQUIRE_BROWSER=1.
"""

import asyncio
import base64
import contextlib
import json
import os
import re
import shutil
import socket
import threading

import pytest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount

from serving import CHAT, HELLO, KEY, eventually, serving, write_model

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

PAUSE = "^"  # A reply's stream is held before this character, until `go_on` is set.
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)


class Prompter:
    """Stands before the server. It records the page's requests, and tells the model what to say."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.says, self.fields, self.asked, self.cards = "Hello", {}, [], None
        self.go_on, self.left, self.breaks_off = threading.Event(), threading.Event(), False

    def around(self, app):
        async def prompted(scope, receive, send):
            if scope["path"] == "/v1/models" and self.cards is not None:
                await JSONResponse({"data": self.cards})(scope, receive, send)
            elif scope["path"] == CHAT:
                await self._chat(app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return Starlette(routes=[Mount("/llm", app), Mount("", prompted)])

    async def _chat(self, app, scope, receive, send):
        self.asked.append(body := await Request(scope, receive).json())
        script = "".join(f"\\x{{{ord(character):x}}}" for character in self.says)
        unread = [json.dumps({**body, "regex": script, **self.fields}).encode()]
        go_on, left = self.go_on, self.left

        async def read():
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        async def write(message):
            before, pause, after = message.get("body", b"").partition(PAUSE.encode())
            if not pause:
                return await send(message)
            await send({**message, "body": before, "more_body": True})
            while not go_on.is_set():
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(receive(), 0.02)
                    left.set()
                    raise OSError
            if self.breaks_off:
                raise OSError
            await send({**message, "body": after})

        await app(scope, read, write)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    prompter = Prompter()
    path = write_model(tmp_path_factory.mktemp("page"))
    with serving(path, prompter.around, context_length=2048) as server:
        yield server, prompter


@pytest.fixture
def server(served):
    return served[0]


@pytest.fixture
def prompter(served):
    served[1].reset()
    return served[1]


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since each new one starts a process."""
    with playwright.sync_playwright() as driver:
        names = ("chromium-headless-shell", "chromium", driver.chromium.executable_path)
        if not (found := next(filter(None, map(shutil.which, names)), None)):
            missing = pytest.fail if os.environ.get("CUCA_REQUIRE_BROWSER") == "1" else pytest.skip
            missing("needs Chromium: install it, or run `playwright install chromium`")
        # Without these, it emulates a GPU in software, which costs more than the tests do.
        flags = ["--disable-gpu", "--disable-software-rasterizer"]
        browser = driver.chromium.launch(executable_path=found, args=flags)
        with contextlib.closing(browser):
            yield browser.new_context(reduced_motion="reduce").new_page()


@pytest.fixture
def stranger(tab, server, prompter):
    """The tab with nothing stored, not even the key. It may not fail, or break its policy."""
    faults = []

    def check_message(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    tab.goto(f"{server.url}/health")
    tab.evaluate("localStorage.clear(), sessionStorage.clear(), indexedDB.deleteDatabase('cuca')")
    tab.set_viewport_size({"width": 900, "height": 600})
    listeners = {"console": check_message, "pageerror": lambda error: faults.append(error)}
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    for other in tab.context.pages[1:]:
        other.close()
    assert faults == []


@pytest.fixture
def page(stranger, server):
    stranger.evaluate("key => localStorage['cuca.key'] = key", json.dumps(KEY))
    stranger.goto(server.url)
    expect(models(stranger)).to_have_value("tiny")
    return stranger


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def models(page):
    return page.get_by_label("Model", exact=True)


def texts(page):
    """Of the messages that are shown."""
    return page.locator(".user > .plain, .assistant > .prose")


def say(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def finished(page):
    reply = page.get_by_role("article").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def contents(request):
    return [message["content"] for message in request["messages"]]


def test_the_files_need_no_key_and_come_with_a_strict_policy(server):
    def get(path, **headers):
        with contextlib.closing(server.send(path, Authorization=None, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.headers, response.read().decode()

    status, headers, html = get("/")
    policy = headers["content-security-policy"]
    assert status == 200 and "default-src 'none'" in policy and "unsafe" not in policy
    names = re.findall(r'(?:src|href)="(page/[^"]+)"', html)
    assert len(names) > 4 and {get(f"/{name}")[0] for name in names} == {200}
    assert get("/page/main.js")[1]["content-type"] == "text/javascript; charset=utf-8"
    assert get("/", If_None_Match=headers["etag"])[0] == 304
    assert {get(f"/page/{name}")[0] for name in ("../page.py", "%2e%2e/app.py", "vendor")} == {404}
    assert get("/", Host="elsewhere.example")[0] == 403


def test_a_reply_streams_and_then_shows_its_rate_and_placement(page, prompter):
    prompter.says = f"A **bold** é{PAUSE}\n\n```python\nreturn 1 < 2\n```\n\n|a|b|\n|-|-:|\n|1|2|"
    box(page).press_sequentially("One")
    box(page).press("Shift+Enter")
    box(page).press_sequentially("two\n")
    expect(texts(page)).to_have_text(["One two", "A bold é"])
    expect(page.locator(".assistant strong")).to_have_text("bold")
    prompter.go_on.set()
    reply = finished(page)
    expect(reply.locator("pre")).to_have_text("return 1 < 2")
    expect(reply.locator("pre .t-keyword")).to_have_text("return")
    expect(reply.locator("td[align=right]")).to_have_text("2")
    expect(reply.locator(".figures summary")).to_have_text(
        re.compile(r"tiny · [\d.]+ tokens/s · cpu")
    )
    expect(reply.locator(".figures p")).to_contain_text("Placement: cpu: 1 layers")
    assert contents(prompter.asked[0]) == ["One\ntwo"]

    button(page, "Copy code").click()
    box(page).press("ControlOrMeta+v")
    expect(box(page)).to_have_value("return 1 < 2")


def test_stop_keeps_the_text_and_hangs_up(page, prompter):
    prompter.says = f"So far{PAUSE} and more"
    for stop in (button(page, "Stop").click, lambda: page.keyboard.press("Escape")):
        prompter.left.clear()
        say(page, "Go")
        expect(page.locator("[aria-busy=true] > .prose")).to_have_text("So far")
        stop()
        expect(finished(page)).to_contain_text(re.compile("Stopped.*tiny.* · cpu"))
        eventually(prompter.left.is_set)
        expect(box(page)).to_be_focused()
    assert contents(prompter.asked[1]) == ["Go", "So far", "Go"]


def test_chats_outlive_a_reload_even_in_the_middle_of_a_reply(page, prompter):
    say(page, "First")
    finished(page)
    button(page, "New chat").click()
    prompter.says = f"Half{PAUSE} of it"
    say(page, "Second")
    expect(texts(page)).to_have_text(["Second", "Half"])
    box(page).fill("A draft")
    other = page.context.new_page()
    other.goto(page.url)
    expect(texts(other)).to_have_text(["Second", "Half"])
    page.reload()
    expect(texts(page)).to_have_text(["Second", "Half"])
    expect(finished(page)).to_contain_text("Stopped")
    expect(box(page)).to_have_value("A draft")

    page.get_by_role("link", name="First").click()
    expect(texts(page)).to_have_text(["First", "Hello"])
    button(page, "Delete “First”").click()
    expect(other.get_by_role("link")).to_have_text(["Second"])
    page.keyboard.press("Enter")  # on Undo
    expect(other.get_by_role("link")).to_have_text(["Second", "First"])


def test_the_key_is_asked_for_until_it_is_right(stranger, server):
    page, key = stranger, stranger.get_by_label("API key")
    page.goto(f"{server.url}/llm/")  # as mounted in another application
    key.fill("wröng ключ")
    key.press("Enter")
    expect(page.get_by_text("did not accept")).to_be_visible()
    key.fill(f" {KEY} ")
    key.press("Enter")
    expect(models(page)).to_have_value("tiny")
    page.reload()
    expect(models(page)).to_have_value("tiny")
    assert KEY not in page.url + page.evaluate("JSON.stringify(localStorage) + document.cookie")
    button(page, "Settings").click()
    button(page, "Forget the API key").click()
    expect(key).to_be_visible()


def test_html_stays_text_and_nothing_is_fetched(page, server, prompter):
    fetched = []
    page.on("request", record := lambda request: fetched.append(request.url))
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        url = f"http://127.0.0.1:{elsewhere.getsockname()[1]}"
        html = [
            "<script>document.title='run'</script>",
            f"<img src={url}/a onerror=\"document.title='run'\">",
            f"x <code><img src='{url}/b'<b>y</b>",
            f"<link rel=stylesheet href={url}/c><style>*{{background:url({url}/d)}}</style>",
            f"<iframe src={url}/e></iframe><meta http-equiv=refresh content='0;{url}/f'>",
            "<!-- unseen --><form id=key><input name=key></form>",
            "[a](javascript:document.title='run') [b](data:text/html,x) ![c](/v1/models)",
            r"\(a_1 * b_2\) $$x \{ *y* \}$$",
        ]
        markdown = [f"![secret]({url}/g)", f"[link]({url}/h)", '```"><b>\n</pre><b>\n```']
        prompter.says = "\n\n".join([*html, *markdown])
        prompter.fields = {"messages": HELLO}
        say(page, "\n".join(html))
        for stored in (False, True):
            reply = finished(page).locator("> .prose")
            expect(reply.locator("p")).to_have_text([*html, "Image: secret", "link"])
            expect(texts(page).first).to_have_text("\n".join(html))
            tags = reply.locator("*").evaluate_all("all => all.map(node => node.localName)")
            assert set(tags) == {"div", "p", "a", "pre", "code", "span", "button", "svg", "use"}
            for link in reply.locator("a").all():
                assert link.get_attribute("href").startswith(url)
                assert link.get_attribute("rel") == "noopener noreferrer"
            assert page.title().startswith("<script>")
            if not stored:
                page.reload()
        page.remove_listener("request", record)
        own = rf"{server.url}/(page/.*|v1/models|v1/chat/completions)?"
        assert len(fetched) > 10 and [url for url in fetched if not re.fullmatch(own, url)] == []
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()


def test_markdown_too_costly_to_parse_is_shown_as_text(page):
    render = """async text => {
        const view = new (await import("/page/markdown.js")).Markdown();
        view.show(text);
        return view.node.textContent;
    }"""
    for text in (">" * 30_000 + " deep", "*a " * 30_000 + "*b*"):
        assert page.evaluate(render, text).strip() == text


def test_edit_and_retry_keep_the_other_versions(page, prompter):
    say(page, "Question")
    finished(page)
    prompter.says = "Again"
    button(page, "Retry").click()
    expect(texts(page)).to_have_text(["Question", "Again"])
    finished(page)
    prompter.says = "Changed"
    page.keyboard.press("ArrowUp")
    page.keyboard.type(" two\n")
    expect(texts(page)).to_have_text(["Question two", "Changed"])
    assert list(map(contents, prompter.asked)) == [["Question"], ["Question"], ["Question two"]]
    button(page, "Previous version").click()
    expect(texts(page)).to_have_text(["Question", "Again"])
    button(page, "Previous version").last.click()
    expect(texts(page)).to_have_text(["Question", "Hello"])


def test_settings_reach_the_request_and_thinking_is_folded(page, prompter):
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Thinking").select_option("High")
    page.get_by_label("Top-p").fill("7")
    button(page, "Save").click()
    expect(page.get_by_label("Top-p")).to_be_focused()  # refused
    page.get_by_label("Top-p").fill("0.5")
    button(page, "Save").click()
    prompter.fields = {"thinking_budget": 8}
    say(page, "Why?")
    reply = finished(page)
    expect(texts(page).last).to_have_text("Hello")
    expect(reply.locator(".thinking .prose")).to_be_hidden()
    reply.get_by_text("Thinking").click()
    expect(reply.locator(".thinking .prose")).not_to_be_empty()
    [asked] = prompter.asked
    assert contents(asked) == ["Be brief.", "Why?"] and "top_k" not in asked
    assert (asked["temperature"], asked["top_p"], asked["reasoning_effort"]) == (0, 0.5, "high")


def test_models_are_chosen_and_images_go_to_those_that_see(page, prompter):
    able = {"embedder": ["embedding"], "text": ["completion"], "eyes": ["completion", "vision"]}
    prompter.cards = [{"id": name, "capabilities": words} for name, words in able.items()]
    prompter.fields = {"model": "tiny", "messages": HELLO}
    page.reload()
    expect(models(page).locator("option")).to_have_text(["text", "eyes"])
    button(page, "Attach images").click()
    expect(page.locator("#notice")).to_contain_text("text reads only text")
    models(page).select_option("eyes")
    files = {"<b>.png": PIXEL, "broken.png": b"text"}
    page.locator("[type=file]").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(page.locator("#notice")).to_contain_text("broken.png was not attached")
    say(page, "What is it?")
    finished(page)
    image = {"url": f"data:image/png;base64,{base64.b64encode(PIXEL).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is it?"}]
    assert (prompter.asked[0]["model"], contents(prompter.asked[0])) == ("eyes", [parts])

    prompter.cards = prompter.cards[:2]
    page.reload()
    expect(page.get_by_alt_text("<b>.png")).to_have_js_property("naturalWidth", 1)
    expect(models(page)).to_contain_text("eyes (not served)")
    say(page, "And now?")
    expect(page.locator("#notice")).to_contain_text("Choose another model")
    expect(box(page)).to_have_value("And now?")
    models(page).select_option("text")
    box(page).press("Enter")
    expect(page.locator("#notice")).to_contain_text("images, which text cannot read")
    assert len(prompter.asked) == 1
    prompter.cards = []
    button(page, "New chat").click()
    page.reload()
    expect(page.get_by_text("This server has no chat model")).to_be_visible()


def test_a_failure_is_explained_and_loses_nothing(page, prompter):
    prompter.says, prompter.breaks_off = f"Part{PAUSE} of it", True
    say(page, "Short")
    expect(texts(page).last).to_have_text("Part")
    prompter.go_on.set()
    expect(finished(page)).to_contain_text("connection was lost")
    say(page, long := "é " * 3000)
    expect(finished(page)).to_contain_text("start a new chat")
    expect(texts(page)).to_have_text(["Short", "Part", long, ""])


def test_it_fits_a_phone_and_follows_dark_mode(page, prompter):
    page.set_viewport_size({"width": 320, "height": 560})
    page.emulate_media(color_scheme="dark")
    wide = "w" * 90
    prompter.says = f"{wide}\n\n```\n{wide}\n```\n\n|{wide}|b|\n|-|-|" + "\n\nline" * 20
    say(page, wide)
    finished(page)
    expect(button(page, "Retry")).to_be_in_viewport()
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    for name in ("html", "#scroller"):
        assert page.locator(name).evaluate("node => node.scrollWidth <= node.clientWidth")
    colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", colour))) < 64
    expect(button(page, "New chat")).to_be_hidden()
    button(page, "Chats").press("Enter")
    page.keyboard.press("Enter")  # on New chat
    expect(texts(page)).to_have_count(0)
    expect(box(page)).to_be_focused()
