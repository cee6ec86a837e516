"""The page, the command line and deployment, all built on `core`."""

import os

import core  # noqa: F401  (turns the model libraries' telemetry off before anything imports them)

os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
