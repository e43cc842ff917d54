"""Search for settings: the same as `ksd-tf tune`."""

import sys

from ksd_tf.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["tune", *sys.argv[1:]]))
