"""`python -m jaxflash`."""

import sys

from jaxflash.cli import main

sys.exit(main())
