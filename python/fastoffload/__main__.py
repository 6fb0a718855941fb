"""``python -m fastoffload``."""

import sys

from fastoffload._cli import main

if __name__ == "__main__":
    sys.exit(main())
