"""The HTML report, as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F

import fusewright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "</title><script>document.title='pwned'</script><img src=x>\"&"
PROBE = """<iframe src="report.html" width="1280" height="900" onload="
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
const style = x => this.contentWindow.getComputedStyle(x);
const boxes = all('svg rect').map(x => x.getBoundingClientRect());
const crosses = (a, b) =>
  a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
document.body.textContent = JSON.stringify({
  title: page.title,
  active: all('script, img, link, iframe').length,
  cards: all('article[id]').map(
    x => [x.id, style(x.querySelector('.badge')).backgroundColor, x.textContent]),
  boxes: all('svg a').map(x => [x.getAttribute('href'), style(x.querySelector('rect')).fill]),
  slowest: all('#slowest a').map(
    x => [x.getAttribute('href'), ...[...x.closest('tr').cells].map(cell => cell.textContent)]),
  overlaps: boxes.some((a, i) => boxes.slice(0, i).some(b => crosses(a, b))),
  overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  text: page.body.textContent,
})"></iframe>"""


def model(inputs):
    x, w = inputs.values()
    y = F.layer_norm(x, x.shape[-1:])  # <script>document.title = "pwned"</script>
    y = F.gelu(y @ w)
    return y / y.sum(0) + y.softmax(1).cumsum(0)


def rendered(folder):
    (folder / "probe.html").write_text(PROBE)
    flags = ["--headless", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium will not start as root without it.
    flags += ["--disable-background-networking", f"--user-data-dir={folder / 'profile'}"]
    command = [CHROMIUM, *flags, (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_the_page_shows_each_kernel_in_its_colour_and_escapes_names(tmp_path):
    inputs = {HOSTILE: torch.randn(64, 32), "w": torch.randn(32, 32)}
    report = fusewright.explain(fusewright.trace(model, inputs), inputs)
    report.save(tmp_path / "report.html")
    page = rendered(tmp_path)
    assert (page["title"], page["active"]) == ("fusewright report", 0)
    assert not page["overlaps"] and not page["overflows"]
    assert repr(HOSTILE) in page["text"] and '<script>document.title = "pwned"' in page["text"]
    colours = {f"#{name}": colour for name, colour, _ in page["cards"]}
    assert {tuple(box) for box in page["boxes"]} == set(colours.items())
    assert sorted(row[0] for row in page["slowest"]) == sorted(colours)
    shares = [float(row[4].strip(" %")) for row in page["slowest"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(100, abs=0.5)
    assert "matmul (library call)" in [row[1] for row in page["slowest"]]
    cards = sorted(card for card in page["cards"] if card[2].startswith("Kernel"))
    assert len({colour for _, colour, _ in cards}) == len(report.kernels) > 1
    for kernel, (_, _, text) in zip(report.kernels, cards, strict=True):
        assert re.search(r"[\d.]+ [µm]s for [\d,]+ bytes.*\d+% of the memory limit", text)
        expected = [kernel.name, kernel.schedule.strip(), kernel.source.strip(), *kernel.refusals]
        expected += [f"test_report.py:{place.line}" for place in kernel.locations]
        assert all(part in text for part in expected)
    assert "matmul: it is a library call" in cards[0][2]


def test_a_training_step_is_timed_without_being_repeated_on_its_arguments(device, tmp_path):
    def step(x, count):
        count.add_(1)
        x.tanh().sum().backward()

    x, count = torch.randn(8, device=device, requires_grad=True), torch.zeros((), device=device)
    fusewright.explain(step, x, count).save(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert count == 0 and "in 2 graphs, with 1 graph break" in text
    assert "<title>count\n" in text and "<title>gradient of result 1\n" in text
    assert "primals" not in text and "tanh_backward" in text
    assert not re.search(r"""(src|href)=["'](?!#)|url\(|@import""", text)


def test_a_kernel_has_only_its_own_lines_and_sees_neighbours_through_views(tmp_path):
    def layers(x, w):
        y = (x + 0.5).view(6, 4) @ w
        return (y.view(2, 3, 4) + 0.5).sin()

    report = fusewright.explain(layers, torch.randn(2, 3, 4), torch.randn(4, 4))
    first = layers.__code__.co_firstlineno
    assert [{x.line - first for x in k.locations} for k in report.kernels] == [{1}, {2}]
    report.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("matmul: it is a library call") == 2


def test_the_statistics_of_a_module_inside_a_function_are_put_back():
    norm, x = torch.nn.BatchNorm1d(4), torch.randn(8, 4) + 3
    fusewright.explain(lambda x: norm(x).sum().backward(), x)
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()
