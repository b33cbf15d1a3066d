import sys

from yolomods.cli.main import main

sys.exit(main())
