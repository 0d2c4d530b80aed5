"""The pages of `report` and `look` in headless Chromium, which can resolve no name."""

import html
import json
import re
import shutil
import subprocess

import pytest
from support import FIXTURES, handspun, handspun_json, train, write_text

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

HOSTILE = "</script><img src=x onerror=\"console.log('ran')\"><!--<script>&amp;"


def render(page, *flags):
    """What the page has drawn, and what it wrote to the console. Its own policy logs any attempt to load a file."""
    options = "--headless --no-sandbox --disable-gpu --disable-background-networking --disable-component-update"
    options += " --no-first-run --no-proxy-server --enable-logging=stderr --dump-dom"
    profile, offline = f"--user-data-dir={page.parent / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"
    command = ["chromium", *options.split(), profile, offline, *flags, page.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    drawn = re.search("<main>(.*)</main>", done.stdout, re.DOTALL)[1]
    return drawn, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    text = write_text(folder / "text.txt")
    long, short, empty = folder / "<img src=y>", folder / "short", folder / "empty"
    train(text, long, "--steps", 40, "--eval-every", 10)
    train(text, short, "--steps", 1)
    train(text, empty, "--steps", 0)
    (long / "samples.jsonl").write_text(json.dumps({"step": 1, "text": HOSTILE}) + "\n")
    (folder / "bare.json").write_text('{"version": 1, "tok_per_s": null, "ops": [{"name": "<img src=z>"}]}')
    inputs = [long, short, empty, FIXTURES / "bench-v1.json", folder / "bare.json"]
    handspun("report", *inputs, "--out", folder / "report.html")
    return folder / "report.html"


@pytest.mark.parametrize("scheme", [0, 1], ids=["dark", "light"])
def test_every_part_is_drawn_with_a_silent_console(page, scheme):
    drawn, console = render(page, f"--blink-settings=preferredColorScheme={scheme}")
    assert console == []
    titles = ["Loss against steps", "Loss against tokens", "Loss against seconds", "Throughput", "Roofline"]
    for title in (*titles, "Ops of a step", "The ladder", "Training speed", "Samples", "Warning: different work"):
        assert title in drawn
    assert not re.search(r"NaN|Infinity|undefined|\[object", drawn)
    assert "<img" not in drawn
    assert f"<pre>{html.escape(HOSTILE, quote=False)}</pre>" in drawn


def test_the_console_check_sees_an_error_and_an_attempt_to_load(page):
    broken = page.with_name("broken.html")
    broken.write_text(page.read_text().replace("</body>", "<img src='absent.png'><script>absent()</script></body>"))
    console = "\n".join(render(broken)[1])
    assert "Content Security Policy" in console
    assert "absent is not defined" in console


def test_looks_page_shows_the_head_and_the_query_that_the_reader_picks(tmp_path):
    train(write_text(tmp_path / "text.txt"), tmp_path / "run", "--context", 80, "--steps", 100)
    look, page = ["look", tmp_path / "run", "--prompt", HOSTILE], tmp_path / "look.html"
    handspun(*look, "--out", page)
    reader = """<script>
      Object.assign(document.getElementById("layer"), { value: 1 }).dispatchEvent(new Event("change"));
      for (const id of ["head-1", "query-5"]) document.getElementById(id).click();
    </script></body>"""
    page.write_text(page.read_text().replace("</body>", reader))

    drawn, console = render(page)
    assert console == []
    assert not re.search(r"NaN|Infinity|undefined|\[object|<img", drawn)
    assert f"<p>{html.escape(HOSTILE, quote=False)}" in drawn
    row = handspun_json(*look, "--layer", 1, "--head", 1)["attention"][5]
    shown = re.findall(r"<tr><td>(\d+)</td>.*?<td>([\d.]+)%</td>", drawn.partition('id="keys"')[2])
    assert {int(key): percent for key, percent in shown} == {key: f"{100 * row[key]:.1f}" for key in range(6)}
