#include "program/batch_writer.h"

#include <algorithm>
#include <cstring>

#include "kernels/product.h"

namespace lockstep::gpu {
namespace {

class BatchWriter {
 public:
  BatchWriter(const BatchNeeds& needs, const Batch& batch, const std::byte* address)
      : needs_(needs),
        batch_(batch),
        address_(address),
        bytes_(sizeof(DeviceBatch) + needs.attentions.size() * sizeof(AttentionWork)) {}

  std::vector<std::byte> write(const Extent& extent, uint32_t number) && {
    DeviceBatch out{.inputs = row_set(static_cast<int>(batch_.rows())),
                    .outputs = row_set(static_cast<int>(batch_.output_rows.size())),
                    .number = number,
                    .block_table = put(batch_.block_table),
                    .output_rows = put(batch_.output_rows)};
    batch_.samples.empty() ? describe_tokens(out) : describe_samples(out);
    if (!needs_.adapters.empty()) describe_adapters(out, kTiles[adapter_tile(extent)].rows);
    std::memcpy(bytes_.data(), &out, sizeof out);

    for (size_t i = 0; i < needs_.attentions.size(); ++i) {
      const AttentionPlan plan(needs_.attentions[i], batch_);
      const AttentionWork work{static_cast<int32_t>(plan.items.size()),
                               put(plan.items),
                               put(plan.members),
                               put(plan.first_partials),
                               static_cast<int32_t>(plan.split_rows.size()),
                               put(plan.split_rows)};
      std::memcpy(&bytes_[sizeof out + i * sizeof work], &work, sizeof work);
    }
    return std::move(bytes_);
  }

 private:
  // Returns where the items will be on the device, or null if there are none.
  template <typename Items>
  const typename Items::value_type* put(const Items& items) {
    if (items.empty()) return nullptr;
    const size_t offset = round_up(bytes_.size(), 16);
    const std::span<const std::byte> more = std::as_bytes(std::span(items));
    bytes_.resize(offset);
    bytes_.insert(bytes_.end(), more.begin(), more.end());
    return reinterpret_cast<const typename Items::value_type*>(address_ + offset);
  }

  RowSet row_set(int rows) const { return {{0, rows}, own_share(rows, needs_.ranks, needs_.rank)}; }

  void describe_tokens(DeviceBatch& out) {
    std::vector<int32_t> positions(batch_.tokens.size());
    for (const Chunk& chunk : batch_.chunks) {
      for (int32_t i = 0; i < chunk.rows; ++i) positions[chunk.first_row + i] = chunk.position + i;
    }
    out.tokens = put(batch_.tokens);
    out.positions = put(positions);
    out.source_rows = put(batch_.source_rows);
    if (needs_.has_full_cache) out.kv_blocks = put(written_blocks(&Chunk::table_offset));
    if (needs_.has_window_cache)
      out.window_blocks = put(written_blocks(&Chunk::window_table_offset));
    if (needs_.has_states) out.recurrences = describe_recurrences();
  }

  std::vector<int32_t> written_blocks(int32_t Chunk::* table) const {
    std::vector<int32_t> blocks(batch_.tokens.size());
    for (const Chunk& chunk : batch_.chunks) {
      for (int32_t i = 0; i < chunk.rows; ++i) {
        blocks[chunk.first_row + i] =
            batch_.block_table[chunk.*table + (chunk.position + i) / kBlockTokens];
      }
    }
    return blocks;
  }

  Recurrences describe_recurrences() {
    std::vector<Chunk> chunks(batch_.chunks.begin(), batch_.chunks.end());
    std::ranges::stable_sort(chunks, std::greater(), &Chunk::rows);
    std::vector<Segment> segments;
    for (int32_t i = 0; i < std::ssize(chunks); ++i) {
      for (int32_t done = 0; done < chunks[i].rows; done += Segment::kRows) {
        segments.push_back(
            {{chunks[i].first_row + done, lesser(chunks[i].rows - done, Segment::kRows)}, i});
      }
    }
    return {static_cast<int32_t>(chunks.size()), static_cast<int32_t>(segments.size()), put(chunks),
            put(segments)};
  }

  void describe_samples(DeviceBatch& out) {
    std::vector<int32_t> sources;
    sources.reserve(batch_.samples.size());
    for (const SampleRow& row : batch_.samples) sources.push_back(row.source_row);
    std::vector<int64_t> rooms = {0};
    for (const SampleRow& row : batch_.samples.subspan(out.inputs.own.first, out.inputs.own.count))
      rooms.push_back(rooms.back() + row.logprobs_room());
    out.source_rows = put(sources);
    out.samples = put(batch_.samples);
    out.rooms = put(rooms);
    out.adjustments = put(batch_.adjustments);
    out.listed_tokens = put(batch_.listed_tokens);
    describe_masks(out);
  }

  void describe_masks(DeviceBatch& out) {
    int32_t end = 0;
    for (const SampleRow& row :
         batch_.samples.subspan(out.inputs.own.first, out.inputs.own.count)) {
      if (row.mask_words == 0) continue;
      if (end == 0) out.first_mask_word = row.first_mask_word;
      end = row.first_mask_word + row.mask_words;
    }
    out.masks = put(batch_.masks.first(end).subspan(out.first_mask_word));
  }

  void describe_adapters(DeviceBatch& out, int tile_rows) {
    std::vector<int32_t> of_inputs(batch_.tokens.size(), kNoAdapter);
    for (const Chunk& chunk : batch_.chunks)
      std::fill_n(of_inputs.begin() + chunk.first_row, chunk.rows, chunk.adapter);
    for (const SampleRow& row : batch_.samples) of_inputs.push_back(row.adapter);
    std::vector<int32_t> of_outputs;
    of_outputs.reserve(batch_.output_rows.size());
    for (const int32_t row : batch_.output_rows) of_outputs.push_back(of_inputs[row]);
    out.inputs.adapted = list_jobs(of_inputs, tile_rows);
    out.outputs.adapted = list_jobs(of_outputs, tile_rows);
  }

  RowJobs list_jobs(const std::vector<int32_t>& adapter_of_row, int tile_rows) {
    std::vector<int32_t> rows;
    std::vector<RowJob> jobs;
    for (int32_t factor = 0; factor < std::ssize(needs_.adapters); ++factor) {
      for (int32_t row = 0; row < std::ssize(adapter_of_row); ++row) {
        if (adapter_of_row[row] != needs_.adapters[factor]) continue;
        if (jobs.empty() || jobs.back().factor != factor || jobs.back().entries.count == tile_rows)
          jobs.push_back({factor, {static_cast<int32_t>(rows.size()), 0}});
        ++jobs.back().entries.count;
        rows.push_back(row);
      }
    }
    return {static_cast<uint32_t>(jobs.size()), put(jobs), put(rows)};
  }

  const BatchNeeds& needs_;
  const Batch& batch_;
  const std::byte* address_;
  std::vector<std::byte> bytes_;
};

}  // namespace

std::vector<std::byte> write_batch(const BatchNeeds& needs, const Batch& batch,
                                   const Extent& extent, uint32_t number,
                                   const std::byte* address) {
  return BatchWriter(needs, batch, address).write(extent, number);
}

}  // namespace lockstep::gpu
