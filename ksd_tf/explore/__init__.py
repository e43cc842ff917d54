"""The local page of `ksd-tf explore`. It needs the `explore` extra, and only calls `Explorer`."""
