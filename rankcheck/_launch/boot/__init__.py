"""This folder goes on a job's PYTHONPATH, so it must hold nothing but `sitecustomize`."""
