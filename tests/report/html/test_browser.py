"""The report in Chromium, as a reader uses it: by mouse, keyboard and touch, and with scripts off."""

import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import replaystore as rs
from replaystore.report.html.page import page
from tests.report.recordings import MARKUP, stored
from tests.storage.media import videos

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
JOINTS = [f"joint {k}" for k in range(11)]
SHADES = np.arange(10, 250, 6, np.uint8)


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, 'These tests need Chromium on PATH. Leave them out with -m "not browser".'
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])  # an emulated one is slow


@pytest.fixture(scope="module")
def desktop(chromium):
    """A tab that tests share, since each new one starts a process."""
    return chromium.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def visit(chromium, desktop, tmp_path):
    """Opens a page, and fails the test if the page complains or asks for anything."""
    tabs = []
    events = []
    file = tmp_path / "report.html"
    listeners = dict.fromkeys(("console", "pageerror", "dialog"), lambda what: events.append(what))
    listeners["request"] = lambda sent: sent.url.startswith(("data:", file.as_uri())) or events.append(sent.url)

    def opened(html, fragment="", **options):
        tabs.append(tab := chromium.new_page(**options) if options else desktop)
        for event, listener in listeners.items():
            tab.on(event, listener)
        file.write_text(html, encoding="utf-8")
        tab.goto(file.as_uri() + fragment)
        return tab

    yield opened
    for tab in tabs:
        for event, listener in listeners.items():
            tab.remove_listener(event, listener)
        if tab is not desktop:
            tab.close()
    assert events == []


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """Twelve episodes of 40 steps. The best is 11, 3 has a NaN, and 7 alone has its task. Joint 0 hardly moves."""
    t = np.arange(41.0)
    episodes = []
    for number in range(12):
        joints = t[:, None] * np.array([0.0001, *range(1, 11)]) + number
        goals = {"achieved_goal": np.stack([t, -t], axis=1), "desired_goal": np.full((41, 2), 7.0)}
        rewards = number + t[:-1] / 100
        task = "open the door" if number == 7 else "lift the bottle"
        episodes.append({"observations": {"joints": joints, **goals}, "rewards": rewards, "metadata": {"task": task}})
    episodes[3]["observations"]["joints"][5, 2] = np.nan
    attrs = {"column_names": {"observations/joints": JOINTS}}
    return page(stored(episodes, tmp_path_factory.mktemp("stores") / "arm.zarr", attrs=attrs))


def panel(tab, field):
    return tab.locator(f'.episode[open] [data-field="{field}"]').first


def point_at(plot, step, rows=41):
    plot.evaluate("(plot) => plot.scrollIntoView({block: 'center'})")
    box = plot.bounding_box()
    return box["x"] + box["width"] * (step + 0.5) / rows, box["y"] + box["height"] / 2


def test_values_by_mouse_and_keyboard(visit, arm):
    tab = visit(arm)
    rewards, joints, goals = (panel(tab, f) for f in ("rewards", "observations/joints", "observations/achieved_goal"))
    tab.mouse.click(*point_at(rewards.locator(".plot"), 20))
    assert rewards.locator(".value").inner_text() == "11.2"
    assert joints.locator(".value").all_inner_texts()[:3] == ["11.002", "31", "51"]
    assert goals.locator(".value").all_inner_texts() == ["20 → 7", "-20 → 7"]
    tab.keyboard.press("ArrowRight")
    assert rewards.locator(".value").inner_text() == "11.21"
    tab.locator(".episode input").first.press("End")
    assert (rewards.locator(".value").inner_text(), joints.locator(".value").last.inner_text()) == ("–", "411")  # noqa: RUF001

    assert joints.locator("button .name").all_inner_texts() == JOINTS
    assert joints.locator("button .range").all_inner_texts()[:2] == ["11 to 11.004", "11 to 51"]
    urls = joints.locator("img").evaluate_all("(images) => images.map((image) => image.src)")
    stripes = [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls]
    assert np.ptp(stripes[0], axis=1).max() < 4 and np.ptp(stripes[10], axis=1).max() > 150
    assert joints.locator(".chosen").inner_text() == "joint 10"
    joints.get_by_role("button", name="joint 0").press("Enter")
    assert joints.locator(".chosen").inner_text() == "joint 0"
    assert "11.002" in joints.locator(".drawing text").all_text_contents()
    for lines in (2, 4):  # alone with its goal, and then all again
        goals.locator("button").first.click()
        assert goals.locator(".drawing path").count() == lines


def test_every_episode_can_be_reached(visit, arm):
    tab = visit(arm)
    shown = tab.locator(".episode").evaluate_all("(all) => all.map((episode) => episode.id)")
    assert shown == [f"episode-{number}" for number in (11, 5, 0, 3, 7)]
    assert tab.locator("#tasks tbody tr").last.inner_text().split("\t")[:2] == ["open the door", "1"]
    ids = tab.locator("#table tbody tr:visible a")
    for expected in (range(12), range(11, -1, -1)):
        tab.locator("#table").get_by_role("button", name="Return").click()
        assert ids.all_inner_texts() == list(map(str, expected))
    assert tab.locator("#table output").inner_text() == "12 rows"
    for query, expected in (("non-finite", ["3"]), ("1", ["1"]), ("02", ["2"]), ("99", []), ("DOOR open", ["7"])):
        tab.locator("#table input").fill(query)
        assert ids.all_inner_texts() == expected
        assert tab.locator("#table output").inner_text() == f"{len(expected)} of 12 rows"
    assert "--episodes 2 " in tab.locator("#other pre").inner_text()  # and not 99, which the store lacks
    ids.click()
    expect(tab.locator("#episode-7 .plot").first).to_be_in_viewport()

    tab.locator('circle[data-id="8"]').hover(force=True)
    assert tab.locator(".named").inner_text() == "Episode 8: return 327.8, 40 steps"
    tab.locator("#dots .plot").press("ArrowRight")
    tab.locator(".named a").press("Enter")
    tab.locator("#other button").click()
    expect(tab.locator("#other button")).to_have_text("Copied")
    assert tab.evaluate("navigator.clipboard.readText()") == "replaystore report arm.zarr --episodes 9 -o episodes.html"


def test_a_phone(visit, arm):
    tab = visit(arm, **PHONE)
    assert tab.locator("#other pre span").evaluate_all("(all) => all.map((s) => s.getClientRects().length)") == [1, 1]
    touch = tab.context.new_cdp_session(tab)
    plot = panel(tab, "rewards").locator(".plot")
    time = tab.locator(".episode output").first

    def drag(start, end):
        for k, (x, y) in enumerate(np.linspace(start, end, 5).tolist()):
            event = {"type": "touchMove" if k else "touchStart", "touchPoints": [{"x": x, "y": y}]}
            touch.send("Input.dispatchTouchEvent", event)
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    assert tab.evaluate("document.documentElement.scrollHeight") < 7000
    assert tab.locator("nav div").evaluate("(menu) => menu.scrollWidth <= menu.clientWidth")
    tab.locator("#features summary").first.tap()
    heights = tab.locator("svg text:visible").evaluate_all("(all) => all.map((t) => t.getBoundingClientRect().height)")
    assert min(heights) >= 10
    tab.touchscreen.tap(*point_at(plot, 10))
    expect(time).to_have_text("t = 10")
    drag(point_at(plot, 5), point_at(plot, 30))
    expect(time).to_have_text("t = 30")
    x, y = point_at(plot, 5)
    before = tab.evaluate("scrollY")
    drag((x, y), (x + 8, y - 200))
    assert tab.evaluate("scrollY") > before + 50 and time.inner_text() == "t = 30"


def test_an_address_opens_its_episode(visit, arm):
    expect(visit(arm, "#episode-7").locator("#episode-7 .plot").first).to_be_in_viewport()


def test_without_scripts(visit, arm):
    tab = visit(arm, java_script_enabled=False)
    tab.locator("#episode-7 summary").click()
    assert tab.locator("#episode-7 .drawing path").first.bounding_box()["width"] > 300
    assert tab.locator("#episode-7 .value").first.inner_text() == "7"
    assert tab.locator("#table tbody tr").count() == 12 and tab.locator("#other pre").is_visible()
    assert tab.locator("input:visible, select:visible, .snippet button:visible").count() == 0


def test_markup_stays_text(visit, marked_up):
    tab = visit(page(marked_up, [0]))
    assert tab.locator("h1").inner_text() == "<i id=planted>"
    for place in (".instruction", "#tasks td", "#card pre >> nth=3", ".feature .name"):
        assert tab.locator(place).first.text_content()[:60] == MARKUP[:60]
    assert "<img src=x onerror=alert(1)><i id=planted>" in tab.locator(".description").text_content()
    assert tab.locator(".description strong").inner_text() == "bold"
    assert tab.locator(".description a").evaluate_all("(all) => all.map((a) => a.href)") == ["https://example.org/"]
    assert MARKUP.replace("/", "") in tab.locator(".finding").first.text_content()
    for t, text in ((3, "抓\n<!--<script>"), (2, ""), (5, "last"), (1, MARKUP)):
        tab.locator(".episode input").fill(str(t))
        assert tab.locator(".caption p").text_content() == text
    assert tab.locator("#planted, img:not(.camera img)").count() == 0


def test_frames_keep_in_step_as_video_and_as_pictures(visit):
    """Each frame has its own shade. The episodes start at frame 7 of their clips, and the first is then trimmed."""
    pixels = SHADES[:, None, None, None] * np.ones((64, 64, 3), np.uint8)
    kinds = ["h264 with B-frames", "av1 with long GOPs", "hevc", "h264 with one keyframe"]
    with rs.create(None, attrs={"fps": 30}) as writer:
        for kind in kinds:
            frames = videos.cut(videos.foreign_video(kind, pixels), 7, 37)
            writer.add_episode(observations=frames, rewards=np.arange(7.0, 37), terminated=False)
        writer.trim([0], 2, None)
        html = page(writer.dataset(), range(4))
    start, _, end = html.rpartition("data:video/mp4;base64,")
    tab = visit(start + "data:video/mp4;base64," + re.sub('^[^"]*', "AAAA", end))  # the last video cannot be played

    def assert_in_step(episode):
        frame = int(episode.locator(".value").inner_text())
        tab.wait_for_function(
            """([figure, shade]) => {
                const canvas = new OffscreenCanvas(1, 1).getContext("2d");
                canvas.drawImage([...figure.children].find((child) => child.checkVisibility()), 0, 0);
                return Math.abs(canvas.getImageData(0, 0, 1, 1).data[1] - shade) <= 2;
            }""",
            arg=[episode.locator(".camera").element_handle(), int(SHADES[frame])],
        )
        return frame

    for number, (tag, first) in enumerate([("video", 9), ("video", 7), ("img", 7), ("img", 7)]):
        episode = tab.locator(f"#episode-{number}")
        episode.evaluate("(episode) => (episode.open = true)")
        expect(episode.locator(f".camera {tag}")).to_be_visible()
        assert assert_in_step(episode) == first  # and nothing plays by itself
        for step in (18, 5):
            episode.locator("input").fill(str(step))
            assert assert_in_step(episode) == first + step
        episode.locator("select").select_option("2")
        episode.get_by_role("button", name="Play").click()
        expect(episode.locator("output")).to_have_text(f"t = {36 - first}")
        expect(episode.locator(".play")).to_have_text("Play")
        assert assert_in_step(episode) == 36 and episode.locator("input").get_attribute("max") == str(36 - first)
    assert tab.locator("video").first.evaluate("(video) => video.played.length") > 0
