"""Headless Chromium, and the playground's basic interactions."""

import os
import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)  # It only keeps a broken test from hanging.


@contextmanager
def launch_chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        raise RuntimeError("Install Chromium, or set CHROMIUM to the path of a Chrome.")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path)) as browser,
    ):
        yield browser


def submit_question(page, question):
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Question", exact=True).fill(question)
    page.locator("#send").click()


def generate_outputs(page, question):
    submit_question(page, question)
    expect(page.locator("#send")).to_have_text("Ask")


def show_activations(page, token):
    token.click()
    expect(page.locator(".map[aria-busy=false]")).to_be_visible()
