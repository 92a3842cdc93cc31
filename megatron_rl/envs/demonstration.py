"""A written conversation as a rollout: each assistant turn is a call that the model might have sampled.

A turn follows the prompt that the chat template gives for the messages before it, and ends with its stop token. Where
the template shows an earlier turn otherwise once it is history, as by dropping its reasoning, the rollout forks.
"""

import contextlib
from collections.abc import Sequence

from megatron_rl.calls import Call, rollout_of
from megatron_rl.envs.conversation import Message
from megatron_rl.envs.prompting import Prompting, render_chat
from megatron_rl.envs.spellings import GuardedChat
from megatron_rl.errors import UserError
from megatron_rl.rewards.reasoning import split_reasoning
from megatron_rl.rollout import Image, Messages, Rollout

_SLOT = "QXZ-TURN-ZXQ"
_ASKING = {"role": "user", "content": "?"}


def is_trained(messages: Messages, place: int) -> bool:
    """A greeting that opens the conversation answers nothing. `weight: 0` is OpenAI's way to leave a turn out."""
    is_an_answer = messages[place]["role"] == "assistant" and any(m["role"] != "system" for m in messages[:place])
    return is_an_answer and messages[place].get("weight", 1) != 0


def first_trained(messages: Messages) -> int:
    """The messages before this place are the prompt."""
    return next(place for place in range(len(messages)) if is_trained(messages, place))


def _with_reasoning_apart(message: Message) -> Message:
    """gpt-oss's template would put reasoning between tags into the final channel."""
    reasoning, answer = split_reasoning(message["content"]) if message["role"] == "assistant" else ("", "")
    return message | {"reasoning_content": reasoning, "content": answer} if reasoning else message


class Demonstrator:
    """For one row, whose template variables `prompting` holds."""

    def __init__(self, prompting: Prompting) -> None:
        assert prompting.tokenizer is not None
        self._prompting, self._tokenizer = prompting, prompting.tokenizer

    def rollout(self, content: Messages, images: Sequence[Image] = ()) -> Rollout | None:
        """None if a turn and its prompt are too long together. Nothing is ever cut."""
        calls = self._chat(content, images) if self._prompting.is_chat else self._plain_text(content, images)
        if not calls:
            return None
        rollout = rollout_of(calls)
        rollout.finish_reason, rollout.images = "stop", tuple(images)
        last_image = max(
            (n for n, t in enumerate(rollout.prompt_tokens) if images and t == images[0].placeholder), default=-1
        )
        if any(parent < last_image for _, parent in rollout.forks):
            raise UserError("the chat template rewrites what comes before an image; set a chat_template that does not")
        return rollout

    def unknown_end_of_turn(self) -> int | None:
        """The special token that ends a turn in the template, if the model does not stop at it. Base models do not."""
        with contextlib.suppress(UserError):  # a template may need more than these two messages
            after = self._render([_ASKING, {"role": "assistant", "content": _SLOT}], asks=False).partition(_SLOT)[2]
            tokens = self._tokenizer.encode_piece(after, special=True)[:2]
            marks = [token for token in tokens if not self._tokenizer.decode([token])]
            if marks and marks[0] not in self._tokenizer.stop_tokens:
                return marks[0]
        return None

    def _plain_text(self, content: Messages, images: Sequence[Image]) -> list[Call]:
        *before, turn = content
        if any(message["role"] == "assistant" for message in before) or turn.get("tool_calls"):
            raise UserError("several turns or tool calls need a chat template; set chat_template, and not raw_prompts")
        prompting = self._prompting
        prompt = prompting.tokens(before[0]["content"] if len(before) == 1 else before, images)
        if prompt is None or prompting.cannot_fit(turn["content"], prompting.max_length):
            return []
        response = [*self._tokenizer.encode_piece(turn["content"], special=False), self._eos()]
        return [Call(prompt, response)] if len(prompt) + len(response) <= prompting.max_length else []

    def _chat(self, content: Messages, images: Sequence[Image]) -> list[Call]:
        prompting, calls, so_far = self._prompting, list[Call](), ""
        content = list(map(_with_reasoning_apart, content)) if prompting.is_harmony else content
        first = first_trained(content)  # the instruction ends the prompt, as in an episode
        chat = [*prompting.messages(content[:first]), *content[first:]]
        guarded = GuardedChat(self._tokenizer, chat, keeps_images=bool(images))
        messages = prompting.in_own_marks(guarded.messages, images)
        assert not isinstance(messages, str)
        for place in range(len(messages)):
            if not is_trained(messages, place):
                continue
            prompt, said = self._turn(messages, place)
            if prompting.cannot_fit(prompt + said, prompting.max_length):
                return []
            if calls and prompt.startswith(so_far):  # only what is new is tokenised
                between = guarded.encode_piece(prompt[len(so_far) :])
                tokens = calls[-1].prompt_tokens + calls[-1].response_tokens + between
            else:
                tokens = prompting.with_images(guarded.encode(prompt), images)
            calls.append(Call(tokens, guarded.encode_piece(said)))
            if len(tokens) + len(calls[-1].response_tokens) > prompting.max_length:
                return []
            so_far = prompt + said
        return calls

    def _turn(self, messages: Messages, place: int) -> tuple[str, str]:
        """(What the model reads, what it should then write)."""
        prompt, turn = self._render(messages[:place], asks=True), messages[place]
        opening = self._prompting.opened_reasoning(prompt)
        heading = prompt.removesuffix(opening)
        # A turn may change how those before it are shown, as gpt-oss's answer hides the analysis before a tool call.
        said = self._after(heading, messages[: place + 1])
        if said is None:
            said = self._after(self._render([_ASKING], asks=True).removesuffix(opening), [_ASKING, turn])
        if said is None:
            raise UserError(
                f"the chat template shows message {place + 1} after another prompt than it would give for it; "
                "check chat_template_kwargs, such as enable_thinking"
            )
        reasoning, answer = split_reasoning(turn["content"])
        if reasoning and reasoning not in said and said.lstrip().startswith(answer.strip()):
            said = turn["content"].removesuffix(answer) + said.lstrip()  # DeepSeek's show no turn's reasoning
        parts = {"reasoning": turn.get("reasoning_content") or turn.get("thinking") or reasoning}
        parts |= {
            f"call of {call['function']['name']}": call["function"]["name"] for call in turn.get("tool_calls", ())
        }
        for name, text in (parts | {"content": answer}).items():
            if "".join(text.split()) not in "".join(said.split()):
                raise UserError(
                    f"the chat template leaves out the {name} of message {place + 1}; set one that shows it"
                )
        if said.startswith(opening):
            heading, said = prompt, said.removeprefix(opening)
        return heading, self._with_stop_token(said, messages, place)

    def _after(self, heading: str, messages: Messages) -> str | None:
        whole = self._render(messages, asks=False)
        return whole[len(heading) :] if whole.startswith(heading) else None

    def _with_stop_token(self, said: str, messages: Messages, place: int) -> str:
        """The turn up to where sampling would have stopped."""
        tokenizer = self._tokenizer
        stops = {tokenizer.decode([token], special=True) for token in tokenizer.stop_tokens} - {""}
        for found in tokenizer.special_spellings(with_tags=True).finditer(said):
            if found[0] in stops:
                return said[: found.end()]
        if said.rstrip().endswith(tuple(stops)):
            return said.rstrip()
        # GLM's turns have no end of their own, and stop at the next role's mark.
        reply = {"role": "tool" if messages[place].get("tool_calls") else "user", "content": _SLOT}
        with contextlib.suppress(UserError):
            chat = [_ASKING, {"role": "assistant", "content": _SLOT}, reply]
            following = self._render(chat, asks=True).partition(_SLOT)[2]
            if stop := next(filter(following.startswith, stops), None):
                return said + stop
        return said + tokenizer.decode([self._eos()], special=True)

    def _eos(self) -> int:
        stops = self._tokenizer.stop_tokens
        if not stops:
            raise UserError("the tokenizer has no end-of-text token, so the model cannot learn to stop; give it one")
        return self._tokenizer.eos if self._tokenizer.eos in stops else min(stops)

    def _render(self, messages: Messages, asks: bool) -> str:
        variables = self._prompting.variables | {"add_generation_prompt": asks}
        return render_chat(self._tokenizer, messages, self._prompting.template, variables)
