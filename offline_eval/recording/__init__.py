"""Recording episodes: the logger wrappers and collect."""
