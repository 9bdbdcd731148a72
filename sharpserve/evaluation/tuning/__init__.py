"""`sharpserve calibrate`: fits and tunes a model's profile."""
