#include <array>
#include <cmath>

#include "base/hash.h"
#include "tensor/half.h"
#include "weights/load/loader.h"

namespace lockstep::weights {
namespace {

// What each random byte stands for. Activations keep their size through such weights.
std::array<BFloat16, 256> levels_for(const TensorPart& part) {
  const bool is_matrix = part.shape.ndim() > 1;
  const int64_t inputs = part.shape.numel() / part.shape[0];
  const float centre = is_matrix || part.name.ends_with("bias") ? 0 : 1;
  const float bound = is_matrix ? std::sqrt(3.0F / inputs) : 0.25F;
  std::array<BFloat16, 256> levels;
  for (size_t i = 0; i < levels.size(); ++i) {
    levels[i] = BFloat16(centre + bound * (static_cast<float>(i) - 127.5F) / 128);
  }
  return levels;
}

class DummySource : public WeightSource {
 public:
  explicit DummySource(const WeightTable& table) : offers_(table.tensors()) {}

  const std::vector<TensorPart>& offers() const override { return offers_; }

  TensorView read_rows(size_t offer, int64_t first, int64_t count,
                       Staging& staging) const override {
    const TensorPart& part = offers_[offer];
    const auto levels = levels_for(part);
    const uint64_t key = hash_bytes(part.name).low;
    Shape shape = part.shape;
    shape[0] = count;
    const size_t width = shape.numel() / count;
    const size_t room = (shape.numel() + sizeof(uint64_t)) * sizeof(BFloat16);
    auto* const values = reinterpret_cast<BFloat16*>(staging.take(room).data());
    for (int64_t row = 0; row < count; ++row) {
      const uint64_t row_key = hash_combine(key, first + row);
      // The last eight may spill into the next row, which then overwrites them.
      for (size_t column = 0; column < width; column += sizeof(uint64_t)) {
        const auto bytes = std::bit_cast<std::array<uint8_t, 8>>(mix_bits(row_key + column));
        BFloat16* out = values + row * width + column;
        for (const uint8_t byte : bytes) *out++ = levels[byte];
      }
    }
    return TensorView::contiguous(values, Dtype::kBF16, shape);
  }

 private:
  std::vector<TensorPart> offers_;
};

}  // namespace

std::unique_ptr<WeightSource> make_dummy_source(const WeightTable& table) {
  return std::make_unique<DummySource>(table);
}

}  // namespace lockstep::weights
