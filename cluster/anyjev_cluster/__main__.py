import sys

from anyjev_cluster.cli import main

sys.exit(main())
