"""Teaching a draft to imitate its target on the user's prompts. Start reading at `run.py`."""
