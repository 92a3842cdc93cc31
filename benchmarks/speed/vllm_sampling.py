"""Sampling with log-probs by vLLM's offline engine, in one process. The job's options are more engine arguments."""

import os
import statistics

from benchmarks.speed.job import Job, end_turn


def main() -> None:
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CPU_KVCACHE_SPACE="2",
        VLLM_CPU_OMP_THREADS_BIND="nobind",  # or it keeps a core back for a server
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
    from vllm import LLM, SamplingParams

    job = Job.given()
    engine = LLM(job.model, dtype="float32", max_model_len=1024, enable_prefix_caching=True, **job.options)
    sampling = SamplingParams(n=job.group, max_tokens=job.new_tokens, logprobs=0, detokenize=False)
    end_turn()
    while True:
        engine.reset_prefix_cache()  # as after every weight update
        results = engine.chat(job.chats, sampling, use_tqdm=False)
        lengths = [len(output.logprobs) for result in results for output in result.outputs]
        end_turn(**{"rl/length_mean": statistics.fmean(lengths)})


if __name__ == "__main__":
    main()
