import sys

from rankcheck.cli import main

sys.exit(main())
