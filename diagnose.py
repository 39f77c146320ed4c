"""Check a network for collapse, copies of its training images, and leaks. See `python diagnose.py --help`."""

from training.commands.diagnose import main

if __name__ == "__main__":
    main()
