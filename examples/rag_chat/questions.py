"""Questions about the manual, each with words from the passage that answers it. Model-written."""

QUESTIONS = {
    "What happens on SIGTERM?": "On SIGTERM or Ctrl-C",
    "How long can a long prompt be overtaken?": "overtaken for at most",
    "How do I keep tenants apart in the prefix cache?": "cache_salt",
    "What is the status code when the queue is full?": "429 with `Retry-After`",
    "Who can read the files of the disk tier?": "only their user can read",
    "How is a JSON schema enforced?": "constrained decoding",
    "How do I trust a private certificate authority?": "names a private authority",
    "What does exit status 2 mean?": "2 is bad usage",
    "How many tokens does the doctor send off loopback?": "100,000 tokens in all",
    "Why does the reference request open a new connection?": "drop idle ones",
    "When does the clock start in an open loop?": "when a request was due",
    "How does a failed request count in a percentile?": "infinitely slow",
    "What is goodput?": "Goodput counts",
    "How are two URLs compared so that drift cancels?": "ordered ABBA",
    "What happens to a torn line in the records file?": "skipped with a warning",
    "Is an exported CSV safe from spreadsheet formulas?": "leading apostrophe",
    "Which quantisations can pull make?": "q5_k_m",
    "How do I send a request over a WebSocket?": "Open a socket",
    "Can recurrent models reuse a prefix?": "wound back",
    "What does the priority of a request do?": "lower goes first",
}
