"""Agents as their libraries' users write them. `.venv/frameworks` runs one, named by the first argument.

Each finds the gateway in its environment, offers the tool `add`, and asserts what the scripted policy says.
The makers' own clients also check every reply against their types.
"""

import json
import os
import sys

import pydantic

MODEL = os.environ["OPENAI_MODEL"]
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
QUESTION = {"role": "user", "content": "sum"}
added = []


def add(a: int) -> int:
    """Add one.

    Args:
        a: a number
    """
    added.append(a)
    return a + 1


class Total(pydantic.BaseModel):
    total: int


def refused(error_type, call):
    try:
        call()
    except error_type as error:
        return error.response.json()
    raise AssertionError(f"there was no {error_type.__name__}")


def chat():
    import openai

    client = openai.OpenAI(_strict_response_validation=True)
    options = {
        "model": MODEL,
        "tools": [{"type": "function", "function": {"name": "add", "parameters": NUMBERS}}],
    }

    def streamed(**request):
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    for ask in (client.chat.completions.create, streamed):
        reply = ask(messages=[QUESTION], **options).choices[0].message
        [call] = reply.tool_calls
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": str(add(**json.loads(call.function.arguments))),
        }
        assert ask(messages=[QUESTION, reply, result], **options).choices[0].message.content == "ok"
    for kind, each, request in (
        (openai.BadRequestError, client, {"n": 2}),
        (openai.AuthenticationError, client.with_options(api_key="wrong"), {}),
    ):
        body = refused(
            kind, lambda c=each, r=request: c.chat.completions.create(messages=[QUESTION], **options | r)
        )
        openai.types.ErrorObject.model_validate(body["error"])
    openai.types.ErrorObject.model_validate(json.loads(sys.argv[2])["error"])


def responses():
    import openai

    client = openai.OpenAI(_strict_response_validation=True)
    options = {"model": MODEL, "tools": [{"type": "function", "name": "add", "parameters": NUMBERS}]}

    def streamed(**request):
        with client.responses.stream(**request) as stream:
            return stream.get_final_response()

    for ask in (client.responses.create, streamed):
        reply = ask(input="sum", **options)
        reasoning, call = reply.output
        assert reasoning.content[0].text == "hm"
        output = str(add(**json.loads(call.arguments)))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        if ask is streamed:
            last = ask(input=[result], previous_response_id=reply.id, **options)
        else:
            last = ask(input=[QUESTION, *reply.output, result], **options)
        assert (last.output_text, last.status) == ("ok", "completed")
    body = refused(openai.BadRequestError, lambda: ask(input="sum", previous_response_id="no", **options))
    openai.types.ErrorObject.model_validate(body["error"])
    openai.types.responses.ResponseErrorEvent.model_validate_json(sys.argv[2])


def messages():
    import anthropic

    client = anthropic.Anthropic(_strict_response_validation=True)
    options = {"model": MODEL, "max_tokens": 1024, "tools": [{"name": "add", "input_schema": NUMBERS}]}

    def streamed(**request):
        with client.messages.stream(**request) as stream:
            return stream.get_final_message()

    for ask in (client.messages.create, streamed):
        reply = ask(messages=[QUESTION], **options)
        reasoning, call = reply.content
        assert (reasoning.thinking, reply.stop_reason) == ("hm", "tool_use")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": str(add(**call.input))}
        turns = [
            QUESTION,
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        last = ask(messages=turns, **options)
        assert (last.content[0].text, last.stop_reason) == ("ok", "end_turn")
    for kind, each, given in (
        (anthropic.BadRequestError, client, []),
        (anthropic.AuthenticationError, anthropic.Anthropic(api_key="wrong"), [QUESTION]),
    ):
        body = refused(kind, lambda c=each, m=given: c.messages.create(messages=m, **options))
        anthropic.types.ErrorResponse.model_validate(body | {"request_id": None})
    anthropic.types.ErrorResponse.model_validate(json.loads(sys.argv[2]) | {"request_id": None})


def agents_sdk():
    from agents import Agent, Runner, function_tool

    agent = Agent(name="adder", instructions="add", tools=[function_tool(add)])
    assert Runner.run_sync(agent, "sum").final_output == "ok"
    assert Runner.run_sync(agent.clone(output_type=Total), "sum").final_output == Total(total=2)


def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL)
    assert create_agent(model, [add]).invoke({"messages": [QUESTION]})["messages"][-1].content == "ok"
    assert model.with_structured_output(Total).invoke("sum") == Total(total=2)


def smolagents():
    from smolagents import OpenAIServerModel, ToolCallingAgent, tool

    assert ToolCallingAgent([tool(add)], OpenAIServerModel(MODEL)).run("sum") == "ok"


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    assert set(added) == {1}
