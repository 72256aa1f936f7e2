"""Starting ranks, following them and ending them: what `rankcheck run` and the pytest plugin share."""
