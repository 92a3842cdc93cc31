"""The first program inside bubblewrap. It gives up root, sets the limits, and becomes the model's program.

It runs from its source text, and so imports nothing from this package.
"""

import os
import resource
import sys

_OPEN_FILES = 256


def main() -> None:
    started, user, processes, memory_bytes, file_bytes = map(int, sys.argv[1:6])
    command = sys.argv[6:]
    os.setsid()  # so that a signal to the program's process group does not reach bubblewrap
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # if the machine runs out of memory, the program is killed first
    if user:
        for stream in (1, 2):
            os.fchmod(stream, 0o666)  # for a program that opens /dev/stdout
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
        # Processes are counted by user namespace. With no ids mapped, no further one can be made inside it.
        os.unshare(os.CLONE_NEWUSER)
    for kind, limit in (
        (resource.RLIMIT_NPROC, processes),
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_FSIZE, file_bytes),
        (resource.RLIMIT_NOFILE, _OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        _, hard = resource.getrlimit(kind)
        lowest = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (lowest, lowest))
    if not os.access(command[0], os.X_OK):
        sys.exit(f"user {user} may not run {command[0]}")
    os.write(started, b"!")  # this fails if the caller was killed before bubblewrap began to watch it
    os.close(started)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
