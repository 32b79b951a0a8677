"""Each kernel in plain torch. It runs on any device, and is the oracle of the others in the tests."""
