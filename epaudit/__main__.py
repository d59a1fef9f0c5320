import sys

from epaudit.cli.app import main

sys.exit(main())
