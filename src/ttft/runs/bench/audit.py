"""Whether what a run sent is what it was asked to send."""

from ttft.record.record import Record
from ttft.record.run import RunInfo
from ttft.units import counted
from ttft.workload.load import Load
from ttft.workload.turns import Job

_LENGTH_ERROR_SHARE = 0.1
_LENGTH_ERROR_TOKENS = 16


class Audit:
    def __init__(self, is_verbatim: bool) -> None:
        self.was_warm_up_refused = False
        self._is_verbatim = is_verbatim
        self._first_jobs: list[Job] = []  # Of each step.
        self._own_prompts = 0
        self._requests = 0
        self._resent = 0
        # Of the prompts that have both a planned length and the server's count.
        self._counted_prompts = 0
        self._counted_tokens = 0
        self._planned_tokens = 0

    def on_step(self, load: Load) -> None:
        turns = (turn for job in load.given for turn in job.turns)
        self._own_prompts = sum(turn.text is not None or turn.body is not None for turn in turns)
        self._first_jobs += load.given[:1]

    def on_record(self, record: Record) -> None:
        self._requests += 1
        self._resent += record.retries
        if record.input_tokens and record.planned_input_tokens:
            self._counted_prompts += 1
            self._counted_tokens += record.input_tokens
            self._planned_tokens += record.planned_input_tokens

    def amend(self, info: RunInfo, is_calibrated: bool) -> None:
        if not is_calibrated:
            self._correct_length(info)
        starts_again = len(set(map(id, self._first_jobs))) < len(self._first_jobs)
        has_repeats = starts_again or self._requests > self._own_prompts
        if self._is_verbatim and self._own_prompts and has_repeats:
            info.warnings.append(
                "--verbatim replayed prompts that this run had already sent. A prefix cache serves "
                "those, which flatters TTFT and later steps most. Leave out --verbatim."
            )
        if self._resent:
            info.warnings.append(
                f"{counted(self._resent, 'request')} had to be sent again, and may have been read "
                "twice: the server drops each connection after one answer, without saying so."
            )

    def _correct_length(self, info: RunInfo) -> None:
        if not self._counted_prompts:
            if self.was_warm_up_refused and not self._own_prompts:
                info.warnings.append(
                    "The warm-up failed and no prompt was counted, so prompt lengths are in "
                    "words, which may be far more tokens. --tokenizer counts them here."
                )
            return
        true_tokens = self._counted_tokens / self._counted_prompts
        asked_tokens = self._planned_tokens / self._counted_prompts
        allowed_tokens = max(_LENGTH_ERROR_SHARE * asked_tokens, _LENGTH_ERROR_TOKENS)
        if abs(true_tokens - asked_tokens) <= allowed_tokens:
            return
        why = "The warm-up failed" if self.was_warm_up_refused else "No warm-up sized the prompts"
        info.warnings.append(
            f"{why}, so prompts averaged {true_tokens:,.0f} tokens, not the {asked_tokens:,.0f} "
            "asked for. Run again with a warm-up, or give --tokenizer."
        )
        if "input_tokens" in info.workload:
            info.workload = info.workload | {"input_tokens": f"{true_tokens:.0f}"}
