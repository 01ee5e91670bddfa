"""Something that a request asks for, such as a schema, costs time before any token."""

from collections.abc import Iterator

from ttft.apis.traits import MEDIA
from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.effects import Distinction, Effect
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server
from ttft.units import duration, percent

_WORDS = {
    "schema": "a schema (response_format)",
    "json": "JSON mode (response_format)",
    "grammar": "a grammar",
    "forced-tool": "a forced tool call (tool_choice)",
    "several-answers": "several answers (n)",
    "options": "its load options (num_ctx, num_gpu and the like)",
    "lora": "a LoRA adapter",
}
_COMPILED = {"schema", "json", "grammar", "forced-tool"}


def in_words(features: list[str]) -> str:
    """Of features that could not be told apart."""
    return " or ".join(_WORDS.get(feature, feature) for feature in features)


def remedies(server: Server, features: list[str], model: str = "") -> list[Remedy]:
    found: list[Remedy] = [Advice(f"Use {in_words(features)} only in the requests that need that.")]
    if _COMPILED.intersection(features):
        advice = "Keep to a few simple schemas that do not change, so that each is compiled once."
        found += remedies_for(server, Lever.STRUCTURED_OUTPUT, own=advice)
    if "images" in features:
        advice = "Scale images down before sending them: their tokens grow with their area."
        found.insert(0, Advice(advice))
    if "thinking" in features:
        found += server.remedies(Lever.THINKING_OFF, model=model)
    return found


def _summary(features: list[str]) -> str:
    return f"Requests with {in_words(features)} are slow"


def _in_probes(price: Price) -> Iterator[Claim]:
    seen = price.seen
    for trait in seen.own.features if seen.own else ():
        text = (
            f"Your request takes {duration(trait.with_ms)} with {in_words([trait.name])}, and "
            f"{duration(trait.without_ms)} without."
        )
        fixes = remedies(seen.server, [trait.name], seen.info.model or "")
        if trait.holds_answer:
            text += " The slow answers come whole, so their first token waits for their last."
            advice = (
                f"Use a server, or a release of it, that streams with {in_words([trait.name])}."
            )
            fixes = [Advice(advice), *fixes]
        if trait.share < 1:
            text += f" {percent(trait.share)} of your requests are like it."
        yield trait.cost.claim(text, fixes, why=trait.name)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    found = {
        (effect.trait, effect.name): effect for at in traffic.servers[::-1] for effect in at.effects
    }
    for effect in found.values():
        if effect.trait in (Distinction.FEATURE, Distinction.BESIDE):
            yield from _claims(traffic, effect)
    yield from _attachments(traffic)


def _attachments(traffic: Traffic) -> Iterator[Claim]:
    costs_ms = traffic.gathered(
        lambda at: at.prompts.attached * at.prompts.token_ms * at.prompts.is_priced
    )
    if met := traffic.affected_by(costs_ms):
        media = [name for name in MEDIA if met.table.has_feature(name).any()]
        tokens = met.median_of(traffic.gathered(lambda at: at.prompts.attached))
        text = (
            f"{met.who} bring {in_words(media)}, which the server counts as about "
            f"{tokens:,.0f} tokens. Those typically take {met.usual}."
        )
        yield met.claim(
            text, remedies(traffic.server, media), why=",".join(media), summary=_summary(media)
        )


def _claims(traffic: Traffic, effect: Effect) -> Iterator[Claim]:
    model = traffic.table.labels("model").commonest() or ""
    costs_ms = traffic.gathered(lambda at: at.effect_ms(effect.trait, name=effect.name))
    if not (met := traffic.affected_by(costs_ms)):
        return
    features = effect.name.split(",")
    slower = f"{duration(effect.with_ms)} at the server, against {duration(effect.without_ms)}"
    if effect.trait is Distinction.FEATURE:
        text = (
            f"{met.who} ask for {in_words(features)}. They take {slower} for similar "
            "requests that don't."
        )
        yield met.claim(
            text,
            remedies(traffic.server, features, model),
            why=effect.name,
            summary=_summary(features),
        )
    else:
        text = (
            f"{met.who} run beside one that asks for {in_words(features)}. They take {slower} "
            "beside other requests."
        )
        apart = Advice(
            f"Send requests that ask for {in_words(features)} to a replica of their own."
        )
        yield met.claim(
            text,
            [apart, *remedies(traffic.server, features, model)],
            why=effect.name,
            summary=f"{_summary(features)} and hold up the others",
        )


CAUSE = Cause(
    "request-feature",
    in_probes=_in_probes,
    in_traffic=_in_traffic,
    is_waste=True,
    summary="Something that requests ask for is slow",
)
