"""How the playground's files are served. `make test-playground` runs the page in a browser."""

import re

from tests.support.api_client import parse_error


def test_the_page_and_all_that_it_loads_need_no_key_and_have_a_strict_policy(start_server):
    client = start_server(api_key="secret")
    page = client.http.get("/")
    names = re.findall(r'(?:src|href)="playground/([^"]+)"', page.text)
    names += re.findall(r'from "\./(.+)"', client.http.get("/playground/main.js").text)
    assert {"style.css", "main.js", "api.js"} <= set(names)
    for response in (page, *(client.http.get(f"/playground/{name}") for name in names)):
        assert response.status_code == 200
        assert response.headers["content-security-policy"].startswith("default-src 'none';")
        assert not re.search(r"unsafe|\*|https?:", response.headers["content-security-policy"])


def test_no_other_file_is_served(start_server):
    paths = ("/playground/app.py", "/playground/..%2Fapp.py", "/playground/%2E%2E", "/playground/index.html")
    for client, status in ((start_server(), 404), (start_server(api_key="secret"), 401)):
        for path in paths:
            parse_error(client.http.get(path), status)
