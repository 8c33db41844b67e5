"""Work on arrays that knows nothing of a Space."""
