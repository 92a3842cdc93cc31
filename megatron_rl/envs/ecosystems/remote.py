"""`RemoteAgent`: a service of the user's plays each episode against the endpoint, and returns its score."""

from pathlib import Path

from megatron_rl.envs.command import MODEL_NAME
from megatron_rl.envs.ecosystems.service import Client, Json, SeededAgent, checked_url, connect
from megatron_rl.envs.episode import Episode
from megatron_rl.errors import UserError
from megatron_rl.rewards.verdict import Score, checked_score


class RemoteAgent(SeededAgent):
    env_id = "remote"
    url: str | None = None
    env_server_host_port: str | None = None
    """Megatron-LM's key for the address, with no scheme."""

    def configure(self, folder: Path) -> None:
        if self.env_server_host_port is None:
            self._url = checked_url(self.url)
        else:
            self.refuse(["url"], "env_server_host_port gives the address")
            self._url = f"http://{self.env_server_host_port}"
            if "/" in self.env_server_host_port:
                raise UserError("env_server_host_port must be like localhost:8000; for any other address, use url")
            checked_url(self._url, "env_server_host_port")
        if not self.has_rows:
            self.refuse(["system_prompt", "instruction"], "with no dataset the service writes the prompts")
        super().configure(folder)

    async def play(self, episode: Episode) -> Score:
        prompt = episode.prompt
        task: Json = {"env_id": self.env_id, "seed": prompt.row}
        if self.has_rows:
            task |= {"messages": episode.messages, "gold": prompt.gold, "columns": prompt.columns}
        async with connect(self._url) as client:
            score = await play_remotely(client, episode, task)
        if score is None and not self.rewards:
            raise UserError(f"got no score from {self._url}, and there are no rewards")
        return score


async def play_remotely(client: Client, episode: Episode, task: Json) -> Score:
    access = {"base_url": episode.base_url, "api_key": episode.api_key, "model": MODEL_NAME}
    answer = await client.post("episode", task | access)
    if answer.status == 404:
        raise UserError(f"found no route {answer.source}; docs/ecosystems.md says what the service must offer")
    if answer.status != 200:  # not an Outage: a service also fails when the endpoint tells it that the budget is spent
        raise UserError(f"failed, as {answer.summary}")
    if "score" not in (result := answer.json()):
        raise UserError(f'got no "score", as {answer.summary}')
    return checked_score(result)
