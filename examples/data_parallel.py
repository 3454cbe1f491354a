"""Offline data-parallel generation: each process leads one replica, with its share of the prompts.

    torchrun --nproc-per-node 2 examples/data_parallel.py --tp 2 "The capital of France is" "1, 2,"

A mixture of experts spreads its experts over the ranks of all replicas. On eight, in pairs:

    torchrun --nproc-per-node 2 examples/data_parallel.py --tp 4 --etp 2 \\
        --model deepseek-ai/DeepSeek-V2-Lite-Chat

A script that starts its own processes sets the same four variables, with a free port.
"""

import argparse
import json
import os
import sys

from lockstep import LLM, SamplingParams

PROMPTS = ["Hello, my name is", "The capital of France is", "The future of AI is"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model")
    parser.add_argument("--tp", type=int, default=1, help="ranks in each replica")
    parser.add_argument("--etp", type=int, default=1, help="ranks that share each expert")
    parser.add_argument("--enforce-eager", action="store_true", help="launch op by op")
    args = parser.parse_args()

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ["VLLM_DP_RANK"] = str(rank)
    os.environ["VLLM_DP_SIZE"] = str(size)
    os.environ["VLLM_DP_MASTER_IP"] = os.environ["MASTER_ADDR"]
    os.environ["VLLM_DP_MASTER_PORT"] = os.environ["MASTER_PORT"]

    # Shares may be uneven or empty. With a seed, the text is the same for any number of replicas.
    own = args.prompts[rank::size]
    params = SamplingParams(temperature=0.8, top_p=0.95, seed=0)
    with LLM(
        args.model,
        tensor_parallel_size=args.tp,
        expert_tensor_parallel_size=args.etp,
        enforce_eager=args.enforce_eager,
    ) as llm:
        for output in llm.generate(own, params, use_tqdm=rank == 0):
            row = {"rank": rank, "prompt": output.prompt, "text": output.outputs[0].text}
            sys.stdout.write(json.dumps(row) + "\n")  # One write, so that ranks' lines stay whole.


if __name__ == "__main__":
    main()
