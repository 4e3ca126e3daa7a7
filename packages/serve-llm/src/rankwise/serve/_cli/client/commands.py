"""The flags of `rankwise chat` and `rankwise complete`."""

from typing import Annotated

from typer import Exit, Option

from rankwise.serve._cli.rewriting import RewritingCommand

ApiKeyFlag = Annotated[
    str | None,
    Option(envvar=["RANKWISE_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY"], help="The server's key."),
]
_Url = Annotated[str, Option(help="The server's API, with its /v1.")]
_ModelName = Annotated[
    str | None,
    Option("--model-name", "--model", help="The default is the first that the server lists."),
]
_Quick = Annotated[str | None, Option("--quick", "-q", help="Send this alone, and exit.")]
_MaxTokens = Annotated[int | None, Option(min=1, help="The most tokens in an answer.")]
_Temperature = Annotated[float | None, Option(min=0, help="0 picks the likeliest token.")]
_Stats = Annotated[bool, Option("--stats", help="Show each answer's latency and speed.")]
_Timeout = Annotated[int, Option(min=1, help="Seconds for which the server may be silent.")]

_DEFAULT_URL = "http://localhost:8000/v1"


def chat(
    url: _Url = _DEFAULT_URL,
    model_name: _ModelName = None,
    api_key: ApiKeyFlag = None,
    system_prompt: Annotated[str | None, Option(help="Starts the conversation.")] = None,
    quick: _Quick = None,
    max_tokens: _MaxTokens = None,
    temperature: _Temperature = None,
    stats: _Stats = False,
    timeout: _Timeout = 600,
) -> None:
    """Chat with a running server."""
    from rankwise.serve._cli.client import session

    server, fields = session.connect(url, api_key, timeout, model_name, max_tokens, temperature)
    raise Exit(session.run(session.ChatSession(server, fields, stats, system_prompt), quick))


def complete(
    url: _Url = _DEFAULT_URL,
    model_name: _ModelName = None,
    api_key: ApiKeyFlag = None,
    quick: _Quick = None,
    max_tokens: _MaxTokens = None,
    temperature: _Temperature = None,
    stats: _Stats = False,
    timeout: _Timeout = 600,
) -> None:
    """Have a running server continue prompts."""
    from rankwise.serve._cli.client import session

    server, fields = session.connect(url, api_key, timeout, model_name, max_tokens, temperature)
    raise Exit(session.run(session.CompletionSession(server, fields, stats), quick))


chat.command_class = complete.command_class = RewritingCommand  # type: ignore[attr-defined]
