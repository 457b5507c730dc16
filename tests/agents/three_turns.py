"""An agent for the end-to-end test. Rows take turns at the three APIs, and odd ones stream."""

import json

import httpx


async def chat(client, model, messages, stream):
    reply = await client.chat.completions.create(model=model, messages=messages, stream=stream)
    if stream:
        return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
    return reply.choices[0].message.content


async def responses(client, model, messages, stream):
    reply = await client.responses.create(model=model, input=messages, stream=stream)
    if stream:
        return "".join([event.delta async for event in reply if event.type == "response.output_text.delta"])
    return reply.output_text


async def anthropic(client, model, messages, stream):
    body = {"model": model, "messages": messages, "max_tokens": 100, "stream": stream}
    async with httpx.AsyncClient(base_url=client.base_url, trust_env=False, timeout=None) as http:
        reply = await http.post("messages", json=body, headers={"x-api-key": client.api_key})
    if stream:
        events = [json.loads(line[5:]) for line in reply.text.split("\n") if line.startswith("data:")]
        return "".join(event["delta"]["text"] for event in events if event["type"] == "content_block_delta")
    return reply.json()["content"][0]["text"]


async def run(client, model, row):
    messages, number = [], int(row["label"])
    for _ in range(3):
        messages.append({"role": "user", "content": row["label"]})
        text = await (chat, responses, anthropic)[number % 3](client, model, messages, number % 2 == 1)
        messages.append({"role": "assistant", "content": text})
    return sum(map(ord, text)) % 17 / 16
