"""Process set-up, devices, and every use of a private library API."""
