"""`caption --write alt` and `inspect` on HTML and Markdown files."""

import base64
import codecs
import io
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

import cutline
from cutline.backends.base import BackendResult
from cutline.backends.registry import BACKENDS
from cutline.cli.main import main
from cutline.datasets.sites.page import Page
from tests.color_backend import CLASS_PATH, ColorBackend

MODEL = "color:{}"
RED_SVG = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 1"><rect width="2" height="1" fill="red"/></svg>'


def encode_image(color):
    Image.new("RGB", (8, 8), color).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@pytest.fixture
def site(tmp_path, make_file, monkeypatch):
    monkeypatch.setitem(BACKENDS, "color", CLASS_PATH)
    for name, color in {"r.png": "red", "img/b é.png": "blue", "static/g.png": "lime", "../secret.png": "gray"}.items():
        make_file(f"site/{name}", encode_image(color))
    make_file("site/logo.svg", RED_SVG)
    return tmp_path / "site"


def write_alt(site, model=MODEL, **options):
    return cutline.caption(site, model=model, write="alt", device="cpu", **options)


def check_page(site, name, template, **options):
    """In `template`, the text between « and » is what the run must insert."""
    parts = template.replace("»", "«").split("«")
    (path := site / name).parent.mkdir(exist_ok=True)
    path.write_bytes("".join(parts[::2]).encode())
    results = write_alt(site, **options)
    assert path.read_bytes().decode() == "".join(parts)
    return results


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_html_gets_only_its_missing_alt_texts(site, line_ending):
    data_url = "data:image/png;base64," + base64.b64encode(encode_image("yellow")).decode()
    template = f"""<!doctype html><title><img src=../r.png></title>
<p>😀 &copy <IMG  SRC='../r.png'« alt="ff0000"»/><img
   class=a src=/img/b%20%C3%A9.png?v=2#top« alt="0000ff"»
><img src="/g.png"« alt="00ff00"» title=><img src="..\\logo.svg"« alt="ff0000"»><img src="{data_url}"« alt="ffff00"»>
<img src="/r.png" alt=""><img src="/r.png" alt><img src="missing.png" ALT='Human'><img src="/r.png" role="presentation">
<img src="/r.png" :alt="title"><img src="/r.png" {{% if a %}}alt="x"{{% endif %}}><img src="/r.png" aria-label="Red">
<!-- <img src="/r.png"> --><script>"<img src='/r.png'>"</script><pre>&lt;img src="/r.png"&gt;</pre>
<textarea><img src="/r.png"></textarea><noscript><img src="/r.png"« alt="ff0000"»></noscript>
<picture><source srcset="/g.png"><img src="missing.png"« alt="00ff00"»></picture>
<img srcset="/r.png 100w,/g.png 800w, missing.png 900w"« alt="00ff00"»>
<img src="{data_url}" data-src="/r.png"« alt="ff0000"»><table><tr><td><img src=/g.png« alt="00ff00"»></td></tr>
<img src=/r.png« alt="ff0000"»></table>"""
    assert not check_page(site, "blog/a.html", template.replace("\n", line_ending)).problems


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_markdown_gets_only_its_missing_alt_texts(site, line_ending):
    template = """---
title: "![](r.png)"
---
😀 ![«ff0000»](r.png "A title") [![«0000ff»][blue]](/shop) ![«0000ff»](<img/b é.png>) ![Human](r.png) ![blue] ![blue][]
`![](r.png)` \\![](r.png) <!-- ![](r.png) --> ![ ](r.png) <img src="r.png"« alt="ff0000"»> <img src="r.png" alt="">

```html
![](r.png) <img src="r.png">
```

    ![](r.png)

> - ![«00ff00»](/g.png) <img
>   src="r.png"« alt="ff0000"»>

> <div>é
> <img
> src="r.png"« alt="ff0000"»
> ></div>

<div><!--

![](r.png)

<hr> --></div>

{% highlight html %}
<img src="r.png">
{% endhighlight %}

???+ note

    ![«ff0000»](r.png)

        ![](r.png)

| a |
|---|
| ![«ff0000»](logo.svg) |

[blue]: img/b%20%C3%A9.png
"""
    assert not check_page(site, "a.md", template.replace("\n", line_ending)).problems


def test_a_spacer_is_marked_as_decorative_and_a_swatch_is_named(site, monkeypatch):
    def generate_blank_results(self, requests, config):
        return (BackendResult(request.image.compute_content_key(), solid_color=(255, 0, 0)) for request in requests)

    monkeypatch.setattr(ColorBackend, "generate", generate_blank_results)
    template = """![« »](r.png) <img src=r.png« alt=""»> [![«A blank red image.»](r.png)](/)
<img src=r.png data-echo=g.png« alt="A blank red image."»>"""
    check_page(site, "a.md", template)
    content = (site / "a.md").read_bytes()
    assert write_alt(site).done == 0
    assert (site / "a.md").read_bytes() == content
    assert "no-alt" not in {problem.kind for problem in cutline.inspect(site / "a.md").problems}


def test_a_tracking_pixel_needs_no_alt_text(site):
    (path := site / "a.html").write_text("""<img height="1" width="1" src="https://example.invalid/tr?id=1">
<img height=1 width=1 src="https://example.invalid/logo.svg">
<img height=10 width=1 src="https://example.invalid/a.png">
<img height=1 width=1 src="r.png">""")
    assert [problem.where for problem in cutline.inspect(path).problems] == [f"{path}:{line}" for line in (2, 3, 4)]


@pytest.mark.parametrize("attribute", ["data-lazy-src", "data-lazy-srcset", "data-original"])
def test_a_lazy_loading_placeholder_is_not_captioned(site, attribute):
    check_page(site, "a.html", f'<img src="r.png" {attribute}="/g.png"« alt="00ff00"»>')


def test_a_base_element_applies(site):
    check_page(site, "blog/a.html", '<base href="/img/"><img src="b é.png"« alt="0000ff"»>')


@pytest.mark.parametrize(
    ("name", "prefix", "encoding", "expected_alt"),
    [
        ("a.html", "\ufeffé", "utf-8", "Café ☕"),
        ("a.html", "\ufeffé", "utf-16-le", "Café ☕"),
        ("a.md", "\ufeffé", "utf-16-be", "Café ☕"),
        ("a.md", "\ufeffé", "utf-8", "Café ☕"),
        ("a.md", "é", "cp1252", "Caf&#233; &#9749;"),
        ("a.html", "<meta charset=latin1>é", "cp1252", "Caf&#233; &#9749;"),
        ("a.html", "<meta charset=shift_jis>表", "shift_jis", "Caf&#233; &#9749;"),
        ("a.html", "<meta charset=utf-8>\udce9", "utf-8", "Café ☕"),
        ("a.html", "No declaration", "ascii", "Caf&#233; &#9749;"),
    ],
)
def test_the_encoding_is_kept(site, name, prefix, encoding, expected_alt):
    (site / name).write_bytes(f"{prefix} <img src=r.png>".encode(encoding, "surrogateescape"))
    assert write_alt(site, "color:Café ☕").done == 1
    expected = f'{prefix} <img src=r.png alt="{expected_alt}">'
    assert (site / name).read_bytes() == expected.encode(encoding, "surrogateescape")
    assert write_alt(site, "color:Café ☕").earlier == 1


@pytest.fixture(scope="module")
def table_page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "a.md"
    path.write_text("| a |\n|---|\n| ` ![](a.png) <img src=a.png> * |\n")
    return path


@given(st.text("a\\`*_[]<>&\"'{}|~^!()%#;é ", min_size=1).map(lambda text: " ".join(f"{text} a".split())))
def test_any_text_is_read_back_by_other_parsers(table_page, text):
    markdown = Page(table_page).replace_alt_texts({0: text, 1: text})
    html = MarkdownIt().enable("table").render(markdown)
    assert "{" not in markdown
    assert [image["alt"] for image in BeautifulSoup(html, "lxml").select("td img")] == [text, text]
    (copy := table_page.with_name("b.md")).write_text(markdown, encoding="utf-8")
    assert {image.alt for image in Page(copy).images} == {"" if "{{" in text or "{%" in text else text}


def test_the_second_pass_replaces_only_drafts_in_any_checkout(site, tmp_path, monkeypatch):
    (site / "a.md").write_text("![](r.png) ![](/g.png)\n<img src=logo.svg>\n")
    write_alt(site)
    assert (write_alt(site).earlier, write_alt(site).done) == (3, 0)
    copy = shutil.copytree(site, tmp_path / "copy")
    monkeypatch.setenv("CUTLINE_HOME", str(tmp_path / "other-home"))
    (copy / "a.md").write_text("New\n\n" + (copy / "a.md").read_text().replace("00ff00", "Edited"))
    (copy / "r.png").write_bytes(encode_image("blue"))
    assert write_alt(copy).done == 1
    assert write_alt(copy, "color:[{}]").kept == 1
    expected = 'New\n\n![\\[0000ff\\]](r.png) ![Edited](/g.png)\n<img src=logo.svg alt="[ff0000]">\n'
    assert (copy / "a.md").read_text() == expected


def test_overwrite_replaces_human_texts_but_not_decoration(site):
    (site / "a.md").write_text("![*A* `b`](r.png) <img ALT='a\nb' src=r.png> <img src=r.png alt=''> ![r]\n\n[r]: r.png")
    write_alt(site, overwrite=True)
    expected = "![ff0000](r.png) <img alt=\"ff0000\" src=r.png> <img src=r.png alt=''> ![r]\n\n[r]: r.png"
    assert (site / "a.md").read_text() == expected


def test_nothing_outside_the_site_is_read_or_written(site, tmp_path, make_file):
    outside_page = make_file("outside/a.html", "<img src=/r.png>")
    (site / "link.png").symlink_to(tmp_path / "secret.png")
    (site / "link.html").symlink_to(outside_page)
    (site / "linked").symlink_to(outside_page.parent)
    secret = tmp_path / "secret.png"
    urls = ["../secret.png", "/../secret.png", "%2e%2e%2fsecret.png", "link.png", secret, secret.as_uri(), "a%00.png"]
    results = check_page(site, "a.html", "".join(f'<img src="{url}">' for url in urls))
    assert not results.done
    assert len([problem for problem in results.problems if "outside the site" in problem.message]) == 3
    assert outside_page.read_text() == "<img src=/r.png>"


def test_remote_images_are_fetched_only_with_download_and_only_if_needed(site):
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested_paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = f"![«ff0000»]({url}/logo.svg) ![Human]({url}/r.png) ![]({url}/missing.png)"
        (site / "a.md").write_text(f"![]({url}/logo.svg)")
        assert "download" in write_alt(site).problems[0].message
        assert not requested_paths
        (problem,) = check_page(site, "a.md", template, download=True).problems
        assert "404" in problem.message
        assert write_alt(site, download=True).earlier == 1
        server.shutdown()
    assert set(requested_paths) == {"/logo.svg", "/missing.png"}


def test_the_context_has_the_figure_caption_the_heading_and_the_link_target(site):
    template = """# Chairs

[![«ff0000 Chairs; /shop/oak chair»](r.png)](/shop/oak%20chair?id=1) [![«ff0000 Chairs»](r.png)](r.png)

<aside><h2>Ads</h2></aside><figure>

![«ff0000 An oak chair; Chairs»](r.png)

<figcaption>An <b>oak</b> chair</figcaption></figure><footer><img src=r.png« alt="ff0000"»></footer>
"""
    check_page(site, "a.md", template, prompt="{context}")


def test_a_dry_run_prints_a_diff_and_changes_nothing(site, monkeypatch, capsys):
    (site / "a.md").write_text("# A\n![](r.png)")
    files = {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}
    monkeypatch.chdir(site.parent)
    assert main(["caption", "site", "--model", MODEL, "--device", "cpu", "--write", "alt", "--dry-run"]) == 0
    marker = "\\ No newline at end of file"
    expected = (
        f"--- site/a.md\n+++ site/a.md\n@@ -1,2 +1,2 @@\n # A\n-![](r.png)\n{marker}\n+![ff0000](r.png)\n{marker}\n"
    )
    assert capsys.readouterr().out == expected
    assert files == {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}
    with pytest.raises(cutline.CutlineError, match="dry_run"):
        cutline.caption(site, model=MODEL, write="txt", dry_run=True)


def test_edits_during_the_run_are_kept(site):
    (site / "a.md").write_text("![](r.png) ![](/g.png)")
    results = write_alt(site, each=lambda _: (site / "a.md").write_text("New ![Mine](r.png) ![](/g.png)"))
    assert (site / "a.md").read_text() == "New ![Mine](r.png) ![00ff00](/g.png)"
    assert ([problem.kind for problem in results.problems], results.done) == (["unwritten-changed"], 1)


def test_a_read_only_page_is_reported(site):
    (site / "a.md").write_text("![](r.png)")
    (site / "a.md").chmod(0o444)
    assert [problem.kind for problem in write_alt(site).problems] == ["unwritten-read-only"]


def test_inspect_lists_every_image_without_alt_text_and_sets_the_exit_status(site, capsys):
    (site / "a.html").write_bytes(
        codecs.BOM_UTF8 + b"<img src=a.png alt><img src=a.png alt=A>" + b"\r\n<img src=r.png>" * 7
    )
    assert main(["inspect", str(site)]) == 1
    assert capsys.readouterr().out.count(": r.png has no alt text") == 7
    assert main(["inspect", str(site / "a.html"), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["images"], report["texts"]) == (9, 1)
    assert [problem["where"] for problem in report["problems"]] == [f"{site / 'a.html'}:{n}" for n in range(2, 9)]
    write_alt(site)
    assert main(["inspect", str(site)]) == 0
    assert "draft: 7" in capsys.readouterr().out


def test_inspect_ignores_the_readme_of_a_dataset_and_accepts_a_site_without_images(site, make_file):
    (site / "README.md").write_text("![](r.png)")
    report = cutline.inspect(site)
    assert (report.images, {problem.kind for problem in report.problems}) == (3, {"no-text"})
    assert cutline.inspect(make_file("docs/a.md", "# A").parent).problems == ()
