"""Measures the throughput of a job under JSON schemas over that of one without, on a trained model.

Each row of the plain job has the same prompt, and draws exactly as many tokens as it did under its
schema. The constrained job's time includes loading the grammar library and compiling the schemas.
"""

from typing import Any

from harness.batch_job import Row, run_job
from harness.report import report
from harness.rounds import medians, positive, program_parser


def record(**properties: Any) -> dict[str, Any]:
    fixed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | fixed


TEXT = {"type": "string"}
SHORT_TEXT = {"type": "string", "maxLength": 40}
COUNT = {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = {
    "a person": record(name=SHORT_TEXT, age=COUNT, biography=TEXT),
    "a recipe": record(title=TEXT, steps={"type": "array", "items": TEXT, "minItems": 2}),
    "a review": record(reasoning=TEXT, verdict={"enum": ["good", "bad"]}, sure={"type": "boolean"}),
    "an order": record(
        date={"type": "string", "format": "date"},
        code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
        items={"type": "array", "items": record(name=SHORT_TEXT, count=COUNT), "minItems": 1},
    ),
}


def constrained_rows(count: int) -> list[Row]:
    kinds = list(SCHEMAS.items()) * count
    return [
        {"prompt": f"Invent {kind}, number {number}, as JSON.", "json_schema": schema}
        for number, (kind, schema) in enumerate(kinds[:count])
    ]


def main() -> None:
    parser = program_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--platform", default="cpu")
    parser.add_argument("--rows", type=positive, default=64)
    parser.add_argument("--max-tokens", type=positive, default=128)
    args = parser.parse_args()

    flags = ["-m", args.model, "--platform", args.platform, "--max-tokens", args.max_tokens]
    flags += ["--chat", "--seed", 1, "--generation-config", "neutral"]
    rows = constrained_rows(args.rows)
    lengths = [
        len(row["outputs"][0]["token_ids"]) for row in run_job(args.lockstep, rows, flags).rows
    ]
    plain_rows = [
        {"prompt": row["prompt"], "max_tokens": length, "ignore_eos": True}
        for row, length in zip(rows, lengths, strict=True)
    ]

    def tokens_per_second(job: list[Row]) -> float:
        stats = run_job(args.lockstep, job, flags).stats
        if stats["generated_tokens"] != sum(lengths):
            raise SystemExit("the two jobs have drawn different numbers of tokens")
        return float(stats["generated_tokens"] / stats["run_seconds"])

    rates = medians(
        lambda: {"plain": tokens_per_second(plain_rows), "constrained": tokens_per_second(rows)},
        args.rounds,
    )
    report({"Constrained throughput over plain": rates["constrained"] / rates["plain"]})


if __name__ == "__main__":
    main()
