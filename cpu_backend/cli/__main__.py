"""`python -m cpu_backend.cli`, which works in a checkout with nothing installed."""

import sys

from cpu_backend.cli.main import main

sys.exit(main())
