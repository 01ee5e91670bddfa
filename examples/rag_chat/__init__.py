"""A small RAG chat application over the manual of ttft, traced from arrival to screen."""
