"""What a script may be asked for. They stand alone, as `--help` loads them."""

MOST_AT_ONCE = 256
LEAST_INPUT_TOKENS, MOST_INPUT_TOKENS = 8, 200_000
