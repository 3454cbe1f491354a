#include "weights/load/loader.h"

#include <atomic>
#include <exception>

#include "base/error.h"
#include "base/hash.h"
#include "base/range.h"
#include "tensor/quantizer.h"
#include "weights/table/inspection.h"

namespace lockstep::weights {
namespace {

// Consecutive slabs for one loader.
using Run = std::vector<Copy>;

// Several huge pages: two threads that fault on the same one would both clear it.
constexpr int64_t kRunElements = 1 << 22;

// A need goes whole to the sharer in whose share of the elements its middle lies, since the pieces
// of a quantised cell must meet in one process.
std::vector<int> choose_writers(std::span<const TensorPart> needs, int sharers) {
  int64_t total = 1;
  for (const TensorPart& need : needs) total += need.box.numel();
  std::vector<int> writers;
  int64_t before = 0;
  for (const TensorPart& need : needs) {
    writers.push_back(static_cast<int>((before + need.box.numel() / 2) * sharers / total));
    before += need.box.numel();
  }
  return writers;
}

std::vector<Run> plan_runs(const WeightTable& table, std::span<const TensorPart> needs,
                           const WeightSource& source, Portion portion = {}) {
  const CopyPlan plan = plan_copies(needs, source.offers());
  if (!plan.incomplete.empty()) {
    const size_t others = plan.incomplete.size() - 1;
    fail<ModelError>("the checkpoint lacks {}{}", needs[plan.incomplete.front()].name,
                     others > 0 ? fmt::format(" and {} more of the model's tensors", others) : "");
  }
  std::vector<Run> runs;
  int64_t room = 0;
  const std::vector<int> writers = choose_writers(needs, portion.sharers);
  for (const Copy& copy : plan.copies) {
    if (writers[copy.need] != portion.place) continue;
    const bool is_coded =
        source.coding(copy.offer) != Coding::kNone ||
        table.coding(needs[copy.need].name, needs[copy.need].shape) != Coding::kNone;
    for (const Box& box : cut_into_slabs(copy.box, /*is_on_device=*/false, is_coded)) {
      if (room <= 0) {
        runs.emplace_back();
        room = kRunElements;
      }
      runs.back().push_back({.need = copy.need, .offer = copy.offer, .box = box});
      room -= box.numel();
    }
  }
  return runs;
}

void check_finite(bool is_finite, const TensorPart& need) {
  if (!is_finite) fail<ModelError>("{} holds NaN or infinity", need.name);
}

void load_slab(const WeightTable& table, const WeightSource& source, const Copy& slab,
               Staging& staging, WeightIo* io) {
  const TensorPart& need = table.parts()[slab.need];
  const Box& box = slab.box;
  const Coding coding = source.coding(slab.offer);
  const int64_t lead = box.offset[0] % block_rows(coding);
  const Box rows = Box::whole(need.shape).narrow(0, box.offset[0] - lead, lead + box.extent[0]);
  if (coding != Coding::kNone) {
    const CodedValues coded =
        source.read_codes(slab.offer, rows.offset[0], rows.extent[0], staging);
    check_finite(is_finite(coded), need);
    if (io != nullptr) io->write_codes(slab.need, rows, coded);
    return;
  }
  const TensorView values = slice(
      source.read_rows(slab.offer, rows.offset[0], rows.extent[0], staging), box.relative_to(rows));
  const Dtype dtype = table.rounded_dtype(need.name, need.shape);
  check_finite(inspect(values, box.offset, dtype, false).is_finite, need);
  if (io != nullptr) io->write(slab.need, box, values);
}

void for_each_slab(std::span<const Run> runs, Platform& platform,
                   const std::function<void(const Copy&, Staging&)>& visit) {
  std::vector<std::exception_ptr> errors(runs.size());
  std::atomic<size_t> next = 0;
  platform.run_loaders([&] {
    Staging staging;
    for (size_t i = next++; i < runs.size(); i = next++) {
      try {
        for (const Copy& slab : runs[i]) visit(slab, staging);
      } catch (...) {
        errors[i] = std::current_exception();
        next = runs.size();
      }
    }
  });
  // All earlier runs have ended, so which error is reported doesn't depend on the threads.
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace

std::vector<Box> cut_into_slabs(const Box& box, bool is_on_device, bool is_coded) {
  const int64_t elements = is_on_device ? 1 << 23 : 1 << 18;
  const int64_t multiple = is_coded ? kCellSide : 64;  // Whole panels, for two threads at least.
  std::vector<Box> slabs;
  if (box.numel() == 0) return slabs;
  const int64_t rows = box.extent[0];
  const int64_t step = round_up(ceil_div(elements, box.numel() / rows), multiple);
  for (int64_t row = is_coded ? -(box.offset[0] % kCellSide) : 0; row < rows; row += step)
    slabs.push_back(*intersect(box, box.narrow(0, row, step)));
  return slabs;
}

std::vector<uint64_t> fingerprint_share(const WeightTable& table, const WeightSource& source,
                                        Platform& platform, int reader, int readers,
                                        const std::function<void()>& poll) {
  const std::vector<TensorPart> tensors = table.tensors();
  const std::vector<Run> all = plan_runs(table, tensors, source);
  const size_t first = all.size() * reader / readers;
  const auto own = std::span(all).subspan(first, all.size() * (reader + 1) / readers - first);
  std::vector<std::atomic<uint64_t>> sums(tensors.size());
  for_each_slab(own, platform, [&](const Copy& slab, Staging& staging) {
    poll();
    const auto& [offset, extent] = slab.box;
    if (source.coding(slab.offer) != Coding::kNone) {
      const CodedValues coded = source.read_codes(slab.offer, offset[0], extent[0], staging);
      sums[slab.need] += hash_rows(coded.codes, hash_rows(coded.scales, offset[0]));
      return;
    }
    const TensorPart& tensor = tensors[slab.need];
    const TensorView rows = source.read_rows(slab.offer, offset[0], extent[0], staging);
    const Dtype dtype = table.stored_dtype(tensor.name, tensor.shape);
    sums[slab.need] += inspect(rows, offset, dtype, true).fingerprint;
  });
  return {sums.begin(), sums.end()};
}

void read_weights(const WeightTable& table, const WeightSource& source, Platform& platform,
                  WeightIo* io, const std::function<void()>& poll, Portion portion) {
  for_each_slab(plan_runs(table, table.covers(), source, portion), platform,
                [&](const Copy& slab, Staging& staging) {
                  poll();
                  load_slab(table, source, slab, staging, io);
                });
}

}  // namespace lockstep::weights
