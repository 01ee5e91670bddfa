from os.path import commonprefix

from hypothesis import given
from hypothesis import strategies as st

from ttft.schedule.prefix_index import PrefixIndex

TOKENS = st.lists(st.integers(0, 2), max_size=6)


@given(st.lists(st.tuples(st.integers(0, 4), st.none() | TOKENS, TOKENS), max_size=30))
def test_the_index_agrees_with_brute_force(operations):
    index, held = PrefixIndex(), {}
    for key, tokens, query in operations:
        if tokens is None:
            index.remove(key)
            held.pop(key, None)
        else:
            index.extend(key, tokens)
            held[key] = held.get(key, []) + tokens
        shared = {key: len(commonprefix([tokens, query])) for key, tokens in held.items()}  # noqa: RUF071
        whole = {key: length for key, length in shared.items() if length == len(held[key])}
        for found, lengths in ((index.longest(query), shared), (index.longest_whole(query), whole)):
            best = max(lengths.values(), default=0)
            assert (found[0], lengths[found[1]]) == (best, best) if best else found is None
