"""`python -m fixed_inductor`, the same as the command `fixed-inductor`."""

import sys

from fixed_inductor.cli.commands import main

if __name__ == "__main__":
    sys.exit(main())
