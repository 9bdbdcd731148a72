"""The playground in headless Chromium. Run it with `make test-playground`."""

import re
from functools import partial

import pytest
from playwright.sync_api import expect

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.decoding.methods.grounded import Grounded
from sharpserve.engine.outputs import Finished
from tests.playground.browser import generate_outputs, launch_chromium, show_activations, submit_question
from tests.server.conftest import (  # noqa: F401
    real_client,
    scripted_client,
    shared_scripted_client,
    start_server,
    tokenizer,
)
from tests.support.server_process import wait_until

pytestmark = pytest.mark.browser

# ruff: noqa: F811
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> &amp; \U0001f992\u9f98'


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_playground(browser):
    """Opens a server's page. A script error, a policy violation or a cross-origin request fails the test."""
    errors = []

    def record_console_error(message):
        if message.type == "error" and "status of" not in message.text:  # Ignore the API's error responses.
            errors.append(message.text)

    def open_page(client, **options):
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_console_error)
        page.on("request", lambda request: request.url.startswith(client.url) or errors.append(request.url))
        page.goto(client.url)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert errors == []


def get_output_texts(page):
    return page.locator(".text").all_text_contents()


def test_a_real_model_fills_both_panels_and_a_token_shows_its_activations(open_playground, real_client):
    page, question = open_playground(real_client), "What is the capital of France?"
    expect(page.locator("#send")).to_be_enabled()
    page.locator("#documents").evaluate("field => field.value = ''")  # It is hidden without a detector.
    page.get_by_label("Second method").select_option("activation")
    generate_outputs(page, question)
    choices = [
        real_client.create_chat(
            question, decoding=method, temperature=0, max_tokens=96, confidence=True
        ).choices[0]
        for method in ("plain", "activation")
    ]
    assert get_output_texts(page) == [choice.message.content for choice in choices]
    tokens = page.get_by_label("First answer").locator(".token")
    levels = tokens.evaluate_all("all => all.map(token => +token.style.getPropertyValue('--level'))")
    entries = choices[0].confidence["tokens"]
    assert levels == pytest.approx([1 - entry["score"] for entry in entries], abs=0.01)

    show_activations(page, tokens.filter(has_text="Paris").first)
    expect(page.locator("#figure h2")).to_contain_text("“Paris”")
    assert "What is the capital of France ?" in " ".join(page.locator(".position .label").all_text_contents())
    paris = next(entry for entry in entries if entry["token"] == " Paris")
    last_layer = page.locator(".entropy .cell").last.get_attribute("title")
    assert float(last_layer.removeprefix("Layer 30: entropy ")) == pytest.approx(
        paris["contextual_entropy"], abs=0.01
    )


def test_changed_tokens_and_the_kind_of_score_are_shown(open_playground, scripted_client):
    scripted_client.engine.changed_ids = scripted_client.tokenize_text(" there")
    page = open_playground(scripted_client)
    generate_outputs(page, "Hi")
    expect(page.get_by_label("First answer").locator(".changed")).to_have_count(0)
    expect(page.get_by_label("Second answer").locator(".changed")).to_have_text(["there"])
    expect(page.locator("[data-stat=changed]")).to_have_text(["0 of 3", "1 of 3"])
    expect(page.locator(".confidence").first).to_have_text("75% likely to be correct")
    scripted_client.engine.confidences = [Confidence(0.75, False)]
    generate_outputs(page, "Hi")
    expect(page.locator(".confidence").first).to_have_text("0.75 uncalibrated score")
    page.get_by_label("Second method").select_option("dola")
    assert get_output_texts(page) == ["Hello there.", ""]


def test_sentences_show_their_support_and_mark_their_source(open_playground, scripted_client, monkeypatch):
    script = "\U0001f992 It opened in 1987. It is blue."
    scripted_client.engine.enable_grounding(monkeypatch, script, unsupported_text=" blue")
    page = open_playground(scripted_client)
    expect(page.locator("#documents")).to_have_value(re.compile("Harlow"))
    page.locator("#documents").fill(f"No.\n\n{MARKUP}. It opened in 1987. Yes.")
    generate_outputs(page, "When?")
    assert get_output_texts(page) == [script] * 2
    sentences = page.get_by_label("First answer").locator(".sentence")
    assert sentences.evaluate_all("all => all.map(span => span.title)") == ["Support 95%", "Support 5%"]
    expect(page.locator(".confidence").first).to_have_text("5% likely to be fully supported")
    sentences.first.click()
    expect(page.locator("mark").last).to_have_text("It opened in 1987.")
    expect(page.locator(".source")).to_have_text(["No.", f"{MARKUP}. It opened in 1987. Yes."])
    sentences.last.press("Enter")
    expect(page.locator("mark")).to_have_count(0)


def test_grounded_is_beside_plain_and_shows_a_refusal(open_playground, scripted_client, monkeypatch):
    scripted_client.engine.enable_grounding(monkeypatch, "", unsupported_text=" blue")
    monkeypatch.setattr(Grounded, "get_unsupported_reason", lambda _: None)
    monkeypatch.setattr("tests.support.scripted_engine.Finished", partial(Finished, refused_score=0.1))
    page = open_playground(scripted_client)
    generate_outputs(page, "When?")
    assert {request.method.method for request in scripted_client.engine.requests} == {"plain", "grounded"}
    expect(page.get_by_label("Second answer").locator(".status")).to_contain_text("withheld")
    expect(page.get_by_label("Second answer").locator(".confidence")).to_be_empty()
    page.locator("#examples button").first.click()
    expect(page.get_by_label("Second method")).to_have_value("activation")


def test_the_figure_has_whole_characters_and_fractions_of_the_whole_prompt(open_playground, scripted_client):
    scripted_client.engine.script = "\U0001f992"
    page = open_playground(scripted_client)
    generate_outputs(page, "\u9f98\U0001f992" * 40)
    show_activations(page, page.locator(".text .token").first)
    expect(page.locator("#figure h2")).to_contain_text("“\U0001f992”")
    earlier, *labels = page.locator(".position .label").all_text_contents()
    assert set(labels) == {"\u9f98", "\U0001f992", "<|im_end|>", "<|im_start|>", "↵", "ass", "istant"}
    # The scripted engine's first layer has equal logits at all positions.
    fraction = int(earlier.removesuffix(" earlier")) / len(scripted_client.engine.requests[-1].prompt)
    expect(page.locator(".earlier .cell").first).to_have_attribute(
        "title", f"{earlier}, layer 1: {fraction:.0%}"
    )


def test_markup_in_prompts_and_outputs_is_rendered_as_text(open_playground, scripted_client):
    scripted_client.engine.script = MARKUP
    page = open_playground(scripted_client)
    generate_outputs(page, MARKUP)
    show_activations(page, page.locator(".text .token").first)
    assert get_output_texts(page) == [MARKUP] * 2
    assert "<imgsrc=" in "".join(page.locator(".position .label").all_text_contents())
    expect(page.locator("main :is(img, script)")).to_have_count(0)
    assert page.title() == "sharpserve playground"


def test_keyboard_navigation_with_an_api_key(open_playground, start_server):
    page = open_playground(start_server(api_key="right"))
    expect(page.locator("#key")).to_be_focused()
    page.locator("#key").fill("\u9f98")
    assert not page.locator("#key").evaluate("input => input.checkValidity()")
    page.locator("#key").clear()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("isn\u2019t this server\u2019s key")
    page.keyboard.type("right\n")
    expect(page.locator("#question")).to_be_focused()
    page.keyboard.type("Hi\n")
    expect(page.locator(".confidence")).to_have_text([re.compile("75%")] * 2)

    for key in ["Tab"] * 7 + ["End", "ArrowLeft", "Enter"]:  # Past Ask, the examples, Options and the method.
        page.keyboard.press(key)
    expect(page.locator("#figure h2")).to_contain_text("“there”")
    expect(page.locator(".map")).to_be_visible()
    page.keyboard.press("Tab")
    expect(page.get_by_label("Second method")).to_be_focused()
    assert (
        page.evaluate("localStorage.length + sessionStorage.length + document.cookie + location.search")
        == "0"
    )


def test_the_timer_runs_while_a_request_waits_and_escape_aborts_it(open_playground, scripted_client):
    scripted_client.engine.paused = True
    page = open_playground(scripted_client)
    submit_question(page, "Hi")
    total = page.locator("[data-stat=total]").first
    expect(total).to_have_text(re.compile(r"\d"))
    expect(total).not_to_have_text(total.text_content())
    wait_until(lambda: len(scripted_client.engine.waiting) == 2)
    expect(page.locator("#examples button").first).to_be_disabled()
    page.keyboard.press("Escape")
    expect(page.locator(".output .status")).to_have_text(["Stopped."] * 2)
    wait_until(lambda: len(scripted_client.engine.aborted_requests) == 2)


def test_a_rejection_and_an_engine_failure_are_shown_in_their_panels(open_playground, scripted_client):
    scripted_client.engine.paused = True
    page = open_playground(scripted_client)
    page.get_by_label("Second method").select_option("context")
    submit_question(page, "Hi")
    expect(page.get_by_label("Second answer").locator(".failed")).to_contain_text("nothing to remove")
    wait_until(lambda: scripted_client.engine.waiting)
    scripted_client.engine.simulate_failure()
    expect(page.get_by_label("First answer").locator(".failed")).to_have_text("The engine has failed.")


def test_the_options_reach_both_requests_once_the_model_has_loaded(open_playground, scripted_client):
    assert scripted_client.http.get("/health").is_success  # The server has started.
    scripted_client.engine.state = "loading"
    page = open_playground(scripted_client)
    expect(page.get_by_role("alert")).to_contain_text("still loading")
    scripted_client.engine.state = "ready"
    page.get_by_role("button", name="Options").click()
    for label, value in (("System message", "Be brief."), ("Temperature", "0.7"), ("Max tokens", "2")):
        page.get_by_label(label).fill(value)
    generate_outputs(page, "Hi")
    first, second = (request.sampling for request in scripted_client.engine.requests)
    assert first == second
    assert (first.temperature, first.max_tokens, "Be brief." in scripted_client.engine.last_prompt) == (
        0.7,
        2,
        True,
    )
    expect(page.locator(".output .status").first).to_contain_text("token limit")


@pytest.mark.parametrize(("width", "scheme"), [(320, "dark"), (850, "light")])
def test_nothing_overflows_and_the_colours_follow_the_system(open_playground, scripted_client, width, scheme):
    scripted_client.engine.script = "x" * 200
    page = open_playground(scripted_client, viewport={"width": width, "height": 700}, color_scheme=scheme)
    page.get_by_role("button", name="Options").click()
    generate_outputs(page, "Internationalization " * 40)
    show_activations(page, page.locator(".text .token").first)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    first, second = page.locator(".output").evaluate_all("panels => panels.map(panel => panel.offsetTop)")
    assert (first == second) == (width > 832)
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 128) == (scheme == "dark")
