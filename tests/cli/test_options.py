import click
import pytest
from click.testing import CliRunner

from replaystore.cli import _options, main


@pytest.mark.parametrize("command", [["record", "CartPole-v1"], ["demo", "--keep"]])
def test_a_url_is_not_taken_for_a_folder(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, [*command, "http://127.0.0.1:1/walk"])
    assert result.exit_code == 1 and "local folder" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([], None),
        (["video"], "video"),
        (["video:codec=av1,crf=18"], "video:codec=av1,crf=18"),
        (["video=zstd", "observations/top=video:crf=18"], {"video": "zstd", "observations/top": "video:crf=18"}),
        (["video", "depth=png"], "give one VALUE"),
        (["top=png", "top=raw"], "given twice"),
        (["=png"], "expected VALUE or FIELD=VALUE"),
    ],
)
def test_compression_is_one_value_or_values_by_field(items, expected):
    command = click.command()(_options.compression("")(lambda compression: compression))
    arguments = [f"--compression={item}" for item in items]
    try:
        assert command.main(arguments, standalone_mode=False) == expected
    except click.BadParameter as error:
        assert expected in error.message
