import pytest

from tests.support.tiny_models import TEMPLATE
from ttft.engine.backends import backend_of
from ttft.engine.chat.template import ChatTemplate
from ttft.engine.prepare import Preparer
from ttft.engine.settings import Kernels

TOOLS = "{{ tools | tojson }}"
CALLS = (
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}"
)
WRITTEN = "{{ c.function | tojson }}"


def model_with(tiny_gguf, template, variant="qwen2", kernels=Kernels.OPENVINO):
    return backend_of(kernels).load_model(tiny_gguf(variant, template=template), has_weights=False)


@pytest.mark.parametrize(
    ("template", "unknown"),
    [
        (TEMPLATE, None),
        (TOOLS + CALLS.replace("CALL", f"<tool_call>{WRITTEN}</tool_call>"), None),
        (TOOLS + CALLS.replace("CALL", f"<<do>>{WRITTEN}"), "for tool calls,"),
        (
            TEMPLATE.replace("{{ m.content", "<hm>{{ m.reasoning_content }}{{ m.content"),
            "thinking,",
        ),
    ],
)
def test_a_format_that_would_not_be_understood_is_warned_of(tiny_gguf, template, unknown):
    warning = Preparer(model_with(tiny_gguf, template), 100).format_warning()
    assert unknown in warning if unknown else warning is None


def test_a_template_may_append_to_a_list_but_changes_no_message(tiny_gguf):
    source = "{% set seen = [] %}{% set _ = seen.append(messages.pop().content) %}{{ seen[0] }}"
    messages = [{"role": "user", "content": "Hi"}]
    assert ChatTemplate(model_with(tiny_gguf, source)).render(messages, [], {}) == "Hi"
    assert len(messages) == 1


def test_later_instructions_become_the_users_where_a_template_takes_none(tiny_gguf):
    source = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        "{{ raise_exception('No.') }}{% endif %}{{ m.role }}:{{ m.content }} {% endfor %}"
    )
    roles = ("system", "system", "user", "system")
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    rendered = ChatTemplate(model_with(tiny_gguf, source)).render(messages, [], {})
    assert rendered == "system:0\n\n1 user:2 user:3 "


@pytest.mark.parametrize("kernels", [Kernels.OPENVINO, Kernels.LLAMA])
@pytest.mark.parametrize("variant", ["llama2", "qwen2"])
def test_remembered_messages_give_the_tokens_of_the_whole_text(tiny_gguf, variant, kernels):
    template = ChatTemplate(model := model_with(tiny_gguf, TEMPLATE, variant, kernels))
    messages = [{"role": "user", "content": text} for text in (" the", "", "he \n", " the")]
    for count in range(1, len(messages) + 1):
        text = template.render(messages[:count], [], {})
        assert template.tokenize(text) == model.tokenize(text)


def test_a_strict_template_gets_turns_short_ids_and_whole_tools(tiny_gguf):
    source = (
        "{{ tools[0].function.description + '.' }}{% for m in messages %}"
        "{% if m.role == 'system' or m.role == 'user' and not loop.first"
        " or m.tool_call_id and m.tool_call_id | length != 9 %}{{ raise_exception('No.') }}"
        "{% endif %}{{ m.content }}{{ m.tool_call_id }}{{ m.tool_calls[0].id if m.tool_calls }}|"
        "{% endfor %}"
    )
    messages = [
        {"role": "system", "content": "a"},
        {"role": "user", "content": "b"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "toolu_01", "function": {}}]},
        {"role": "tool", "content": "c", "tool_call_id": "toolu_01"},
        {"role": "user", "content": "d"},
    ]
    template = ChatTemplate(model_with(tiny_gguf, source))
    opening, call_id, result, _ = template.render(messages, [{"function": {}}], {}).split("|")
    assert (opening, result, len(call_id)) == (".a\n\nb", f"c\n\nd{call_id}", 9)


@pytest.mark.parametrize(("source", "is_asked"), [(TEMPLATE, True), (TOOLS + TEMPLATE, False)])
def test_only_a_model_that_knows_no_tools_is_asked_to_answer_after_a_result(
    tiny_gguf, source, is_asked
):
    messages = [{"role": "user", "content": "Rain?"}, {"role": "tool", "content": "Dry."}]
    text = ChatTemplate(model_with(tiny_gguf, source)).render(messages, [], {"tools": []})
    assert "<tool_response>\nDry.\n</tool_response>" in text
    assert ("tell me the answer" in text) == is_asked
