"""From a gradient to new weights: optimisers, schedules and the moving average."""
