"""Two environments on OpenEnv's own server: `python openenv_server.py PORT`."""

import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Guessing(Environment):
    state = State()

    def reset(self, seed=None, secret=7):
        self.secret = secret
        return Hint(hint=f"game {seed}")

    def step(self, action):
        if action.number == 13:
            raise RuntimeError("unlucky")
        if action.number == self.secret:
            return Hint(hint="right", reward=1.0, done=True)
        return Hint(hint="higher" if action.number < self.secret else "lower", reward=-0.25)


class Counter(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools, self.count = FastMCP("counter"), 0

        @tools.tool
        def add(amount: int) -> str:
            """Add to the count."""
            self.count += amount
            return f"count {self.count}"

        super().__init__(tools)

    def reset(self, seed=None):
        return Observation(metadata={"status": "ready"})

    def _step_impl(self, action, **options):
        raise NotImplementedError

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if self.count == 5:
            observation.reward, observation.done = 1.0, True
        return observation


app = FastAPI()
app.mount("/guess", create_fastapi_app(Guessing, Guess, Hint))  # it holds one session, as by default
app.mount("/counter", create_fastapi_app(Counter, CallToolAction, CallToolObservation, max_concurrent_envs=4))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), ws_ping_interval=0.5, ws_ping_timeout=1, log_level="warning")
