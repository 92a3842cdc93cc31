"""The flags for generating on vLLM servers, and for where the reference lives."""

from typing import Any

SERVERS: dict[str, dict[str, Any]] = {
    "--rl-generator": {
        "choices": ["megatron", "vllm"],
        "default": "megatron",
        "help": "who generates: the training ranks (default), or vLLM servers",
    },
    "--rl-vllm-url": {"metavar": "URL...", "nargs": "+", "help": "those servers, such as http://127.0.0.1:8000"},
    "--rl-vllm-push": {
        "choices": ["folder", "nccl"],
        "default": "folder",
        "help": "how weights reach them: a shared folder (default), or vLLM's weight-transfer API",
    },
    "--rl-vllm-push-interval": {"metavar": "N", "type": int, "default": 1, "help": "every N steps (default: 1)"},
    "--rl-vllm-weights-dir": {"metavar": "DIR", "help": "that folder (default: the output folder)"},
    "--rl-vllm-timeout": {
        "metavar": "S",
        "type": float,
        "default": 600.0,
        "help": "seconds that a server may take to start, to load weights or to send a token (default: 600)",
    },
    "--rl-reference-url": {"metavar": "URL...", "nargs": "+", "help": "vLLM servers that hold the reference"},
    "--rl-offload-reference": {"action": "store_true", "help": "keep the reference in host memory between uses"},
}
