"""Draftrace's entry point, in a checkout and on a Space. Try `python app.py --help`."""

from demo.cli.main import main

if __name__ == "__main__":
    main()
