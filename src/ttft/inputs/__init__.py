"""Reading requests from whatever files people already have."""
