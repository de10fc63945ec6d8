"""The order of the stages, and nothing else. Start reading at `run.py`."""
