"""For a server's worker process, which imports this module."""

from dataclasses import replace

from tests.toy import SETUP, wordy_pair


def fused_pair(report):
    """The toy pair, said to run as `--kernels fused` would."""
    target = SETUP.target.model_copy(update={"kernels": "fused", "precision": "int8"})
    return replace(wordy_pair(seconds=0.01), setup=SETUP.model_copy(update={"target": target}))
