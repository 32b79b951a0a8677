"""Sampling on the device. From one seed, it gives the very batches that the host would."""
