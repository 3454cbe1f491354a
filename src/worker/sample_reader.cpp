#include "worker/sample_reader.h"

namespace lockstep::worker {

// A row may ask for the whole vocabulary twice: as its best tokens, and by listing it.
SampleReader::SampleReader(Platform& platform, int max_rows, int vocab_size)
    : platform_(platform),
      results_(platform, MemoryTag::kScratch, sizeof(SampleResult) * max_rows),
      logprobs_(platform, MemoryTag::kScratch, sizeof(TokenLogprob) * max_rows * 2 * vocab_size) {}

Samples SampleReader::run(Executable& program, const Batch& batch,
                          std::span<const SampleRow> rows) {
  size_t room = 0;
  for (const SampleRow& row : rows) room += row.logprobs_room();
  results_.grow_to(rows.size() * sizeof(SampleResult));
  logprobs_.grow_to(room * sizeof(TokenLogprob));
  program.launch(batch);

  Samples samples{std::vector<SampleResult>(rows.size()), std::vector<TokenLogprob>(room)};
  platform_.download(std::as_writable_bytes(std::span(samples.results)), results_.start());
  if (room > 0)
    platform_.download(std::as_writable_bytes(std::span(samples.logprobs)), logprobs_.start());
  return samples;
}

void SampleReader::decommit() {
  results_.decommit();
  logprobs_.decommit();
}

}  // namespace lockstep::worker
