"""The operations that layers and samplers are made of. `ops` chooses among `cpu`, `cuda` and `torch`."""
