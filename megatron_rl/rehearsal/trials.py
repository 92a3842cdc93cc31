"""What a random model would never reach: right answers for the rewards, and tool calls for the agent and template."""

import asyncio
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_rl.calls import common_length
from megatron_rl.config import datasets, models
from megatron_rl.config.algorithm import load
from megatron_rl.config.flags import Flags
from megatron_rl.config.settings import sampling_of
from megatron_rl.envs import Agent, SFTAgent
from megatron_rl.envs.conversation import ChatStyle, Message, Tool
from megatron_rl.envs.episode import Reply
from megatron_rl.envs.prompting import render_chat
from megatron_rl.envs.tool_calls import Schema
from megatron_rl.errors import UserError, describe, located
from megatron_rl.generation.server.endpoint import Endpoint
from megatron_rl.preflight.gold import FORMS, Trial, sample_prompts, try_gold_answers
from megatron_rl.rehearsal.job import Job, resolve
from megatron_rl.rewards.reasoning import opening_tag
from megatron_rl.rewards.scorer import Scorer, failure_report
from megatron_rl.rewards.verdict import Failure, Score
from megatron_rl.rollout import Completion, Messages, Prompt

_MORE_FORMS = (
    "Answer: ANSWER",
    "The answer is ANSWER.",
    "<think>\nSo.\n</think>\n<answer>ANSWER</answer>",
    "<think>\nSo.\n</think>\n\n\\boxed{ANSWER}",
)
_NO_ANSWER = re.compile(r"""\A(\{["']|\[["'{]|assert )|\n\s*assert """)
_SAID = "QXZ"
_EPISODES, _MOST_TOOLS, _MOST_TOKENS = 2, 3, 512
_ARGUMENTS = {"string": "1", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def try_environments(job: Job, rows: int, forms: Sequence[str]) -> list[tuple[str, str, Trial]]:
    """Each trial, after its check's name and its environment's. A mistake is raised."""
    flags, start, _ = resolve(job.checked)
    tokenizer, trials = models.load_tokenizer(flags, start), list[tuple[str, str, Trial]]()
    with Scorer(workers=1) as scorer:
        for entry in datasets.EnvironmentFile(flags, load(flags.rl_algorithm).kind).opened(flags, tokenizer):
            agent = entry.agent
            if isinstance(agent, SFTAgent):  # the dry run has rendered its conversations
                continue
            is_scored = job.learns_from == "teacher" or bool(agent.rubric.classifiers) or Agent.may_score_itself(agent)
            # A classifier knows no right answer, and its weights are not to be read.
            rules = {name: reward for name, reward in agent.rubric.rewards.items() if reward.classifier is None}
            routes = {key: [name for name in own if name in rules] for key, own in agent.rubric.routes.items()}
            agent.rubric = dataclasses.replace(agent.rubric, rewards=rules, routes=routes)
            with located(agent.env_id):
                prompts = _prompts(agent, entry.weight > 0, max(rows, _EPISODES))
                on_gold = list(_try_rewards(agent, prompts[:rows], scorer, forms)) if rows else []
                trials += [("rewards", agent.env_id, trial) for trial in on_gold]
                if doubt := _doubt_about_stopping(agent):
                    trials.append(("template", agent.env_id, Trial("", doubt)))
                played = [] if agent.is_one_turn else [try_episodes(flags, agent, prompts[:_EPISODES], scorer)]
                trials += [("episodes", agent.env_id, trial) for trial in played]
                if on_gold and not (is_scored or any(trial.has_scores for trial in [*on_gold, *played])):
                    raise UserError(
                        f"no reward scores any of the rows that were tried ({on_gold[0].summary}), and the agent "
                        "gives no score of its own; make a reward return a number, or pass --gold-answers 0"
                    )
    return trials


def _prompts(agent: Agent, trains: bool, count: int) -> list[Prompt]:
    try:
        return sample_prompts(agent, trains, count)
    except Exception as error:
        raise UserError(f"making its first {count} prompts: {describe(error)}") from error


def _doubt_about_stopping(agent: Agent) -> str | None:
    """The random model has stop tokens of its own, so its runs would not show this."""
    prompting, tokenizer = agent.prompting, agent.prompting.tokenizer
    if tokenizer is None or not prompting.is_chat or agent.stop:
        return None
    chat = [*prompting.messages("?"), {"role": "assistant", "content": _SAID}]
    try:
        text = render_chat(tokenizer, chat, prompting.template, prompting.variables | {"add_generation_prompt": False})
    except UserError:  # a template may refuse a chat that ends with the assistant
        return None
    ending = text.partition(_SAID)[2]
    mark = tokenizer.special_spellings(with_tags=True).search(ending)
    if mark is None or not tokenizer.stop_tokens.isdisjoint(tokenizer.encode_piece(ending, special=True)):
        return None
    return f"the template ends a turn with {mark[0]}, which is no stop token, so responses may not end; add it to stop"


def _try_rewards(agent: Agent, prompts: list[Prompt], scorer: Scorer, forms: Sequence[str]) -> Iterator[Trial]:
    # Tests or a structure are nothing that a right response would repeat.
    are_answers = 2 * sum(bool(_NO_ANSWER.search(str(prompt.gold))) for prompt in prompts) < len(prompts)
    for trial in try_gold_answers(agent, prompts, scorer, [*forms, *FORMS, *_MORE_FORMS]):
        if problem := trial.problem or trial.without_an_answer:
            raise UserError(problem)
        if trial.refused_share > 0.5 and are_answers:
            raise UserError(
                f"{trial.doubt}, and {trial.refused_share:.0%} of all that were tried, in every usual form; correct "
                "it, show the form that it wants with --answer-form 'Result: ANSWER', or pass --gold-answers 0"
            )
        yield trial


def try_episodes(flags: Flags, agent: Agent, prompts: list[Prompt], scorer: Scorer) -> Trial:
    players = [_Player(flags, agent, prompt) for prompt in prompts]
    outcomes = asyncio.run(_play(players))
    if mistake := next((player.mistake for player in players if player.mistake), None):
        raise mistake
    rewards = {name: dataclasses.replace(reward, judge=None) for name, reward in agent.rubric.rewards.items()}
    rubric, rollouts = dataclasses.replace(agent.rubric, rewards=rewards), [each.episode.rollout for each in players]
    for prompt, rollout, outcome in zip(prompts, rollouts, outcomes, strict=True):
        scorer.submit(rubric, prompt, [rollout], [outcome]).result()
    share, report = failure_report(rollout.failure for rollout in rollouts)
    if share > flags.rl_max_failed_share:
        raise UserError(f"in scripted episodes, {report}; correct that, or raise --rl-max-failed-share")
    answers = [turn for rollout in rollouts for turn in rollout.turns or () if turn["role"] != "assistant"]
    summary = f"{len(players)} scripted episodes made {sum(each.turns for each in players)} model calls"
    summary += f", and read {len(answers)} replies of tools or the environment"
    doubts = [report, *(player.doubt for player in players)]
    doubts += [
        f"a tool answered made-up arguments with {turn['content']:.200}" for turn in answers if "is_error" in turn
    ]
    has_scores = any(rollout.reward is not None for rollout in rollouts)
    return Trial(summary, next(filter(None, doubts), None), has_scores=has_scores)


async def _play(players: list["_Player"]) -> list[Score | Failure]:
    try:
        return [await player.episode.play(player.agent.episode) for player in players]
    finally:
        for player in players:
            await asyncio.to_thread(player.endpoint.close)


class _Player:
    """Takes the policy's place in one episode. It calls the tools that it is offered, and then gives the gold answer.

    Where an agent has stop words in place of tools, its first turn ends in one.
    """

    def __init__(self, flags: Flags, agent: Agent, prompt: Prompt) -> None:
        assert agent.prompting.tokenizer is not None
        self.agent, self._tokenizer, self.endpoint = agent, agent.prompting.tokenizer, Endpoint()
        self._prompting = agent.prompting.with_variables(prompt.template_variables)
        open_session = functools.partial(self.endpoint.open, agent.prompting, sampling_of(flags))
        tokens = min(flags.rl_max_new_tokens or _MOST_TOKENS, _MOST_TOKENS)
        self.episode = Agent.new_episode(agent, prompt, self._sample, tokens, open_session)
        # A sampler sees only tokens. Every chat passes through this method, also one over HTTP.
        self._chat_reply, self.episode.chat_reply = self.episode.chat_reply, self._watch  # type: ignore[method-assign]
        self._tools, self._called, self.turns = list[Schema](), 0, 0
        self.mistake: UserError | None = None
        """An agent may catch it, and go on as if the model had failed."""
        self.doubt: str | None = None

    async def _watch(self, messages: Messages, tools: Sequence[Tool] | None = None, **options: Any) -> Reply:
        try:
            self._tools, called = ChatStyle(self._prompting).schemas(tools), self._called
            reply = await self._chat_reply(messages, tools, **options)
        except UserError as error:
            self.mistake = self.mistake or error
            raise
        if self._called > called and options.get("reads_tools", True) and "tool_calls" not in reply.message:
            cause = "was cut off" if reply.completion.finish_reason == "length" else "was not read as one"
            self.doubt = f"the tool call {reply.text!r:.200} {cause}, so no tool's turn was tried"
        return reply

    async def _sample(self, prompt: list[int], most: int, stop_words: tuple[str, ...]) -> Completion:
        self.turns += 1
        if self._called < min(len(self._tools), _MOST_TOOLS):
            tokens = self._tool_call(self._tools[self._called])
            self._called += 1
        elif stop_words and self.turns == 1:
            tokens = self._encode(f"1{stop_words[0]}")
        else:
            gold = self.episode.prompt.gold
            tokens = self._turn({"role": "assistant", "content": f"{'1' if gold is None else gold!s:.100}"})
        tag = opening_tag(self._prompting.opened_reasoning(self._tokenizer.decode(prompt[-64:], special=True)))
        if tag and (closing := f"{tag[0]}/{tag[1:]}") not in self._tokenizer.decode(tokens, special=True):
            tokens = self._encode(closing) + tokens
        return Completion(0, tokens[:most], [0.0] * len(tokens[:most]), "stop" if len(tokens) <= most else "length")

    def _tool_call(self, schema: Schema) -> list[int]:
        function = schema.get("function", schema)
        parameters = function.get("parameters") or {}
        properties = parameters.get("properties") or {}
        arguments = {name: _made_up(properties.get(name, {})) for name in parameters.get("required", properties)}
        call = {"name": function["name"], "arguments": arguments}
        calls = [{"id": "call00000", "type": "function", "function": call}]
        tokens = self._turn({"role": "assistant", "content": "", "tool_calls": calls})
        if function["name"] in self._tokenizer.decode(tokens, special=True):
            return tokens
        # A template that writes no calls is read in Qwen's format.
        return self._turn({"role": "assistant", "content": f"<tool_call>{json.dumps(call)}</tool_call>"})

    def _turn(self, message: Message) -> list[int]:
        """As the template writes it, up to a stop token."""
        prompting, stops = self._prompting, self._tokenizer.stop_tokens
        if prompting.is_chat:
            asked, variables = prompting.messages("?"), prompting.variables | {"tools": self._tools or None}
            before, after = (
                self._encode(render_chat(self._tokenizer, chat, prompting.template, variables | opens))
                for chat, opens in ((asked, {}), ([*asked, message], {"add_generation_prompt": False}))
            )
            tokens = after[common_length(before, after) :]
        else:
            tokens = self._encode(message["content"])
        end = next((place for place, token in enumerate(tokens, 1) if token in stops), None)
        return tokens[:end] if end else tokens + sorted(stops)[:1]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_piece(text, special=True)


def _made_up(schema: dict[str, Any]) -> object:
    return schema["enum"][0] if schema.get("enum") else _ARGUMENTS.get(str(schema.get("type")), "1")
