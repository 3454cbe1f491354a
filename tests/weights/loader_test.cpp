// Loading on several threads.

#include "weights/load/loader.h"

#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <mutex>
#include <set>
#include <thread>

#include "cpu/cpu_platform.h"
#include "platform/region.h"
#include "support/expect_error.h"
#include "tensor/half.h"
#include "weights/table/weight_io.h"

namespace lockstep::weights {
namespace {

// Random tensors, some of which end in a NaN.
class SpoiltSource : public WeightSource {
 public:
  SpoiltSource(const WeightTable& table, std::set<std::string> spoilt)
      : sound_(make_dummy_source(table)), spoilt_(std::move(spoilt)) {}

  const std::vector<TensorPart>& offers() const override { return sound_->offers(); }

  TensorView read_rows(size_t offer, int64_t first, int64_t count,
                       Staging& staging) const override {
    const TensorView rows = sound_->read_rows(offer, first, count, staging);
    const TensorPart& tensor = offers()[offer];
    if (spoilt_.contains(tensor.name) && first + count == tensor.shape[0])
      static_cast<BFloat16*>(rows.data)[rows.numel() - 1] = BFloat16(NAN);
    return rows;
  }

 private:
  std::unique_ptr<WeightSource> sound_;
  std::set<std::string> spoilt_;
};

// Matrices that are large enough to keep several loaders busy, and whose shares begin inside a
// panel.
class LoadingRank {
 public:
  LoadingRank(int threads, Quantization quantization)
      : platform_(cpu::make_platform({.threads = threads})),
        memory_(*platform_, MemoryTag::kWeights, 64 << 20),
        table_(*platform_, Precision("bfloat16", quantization), memory_.start()) {
    for (int layer = 0; layer < 3; ++layer)
      table_.declare({name(layer), {4000, 1030}, {{7, 0}, {3993, 1030}}});
    memory_.grow_to(table_.bytes());
  }

  static std::string name(int layer) {
    return "model.layers." + std::to_string(layer) + ".mlp.up_proj.weight";
  }

  /// Returns the weights' memory.
  std::vector<std::byte> load(std::set<std::string> spoilt = {}) {
    WeightIo io(*platform_, table_);
    read_weights(table_, SpoiltSource(table_, std::move(spoilt)), *platform_, &io, [] {});
    return contents();
  }

  /// Each loader writes its own columns of the first matrix's first rows.
  std::vector<std::byte> write_columns(int loaders) {
    constexpr int64_t kRows = 200;
    const Box rows = table_.parts()[0].box.narrow(0, 0, kRows);
    Staging staging;
    const auto source = make_dummy_source(table_);
    const TensorView values = source->read_rows(0, rows.offset[0], kRows, staging);
    const int64_t width = rows.extent[1] / loaders;
    WeightIo io(*platform_, table_);
    std::atomic<int64_t> next = 0;
    platform_->run_loaders([&] {
      const int64_t first = next.fetch_add(width);
      io.write(0, rows.narrow(1, first, width), values.narrow(1, first, width));
    });
    return contents();
  }

  std::vector<uint64_t> fingerprints(int readers, std::set<std::string> spoilt = {}) {
    const SpoiltSource source(table_, std::move(spoilt));
    std::vector<uint64_t> sums(table_.parts().size());
    for (int reader = 0; reader < readers; ++reader) {
      const auto share = fingerprint_share(table_, source, *platform_, reader, readers, [] {});
      std::ranges::transform(sums, share, sums.begin(), std::plus());
    }
    return sums;
  }

 private:
  std::vector<std::byte> contents() {
    std::vector<std::byte> bytes(table_.bytes());
    platform_->download(bytes, memory_.start());
    return bytes;
  }

  std::unique_ptr<Platform> platform_;
  Region memory_;
  WeightTable table_;
};

TEST(Loader, EachThreadOfTheCpuPlatformIsOne) {
  std::mutex mutex;
  std::set<std::thread::id> threads;
  cpu::make_platform({.threads = 3})->run_loaders([&] {
    const std::scoped_lock lock(mutex);
    threads.insert(std::this_thread::get_id());
  });
  EXPECT_EQ(threads.size(), 3);
}

TEST(Loader, TwoThreadsCanShareTheRowsOfAnInt8Matrix) {
  const std::vector<std::byte> alone = LoadingRank(1, Quantization::kInt8).write_columns(1);
  EXPECT_LT(std::ranges::count(alone, std::byte{0}), alone.size() - 100'000);
  EXPECT_TRUE(LoadingRank(2, Quantization::kInt8).write_columns(2) == alone);
}

TEST(Loader, ThreeThreadsWriteTheBytesThatOneDoes) {
  for (const Quantization quantization : {Quantization::kNone, Quantization::kInt8}) {
    const std::vector<std::byte> alone = LoadingRank(1, quantization).load();
    EXPECT_LT(std::ranges::count(alone, std::byte{0}), alone.size() / 10);
    EXPECT_TRUE(LoadingRank(3, quantization).load() == alone);
  }
}

TEST(Loader, AnyNumberOfReadersFindTheSameFingerprints) {
  LoadingRank rank(2, Quantization::kNone);
  const std::vector<uint64_t> alone = rank.fingerprints(1);
  for (const int readers : {2, 7}) EXPECT_EQ(rank.fingerprints(readers), alone);
  EXPECT_THAT(rank.fingerprints(2, {LoadingRank::name(1)}),
              testing::ElementsAre(alone[0], testing::Ne(alone[1]), alone[2]));
}

TEST(Loader, NamesTheFirstBadTensorAndCanLoadAgain) {
  LoadingRank rank(3, Quantization::kNone);
  EXPECT_ERROR(rank.load({LoadingRank::name(0), LoadingRank::name(1), LoadingRank::name(2)}),
               ModelError, LoadingRank::name(0) + " holds NaN");
  EXPECT_TRUE(rank.load() == LoadingRank(1, Quantization::kNone).load());
}

}  // namespace
}  // namespace lockstep::weights
