"""Train StyleGAN2-ADA on a rig of unequal cards. See `python train.py --help`."""

from training.cli import main

if __name__ == "__main__":
    main()
