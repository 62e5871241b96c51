import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.report.html import episodes as shown_episodes
from replaystore.report.html.page import page
from replaystore.report.reading import FieldReader
from tests.report.recordings import filmed, recorded, stored

MARKUP = "\"'></script></title><img src=x onerror=alert(1)><i id=planted>{{7*7}}$\\oops$"


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    name = MARKUP.replace("/", "")
    episodes = [filmed(seed) for seed in range(4)]
    for episode in episodes:
        episode["observations"] = {name: episode["observations"]["camera"]}
        episode |= {"metadata": {MARKUP[:50]: MARKUP}, "split": "<i id=planted>", name: np.full(40, np.nan)}
    attrs = dict.fromkeys(["description", "license", "citation"], MARKUP)
    attrs |= {"env": {"id": MARKUP}, "column_names": {"actions": [MARKUP, "b"]}}
    return stored(episodes, tmp_path_factory.mktemp("private") / "<i id=planted>", attrs=attrs)


def headings(html):
    return re.findall(r'(?:label">(\w+)</span>\s*)?Episode (\d+)\s*<small>', html)


def test_the_best_median_and_worst_are_shown_by_id():
    data = stored({"observations": [0, 1], "rewards": [total]} for total in [9, 5, np.nan, -2, 1, 7, 3])
    assert headings(page(data[1:])) == [("Best", "5"), ("Median", "6"), ("Worst", "3")]
    assert headings(page(data, [4, 0])) == [("", "4"), ("", "0")]


def test_a_count_of_one_is_singular():
    html = page(stored([{"observations": [0, 1]}], attrs={"fps": 1}))
    assert "in 1 field<" in html and "1 step a second" in html and "1 step ·" in html


ODD = {
    "empty": [],
    "one step": [{"observations": [0, 1]}],
    "no last observation": [{"observations": [[0.5, 1.0]], "actions": [True]}] * 2,
    "extremes": [{"observations": [[1e308, np.nan, 5e-324], [-1e308, np.inf, 0]], "rewards": [1e308]}] * 2,
    "huge integers": [{"observations": np.array([2**63 + 1, 2**63 + 2], np.uint64), "rewards": [np.nan]}],
    "wide": [{"observations": np.full((3, 11), np.nan, np.float16)}],
    "pictures": [
        {
            "observations": {
                "depth": np.full((3, 400, 40), np.nan, np.float32),
                "mask": np.ones((3, 32, 32), bool),
                "stack": np.ones((3, 4, 9, 9), np.uint8),
                "planes": np.ones((3, 3, 330, 12), np.uint8),
            }
        }
    ],
}


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("episodes", ODD.values(), ids=ODD)
def test_odd_datasets_make_a_page(episodes):
    assert len(headings(page(stored(episodes)))) == len(episodes)


def test_frames_keep_to_their_room_and_the_page_says_so(monkeypatch):
    monkeypatch.setattr(shown_episodes, "_PAGE_FRAME_BYTES", 30_000)
    monkeypatch.setattr("replaystore.report.html.page._MAX_CHECKED_BYTES", 50_000)
    html = page(stored([filmed(0, 200)]))
    assert 20_000 < sum(map(len, re.findall(r'data:image/jpeg[^"]*', html)[1:])) <= 30_000
    assert re.search(r"\d+ of 201 frames", html) and "the checks read a sample of" in html


def test_many_fields_leave_room_for_actions_and_rewards():
    ramp = np.arange(5.0)
    episode = {"observations": dict.fromkeys("abcdefghij", ramp), "actions": ramp[1:], "rewards": ramp[1:]}
    shown = shown_episodes.draw("", stored([episode]), among=12)
    assert [panel.name for panel in shown.panels] == ["observations/a", "observations/b", "actions", "rewards"]
    shown = shown_episodes.draw("", stored([{"observations": ramp, "flat": ramp * 0, "values": ramp}]), among=1)
    assert shown.left_out == ["flat"]


def test_a_rare_reward_survives_the_thinning_of_a_long_episode():
    data = stored([{"observations": np.zeros(50_001), "rewards": np.arange(50_000) == 31_337}])
    t, values = shown_episodes._series(FieldReader(view_of(data), data.fields["rewards"]), 100)
    assert len(t) <= 100 and t[values[:, 0] == 1].tolist() == [31_337]


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored([{"observations": [k, 1], "metadata": {"name": "é"}} for k in range(15)], "store")
    assert CliRunner().invoke(main, ["report", "store", "--episodes", "7, 2-3"]).exit_code == 0
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [number for _, number in headings(html)] == ["7", "2", "3"] and "é" in html and str(tmp_path) not in html
    for arguments, message in [
        (["--episodes", "99"], "no episode with id 99"),
        (["--episodes", "best"], "Expected ids"),
        (["--episodes", "0-14"], "up to 12"),
        (["-o", "store/zarr.json"], "must end in .html"),
    ]:
        refused = CliRunner().invoke(main, ["report", "store", *arguments])
        assert refused.exit_code and message in refused.output
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == html
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "store"]


def test_notebook_tables_keep_markup_as_text(marked_up):
    for html in (marked_up._repr_html_(), marked_up.stats()._repr_html_()):
        tags, texts, parser = set(), [], HTMLParser()
        parser.handle_starttag, parser.handle_data = lambda tag, _, tags=tags: tags.add(tag), texts.append
        parser.feed(html)
        assert "table" in tags and not tags & {"img", "i", "script", "title"}
        assert any("<img src=x onerror=alert(1)><i id=planted>" in text for text in texts)


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, 'These tests need Chromium on PATH. Leave them out with -m "not browser".'
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(chromium, tmp_path):
    """Opens a dataset's report, and fails the test if the page complains or asks for anything."""
    tab, events, file = chromium.new_page(), [], tmp_path / "report.html"
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, lambda what: events.append(what))
    tab.on("request", lambda request: request.url.startswith(("data:", file.as_uri())) or events.append(request.url))

    def opened(data):
        file.write_text(page(data), encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    yield opened
    tab.close()
    assert events == []


@pytest.mark.browser
def test_markup_stays_text(visit, marked_up):
    tab = visit(marked_up)
    assert tab.locator("#planted, img:not(.camera img)").count() == 0
    assert tab.locator("h1").inner_text() == "<i id=planted>"
    for place in (".description", ".episode code", "#card pre >> nth=2"):
        assert tab.locator(place).first.text_content() == MARKUP
    assert MARKUP.replace("/", "") in tab.locator(".finding").first.text_content()


@pytest.mark.browser
def test_frames_play_and_follow_the_slider(visit):
    shades = np.arange(0, 250, 5, np.uint8)
    tab = visit(stored([{"observations": shades[:, None, None, None] * np.ones((16, 16, 3), np.uint8)}]))
    image = tab.locator(".camera img")
    image.scroll_into_view_if_needed()
    expect(image).not_to_have_attribute("src", image.get_attribute("src"), timeout=30_000)
    tab.locator(".episode input").fill("30")
    expect(tab.locator(".episode output")).to_have_text("t = 30")
    expect(tab.locator(".episode button")).to_have_text("Play")
    shade = image.evaluate("""async (image) => {
        await image.decode();
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.drawImage(image, 0, 0);
        return canvas.getImageData(0, 0, 1, 1).data[0];
    }""")
    assert shade == pytest.approx(150, abs=1)


@pytest.mark.browser
def test_a_goal_dataset_has_its_plots_and_fits_a_phone(visit):
    tab = visit(recorded("FetchReach-v4"))
    assert tab.locator("#returns svg").count() == 3 and tab.locator("#features svg").count() == 3 + 3 + 10 + 4 + 1
    episode = tab.locator(".episode").first
    assert episode.locator("svg").count() == 4 and "the desired goal is dashed" in episode.inner_text()
    episode.locator(".track").first.click()
    expect(episode.locator("output")).to_have_text("t = 25")
    tab.set_viewport_size({"width": 390, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.browser
def test_text_follows_the_slider_beside_a_video_and_stays_text(visit):
    words = [MARKUP, MARKUP, "", "抓\n<!--<script>", "抓\n<!--<script>"]
    tab = visit(stored([filmed(0, 5) | {"subtask": words, "metadata": {"task": MARKUP}}], compression="video"))
    assert tab.locator(".instruction span").text_content() == MARKUP and tab.locator(".episode code").count() == 0
    for t in (3, 2, 1, 5):
        tab.locator(".episode input").fill(str(t))
        assert tab.locator(".caption p").text_content() == words[min(t, 4)]
        assert tab.locator("#planted, img:not(.camera img)").count() == 0
    assert tab.locator(".camera img").evaluate("async (image) => (await image.decode(), image.naturalWidth)") == 32
    assert "video (lossy)" in tab.locator("#card").inner_text()
