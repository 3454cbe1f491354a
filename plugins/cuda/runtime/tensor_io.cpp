#include "runtime/tensor_io.h"

#include <lockstep/plugin/host_ops.h>

#include "kernels/tensors.h"

namespace lockstep::gpu {
namespace {

// Larger tensors cross in pieces, so that an update needs little memory beside the weights.
constexpr size_t kStagingBytes = 8 << 20;

std::span<std::byte> bytes_of(const TensorView& view) {
  return {static_cast<std::byte*>(view.data), view.nbytes()};
}

// The bytes between a view's lowest element and its highest.
std::span<std::byte> extent_of(const TensorView& view) {
  int64_t low = 0;
  int64_t high = 0;
  for (int axis = 0; axis < view.ndim(); ++axis)
    (view.strides[axis] < 0 ? low : high) += view.strides[axis] * (view.shape[axis] - 1);
  const auto size = static_cast<int64_t>(size_of(view.dtype));
  return {static_cast<std::byte*>(view.data) + low * size,
          static_cast<size_t>((high - low + 1) * size)};
}

size_t staged_bytes(const TensorView& view) {
  return round_up(view.device.is_host() ? view.nbytes() : extent_of(view).size(), kAlignment);
}

}  // namespace

bool TensorIo::is_here(const TensorView& view) const {
  return view.device.type == Device::kCuda && view.device.index == device().index;
}

TensorView TensorIo::view_of(const void* data, Dtype dtype, const Shape& shape) const {
  TensorView view = TensorView::contiguous(data, dtype, shape);
  view.device = device();
  return view;
}

std::byte* TensorIo::staging(size_t bytes) {
  if (!staging_ || staging_->capacity() < bytes) {
    staging_.reset();
    staging_ = Mapping::allocate(stream_, greater(bytes, kStagingBytes));
  }
  return staging_->data();
}

// Kernels read only their own device, since access to a peer's may not be allowed.
TensorView TensorIo::bring(const TensorView& view, std::byte* place) {
  if (!view.device.is_host()) {
    const std::span<std::byte> extent = extent_of(view);
    stream_->driver().copy(place, extent.data(), extent.size());
    return {place + (static_cast<std::byte*>(view.data) - extent.data()), view.dtype, view.shape,
            view.strides, device()};
  }
  if (view.is_contiguous()) {
    stream_->upload(place, bytes_of(view));
  } else {
    std::vector<std::byte> packed(view.nbytes());
    host_ops::copy(view, TensorView::contiguous(packed.data(), view.dtype, view.shape));
    stream_->upload(place, packed);
  }
  return view_of(place, view.dtype, view.shape);
}

void TensorIo::copy(const TensorView& from, const TensorView& to, bool rounds) {
  if (from.numel() == 0) return;
  if (from.device.is_host() && to.device.is_host()) return host_ops::copy(from, to);
  if (!to.device.is_host() && !is_here(to)) {
    throw InvalidArgument("a result cannot go to " + to_string(to.device) + " from " +
                          to_string(device()));
  }
  const size_t in_bytes = is_here(from) ? 0 : staged_bytes(from);
  const size_t out_bytes = is_here(to) ? 0 : staged_bytes(to);
  if (in_bytes + out_bytes > kStagingBytes) {
    int axis = 0;
    while (from.shape[axis] == 1) ++axis;
    const int64_t half = from.shape[axis] / 2;
    const int64_t rest = from.shape[axis] - half;
    copy(from.narrow(axis, 0, half), to.narrow(axis, 0, half), rounds);
    return copy(from.narrow(axis, half, rest), to.narrow(axis, half, rest), rounds);
  }

  std::byte* place = in_bytes + out_bytes > 0 ? staging(in_bytes + out_bytes) : nullptr;
  const TensorView near = in_bytes > 0 ? bring(from, place) : from;
  const TensorView result = out_bytes > 0 ? view_of(place + in_bytes, to.dtype, to.shape) : to;
  convert(stream_->driver(), near, result, rounds);
  if (out_bytes == 0) return;
  const std::unique_ptr<Download> download = stream_->start_download(place + in_bytes, to.nbytes());
  host_ops::copy(TensorView::contiguous(download->wait().data(), to.dtype, to.shape), to);
}

Inspection TensorIo::inspect(const TensorView& values, Dtype dtype, const FingerprintKeys& keys) {
  if (values.numel() == 0) return {};
  Findings findings;
  std::vector<std::byte> inputs;
  const auto put = [&inputs](auto items) {
    const size_t offset = inputs.size();
    inputs.insert(inputs.end(), std::as_bytes(items).begin(), std::as_bytes(items).end());
    return offset;
  };
  put(std::span(&findings, 1));
  const size_t row_keys = put(std::span(keys.rows));
  const size_t column_keys = put(std::span(keys.columns));
  const size_t input_bytes = round_up(inputs.size(), kAlignment);

  std::byte* place = staging(input_bytes + (is_here(values) ? 0 : staged_bytes(values)));
  stream_->upload(place, inputs);
  inspect_values(stream_->driver(), is_here(values) ? values : bring(values, place + input_bytes),
                 dtype == Dtype::kBF16,
                 keys.rows.empty() ? nullptr : reinterpret_cast<uint64_t*>(place + row_keys),
                 reinterpret_cast<uint32_t*>(place + column_keys),
                 reinterpret_cast<Findings*>(place));
  stream_->download(std::as_writable_bytes(std::span(&findings, 1)), place);
  if (staging_->capacity() > kStagingBytes) free_staging();
  return {findings.faults == 0, findings.fingerprint};
}

}  // namespace lockstep::gpu
