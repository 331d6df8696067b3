import sys

from fastcrop.cli import main

sys.exit(main())
