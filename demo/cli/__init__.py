"""The command line. Commands import what they need when they run, so that `--help` is instant."""

VERSION = "0.2.0"
INTERRUPTED = 130  # the shell's code for Ctrl-C
