import json

import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from markdown_it import MarkdownIt

import replaystore as rs
from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.transfer.card import card

CITATION = "@misc{walk,\n  title = {A Walk},\n}"
MARKUP = "<script>x</script> [a](b) ![c](d) `e` *f* _g_ ~~h~~ a|b &amp; \\\n---\n# i\n- j\n1. k\n    l\n```\n===\n> m"


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def parts(text):
    _, header, body = text.split("---\n", 2)
    return yaml.safe_load(header), MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(body)


def card_of(attrs, field="costs", split="train"):
    with rs.create(None, attrs=attrs) as writer:
        writer.add_episode(observations=np.zeros((3, 2)), rewards=[1.0, 2.0], split=split, **{field: [0, 0]})
        return card(view_of(writer.dataset()), "hf://datasets/lab/walk", 2000)


def test_copy_describes_and_info_shows(web, original, local):
    options = ["--description", "Random walks.", "--license", "CC BY 4.0", "--citation", CITATION]
    run("copy", original, web.folder / "shared.zip", *options)
    address = f"{web.url}/shared.zip"
    assert json.loads(run("info", address, "--json"))["citation"] == CITATION
    assert all(word in run("info", address) for word in ("Random walks.", "CC BY 4.0", "@misc{walk,"))
    assert rs.open(original).attrs == {"description": "A walk."}

    text = run("info", address + "?sig=s3cr3t", "--card")
    assert parts(text)[0]["license"] == "cc-by-4.0" and "s3cr3t" not in text
    mean = f"{local.table()['return'].mean():.6g} on average"
    for fact in ("Random walks.", CITATION, local.fingerprint, f"{local.num_steps:,}", mean, "T+1 x 32 x 32 | uint8"):
        assert fact in text
    exec(text.split("```python\n")[1].split("```")[0], names := {})
    assert names["data"].fingerprint == local.fingerprint
    assert len(names["batch"]["t"]) <= 8  # of a camera, each transition may take megabytes


def test_a_stores_text_stays_text():
    words = {"description": MARKUP, "license": MARKUP, "citation": MARKUP + "\x1b[2J", "env": {"id": MARKUP}}
    text = card_of(words, "<b>|*x*", MARKUP)
    (header, found), (_, plain) = parts(text), parts(card_of(dict.fromkeys(words, "plain")))
    assert header["license"] == "other" and "\x1b" not in text
    assert [token.type for token in found] == [token.type for token in plain]
    assert {child.type for token in found for child in token.children or ()} == {"text", "softbreak"}
    shown = ["".join(child.content or "\n" for child in token.children) for token in found if token.children]
    assert MARKUP.replace("    ", "") in shown and "<b>|*x*" in shown


@pytest.mark.parametrize("attrs", [{}, {"description": 5, "license": ["mit"], "citation": {}, "env": {"id": None}}])
def test_what_is_not_given_is_left_out(attrs):
    text = card_of(attrs)
    assert "license" not in parts(text)[0] and "Citation" not in text and "| Return | 3 |" in text


def test_a_robots_card_has_its_rate_and_tasks():
    tasks = ["<b>wipe|dry", "<b>wipe|dry", *(f"task {k}" for k in range(20))]
    with rs.create(None, attrs={"fps": 30}) as writer:
        writer.add_episodes({"observations": [0, 1], "actions": [0, 1], "metadata": {"task": task}} for task in tasks)
        text = card(view_of(writer.dataset()), "arm.zarr", None)
    assert "| Steps | 44, at 30 a second |" in text
    assert "missing from 22 episodes" in text
    assert r"| \<b\>wipe\|dry | 2 |" in text
    assert text.count("| task ") == 19 and "20 most common of 21 tasks" in text
    assert "Tasks" not in card_of({}) and "missing" not in card_of({})
