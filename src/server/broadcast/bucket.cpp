#include "server/broadcast/bucket.h"

#include <algorithm>

#include "base/error.h"
#include "fields/request_fields.h"

namespace lockstep::server {
namespace {

Dtype parse_weight_dtype(const Json& given) {
  std::string_view name = given.as_string();
  if (name.starts_with("torch.")) name.remove_prefix(name.find('.') + 1);
  for (const Dtype dtype : {Dtype::kBF16, Dtype::kF16, Dtype::kF32, Dtype::kF64, Dtype::kF8}) {
    if (to_string(dtype) == name) return dtype;
  }
  fail<InvalidArgument>(
      "its dtype is {}; it must be bfloat16, float16, float32, float64 or float8_e4m3fn",
      given.excerpt());
}

Shape parse_weight_shape(const Json& given, Dtype dtype) {
  std::vector<int64_t> extents;
  auto bytes = static_cast<double>(size_of(dtype));
  for (const Json& extent : given.as_array()) {
    if (extent.as_int() < 1) fail<InvalidArgument>("its shape is {}", given.excerpt());
    bytes *= static_cast<double>(extents.emplace_back(extent.as_int()));
  }
  if (bytes > Bucket::kMaxBytes)
    fail<InvalidArgument>("it has {:.0f} bytes; the limit is {}", bytes, Bucket::kMaxBytes);
  return Shape(extents);
}

void check_flat(std::span<const Bucket::Tensor> tensors) {
  int64_t offset = 0;
  for (const Bucket::Tensor& tensor : tensors) {
    if (offset % size_of(tensor.dtype) != 0)
      fail<InvalidArgument>("{} is not aligned in the flattened bucket", tensor.name);
    offset += tensor.bytes();
    if (offset > Bucket::kMaxBytes)
      fail<InvalidArgument>("a flattened bucket may have at most {} bytes", Bucket::kMaxBytes);
  }
}

}  // namespace

Bucket::Bucket(const Json& names, const Json& dtypes, const Json& shapes, bool as_one_broadcast)
    : is_flat(as_one_broadcast) {
  const size_t count = names.as_array().size();
  if (dtypes.as_array().size() != count || shapes.as_array().size() != count) {
    fail<InvalidArgument>("there are {} names, {} dtypes and {} shapes", count,
                          dtypes.as_array().size(), shapes.as_array().size());
  }
  for (size_t i = 0; i < count; ++i) {
    Tensor& tensor = tensors.emplace_back();
    tensor.name = names.as_array()[i].as_string();
    under_key(tensor.name, [&] {
      tensor.dtype = parse_weight_dtype(dtypes.as_array()[i]);
      tensor.shape = parse_weight_shape(shapes.as_array()[i], tensor.dtype);
    });
  }
  if (is_flat) check_flat(tensors);
}

std::vector<NamedTensor> Bucket::outline() const {
  static constexpr double kScalar = 0;
  std::vector<NamedTensor> shards;
  shards.reserve(tensors.size());
  for (const auto& [name, dtype, shape] : tensors) {
    Shape empty = shape;
    if (empty.ndim() > 0) empty[0] = 0;
    shards.push_back({name, TensorView::contiguous(&kScalar, dtype, empty),
                      NamedTensor::Shard{shape, Shape::filled(shape.ndim(), 0)}});
  }
  return shards;
}

}  // namespace lockstep::server
