"""One run: its settings, its training, its folder, and the predictions that it gives."""
