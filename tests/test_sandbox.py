"""Both sandboxes, and the Python tool."""

import asyncio
import contextlib
import os
import secrets
import socket
import subprocess
import sys
import threading

import psutil
import pytest
from transformers.utils import get_json_schema

from megatron_rl.envs.python_tool import python, python_tool
from megatron_rl.errors import Outage, UserError
from megatron_rl.rewards.sandbox import Limits, fusion, open_sandbox
from megatron_rl.rewards.sandbox import bubblewrap as local
from tests.launcher import wait_until
from tests.sandbox_fusion_stand_in import StandIn

FORKS = """
import os, signal
forks = 0
try:
    while forks < 20:
        if os.fork() == 0:
            signal.pause()
        forks += 1
except BlockingIOError:
    pass
print(forks, flush=True)
"""


@pytest.fixture
def run(bubblewrap):
    def run(program, stdin="", processes=None, temp_mb=None, **limits):
        return open_sandbox(None, processes, temp_mb).run(program, stdin, Limits(**limits))

    return run


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(fusion, "_PAUSES", (0, 0))
    with StandIn() as server:
        yield server


def sleeper():
    """A program that leaves a detached process behind, and a way to find that process."""
    mark = f"100.{secrets.randbelow(10**12)}"
    program = f"import subprocess; child = subprocess.Popen(['sleep', '{mark}'], start_new_session=True)\n"
    return program, lambda: [
        each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]
    ]


def test_a_program_has_its_streams_its_status_and_our_packages(run):
    program = (
        "import os, sys, yaml; print(os.fstat(0).st_size, open('/dev/stdin').read(), file=open('/dev/stdout', 'w'))"
    )
    outcome = run(f"{program}; sys.exit('é')", "héllo\ud800")
    assert (outcome.status, outcome.stdout, outcome.stderr, outcome.exceeded) == (1, "7 héllo?\n", "é\n", None)


def test_it_reaches_no_network_files_or_variables(run, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "hidden")
    (tmp_path / "secret").write_text("hidden")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "ConnectionRefused" in run(f"import socket; socket.create_connection({listener.getsockname()})").stderr
    paths = [str(tmp_path / "secret"), __file__, "/etc/passwd"]
    outcome = run(f"import os; print([*map(os.path.exists, {paths})], 'A_SECRET' in os.environ)")
    assert outcome.stdout == "[False, False, False] False\n"


def test_only_a_small_fresh_temp_folder_is_writable(run):
    folders = ["/", "/dev", "/usr/lib", "/program", os.path.dirname(pytest.__file__), "/tmp"]
    program = f"import os; print([each for each in {folders} if not os.statvfs(each).f_flag & os.ST_RDONLY])\n"
    outcome = run(program + "for name in 'abc': open(name, 'wb').write(bytes(2**19 - 9)); print(name)", temp_mb=1)
    assert outcome.stdout.split() == ["['/tmp']", "a", "b"] and "No space left" in outcome.stderr
    assert run("import os; print(os.path.exists('a'))").stdout == "False\n"


def test_memory_time_and_output_are_limited(run):
    outcome = run("bytearray(2**24); print('fits'); bytearray(2**28)", memory_mb=128)
    assert outcome.stdout == "fits\n" and "MemoryError" in outcome.stderr
    assert run("import os, time; os.close(1); os.close(2); time.sleep(100)", seconds=0.2).exceeded == "time"
    outcome = run("while True: print('x' * 99)", output_bytes=1000)
    assert (outcome.status, outcome.exceeded, len(outcome.stdout)) == (None, "output", 1000)


def test_each_sandbox_has_its_own_limit_on_processes(run):
    program, find = sleeper()
    other = threading.Thread(target=run, args=[f"{program}child.wait()"])
    other.start()
    wait_until(find)
    assert run(FORKS, processes=5).stdout == "4\n"
    find()[0].kill()
    other.join()


def test_a_program_cannot_take_back_its_limits(run):
    assert "ValueError" in run("import resource as r; r.setrlimit(r.RLIMIT_NPROC, (99, 99))").stderr
    assert "Error" in run("import os; os.unshare(os.CLONE_NEWUSER)").stderr


@pytest.mark.skipif(not local._is_root(), reason="the limit binds every other user")
def test_a_limit_on_processes_that_does_not_bind_is_refused(bubblewrap, monkeypatch):
    monkeypatch.setattr(local, "_is_root", lambda: False)
    with pytest.raises(UserError, match="cannot limit the processes"):
        open_sandbox().check(Limits())


def test_a_program_that_kills_its_group_has_only_crashed(run):
    assert run("import os; os.kill(0, 9)").status == 128 + 9


@pytest.mark.parametrize(("rest", "seconds"), [("", 10), ("child.wait()", 0.4)])
def test_nothing_outlives_the_program(run, rest, seconds):
    program, find = sleeper()
    assert run(program + rest, seconds=seconds).exceeded == ("time" if rest else None)
    assert not find()


@pytest.mark.parametrize("victim", ["caller", "bubblewrap"])
def test_nothing_outlives_a_killed_caller_or_sandbox(bubblewrap, victim):
    program, find = sleeper()
    call = f"open_sandbox().run({program + 'child.wait()'!r}, '', Limits(100))"
    words = [sys.executable, "-c", f"from megatron_rl.rewards.sandbox import *; {call}"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as caller:
        wait_until(find)
        (caller if victim == "caller" else psutil.Process(caller.pid).children()[0]).kill()
        wait_until(lambda: not find())
        assert ("Outage: bubblewrap was ended from outside" in caller.stderr.read()) == (victim == "bubblewrap")


@pytest.mark.parametrize("cause", ["not installed", "No permissions to create a new namespace"])
def test_with_no_sandbox_nothing_runs(tmp_path, monkeypatch, cause):
    if cause != "not installed":
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {cause}' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=f"there is no sandbox.*{cause}"):
        python.check()
    with pytest.raises(Outage):
        asyncio.run(python(f"open({str(tmp_path / 'ran')!r}, 'w')"))
    assert not (tmp_path / "ran").exists()


def test_sandbox_fusion(server):
    sandbox = open_sandbox(f"{server.url}/run_code")
    outcome = sandbox.run("print(input()); exit(3)", "hi\ud800", Limits(7, 99))
    assert (outcome.status, outcome.stdout) == (3, "hi?\n")
    assert (server.requests[0]["run_timeout"], server.requests[0]["memory_limit_MB"]) == (7, 99)
    assert sandbox.run("import time; time.sleep(100)", "", Limits(0.1)).exceeded == "time"
    for size in (200, 200_000):
        assert sandbox.run(f"print('x' * {size})", "", Limits(output_bytes=100)).exceeded == "output"
    faults = [None, (504, {}), (429, {})]
    server.fault = lambda request: faults.pop()
    sandbox.check(Limits())
    assert not faults


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((500, {}), "answered 500"),
        ((200, {"status": "SandboxError", "message": "disk full"}), "disk full"),
        ((200, {"status": "Failed", "run_result": {"status": "Error"}}), "an error of its own"),
        ((200, ["hello"]), "not SandboxFusion's"),
    ],
)
def test_a_broken_server_is_an_outage(server, reply, cause):
    server.fault = lambda request: reply
    tool = python_tool(sandbox_url=server.url)
    with pytest.raises(Outage, match=cause):
        asyncio.run(tool("print(1)"))
    with pytest.raises(UserError, match=cause):
        tool.check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "seconds is 0; it must be from"),
        ({"processes": 1}, "processes is 1"),
        ({"concurrency": 0}, "concurrency is 0"),
        ({"sandbox_url": "localhost:1"}, "sandbox_url must be like"),
        ({"sandbox_url": "http://127.0.0.1:1", "temp_mb": 1}, "temp_mb goes only with bubblewrap"),
    ],
)
def test_bad_limits(options, message):
    with pytest.raises(UserError, match=message):
        python_tool(**options)


def test_the_tool_has_a_schema_and_reports_what_happened(bubblewrap):
    schema = get_json_schema(python)["function"]
    assert (schema["name"], schema["parameters"]["required"]) == ("python", ["code"])
    python.check()

    async def calls():
        tool, hasty = python_tool(max_characters=100), python_tool(seconds=0.1)
        programs = "print(6 * 7)", "6 * 7", "print('x' * 1000); 1 / 0"
        return await asyncio.gather(*map(tool, programs), hasty("while True: pass"))

    printed, silent, crashed, stopped = asyncio.run(calls())
    assert (printed, silent, stopped) == ("42", "[the program printed nothing]", "[stopped after 0.1 seconds]")
    assert "characters left out" in crashed and crashed.endswith("division by zero\n[exit status 1]")
    with pytest.raises(ValueError, match="must be text"):
        asyncio.run(python(7))


def test_the_tool_leaves_the_loop_free_and_bounds_its_calls(server):
    go_on, tool = threading.Event(), python_tool(sandbox_url=server.url, concurrency=2)
    server.fault = lambda request: go_on.wait(60) and None

    async def calls():
        tasks = [asyncio.create_task(tool(f"print({number})")) for number in range(4)]
        await asyncio.to_thread(wait_until, lambda: len(server.requests) == 2)
        tasks[3].cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await tasks.pop()
        await asyncio.sleep(0.05)
        assert len(server.requests) == 2
        go_on.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(calls()) == ["0", "1", "2"] and len(server.requests) == 3
