"""`python -m spmd`, which is the `spmd` command."""

import sys

from spmd.planning.command import main

if __name__ == "__main__":
    sys.exit(main())
