import html as entities
import re
import shlex
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.report.html import episodes as shown_episodes
from replaystore.report.html import listing, panels
from replaystore.report.html.page import page
from replaystore.report.reading import FieldReader
from tests.report.recordings import filmed, stored


def headings(html):
    return re.findall(r'(?:label">([\w ]+)</span>\s*)?Episode (\d+)\s*<small>', html)


def test_the_best_median_and_worst_are_shown_by_id():
    data = stored({"observations": [0, 1], "rewards": [total]} for total in [9, 5, np.nan, -2, 1, 7, 3])
    assert headings(page(data[1:])) == [("Best", "5"), ("Median", "6"), ("Worst", "3"), ("", "2")]  # 2 has a finding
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
    monkeypatch.setattr("replaystore.report.html.page._MAX_CAMERA_BYTES", 30_000)
    monkeypatch.setattr("replaystore.report.html.page._MAX_CHECKED_BYTES", 50_000)
    html = page(stored([filmed(0, 200)]))
    assert 20_000 < sum(map(len, re.findall(r'data:image/jpeg[^"]*', html))) <= 30_000
    assert re.search(r"\d+ of 201 frames", html) and "the checks read a sample of" in html


def test_many_fields_leave_room_for_actions_and_rewards():
    ramp = np.arange(5.0)
    episode = {"observations": dict.fromkeys("abcdefghij", ramp), "actions": ramp[1:], "rewards": ramp[1:]}
    shown = shown_episodes.draw(view_of(stored([episode])), share=1 / 12)
    assert [panel.name for panel in shown.panels] == ["rewards", "observations/a", "observations/b", "actions"]
    shown = shown_episodes.draw(view_of(stored([{"observations": ramp, "flat": ramp * 0, "values": ramp}])), share=1)
    assert shown.left_out == ["flat"]


def test_a_rare_reward_survives_the_thinning_of_a_long_episode():
    data = stored([{"observations": np.zeros(50_001), "rewards": np.arange(50_000) == 31_337}])
    t, values = panels.series(FieldReader(view_of(data), data.fields["rewards"]), 100)
    assert len(t) <= 100 and t[values[:, 0] == 1].tolist() == [31_337]


def test_a_long_episode_of_long_numbers_keeps_to_the_room(monkeypatch):
    monkeypatch.setattr(shown_episodes, "_PAGE_VALUES", 4000)
    data = stored([{"observations": np.random.default_rng(0).integers(2**62, size=(3001, 2))}])
    full = page(data)
    monkeypatch.setattr("replaystore.report.html.page._MAX_BYTES_WITHOUT_CAMERAS", len(full) - 1)
    assert "of 2,000 of 3,001 rows" in full and "of 500 of 3,001 rows" in page(data)


def test_a_table_of_too_many_episodes_keeps_the_extremes_and_the_findings(monkeypatch):
    monkeypatch.setattr(listing, "_MAX_ROWS", 20)
    monkeypatch.setattr(listing, "_EXTREMES", 2)
    monkeypatch.setattr(listing, "_MAX_TASK_EPISODES", 5)
    returns = np.random.default_rng(0).permutation(200).astype(float)
    episodes = [{"observations": [k, 0.5], "rewards": [r], "metadata": {"task": "a"}} for k, r in enumerate(returns)]
    episodes[77]["observations"][1] = np.nan
    html = page(stored(episodes))
    listed = [int(number) for number in re.findall(r'<tr><td><a [^>]*data-id="(\d+)"', html)]
    assert len(listed) == 20 and {77, *np.argsort(returns)[[0, 1, -2, -1]]} <= set(listed)
    assert "20 of 200 are listed" in html and "in a random sample of 5 episodes" in html and "4 of 200 are" in html


def test_every_line_of_a_report_on_several_edited_stores_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for start, name in enumerate(["-a b", "it's"]):
        stored([{"observations": [start + k / 8, 0, np.nan if k == 3 else 1]} for k in range(6)], f"./{name}")
    with rs.append("it's") as writer:
        writer.update([4], metadata={"task": "relabelled"})
        writer.trim([4], 1, None)
    html = page(rs.concat(["./-a b", "it's"]))
    assert re.search(r"Episode 9\s*<small>1 step ·[^<]* 4 in it&#39;s</small>\s*</h3>\s*<p [^>]*>relabelled", html)
    lines = [entities.unescape(text) for text in re.findall(r"<pre>(.*?)</pre>", html, re.DOTALL)]
    [loading] = [text for text in lines if text.startswith("import")]
    exec(loading, names := {})
    assert len(names["data"]) == 12
    commands = [part for line in lines if line.startswith("replaystore") for part in line.split(" && ")]
    assert [command.split()[1] for command in commands] == ["edit", "edit", "info", "report"]
    for command in commands:
        assert CliRunner().invoke(main, shlex.split(command)[1:]).exit_code == 0, command
    assert [rs.open(name).ids.tolist() for name in ("./-a b", "it's")] == [[0, 1, 2, 4, 5]] * 2
    assert headings((tmp_path / "episodes.html").read_text(encoding="utf-8")) == [("", commands[-1].split()[-3])]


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


def test_a_page_past_its_limit_is_a_warning(monkeypatch):
    monkeypatch.setattr("replaystore.report.html.page._MAX_PAGE_BYTES", 1000)
    with rs.create(None) as writer:
        writer.add_episode(observations=[0.0, 1.0], actions=[1])
        with pytest.warns(UserWarning, match="more than the usual 1.0 kB"):
            page(writer.dataset())
