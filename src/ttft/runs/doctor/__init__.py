"""Running the doctor's experiments."""
