"""Find the latent of a picture. See `python projector.py --help`."""

from training.tools.projector import main

if __name__ == "__main__":
    main()
