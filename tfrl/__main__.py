"""`python -m tfrl` is the `tfrl` command."""

import sys

from tfrl.cli import main

if __name__ == "__main__":
    sys.exit(main())
