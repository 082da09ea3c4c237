"""Runs the command line, for `python -m packtrain`."""

from packtrain.cli import main

main()
