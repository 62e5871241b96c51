import pytest
from click.testing import CliRunner

from replaystore.cli import main


@pytest.mark.parametrize("command", [["record", "CartPole-v1"], ["demo", "--keep"]])
def test_a_url_is_not_taken_for_a_folder(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, [*command, "http://127.0.0.1:1/walk"])
    assert result.exit_code == 1 and "local folder" in result.stderr
    assert not list(tmp_path.iterdir())
