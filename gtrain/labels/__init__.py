"""What is predicted: each kind of label, with its loss, its scores and its output columns."""
