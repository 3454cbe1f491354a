#include "worker/step/stage_link.h"

namespace lockstep::worker {

void StageLink::wake() {
  if (shape_.numel() > 0) staging_ = comm::Tensor::empty(Dtype::kF32, shape_, stages_.backend());
}

void StageLink::receive(Location destination, int64_t rows) {
  if (rows * shape_[1] == 0) return;
  const TensorView values = staging_.narrow(0, 0, rows);
  stages_.backend().recv(values, stages_.rank() - 1);
  if (!values.device.is_host()) return platform_.copy_in(destination, values);
  platform_.upload(destination, {static_cast<std::byte*>(values.data), values.nbytes()});
}

void StageLink::send(Location source, int64_t rows) {
  if (rows * shape_[1] == 0) return;
  const TensorView values = staging_.narrow(0, 0, rows);
  if (values.device.is_host()) {
    platform_.download({static_cast<std::byte*>(values.data), values.nbytes()}, source);
  } else {
    platform_.copy_out(values, source);
  }
  stages_.backend().send(values, stages_.rank() + 1);
}

}  // namespace lockstep::worker
