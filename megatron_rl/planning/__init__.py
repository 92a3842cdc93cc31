"""`megatron-rl plan`: a job's memory and time on GPUs that this machine need not have, and layouts that suit it."""
