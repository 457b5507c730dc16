"""An agent for the end-to-end test. Odd rows stream."""


async def run(client, model, row):
    messages, stream = [], int(row["label"]) % 2 == 1
    for _ in range(3):
        messages.append({"role": "user", "content": row["label"]})
        reply = await client.chat.completions.create(model=model, messages=messages, stream=stream)
        if stream:
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
        else:
            text = reply.choices[0].message.content
        messages.append({"role": "assistant", "content": text})
    return sum(map(ord, text)) % 17 / 16
