"""The toy pair, said to run on the fused pass. A server's worker process imports this module."""

from dataclasses import replace

from core.models.loading import FUSED_VARIANT
from tests.toy import SETUP, wordy_pair


def fused_pair(report=None, seconds=0.01):
    target = SETUP.target.model_copy(update={"kernels": "fused"})
    return replace(wordy_pair(seconds=seconds), setup=SETUP.model_copy(update={"target": target}))


def with_fused_variant(pair):
    return replace(pair, variants={FUSED_VARIANT: fused_pair(seconds=0)})
