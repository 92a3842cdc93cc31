"""A taskset for verifiers, with a tool if its settings ask for one."""

import verifiers.v1 as vf

__all__ = ["Doubling"]


class Tools(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def double(self, number: int) -> str:
        """Double a number."""
        return f"twice that is {2 * number}"


class Data(vf.TaskData):
    answer: str


class Settings(vf.TaskConfig):
    has_tool: bool = False


class Task(vf.Task[Data, vf.State, Settings]):
    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.ToolsetConfig())] if config.has_tool else []

    @vf.reward
    async def right(self, trace) -> float:
        if trace.last_reply == "crash":
            raise RuntimeError("the scorer broke")
        return float(trace.last_reply == self.data.answer)


class Config(vf.TasksetConfig):
    task: Settings = Settings()


class Doubling(vf.Taskset[Task, Config]):
    def load(self):
        print("a taskset may print")
        return [Task(Data(prompt=f"Double {n}.", answer=str(2 * n)), self.config.task) for n in range(8)]


if __name__ == "__main__":
    Tools.run()
