"""`fastoffload bench swap --tune`. Whichever settings win, the choice must follow from the rows."""

import json
import re

import pytest

from fastoffload import Config
from fastoffload import _cli as cli


def tune(directory, *args):
    return cli.main(["bench", "swap", "--tune", str(directory), "--seconds", "0.01", *args])


def settings_of(row):
    return row["block_nbytes"], row["queue_depth"]


def test_only_a_setting_that_wins_twice_displaces_the_defaults(tmp_path, capfd):
    assert tune(tmp_path, "--size", "16MiB", "--json") == 0
    report = json.loads(capfd.readouterr().out)
    *trials, choice = report["results"]
    search, rematch = trials[:5], trials[5:]
    assert settings_of(search[0]) == (Config().swap_block_size, Config().swap_queue_depth)
    assert len(set(map(settings_of, search))) == 5
    assert any("were not tried" in line for line in report["fallbacks"])

    fastest = max(search, key=lambda row: row["gb_per_s"])
    won = fastest["gb_per_s"] > 1.05 * search[0]["gb_per_s"]
    assert list(map(settings_of, rematch)) == [settings_of(search[0]), settings_of(fastest)] * won
    won = won and rematch[1]["gb_per_s"] > 1.05 * rematch[0]["gb_per_s"]
    assert choice["benchmark"] == "swap_tuning"
    assert settings_of(choice) == settings_of(fastest if won else search[0])
    assert list(tmp_path.iterdir()) == []


def test_what_it_prints_can_be_used_as_it_is(tmp_path, capfd, monkeypatch):
    assert tune(tmp_path, "--size", "2MiB") == 0
    *_, flags, variables = capfd.readouterr().out.splitlines()
    size, depth = re.fullmatch(
        r" +--swap-block-size (\S+) --swap-queue-depth (\d+)", flags
    ).groups()
    expected = Config(swap_block_size=size, swap_queue_depth=depth)
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    assert Config() == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("swap --tune", "swap has no directory"),
        ("ram --tune", "--tune is for swap alone"),
        ("swap --tune . --queue-depth 4", "--tune chooses --queue-depth itself"),
    ],
)
def test_a_contradiction_is_refused(line, message, capfd):
    assert cli.main(["bench", *line.split()]) == 2
    assert message in capfd.readouterr().err
