"""An ordinary agent on OpenAI's client. It knows nothing of training, and runs against any server."""

import json

from openai import AsyncOpenAI


def _tool(name: str, description: str, argument: str) -> dict:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [_tool("badge", "A person's badge number", "person"), _tool("office", "The city of a badge's office", "badge")]
MOST_TURNS = 3


async def answer(client: AsyncOpenAI, messages: list[dict], directory: dict[str, dict[str, str]]) -> str:
    """`directory` has each tool's results, by its argument."""
    for _ in range(MOST_TURNS):
        completion = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS, max_tokens=36)
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content
        messages = [*messages, message]
        for call in message.tool_calls:
            argument = "".join(map(str, json.loads(call.function.arguments).values()))
            result = directory.get(call.function.name, {}).get(argument, "not found")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""
