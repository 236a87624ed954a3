"""Makes `python -m gradreduce` the same as the `gradreduce` command."""

import sys

from gradreduce.cli import main

if __name__ == "__main__":
    sys.exit(main())
