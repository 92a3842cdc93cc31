"""Pushing exports to the Hugging Face Hub: one folder now, or a run's in the background."""

import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from megatron_rl.errors import UserError
from megatron_rl.storage.files import write_atomically

_STALE = [
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*", "adapter_model.*", "adapter_config.json"),
    *("config.json", "generation_config.json", "chat_template.*", "additional_chat_templates/*"),
]
"""An earlier push's files that transformers would read in place of the new ones, or on top of them."""
_PUSHED = "pushed.txt"
_POLL_SECONDS, _SECONDS_AFTER_A_SIGNAL = 0.05, 20
_SECONDS_FOR_A_CHECK, _SECONDS_FOR_A_PUSH, _SLOWEST_BYTES_A_SECOND = 60, 600, 2 * 10**6


def push(folder: Path, repository: str, message: str) -> str:
    """Gives the repository's address. A new one is private."""
    try:
        api = huggingface_hub.HfApi()
        url = api.create_repo(repository, private=True, exist_ok=True)
        api.upload_folder(repo_id=url.repo_id, folder_path=folder, commit_message=message, delete_patterns=_STALE)
    except Exception as error:  # the Hub's client passes on its HTTP library's errors
        raise UserError(
            f"could not push to {repository} ({error!s:.300}); "
            f"check `hf auth login`, then run: hf upload {repository} {folder}"
        ) from error
    return str(url)


def check_name_and_token(repository: str) -> None:
    """Sends nothing."""
    try:
        validate_repo_id(repository)
    except ValueError:
        raise UserError(f"{repository!r} is no name for a repository on the Hub; write it as owner/name") from None
    check_token(repository)


def check_token(repository: str) -> None:
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        raise UserError(f"HF_HUB_OFFLINE is set, so nothing can be pushed to {repository}; unset it")
    if not huggingface_hub.get_token():
        raise UserError(f"there is no token to push to {repository} with; run `hf auth login`, or export HF_TOKEN")


def check_access(repository: str, warn: Callable[[str], None]) -> None:
    """Creates the repository unless it exists, and refuses one that the token cannot write to."""

    def ask() -> None:
        api = huggingface_hub.HfApi()
        api.auth_check(api.create_repo(repository, private=True, exist_ok=True).repo_id, write=True)

    try:
        _within(_SECONDS_FOR_A_CHECK, ask)
    except Exception as error:  # the Hub's client passes on its HTTP library's errors
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (400, 401, 402, 403, 422):
            raise UserError(
                f"the Hub answered {status} for {repository}; check the name, and that the token may write there"
            ) from error
        warn(f"cannot tell whether the Hub takes pushes to {repository} ({error!s:.200}); each export will try")


def _within(seconds: float, work: Callable[[], object], if_late: Callable[[], None] = lambda: None) -> None:
    """The Hub's client has no timeout, and a silent server must not hold a job's GPUs.

    The work is left behind. `if_late` is called if it succeeds after all.
    """
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    if not wait([future], seconds).done:
        future.add_done_callback(lambda done: None if done.exception() else if_late())
        raise TimeoutError(f"not done within {seconds:.0f} s")
    future.result()


class Pushes:
    """A thread pushes a run's exports in order. The run's folder records the last one that arrived."""

    def __init__(
        self,
        repository: str,
        output_dir: Path,
        warn: Callable[[str], None],
        beat: Callable[[], None],
        must_stop: Callable[[], bool],
    ) -> None:
        """Begins with the latest export, if an earlier attempt ended before it was pushed."""
        self._repository, self._output_dir = repository, output_dir
        self._warn, self._beat, self._must_stop = warn, beat, must_stop
        self._unfinished: deque[Path] = deque()
        self._queue: queue.SimpleQueue[Path] = queue.SimpleQueue()
        self._recording = threading.Lock()
        disable_progress_bars()
        threading.Thread(target=self._work, name="push", daemon=True).start()
        self._catch_up()

    def add(self, folder: Path) -> None:
        self._unfinished.append(folder)
        self._queue.put(folder)

    def wait(self, but_for: int = 0, seconds_after_a_signal: float = 0) -> bool:
        """Until all but the last `but_for` are done with. False if a signal came first."""
        deadline = time.monotonic() + seconds_after_a_signal
        while len(self._unfinished) > but_for:
            if not self._must_stop():
                deadline = time.monotonic() + seconds_after_a_signal
            elif time.monotonic() >= deadline:
                return False
            self._beat()
            time.sleep(_POLL_SECONDS)
        return True

    def finish(self) -> None:
        """If the latest export failed to arrive, it is tried once more. A job that is being ended cannot wait long."""
        if self.wait(0, _SECONDS_AFTER_A_SIGNAL) and not self._must_stop():
            self._catch_up()
            self.wait(0, _SECONDS_AFTER_A_SIGNAL)
        if folder := self._unpushed():
            self._warn(f"{folder} has not reached {self._repository}; the same command pushes it")

    def _catch_up(self) -> None:
        if folder := self._unpushed():
            self.add(folder)

    def _after_a_late_push(self, folder: Path) -> None:
        """It may have overwritten a later one, which is then pushed again."""
        with self._recording:
            write_atomically(self._output_dir / _PUSHED, [self._line(folder)])
            self._catch_up()

    def _unpushed(self) -> Path | None:
        latest, record = max(self._output_dir.glob("hf/iter_" + "[0-9]" * 7), default=None), self._output_dir / _PUSHED
        return None if latest is None or (record.is_file() and record.read_text() == self._line(latest)) else latest

    def _line(self, folder: Path) -> str:
        """With the time of writing, since a run that continues from an earlier step writes that export anew."""
        written = max((file.stat().st_mtime_ns for file in folder.glob("*config.json")), default=0)
        return f"{self._repository} {folder.name} {written}\n"

    def _work(self) -> None:
        while folder := self._queue.get():
            try:
                size = sum(file.stat().st_size for file in folder.iterdir())
                work = functools.partial(push, folder, self._repository, f"Export {folder.name} from megatron_rl")
                seconds = _SECONDS_FOR_A_PUSH + size / _SLOWEST_BYTES_A_SECOND
                _within(seconds, work, functools.partial(self._after_a_late_push, folder))
                with self._recording:
                    write_atomically(self._output_dir / _PUSHED, [self._line(folder)])
            except UserError as error:
                self._warn(str(error))
            except OSError as error:
                self._warn(f"could not push {folder} to {self._repository} ({error})")
            finally:
                self._unfinished.popleft()
