"""The memory of the host and of a device: its bound, what goes to disk, and copies between the two."""
