"""Every answer goes back as history, as the `openai` package gives it, into a strict template."""

import json

import openai
import pydantic
import pytest

from testkit.models import scripted_checkpoint
from testkit.servers import serving

# The rules of Mistral's, Llama's and Qwen's templates together.
TEMPLATE = """
{%- if tools %}{{ tools | length }} tools. {% endif %}
{%- for m in messages %}
{%- if (m.tool_calls or []) | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{%- for call in m.tool_calls or [] %}
{%- if call.id | length != 9 or not call.id.isalnum() %}{{ raise_exception('a bad id') }}{% endif %}
{%- for name, x in call.function.arguments.items() %}{{ name }}={{ x | tojson }};{% endfor %}
{%- endfor %}{{ m.content }}
{%- endfor %}"""
HALF_A_PAIR = json.dumps(chr(0xD800) + chr(0))


def call(arguments):
    return f'<tool_call>{{"name": "Lamp", "arguments": {arguments}}}</tool_call>'


SCRIPTS = [
    ["@text", "Hello"],
    ["@nothing"],
    ["@two", "Look. ", call('{"on": true}'), call('{"on": false}')],
    ["@odd", call(f'{{"on": {HALF_A_PAIR}, "a": NaN, "b": 1e999, "c": {10**30}}}')],
    ["@deep", call('{"on": ' + "[" * 400 + "]" * 400 + "}")],
]


class Lamp(pydantic.BaseModel):
    on: bool


STRICT = openai.pydantic_function_tool(Lamp)
LOOSE = {"type": "function", "function": {"name": "Lamp"}}
ASKED = [
    *(("create stream", script[0], {"tools": [LOOSE]}) for script in SCRIPTS),
    ("parse stream", "x", {"response_format": Lamp}),
    ("parse stream", "@two", {"tools": [STRICT]}),
    ("create parse stream", "x", {"tools": [STRICT], "tool_choice": LOOSE}),
    ("create", "x", {"tools": [STRICT], "tool_choice": LOOSE, "max_tokens": 4}),
    ("create", "x", {"tools": [STRICT], "tool_choice": "required", "max_tokens": 4}),
]


@pytest.fixture(scope="module")
def server():
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with serving(scripted_checkpoint(*SCRIPTS), *flags, "--chat-template", TEMPLATE) as server:
        yield server


def ask(server, helper, question, options):
    method = getattr(server.client.chat.completions, helper)
    answer = method(model=server.name, messages=[question], temperature=0, **options)
    if helper == "stream":
        with answer as stream:
            answer = stream.get_final_completion()
    return answer.choices[0].message


def rendered(server, messages):
    tokens = server.post("/tokenize", {"messages": messages}).json()["tokens"]
    return server.post("/detokenize", {"tokens": tokens}).json()["prompt"]


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize(("helpers", "cue", "options"), ASKED)
def test_an_answer_goes_back_in_every_form(server, helpers, cue, options):
    question, texts = {"role": "user", "content": cue}, set()
    for helper in helpers.split():
        message = ask(server, helper, question, options)
        calls = message.tool_calls or []
        assert calls or cue not in ("@two", "@odd", "@deep")
        results = [{"role": "tool", "tool_call_id": each.id, "content": "1"} for each in calls]
        dumps = [message.model_dump(), message.to_dict(), json.loads(message.model_dump_json())]
        for form in [message, *dumps]:
            assert server.chat([question, form, *results], max_tokens=1).choices
        texts |= {rendered(server, [form]) for form in dumps}
    assert len(texts) == 1


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (['{"on": true}', '{"on": 2}'], "on=true;Look.on=2;"),
        (['{"on": tr'], r'arguments="{\"on\": tr";Look.'),
        (["[1]"], "arguments=[1];Look."),
        ([""], "Look."),
    ],
)
def test_the_model_sees_all_that_it_wrote(server, arguments, text):
    calls = [{"id": "a" * 9, "function": {"name": "Lamp", "arguments": each}} for each in arguments]
    message = {"role": "assistant", "content": "Look.", "tool_calls": calls}
    assert rendered(server, [message]) == text


def test_a_template_that_refuses_every_form_gives_its_reason(server):
    calls = [{"id": "short", "function": {"name": "Lamp", "arguments": "{}"}}]
    with pytest.raises(openai.BadRequestError, match="a bad id"):
        server.chat([{"role": "assistant", "tool_calls": calls}])
