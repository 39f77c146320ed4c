"""`--extend FILE.py`: a user's own losses, augmentation, learning-rate schedule or dataset, without a fork."""
