"""Takes the picture in docs/playground.md, of a real model's answers."""

import typer
from playwright.sync_api import expect

from tests.playground.browser import generate_outputs, launch_chromium
from tests.support.server_process import start_server_process


def main(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", question: str = "", path: str = "docs/playground.png"
) -> None:
    with start_server_process(model) as server, launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 600}, device_scale_factor=1.5)
        page.goto(server.url)
        expect(page.locator("#send")).to_be_enabled()
        generate_outputs(page, question or page.locator("#question").input_value())
        page.locator(".sentence").first.click()
        page.mouse.move(0, 0)
        page.screenshot(path=path, full_page=True)


if __name__ == "__main__":
    typer.run(main)
