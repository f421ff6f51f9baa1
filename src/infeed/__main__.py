"""`python -m infeed`."""

import sys

from infeed.cli import main

if __name__ == "__main__":
    sys.exit(main())
