#include "worker/step/route_reader.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::worker {

RouteReader::RouteReader(const models::ModelSpec& spec, bool is_enabled, Range own, int max_rows,
                         Location start)
    : expert_layers_(is_enabled ? spec.expert_layers : std::vector<int>()),
      layers_(spec.layers),
      top_k_(spec.experts_per_token),
      max_rows_(max_rows),
      start_(start) {
  if (is_enabled && expert_layers_.empty())
    fail<InvalidArgument>("enable_return_routed_experts needs a model with experts");
  std::erase_if(expert_layers_, [&](int layer) { return layer < own.begin || layer >= own.end; });
}

void RouteReader::keep_routes(Program& body) const {
  if (!is_enabled()) return;
  std::vector<Op> stores;
  for (const Op& op : body.ops) {
    if (op.is<op::Route>()) stores.push_back({op::StoreRows{place(stores.size())}, {*op.output}});
  }
  body.ops.insert(body.ops.end(), stores.begin(), stores.end());
}

RouteReader::Pending RouteReader::start_reading(Platform& platform, int64_t rows) const {
  Pending pending;
  for (size_t index = 0; rows > 0 && index < expert_layers_.size(); ++index)
    pending.push_back(platform.start_download(place(index), rows_bytes(rows)));
  return pending;
}

RoutedExperts RouteReader::wait(const Pending& pending) const {
  RoutedExperts routes{layers_, top_k_};
  for (size_t index = 0; index < pending.size(); ++index) {
    const std::span<const std::byte> bytes = pending[index]->wait();
    std::vector<float> values(bytes.size() / sizeof(float));
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
    const size_t rows = bytes.size() / rows_bytes(1);
    routes.ids.resize(rows * layers_ * top_k_);
    for (size_t row = 0; row < rows; ++row) {
      std::copy_n(&values[row * 2 * top_k_], top_k_,
                  &routes.ids[(row * layers_ + expert_layers_[index]) * top_k_]);
    }
  }
  return routes;
}

}  // namespace lockstep::worker
