"""Judges the saved answer to "Why is the sky blue?", which the workflow races on each platform."""

import sys
from pathlib import Path

from core import Record

if __name__ == "__main__":
    record = Record.model_validate_json(Path(sys.argv[1]).read_bytes())
    print(f"{record.setup.system}, {record.setup.target.kernels} kernels: {record.speculative.text!a}")
    assert "blue" in record.autoregressive.text and "blue" in record.speculative.text
    assert record.speculative.accepted > 0
    assert record.identical  # promised where logits are bit-identical, and elsewhere this answer has no near tie
