"""What a request says, how it becomes a prompt, and how the answer is read."""
