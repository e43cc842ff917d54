import sys

from ksd_tf.cli.main import main

sys.exit(main())
