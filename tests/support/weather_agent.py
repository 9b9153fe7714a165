"""A program on the OpenAI Agents SDK, which has an environment of its own. It writes what each run did."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Literal

import agents
from openai import AsyncOpenAI
from pydantic import BaseModel

agents.set_tracing_disabled(True)  # Traces would go to OpenAI.
asked = []


class Report(BaseModel):
    sky: Literal["rain", "sun"]


@agents.function_tool
def weather(city: Literal["Oslo", "Paris"]) -> str:
    """Tells the weather in a city."""
    asked.append(city)
    return "rain"


class FirstCallThenAnswer(agents.AgentHooks):
    """So small a model cannot be left to choose."""

    async def on_tool_end(self, context, agent, tool, result):
        agent.tools.clear()


async def run(model, stream):
    settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=200)
    parts = {"tools": [weather], "output_type": Report, "hooks": FirstCallThenAnswer()}
    agent = agents.Agent("Forecaster", instructions="Be brief.", model=model, model_settings=settings, **parts)
    asked.clear()
    if stream:
        result = agents.Runner.run_streamed(agent, "What is the weather in Oslo?", auto_previous_response_id=True)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "What is the weather in Oslo?")
    return {"asked": asked.copy(), "sky": result.final_output.sky, "items": [item.type for item in result.new_items]}


async def main(url, name, output):
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120) as client:
        responses, chat = agents.OpenAIResponsesModel(name, client), agents.OpenAIChatCompletionsModel(name, client)
        runs = [await run(responses, False), await run(responses, True), await run(chat, False)]
    Path(output).write_text(json.dumps(runs))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
