"""The HTML report of a run, and the charts and tables that it is made of."""
