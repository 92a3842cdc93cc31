"""Two of the resource servers that NeMo Gym ships, with no Ray and no head server: `python nemo_gym_server.py PORT`."""

import sys
from unittest.mock import MagicMock

import uvicorn
from fastapi import FastAPI
from nemo_gym.server_utils import ServerClient
from resources_servers.example_session_state_mgmt import app as counter
from resources_servers.mcqa import app as mcqa

app, port = FastAPI(), int(sys.argv[1])
for name, kind, config in (
    (
        "example_session_state_mgmt",
        counter.StatefulCounterResourcesServer,
        counter.StatefulCounterResourcesServerConfig,
    ),
    ("mcqa", mcqa.MCQAResourcesServer, mcqa.MCQAResourcesServerConfig),
):
    settings = config(host="127.0.0.1", port=port, entrypoint="", name=name)
    app.mount(f"/{name}", kind(config=settings, server_client=MagicMock(spec=ServerClient)).setup_webserver())
uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
