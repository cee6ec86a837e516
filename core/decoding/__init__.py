"""The decoders, and the parts that they are made of. Start reading at `speculative.py`."""
