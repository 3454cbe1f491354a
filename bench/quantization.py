"""Measures FP8 against BF16 on random weights: their memory, and the speed of each workload.

`--quantization mxfp4` does the same for a shape that has experts.
"""

import json
from pathlib import Path

from harness.programs import BENCH, output_of
from harness.report import report
from harness.rounds import medians, program_parser


def main() -> None:
    parser = program_parser(__doc__)
    parser.add_argument("--shape", type=Path, default=BENCH / "shapes/qwen3-0.6b")
    parser.add_argument("--quantization", choices=["fp8", "mxfp4"], default="fp8")
    parser.add_argument("--workloads", default="decode1,decode8,prefill")
    parser.add_argument("--hf-overrides", default="{}", help="such as fewer layers")
    args = parser.parse_args()

    command = [args.lockstep, "bench", "engine", "--json", "--workloads", args.workloads]
    command += ["--repeats", 1, "--no-roofline"]
    command += ["-m", args.shape, "--load-format", "dummy", "--hf-overrides", args.hf_overrides]

    def measure(quantization: str) -> dict[str, float]:
        result = json.loads(output_of([*command, "--quantization", quantization]))
        rates = {name: one["tokens_per_second"] for name, one in result["workloads"].items()}
        return rates | {"bytes of weights": result["weight_bytes"]}

    def one_round() -> dict[str, float]:
        plain, quantized = measure("none"), measure(args.quantization)
        return {
            f"{args.quantization} over BF16, {name}": quantized[name] / plain[name]
            for name in plain
        }

    report(medians(one_round, args.rounds))


if __name__ == "__main__":
    main()
