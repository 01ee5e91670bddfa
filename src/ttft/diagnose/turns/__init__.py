"""Each request by itself: its place in a conversation, its tokens, and why it waited."""
