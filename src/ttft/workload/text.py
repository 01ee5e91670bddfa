"""Text that no cache has seen, of a length known in tokens."""

import random
from collections.abc import Sequence

# Common words: one token each, after a space, in the tokenizers of the usual model families.
WORDS = """
time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work government number night point
home water room mother area money story fact month lot right study book eye job word business issue
side kind head house service friend father power hour game line end member law car city community
name president team minute idea body information back parent face level office door health person
art war history party result change morning reason research girl moment air teacher force education
foot boy age policy process music market sense nation plan college interest experience effect use
class control care field development role effort rate heart show leader light voice wife mind price
report decision son view town road arm difference value building action model season society tax
director position player record paper space ground form event official matter center couple site
project activity star table need court oil situation cost industry figure street image phone data
picture practice piece land product doctor wall patient worker news test movie north love support
technology step baby computer type attention film tree source organization hair window evidence
population bank west sport board subject officer rest behavior performance top goal second bed order
author blood agency nature color store sound movement page race series language response animal
factor decade article east artist scene stock career treatment approach size dog fund media sign
list quality pressure answer resource meeting success cup amount ability staff character growth loss
degree region television box training trade deal election feeling standard bill message analysis
benefit section glass skill sister professor operation stage design knowledge station strategy truth
song example environment leg public river island garden stone bridge forest winter summer metal
""".split()  # noqa: SIM905 (prose is easier to edit than a list)


_PHRASE_WORDS = 8
_PHRASES = 512
_LEAST_WORDS_APART = 32  # Between two prompts, for their counts to give a ratio.
# Anything outside these is no count of our text.
_LEAST_TOKENS_PER_WORD = 0.4
_MOST_TOKENS_PER_WORD = 8


class FreshText:
    """Seeded from the system: a run must not find an earlier one's prefixes."""

    def __init__(self, vocabulary: Sequence[str] = WORDS, shared_seed: int = 0) -> None:
        """Instances with one `shared_seed` agree on their blocks, and on nothing else."""
        self._vocabulary = vocabulary
        self._shared_seed = shared_seed
        self._random = random.Random()
        # Long text is drawn a phrase at a time, so that writing it never delays a request.
        draw = random.Random(shared_seed or None).choices
        self._phrases = [" ".join(draw(vocabulary, k=_PHRASE_WORDS)) for _ in range(_PHRASES)]

    def words(self, count: int) -> str:
        return self._draw(self._random, count)

    def block(self, key: int, count: int) -> str:
        """The same words for the same key; a shorter block begins a longer one."""
        source = random.Random(f"{self._shared_seed}/{key}")
        whole = self._draw(source, count + _PHRASE_WORDS - count % _PHRASE_WORDS)
        return whole.rsplit(" ", _PHRASE_WORDS - count % _PHRASE_WORDS)[0] if count else ""

    def _draw(self, source: random.Random, count: int) -> str:
        phrases = max(count // _PHRASE_WORDS - 1, 0)
        opening = source.choices(self._vocabulary, k=count - phrases * _PHRASE_WORDS)
        return " ".join(opening + source.choices(self._phrases, k=phrases))


class TokenScale:
    """Tokens as overhead + ratio × words, learnt from the counts that a server reports."""

    def __init__(self) -> None:
        self.overhead_tokens = 0.0
        self.tokens_per_word = 1.0
        self.is_calibrated = False
        self._shortest: tuple[int, int] | None = None
        self._longest_words = 0

    def observe(self, words: int, tokens: int) -> None:
        if self._shortest is None:
            self._shortest = (words, tokens)
        base_words, base_tokens = self._shortest
        if abs(words - base_words) >= _LEAST_WORDS_APART and words > self._longest_words:
            ratio = (tokens - base_tokens) / (words - base_words)
            if _LEAST_TOKENS_PER_WORD <= ratio <= _MOST_TOKENS_PER_WORD:
                self.tokens_per_word = ratio
                self.is_calibrated = True
                self._longest_words = words
        self.overhead_tokens = base_tokens - self.tokens_per_word * base_words

    def words_for(self, tokens: int) -> int:
        """Words in a whole prompt of this many tokens, template included."""
        return max(round((tokens - self.overhead_tokens) / self.tokens_per_word), 0)

    def tokens_of(self, words: int) -> int:
        return max(round(self.overhead_tokens + self.tokens_per_word * words), 1)
