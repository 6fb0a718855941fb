"""Running a program to its end."""

import subprocess
import sys

FASTOFFLOAD = sys.executable, "-m", "fastoffload"


def run(*command, **options):
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", check=False, **options
    )


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done
