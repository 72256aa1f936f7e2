"""Read the user's source, where it is at hand and unchanged: what surrounds a line, and what leads around it."""
