"""The benchmark of the engine's Python runs, and on a model that really is streamed."""

import re
import subprocess
import sys

from support.paths import ROOT


def test_it_reports_a_ratio_for_a_model_whose_layers_are_fetched():
    command = [sys.executable, "-m", "bench.overhead", "--passes", "1"]
    said = subprocess.check_output(command, cwd=ROOT, text=True)
    fetched = re.search(r"\(\d+\.\d\dx\)\. A pass fetches (\d+) bytes", said)
    layers_nbytes = 32 * 4 * (12 * 16 * 16 + 13 * 16)
    assert int(fetched[1]) > layers_nbytes / 2
