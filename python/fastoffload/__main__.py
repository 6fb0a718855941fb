"""``python -m fastoffload``."""

import sys

from fastoffload.cli import main

if __name__ == "__main__":
    sys.exit(main())
