#include "worker/step/sample_reader.h"

#include <algorithm>

#include "base/range.h"

namespace lockstep::worker {
namespace {

constexpr size_t kLogprobsAlignment = 256;
// More than the 20 best tokens that OpenAI's clients may ask for.
constexpr size_t kUsualLogprobs = 32;

template <typename T>
std::vector<T> read_items(std::span<const std::byte> bytes, size_t count) {
  std::vector<T> items(count);
  std::ranges::copy(bytes.first(count * sizeof(T)),
                    std::as_writable_bytes(std::span(items)).begin());
  return items;
}

}  // namespace

// A row may ask for the whole vocabulary twice: as its best tokens, and by listing it. Room for a
// launch of such rows is free only where memory is committed as it is needed.
SampleReader::Layout::Layout(const PlatformTraits& traits, int most_rows, int vocab_size)
    : rows(most_rows),
      logprobs_room(traits.commits_at_start ? size_t{2} * vocab_size + rows * kUsualLogprobs
                                            : rows * 2 * vocab_size),
      logprobs_offset(round_up(sizeof(SampleResult) * rows, kLogprobsAlignment)) {}

std::span<const SampleRow> SampleReader::next_launch(std::span<const SampleRow> rows) const {
  rows = rows.first(std::min(rows.size(), layout_.rows));
  size_t room = 0;
  for (size_t count = 0; count < rows.size(); ++count) {
    room += rows[count].logprobs_room();
    if (room > layout_.logprobs_room) return rows.first(count);
  }
  return rows;
}

SampleReader::Pending SampleReader::launch(CompiledProgram& program, const Batch& batch,
                                           std::span<const SampleRow> rows) {
  Pending pending{.rows = rows.size()};
  for (const SampleRow& row : rows) pending.logprobs += row.logprobs_room();
  const size_t bytes = pending.logprobs > 0
                           ? layout_.logprobs_offset + pending.logprobs * sizeof(TokenLogprob)
                           : rows.size() * sizeof(SampleResult);
  memory_.grow_to(bytes);
  program.launch(batch);
  if (bytes > 0) pending.download = platform_.start_download(memory_.start(), bytes);
  return pending;
}

Samples SampleReader::wait(const Pending& pending) const {
  if (!pending.download) return {};
  const std::span<const std::byte> bytes = pending.download->wait();
  Samples samples{read_items<SampleResult>(bytes, pending.rows)};
  if (pending.logprobs > 0)
    samples.logprobs =
        read_items<TokenLogprob>(bytes.subspan(layout_.logprobs_offset), pending.logprobs);
  return samples;
}

}  // namespace lockstep::worker
