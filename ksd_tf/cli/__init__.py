"""The command line: argument parsing and text summaries around `ksd_tf.commands`."""
