"""A Report is a value. Text, terminal, JSON and HTML are views of it."""

from rankcheck.report.model import Report

__all__ = ["Report"]
