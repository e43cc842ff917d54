"""Train a GAN: the same as `ksd-tf train`."""

import sys

from ksd_tf.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
