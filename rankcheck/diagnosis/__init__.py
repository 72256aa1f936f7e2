"""From what the ranks say about themselves to a report. The same code runs live and on saved traces."""
